"""Photos resampled to pinhole cameras, between which planes map by homographies."""

from functools import lru_cache

import cv2
import numpy as np

from water_core.arrays import Array, Float64
from water_core.camera import project_through_lens
from water_core.lens import Lens, unproject_pixel
from water_core.photo_store import PhotoStore
from water_mvs.source_views import rank_source_views

_MAX_HALF_FIELD_TANGENT, _CANDIDATE_COUNT = 1.8, 192


def _fit_pinhole(lens: Lens, max_pixels: float) -> Lens:
    """Covers the field of `lens` with at most about `max_pixels`. Its sides are multiples of 16."""
    x, y = np.clip(lens.sample_border_directions(), -_MAX_HALF_FIELD_TANGENT, _MAX_HALF_FIELD_TANGENT)
    focal_px = min(lens.fx, np.sqrt(max_pixels / (np.ptp(x) * np.ptp(y))))
    width, height = (int(np.ceil(np.ptp(side) * focal_px / 16 - 1e-6)) * 16 for side in (x, y))
    return Lens(width, height, focal_px, focal_px, -x.min() * focal_px, -y.min() * focal_px)


@lru_cache(4)
def compute_normalized_coordinates(lens: Lens, step: int = 1) -> Float64:
    """x/z and y/z at the centre of each block of `step` x `step` pixels, [2, rows, columns]."""
    u, v = np.meshgrid(*((np.arange(side // step) + 0.5) * step for side in (lens.width, lens.height)))
    return np.stack(unproject_pixel(lens, u, v))


@lru_cache(2)
def _compute_undistortion_map(lens: Lens, pinhole: Lens) -> Float64:
    x, y = compute_normalized_coordinates(pinhole)
    u, v, is_visible = project_through_lens(lens, (x, y, 1.0), -1.0)
    return np.where(is_visible, [u, v], -10.0)


def undistort_image(image: Array, lens: Lens, pinhole: Lens, smooth: bool) -> Array:
    """Resample an image that spans the frame of `lens`, at any size, to `pinhole`. It is zero outside that frame."""
    if smooth and (downscale_factor := lens.fx / pinhole.fx) > 1.2:
        image = cv2.GaussianBlur(image, (0, 0), 0.4 * downscale_factor)
    scale = np.reshape([image.shape[1] / lens.width, image.shape[0] / lens.height], (2, 1, 1))
    u, v = (_compute_undistortion_map(lens, pinhole) * scale - 0.5).astype(np.float32)
    return cv2.remap(image, u, v, cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST)


def undistort_photos(store: PhotoStore, max_pixels: float) -> PhotoStore:
    """With at most about `max_pixels` in each photo."""
    pinholes = {lens: _fit_pinhole(lens, max_pixels) for lens in set(store.lenses)}
    lenses = [pinholes[lens] for lens in store.lenses]
    result = PhotoStore.allocate_pixels(lenses, store.local_from_cameras, store.photo_indices)
    for index, lens in enumerate(store.lenses):
        source, target = store.get_image(index), result.get_image(index)
        target[:] = undistort_image(source, lens, pinholes[lens], smooth=True)
        target[..., 3] = undistort_image(source[..., 3].copy(), lens, pinholes[lens], smooth=False)
    return result


def project_into_photo(store: PhotoStore, index: int, points_m: Float64) -> tuple[Array, Float64]:
    """A mask of the points [n, 3] in a photo's frame, and (u, v, depth) of those."""
    pixels, depth_m, is_visible = store.get_camera(index).project_points(points_m)
    return is_visible, np.column_stack([pixels[is_visible], depth_m[is_visible]])


def select_stereo_views(store: PhotoStore, points_m: Float64) -> list[Array]:
    """Each photo's source views, from the sparse points [n, 3]."""
    points_m, source_views = np.random.default_rng(0).permutation(points_m)[:20_000], []
    for index, lens in enumerate(store.lenses):
        # Use the nearest point in each image cell: along a transect, most in the frame are far ahead and not visible.
        is_visible, projections = project_into_photo(store, index, points_m)
        order = np.argsort(projections[:, 2])
        nearest = order[np.unique(projections[order, :2] // (lens.width / 16) @ [1, 1000], return_index=True)[1]]
        source_views.append(rank_source_views(store, index, points_m[is_visible][nearest], _CANDIDATE_COUNT))
    return source_views
