"""Removal of the water's colour from the bed's."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from water_core.arrays import Float64
from water_core.optics import apply_water_optics, decode_srgb, encode_srgb

_BIN_COUNT, _MIN_BIN_SAMPLES = 24, 20
_MIN_TRANSMITTANCE = 0.15
"""A channel that transmits less of the bed's light shows mostly noise."""

type WaterColour = tuple[Float64, Float64, Float64]
"""The median bed colour, the extinction per metre of depth and the veiling light, each [3] and linear."""


def fit_water_colour(light: Float64, depth_m: Float64) -> WaterColour | None:
    """Fit the convergence of three quantiles of `light` [n, 3] with depth. None if too few depth bins have samples."""
    bins = np.digitize(depth_m, np.linspace(0, np.quantile(depth_m, 0.99) + 1e-3, _BIN_COUNT + 1)) - 1
    masks = [mask for index in range(_BIN_COUNT) if (mask := bins == index).sum() >= _MIN_BIN_SAMPLES]
    if len(masks) < 4:
        return None
    depths_m = np.array([[[np.median(depth_m[mask])]] for mask in masks])
    observed = np.array([np.quantile(light[mask], [0.1, 0.5, 0.9], 0) for mask in masks]) + 1e-3
    initial = np.log([*observed[0], np.full(3, 0.3), observed[-1, 1]]).ravel()

    def compute_residuals(log_parameters: Float64) -> Float64:
        *beds, extinction, veil = np.exp(log_parameters).reshape(5, 3)
        predicted = apply_water_optics(np.array(beds), depths_m, extinction, extinction, veil)
        # A weak prior fixes the parameters that a narrow range of depths leaves undetermined.
        return np.concatenate([np.log(predicted / observed).ravel(), 0.02 * (log_parameters - initial)])

    solution = least_squares(compute_residuals, initial, loss="soft_l1", f_scale=0.05)
    _, bed, _, extinction, veil = np.exp(solution.x).reshape(5, 3)
    return bed, extinction, veil


def remove_water_colour(rgb: NDArray[np.uint8], depth_m: Float64, water: WaterColour) -> NDArray[np.uint8]:
    """sRGB [n, 3] as it would look dry. Rows whose `depth_m` [n] is NaN are unchanged."""
    is_wet, restored = ~np.isnan(depth_m), rgb.copy()
    light, depth_m = decode_srgb(np.arange(256) / 255)[rgb[is_wet]], depth_m[is_wet, None]
    bed, extinction, veil = water
    transmittance = np.exp(-extinction * depth_m)
    signal = transmittance * (light - apply_water_optics(bed, depth_m, extinction, extinction, veil)) / bed
    # A weak channel takes its contrast from the others, because dividing by its transmittance would amplify noise.
    grey = signal.sum(1, keepdims=True) / ((transmittance**2).sum(1, keepdims=True) + (_MIN_TRANSMITTANCE / 2) ** 2)
    contrast = (signal + grey * _MIN_TRANSMITTANCE**2) / (transmittance**2 + _MIN_TRANSMITTANCE**2)
    restored[is_wet] = np.round(255 * encode_srgb((bed * (1 + contrast)).clip(0, 1)))
    return restored
