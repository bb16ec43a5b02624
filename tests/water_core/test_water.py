"""Surfaces that slope, curve, vary and move with the tide, against closed forms and round trips."""

import numpy as np
import pytest

from water_core.water import SurfaceOffsetGrid, Water

EARTH_RADIUS_M = 6_371_000.0
RAMP = SurfaceOffsetGrid(-10.0, -20.0, 10.0, ((0.0, 0.1, 0.2), (0.05, 0.15, 0.25), (0.1, 0.2, 0.3), (0.15, 0.25, 0.35)))
WATERS = {
    "sloping": Water(1.0, (0.004, -0.01)),
    "curved": Water(1.0, curvature_per_m=1 / EARTH_RADIUS_M),
    "tidal": Water(1.0, (0.002, 0.0), tide_m=(-0.4, 0.1, 0.3)),
    "varying": Water(1.0, offset_grid=RAMP),
}


def make_rays(count=200):
    rng = np.random.default_rng(0)
    directions = np.column_stack([rng.uniform(-0.25, 0.25, (count, 2)), -np.ones(count)])
    origins = np.column_stack([rng.uniform(-2, 2, (count, 2)), rng.uniform(20, 25, count)])
    return origins, directions / np.linalg.norm(directions, axis=1, keepdims=True), rng.integers(3, size=(count, 1))


@pytest.mark.parametrize("name", WATERS)
def test_rays_refract_on_the_surface(name):
    water, (origins, directions, photo_indices) = WATERS[name], make_rays()
    rays = water.kink_rays(origins, directions, photo_indices=photo_indices)
    entry = rays.get_points(rays.surface_distance)
    assert entry[:, 2] == pytest.approx(water.get_height_m(entry[:, 0], entry[:, 1], photo_indices[:, 0]), abs=1e-6)


def test_an_offset_grid_that_is_a_plane_refracts_like_that_plane():
    origins, directions, _ = make_rays()
    actual, expected = (
        WATERS["varying"].kink_rays(origins, directions),
        Water(1.2, (0.01, 0.005)).kink_rays(origins, directions),
    )
    assert actual.get_points(actual.surface_distance + 5) == pytest.approx(
        expected.get_points(expected.surface_distance + 5), abs=1e-9
    )


def test_a_plumb_line_a_kilometre_out_meets_the_sphere_and_goes_straight_on():
    up = np.array([[1000.0, 0.0, np.sqrt(EARTH_RADIUS_M**2 - 1000.0**2)]]) / EARTH_RADIUS_M
    rays = Water(0.0, curvature_per_m=1 / EARTH_RADIUS_M).kink_rays(
        (EARTH_RADIUS_M + 50) * up - [0, 0, EARTH_RADIUS_M], -up
    )
    assert rays.surface_distance.item() == pytest.approx(50, abs=1e-6)
    assert rays.water_directions == pytest.approx(-up, abs=1e-9)


def test_each_photo_has_its_tide_and_a_free_camera_the_mean():
    water = Water(1.0, tide_m=(-0.4, 0.1, 0.3))
    origins, down = np.tile([0.0, 0.0, 11.0], (3, 1)), np.tile([0.0, 0.0, -1.0], (3, 1))
    assert water.kink_rays(
        origins, down, photo_indices=np.array([[2], [0], [1]])
    ).surface_distance.ravel() == pytest.approx([9.7, 10.4, 9.9])
    assert water.kink_rays(origins, down).surface_distance.ravel() == pytest.approx([10, 10, 10])


def test_only_a_step_is_white_water():
    water = Water(0.0, offset_grid=SurfaceOffsetGrid(0.0, 0.0, 1.0, ((0.0, 0.01, 0.02, 0.6, 0.6, 0.6),) * 2))
    assert water.is_near_fall(np.array([1.0, 2.5, 4.0]), np.zeros(3), 0.5).tolist() == [False, True, False]
