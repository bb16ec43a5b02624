"""From a dive's files to its prepared survey, against the simulator's ground truth."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pyproj import Transformer

from bathyfacto.workflow.reconstruct import reconstruct
from benchmarks.refinement import compute_pose_errors, get_file_poses, make_turbid_optics, write_perturbed_survey
from benchmarks.simulation.dive_files import write_dive
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.stages.dive import OPTICS_FILE, OPTICS_FORMAT
from water_core.depth_files import load_depth, load_points
from water_core.errors import SurveyError
from water_core.frames import transform_points
from water_core.lens import project_direction, unproject_pixel
from water_core.optics import Optics
from water_core.records import read_record
from water_sfm.matching.incremental import run_incremental_sfm

NETWORK_OPTIONS = PrepareOptions(weights=Path("fake"))
UTM_OFFSET_M = np.array([445_000.0, 4_979_000.0, -12.0])


def get_ground_point_m(dive, depths_m, index, column, row):
    direction = np.array([*unproject_pixel(dive.lens, column + 0.5, row + 0.5), 1])
    return transform_points(dive.poses[index], depths_m[index][row, column] * direction)


def get_baseline_m(poses):
    return np.linalg.norm(poses[-1, :3, 3] - poses[0, :3, 3])


def test_exact_poses_and_points_are_kept(orbit_dive, orbit_directory, tmp_path):
    survey = prepare(orbit_directory, tmp_path / "out")
    assert survey.underwater and survey.scaled and survey.water is None and not survey.alignment.adjusted
    np.testing.assert_allclose(get_file_poses(survey), orbit_dive.poses, atol=1e-9)
    rows, points = np.loadtxt(orbit_directory / "sparse/0/points3D.txt"), load_points(survey.points)
    np.testing.assert_allclose(points.positions_m + survey.frames.origin, rows[:, 1:4], atol=1e-9)
    assert (points.rgb == rows[:, 4:7]).all() and "taken to be under water" in survey.notes[-1]
    assert ((points.positions_m > survey.bounds.low_m) & (points.positions_m < survey.bounds.high_m)).mean() > 0.99


def test_scale_and_water_level_override_the_camera_file(orbit_dive, orbit_directory, tmp_path):
    survey = prepare(orbit_directory, tmp_path / "out", PrepareOptions(scale=0.5, water_level=9.0, keep_poses=True))
    np.testing.assert_allclose(
        survey.water.get_depth_m(survey.local_from_cameras[:, :3, 3]), 9 - orbit_dive.poses[:, 2, 3] / 2
    )


@pytest.mark.parametrize(("points", "focal"), [(True, 1.0), (False, 1.04)])
def test_perturbed_poses_are_refined(orbit_dive, orbit_directory, tmp_path, points, focal):
    survey = prepare(write_perturbed_survey(orbit_directory, tmp_path / "in", 0, focal, points), tmp_path / "out")
    assert survey.alignment.adjusted and compute_pose_errors(get_file_poses(survey), orbit_dive.poses).max_deg < 0.2
    assert survey.lenses[0].fx == pytest.approx(orbit_dive.lens.fx, rel=0.005)
    # Only exact points determine the similarity to the file's frame.
    assert compute_pose_errors(get_file_poses(survey), orbit_dive.poses, aligned=False).mean_deg < (
        0.3 if points else 2
    )


def test_one_perturbed_pose_among_exact_ones_is_corrected(orbit_dive, orbit_directory, tmp_path):
    perturbed = (
        (write_perturbed_survey(orbit_directory, tmp_path / "in") / "sparse/0/images.txt").read_text().split("\n\n")
    )
    lines = (orbit_directory / "sparse/0/images.txt").read_text().split("\n\n")
    (tmp_path / "in/sparse/0/images.txt").write_text("\n\n".join([*lines[:6], perturbed[6], *lines[7:]]))
    assert (
        compute_pose_errors(get_file_poses(prepare(tmp_path / "in", tmp_path / "out")), orbit_dive.poses).max_deg < 0.2
    )


def test_an_unrelated_photo_is_dropped(orbit_directory, tmp_path):
    outlier = write_perturbed_survey(orbit_directory, tmp_path / "in") / "images" / "frame_004.jpg"
    Image.open(outlier).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(outlier)
    survey = prepare(tmp_path / "in", tmp_path / "out")
    assert "frame_004.jpg" in " ".join(survey.notes) and not (tmp_path / "out/images/frame_004.jpg").exists()
    assert len(survey.photos) == 9


def test_unposed_photos_are_posed_levelled_and_scaled_by_two_pixels(orbit_dive, orbit_truth, orbit_directory, tmp_path):
    ends_m = [get_ground_point_m(orbit_dive, orbit_truth[1], *pixel) for pixel in [(0, 60, 150), (8, 190, 160)]]
    length_m = np.linalg.norm(ends_m[0] - ends_m[1])
    distance = "frame_000.jpg@60.5,150.5", "frame_008@190.5,160.5", float(length_m)
    survey = prepare(orbit_directory / "images", tmp_path / "out", PrepareOptions(distance=distance))
    poses = survey.local_from_cameras
    assert survey.scaled and compute_pose_errors(poses, orbit_dive.poses).max_deg < 0.2
    assert get_baseline_m(poses) == pytest.approx(get_baseline_m(orbit_dive.poses), rel=0.02)
    # The bed slopes, so the vertical is only approximate.
    assert np.vecdot(poses[:, 2, :3], orbit_dive.poses[:, 2, :3]).min() > np.cos(np.radians(15))


def test_control_points_georeference_a_dive(orbit_dive, orbit_truth, orbit_directory, tmp_path):
    lines = ["EPSG:25833"]
    for name, pixel in enumerate([(1, 90, 130), (4, 170, 120), (4, 110, 160), (8, 128, 140)]):
        point_m = get_ground_point_m(orbit_dive, orbit_truth[1], *pixel)
        for index in range(pixel[0] - 1, pixel[0] + 2):
            x, y, z = transform_points(np.linalg.inv(orbit_dive.poses[index]), point_m)
            coordinates = " ".join(
                map(str, [*(point_m + UTM_OFFSET_M), *project_direction(orbit_dive.lens, x / z, y / z)])
            )
            lines.append(f"{coordinates} frame_{index:03d}.jpg gcp{name}")
    (tmp_path / "gcp.txt").write_text("\n".join(lines))
    survey = reconstruct(orbit_directory, tmp_path / "out", PrepareOptions(control=tmp_path / "gcp.txt"))
    assert survey.scaled and len(survey.markers) == 4
    assert (
        np.abs(
            survey.frames.to_crs(survey.local_from_cameras[:, :3, 3]) - orbit_dive.poses[:, :3, 3] - UTM_OFFSET_M
        ).max()
        < 0.03
    )


def test_positions_georeference_a_dive(orbit_dive, orbit_directory, tmp_path):
    positions_m = orbit_dive.poses[:, :3, 3] + np.random.default_rng(0).normal(0, 0.03, (orbit_dive.frame_count, 3))
    for path, position_m in zip(
        sorted((orbit_directory / "images").iterdir()), positions_m + UTM_OFFSET_M, strict=True
    ):
        lon, lat = Transformer.from_crs(32633, 4326, always_xy=True).transform(*position_m[:2])
        lon, lat = ((angle // 1, 60 * (angle % 1) // 1, 3600 * angle % 60) for angle in (lon, lat))
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: lat, 3: "E", 4: lon, 5: b"\1", 6: -position_m[2]}
        Image.open(path).save(tmp_path / path.name, exif=exif, quality=95)
    survey = prepare(tmp_path, tmp_path / "out", PrepareOptions(viewpoint="water"))
    assert survey.scaled and survey.frames.system.is_georeferenced
    estimated_m = survey.frames.to_crs(survey.local_from_cameras[:, :3, 3])
    assert np.abs(estimated_m - orbit_dive.poses[:, :3, 3] - UTM_OFFSET_M).max() < 0.1


def test_network_depths_and_optics_are_in_metres(orbit_dive, orbit_truth, orbit_directory, install_network, tmp_path):
    network = install_network(*orbit_truth, orbit_dive.optics)
    options = replace(NETWORK_OPTIONS, distance=("frame_000", "frame_009", float(get_baseline_m(orbit_dive.poses))))
    survey = reconstruct(orbit_directory, tmp_path / "out", options)
    assert network.call_count == 2 and "A network gave the first poses." in survey.notes
    assert compute_pose_errors(survey.local_from_cameras, orbit_dive.poses).max_deg < 0.2
    assert survey.lenses[0].fx == pytest.approx(orbit_dive.lens.fx, rel=0.005)
    for photo, true_m in zip(survey.photos, orbit_truth[1], strict=True):
        depth_m = load_depth(photo.depth)
        true_m = np.array(Image.fromarray(true_m).resize(depth_m.shape[::-1], Image.Resampling.NEAREST))
        assert (depth_m > 0).mean() > 0.5 and np.median(np.abs(depth_m[depth_m > 0] / true_m[depth_m > 0] - 1)) < 0.015
    optics = read_record(tmp_path / "out" / OPTICS_FILE, OPTICS_FORMAT, Optics)
    assert optics.attenuation_per_m == pytest.approx(orbit_dive.optics.attenuation_per_m, rel=0.1)
    assert len(list((tmp_path / "out" / "restored").iterdir())) == orbit_dive.frame_count


def test_a_cached_network_is_the_fallback_for_failed_matching(orbit_dive, install_network, monkeypatch, tmp_path):
    turbid_dive = replace(orbit_dive, optics=make_turbid_optics(1.0), noise=2.0)
    images = write_dive(turbid_dive, tmp_path / "in") / "images"
    frames = list(map(turbid_dive.render_frame, range(turbid_dive.frame_count)))
    install_network(
        [frame.photo for frame in frames], [frame.depth_m for frame in frames], turbid_dive.poses, turbid_dive.lens
    )
    monkeypatch.setattr("water_sfm.dive.pose_estimator.iterate_feature_poses", lambda *_: ())
    with pytest.raises(SurveyError, match=r"only 0 of the 10 photos.*weights.*lsxi77777/Wat3R"):
        prepare(images, tmp_path / "out")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: "model.safetensors")
    assert compute_pose_errors(prepare(images, tmp_path / "out").local_from_cameras, turbid_dive.poses).mean_deg < 0.5


def test_a_degenerate_reconstruction_is_restarted_from_another_photo(
    orbit_dive, orbit_directory, monkeypatch, tmp_path
):
    def corrupt_first_model(*arguments, **options):
        model = run_incremental_sfm(*arguments, **options)
        if not models:
            for index, frame in model.frames.items():
                frame.rig_from_world.translation *= [index % 3 - 1, 1, 1]
        models.append(model)
        return model

    models = []
    monkeypatch.setattr("water_sfm.dive.feature_poses.run_incremental_sfm", corrupt_first_model)
    survey = reconstruct(orbit_directory, tmp_path / "out")
    assert len(models) == 2 and compute_pose_errors(survey.local_from_cameras, orbit_dive.poses).mean_deg < 0.5


@pytest.mark.parametrize(("sign", "source"), [(1, "A network"), (-1, "Matched features")])
def test_wrong_network_poses_are_corrected_or_replaced(
    orbit_truth, orbit_directory, install_network, tmp_path, sign, source
):
    network = install_network(*orbit_truth, error_deg=60)
    predict = network.predict
    network.predict = lambda frames: (prediction := predict(frames))._replace(depth=sign * prediction.depth)
    survey = reconstruct(orbit_directory, tmp_path / "out", NETWORK_OPTIONS)
    assert f"{source} gave the first poses." in survey.notes
    assert compute_pose_errors(survey.local_from_cameras, orbit_truth[2]).max_deg < 0.2


def test_unverified_network_poses_need_keep_poses(orbit_dive, orbit_truth, install_network, tmp_path):
    photos = np.random.default_rng(0).integers(
        100, 110, (orbit_dive.frame_count, orbit_dive.height, orbit_dive.width, 3), np.uint8
    )
    for index, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"{index}.png")
    install_network(photos, *orbit_truth[1:])
    with pytest.raises(SurveyError, match="`keep_poses`"):
        prepare(tmp_path, tmp_path / "out", NETWORK_OPTIONS)
    survey = prepare(tmp_path, tmp_path / "out", replace(NETWORK_OPTIONS, keep_poses=True))
    assert (
        survey.alignment is None and 1 < compute_pose_errors(survey.local_from_cameras, orbit_dive.poses).mean_deg < 4
    )


def test_a_nadir_dive_is_classified_as_a_dive(orbit_dive, tmp_path):
    survey = prepare(
        write_dive(replace(orbit_dive, pitch_deg=88, path="transect", frame_count=5), tmp_path / "in"), tmp_path / "out"
    )
    assert survey.underwater and "show no surface" in survey.notes[-1] and not survey.photos[0].mask


def test_an_unreferenced_flight_is_classified_as_a_flight(orbit_dive, tmp_path):
    source = write_dive(replace(orbit_dive, optics=None, pitch_deg=88, frame_count=4), tmp_path / "in")
    with pytest.raises(SurveyError, match="nothing gives the water level"):
        prepare(source, tmp_path / "out", PrepareOptions(keep_poses=True))


def test_a_flight_over_only_water_is_classified_as_a_flight(orbit_dive, tmp_path):
    """Its photos could be a diver's, but its cameras are 20 m up. Its file has no points to say so."""
    source = write_dive(
        replace(orbit_dive, optics=make_turbid_optics(0.3), pitch_deg=88, frame_count=5), tmp_path / "in"
    )
    rows = [line.split() for line in (source / "sparse/0/images.txt").read_text().split("\n\n")[:-1]]
    lines = (" ".join([*row[:5], *(str(10 * float(cell)) for cell in row[5:8]), *row[8:]]) for row in rows)
    (source / "sparse/0/images.txt").write_text("\n\n".join(lines))
    (source / "sparse/0/points3D.txt").write_text("")
    with pytest.raises(SurveyError, match="nothing gives the water level"):
        prepare(source, tmp_path / "out", PrepareOptions(keep_poses=True))


