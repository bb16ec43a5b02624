"""The projection, the medium, the losses and densification, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from water_core.camera import Camera
from water_core.lens import Lens, compute_pixel_directions
from water_core.optics import decode_srgb
from water_core.water import Water
from water_splat.densification import DensificationStrategy, split_and_prune
from water_splat.gaussians import TRAINED_FIELDS, GaussianParameters, Gaussians, to_opponent_colours
from water_splat.layers import render_layers
from water_splat.losses import compute_losses
from water_splat.medium import Medium
from water_splat.render import composite_gaussians, cull_gaussians, project_gaussians
from water_splat.views import View, compute_view_geometry

LENS = Lens(64, 48, 60.0, 61.0, 31.0, 25.0, k1=-0.1, k2=0.02, p1=0.002)
DOWNWARD = torch.tensor(Rotation.from_euler("xz", [np.pi - 0.2, 0.4]).as_matrix()).float()
AERIAL_VIEW = View(LENS, DOWNWARD, torch.tensor([0.0, 0, 6]), Water(0.0))
SUBMERGED_VIEW = View(Lens(9, 9, 50.0, 50.0, 4.5, 4.5), torch.eye(3), torch.zeros(3))
ATTENUATION, BACKSCATTER, VEIL = torch.tensor([[0.3, 0.1, 0.12], [0.2, 0.15, 0.1], [0.05, 0.2, 0.25]])[..., None]


@pytest.fixture
def medium():
    medium = Medium(1, 5.0, is_enabled=True, is_aerial=False)
    medium.log_attenuation_per_m.data, medium.log_backscatter_per_m.data = ATTENUATION.log(), BACKSCATTER.log()
    medium.log_veiling_light.data = VEIL.log()
    return medium


def make_gaussians(means, sigmas, opacity=0.99, quats=(1.0, 0, 0, 0)):
    means = torch.as_tensor(means).float().T.contiguous()
    ones = torch.ones(1, means.shape[1])
    scales, quats = torch.tensor([sigmas]).T.log() * ones, torch.tensor([quats]).T.float() * ones
    colours = to_opponent_colours(0.7 * ones.repeat(3, 1))
    return Gaussians(means, scales, quats, (opacity * ones).logit(), colours, ones, ones, ones)


def make_floor(z_m):
    axis = np.arange(-9, 9, 0.12)
    return make_gaussians([(x, y, z_m) for x in axis for y in axis], (0.09, 0.09, 0.01))


def render_light(gaussians, medium, view):
    return composite_gaussians(project_gaussians(gaussians, medium, view), medium, view).light


def test_a_pixel_integrates_the_backscatter_between_the_gaussians(medium):
    ranges, opacity = [2.0, 5.0], 0.6
    actual = render_light(make_gaussians([(0, 0, r) for r in ranges], (0.2,) * 3, opacity), medium, SUBMERGED_VIEW)
    colour = float(decode_srgb(torch.tensor(0.7)))
    for channel, (a, b, veil) in enumerate(torch.cat([ATTENUATION, BACKSCATTER, VEIL], 1).tolist()):
        direct = sum(opacity * (1 - opacity) ** k * colour * np.exp(-a * r) for k, r in enumerate(ranges))
        segments = zip([0, *ranges], [*ranges, np.inf], strict=True)
        integrals = [quad(lambda r, b=b: b * np.exp(-b * r), *segment)[0] for segment in segments]
        backscatter = veil * sum((1 - opacity) ** k * integral for k, integral in enumerate(integrals))
        assert actual[channel, 4, 4].item() == pytest.approx(direct + backscatter, rel=1e-4)


def test_a_gaussians_range_gets_the_mediums_gradient(medium):
    gaussians = make_gaussians([(0.0, 0, 4)], (0.1,) * 3)
    gaussians.means.requires_grad_()
    projected = project_gaussians(gaussians, medium, SUBMERGED_VIEW)
    projected.light[0].backward()
    direct = projected.colours.detach() * (-4 * ATTENUATION).exp()
    expected = -ATTENUATION * direct + BACKSCATTER * VEIL * (-4 * BACKSCATTER).exp()
    assert gaussians.means.grad[2].item() == pytest.approx(expected[0].item(), rel=1e-4)


@torch.no_grad()
def test_a_lamp_follows_the_inverse_square_law_and_is_attenuated_both_ways(medium):
    medium.has_lamp = True
    medium.log_daylight.fill_(-30)
    ranges_m = torch.tensor([2.0, 5.0])
    normals = torch.tensor([[0.0], [0], [1]]).expand(3, 2)
    geometry = compute_view_geometry(SUBMERGED_VIEW, normals * ranges_m, normals, torch.ones(2, dtype=torch.bool))
    expected = (1 + 0.3**2) * (5 / ranges_m) ** 2 * (-2 * ATTENUATION * ranges_m).exp()
    assert_close(medium.compute_response(geometry, 1.0)[1], expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("water", [None, Water(0.0, (0.004, -0.002))])
def test_a_splat_has_the_moments_of_its_projected_points(medium, seed, water):
    rng = np.random.default_rng(seed)
    rotation, mean, sigmas = Rotation.random(random_state=seed), rng.uniform(-2, 2, 3) - [0, 0, 3], (0.06, 0.02, 0.04)
    lens, centre_m = LENS.downscale_intrinsics(0.05), np.array([0.0, -1, 9])
    gaussians = make_gaussians(mean[None], sigmas, quats=tuple(rotation.as_quat(scalar_first=True)))
    splats = project_gaussians(gaussians, medium, View(lens, DOWNWARD, torch.tensor(centre_m).float(), water)).splats
    points_m = mean + rotation.apply(rng.standard_normal((100_000, 3)) * sigmas)
    pixels = Camera(lens, DOWNWARD.double().numpy(), centre_m, water).project_points(points_m).pixels.T
    uu, uv, vv = splats.conics.detach()[:, 0].numpy()
    assert splats.centres_px.detach()[:, 0].numpy() == pytest.approx(pixels.mean(1), abs=0.07)
    covariance = np.linalg.inv([[uu, uv], [uv, vv]]) - 0.3 * np.eye(2)
    assert covariance == pytest.approx(np.cov(pixels), abs=0.04 * np.trace(covariance))


def test_refraction_shortens_a_submerged_vertical_gaussian(medium):
    view = replace(AERIAL_VIEW, lens=LENS.downscale_intrinsics(0.05))
    uu, uv, vv = project_gaussians(make_gaussians([(3.0, 1, -1)], (1e-4, 1e-4, 0.05)), medium, view).splats.conics
    ends_px = view.project_points(torch.tensor([[3.0, 1, -1.05], [3.0, 1, -0.95]])).pixels
    sigma_px = ((uu + vv) / (uu * vv - uv * uv) - 2 * 0.3).sqrt()
    assert sigma_px.item() == pytest.approx(torch.dist(*ends_px).item() / 2, rel=0.03)


def test_from_the_air_ranges_follow_kinked_rays_and_only_the_water_path_attenuates(medium):
    layers = render_layers(make_floor(-2.0), medium, AERIAL_VIEW)
    cos_air = -(compute_pixel_directions(LENS) @ DOWNWARD.numpy().T)[..., 2:]
    cos_water = np.sqrt(1 - (1 - cos_air**2) / 1.34**2)
    assert layers.is_solid.all() and layers.is_wet.all()
    assert layers.range_m.numpy() == pytest.approx(6 / cos_air + 2 / cos_water, abs=0.003)
    assert layers.points_m[..., 2].numpy() == pytest.approx(-2, abs=0.003)
    # Down from the sun and back to the camera; the surface reflects about 2 %.
    expected = 0.978 * np.exp(-ATTENUATION.numpy().T * (2 + 2 / cos_water))
    assert layers.transmission.numpy() == pytest.approx(expected, rel=0.02)


def test_a_dry_pit_has_no_refraction_and_no_water_path():
    points_m = torch.tensor([[1.0], [1], [-2]])
    geometry = compute_view_geometry(AERIAL_VIEW, points_m, points_m, torch.tensor([False]))
    assert_close(geometry.apparent_m, DOWNWARD.T @ (points_m - AERIAL_VIEW.centre_m[:, None]))
    assert geometry.water_path_m == 0 and geometry.fresnel_reflectance == 0


@pytest.mark.parametrize("water", [None, Water(0.0)])
def test_culling_changes_no_pixel(medium, water):
    gaussians, view = make_floor(-3.0), View(LENS, DOWNWARD, torch.tensor([0.0, 0, 3]), water)
    indices = cull_gaussians(gaussians, view, 5.0)
    assert len(indices) < 0.4 * gaussians.means.shape[1]
    expected = render_light(gaussians, medium, view)
    assert_close(render_light(gaussians.select_rows(indices), medium, view), expected, atol=2e-3, rtol=0)


def test_the_losses_have_their_closed_forms():
    checkerboard = (torch.arange(48)[:, None] + torch.arange(48)) % 2 * 2 - 1.0
    photo, alpha, has_data = torch.full((3, 48, 48), 0.5), torch.full((48, 48), 0.75), torch.ones(1, 48, 48)
    light = decode_srgb(photo + 0.03 * checkerboard)
    losses = compute_losses(light, alpha, 0 * light, photo, has_data)
    # The error's variance equals SSIM's constant, so the contrast-structure factor is 1 / 2.
    expected = {"colour": 0.8 * 0.03, "structure": 0.2 * 0.5, "solid": 0.02 * 0.25}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-3)
    assert compute_losses(light, alpha, decode_srgb(photo), photo, has_data)["solid"] == pytest.approx(0.02 * 0.75)


def test_splitting_preserves_the_moments_and_pruning_removes_transparent_gaussians():
    gaussians = make_gaussians([(0.0, 0, 0), (5, 0, 0), (9, 0, 0)], (0.1, 0.4, 0.01))
    gaussians.opacities[0, 0] = -6
    children, parents = split_and_prune(gaussians, torch.tensor([9.0, 1, 2]), 1)
    assert parents.tolist() == [1, 2, 2]
    assert children.means[:, 1:].mean(1).tolist() == pytest.approx([9, 0, 0])
    assert float(children.means[1, 1] ** 2 + children.scales[1, 1].exp() ** 2) == pytest.approx(0.4**2, rel=0.1)


def test_a_step_is_scaled_by_the_gaussians_size_and_damped_along_its_normal():
    gaussians = make_gaussians([(1.0, 2, 3)], (0.1, 0.4, 0.01))._replace(normal_step_scale=torch.tensor([[0.05]]))
    parameters = GaussianParameters()
    parameters.set_gaussians(gaussians, torch.device("cpu"))
    optimizers = {name: torch.optim.SGD([parameters[name]]) for name in TRAINED_FIELDS}
    strategy = DensificationStrategy(parameters, optimizers, growth=1.0, steps=1, photos=1, max_pixels=1)
    strategy.begin_step(1)
    parameters["means"].data += 1
    strategy.end_step(1)
    assert parameters["means"][:, 0].tolist() == pytest.approx([1.2, 2.2, 3.01])
