"""Options, refusals and the prepared directory. The alignment's accuracy is tested in tests/water_sfm."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.flight_files import write_cameras
from water_core.errors import OutputError, SurveyError
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.survey import Photo, Survey, load_survey
from water_core.water import Water
from water_mvs.bounds import check_flight_size, choose_downscale_factor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refractive_index": 0.75}, "`refractive_index`: 0.75 is out of range"),
        ({"water_level": float("nan")}, "`water_level`: nan is out of range"),
        ({"downscale": 0}, "`downscale`: 0 is out of range"),
        ({"ground_resolution": 0.1, "downscale": 2}, "`ground_resolution`: conflicts with `downscale`"),
        ({"ground_resolution": 0.1, "viewpoint": "water"}, "`ground_resolution`: conflicts with `viewpoint=water`"),
        ({"refractive_index": 1.33, "salinity": 0}, "conflicts with `salinity`"),
        ({"water_level": 0.0, "tide": Path("tide.csv")}, "`water_level`: conflicts with `tide`"),
        ({"no_water": True, "water_polygon": Path("lake.json")}, "conflicts with `water_polygon`"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(SurveyError, match=message):
        PrepareOptions(**options)


def test_a_prepared_directory_can_be_moved_and_holds_the_ground(prepared, flight, tmp_path):
    survey = load_survey(shutil.copytree(prepared, tmp_path / "moved"))
    assert all(photo.image.is_file() and tmp_path in photo.mask.parents for photo in survey.photos)
    x, y = np.meshgrid(*[np.linspace(-0.8, 0.8, 9) * flight.site.size_m] * 2)
    ground = survey.frames.from_crs(flight.frames.to_crs(np.dstack([x, y, flight.site.sample_height_m(x, y)])))
    assert (ground > survey.bounds.low_m).all() and (ground < survey.bounds.high_m).all()
    assert survey.water.get_depth_m(survey.frames.from_crs(np.array(flight.origin))) == pytest.approx(0, abs=1e-3)


def test_the_ground_points_lie_on_the_ground(prepared, flight):
    survey = load_survey(prepared)
    points = flight.frames.from_crs(survey.frames.to_crs(np.load(survey.ground).astype(float)))
    errors = np.abs(points[:, 2] - flight.site.sample_height_m(points[:, 0], points[:, 1]))
    # The coarse sweep tries heights 0.15 m apart, and the jetty is no part of the true heights.
    assert len(points) > 1000 and np.median(errors) < 0.15 and np.quantile(errors, 0.8) < 0.5


def create_photo_grid(side, pixel_m):
    """Of 20 MP, looking straight down, with 80 % overlap."""
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (side * side, 1, 1))
    poses[:, :2, 3], poses[:, 2, 3] = np.indices((side, side)).reshape(2, -1).T * 800 * pixel_m, 4000 * pixel_m
    lens, photos = Lens(5000, 4000, 4000, 4000, 2500, 2000), tuple(Photo("", 0, pose) for pose in poses)
    return Survey(Frames(None, (0.0, 0.0, 0.0)), (lens,), photos, water=Water(0.0))


@pytest.mark.parametrize(
    ("side", "pixel_m", "requested_m", "single_model", "factor"),
    [
        (3, 0.01, None, False, 2),  # 5,000 x 4,000 ground pixels and more do not fit in 12 million.
        (30, 0.0103, None, False, 5),
        (30, 0.03, None, False, 1),
        (30, 0.03, None, True, 8),
        (30, 0.02, 0.05, False, 2.5),
        (30, 0.0245, 0.05, False, 2),
        (30, 0.08, 0.05, False, 1),
    ],
)
def test_photos_are_downscaled_only_as_needed_or_requested(side, pixel_m, requested_m, single_model, factor):
    result = choose_downscale_factor(create_photo_grid(side, pixel_m), requested_m, single_model)
    assert result == pytest.approx((factor, factor * pixel_m))


def test_a_flight_past_the_limits_is_refused():
    check_flight_size(create_photo_grid(55, 0.05), True, Path())
    with pytest.raises(SurveyError, match="10,201 photos"):
        check_flight_size(create_photo_grid(101, 0.05), True, Path())
    with pytest.raises(SurveyError, match="span 72 km"):
        check_flight_size(create_photo_grid(10, 10.0), True, Path())


def test_a_full_disk_is_detected_before_the_photos_are_stored(raw_survey, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(OutputError, match="the photos need about"):
        prepare(raw_survey, tmp_path / "out", PrepareOptions(keep_poses=True))


def remove_markers(directory, flight):
    write_cameras(flight, directory / "cameras.xml", flight.lens, flight.compute_poses(), markers=False)


def remove_cameras(directory, flight):
    (directory / "cameras.xml").unlink()


def remove_positions(directory, flight):
    remove_cameras(directory, flight)
    for path in (directory / "images").iterdir():
        Image.fromarray(np.array(Image.open(path))).save(path)


def erase_pixels(directory, flight):
    remove_cameras(directory, flight)
    for path in (directory / "images").iterdir():
        with Image.open(path) as image:
            Image.new("RGB", image.size, "teal").save(path, exif=image.getexif())


def truncate_photo(directory, flight):
    path = directory / "images" / "DJI_0007.JPG"
    path.write_bytes(path.read_bytes()[:3000])


@pytest.mark.parametrize(
    ("corrupt_survey", "options", "message"),
    [
        (remove_markers, {"keep_poses": True}, "nothing gives the water level.*`water_level`"),
        (remove_markers, {"water_level": 80.0}, "under the water surface"),
        (remove_cameras, {"keep_poses": True}, "no poses to keep"),
        (remove_positions, {}, "0 of its 16 photos record a position"),
        (erase_pixels, {}, "could be aligned"),
        (truncate_photo, {}, "DJI_0007.JPG: cannot be read"),
        (lambda directory, flight: shutil.rmtree(directory / "images"), {}, "has no images/ directory"),
    ],
)
def test_an_invalid_survey_raises_one_line_and_leaves_no_output(
    raw_survey, flight, tmp_path, corrupt_survey, options, message
):
    corrupt_survey(shutil.copytree(raw_survey, tmp_path / "in"), flight)
    with pytest.raises(SurveyError, match=message) as error:
        prepare(tmp_path / "in", tmp_path / "out", PrepareOptions(**options))
    assert "\n" not in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_non_empty_directory_is_not_overwritten(raw_survey, prepared):
    with pytest.raises(OutputError, match="already exists"):
        prepare(raw_survey, prepared)
