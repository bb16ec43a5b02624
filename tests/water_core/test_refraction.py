import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

from water_core.refraction import (
    NO_INTERSECTION,
    compute_apparent_depth,
    compute_refractive_index,
    kink_rays,
)

UP = np.array([0.0, 0.0, 1.0])
seeded_settings = settings(max_examples=60, derandomize=True, deadline=None)


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def make_descending_directions(rng, count):
    return normalize_vectors(np.column_stack([rng.uniform(-1.5, 1.5, (count, 2)), -np.ones(count)]))


@pytest.mark.parametrize("refractive_index", [1.0, 1.333, 1.34])
def test_refraction_obeys_snell_on_a_tilted_surface(refractive_index):
    normal, air = (
        normalize_vectors(np.array([0.03, -0.02, 1.0])),
        make_descending_directions(np.random.default_rng(0), 500),
    )
    water = kink_rays(np.array([0, 0, 9.0]), air, normal, 0.0, refractive_index).water_directions
    assert_allclose(np.linalg.norm(water, axis=1), 1)
    assert_allclose(refractive_index * np.cross(water, normal), np.cross(air, normal), atol=1e-14)
    assert (water @ normal < 0).all()


def test_a_ray_at_45_degrees_lands_where_trigonometry_says():
    rays = kink_rays(np.array([[0.0, 0, 30]]), normalize_vectors(np.array([[1.0, 0, -1]])), UP, 0.0, 1.34)
    angle = np.arcsin(np.sqrt(0.5) / 1.34)
    assert_allclose(
        rays.get_points(rays.surface_distance + 4 / np.cos(angle)), [[30 + 4 * np.tan(angle), 0, -4]], atol=1e-12
    )


def test_rays_stay_straight_when_masked_level_rising_or_already_submerged():
    origins = np.array([[0, 0, 5.0], [0, 0, 5], [0, 0, 5], [0, 0, -1]])
    directions = normalize_vectors(np.array([[1, 0, -1.0], [1, 0, 0], [1, 0, 1], [1, 0, -1]]))
    rays = kink_rays(origins, directions, UP, 0.0, 1.34, np.array([[False], [True], [True], [True]]))
    assert (rays.surface_distance == NO_INTERSECTION).all()
    assert_allclose(rays.get_points(np.full((4, 1), 20.0)), origins + 20 * directions)


def test_gradients_stay_finite_on_level_and_vertical_rays():
    directions = torch.tensor([[1.0, 0, 0], [0, 0, -1]], requires_grad=True)
    rays = kink_rays(torch.tensor([[0.0, 0, 5]]).expand(2, 3), directions, torch.tensor([0.0, 0, 1]), 0.0, 1.34)
    rays.get_points(torch.full((2, 1), 9.0)).sum().backward()
    assert directions.grad.isfinite().all()


def test_straight_down_the_bed_seems_shallower_by_the_index():
    assert compute_apparent_depth(4.0, 30.0, 0.0, 1.34) == pytest.approx(4 / 1.34)


@seeded_settings
@given(st.floats(0.01, 30), st.floats(1, 200), st.floats(0.01, 2))
def test_the_apparent_depth_follows_fermats_shortest_optical_path(depth, height, tangent):
    radius = tangent * height

    def compute_optical_path(entry):
        return np.hypot(entry, height) + 1.34 * np.hypot(radius - entry, depth)

    entry = minimize_scalar(compute_optical_path, bounds=(0, radius), method="bounded", options={"xatol": 1e-12}).x
    apparent_drop = height + compute_apparent_depth(depth, height, radius**2, 1.34)
    # The minimum of a path's length is flat, which limits how well it can be located.
    assert radius * height / apparent_drop == pytest.approx(entry, abs=2e-5)


def test_the_index_matches_the_published_values():
    assert compute_refractive_index(0, 20, 589.3) == pytest.approx(1.33300, abs=1e-5)
    assert compute_refractive_index(35, 20) == pytest.approx(1.34151, abs=1e-5)
