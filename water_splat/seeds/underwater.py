"""Surfels for an underwater survey: those that stereo confirms, and estimates wherever a photo then has none.

Inverse depth maps are 0 where unknown. `index` selects a photo of the store.
"""

import cv2
import numpy as np
from scipy.spatial import KDTree

from water_core.arrays import Array, Float32, Float64
from water_core.depth_files import load_depth, load_points
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.survey import Survey
from water_mvs.stereo import pinholes
from water_mvs.stereo.multi_view import create_plane_surfels, find_gaps, match_photos, remove_superseded_surfels
from water_mvs.surfels import Surfels, SurfelVisibility, compute_limited_slopes
from water_mvs.sweep import fill_gaps

_MAX_PHOTO_PIXELS, _MAX_TOTAL_PIXELS = 700e3, 80e6
_STEP_PX = 4
"""The spacing of estimated surfels."""


def _fill_inverse_depths(values: Array) -> Array:
    """Interpolate about a linear trend, since a plane's inverse depth is linear in the image."""
    is_valid, design = values > 0, np.dstack([*np.indices(values.shape), np.ones(values.shape)])
    if is_valid.sum() < 10:
        return fill_gaps(values, is_valid) if is_valid.any() else values
    trend = design @ np.linalg.lstsq(design[is_valid], values[is_valid])[0]
    return (fill_gaps(values - trend, is_valid) + trend).clip(0.7 * values[is_valid].min(), 2 * values[is_valid].max())


def _load_inverse_depths(survey: Survey, store: PhotoStore, undistorted: PhotoStore, index: int) -> Float32:
    """From the photo's depth map, every `_STEP_PX`."""
    lens = undistorted.lenses[index].downscale_intrinsics(_STEP_PX)
    if (path := survey.photos[store.photo_indices[index]].depth) is None:
        return np.zeros((lens.height, lens.width), np.float32)
    depth_m = pinholes.undistort_image(load_depth(path), store.lenses[index], lens, smooth=False)
    return np.divide(1, depth_m, out=np.zeros_like(depth_m), where=depth_m > 0)


def _rasterize_points(undistorted: PhotoStore, index: int, points_m: Float64, step_px: int) -> Float64:
    """The inverse depth of the nearest point in each square of `step_px`."""
    u, v, depth_m = pinholes.project_into_photo(undistorted, index, points_m)[1].T
    image = np.zeros((undistorted.lenses[index].height // step_px, undistorted.lenses[index].width // step_px))
    np.maximum.at(image, (v.astype(int) // step_px, u.astype(int) // step_px), 1 / depth_m)
    if len(cells := np.argwhere(image)) > 9:
        # A point far behind its neighbours is an outlier, or occluded in this photo.
        values = image[image > 0]
        image[image > 0] *= values > 0.7 * np.median(values[KDTree(cells).query(cells, 9)[1]], 1)
    return image


def _estimate_surfels(
    undistorted: PhotoStore, index: int, given: Float32, points_m: Float64, confirmed: SurfelVisibility, is_gap: Array
) -> Surfels:
    """From the `given` inverse depths, or else extrapolated from the confirmed surfels or the sparse points."""
    lens, pose = undistorted.lenses[index].downscale_intrinsics(_STEP_PX // 2), undistorted.local_from_cameras[index]
    ranges_m = confirmed.render_ranges(index)[0][:: _STEP_PX // 2, :: _STEP_PX // 2]
    values = np.sqrt(1 + (pinholes.compute_normalized_coordinates(lens, 2) ** 2).sum(0)) / ranges_m
    # Beside a silhouette, take the far side: an estimate that is too near occludes the scene in other photos.
    values = np.minimum(values, cv2.erode(np.where(values > 0, values, np.inf), np.ones((5, 5))))
    if (values > 0).mean() < 0.2:
        values = np.where(values > 0, values, _rasterize_points(undistorted, index, points_m, _STEP_PX))
    values = _fill_inverse_depths(np.where(given > 0, given, values))
    planes: Array = np.dstack([values, *(compute_limited_slopes(values, axis) / 2 for axis in (1, 0))])
    surfels = create_plane_surfels(planes, lens, pose[:3, :3], is_gap & (values > 0))
    return surfels._replace(centres_m=surfels.centres_m + pose[:3, 3])


def _count_occlusions(centres_m: Float64, confirmed: SurfelVisibility, undistorted: PhotoStore) -> Array:
    """The number of photos in which each point occludes confirmed surface."""
    counts = np.zeros(len(centres_m), int)
    for index, pose in enumerate(undistorted.local_from_cameras):
        is_in_frame, projections = pinholes.project_into_photo(undistorted, index, centres_m)
        columns, rows = projections[:, :2].T.astype(int) // 2
        confirmed_m = confirmed.render_ranges(index)[0][rows, columns]
        ranges_m = np.linalg.norm(centres_m[is_in_frame] - pose[:3, 3], axis=1)
        counts[is_in_frame] += np.isfinite(confirmed_m) & (ranges_m < 0.9 * confirmed_m)
    return counts


def create_underwater_surfels(survey: Survey, store: PhotoStore, typical_range_m: float) -> tuple[Surfels, Surfels]:
    """The confirmed and the estimated surfels, from only the photos in `store`."""
    assert survey.points is not None
    points_m = load_points(survey.points).positions_m
    undistorted = pinholes.undistort_photos(store, min(_MAX_PHOTO_PIXELS, _MAX_TOTAL_PIXELS / len(store)))
    given = [_load_inverse_depths(survey, store, undistorted, index) for index in range(len(store))]
    initial: list[Array] = []
    for index, values in enumerate(given):
        values = np.where(values[2::4, 2::4], values[2::4, 2::4], _rasterize_points(undistorted, index, points_m, 16))
        initial.append(_fill_inverse_depths(values) if values.any() else values + 1 / typical_range_m)
    surfels = match_photos(undistorted, pinholes.select_stereo_views(undistorted, points_m), initial)
    confirmed, estimated = (SurfelVisibility(part, undistorted, None) for part in surfels)
    for index in range(len(store)):
        remaining = np.delete(np.arange(len(estimated.surfels.ranges_m)), estimated.find_superseded(index))
        estimated.set_surfels(estimated.surfels.select_rows(remaining))
        is_gap = find_gaps(confirmed, index, _STEP_PX) & find_gaps(estimated, index, _STEP_PX)
        is_gap &= undistorted.get_image(index)[_STEP_PX // 2 :: _STEP_PX, _STEP_PX // 2 :: _STEP_PX, 3] != NO_DATA
        added = _estimate_surfels(undistorted, index, given[index], points_m, confirmed, is_gap)
        estimated.set_surfels(Surfels.concatenate_rows([estimated.surfels, added]))
    estimates = remove_superseded_surfels(estimated.surfels, confirmed.surfels, undistorted)
    return confirmed.surfels, estimates.select_rows(_count_occlusions(estimates.centres_m, confirmed, undistorted) < 2)
