"""Bathyfacto beside what surveyors do today: ordinary dense matching, and a correction of the depths afterwards.

Usage: python -m benchmarks.peers [--surveys DIR] [--scorer FILE] [--output DIR] [--only CASE ...]
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import laspy
import numpy as np
import pyproj
import tyro

from benchmarks.measuring import Metrics, print_table, run_or_reuse, score_cloud
from benchmarks.peers_corrections import correct_depths_per_camera
from benchmarks.peers_stereo import MatchingOptions, match_dense_points
from data_adapters.cameras.formats import open_cameras
from data_adapters.photos.images import attach_images
from water_core.arrays import Float64
from water_core.frames import Frames
from water_core.survey import Survey

_METRIC_NAMES = ("bed_mean", "bed_p95", "bed_signed_median", "complete_10cm", "land_mean", "structures_complete_10cm")


@dataclass(frozen=True)
class Case:
    survey: str
    cameras: str
    true_poses: bool = False
    """The peers get these in place of the file's. Bathyfacto never does."""


CASES = {
    "lagoon": Case("lagoon", "cameras.xml", true_poses=True),
    "lagoon-sfm": Case("lagoon", "cameras_sfm.xml"),
    "river": Case("river", "cameras.xml", true_poses=True),
}


def build_true_frames(truth: dict[str, Any]) -> Frames:
    """East, north and up from a point on the water."""
    crs = pyproj.CRS.from_epsg(truth["epsg"])
    origin = pyproj.Transformer.from_crs(crs.geodetic_crs, crs, always_xy=True).transform(*truth["origin"])
    return Frames(crs.to_wkt(), origin)


def _write_cloud(path: Path, frames: Frames, points_m: Float64) -> None:
    cloud = laspy.create()
    cloud.header.offsets, cloud.header.scales = np.array(frames.origin), np.full(3, 0.001)
    cloud.x, cloud.y, cloud.z = frames.to_crs(points_m).T
    cloud.write(path)


def write_peer_clouds(
    survey: Survey, poses: Float64, truth: dict[str, Any], stem: Path
) -> dict[str, tuple[Path, float]]:
    """Each correction's cloud, and the seconds from the photos to it. `poses` are in the truth's frame."""
    start_time, (lens,), frames = time.perf_counter(), survey.lenses, build_true_frames(truth)
    images = [cv2.imread(str(photo.image), cv2.IMREAD_GRAYSCALE) for photo in survey.photos]
    points_m = match_dense_points(images, lens, poses, MatchingOptions())
    apparent_m = points_m[:, :2] @ truth["water_slope"] - points_m[:, 2]
    is_submerged = (apparent_m > 0) & (points_m[:, 0] < truth["dry_beyond"])
    bed_m, apparent_m, refractive_index = points_m[is_submerged], apparent_m[is_submerged], truth["refractive_index"]
    corrections = {
        "no correction": lambda: apparent_m,
        "depth x 1.34": lambda: 1.34 * apparent_m,
        "Dietrich": lambda: correct_depths_per_camera(bed_m, apparent_m, lens, poses, refractive_index),
    }
    matching_s, clouds = time.perf_counter() - start_time, {}
    for correction_index, (name, depths_m) in enumerate(corrections.items()):
        start_time, path = time.perf_counter(), stem.with_name(f"{stem.name}-peer{correction_index}.laz")
        points_m[is_submerged, 2] = bed_m[:, 2] + apparent_m - depths_m()
        _write_cloud(path, frames, points_m[np.isfinite(points_m[:, 2])])
        clouds[name] = path, matching_s + time.perf_counter() - start_time
    return clouds


def compare_methods(case: Case, directory: Path, scorer: Path, run: Path) -> dict[str, Metrics]:
    """`directory` holds survey/ and truth/. The peers' clouds are written beside `run`."""
    cameras, truth = directory / "survey" / case.cameras, json.loads((directory / "truth/truth.json").read_text())
    clouds = {"bathyfacto": (run / "cloud.laz", run_or_reuse(cameras.parent, run, "--cameras", str(cameras))["run_s"])}
    survey = attach_images(open_cameras(cameras).survey, cameras.parent)
    true_from_local = build_true_frames(truth).local_from_cartesian @ np.linalg.inv(survey.frames.local_from_cartesian)
    poses = (
        np.load(directory / "truth/camera_to_local.npy")
        if case.true_poses
        else true_from_local @ survey.local_from_cameras
    )
    columns = {}
    for name, (cloud, seconds) in (clouds | write_peer_clouds(survey, poses, truth, run)).items():
        metrics = score_cloud(scorer, cloud, directory / "truth")
        columns[name] = {"seconds": seconds} | {key: metrics[key] for key in _METRIC_NAMES}
    reference = columns["bathyfacto"]
    for metrics in columns.values():
        accuracy, speed = reference["bed_mean"] / metrics["bed_mean"], reference["seconds"] / metrics["seconds"]
        metrics |= {"accuracy_over_ours": accuracy, "accuracy_per_second_over_ours": accuracy * speed}
    return columns


def main(
    surveys: Path = Path("../shared/surveys"),
    scorer: Path = Path("../shared/tools/score_cloud.py"),
    output: Path | None = None,
    only: tuple[Literal["lagoon", "lagoon-sfm", "river"], ...] = ("lagoon", "lagoon-sfm", "river"),
) -> None:
    """Print a Markdown table for each case. Accuracy is one over the bed's mean error.

    Args:
        surveys: Holds lagoon/ and river/, each with survey/ and truth/ in it.
        scorer: A script that takes a cloud and a truth directory, and prints its figures as JSON.
        output: A directory for the clouds; by default, a temporary one. A finished run there, as CASE, is only scored.
        only: The cases to run.
    """
    output = output or Path(tempfile.mkdtemp(prefix="bathyfacto-"))
    print(f"The runs are in {output}.", file=sys.stderr)
    for name in only:
        directory = surveys / CASES[name].survey
        if missing := [path for path in (directory, scorer) if not path.exists()]:
            print(f"Skipped {name}: {missing[0]} is not here.")
            continue
        columns = compare_methods(CASES[name], directory, scorer, output / name)
        print(f"\n{name}, {os.cpu_count()} cores", end="\n\n")
        print_table(columns)


if __name__ == "__main__":
    tyro.cli(main)
