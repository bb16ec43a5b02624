"""Downscaled photos in the form that matching kernels read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array, Float32
from water_core.camera_table import build_camera_table, pack_images
from water_core.contrast import normalize_contrast
from water_core.photo_store import PhotoStore, subsample_image
from water_core.progress import map_in_threads
from water_core.water import Water


class PhotoViews(NamedTuple):
    cameras: Array
    """A camera table, which indexes the other two fields."""
    intensity: Float32
    """From `normalize_contrast`, [pixels]. Its products between photos are correlations, whatever the exposure."""
    media: NDArray[np.uint8]


def build_store_cameras(store: PhotoStore, water: Water | None, downscale_factor: int) -> Array:
    return build_camera_table([store.get_camera(index, water) for index in range(len(store))], downscale_factor)


def build_photo_views(store: PhotoStore, water: Water | None, downscale_factor: int) -> PhotoViews:
    cameras = build_store_cameras(store, water, downscale_factor)
    images = list(map(store.get_image, range(len(store))))
    intensity = pack_images(cameras, map_in_threads(lambda image: normalize_contrast(image, downscale_factor), images))
    media = [subsample_image(image[..., 3], downscale_factor).ravel() for image in images]
    return PhotoViews(cameras, intensity, np.concatenate(media))
