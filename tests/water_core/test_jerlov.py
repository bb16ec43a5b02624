import jerlov
import numpy as np
import pytest

from water_core.jerlov import (
    JERLOV_TYPES,
    compute_absorption_and_scattering,
    compute_jerlov_optics,
    find_nearest_jerlov_type,
    integrate_channels,
)
from water_core.optics import Optics

VEILING_LIGHT = (0.1, 0.2, 0.3)


@pytest.mark.parametrize("name", JERLOV_TYPES)
def test_a_type_is_recognised_from_jerlovs_own_diffuse_attenuation(name):
    diffuse = tuple(integrate_channels(jerlov.water(name, source="jerlov1976").kd(np.arange(415.0, 701.0, 5.0))))
    # The two sets were measured decades apart, and differ most in blue.
    assert compute_jerlov_optics(name, VEILING_LIGHT).attenuation_per_m == pytest.approx(diffuse, rel=0.3, abs=0.02)
    assert find_nearest_jerlov_type(Optics(diffuse, diffuse, VEILING_LIGHT)) == name


def test_the_channels_keep_the_measured_order():
    absorption, scattering = np.moveaxis([compute_absorption_and_scattering(name) for name in JERLOV_TYPES], 1, 0)
    assert (np.diff(absorption, axis=0) > 0).all() and (np.diff(scattering, axis=0) > 0).all()
    assert list(absorption[:, 2] > absorption[:, 1]) == [False, False, True, True, True, True]
    assert integrate_channels(np.full(58, 0.3)) == pytest.approx(0.3)


def test_water_outside_the_range_gets_the_extreme_types():
    assert [find_nearest_jerlov_type(Optics((value,) * 3, VEILING_LIGHT, VEILING_LIGHT)) for value in (0.0, 9.0)] == [
        "IB",
        "5C",
    ]
