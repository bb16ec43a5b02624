"""The sweep's height map against the simulated ground."""

from dataclasses import replace

import numpy as np
import pytest

from data_adapters.photos import images
from water_core.camera import Camera
from water_core.camera_table import build_camera_table
from water_core.lens import Lens
from water_core.map_grid import MapGrid
from water_core.photo_store import LAND, WATER, PhotoStore
from water_core.survey import Photo, Survey, load_survey
from water_core.water import Water
from water_mvs.footprints import compute_footprints_m
from water_mvs.mosaic import build_mosaic
from water_mvs.point_table import build_point_table, compute_apparent_point, cull_cameras
from water_mvs.sweep import fill_gaps, select_heights, sweep_pyramid


def measure_bed_errors(prepared, flight, **water_changes):
    """True depths and height errors of the matched nodes under the flight, and the fraction that is matched."""
    survey = load_survey(prepared)
    store, water, bounds = PhotoStore.from_survey(survey, images), replace(survey.water, **water_changes), survey.bounds
    *_, height_map = sweep_pyramid(store, water, bounds.low_m, bounds.high_m, bounds.pixel_m, [8, 4, 2])
    nodes_m = flight.frames.from_crs(
        survey.frames.to_crs(np.dstack([*height_map.grid.compute_nodes_m(), height_map.height_m]))
    )
    x, y, z = np.moveaxis(nodes_m, -1, 0)
    is_covered, expected_m = (np.abs(x) < 6) & (np.abs(y) < 4), flight.site.sample_height_m(x, y)
    box_distance_m = np.min([box.compute_distance_m(nodes_m) for box in flight.site.boxes], 0)
    is_bed = is_covered & height_map.is_matched & (expected_m < -1) & (box_distance_m > 0.5)
    return -expected_m[is_bed], (z - expected_m)[is_bed], height_map.is_matched[is_covered].mean()


def test_the_bed_is_found_at_its_depth(prepared, flight):
    _, errors_m, matched_fraction = measure_bed_errors(prepared, flight)
    assert matched_fraction > 0.9 and abs(np.median(errors_m)) < 0.015 and np.median(np.abs(errors_m)) < 0.05


def test_straight_rays_find_it_too_shallow_by_snells_law(prepared, flight):
    depths_m, errors_m, _ = measure_bed_errors(prepared, flight, refractive_index=1.0)
    # A quarter at nadir, and two fifths at 45 degrees.
    assert 0.25 < np.median(errors_m / depths_m) < 0.4


def test_the_store_holds_the_medium_of_the_masks(prepared, flight):
    store = PhotoStore.from_survey(load_survey(prepared), images, [5, 2])
    assert np.mean(store.get_image(1)[..., 3] == np.where(flight.render_photo(2)[1], WATER, LAND)) > 0.995


@pytest.mark.parametrize("seed", range(5))
def test_culling_keeps_every_visible_point_and_few_others(flight, seed):
    rng = np.random.default_rng(seed)
    lens = replace(flight.lens, k1=-0.1).crop_intrinsics((*rng.integers(0, 140, 2).tolist(), 90, 70))
    camera = Camera.from_pose(lens, flight.compute_poses()[seed], Water(0.4, tuple(rng.normal(0, 0.015, 2))))
    points_m = rng.uniform([-20, -20, -3], [20, 20, 3], (200_000, 3))
    cameras, points = build_camera_table([camera]), build_point_table(camera.water, *points_m.T, 1.34)
    is_visible = camera.project_points(points_m, margin_px=0.5).is_visible
    assert is_visible.sum() > 500 and all(cull_cameras(cameras, points, k, k + 1) for k in np.flatnonzero(is_visible))
    assert sum(len(cull_cameras(cameras, points, k, k + 1)) for k in range(20_000)) < 1.6 * is_visible[:20_000].sum()


def test_a_mosaic_projects_through_the_local_slope_of_the_water(flight):
    water, grid = Water(0.0, curvature_per_m=0.005), MapGrid(-3.0, -3.0, 0.5, 13, 13)
    camera = Camera.from_pose(flight.lens, flight.compute_poses()[5], water)
    v, u = np.indices((flight.lens.height, flight.lens.width))
    nodes_m = np.dstack([*grid.compute_nodes_m(), np.full(grid.shape, -3.0)])
    points = build_point_table(water, *nodes_m.transpose(2, 0, 1), 1.34)
    photos = (np.dstack([u, v, u, v]) + bias for bias in (50, 0, -9))
    mosaic = build_mosaic(build_camera_table([camera] * 3), photos, grid, points)
    pixels, _, is_visible = camera.project_points(nodes_m, margin_px=0.5)
    assert is_visible.sum() > 100 and (mosaic[is_visible, :2] == np.floor(pixels[is_visible])).all()


def test_an_apparent_point_allows_for_the_tide(flight):
    water, point_m = Water(0.0, (0.01, -0.02), tide_m=(0.7,)), np.array([1.0, 2.0, -3.0])
    camera = Camera.from_pose(flight.lens, flight.compute_poses()[0], water, 0)
    apparent_m = compute_apparent_point(build_camera_table([camera])[0], build_point_table(water, *point_m, 1.34), 0)
    assert apparent_m - camera.centre_m == pytest.approx(camera.compute_sight_lines(point_m))


def test_the_selected_height_is_the_vertex_of_a_parabola():
    grid, min_steps = MapGrid(0.0, 0.0, 0.5, 2, 2), np.array([-3, -2, -4, -1])
    scores = np.float32(1 - 0.1 * (min_steps[:, None] + np.arange(7) - 1.3) ** 2)
    assert select_heights(scores.ravel(), grid, min_steps, 7 * np.arange(5))[1] == pytest.approx(np.full((2, 2), 0.65))


def test_a_grid_interpolates_a_plane_exactly():
    grid = MapGrid.from_corners([-3, 2], [4, 6], 0.5)
    x, y = grid.compute_nodes_m()
    assert grid.interpolate_values(2 * x - y, np.array([0.3, 3.9]), np.array([2.2, 5.1])) == pytest.approx([-1.6, 2.7])


def test_gaps_are_filled_from_their_surroundings():
    ramp, is_valid = np.tile(np.arange(12.0), (12, 1)), np.ones((12, 12), bool)
    is_valid[4:7, 4:7] = False
    assert fill_gaps(np.where(is_valid, ramp, 1e6), is_valid) == pytest.approx(ramp, abs=0.1)


def test_a_nadir_footprint_is_the_field_of_view_at_the_flying_height(flight):
    pose = np.diag([1.0, -1, -1, 1])
    pose[:3, 3] = 5, 7, 22
    survey = Survey(flight.frames, (Lens(80, 60, 100.0, 100.0, 40.0, 30.0),), (Photo("a", 0, pose),), water=Water(2.0))
    assert compute_footprints_m(survey, 1.5)[0] == pytest.approx(np.array([[-3, 1], [13, 13]]))
    assert compute_footprints_m(survey, 0.1)[0] == pytest.approx(np.array([[3, 5], [7, 9]]))
