"""The water surface from points on its edge."""

from pathlib import Path

import numpy as np
import pytest

from water_core.errors import SurveyError
from water_sfm.waterline import fit_water_surface

ERROR_SOURCE = Path("points.csv")


def sample_banks(get_height_m, count=12, noise_m=0.01, seed=0, width_m=20.0):
    """Points along both banks of a winding river that runs north."""
    rng = np.random.default_rng(seed)
    y = np.tile(np.linspace(-50, 50, count), 2)
    x = 6 * np.sin(y / 15) + np.repeat([-0.5, 0.5], count) * width_m
    return np.column_stack([x, y, get_height_m(x, y) + rng.normal(0, noise_m, len(y))])


@pytest.mark.parametrize("seed", range(8))
def test_one_straight_shore_gives_level_water(seed):
    rng = np.random.default_rng(seed)
    points = np.column_stack([rng.normal(30, 0.3, 9), rng.uniform(-20, 20, 9), rng.normal(2, 0.01, 9)])
    water = fit_water_surface(points, 0.0, ERROR_SOURCE)
    assert water.slope == (0, 0) and water.offset_grid is None
    assert abs(water.level_m - 2) < 4 * water.sigma_m < 0.03


@pytest.mark.parametrize("seed", range(8))
def test_a_river_keeps_its_slope_and_rejects_outliers(seed):
    points = sample_banks(lambda x, y: 5 + 0.004 * y, seed=seed)
    points[[3, 17], 2] += [0.8, -1.5]
    water = fit_water_surface(points, 0.0, ERROR_SOURCE)
    assert water.offset_grid is None
    assert water.get_height_m(np.zeros(3), np.array([-40, 0, 40])) == pytest.approx([4.84, 5, 5.16], abs=0.015)


def test_a_weir_stays_a_step_between_level_pools():
    points = sample_banks(lambda x, y: 5 + 0.7 * (y > 0), count=40, noise_m=0.005)
    points[5, 2] += 1
    water, (x, y) = (
        fit_water_surface(points, 0.0, ERROR_SOURCE),
        np.meshgrid(np.linspace(-8, 8, 9), [-45, -20, -2.5, 2.5, 20, 45]),
    )
    assert water.get_height_m(x, y) == pytest.approx(5 + 0.7 * (y > 0), abs=0.02)


def test_a_surface_that_curves_down_a_river_is_followed():
    def get_height_m(x, y):
        return 5 + 0.4 * np.tanh(y / 25)

    water, y = (
        fit_water_surface(sample_banks(get_height_m, count=20, noise_m=0.003), 0.0, ERROR_SOURCE),
        np.linspace(-45, 45, 19),
    )
    assert water.get_height_m(6 * np.sin(y / 15), y) == pytest.approx(get_height_m(0, y), abs=0.015)


def test_a_wide_lake_is_level_on_the_curved_earth():
    radius_m, xy_m = 6_371_000.0, np.random.default_rng(0).uniform(-300, 1500, (15, 2))
    points = np.column_stack([xy_m, np.sqrt(radius_m**2 - (xy_m**2).sum(1)) - radius_m])
    water = fit_water_surface(points, 1 / radius_m, ERROR_SOURCE)
    assert water.slope == (0, 0) and water.offset_grid is None
    assert water.get_depth_m(points) == pytest.approx(0, abs=1e-4)


def test_one_point_is_a_level():
    assert fit_water_surface(np.array([[3.0, 4.0, 1.5]]), 0.0, ERROR_SOURCE).get_height_m(20.0, -7.0) == pytest.approx(
        1.5
    )


def test_points_on_a_hillside_raise_an_error():
    with pytest.raises(SurveyError, match="do not lie on one water surface"):
        fit_water_surface(np.random.default_rng(0).uniform([-20, -20, 0], [20, 20, 6], (10, 3)), 0.0, ERROR_SOURCE)
