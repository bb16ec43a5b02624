"""Refinement of the walls in the sweep's height map.

The sweep's windows widen raised objects, and the ground beside them is occluded in half the photos. Near walls the
heights are therefore matched again, pixel by pixel, and a node may use only the photos from one side of it.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray
from scipy import ndimage

from water_core.arrays import Array, Float32, Float64
from water_core.camera_table import get_pixel_index, sample_bilinear
from water_core.kernels import inline_kernel, parallel_kernel
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.photo_views import PhotoViews, build_photo_views, build_store_cameras
from water_core.water import Water
from water_mvs.point_table import X, Y, Z, project_table_point
from water_mvs.sweep import HeightMap, average_scores, compute_shared_variance, select_heights, shuffle_index

MIN_WALL_CELLS = 4
_INFLUENCE_CELLS = 12
"""The distance from a wall within which it affects the sweep."""
_SECTORS = 8
_NOISE_VARIANCE = 0.7
"""In grey levels squared. A smaller variance among the photos is chance."""
_ONE_SIDE_PENALTY = 0.3


def find_walls(height_map: HeightMap) -> NDArray[np.bool_]:
    """Nodes in a steep region whose height jump is too long and too well observed to be noise."""
    heights = ndimage.median_filter(height_map.height_m, 5) / height_map.grid.cell_m
    matched_fraction = ndimage.uniform_filter(height_map.is_matched.astype(np.float32), 9)
    is_steep = ndimage.morphological_gradient(heights, 5) > 0.75 * MIN_WALL_CELLS  # The sweep smears low walls.
    is_steep &= (matched_fraction > 0.5) & (height_map.view_counts >= 5)
    labels = ndimage.label(is_steep, np.ones((3, 3)))[0]
    is_jump = ndimage.morphological_gradient(heights, 3) > MIN_WALL_CELLS
    return is_steep & (np.bincount(labels.ravel(), is_jump.ravel())[labels] >= 30)


@parallel_kernel
def _sample_colours(pixels: Array, cameras: Array, points: Float64) -> Float64:
    """[photos, points, 3]; NaN where a photo has no data."""
    colours = np.full((len(cameras), points.shape[1], 3), np.nan)
    for index in prange(len(cameras)):
        for k in range(points.shape[1]):
            u, v = project_table_point(cameras[index], points, k)
            if u > 0 and pixels[get_pixel_index(cameras[index], u, v), 3] != NO_DATA:
                colours[index, k] = pixels[get_pixel_index(cameras[index], u, v), :3]
    return colours


@inline_kernel
def _score_best_side(sector_sums: Float64, sums: Float64) -> tuple[float, float]:
    """Colour and correlation scores of all sectors, or of the best half of them. `sums` [7] is scratch space."""
    best_colour, best_correlation, best_total = -5.0, 0.0, -9.0
    for first in range(_SECTORS + 1):
        sums[:] = 0
        for sector in range(first, first + (_SECTORS // 2 if first else _SECTORS)):
            for term in range(7):
                sums[term] += sector_sums[sector % _SECTORS, term]
        red, green, blue, colour_squares, count, total, squares = sums
        if count >= 3:
            variance = (colour_squares - (red * red + green * green + blue * blue) / count) / (3 * (count - 1))
            colour = -0.5 * np.log(variance + _NOISE_VARIANCE) - 1.5 / count - _ONE_SIDE_PENALTY * (first > 0)
            correlation = compute_shared_variance(total, squares, count) / count
            if colour + correlation > best_total:
                best_colour, best_correlation, best_total = colour, correlation, colour + correlation
    return best_colour, best_correlation


@parallel_kernel
def _score_heights(
    pixels: Array, cameras: Array, gains: Float64, half_size: PhotoViews, bases: Float64, offsets: Array, cell_m: float
) -> Float32:
    """Colour and correlation scores, [2, slots]. `bases` is the point table of each node's lowest height."""
    scores = np.zeros((2, offsets[-1]), np.float32)
    for iteration in prange(bases.shape[1]):
        node = shuffle_index(iteration, bases.shape[1])
        step_count = offsets[node + 1] - offsets[node]
        sums, scratch = np.zeros((step_count, _SECTORS, 7)), np.empty(7)
        for index in range(len(cameras) if step_count else 0):
            camera = cameras[index]
            top_u = project_table_point(camera, bases, node, step_count * cell_m)[0]
            if top_u < 0 and project_table_point(camera, bases, node)[0] < 0:
                continue
            azimuth = np.arctan2(camera.centre_m[1] - bases[Y, node], camera.centre_m[0] - bases[X, node])
            sector = int((azimuth / (2 * np.pi) + 1) * _SECTORS) % _SECTORS
            for step in range(step_count):
                u, v = project_table_point(camera, bases, node, step * cell_m)
                if 2 < u < camera.width - 3 and 2 < v < camera.height - 3:
                    intensity = sample_bilinear(half_size.intensity, half_size.cameras[index], u / 2, v / 2)
                    if not np.isnan(intensity):
                        for channel in range(3):
                            value = sample_bilinear(pixels[:, channel], camera, u, v) * gains[index, channel]
                            sums[step, sector, channel] += value
                            sums[step, sector, 3] += value * value
                        for term, value in enumerate((1.0, intensity, intensity * intensity)):
                            sums[step, sector, 4 + term] += value
        for step in range(step_count):
            scores[0, offsets[node] + step], scores[1, offsets[node] + step] = _score_best_side(sums[step], scratch)
    return scores


def sharpen_walls(height_map: HeightMap, is_wall: NDArray[np.bool_], store: PhotoStore, water: Water) -> Float64:
    """The heights, matched again near `is_wall`."""
    grid, height_m, size = height_map.grid, height_map.height_m, 2 * _INFLUENCE_CELLS + 1
    if not is_wall.any():
        return height_m
    is_near = ndimage.maximum_filter(is_wall, size)
    min_steps = np.floor(ndimage.minimum_filter(height_m, size) / grid.cell_m).astype(np.int64) - 2
    max_steps = np.ceil(ndimage.maximum_filter(height_m, 7) / grid.cell_m).astype(np.int64) + 2
    # A ring of nodes with one candidate height ties the region to its surroundings.
    step_counts = np.where(is_near, max_steps - min_steps + 1, ndimage.maximum_filter(is_near, 3))
    min_steps = np.where(is_near, min_steps, np.round(height_m / grid.cell_m).astype(np.int64)).ravel()
    offsets = np.cumulative_sum(step_counts.ravel(), include_initial=True)
    cameras, points = build_store_cameras(store, water, 1), height_map.to_point_table(water)
    probes = np.flatnonzero(height_map.is_matched)[:: height_map.is_matched.sum() // 5000 + 1]
    colours = np.ma.masked_invalid(_sample_colours(store.pixels, cameras, points.take(probes, 1))) + 1
    exposure_gains = np.ma.median(colours.mean(0) / colours, axis=1).filled(1.0)
    points[Z] = min_steps * grid.cell_m
    half_size = build_photo_views(store, water, 2)
    colour, correlation = _score_heights(store.pixels, cameras, exposure_gains, half_size, points, offsets, grid.cell_m)
    scores = 1.2 * colour + 0.4 * average_scores(correlation, grid, min_steps, offsets)
    sharp_m = select_heights(scores, grid, min_steps, offsets)[1]
    return ndimage.median_filter(np.where(is_near & (np.abs(sharp_m - height_m) > grid.cell_m), sharp_m, height_m), 3)
