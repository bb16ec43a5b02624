"""A view's per-pixel outputs: the light, the colour without the water, and the surface."""

from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from water_core.lens import Lens, compute_pixel_directions
from water_core.optics import decode_srgb, encode_srgb
from water_splat.gaussians import Gaussians
from water_splat.medium import Medium
from water_splat.raster.backend import rasterize_splats
from water_splat.render import composite_gaussians, cull_gaussians, project_gaussians
from water_splat.views import View

_MIN_SOLID_ALPHA, _MAX_THICKNESS_PX = 0.7, 6.0
_MIN_TRANSMISSION = 0.15
"""Below this transmission, a photo's noise would outweigh its detail."""


class Layers(NamedTuple):
    light: Float[Tensor, "height width 3"]
    """Linear, as are `restored` and `backscatter`."""
    restored: Float[Tensor, "height width 3"]
    """The surface's own colour. Open water keeps its colour."""
    backscatter: Float[Tensor, "height width 3"]
    transmission: Float[Tensor, "height width 3"]
    """The derivative of `light` by the surface's colour."""
    alpha: Float[Tensor, "height width 1"]
    range_m: Float[Tensor, "height width 1"]
    """Along the kinked ray; 0 in open water."""
    points_m: Float[Tensor, "height width 3"]
    """In the local frame."""
    is_wet: Bool[Tensor, "height width 1"]
    is_solid: Bool[Tensor, "height width 1"]
    """False in open water, and on silhouettes, where the range blends near and far surfaces."""


@lru_cache(4)
def _get_pixel_directions(lens: Lens, device: torch.device) -> Float[Tensor, "height width 3"]:
    return torch.from_numpy(compute_pixel_directions(lens)).float().to(device)


@torch.no_grad()
def render_layers(gaussians: Gaussians, medium: Medium, view: View) -> Layers:
    gaussians = gaussians.select_rows(cull_gaussians(gaussians, view, medium.typical_range_m))
    splats, geometry, colours, _ = projected = project_gaussians(gaussians, medium, view)
    response = medium.compute_response(geometry, medium.compute_view_gain(view))
    light, background, raster = composite_gaussians(projected, medium, view, colours, *response)
    alpha, background = raster.alpha[..., None], background.permute(1, 2, 0)
    _, colours, backscatter, transmission = raster.image.permute(1, 2, 0).split(3, -1)
    normals = geometry.normals * -(geometry.normals * geometry.view_directions).sum(0).sign()
    scalars = torch.stack([geometry.range_m, geometry.range_m.square(), geometry.water_path_m > 0])
    channels = torch.cat([gaussians.means - view.centre_m[:, None], normals, scalars])
    # Raise the opacities: 1 % of light from far behind is invisible, but would lengthen the range by centimetres.
    splats = splats._replace(opacities=4 * splats.opacities.square())
    sums, weights, _ = rasterize_splats(splats, channels, view.lens.width, view.lens.height)
    means = (sums / weights.clamp(min=1e-6)).permute(1, 2, 0)
    offsets_m, normals, mean_range_m, mean_range_sq, wet_fraction = means.split([3, 3, 1, 1, 1], -1)
    rays = view.cast_directions(_get_pixel_directions(view.lens, alpha.device), wet_fraction[..., 0] > 0.5)
    # The nearer of overlapping Gaussians weigh more, which biases their mean range but not their mean plane.
    plane_distance_m = ((offsets_m + view.centre_m - rays.get_points(mean_range_m)) * normals).sum(-1, keepdim=True)
    cosine = -(rays.get_directions(mean_range_m) * normals).sum(-1, keepdim=True).clamp(max=-0.1)
    pixel_m = mean_range_m / view.lens.fx
    range_m = mean_range_m - plane_distance_m.clamp(-4 * pixel_m, 4 * pixel_m) / cosine
    thickness_m = (mean_range_sq - mean_range_m.square()).clamp(min=0).sqrt() * cosine.clamp(min=0.25)
    return Layers(
        light=light.permute(1, 2, 0),
        restored=colours + (1 - alpha) * background.lerp(colours / alpha.clamp(min=1e-6), alpha.square()),
        backscatter=backscatter + (1 - alpha) * background,
        transmission=transmission,
        alpha=alpha,
        range_m=range_m * (alpha > 0.5),
        points_m=rays.get_points(range_m),
        is_wet=wet_fraction > 0.5,
        is_solid=(alpha > _MIN_SOLID_ALPHA) & (thickness_m < _MAX_THICKNESS_PX * pixel_m),
    )


def restore_photo(photo: Float[Tensor, "height width 3"], layers: Layers) -> Float[Tensor, "height width 3"]:
    """The model's colour without the water, plus the photo's residual detail. Both images are sRGB."""
    residual, transmission = decode_srgb(photo) - layers.light, layers.transmission
    # Fit the residual first as one gain, which the clearest channel determines; then the rest channel by channel.
    direct = transmission * layers.restored
    gain = (residual * direct).sum(-1, keepdim=True) / (direct.square().sum(-1, keepdim=True) + 0.01**2)
    remainder = (residual - gain * direct) * transmission / (transmission.square() + _MIN_TRANSMISSION**2)
    return encode_srgb((layers.restored * (1 + gain) + remainder).clamp(0, 1))
