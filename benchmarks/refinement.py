"""How well `prepare` finds a dive's poses: from perturbed ones, in turbid water, and from a video.

python -m benchmarks.refinement --output DIR [--survey DIVE] [--weights MODEL]
    [--cases survey coastal murk soup video windows]
"""

import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pycolmap
import tyro
from scipy.spatial.transform import Rotation

from benchmarks.simulation.dive_files import write_dive, write_video
from data_adapters.cameras.formats import find_camera_file, open_cameras
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.dive import Dive
from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.optics import Optics
from water_core.survey import Survey
from water_sfm.dive.windows import FramePrediction, merge_windows

Case = Literal["survey", "coastal", "murk", "soup", "video", "windows"]
TURBID_CASES = {"murk": 0.85, "soup": 1.25}
"""Attenuation of green per metre. From 2 m above the bed, almost nothing is visible in the second."""
VIDEO_RATE = 10


def make_turbid_optics(green_per_m: float) -> Optics:
    return Optics(
        (green_per_m + 0.25, green_per_m, green_per_m + 0.1),
        (green_per_m + 0.05, green_per_m - 0.05, green_per_m),
        (0.06, 0.2, 0.17),
    )


def perturb_poses(poses: Float64, degrees: float = 3.0, fraction: float = 0.05, seed: int = 0) -> Float64:
    """Each of [n, 4, 4] rotated by `degrees` and moved by `fraction` of the path's radius, in random directions."""
    rotations, translations = (
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for vectors in np.random.default_rng(seed).normal(size=(2, len(poses), 3))
    )
    poses = poses.copy()
    poses[:, :3, :3] = poses[:, :3, :3] @ Rotation.from_rotvec(np.radians(degrees) * rotations).as_matrix()
    poses[:, :3, 3] += (
        fraction * np.linalg.norm(poses[:, :3, 3] - poses[:, :3, 3].mean(0), axis=1).mean() * translations
    )
    return poses


def get_file_poses(survey: Survey) -> Float64:
    """[photos, 4, 4], in the coordinates of a camera file that nothing georeferences."""
    poses = survey.local_from_cameras
    poses[:, :3, 3] += survey.frames.origin
    return poses


def write_perturbed_survey(
    source: Path, directory: Path, seed: int = 0, focal: float = 1.0, points: bool = True
) -> Path:
    """A copy of a survey with a one-camera COLMAP text model: its poses perturbed, its focal length times `focal`."""
    cameras, model = find_camera_file(source), directory / "sparse" / "0"
    assert cameras is not None
    shutil.copytree(source / "images", directory / "images", copy_function=shutil.copyfile)
    (directory / "images").chmod(0o755)
    model.mkdir(parents=True)
    survey, lines = open_cameras(cameras).survey, []
    for index, pose in enumerate(np.linalg.inv(perturb_poses(get_file_poses(survey), seed=seed))):
        pose_values = *np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1), *pose[:3, 3]
        lines.append(f"{index + 1} {' '.join(map(str, pose_values))} 1 {survey.photos[index].name}\n\n")
    lens = survey.lenses[0]
    terms = lens.width, lens.height, focal * lens.fx, focal * lens.fy, lens.cx, lens.cy, lens.k1, lens.k2, 0, 0
    (model / "images.txt").write_text("".join(lines))
    (model / "cameras.txt").write_text(f"1 OPENCV {' '.join(map(str, terms))}\n")
    (model / "points3D.txt").write_text(cameras.with_stem("points3D").read_text() if points else "")
    return directory


class PoseErrors(NamedTuple):
    mean_deg: float
    max_deg: float
    relative_position_error: float
    """The mean error of a position, as a fraction of the path's radius."""


def compute_pose_errors(poses: Float64, truth: Float64, aligned: bool = True) -> PoseErrors:
    """Of [n, 4, 4]. If `aligned`, after removing their common similarity, which photos do not determine."""
    rotations, centres, true_centres = (
        Rotation.from_matrix(truth[:, :3, :3] @ poses[:, :3, :3].swapaxes(1, 2)),
        poses[:, :3, 3],
        truth[:, :3, 3],
    )
    if aligned:
        centres, rotations = rotations.mean().apply(centres - centres.mean(0)), rotations * rotations.mean().inv()
        centres = true_centres.mean(0) + centres * np.sum(centres * true_centres) / np.sum(centres * centres)
    degrees, radius = (
        np.degrees(rotations.magnitude()),
        np.linalg.norm(true_centres - true_centres.mean(0), axis=1).mean(),
    )
    return PoseErrors(degrees.mean(), degrees.max(), np.linalg.norm(centres - true_centres, axis=1).mean() / radius)


