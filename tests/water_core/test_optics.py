import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from water_core.optics import apply_water_optics, compute_fresnel_reflectance, decode_srgb, encode_srgb


def test_srgb_round_trips_and_has_its_known_middle():
    srgb = np.linspace(0, 1, 256)
    assert_allclose(encode_srgb(decode_srgb(srgb)), srgb, atol=1e-7)
    assert decode_srgb(np.array(0.5)) == pytest.approx(0.21404, abs=1e-5)


def test_srgb_encoding_has_finite_gradients_at_and_below_black():
    light = torch.tensor([-0.1, 0.0, 0.5], requires_grad=True)
    decode_srgb(encode_srgb(light)).sum().backward()
    assert_allclose(light.grad, 1, rtol=1e-4)


def test_water_halves_the_light_over_its_half_length_and_ends_as_the_veil():
    radiance = apply_water_optics(np.array(0.8), np.array([0, np.log(2) / 0.3, 1e3]), 0.3, 0.3, 0.1)
    assert_allclose(radiance, [0.8, 0.45, 0.1])


def test_reflectance_straight_down_and_at_brewsters_angle():
    assert compute_fresnel_reflectance(1.0, 1.0, 1.34) == pytest.approx((0.34 / 2.34) ** 2)
    angle = np.arctan(1.34)
    assert compute_fresnel_reflectance(np.cos(angle), np.sin(angle), 1.34) == pytest.approx(np.cos(2 * angle) ** 2 / 2)
