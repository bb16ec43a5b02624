"""The losses of a render against its photo."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from water_core.optics import encode_srgb
from water_core.studio.metrics import compute_ssim_terms

_STRUCTURE_WEIGHT, _ALPHA_WEIGHT = 0.2, 0.02
_OPEN_WATER_TOLERANCE, _WINDOW_PX = 0.025, 8
"""Open water is within this sRGB of the background throughout 5 x 5 windows of this size."""


def _average_windows(image: Tensor) -> Tensor:
    """8 x 8 pixels at a stride of 4, which costs a tenth of the usual SSIM."""
    return avg_pool2d(avg_pool2d(image, 4), 2, 1)


def compute_losses(light: Tensor, alpha: Tensor, background: Tensor, photo: Tensor, has_data: Tensor) -> dict:
    """`light` and `background` are linear and `photo` is sRGB, [3, height, width]. `has_data` has one channel."""
    errors = (encode_srgb(light) - photo) * has_data
    errors = errors * ((photo < 1) | (errors < 0))  # Where the sensor clipped, any brighter light is correct.
    grey = photo.mean(0, keepdim=True)
    _, structure = compute_ssim_terms(grey + errors.mean(0, keepdim=True), grey, _average_windows)
    with torch.no_grad():
        difference = avg_pool2d(photo, _WINDOW_PX) - encode_srgb(avg_pool2d(background, _WINDOW_PX))
        is_open_water = max_pool2d(difference.abs().amax(0, keepdim=True), 5, 1, 2) < _OPEN_WATER_TOLERANCE
    # Otherwise the background could replace a translucent scene, or Gaussians could replace open water.
    alpha = avg_pool2d(alpha[None], _WINDOW_PX)
    alpha_errors = torch.where(is_open_water, alpha, 1 - alpha) * avg_pool2d(has_data, _WINDOW_PX)
    return {
        "colour": (1 - _STRUCTURE_WEIGHT) * errors.abs().mean(),
        "structure": _STRUCTURE_WEIGHT * (1 - structure).mean(),
        "solid": _ALPHA_WEIGHT * alpha_errors.mean(),
    }
