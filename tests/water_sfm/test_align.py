"""Whole simulated flights through `prepare`, against the truth that they were rendered from."""

import json
import shutil
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from data_adapters.photos import images
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import get_capture_time, write_survey
from data_adapters.simulator.site import Site
from tests.water_sfm.observations import make_true_survey, observe_points
from water_core.errors import SurveyError
from water_core.lens import compute_pixel_directions
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.water import Water
from water_mvs.sweep import sweep_pyramid
from water_sfm.matching.matcher import Matcher

RTK = Flight(Site(seed=1), width=320, gps_sigma_m=0.015)


@pytest.fixture(scope="module", autouse=True)
def reuse_matchers():
    """Features and first matches depend only on the photos, so repeated runs on one directory share them."""
    matchers = {}

    def get_matcher(survey, *arguments):
        if (key := tuple(photo.image for photo in survey.photos)) not in matchers:
            matchers[key] = Matcher(survey, *arguments)
        return copy(matchers[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("water_sfm.flight.initial.Matcher", get_matcher)
        yield


def write_photos(flight, directory):
    """The true masks are moved to where `prepare` does not find them."""
    write_survey(flight, directory, cameras=False)
    (directory / "medium_masks").rename(directory / "truth")
    return directory


def to_true_frame(flight, survey, points):
    return flight.frames.from_crs(survey.frames.to_crs(points))


def measure_level_error_m(flight, survey, y=4.0):
    _, y, z = to_true_frame(flight, survey, np.array([-3, y, survey.water.get_height_m(-3.0, y)]))
    return z - flight.compute_water_level_m(y)


def sweep_ground(flight, survey):
    """Points [n, 3] of the swept height map inside the flown area, and their true heights."""
    bounds = survey.bounds
    *_, height_map = sweep_pyramid(
        PhotoStore.from_survey(survey, images), survey.water, bounds.low_m, bounds.high_m, bounds.pixel_m, [2]
    )
    points = to_true_frame(
        flight, survey, np.dstack([*height_map.grid.compute_nodes_m(), height_map.height_m])[height_map.is_matched]
    )
    is_unobstructed = np.min([box.compute_distance_m(points) for box in flight.site.boxes], 0) > 0.5
    points = points[(np.abs(points[:, :2]) < [15, 8]).all(1) & is_unobstructed]
    return points, flight.site.sample_height_m(points[:, 0], points[:, 1])


def measure_bed_error_m(ground, select_points=lambda points: True):
    points, true_z_m = ground
    return np.median((points[:, 2] - true_z_m)[(true_z_m < -1) & (points[:, 0] < 5) & select_points(points)])


def measure_mask_agreement(survey, directory):
    pairs = ((photo.mask, directory / "truth" / photo.mask.name) for photo in survey.photos)
    return np.mean([np.array(Image.open(actual)) == np.array(Image.open(expected)) for actual, expected in pairs])


@pytest.fixture(scope="module")
def rtk_run(tmp_path_factory):
    """RTK photos and nothing else, with a dry pit, a drifting raft and one photo of another site."""
    flight, directory = replace(RTK, site=Site(seed=1, pit=True), drifter=True), tmp_path_factory.mktemp("bare")
    with Image.open(write_photos(flight, directory) / "images" / "DJI_0008.JPG") as photo:
        other_site = Image.fromarray(replace(RTK, site=Site(seed=9)).render_photo(7)[0])
        other_site.save(directory / "images" / "DJI_0099.JPG", exif=photo.getexif())
    return flight, directory, prepare(directory, directory / "out")


@pytest.fixture(scope="module")
def rtk_ground(rtk_run):
    return sweep_ground(rtk_run[0], rtk_run[2])


def test_photos_alone_give_poses_level_and_bed(rtk_run, rtk_ground):
    flight, _, survey = rtk_run
    assert survey.frames.system.crs.to_epsg() == 32755
    assert to_true_frame(flight, survey, survey.local_from_cameras[:, :3, 3]) == pytest.approx(
        flight.compute_poses()[:, :3, 3], abs=0.03
    )
    assert survey.water.source == "refraction in the photos"
    # A pixel is 7 cm wide here.
    assert abs(measure_level_error_m(flight, survey)) < 2 * survey.water.sigma_m < 0.1
    assert abs(measure_bed_error_m(rtk_ground)) < 0.03


def test_a_photo_that_does_not_align_is_named_and_not_stored(rtk_run):
    _, directory, survey = rtk_run
    assert any("did not align" in note and "DJI_0099.JPG" in note for note in survey.notes)
    assert len(survey.photos) == len(list((directory / "out" / "images").iterdir())) == 20


def test_masks_leave_the_pit_dry(rtk_run, rtk_ground):
    flight, directory, survey = rtk_run
    points, true_z_m = rtk_ground
    is_pit = flight.site.is_behind_beach(points) & (true_z_m < -0.4)
    assert measure_mask_agreement(survey, directory) > 0.98
    assert is_pit.sum() > 100 and abs(np.median((points[:, 2] - true_z_m)[is_pit])) < 0.05


def test_a_drifting_raft_is_ignored_and_little_else(rtk_run):
    flight, _, survey = rtk_run
    store, directions = PhotoStore.from_survey(survey, images), compute_pixel_directions(flight.lens)
    is_ignored = np.array([store.get_image(index)[..., 3] == NO_DATA for index in range(len(store))])
    rays = [(pose[:3, 3], directions @ pose[:3, :3].T) for pose in flight.compute_poses()]
    is_raft = np.array([flight.locate_drifter(index).intersect_rays(*ray) < 100 for index, ray in enumerate(rays)])
    assert is_ignored[is_raft].mean() > 0.7 and is_ignored[~is_raft].mean() < 0.005


def test_a_level_that_the_photos_contradict_is_refused(rtk_run, tmp_path):
    with pytest.raises(SurveyError, match=r"the photos show the water 2\.\d\d m lower than the given water level"):
        prepare(rtk_run[1], tmp_path / "out", PrepareOptions(water_level=59.6))


def test_an_oversized_polygon_gives_the_extent(rtk_run, tmp_path):
    flight, directory, _ = rtk_run
    corners = np.array([[-30, -30, 0], [9.6, -30, 0], [9.6, 30, 0], [-30, 30, 0], [-30, -30, 0]])
    outline = {"type": "Polygon", "coordinates": [flight.frames.to_crs(corners)[:, :2].tolist()]}
    (tmp_path / "sea.json").write_text(json.dumps(outline))
    survey = prepare(directory, tmp_path / "out", PrepareOptions(water_polygon=tmp_path / "sea.json"))
    assert (
        measure_mask_agreement(survey, directory) > 0.98
        and abs(measure_level_error_m(flight, survey)) < 2 * survey.water.sigma_m
    )


@pytest.fixture(scope="module")
def consumer_input(tmp_path_factory):
    flight = replace(RTK, site=Site(seed=2), gps_sigma_m=0.5, gps_bias_m=(0.0, 0.0, 12.0))
    return flight, write_photos(flight, tmp_path_factory.mktemp("consumer"))


def test_control_above_and_under_the_water_georeferences_consumer_gnss(consumer_input, tmp_path):
    (flight, directory), xy_m = consumer_input, np.array([[-9, -6], [-8, 6], [10, -5], [9, 7], [1, -1.0]])
    targets = np.column_stack([xy_m, flight.site.sample_height_m(*xy_m.T)])
    tracks, lines = observe_points(make_true_survey(flight), targets, Water(0.0), 0.1)[0], [f"EPSG:{flight.epsg}"]
    for point, photo, (u, v) in zip(tracks.point_index, tracks.photo_index, tracks.pixels - 0.5, strict=True):
        x, y, z = flight.frames.to_crs(targets[point])
        lines.append(f"{x} {y} {z} {u} {v} DJI_{photo + 1:04d}.JPG {'CHK-' * int(point == 4)}t{point}")
    (tmp_path / "gcp_list.txt").write_text("\n".join(lines))
    survey = prepare(directory, tmp_path / "out", PrepareOptions(control=tmp_path / "gcp_list.txt"))
    (check,) = (marker for marker in survey.alignment.markers if marker.is_check)
    assert np.linalg.norm(check.error_m) < 0.05 and survey.alignment.height_sigma_m < 0.05
    assert abs(measure_bed_error_m(sweep_ground(flight, survey))) < 0.03


def test_consumer_gnss_gives_depths_and_is_shifted_to_a_gauge(consumer_input, tmp_path):
    flight, directory = consumer_input
    survey = prepare(directory, tmp_path / "out", PrepareOptions(water_level=57.5))
    assert any("moved by -11." in note for note in survey.notes)
    assert (
        abs(measure_level_error_m(flight, survey)) < 0.001
        and abs(measure_bed_error_m(sweep_ground(flight, survey))) < 0.08
    )
    assert survey.alignment.plan_sigma_m > 1 and 0.005 < survey.alignment.depth_sigma < 0.1


def test_a_tide_needs_its_table_and_is_then_followed(tmp_path):
    flight, table = replace(RTK, site=Site(seed=4), tide_m=0.6), tmp_path / "tide.csv"
    with pytest.raises(SurveyError, match=r"moves during the flight.*`tide`"):
        prepare(write_photos(flight, tmp_path), tmp_path / "out")
    table.write_text(
        "time,level\n"
        + "".join(f"{get_capture_time(n)},{57.5 + flight.compute_water_level_m(0, n)}\n" for n in (-5, 25))
    )
    survey = prepare(tmp_path, tmp_path / "out", PrepareOptions(tide=table, clock_offset=0))
    assert np.ptp(survey.water.tide_m) == pytest.approx(0.6)
    ground = sweep_ground(flight, survey)
    # The south is flown at low tide and the north at high tide.
    assert abs(measure_bed_error_m(ground, lambda points: points[:, 1] < -4)) < 0.03
    assert abs(measure_bed_error_m(ground, lambda points: points[:, 1] > 4)) < 0.03


def test_a_weir_needs_its_points_and_is_then_followed(tmp_path):
    flight, table = replace(RTK, site=Site(seed=5), weir_m=0.6), tmp_path / "edge.csv"
    with pytest.raises(SurveyError, match=r"steps by.*`water_points`"):
        prepare(write_photos(flight, tmp_path), tmp_path / "out")
    banks = np.vstack([flight.sample_waterline_m(24), flight.sample_waterline_m(24) * [0, 1, 1] - [18, 0, 0]])
    np.savetxt(table, flight.frames.to_crs(banks), "%.3f", ",", header="x,y,z", comments="")
    survey = prepare(tmp_path, tmp_path / "out", PrepareOptions(water_points=table))
    assert max(abs(measure_level_error_m(flight, survey, y)) for y in (-4.0, 4.0)) < 0.002
    ground = sweep_ground(flight, survey)
    south = measure_bed_error_m(ground, lambda points: points[:, 1] < -2)
    north = measure_bed_error_m(ground, lambda points: points[:, 1] > 2)
    # One level for both pools would set them 0.2 m apart. What they share is the small block's focal length.
    assert abs(north - south) < 0.03 and abs(north + south) / 2 < 3 * survey.alignment.height_sigma_m < 0.07


def test_turbid_water_takes_its_level_from_the_shoreline(tmp_path):
    flight = replace(RTK, site=Site(seed=6), attenuation_per_m=(4.0, 3.0, 3.5))
    survey = prepare(write_photos(flight, tmp_path), tmp_path / "out")
    assert (
        survey.water.source == "the shoreline"
        and abs(measure_level_error_m(flight, survey)) < survey.water.sigma_m < 0.15
    )
    assert measure_mask_agreement(survey, tmp_path) > 0.96


def test_water_too_shallow_to_show_its_level_raises_an_error(tmp_path):
    directory = write_photos(replace(RTK, site=Site(seed=8, depth_m=0.5), lines=3), tmp_path)
    with pytest.raises(SurveyError, match="seem to show water, but not its level; give `water_level`"):
        prepare(directory, tmp_path / "out")


def test_a_dry_survey_has_no_refraction(tmp_path):
    flight = replace(RTK, site=Site(seed=3), level_m=-30.0, lines=3)
    survey = prepare(write_photos(flight, tmp_path), tmp_path / "out")
    assert survey.water.refractive_index == 1 and measure_mask_agreement(survey, tmp_path) == 1
    points, true_z_m = sweep_ground(flight, survey)
    assert abs(np.median(points[:, 2] - true_z_m)) < 3 * survey.alignment.height_sigma_m < 0.15


def test_exact_cameras_are_unchanged(raw_survey, flight, tmp_path):
    shutil.copytree(raw_survey, tmp_path / "in", ignore=shutil.ignore_patterns("medium_masks"))
    survey = prepare(tmp_path / "in", tmp_path / "out")
    assert not survey.alignment.adjusted and "waterline" in survey.water.source
    assert to_true_frame(flight, survey, survey.local_from_cameras[:, :3, 3]) == pytest.approx(
        flight.compute_poses()[:, :3, 3], abs=1e-6
    )
