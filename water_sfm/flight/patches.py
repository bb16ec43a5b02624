"""Precise tracks, by least-squares matching of each point in every photo that shows it.

A feature detector finds a point in a few similar views, to about 0.3 px. Refraction shows only between very different
views, and by tenths of a pixel. So each photo is resampled on a small horizontal patch around the point, and shifted to
match the mean of the others. A patch's `affine` [3, 2] holds its centre's pixel, and its pixel steps east and north.
"""

import numpy as np
from numba import prange

from water_core import camera_table
from water_core.arrays import Array, Float32, Float64
from water_core.camera import Camera
from water_core.camera_table import get_plane, may_see_box, project_point, sample_bilinear
from water_core.kernels import parallel_kernel, serial_kernel
from water_core.photo_cache import DownscaledPhotoCache
from water_core.progress import Progress
from water_core.sparse_grid import group_equal_rows
from water_sfm.adjustment.block import Block
from water_sfm.tracks import Indices, Mask, Tracks

_SIDE, _MAX_VIEWS, _ITERATIONS, _MAX_SHIFT_PX, _MIN_CORRELATION = 13, 32, 8, 3.0, 0.6
_TILE_PX, _MARGIN_PX = 1200, 48
"""The side of the square of ground whose pixels are in memory at once; and room for a patch, even at close range."""


@serial_kernel
def _sample_patch(camera: Array, intensity: Float32, affine: Float64, patch: Float64) -> bool:
    """Fill `patch`, with zero mean and unit norm. False if it leaves the image or has no contrast."""
    for axis, size in enumerate((camera.width, camera.height)):
        radius = _SIDE // 2 * (abs(affine[1, axis]) + abs(affine[2, axis])) + 1
        if not radius < affine[0, axis] < size - radius:
            return False
    total = sum_squares = 0.0
    for k in range(_SIDE**2):
        east, north = k % _SIDE - _SIDE // 2, k // _SIDE - _SIDE // 2
        u = affine[0, 0] + east * affine[1, 0] + north * affine[2, 0]
        v = affine[0, 1] + east * affine[1, 1] + north * affine[2, 1]
        patch[k] = sample_bilinear(intensity, camera, u, v)
        total, sum_squares = total + patch[k], sum_squares + patch[k] * patch[k]
    norm_sq = sum_squares - total * total / _SIDE**2
    for k in range(_SIDE**2):
        patch[k] = (patch[k] - total / _SIDE**2) / norm_sq**0.5
    return norm_sq > 1e-3


@serial_kernel
def _solve_shift(patch: Float64, total: Float64, weight: float) -> tuple[float, float, float]:
    """The shift east and north that aligns `patch` with the template `total - weight * patch`, and their correlation.

    Each sum is named by its factors: the template t, its gradients e and n, and the patch p.
    """
    ee = en = nn = pe = pn = te = tn = pt = tt = pp = 0.0
    for row in range(1, _SIDE - 1):
        for k in range(row * _SIDE + 1, (row + 1) * _SIDE - 1):
            p, t = patch[k], total[k] - weight * patch[k]
            e = (total[k + 1] - total[k - 1] - weight * (patch[k + 1] - patch[k - 1])) / 2
            n = (total[k + _SIDE] - total[k - _SIDE] - weight * (patch[k + _SIDE] - patch[k - _SIDE])) / 2
            ee, en, nn = ee + e * e, en + e * n, nn + n * n
            pe, pn, te, tn = pe + e * p, pn + n * p, te + e * t, tn + n * t
            pt, tt, pp = pt + p * t, tt + t * t, pp + p * p
    gain, determinant = (tt / pp) ** 0.5, ee * nn - en * en
    if not determinant > 0.05 * (ee + nn) ** 2:  # The shift along a straight edge is undetermined.
        return 0.0, 0.0, 0.0
    east, north = te - gain * pe, tn - gain * pn
    return (nn * east - en * north) / determinant, (ee * north - en * east) / determinant, pt / (tt * pp) ** 0.5


@serial_kernel
def _select_views(cameras: Array, seed: Array, point: Float64, plane: Array, step: float, photos: Indices) -> Float64:
    """Fill `photos` with those that show `point`. Returns its patch's affine in each."""
    affines, count = np.empty((len(photos), 3, 2)), 0
    for position in range(len(cameras)):
        # A prime stride, with another start for each point, samples the photos evenly where there are too many.
        photo, is_visible = (seed + position * 1_000_003) % len(cameras), count < len(photos)
        for k in range(3):
            if is_visible:
                x, y = point[0] + step * (k == 1), point[1] + step * (k == 2)
                u, v = project_point(cameras[photo], x, y, point[2], plane)
                affines[count, k, 0] = u - (affines[count, 0, 0] if k else 0.0)
                affines[count, k, 1] = v - (affines[count, 0, 1] if k else 0.0)
                is_visible = u > 0
        if is_visible:
            photos[count], count = photo, count + 1
    return affines[:count]


