"""The field against known shapes, and the CPU kernels against the torch code that a GPU runs."""

from functools import partial

import numpy as np
import pytest
import torch
from nerfstudio.cameras.rays import Frustums
from torch.testing import assert_close

from bathyfacto.nerf.geometry import intersect_box
from bathyfacto.nerf.paper import compute_median_distance
from bathyfacto.nerf.surface import cpu, lattice
from bathyfacto.nerf.surface.appearance import Appearance
from bathyfacto.nerf.surface.field import Grid, SurfaceField
from bathyfacto.nerf.surface.losses import compute_misfit, compute_roughness, get_stencil
from bathyfacto.nerf.surface.seed import make_column_layout
from water_core.map_grid import MapGrid
from water_core.optics import decode_srgb
from water_core.water import Water
from water_mvs.seed.solid import Seed

COS_WATER_AT_45_DEG = np.cos(np.arcsin(0.5**0.5 / 1.34))


@pytest.fixture(scope="module")
def field():
    """A bed at z = -3 + x / 10, under a deck at z = 1 that is 2.1 m wide."""
    grid = MapGrid(-8.0, -8.0, 0.1, 161, 161)
    x, y = grid.compute_nodes_m()
    bed_m, is_3d = -3 + x / 10, np.abs(y) < 1.55
    top_m = np.where(np.abs(y) < 1.05, 1.0, bed_m)
    field = SurfaceField(0.05)
    field.initialize_from_seed(Seed(grid, top_m, bed_m, bed_m - 0.3 * is_3d, np.where(is_3d, 1.3, bed_m), bed_m < 0))
    field.colour.table.data.uniform_(generator=torch.Generator().manual_seed(0))
    return field.eval()


def cast_towards(targets, origin=(1.0, -9.0, 12.0)):
    origins = torch.tensor(origin).expand_as(targets)
    return Water(0.0).kink_rays(origins, torch.nn.functional.normalize(targets - origins, dim=-1))


@pytest.fixture(scope="module")
def rays():
    xy_m = torch.rand(3000, 2, generator=torch.Generator().manual_seed(1)) * 10 - 5
    return cast_towards(torch.nn.functional.pad(xy_m, (0, 1)))


def test_rays_hit_the_deck_or_the_bed_even_beneath_the_deck(field, rays):
    hits = field(rays, field.find_crossings(rays))
    x, y, z = rays.get_points(hits.distance_m).unbind(-1)
    on_bed = z < 0
    assert (hits.opacity == 1).all()
    assert_close(z[on_bed], -3 + x[on_bed] / 10, atol=2e-3, rtol=0)
    assert (on_bed & (y.abs() < 0.5)).sum() > 50
    assert (~on_bed).sum() > 300
    assert (y[~on_bed].abs() < 1.08).all() and ((z[~on_bed] - 0.875).abs() < 0.15).all()


def test_the_newton_step_corrects_an_inexact_crossing(field):
    crossings = field.find_crossings(rays := cast_towards(torch.tensor([[2.013, -4.017, 0.0]])))
    hits = field(rays, crossings._replace(solid=crossings.solid + 0.03))
    x, _, z = rays.get_points(hits.distance_m)[0].tolist()
    assert z == pytest.approx(-3 + x / 10, abs=1e-4)


def test_the_colours_gradient_by_the_heights_matches_a_finite_difference(field):
    rays, heights = cast_towards(torch.tensor([[2.013, -4.017, 0.0]])), field.shape.table
    (gradient,) = torch.autograd.grad(field(rays, field.find_crossings(rays)).nadir_rgb.sum(), heights)
    original, colours = heights.data.clone(), []
    for offset_m in (-1e-3, 1e-3):
        heights.data = original + offset_m
        colours.append(field(rays, field.find_crossings(rays)).nadir_rgb.sum().item())
    heights.data = original
    assert gradient.sum().item() == pytest.approx((colours[1] - colours[0]) / 2e-3, rel=0.02)


@pytest.mark.parametrize("name", ["shape", "colour"])
def test_both_interpolations_agree_in_values_derivatives_and_gradients(field, name):
    grid, rng = getattr(field, name), torch.Generator().manual_seed(2)
    points = (torch.rand(4000, 3, generator=rng) - 0.5) * torch.tensor([17.0, 5, 10])
    directions, weights = torch.randn(4000, 3, generator=rng), torch.randn(4000, 1, generator=rng)
    results = []
    for module in (cpu, lattice):
        values, derivatives = module.interpolate_table(grid.table, grid.lattice, points, directions)
        (gradient,) = torch.autograd.grad((values * weights).sum(), grid.table)
        scattered = torch.zeros_like(gradient)
        module.scatter_values(scattered, grid.lattice, points, weights.expand_as(values))
        assert_close(scattered, gradient)
        results.append((values, derivatives, gradient))
    assert_close(*results, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="aot_eager", fullgraph=True)])
