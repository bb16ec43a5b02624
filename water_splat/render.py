"""Projecting Gaussians through the water and compositing them, for either rasteriser.

With compositing weights w, a pixel is Σ w (c exp(-a r) + B (1 - exp(-b r))) + (1 - Σ w) B: the medium applies to each
Gaussian at its own range, and the background is open water.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import interpolate

from water_core.camera import cast_through_lens
from water_core.lens import Lens, project_direction
from water_core.optics import decode_srgb
from water_core.studio.backend import compile_for_training
from water_splat.gaussians import Gaussians
from water_splat.medium import Medium
from water_splat.raster.backend import Raster, Splats, rasterize_splats
from water_splat.views import View, ViewGeometry, compute_view_geometry

_BLUR_PX_SQ = 0.3
"""Added to every projected variance, as in splat viewers."""
_NEAR_PLANE = 0.02
"""As a fraction of the typical range."""
_FRUSTUM_MARGIN, _BACKGROUND_CELL_PX, _FINITE_DIFFERENCE_STEP = 0.03, 16, 1e-2


@lru_cache(1024)
def _get_frustum_normals(lens: Lens, device: torch.device) -> Float[Tensor, "5 3"]:
    """Of the four sides and the near plane, pointing inwards, in the camera frame."""
    border = lens.sample_border_directions()
    (left, top), (right, bottom) = np.min(border, 1) - _FRUSTUM_MARGIN, np.max(border, 1) + _FRUSTUM_MARGIN
    return torch.tensor([[1, 0, -left], [-1, 0, right], [0, 1, -top], [0, -1, bottom], [0, 0, 1]]).float().to(device)


@torch.no_grad()
def cull_gaussians(gaussians: Gaussians, view: View, typical_range_m: float) -> Int[Tensor, " m"]:
    """The indices of those that may overlap the image."""
    means, radii_m = gaussians.means, 3 * torch.maximum(gaussians.scales[0], gaussians.scales[1]).exp()
    if water := view.water:
        depths_m = (water.get_plane_height_m(means[0], means[1]) - means[2]).clamp(min=0)
        lifts_m = depths_m * (1 - 1 / water.refractive_index)
        means, radii_m = torch.stack([means[0], means[1], means[2] + lifts_m]), radii_m + lifts_m
    normals = _get_frustum_normals(view.lens, means.device) @ view.rotation.T
    distances_m = torch.addmm(-normals @ view.centre_m[:, None], normals, means)
    return ((distances_m[:4].amin(0) > -radii_m) & (distances_m[4] > _NEAR_PLANE * typical_range_m)).nonzero()[:, 0]


def _linearize_lens(lens: Lens, directions: Float[Tensor, "2 n"], max_radius_sq: float) -> tuple[Tensor, Tensor]:
    """The pixels [2, n] of `directions`, and their Jacobians [2, 2, n].

    Beyond `max_radius_sq` the lens is extrapolated linearly, since its polynomial may fold back into the frame.
    """
    with torch.no_grad():
        clamped = directions * (max_radius_sq / directions.square().sum(0)).sqrt().clamp(max=1)
        x, y = clamped[:, None] + _FINITE_DIFFERENCE_STEP * torch.eye(2, 3, device=directions.device)[..., None]
        pixels = torch.stack(project_direction(lens, x, y))
        jacobians = (pixels[:, :2] - pixels[:, 2:]) / _FINITE_DIFFERENCE_STEP
    return pixels[:, 2] + (jacobians * (directions - clamped)).sum(1), jacobians


class ProjectedGaussians(NamedTuple):
    splats: Splats
    geometry: ViewGeometry
    colours: Float[Tensor, "3 n"]
    """Linear, without the water."""
    light: Float[Tensor, "3 n"]
    """At the sensor, at unit gain."""


def _project_gaussians(gaussians: Gaussians, medium: Medium, view: View, max_radius_sq: float) -> ProjectedGaussians:
    axes = gaussians.compute_axes()
    geometry = compute_view_geometry(view, gaussians.means, axes[2], gaussians.is_floodable[0] > 0)
    depths_m = geometry.apparent_m[2].clamp(min=_NEAR_PLANE * medium.typical_range_m)
    directions = geometry.apparent_m[:2] / depths_m
    centres_px, jacobians = _linearize_lens(view.lens, directions, max_radius_sq)
    with torch.no_grad():
        right, down, forward = view.rotation.T[..., None]
        x, y = directions.clamp(-(max_radius_sq**0.5), max_radius_sq**0.5)
        # Pixels per metre along each local axis, [2, 3, n]. Refraction compresses submerged Gaussians vertically.
        jacobians = (jacobians[:, :1] * (right - x * forward) + jacobians[:, 1:] * (down - y * forward)) / depths_m
        jacobians[:, 2] *= geometry.apparent_depth_ratio
    sigmas_m = gaussians.scales.exp()
    u_px, v_px = (axes * jacobians[0]).sum(1) * sigmas_m, (axes * jacobians[1]).sum(1) * sigmas_m
    uu, uv, vv = u_px.square().sum(0) + _BLUR_PX_SQ, (u_px * v_px).sum(0), v_px.square().sum(0) + _BLUR_PX_SQ
    conics = torch.stack([vv, -uv, uu]) / (uu * vv - uv * uv).clamp(min=_BLUR_PX_SQ**2)
    colours = decode_srgb(gaussians.compute_srgb())
    splats = Splats(centres_px, conics, gaussians.opacities[0].sigmoid(), depths_m.detach())
    return ProjectedGaussians(splats, geometry, colours, medium(colours, geometry))


def project_gaussians(gaussians: Gaussians, medium: Medium, view: View) -> ProjectedGaussians:
    # Compiled code would be specialised on each index.
    view = replace(view, camera_index=None, photo_index=view.photo_index if view.water and view.water.tide_m else None)
    return compile_for_training(_project_gaussians, gaussians.means)(gaussians, medium, view, view.lens.max_radius_sq)


@lru_cache(1024)
def _get_background_directions(lens: Lens, device: torch.device) -> Float[Tensor, "3 rows columns"]:
    axes = ((np.arange(n := -(-side // _BACKGROUND_CELL_PX)) + 0.5) * side / n for side in (lens.width, lens.height))
    return torch.from_numpy(np.stack(cast_through_lens(lens, *np.meshgrid(*axes)))).float().to(device)


def compute_background(medium: Medium, view: View) -> tuple[Float[Tensor, "3 rows columns"], ViewGeometry]:
    """The light of open water on a coarse grid over the image, at the view's exposure; and its row-major geometry."""
    grid = _get_background_directions(view.lens, view.rotation.device)
    directions, path_m = grid.flatten(1), torch.full_like(grid[0].flatten(), medium.open_water_path_m)
    geometry = ViewGeometry(directions, view.rotation @ directions, directions, path_m, path_m)
    return (medium(grid.new_zeros(()), geometry) * medium.compute_view_gain(view)).view(grid.shape), geometry


class Composite(NamedTuple):
    light: Float[Tensor, "3 height width"]
    """Linear, at the view's exposure."""
    background: Float[Tensor, "3 height width"]
    raster: Raster
    """Its image holds the Gaussians' light, then any extra channels."""


def composite_gaussians(projected: ProjectedGaussians, medium: Medium, view: View, *extras: Tensor) -> Composite:
    """`extras` are further channels to rasterise, [k, n]."""
    channels = torch.cat([projected.light * medium.compute_view_gain(view), *extras])
    raster = rasterize_splats(projected.splats, channels, view.lens.width, view.lens.height)
    background = interpolate(compute_background(medium, view)[0][None], raster.alpha.shape, mode="bilinear")[0]
    foreground = raster.image[:3] if extras else raster.image
    return Composite(torch.addcmul(foreground, 1 - raster.alpha, background), background, raster)
