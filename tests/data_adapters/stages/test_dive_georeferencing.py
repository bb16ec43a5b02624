"""Georeferencing a dive from exact poses, without the cost of estimating them."""

from dataclasses import replace

import numpy as np
import pytest

from data_adapters.stages.dive import DiveStage
from data_adapters.stages.inputs import GeoreferencingInputs
from water_core.camera import Camera
from water_core.depth_files import PointCloud
from water_core.frames import Frames
from water_core.reproject import create_frames_from_gnss
from water_core.survey import Photo, Survey

UTM_OFFSET_M = np.array([445_000.0, 4_979_000.0, -12.0])


@pytest.fixture
def scene(orbit_dive):
    """Points 2.5 m in front of the middle camera."""
    photos = tuple(Photo(f"{index}.jpg", 0, pose) for index, pose in enumerate(orbit_dive.poses))
    survey = Survey(Frames(None, (0.0, 0.0, 0.0)), (orbit_dive.lens,), photos, underwater=True, scaled=False)
    pixels = np.random.default_rng(0).uniform(60, 140, (40, 2))
    points_m = Camera.from_survey(survey, 5).unproject_pixels(pixels, np.full(40, 2.5))
    return survey, PointCloud(points_m, np.zeros((40, 3), np.uint8))


def georeference_scene(survey, points, control_table=None, downscale_factor=1):
    stage = DiveStage(None, None, GeoreferencingInputs(control_table), None, None, None, None, None)
    return stage._georeference_scene(survey, points, downscale_factor)


def test_control_pixels_are_those_of_the_photos_before_downscaling(scene, tmp_path):
    survey, points = scene
    lines = ["EPSG:25833"]
    for name, point_m in enumerate(points.positions_m[:4]):
        for index in (4, 5, 6):
            pixel = Camera.from_survey(survey, index).project_points(point_m).pixels - 0.5  # ODM's pixel origin.
            lines.append(" ".join(map(str, [*(point_m + UTM_OFFSET_M), *pixel, f"{index}.jpg", f"gcp{name}"])))
    (tmp_path / "gcp.txt").write_text("\n".join(lines))
    downscaled = replace(survey, lenses=(survey.lenses[0].downscale_intrinsics(2),))
    result, result_points = georeference_scene(downscaled, points, tmp_path / "gcp.txt", 2)
    assert result.scaled and result.lenses == downscaled.lenses
    assert result.frames.to_crs(result_points.positions_m) - UTM_OFFSET_M == pytest.approx(points.positions_m, abs=2e-3)


def test_positions_that_do_not_follow_the_path_are_discarded(scene):
    survey, points = scene
    noise_m = np.random.default_rng(0).normal(0, 3, (len(survey.photos), 3))
    measured_m = survey.local_from_cameras[:, :3, 3] + noise_m
    photos = tuple(replace(photo, measured_m=xyz) for photo, xyz in zip(survey.photos, measured_m, strict=True))
    frames = create_frames_from_gnss(np.array([[14.3, 44.9, -12.0]]), "")
    result, _ = georeference_scene(replace(survey, photos=photos, frames=frames), points)
    assert not result.scaled and not result.frames.system.is_georeferenced and "not used" in result.notes[-1]