def test_both_marches_find_the_same_crossings(field, rays, wrap):
    near, far = intersect_box(rays, field.box_m)
    arguments = field.shape.table.detach(), field.shape.lattice, rays, (near, far), 0.05
    crossings = cpu.march_rays(*arguments)
    reference = wrap(lattice.march_rays)(*arguments, int((far - near).max() / 0.1) + 3)
    assert (crossings.edge > 0).sum() > 20
    for actual, expected in zip(crossings, reference, strict=True):
        # Rounding may change the result for a ray that is exactly at a threshold.
        assert ((actual - expected).abs() > 1e-3).sum() <= 2


def test_a_ray_that_misses_the_scene_is_transparent(field):
    rays = cast_towards(torch.tensor([[1.0, -9, 20], [50, 0, 12], [90, 0, 0]]))
    hits = field(rays, field.find_crossings(rays))
    assert (hits.opacity == 0).all() and hits.nadir_rgb.isfinite().all()


def test_the_box_intersection_follows_the_refracted_segment():
    rays = cast_towards(torch.tensor([[10.0, 0, 0]]), origin=(0.0, 0.0, 10.0))
    near, far = intersect_box(rays, torch.tensor([[-50.0, -50, -4], [50, 50, 2]]))
    assert near.item() == pytest.approx(8 * 2**0.5)
    assert far.item() == pytest.approx(10 * 2**0.5 + 4 / COS_WATER_AT_45_DEG)


@torch.no_grad()
def test_an_oblique_view_adds_only_the_excess_water_path_and_reflectance():
    rays = cast_towards(torch.tensor([[0.0, 0, 0], [10, 0, 0]]), origin=(0.0, 0.0, 10.0))
    distance_m = rays.surface_distance + 4 / -rays.water_directions[:, 2:]
    nadir, oblique = decode_srgb(Appearance(1, 1.34)(torch.full((2, 3), 0.8), rays, distance_m, None))[:, 0].tolist()
    transmission = np.exp(-np.exp(-2) * (4 / COS_WATER_AT_45_DEG - 4))
    expected = nadir * transmission + 0.1 * (1 - transmission)
    assert nadir == pytest.approx(0.6038, abs=1e-4)
    # Water reflects 2.88 % at 45 degrees, and 2.11 % at normal incidence.
    assert oblique == pytest.approx(expected + (0.5 - expected) * (0.0288 - 0.0211), abs=2e-5)


def test_a_uniform_residual_counts_less_than_a_textured_one():
    observed, weight = torch.full((16, 3), 0.5), torch.ones(16, 1)
    alternating = torch.arange(16.0)[:, None] % 2 * 2 - 1
    assert compute_misfit(observed + 6 / 255 * alternating, observed, weight) == pytest.approx(10**0.5, rel=1e-4)
    assert compute_misfit(observed + 6 / 255, observed, weight) == pytest.approx((1 + 0.2 * 9) ** 0.5, rel=1e-4)


@pytest.mark.parametrize(("xx", "xy"), [(0.0, 0.0), (0.6, 0.0), (0.0, 0.8)])
def test_roughness_is_the_frobenius_norm_of_the_hessian_in_ground_pixels(xx, xy):
    map_grid, grid = MapGrid(0.0, 0.0, 0.5, 6, 6), Grid()
    x, y = map_grid.compute_nodes_m()
    height_m = (xx * x * x / 2 + xy * x * y + 0.3 * x - 0.2 * y).astype(np.float32)
    grid.set_table(map_grid, 0.5, make_column_layout(height_m, height_m, 0.5), height_m.reshape(-1, 1))
    roughness = compute_roughness(grid.table, grid.lattice, get_stencil(torch.device("cpu")), 0.25, 36)
    assert roughness.item() == pytest.approx(5 * (xx**2 + 2 * xy**2 + 0.05**2) ** 0.5 * 16 / 36, rel=1e-4)


def test_the_median_distance_is_interpolated_within_its_bin():
    starts, weights = torch.tensor([[[0.0], [1], [2]]]), torch.tensor([[[0.1], [0.4], [0.3]]])
    frustums = Frustums(torch.zeros(3), torch.ones(3), starts, starts + 1, starts)
    assert compute_median_distance(weights, frustums).item() == pytest.approx(1.75)