@pytest.mark.parametrize(
    ("options", "required", "message"),
    [
        ({}, "air", "the cameras are under water.*`method=water-splat`"),
        ({"viewpoint": "water", "water_level": -30.0, "keep_poses": True}, None, "above the water surface"),
        ({"viewpoint": "water", "no_water": True}, None, "`no_water`: conflicts with `viewpoint=water`"),
        ({"distance": ("frame_000", "ruler", 1.0)}, None, "'ruler' names no photos"),
        ({"distance": ("frame_000", "frame_000", 1.0), "keep_poses": True}, None, "nearly coincide"),
        ({"distance": ("frame_000", "frame_001@900,5", 1.0), "keep_poses": True}, None, "no ground was measured"),
        ({"distance": ("a", "b", float("nan"))}, None, "out of range"),
        ({"clip": (0.0, 5.0)}, None, "does not apply to photos"),
    ],
)
def test_invalid_input_leaves_no_output(orbit_directory, tmp_path, options, required, message):
    with pytest.raises(SurveyError, match=message):
        prepare(orbit_directory, tmp_path / "out", PrepareOptions(**options), required_viewpoint=required)
    assert not list(tmp_path.iterdir())


def test_a_network_initializes_the_alignment_of_a_flight(raw_survey, flight, install_network, tmp_path):
    shutil.copytree(raw_survey / "images", tmp_path / "in" / "images")
    photos = [np.array(Image.open(path)) for path in sorted((raw_survey / "images").iterdir())]
    poses = flight.compute_poses()
    install_network(
        photos, [np.full(photos[0].shape[:2], pose[2, 3], np.float32) for pose in poses], poses, flight.lens
    )
    survey = prepare(tmp_path / "in", tmp_path / "out", NETWORK_OPTIONS)
    assert not survey.underwater and "A network gave the first poses." in survey.notes
    assert compute_pose_errors(survey.local_from_cameras, poses).mean_deg < 0.1
    assert survey.water.get_depth_m(survey.frames.from_crs(np.array(flight.origin))) == pytest.approx(0, abs=0.1)