@serial_kernel
def _align_patches(cameras: Array, intensity: Float32, affines: Float64, photos: Indices, pixels: Float64) -> None:
    """Shift the patches onto one another, write their `pixels`, and set to -1 the `photos` that do not match."""
    view_count = len(affines)
    patches, shifts, weights = np.empty((view_count, _SIDE**2)), np.zeros((view_count, 2)), np.zeros(view_count) + 1
    for iteration in range(_ITERATIONS):
        total = np.zeros(_SIDE**2)
        for view in range(view_count):
            if photos[view] >= 0 and not _sample_patch(cameras[photos[view]], intensity, affines[view], patches[view]):
                photos[view] = -1
            for k in range(_SIDE**2 if photos[view] >= 0 else 0):
                total[k] += weights[view] * patches[view, k]
        for view in range(view_count):
            if photos[view] < 0:
                continue
            east, north, correlation = _solve_shift(patches[view], total, weights[view])
            # Damped, because all the patches move at once, and a central difference understates a gradient.
            east, north = min(max(0.6 * east, -0.7), 0.7), min(max(0.6 * north, -0.7), 0.7)
            shifts[view, 0], shifts[view, 1] = shifts[view, 0] + east, shifts[view, 1] + north
            for k in range(2):
                affines[view, 0, k] += east * affines[view, 1, k] + north * affines[view, 2, k]
                pixels[view, k] = affines[view, 0, k]
            weights[view] = correlation > _MIN_CORRELATION * min(iteration / 4, 1.0)
            has_failed = iteration == _ITERATIONS - 1 and (abs(east) + abs(north) > 0.1 or not weights[view])
            if has_failed or shifts[view, 0] ** 2 + shifts[view, 1] ** 2 > _MAX_SHIFT_PX**2:
                photos[view] = -1


@parallel_kernel
def _match_points(
    cameras: Array, intensity: Float32, points: Float64, planes: Float64, step: float, photos: Indices, pixels: Float64
) -> None:
    for k in prange(len(points)):
        affines = _select_views(cameras, np.int64(k), points[k], get_plane(planes, k), step, photos[k])
        _align_patches(cameras, intensity, affines, photos[k], pixels[k])


@serial_kernel
def _find_windows(cameras: Array, points: Float64, planes: Float64, box: Float64, max_water_z: float) -> Indices:
    """The `Window` of each photo around the points, which lie in `box` [2, 3]; all zero where it shows none."""
    windows = np.zeros((len(cameras), 4), np.int64)
    for index, camera in enumerate(cameras):
        left, top, right, bottom = camera.width, camera.height, 0.0, 0.0
        for k in range(len(points) if may_see_box(camera, box[0], box[1], max_water_z) else 0):
            u, v = project_point(camera, points[k, 0], points[k, 1], points[k, 2], get_plane(planes, k))
            if u > 0:
                left, top, right, bottom = min(left, u), min(top, v), max(right, u), max(bottom, v)
        if right > 0:
            windows[index, 0], windows[index, 1] = max(left - _MARGIN_PX, 0.0), max(top - _MARGIN_PX, 0.0)
            windows[index, 2] = min(right + _MARGIN_PX, camera.width) - windows[index, 0]
            windows[index, 3] = min(bottom + _MARGIN_PX, camera.height) - windows[index, 1]
    return windows


def measure_tracks(block: Block, cache: DownscaledPhotoCache, stage: str, progress: Progress) -> tuple[Tracks, Mask]:
    """New tracks for the block's points that match in two photos or more, and a mask of those points."""
    survey, water, factor, point_count = block.survey, block.water, cache.tie_factor, len(block.tracks)
    cameras = [Camera.from_survey(survey, index, water) for index in range(len(survey.photos))]
    table, step_m = camera_table.build_camera_table(cameras, factor), factor * block.pixel_m
    photos, pixels = np.full((point_count, _MAX_VIEWS), -1), np.zeros((point_count, _MAX_VIEWS, 2))
    refractive_indices = np.where(block.is_floodable, water.refractive_index, 1.0)
    tiles = group_equal_rows(block.points_m[:, :2] // (_TILE_PX * step_m))
    for tile_index, tile in enumerate(tiles):
        progress(stage, tile_index, len(tiles))
        points_m, x_m, y_m = block.points_m[tile], block.points_m[tile, 0], block.points_m[tile, 1]
        planes = camera_table.build_plane_table(water, x_m, y_m, refractive_indices[tile])
        box_m = np.array([points_m.min(0), points_m.max(0)])
        windows = _find_windows(table, points_m, planes, box_m, water.get_height_m(x_m, y_m).max())
        if len(indices := np.flatnonzero(windows[:, 2])) < 2:
            continue
        windows, views, tile_pixels = windows[indices], photos[tile], pixels[tile]
        crops = (np.s_[top : top + height, left : left + width] for left, top, width, height in windows)
        images = (cache.read_intensity(survey.photos[i], factor, crop) for i, crop in zip(indices, crops, strict=True))
        cropped = camera_table.crop_camera_table(table[indices], windows)
        _match_points(cropped, camera_table.pack_images(cropped, images), points_m, planes, step_m, views, tile_pixels)
        photos[tile] = np.where(views >= 0, indices[views], -1)
        pixels[tile] = (tile_pixels + windows[views, :2]) * factor
    tracks = Tracks(np.arange(point_count).repeat(_MAX_VIEWS), photos.ravel(), pixels.reshape(-1, 2))
    return tracks.filter_observations(tracks.photo_index >= 0)
