"""Per-pixel features that distinguish water from land, whatever the exposure.

The four channels are log(red / green), log(blue / green), log(green) and log(local contrast) / 3.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from water_core.arrays import Array, Float32
from water_core.contrast import compute_contrast
from water_core.photo_store import NO_DATA, subsample_image

FOCAL_LENGTH_PX = 170
"""Features are computed at about this focal length, so that a pixel spans a third of a degree."""
_MAX_WATER_CONTRAST, _MIN_WATER_FRACTION = 0.02, 0.04


def compute_appearance_features(image: NDArray[np.uint8], factor: int) -> Float32:
    """Of a `PhotoStore` image downscaled by `factor`, [height, width, 4]; NaN where it has no data."""
    media = subsample_image(image[..., 3], factor)
    height, width = media.shape
    resized = cv2.resize(image[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)
    red, green, blue = np.moveaxis(np.log((resized[..., :3].astype(np.float32) + 8) / 263), -1, 0)
    high_passed = green - cv2.GaussianBlur(green, (0, 0), 1.5)
    contrast = compute_contrast(high_passed, lambda squares: cv2.GaussianBlur(squares, (0, 0), 1.5), 0.0) + 0.002
    features = np.dstack([red - green, blue - green, green, np.log(contrast) / 3])
    features[media == NO_DATA] = np.nan
    return features


def to_rgb(features: Float32) -> Float32:
    """From about 0 to 1, [..., 3]."""
    return np.exp(np.dstack([features[..., 0], np.zeros_like(features[..., 0]), features[..., 1]]) + features[..., 2:3])


def has_water_tint(features: Array) -> NDArray[np.bool_]:
    """Water absorbs red first. On land, little but paint is so much greener than red and yet as blue as green."""
    return (features[..., 0] < -0.2) & (np.abs(features[..., 1]) < 0.2)


def detect_open_water(features: Float32, tie_rows: Array, tie_columns: Array) -> NDArray[np.bool_]:
    """Large regions that are smooth, dark, not reddish and nearly free of tie points, [height, width]."""
    is_candidate = (features[..., [3, 0, 2]] < [np.log(_MAX_WATER_CONTRAST) / 3, 0.03, np.log(0.65)]).all(-1)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (max(is_candidate.shape) // 16 | 1,) * 2)
    labels, count = ndimage.label(cv2.morphologyEx(is_candidate.view(np.uint8), cv2.MORPH_OPEN, disc))
    area_fractions = np.bincount(labels.ravel()) / labels.size
    tie_fractions = np.bincount(labels[tie_rows, tie_columns], minlength=count + 1) / max(len(tie_rows), 1)
    return ((area_fractions > _MIN_WATER_FRACTION) & (tie_fractions < 0.4 * area_fractions))[labels] & (labels > 0)
