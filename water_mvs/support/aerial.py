"""The support and uncertainty of a flight's samples. docs/uncertainty.md gives the model and its calibration.

A trained field has a surface even where no photo shows one, so only photo-consistency counts. Intensities are from
`normalize_contrast`; the mean product of those of two different photos contains no noise.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numba import prange

from water_core.arrays import Array, Float32, Float64
from water_core.camera_table import build_plane_table, get_plane, project_point, sample_bilinear
from water_core.kernels import parallel_kernel
from water_core.photo_store import PhotoStore
from water_core.photo_views import build_photo_views
from water_core.surface_samples import COVERAGE_FACTOR, SPACING_PIXELS, PhotoHits
from water_core.survey import Bounds
from water_core.water import Water
from water_mvs.source_views import MIN_VIEWS
from water_mvs.support.neighbours import PointGridIndex, build_point_index, fit_planes, sum_neighbours
from water_mvs.support.open_water import create_voxel_grid
from water_mvs.support.voxels import VoxelSums

_DOWNSCALE_FACTOR, _BLOCK_SIZE = 2, 256
_CORE_RADIUS, _PATCH_RADIUS, _NEIGHBOURHOOD_RADIUS = 2, 6, 10
"""In sample spacings: where the photos must agree, where a height is matched, and where unsupported ground counts."""
_FULL_PATCH_WEIGHT = 68.0
"""Of a patch of planar ground, minus a margin for the positions of its samples."""
_WEAK_CORRELATION = 0.3
_NOISE_FACTOR, _BOUNDARY_FACTOR, _UNSUPPORTED_FACTOR, _WEAK_SLOPE_FACTOR = 7.5, 55.0, 20.0, 18.0
_ROUGHNESS_FACTOR, _FLOOR_PX = 0.7, 0.02
"""The factors convert each term to ground pixels. They are fitted to the true errors of five surveys together."""
_MAX_BOUND_M, _MAX_BOUND_RANGE_PX = 0.22, (1.5, 6.0)
"""The largest 95 % bound from matching that is delivered, and the ground pixels to which that limit is clamped."""


class _HitHeights(NamedTuple):
    """The heights [rows, columns] at which one photo's rays hit, as in `PhotoHits`, and the corners around the hits."""

    heights_m: Float32
    stride: int
    box_m: Float64


class PhotoConsistency(NamedTuple):
    """Each field is [points]. Derivatives are per ground pixel that the point moves along its normal."""

    view_counts: Float32
    cross_covariance: Float32
    """The mean product of the intensities in two different photos."""
    mean_square: Float32
    negative_gradient: Float32
    """Of half the variance among the photos: zero where they agree best."""
    hessian: Float32
    """The variance among the photos of the intensity's derivative: the square of texture times parallax."""


@parallel_kernel
def _add_photo(
    sums: Float32, blocks: Array, intensity: Float32, cameras: Array, surface: Array, hits: _HitHeights, pixel_m: float
) -> None:
    """Add one camera's view of each unoccluded point: one whose ray hit at the point's height."""
    (points, normals, planes), (heights, stride, _) = surface, hits
    step_px, height_tolerance = stride / _DOWNSCALE_FACTOR, (4 + stride) * pixel_m
    for block in prange(len(blocks)):
        for k in range(blocks[block] * _BLOCK_SIZE, min((blocks[block] + 1) * _BLOCK_SIZE, len(points))):
            camera, plane, x, y, z = cameras[0], get_plane(planes, k), points[k, 0], points[k, 1], points[k, 2]
            u, v = project_point(camera, x, y, z, plane)
            row, column = min(int(v / step_px), heights.shape[0] - 1), min(int(u / step_px), heights.shape[1] - 1)
            if not (u > 0 and abs(heights[row, column] - z) < height_tolerance):
                continue
            dx, dy, dz = normals[k, 0] * pixel_m, normals[k, 1] * pixel_m, normals[k, 2] * pixel_m
            u_out, v_out = project_point(camera, x + dx, y + dy, z + dz, plane)
            u_in, v_in = 2 * u - u_out, 2 * v - v_out
            if u_out < 0 or min(u_in, v_in, camera.width - u_in, camera.height - v_in) <= 0.5:
                continue
            value, outer = sample_bilinear(intensity, camera, u, v), sample_bilinear(intensity, camera, u_out, v_out)
            slope = (outer - sample_bilinear(intensity, camera, u_in, v_in)) / 2
            if not np.isnan(value + slope):
                for term, moment in enumerate((1.0, value, value * value, slope, slope * slope, value * slope)):
                    sums[k, term] += moment


def _measure_consistency(
    index: PointGridIndex, normals: Float32, is_wet: Array, hits: Sequence[_HitHeights], store: PhotoStore, water: Water
) -> PhotoConsistency:
    """`hits` are in the order of `store`."""
    points_m, pixel_m = index.points_m, index.spacing_m / SPACING_PIXELS
    views, sums = build_photo_views(store, water, _DOWNSCALE_FACTOR), np.zeros((len(points_m), 6), np.float32)
    planes = build_plane_table(water, points_m[:, 0], points_m[:, 1], np.where(is_wet, water.refractive_index, 1.0))
    block_starts = np.arange(0, len(points_m), _BLOCK_SIZE)
    lows_m, highs_m = (extreme.reduceat(points_m[:, :2], block_starts) for extreme in (np.minimum, np.maximum))
    for camera, photo_hits in zip(views.cameras[:, None], hits, strict=True):
        blocks = np.flatnonzero(((highs_m >= photo_hits.box_m[0]) & (lows_m <= photo_hits.box_m[1])).all(1))
        _add_photo(sums, blocks, views.intensity, camera, (points_m, normals, planes), photo_hits, pixel_m)
    count = sums[:, 0].copy()
    mean, mean_square, slope, slope_sq, product = sums[:, 1:].T / np.maximum(count, 1)
    bessel_factor = count / np.maximum(count - 1, 1)
    cross_covariance = mean_square - (mean_square - mean * mean) * bessel_factor
    negative_gradient, hessian = (mean * slope - product) * bessel_factor, (slope_sq - slope * slope) * bessel_factor
    return PhotoConsistency(count, cross_covariance, mean_square, negative_gradient, hessian)


