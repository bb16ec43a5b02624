"""The support and uncertainty of a dive's samples. docs/uncertainty.md gives the model and its calibration.

Ranges differ tenfold and more, so photo-consistency is measured in each photo's pixels and not on the map: source views
are warped onto it through its surface. An offset is a change of range along its rays, relative to the range.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from water_core.arrays import Array, Float32, Float64
from water_core.camera import Camera, project_through_lens, rotate_to_camera
from water_core.contrast import compute_contrast, make_masked_blur
from water_core.lens import Lens
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.progress import map_in_threads
from water_core.surface_samples import COVERAGE_FACTOR, SPACING_PIXELS, PhotoHits, compute_dive_box_m
from water_core.survey import Bounds
from water_mvs.components import remove_small_components
from water_mvs.source_views import MATCHED_VIEW_COUNT, MIN_VIEWS, rank_source_views
from water_mvs.support.voxels import VoxelSums

_PATCH_SHAPE = 7, 7
_OCCLUSION_OFFSET = 0.04
"""A source view whose own ray hit nearer or further by this offset saw another surface."""
_MIN_AGREEING_CORRELATION = 0.5
_MIN_CORRELATION = 0.6
_MIN_INCIDENCE_COSINE = 0.15
"""At a more grazing angle, a surface cannot be told from the range discontinuity behind a silhouette."""
_NOISE_FACTOR, _SOURCE_RMS_FACTOR, _NEIGHBOURHOOD_FACTOR, _FLOOR_RAY_WIDTHS = 0.32, 0.8, 1.3, 0.03
_MAX_BOUND_SPACINGS, _MAX_BOUND_OFFSET = 3.0, 0.05
"""The largest 95 % bounds that are delivered: along the normal, and relative to the range."""
_BOUNDARY_FACTOR = 20.0
"""The growth of a variance with the squared fraction of the neighbourhood that lacks support."""
_NEIGHBOURHOOD_SIGMA, _MIN_COMPONENT_AREA, _MIN_COARSE_ROWS, _PROBE_COUNT = 4.0, 100, 60, 150
"""In rays."""
_downscale_lens = cache(Lens.downscale_intrinsics)
"""Cached, because each new `Lens` computes its border again."""


class RangeView(NamedTuple):
    camera: Camera
    """With one pixel for each ray, that is for `stride` x `stride` pixels of `image`."""
    rays_m: Float32
    """From the camera to each hit, in local axes, [rows, columns, 3]; NaN where there is none."""
    image: Array
    """From the `PhotoStore`."""
    stride: int


def _compute_lengths(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _downscale_view(view: RangeView, factor: int) -> RangeView:
    lens = _downscale_lens(view.camera.lens, factor)
    rays_m: Array = view.rays_m[: lens.height * factor, : lens.width * factor]
    rays_m = cv2.resize(rays_m, (lens.width, lens.height), interpolation=cv2.INTER_AREA)
    return RangeView(replace(view.camera, lens=lens), rays_m, view.image, view.stride * factor)


def _compute_layers(view: RangeView) -> Float32:
    """The grey level, its derivatives by u and v, and the range, [rows, columns, 4]; NaN where there is no data."""
    rows, columns = view.rays_m.shape[:2]
    image = view.image[: rows * view.stride, : columns * view.stride]
    grey = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGBA2GRAY)
    grey[image[..., 3] == NO_DATA] = np.nan
    grey = cv2.GaussianBlur(cv2.resize(grey, (columns, rows), interpolation=cv2.INTER_AREA), (3, 3), 0.6)
    return np.dstack([grey, *np.gradient(grey)[::-1], _compute_lengths(view.rays_m)])


@np.errstate(over="ignore", invalid="ignore")  # The lens polynomial overflows float32 far outside the image.
def warp_view(source: RangeView, reference: RangeView) -> tuple[Float32, Float32, Float32]:
    """At the reference's hits: the source's grey level, its derivative by the offset, and its own surface's offset."""
    lens, centre_m = source.camera.lens, source.camera.centre_m - reference.camera.centre_m
    camera = Camera(lens, source.camera.rotation.astype(np.float32), centre_m.astype(np.float32))
    point_m = rotate_to_camera(camera.rotation, camera.compute_sight_lines(tuple(reference.rays_m.transpose(2, 0, 1))))
    u, v, is_visible = project_through_lens(lens, point_m, 0.0)
    u, v = (np.where(is_visible, coordinate - 0.5, -9).astype(np.float32) for coordinate in (u, v))
    layers = cv2.remap(_compute_layers(source), u, v, cv2.INTER_LINEAR, borderValue=(np.nan,) * 4)
    grey, grey_by_u, grey_by_v, range_m = np.moveaxis(layers, 2, 0)
    # An offset moves a point away from the epipole. A few per cent of distortion do not matter to that derivative.
    (x, y, z), epipole = point_m, camera.transform_points(np.zeros(3, np.float32))
    u_by_offset, v_by_offset = lens.fx * (x / z * epipole[2] - epipole[0]), lens.fy * (y / z * epipole[2] - epipole[1])
    return grey, (grey_by_u * u_by_offset + grey_by_v * v_by_offset) / z, range_m / np.sqrt(x * x + y * y + z * z) - 1


