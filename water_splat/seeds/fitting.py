"""The medium's initial values, from the colours of the same surface patches at different ranges.

Each patch's own colour is solved in closed form at every step, which leaves a few dozen parameters to optimise.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from water_core.optics import encode_srgb
from water_core.photo_store import PhotoStore
from water_mvs.surfels import Surfels, SurfelVisibility
from water_splat.medium import Medium
from water_splat.seeds import radiance
from water_splat.seeds.radiance import RadianceSamples
from water_splat.views import View

_EFFECTIVE_SAMPLE_COUNT = 2000
"""Far below the true count, since real errors are correlated."""
_DARK_NOISE_SRGB, _DARK_WEIGHT = 0.02, 2.0
"""How far noise may take a pixel below the backscatter, and the weight of the penalty beyond that."""
_LAMP_RESIDUAL_RATIO = 0.88
"""A lamp is accepted if it reduces the residuals' sigma to this fraction. A false negative is the worse error."""
_PRIOR_SIGMAS = {"veil_slopes": 0.5, "vignetting": 0.5, "log_gains": 0.5, "lamp_offset": 0.7, "lamp_beam": 2.0}
_PRIOR_SIGMAS |= {"lamp_backscatter": 1.0, "log_daylight": 2.0, "daylight_slopes": 1.0}


def _solve_colours(medium: Medium, samples: RadianceSamples, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each sample's residual and backscatter [3, n]; each patch's colour and its precision [3, patches]."""
    light, _, patches, cameras, geometry = samples
    # The gradient of plain indexing is summed in thread order, which would make the fit irreproducible.
    backscatter, transmission = medium.compute_response(geometry, medium.compute_gains().index_select(1, cameras))
    zeros, weighted = torch.zeros(3, int(patches.max()) + 1), weights * transmission
    precision = zeros.index_add(1, patches, weighted * transmission) + 1e-8
    colours = zeros.index_add(1, patches, weighted * (light - backscatter)) / precision
    return backscatter + transmission * colours.index_select(1, patches) - light, backscatter, colours, precision


def _compute_prior_cost(medium: Medium, colours: Tensor, precision: Tensor, paths_m: Tensor) -> Tensor:
    """Weak priors. They matter only where the ranges vary too little, as from the air or at a constant altitude."""
    weights = (precision / (precision + precision.median(1, keepdim=True).values)).detach()
    weights = weights / weights.sum(1, keepdim=True)
    mean = (weights * colours).sum(1, keepdim=True)
    colours, paths_m = colours - mean, paths_m - (weights * paths_m).sum(1, keepdim=True)
    variances = (weights * colours.square()).sum(1) * (weights * paths_m.square()).sum(1)
    log_mean = mean.clamp(min=1e-4).log()
    deviations = (
        (weights * colours * paths_m).sum(1) / (variances + 1e-12).sqrt() / 0.1,  # Colour is uncorrelated with range.
        (log_mean - log_mean.mean()) / 0.3,  # The grey-world assumption.
        (medium.log_attenuation_per_m + np.log(2 * medium.typical_range_m)) / 1.5,
        (medium.log_backscatter_per_m - medium.log_attenuation_per_m) / 0.5,
        (medium.log_veiling_light + 2) / 1.5,
        (medium.sky - 0.5) / 0.3,
        *(getattr(medium, name) / sigma for name, sigma in _PRIOR_SIGMAS.items()),
    )
    return torch.stack([deviation.square().sum() for deviation in deviations]).sum() / 2


def _fit_parameters(medium: Medium, samples: RadianceSamples, round_count: int) -> float:
    """Iteratively reweighted least squares with Cauchy weights. Returns the residuals' robust sigma, in sRGB."""
    patches, srgb_derivative = samples.patch_indices, radiance.compute_srgb_derivative(samples.light)
    counts, is_open_water = torch.bincount(patches), samples.geometry.water_path_m >= medium.open_water_path_m
    paths_m = torch.bincount(patches, samples.geometry.water_path_m * ~is_open_water) / counts
    max_backscatter = encode_srgb(samples.min_light) + _DARK_NOISE_SRGB
    weights, sigma = srgb_derivative.square(), 1.0

    def evaluate_cost() -> Tensor:
        medium.zero_grad()
        residuals, backscatter, colours, precision = _solve_colours(medium, samples, weights)
        # No pixel is darker than its backscatter. In real footage, shadows constrain it better than ranges do.
        excess = (encode_srgb(backscatter) - max_backscatter).clamp(min=0) / _DARK_NOISE_SRGB
        data_cost = (weights * residuals.square()).mean() / sigma**2 + excess.square().log1p().mean() * _DARK_WEIGHT
        cost = _EFFECTIVE_SAMPLE_COUNT / 2 * data_cost + _compute_prior_cost(medium, colours, precision, paths_m)
        cost.backward()
        if all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in medium.parameters()):
            return cost
        medium.zero_grad()
        return torch.tensor(1e9)  # A trial step overflowed. The line search backtracks from this, but not from NaN.

    for round_index in range(round_count + 1):
        with torch.no_grad():
            residuals = _solve_colours(medium, samples, weights)[0] * srgb_derivative
            sigma = max(1.48 * float(residuals[:, counts[patches] > 1].abs().median()), 2e-4)
            # Open water is added late, so without its own sigma it would all be rejected as outliers.
            sigmas = sigma + is_open_water * residuals[:, is_open_water].abs().nanmedian().nan_to_num()
            weights = srgb_derivative.square() / (1 + (residuals / (2.4 * sigmas)).square())
        if round_index < round_count:
            torch.optim.LBFGS(medium.parameters(), max_iter=60, line_search_fn="strong_wolfe").step(evaluate_cost)
    return sigma


def fit_medium(medium: Medium, surfels: Surfels, store: PhotoStore, views: Sequence[View], lamp: bool | None) -> None:
    """If `lamp` is None, detect whether one moved with the camera."""
    medium.has_lamp = bool(lamp)
    visibility = SurfelVisibility(surfels, store, views[0].water)
    samples = radiance.concatenate_samples(list(radiance.sample_patches(visibility, views)))
    if len(samples.patch_indices) - len(samples.patch_indices.unique()) < 20:
        return
    with_lamp = copy.deepcopy(medium)
    sigma = _fit_parameters(medium, samples, 2)
    if lamp is None:
        with_lamp.has_lamp = True
        if _fit_parameters(with_lamp, samples, 2) < _LAMP_RESIDUAL_RATIO * sigma:
            medium.load_state_dict(with_lamp.state_dict())
    if views[0].water is None:
        samples = radiance.concatenate_samples([samples, *radiance.sample_open_water(store, visibility, views, medium)])
    _fit_parameters(medium, samples, 3)
    medium.zero_grad()
    medium.is_measured = medium.is_enabled
