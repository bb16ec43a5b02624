"""PSNR and SSIM of images against the same views without water, as means over the frames."""

from typing import NamedTuple

import torch

from water_core.arrays import Array
from water_core.studio.metrics import compute_image_metrics

_MAX_PSNR_DB = 100.0


class ImageErrors(NamedTuple):
    psnr_db: float
    ssim: float


def compute_image_errors(images: Array, clear: Array, masks: Array) -> ImageErrors:
    """Both are sRGB in [0, 1], [frames, h, w, 3]. `masks` [frames, h, w] exclude open water, which has no colour."""
    rows = []
    for *pair, mask in zip(*map(torch.as_tensor, (images, clear, masks)), strict=True):
        if mask.any():
            predicted, true = (image.float().clamp(0, 1) * mask[..., None] for image in pair)
            metrics = compute_image_metrics(predicted, true, mask=mask)
            rows.append([min(metrics["psnr"], _MAX_PSNR_DB), metrics["ssim"]])
    return ImageErrors(*torch.tensor(rows).mean(0).tolist())