def _measure_ray_consistency(reference: RangeView, sources: Sequence[RangeView]) -> tuple[Float32, ...]:
    """For each ray: the number of photos that agree, the reference included; the mean correlation where not occluded;
    the offset of best agreement and its sigma, by least-squares matching; and the RMS offset of the sources' surfaces.
    """
    grey = warp_view(reference, reference)[0]
    visible, agreeing, correlations, negative_gradient, hessian, squares = np.zeros((6, *grey.shape), np.float32)
    for source in sources:
        warped, slope, source_offset = warp_view(source, reference)
        is_visible = np.isfinite(grey + warped + slope) & (np.abs(source_offset) < _OCCLUSION_OFFSET)
        weight = is_visible.astype(np.float32)
        blur, contrast_blur = make_masked_blur(weight, 2.0, 2), make_masked_blur(weight, 1.5, 2)
        images = (np.where(is_visible, image, 0) for image in (grey, warped, slope))
        target, warped, slope = (weight * (image - blur(image)) for image in images)
        # Divide by the local RMS contrast, so that one strong edge cannot dominate the patch's correlation.
        target /= compute_contrast(target, contrast_blur, 0.1)
        contrast = compute_contrast(warped, contrast_blur, 0.1)
        warped, slope = warped / contrast, slope / contrast
        mean_square = cv2.blur(target * target + warped * warped, _PATCH_SHAPE) / 2 + 0.05
        weight *= cv2.blur(weight, _PATCH_SHAPE) > 0.5
        correlation = weight * (cv2.blur(target * warped, _PATCH_SHAPE) / mean_square).clip(0)
        precision = correlation**2 / (1.02 - correlation) / mean_square
        visible += weight
        agreeing += correlation > _MIN_AGREEING_CORRELATION
        correlations += correlation
        negative_gradient += precision * cv2.blur((target - warped) * slope, _PATCH_SHAPE)
        hessian += precision * cv2.blur(slope * slope, _PATCH_SHAPE).clip(0)
        squares += np.where(weight > 0, source_offset, 0) ** 2
    visible, hessian = np.maximum(visible, 1), hessian + 1e-6
    return agreeing + 1, correlations / visible, negative_gradient / hessian, hessian**-0.5, np.sqrt(squares / visible)


def _estimate_ray_uncertainty(view: RangeView, sources: list[RangeView]) -> Float32:
    """The view count, the offset and its variance, [rows, columns, 3]. The variance is infinite without support."""
    view_counts, correlation, offset, sigma, source_rms = _measure_ray_consistency(view, sources)
    variance: Array = (_NOISE_FACTOR * sigma) ** 2 + (_SOURCE_RMS_FACTOR * source_rms) ** 2
    # The mean square offset nearby: where a surface oscillates about the truth, a patch that fits does so by chance.
    weight = correlation**2 / (1 + (sigma / _MAX_BOUND_OFFSET) ** 4)
    variance += _NEIGHBOURHOOD_FACTOR**2 * make_masked_blur(weight, _NEIGHBOURHOOD_SIGMA)(weight * offset**2)
    # The mean square offset from a local plane, over which the inverse range is very nearly linear.
    inverse_range = 1 / _compute_lengths(view.rays_m)
    roughness = np.nan_to_num(cv2.GaussianBlur(inverse_range, (5, 5), 1.5) / inverse_range - 1)
    variance += cv2.GaussianBlur(roughness * roughness, (5, 5), 1.0)
    is_supported = (view_counts >= MIN_VIEWS) & (correlation > _MIN_CORRELATION)
    is_supported &= variance + offset**2 < (_MAX_BOUND_OFFSET / COVERAGE_FACTOR) ** 2
    is_supported = remove_small_components(is_supported, _MIN_COMPONENT_AREA)
    return np.dstack([view_counts, offset, np.where(is_supported, variance, np.inf)])