def measure_window_errors(window: int, path: Literal["transect", "wander"], frames: int = 500) -> tuple[float, float]:
    """Exact windows, each in a random frame and unit and in float32, are merged. Return the maximum relative
    errors of position (over its distance from the first) and of depth."""
    dive, rng, scales = Dive(3, frames, 16, 12, path=path), np.random.default_rng(0), []
    depths_m = [dive.render_frame(index).depth_m for index in range(frames)]

    def predict_window(span: range) -> list[FramePrediction]:
        scales.append(np.exp(rng.normal()))
        poses = perturb_poses(dive.poses[[span.start]], rng.uniform(0, 180), seed=span.start)
        poses = np.linalg.inv(poses[0] if span.start else dive.poses[0]) @ dive.poses[span]
        poses[:, :3, 3] /= scales[-1]
        maps = (np.float32(depths_m[index] / scales[-1]) for index in span)
        return [
            FramePrediction(np.float32(p), np.ones(4), d, np.ones_like(d)) for p, d in zip(poses, maps, strict=True)
        ]

    merged, true_m = (
        list(merge_windows(frames, window, predict_window)),
        (np.linalg.inv(dive.poses[0]) @ dive.poses)[:, :3, 3],
    )
    residuals_m = np.linalg.norm(scales[0] * np.array([frame.pose[:3, 3] for frame in merged]) - true_m, axis=1)
    ratios = scales[0] * np.array([frame.depth for frame in merged]).sum((1, 2)) / np.sum(depths_m, (1, 2))
    return (residuals_m[1:] / np.linalg.norm(true_m[1:], axis=1)).max(), np.abs(ratios - 1).max()


def count_colmap_poses(images: Path, scratch_directory: Path) -> int:
    """The number of photos that COLMAP registers with its defaults."""
    scratch_directory.mkdir()
    pycolmap.logging.minloglevel = int(pycolmap.logging.Level.FATAL)
    pycolmap.extract_features(scratch_directory / "db", images, camera_mode=pycolmap.CameraMode.SINGLE)
    pycolmap.match_exhaustive(scratch_directory / "db")
    return max(
        (
            m.num_reg_images()
            for m in pycolmap.incremental_mapping(scratch_directory / "db", images, scratch_directory).values()
        ),
        default=0,
    )


def _report_case(
    title: str,
    source: Path,
    output: Path,
    truth: dict[str, Float64],
    focal: float,
    ignore_camera_file: bool = False,
    weights: Path | None = None,
) -> None:
    start_time = time.perf_counter()
    try:
        survey = prepare(source, output, PrepareOptions(weights=weights), ignore_camera_file=ignore_camera_file)
    except SurveyError as error:
        print(f"{title}: {error.cause}")
        return
    true = np.array([truth[photo.name] for photo in survey.photos])
    errors, raw = (compute_pose_errors(get_file_poses(survey), true, aligned) for aligned in (True, False))
    unaligned = f"{raw.mean_deg:.3f}° and {raw.relative_position_error:.2%} unaligned, " * survey.scaled
    print(
        f"{title}: {len(true)} photos, {errors.mean_deg:.3f}° mean, {errors.max_deg:.3f}° worst, positions "
        f"{errors.relative_position_error:.2%}, focal length {survey.lenses[0].fy / focal - 1:+.2%}, "
        f"{unaligned}{time.perf_counter() - start_time:.0f} s"
    )


def _measure_inputs(name: str, source: Path, output: Path, weights: Path | None) -> None:
    exact = open_cameras(source).survey
    truth, focal = dict(zip((p.name for p in exact.photos), get_file_poses(exact), strict=True)), exact.lenses[0].fy
    _report_case(f"{name}, exact", source, output / "exact", truth, focal)
    _report_case(
        f"{name}, disturbed", write_perturbed_survey(source, output / "a"), output / "a-prepared", truth, focal
    )
    without_points = write_perturbed_survey(source, output / "b", 1, 1.03, points=False)
    _report_case(
        f"{name}, disturbed, focal length 3 % off, no points", without_points, output / "b-prepared", truth, focal
    )
    _report_case(f"{name}, photos alone", source, output / "alone", truth, focal, ignore_camera_file=True)
    if weights:
        _report_case(f"{name}, photos and a network", source, output / "network", truth, focal, True, weights)


def main(
    output: Path,
    survey: Path | None = None,
    cases: tuple[Case, ...] = ("coastal", "murk", "soup", "video", "windows"),
    seed: int = 11,
    weights: Path | None = None,
) -> None:
    """`survey` is a dive with exact poses in a COLMAP text model, for the case "survey"."""
    dive = Dive(seed, noise=1.5, exposure_stops=0.3, distortion=-0.1, mover=True)
    if survey and "survey" in cases:
        _measure_inputs(survey.parent.name, survey, output / "survey", weights)
    if "coastal" in cases:
        _measure_inputs("coastal", write_dive(dive, output / "coastal" / "raw"), output / "coastal", weights)
    for name in (name for name in TURBID_CASES if name in cases):
        turbid_dive = Dive(
            seed + 1, optics=make_turbid_optics(TURBID_CASES[name]), noise=2.0, altitude_m=2.0, pitch_deg=45
        )
        _measure_inputs(name, raw := write_dive(turbid_dive, output / name / "raw"), output / name, weights)
        print(f"{name}, COLMAP's defaults: {count_colmap_poses(raw / 'images', output / name / 'colmap')} photos")
    for window in (6, 32) if "windows" in cases else ():
        positions, depths = measure_window_errors(window, "wander")
        print(f"500 frames in windows of {window}: positions {positions:.5%}, depths {depths:.5%} at worst")
    if "video" in cases:
        (output / "video").mkdir(parents=True)
        video_dive = replace(dive, seed=seed + 2, frame_count=300, step=0.025, exposure_stops=0.05)
        truth = {f"frame_{1000 * index // VIDEO_RATE:08d}.jpg": pose for index, pose in enumerate(video_dive.poses)}
        video = write_video(video_dive, output / "video" / "dive.mp4", VIDEO_RATE)
        _report_case("video of 300 frames", video, output / "video" / "prepared", truth, video_dive.lens.fy)


if __name__ == "__main__":
    tyro.cli(main)
