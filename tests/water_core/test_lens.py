import cv2
import numpy as np
import pytest

from water_core.lens import Lens, compute_pixel_directions, project_direction, unproject_pixel


def make_random_lens(rng):
    width = int(rng.integers(300, 9000))
    height, focal = int(width * rng.uniform(0.55, 1.4)), width * rng.uniform(0.6, 2)
    centre = np.array([width, height]) * rng.uniform(0.47, 0.53, 2)
    terms = rng.uniform(-1, 1, 7) * [2, 0.3, 0.1, 0.03, 0.005, 0.003, 0.003]
    return Lens(width, height, focal, focal * rng.uniform(0.99, 1.01), *centre, *terms)


def test_every_pixel_within_the_valid_radius_returns_to_itself():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lens = make_random_lens(rng)
        u, v = rng.uniform(-0.1, 1.1, (2, 200)).clip(0, 1) * [[lens.width], [lens.height]]
        x, y = unproject_pixel(lens, u, v)
        is_valid = lens.get_pixel_radius(u, v) <= lens.max_valid_radius
        assert np.isfinite(x + y).all() and is_valid.any()
        assert np.hypot(*(np.array(project_direction(lens, x, y)) - [u, v]))[is_valid].max() < 1e-5, lens


def test_projection_agrees_with_opencv():
    rng = np.random.default_rng(1)
    lens = Lens(4000, 3000, 3000, 3010, 2020, 1490, 0, -0.2, 0.08, -0.02, 0, 1e-3, -2e-3)
    x, y = rng.uniform(-0.6, 0.6, (2, 100))
    matrix, terms = (
        np.array([[3000.0, 0, 2020], [0, 3010, 1490], [0, 0, 1]]),
        np.array([-0.2, 0.08, 1e-3, -2e-3, -0.02]),
    )
    expected = cv2.projectPoints(np.column_stack([x, y, np.ones(100)]), np.zeros(3), np.zeros(3), matrix, terms)[0]
    np.testing.assert_allclose(np.transpose(project_direction(lens, x, y)), expected[:, 0], atol=1e-8)


def test_downscaled_and_resized_lenses_see_the_same_directions():
    rng = np.random.default_rng(2)
    for _ in range(50):
        lens, factor, (x, y) = make_random_lens(rng), int(rng.integers(2, 9)), rng.uniform(-0.3, 0.3, 2)
        u, v = project_direction(lens, x, y)
        assert project_direction(lens.downscale_intrinsics(factor), x, y) == pytest.approx((u / factor, v / factor))
        assert project_direction(lens.resize_intrinsics(301, 207), x, y) == pytest.approx(
            (u * 301 / lens.width, v * 207 / lens.height)
        )


def test_the_valid_radius_is_where_the_polynomial_turns_back():
    # r (1 + k1 r²) peaks at 2/3 of r = 1 / sqrt(-3 k1).
    lens = Lens(400, 300, 260, 260, 200, 150, k1=-0.3)
    assert lens.max_valid_radius == pytest.approx(2 / 3 / np.sqrt(0.9), rel=0.01)
    assert np.isfinite(compute_pixel_directions(lens)).all()
    assert Lens(400, 300, 400, 400, 200, 150, k1=-0.3).max_valid_radius == np.inf