def _estimate_at_finest_scale(view: RangeView, sources: list[RangeView]) -> Float32:
    """For each ray, at the finest scale that gives support. Blurred photos and turbid water leave no fine detail."""
    statistics = _estimate_ray_uncertainty(view, sources)
    for factor in (factor for factor in (2, 4) if min(statistics.shape[:2]) >= factor * _MIN_COARSE_ROWS):
        coarse = _estimate_ray_uncertainty(_downscale_view(view, factor), [_downscale_view(s, factor) for s in sources])
        coarse[..., 2] *= factor  # The finer test may have failed because the surface is wrong.
        coarse = coarse.repeat(factor, 0).repeat(factor, 1)
        fine = statistics[: coarse.shape[0], : coarse.shape[1]]
        np.copyto(fine, coarse, where=np.isinf(fine[..., 2:]))
    return statistics


def _collect_supported_rays(view: RangeView, rgb: Array, statistics: Float32) -> Float64:
    """[rays, 12]: point, normal, sRGB, view count, and the offset in metres along the normal with its variance."""
    view_counts, offset, variance = np.moveaxis(statistics, 2, 0)
    by_u, by_v = (cv2.Sobel(view.rays_m, -1, *order, borderType=cv2.BORDER_REPLICATE) for order in ((1, 0), (0, 1)))
    normals, range_m = np.cross(by_v, by_u), _compute_lengths(view.rays_m)
    normals /= _compute_lengths(normals)[..., None] + 1e-30
    plane_distance_m = -np.einsum("...i,...i->...", normals, view.rays_m)
    is_supported = np.isfinite(variance) & (plane_distance_m > _MIN_INCIDENCE_COSINE * range_m)
    # At the boundary of its support, a surface often slopes towards whatever occludes the rest.
    unsupported_fraction = 1 - cv2.GaussianBlur(is_supported.astype(np.float32), (0, 0), _NEIGHBOURHOOD_SIGMA)
    variance = np.where(is_supported, variance, 0) * (1 + _BOUNDARY_FACTOR * unsupported_fraction**2)
    variance_m2 = variance * plane_distance_m**2 + (_FLOOR_RAY_WIDTHS * range_m / view.camera.lens.fy) ** 2
    terms = view.rays_m + view.camera.centre_m, normals, rgb, view_counts, offset * plane_distance_m, variance_m2
    return np.column_stack([term[is_supported] for term in terms])


def fuse_underwater_rays(hits: Iterable[PhotoHits], store: PhotoStore, bounds: Bounds) -> tuple[Float64, ...]:
    """For each supported voxel: its point, normal, sRGB up to 255, view count and sigma along the normal."""
    views, colours, spacing_m = [], [], SPACING_PIXELS * bounds.pixel_m
    for index, (ray_hits, stride) in enumerate(hits):
        camera = replace(store.get_camera(index), lens=_downscale_lens(store.lenses[index], stride))
        rays_m = (ray_hits[..., :3] - camera.centre_m).astype(np.float32)
        views.append(RangeView(camera, rays_m, store.get_image(index), stride))
        colours.append((255 * np.nan_to_num(ray_hits[..., 3:6]).clip(0, 1)).round().astype(np.uint8))

    def verify_view(index: int) -> Float64:
        view, rays_m = views[index], views[index].rays_m.reshape(-1, 3)
        hit_indices = np.flatnonzero(np.isfinite(rays_m[:, 0]))
        probes = np.random.default_rng(0).choice(hit_indices, min(_PROBE_COUNT, len(hit_indices)), replace=False)
        sources = rank_source_views(store, index, rays_m[probes] + view.camera.centre_m, len(store))
        statistics = _estimate_at_finest_scale(view, [views[source] for source in sources[:MATCHED_VIEW_COUNT]])
        return _collect_supported_rays(view, colours[index], statistics)

    centre_m, ray_count = np.add(bounds.low_m, bounds.high_m) / 2, sum(rgb.size for rgb in colours) // 3
    voxels = VoxelSums(centre_m, spacing_m, compute_dive_box_m(bounds), 12, ray_count // 8)
    for rows in map_in_threads(verify_view, range(len(views)), max_workers=8):
        voxels.add_rows(rows, 1 / rows[:, 11])
    means = voxels.finalize_means()
    sigma_m = np.sqrt(means[:, 11] + means[:, 10] ** 2)
    order = np.lexsort(((means[:, :2] - centre_m[:2]) // spacing_m).T)  # Row-major clouds compress and query best.
    order = order[COVERAGE_FACTOR * sigma_m[order] < _MAX_BOUND_SPACINGS * spacing_m]
    points_m, normals, rgb = means[order, :3], means[order, 3:6], means[order, 6:9]
    return points_m, normals / _compute_lengths(normals)[:, None], rgb, means[order, 9], sigma_m[order]
