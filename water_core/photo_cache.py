"""Downscaled copies of a flight's photos in a scratch directory: all that preparation reads of their pixels.

They are written while each photo is decoded for storage. Later steps read those of one neighbourhood at a time.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from water_core.appearance import FOCAL_LENGTH_PX, compute_appearance_features
from water_core.arrays import Array, Float32
from water_core.camera import Camera
from water_core.camera_table import build_camera_table, pack_images
from water_core.contrast import normalize_contrast
from water_core.lens import Lens
from water_core.photo_reader import PhotoReader
from water_core.photo_store import LAND, mark_media, subsample_image
from water_core.photo_views import PhotoViews
from water_core.survey import Photo, Survey

MAX_SIDE = 1600
"""In pixels. Larger photos are downscaled for tie point matching."""
_CODES_PER_UNIT, _NAN_CODE = 25, 255
"""Normalized intensity stays within ±5 and is stored in a byte. Quantization adds noise of 0.01 to its RMS of 1."""
_INTENSITY_FROM_CODE = np.append((np.arange(_NAN_CODE) - 127) / _CODES_PER_UNIT, np.nan).astype(np.float32)
_SATURATION_LEVEL = 245


def compute_downscale_factor(lenses: Sequence[Lens], max_side: int) -> int:
    return math.ceil(max(max(lens.width, lens.height) for lens in lenses) / max_side)


class DownscaledPhotoCache:
    def __init__(self, directory: Path, lenses: Sequence[Lens], for_ties: bool) -> None:
        """`lenses` are those of the stored photos, to which the downscale factors are relative."""
        self._directory, self._lenses = directory, lenses
        focal_px = min(lens.fy for lens in lenses)
        self.coarse_factor = max(2, round(focal_px / 80))  # A pixel then spans about a degree, whatever the camera.
        self.appearance_factor = max(2, round(focal_px / FOCAL_LENGTH_PX))
        self.tie_factor = compute_downscale_factor(lenses, MAX_SIDE)
        self._factors = {self.coarse_factor, self.appearance_factor, *[self.tie_factor] * for_ties}

    def estimate_bytes_per_pixel(self) -> float:
        return sum(factor**-2.0 for factor in self._factors) + 18 / self.appearance_factor**2

    def _get_path(self, photo: Photo, suffix: str) -> Path:
        assert photo.image is not None
        return self._directory / f"{photo.image.stem}.{suffix}"

    def add_photo(self, photo: Photo, image: NDArray[np.uint8], reader: PhotoReader) -> None:
        """`image` is sRGB and alpha, [height, width, 4]. Its alpha is overwritten."""
        mark_media(image, photo, self._lenses[photo.lens_index], reader)
        for factor in self._factors:
            codes = (normalize_contrast(image, factor) * _CODES_PER_UNIT + 127.5).clip(0, _NAN_CODE - 1)
            np.save(self._get_path(photo, f"intensity{factor}.npy"), np.fmin(codes, _NAN_CODE).astype(np.uint8))
        for factor in (self.coarse_factor, self.appearance_factor):
            np.save(self._get_path(photo, f"media{factor}.npy"), subsample_image(image[..., 3], factor))
        np.save(self._get_path(photo, "appearance.npy"), compute_appearance_features(image, self.appearance_factor))
        is_saturated = cv2.inRange(image, np.array([_SATURATION_LEVEL] * 3 + [0]), np.full(4, 255))
        if cv2.countNonZero(is_saturated):
            bits = np.packbits(is_saturated * (image[..., 3] != LAND), 1)
            np.savez_compressed(self._get_path(photo, "saturation.npz"), bits)

    def read_appearance(self, photo: Photo) -> Float32:
        return np.load(self._get_path(photo, "appearance.npy"))

    def read_media(self, photo: Photo, factor: int) -> NDArray[np.uint8]:
        return np.load(self._get_path(photo, f"media{factor}.npy"))

    def read_saturation_mask(self, photo: Photo) -> NDArray[np.uint8] | None:
        """At full size, 1 on saturated pixels that no mask labels as land; None if no pixel is saturated."""
        if not (path := self._get_path(photo, "saturation.npz")).exists():
            return None
        with np.load(path) as archive:
            return np.unpackbits(archive["arr_0"], 1, self._lenses[photo.lens_index].width)

    def read_intensity(self, photo: Photo, factor: int, slices: Array = ...) -> Float32:
        """As `normalize_contrast` returns it. Only the part that `slices` select is read from disk."""
        codes = np.load(self._get_path(photo, f"intensity{factor}.npy"), "r")[slices]
        return np.asarray(cv2.LUT(codes, _INTENSITY_FROM_CODE))

    def read_views(self, survey: Survey, factor: int, photo_indices: Sequence[int]) -> PhotoViews:
        photos = [survey.photos[index] for index in photo_indices]
        table = build_camera_table([Camera.from_survey(survey, index, survey.water) for index in photo_indices], factor)
        media = np.concatenate([self.read_media(photo, factor).ravel() for photo in photos])
        return PhotoViews(table, pack_images(table, (self.read_intensity(photo, factor) for photo in photos)), media)
