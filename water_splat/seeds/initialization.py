"""The initial Gaussians and medium. They come from matching, since gradient descent only refines a scene."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from water_core.errors import RunError
from water_core.optics import encode_srgb
from water_core.photo_store import PhotoStore
from water_core.survey import Survey
from water_mvs.seed.solid import find_seed
from water_mvs.surfels import Surfels, SurfelVisibility, normalize_vectors
from water_splat.gaussians import Gaussians, to_opponent_colours
from water_splat.medium import Medium
from water_splat.seeds.aerial import create_aerial_surfels
from water_splat.seeds.fitting import fit_medium
from water_splat.seeds.radiance import compute_srgb_derivative, compute_surfel_geometry, to_planar_tensor
from water_splat.seeds.underwater import create_underwater_surfels
from water_splat.views import View

_TANGENT_SIGMA, _NORMAL_SIGMA = 0.68, 0.1
"""In surfel sides."""
_OPACITY, _MAX_SCALE_RATIO, _MIN_CONFIRMED_COUNT = 0.95, 3, 1000
_CONFIRMED_STEP_SCALE, _ESTIMATED_STEP_SCALE = 0.05, 0.5
"""`Gaussians.normal_step_scale`, by how far a surfel may be from the true surface."""
_MIN_CONTRAST, _PRIOR_CONTRAST, _OPEN_WATER_TOLERANCE = 0.03, 0.05, 0.05
"""In sRGB. A surface's contrast is the difference between black and white on it, as seen through the water."""
_QUARTER_OFFSETS = 0.25 * np.array([[-1.0, 1, -1, 1], [-1, -1, 1, 1]])


@torch.no_grad()
def _estimate_colours(visibility: SurfelVisibility, views: Sequence[View], medium: Medium) -> tuple[Tensor, ...]:
    """Each surfel's own linear colour [3, n], whether any photo shows it, and whether many show open water there."""
    sums = torch.zeros(9, len(visibility.surfels.centres_m))
    for index, view in enumerate(views):
        indices, colours = visibility.sample_colours(index, _QUARTER_OFFSETS)
        geometry = compute_surfel_geometry(visibility.surfels.select_rows(indices), view)
        backscatter, transmission = medium.compute_response(geometry, gain := medium.compute_view_gain(view))
        background = medium(torch.zeros(()), geometry._replace(water_path_m=torch.tensor(medium.open_water_path_m)))
        slope = compute_srgb_derivative(light := torch.from_numpy(colours.T[:3]))
        is_open_water = ((light - background * gain) * slope).abs().amax(0) < _OPEN_WATER_TOLERANCE
        weight = (medium.typical_range_m / geometry.range_m) ** 4  # The nearest photos are the sharpest.
        terms = torch.cat([transmission * (light - backscatter) * slope**2, (transmission * slope) ** 2]) * weight
        terms = torch.cat([terms, torch.stack([weight, is_open_water, torch.ones_like(weight)])])
        sums.index_add_(1, torch.from_numpy(indices), terms)
    numerator, precision = (sums[:6] / (sums[6] + 1e-30)).split(3)
    mean = (numerator.sum(1, keepdim=True) / precision.sum(1, keepdim=True)).clamp(min=1e-3)
    # A fully attenuated channel takes the scene's mean hue, at the brightness that the other channels show.
    grey = ((mean * numerator).sum(0) + _PRIOR_CONTRAST**4) / ((mean * mean * precision).sum(0) + _PRIOR_CONTRAST**4)
    colours = (numerator + _PRIOR_CONTRAST**2 * grey * mean) / (precision + _PRIOR_CONTRAST**2)
    return colours, precision.amax(0) > _MIN_CONTRAST**2, 4 * sums[7] > sums[8]


def _to_gaussians(surfels: Surfels, colours: Tensor, step_scales: Tensor) -> Gaussians:
    lengths_m = np.linalg.norm(surfels.sides_m, axis=2)
    axes = np.concatenate([normalize_vectors(surfels.sides_m), surfels.normals[:, None]], 1)
    quats = to_planar_tensor(Rotation.from_matrix(axes.mT).as_quat(scalar_first=True))
    scales = to_planar_tensor(np.log(np.column_stack([_TANGENT_SIGMA * lengths_m, _NORMAL_SIGMA * lengths_m[:, 0]])))
    means, is_floodable = to_planar_tensor(surfels.centres_m), to_planar_tensor(surfels.is_floodable[:, None])
    opacities = torch.full_like(is_floodable, _OPACITY).logit()
    max_scales = scales.amax(0, True) + np.log(_MAX_SCALE_RATIO)
    colours = to_opponent_colours(encode_srgb(colours.clamp(1e-3, 1)))
    return Gaussians(means, scales, quats, opacities, colours, is_floodable, max_scales, step_scales[None])


def seed_scene(survey: Survey, store: PhotoStore, views: list[View], medium: Medium, lamp: bool | None) -> Gaussians:
    """Also fits `medium`. It and `views` must be on the CPU."""
    assert survey.bounds is not None
    if water := views[0].water:
        confirmed = surfels = create_aerial_surfels(find_seed(store, water, survey.bounds))
    else:
        confirmed, estimated = create_underwater_surfels(survey, store, medium.typical_range_m)
        surfels = Surfels.concatenate_rows([confirmed, estimated])
    confirmed_count = len(confirmed.centres_m)
    reliable = slice(confirmed_count if confirmed_count > _MIN_CONFIRMED_COUNT else None)
    fit_medium(medium, surfels.select_rows(reliable), store, views, False if water else lamp)
    colours, is_visible, is_open_water = _estimate_colours(SurfelVisibility(surfels, store, water), views, medium)
    is_estimated = torch.arange(len(is_visible)) >= confirmed_count
    if (mask := is_visible & ~(is_open_water & is_estimated)).sum() < 100:
        raise RunError("the survey", "its photos show no surface", "check the poses, and that the bed is in view")
    medium.brightness = max(float(np.quantile(colours[:, reliable][:, is_visible[reliable]].amax(0), 0.9)) / 0.7, 1.0)
    step_scales = torch.where(is_estimated, _ESTIMATED_STEP_SCALE, _CONFIRMED_STEP_SCALE)
    return _to_gaussians(surfels.select_rows(mask.numpy()), colours[:, mask] / medium.brightness, step_scales[mask])