def _estimate_neighbourhood_variance(index: PointGridIndex, normals: Float32, unsupported: Array, weak: Array) -> Array:
    """In pixels², from the masks of the neighbours with no or weak support, whichever way they face.

    A sharp edge blurs into featureless ground beside it, where the photos then agree on a false slope.
    """
    up = np.full(normals.shape, [0, 0, 1], np.float32)
    masks = np.column_stack([unsupported, weak, np.ones(len(weak), np.float32)])
    unsupported, weak, area = sum_neighbours(index, up, masks, _NEIGHBOURHOOD_RADIUS).T
    slope_sq = 1 - normals[:, 2] ** 2
    return ((_UNSUPPORTED_FACTOR * unsupported) ** 2 + (_WEAK_SLOPE_FACTOR * weak) ** 2 * slope_sq) / area**2


def _estimate_sigma_m(
    index: PointGridIndex, normals: Float32, roughness_m: Float32, consistency: PhotoConsistency, pixel_m: float
) -> Float32:
    """The standard uncertainty along the normal, from matching alone; infinite without support."""
    is_in_view, view_counts = consistency.view_counts >= MIN_VIEWS, np.maximum(consistency.view_counts, MIN_VIEWS)
    terms = np.column_stack(consistency[1:]) * ((view_counts - 1) * is_in_view)[:, None]
    # A small radius, or a patch that is half gravel would support its other half too, whatever that shows.
    covariance, mean_square = sum_neighbours(index, normals, np.ascontiguousarray(terms[:, :2]), _CORE_RADIUS).T
    is_supported = is_in_view & (covariance > (0.05 + 0.6 / view_counts) * mean_square)
    is_weak = is_in_view & (covariance < _WEAK_CORRELATION * mean_square)
    variance = _FLOOR_PX**2 + _estimate_neighbourhood_variance(index, normals, is_in_view & ~is_supported, is_weak)
    sums = sum_neighbours(index, normals, np.column_stack([terms, is_supported]), _PATCH_RADIUS)
    covariance, mean_square, negative_gradient, hessian, area = sums.T
    correlation = (covariance / (mean_square + 1e-3)).clip(1e-3, 0.995)
    # Least-squares matching: only the correlated fraction of the hessian is due to the ground, and the rest is noise.
    information = hessian.clip(0) * correlation + 1e-6
    # True errors grow faster than that theory predicts, because the field's smoothness prior dominates weak photos.
    noise = ((1 - correlation) / information) ** 0.75
    # Where the ground's patch is truncated, the unseen surface beyond biases it. Walls are narrow by nature.
    boundary_term = (1 - area / _FULL_PATCH_WEIGHT).clip(0) * normals[:, 2] ** 4 / view_counts
    offset = negative_gradient / information
    variance += (_NOISE_FACTOR * noise) ** 2 + offset**2 + (_BOUNDARY_FACTOR * boundary_term) ** 2
    is_supported &= variance < (np.clip(_MAX_BOUND_M / pixel_m, *_MAX_BOUND_RANGE_PX) / COVERAGE_FACTOR) ** 2
    return np.where(is_supported, np.sqrt(variance * pixel_m**2 + (_ROUGHNESS_FACTOR * roughness_m) ** 2), np.inf)


def fuse_aerial_rays(hits: Iterable[PhotoHits], store: PhotoStore, water: Water, bounds: Bounds) -> tuple[Array, ...]:
    """For each voxel: its point, normal, sRGB up to 255, view count, sigma along the normal and whether it is wet."""
    grid, hit_heights = create_voxel_grid(bounds), []
    box_m = grid.corners_m + grid.cell_m * np.array([[-0.5], [0.5]])
    voxels = VoxelSums(bounds.low_m, grid.cell_m, box_m, 10, grid.rows * grid.columns)
    for (ray_hits, stride), centre_m in zip(hits, store.local_from_cameras[:, :3, 3], strict=True):
        rows = np.concatenate([ray_hits, centre_m - ray_hits[..., :3]], -1, dtype=np.float32).reshape(-1, 10)
        hit_heights.append(_HitHeights(ray_hits[..., 2].copy(), stride, voxels.add_rows(rows, np.ones(len(rows)))))
    means = voxels.finalize_means()
    index, order = build_point_index(means[:, :3], np.array(bounds.low_m), grid.cell_m)
    rgb, is_wet = np.round(means[order, 3:6] * 255).astype(np.uint8), means[order, 6] > 0.5
    to_cameras = means[order, 7:].astype(np.float32)
    del means, voxels
    normals, roughness_m = fit_planes(index, to_cameras)
    consistency = _measure_consistency(index, normals, is_wet, hit_heights, store, water)
    sigma_m = _estimate_sigma_m(index, normals, roughness_m, consistency, bounds.pixel_m)
    return index.points_m, normals, rgb, consistency.view_counts, sigma_m, is_wet
