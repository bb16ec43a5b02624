"""The shape that training starts from: the sweep's height map, with vertical walls and empty space under overhangs.

Gradient descent refines a surface but, unlike matching, does not discover a jetty two metres above the bed.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray
from scipy import ndimage

from water_core.arrays import Array, Float64
from water_core.camera_table import get_pixel_index
from water_core.errors import NoSurfaceError
from water_core.kernels import parallel_kernel
from water_core.map_grid import MapGrid
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.photo_views import build_photo_views, build_store_cameras
from water_core.survey import Bounds
from water_core.water import Water
from water_mvs.point_table import project_table_point
from water_mvs.seed.walls import MIN_WALL_CELLS, find_walls, sharpen_walls
from water_mvs.sweep import HeightMap, fill_gaps, sweep_level, sweep_pyramid

CELL_PIXELS = 2
"""Ground pixels between the columns of the shape."""
WALL_MARGIN = 5
"""In cells: how far a wall can move in training."""
DECK_THICKNESS = 2.5
"""Of an overhang initially, in cells. Training increases it where the photos show more."""
_MAX_HALF_WIDTH_CELLS, _SEARCH_CELLS = 40, 5


class Seed(NamedTuple):
    """Arrays are [rows, columns]."""

    grid: MapGrid
    top_m: Float64
    ground_m: Float64
    """Below `top_m` under an overhang, and equal to it elsewhere."""
    low_m: Float64
    high_m: Float64
    """With `low_m`, the heights between which a column needs values of its own; equal on open terrain."""
    is_floodable: NDArray[np.bool_]
    """True if what lies below the water level is submerged; false in a dry pit."""


@parallel_kernel
def _invalidate_pixels(pixels: Array, cameras: Array, points: Float64) -> None:
    """Set the 5 x 5 pixels around each projection of a point table to `NO_DATA`."""
    for index in prange(len(cameras)):
        camera = cameras[index]
        for k in range(points.shape[1]):
            u, v = project_table_point(camera, points, k)
            for row in range(max(int(v) - 2, 0), min(int(v) + 3, int(camera.height)) if u > 0 else 0):
                for column in range(max(int(u) - 2, 0), min(int(u) + 3, int(camera.width))):
                    pixels[get_pixel_index(camera, column, row), 3] = NO_DATA


def _find_raised_nodes(top_m: Float64, is_wall: NDArray[np.bool_], cell_m: float) -> NDArray[np.bool_]:
    """Nodes above the ground at the foot of the nearest wall."""
    lowest_m, highest_m = ndimage.minimum_filter(top_m, 5), ndimage.maximum_filter(top_m, 5)
    is_foot, is_crest = (is_wall & compare(top_m - lowest_m, highest_m - top_m) for compare in (np.less, np.greater))
    if not (is_foot.any() and is_crest.any()):
        return np.zeros_like(is_wall)
    crest_distance, nearest_crest = ndimage.distance_transform_edt(~is_crest, return_indices=True)
    is_above_foot = top_m - lowest_m[tuple(nearest_crest)] > MIN_WALL_CELLS * cell_m / 2
    return is_above_foot & (crest_distance < ndimage.distance_transform_edt(~is_foot).clip(max=_MAX_HALF_WIDTH_CELLS))


def _find_ground_under_overhangs(height_map: HeightMap, is_wall: Array, store: PhotoStore, water: Water) -> Float64:
    """The heights, lowered wherever pixels that the top does not explain match on the ground, as under a jetty."""
    grid, top_m = height_map.grid, height_map.height_m
    if not (is_raised := _find_raised_nodes(top_m, is_wall, grid.cell_m)).any():
        return top_m
    ground_m = fill_gaps(top_m, ~ndimage.binary_dilation(is_raised, iterations=2))
    store = replace(store, pixels=store.pixels.copy())
    raised_points = height_map.to_point_table(water).compress(is_raised.ravel(), 1)
    _invalidate_pixels(store.pixels, build_store_cameras(store, water, 1), raised_points)
    is_raised &= top_m - ground_m > (DECK_THICKNESS + 1.5) * grid.cell_m
    search_m = _SEARCH_CELLS * grid.cell_m
    low_m = ground_m - search_m
    high_m = np.where(is_raised, np.minimum(ground_m + search_m, top_m - DECK_THICKNESS * grid.cell_m), low_m)
    lower = sweep_level(build_photo_views(store, water, CELL_PIXELS), grid, low_m, high_m, water)
    is_tested = is_raised & (lower.view_counts >= 3)
    has_ground = is_tested & lower.is_matched & (np.abs(lower.height_m - ground_m) < 0.8 * search_m)
    # Photos from one flight line cannot tell a wall from ground beyond it, and under water a wall is far likelier.
    is_submerged = top_m < water.get_height_m(*grid.compute_nodes_m())
    threshold = np.where(is_submerged, 0.7 * is_tested + 0.2, 0.35 * is_tested + 0.02)
    # Only interior nodes vote: at the foot of a solid wall, matching windows include the ground beside it.
    votes = (has_ground - threshold) * ndimage.binary_erosion(is_raised, iterations=3)
    # The few one-sided photos show that ground exists, but the ground beside it gives a better initial height.
    return np.where(is_raised & (ndimage.gaussian_filter(votes, 20) > 0), np.minimum(ground_m, top_m), top_m)


def find_seed(store: PhotoStore, water: Water, bounds: Bounds) -> Seed:
    factors = [4 * CELL_PIXELS, 2 * CELL_PIXELS, CELL_PIXELS]
    for level, surface in enumerate(sweep_pyramid(store, water, bounds.low_m, bounds.high_m, bounds.pixel_m, factors)):
        if level and not surface.is_matched.any():
            raise NoSurfaceError("the survey", "its photos agree on no surface", "check the poses and the water level")
    surface = surface._replace(height_m=ndimage.median_filter(surface.height_m, 3))
    is_wall = find_walls(surface)
    height_m, cell_m = sharpen_walls(surface, is_wall, store, water), surface.grid.cell_m
    is_jump = ndimage.morphological_gradient(height_m, 3) > MIN_WALL_CELLS * cell_m / 2
    is_wall = ndimage.maximum_filter(is_wall, 11) & is_jump
    ground_m = _find_ground_under_overhangs(surface._replace(height_m=height_m), is_wall, store, water)
    is_overhang, is_open = ground_m < height_m, ~ndimage.maximum_filter(is_wall, 5)
    # Training removes matching noise slowly where texture is faint, and restores detail quickly where it is not.
    total_m, weight = (ndimage.gaussian_filter(values * is_open, 2, mode="nearest") for values in (height_m, 1.0))
    smooth_m = total_m / np.maximum(weight, 1e-9)
    top_m = np.where(is_open & (np.abs(smooth_m - height_m) < MIN_WALL_CELLS * cell_m), smooth_m, height_m)
    ground_m = np.where(is_overhang, np.minimum(ground_m, top_m), top_m)
    size = 2 * WALL_MARGIN + 1
    is_tall = ndimage.maximum_filter(is_wall | is_overhang, size)
    low_m = np.where(is_tall, ndimage.minimum_filter(ground_m, size) - 3 * cell_m, top_m)
    high_m = np.where(is_tall, ndimage.maximum_filter(top_m, size) + 3 * cell_m, top_m)
    return Seed(surface.grid, top_m, ground_m, low_m, high_m, surface.refractive_index > 1)
