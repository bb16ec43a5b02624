"""Local contrast normalization, which removes exposure, veiling light and lamp falloff before photos are compared."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array, Float32
from water_core.kernels import serial_kernel
from water_core.photo_store import NO_DATA

type Blur = Callable[[Array], Array]


def make_masked_blur(weight: Array, sigma_px: float, radius_sigmas: float = 4.0) -> Blur:
    """A Gaussian mean weighted by `weight`, so that gaps leave no edge. Its input is premultiplied by `weight`."""
    size = (2 * round(radius_sigmas * sigma_px) + 1,) * 2
    total_weight = cv2.GaussianBlur(weight, size, sigma_px) + np.float32(1e-9)
    return lambda image: cv2.GaussianBlur(image, size, sigma_px) / total_weight


def compute_contrast(band_passed: Array, blur: Blur, floor: float) -> Array:
    """The local RMS. `floor`, in grey levels, keeps saturated areas and quantization steps from being amplified."""
    return np.sqrt(blur(band_passed * band_passed) + floor**2)


@serial_kernel
def _downscale_to_grey(image: NDArray[np.uint8], factor: int) -> tuple[Float32, Float32]:
    """The grey level premultiplied by the fraction of valid pixels in each block, and that fraction."""
    shape, scale = (image.shape[0] // factor, image.shape[1] // factor), np.float32(1 / factor**2)
    grey, weight = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for source_row in range(shape[0] * factor):
        pixels, row = image[source_row], source_row // factor
        for column in range(shape[1]):
            total, count = 0, 0
            for k in range(column * factor, (column + 1) * factor):
                is_valid = pixels[k, 3] != NO_DATA
                total += is_valid * (299 * pixels[k, 0] + 587 * pixels[k, 1] + 114 * pixels[k, 2])
                count += is_valid
            grey[row, column] += 0.001 * scale * total
            weight[row, column] += scale * count
    return grey, weight


def normalize_contrast(image: NDArray[np.uint8], downscale_factor: int) -> Float32:
    """Band-passed intensity of unit local RMS, [height, width], of a `PhotoStore` image; NaN where it has no data."""
    grey, weight = _downscale_to_grey(image, downscale_factor)
    blur = make_masked_blur(weight, 2.0)
    band_passed = make_masked_blur(weight, 0.6, 5.0)(grey) - blur(grey)
    band_passed /= compute_contrast(band_passed, lambda squares: blur(squares * weight), 0.05)
    return np.where(weight > 0.5, band_passed, np.nan)


def normalize_contrast_uint8(grey: Array, sigma_px: float) -> NDArray[np.uint8]:
    """High-passed intensity with a mean of 128 and a local RMS of 40, for feature detectors and trackers."""
    size = (2 * round(1.2 * sigma_px) + 1,) * 2

    def blur_image(image: Array) -> Array:
        return cv2.blur(cv2.blur(image, size), size)  # Unlike a Gaussian, two box filters cost the same at any width.

    high_passed = grey.astype(np.float32) - blur_image(grey.astype(np.float32))
    return (128.5 + 40 * high_passed / compute_contrast(high_passed, blur_image, 0.3)).clip(0, 255).astype(np.uint8)
