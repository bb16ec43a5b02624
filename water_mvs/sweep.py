"""An initial surface from the photos: a refractive sweep over a map grid, coarse to fine.

Each node scores the photo-consistency of a range of heights, one cell apart, and semi-global matching (Hirschmüller
2008) selects one. Ranges differ between nodes, so the scores are one flat array: those of node n start at `offsets[n]`,
with a height of `min_steps[n]` cells.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray
from scipy import ndimage

from water_core.arrays import Array, Float32, Float64
from water_core.camera_table import get_pixel_index, project_straight, sample_bilinear
from water_core.kernels import inline_kernel, parallel_kernel, serial_kernel
from water_core.map_grid import MapGrid
from water_core.photo_store import WATER, PhotoStore
from water_core.photo_views import PhotoViews, build_photo_views
from water_core.water import Water
from water_mvs.components import remove_small_surfaces
from water_mvs.point_table import INDEX, SPAN, X, Y, Z, build_point_table, compute_apparent_point, cull_cameras

_BLOCK_SIZE = 8
_STEP_PENALTY, _JUMP_PENALTY = 0.15, 1.5
"""In units of correlation, for a change of one height step between neighbours and for any greater change."""


class HeightMap(NamedTuple):
    """The highest photo-consistent surface. Arrays are [rows, columns]."""

    grid: MapGrid
    height_m: Float64
    """Interpolated from the surroundings where not `is_matched`."""
    is_matched: NDArray[np.bool_]
    refractive_index: Float64
    """Below the water level; 1 where the masks show dry ground."""
    view_counts: NDArray[np.int32]

    def to_point_table(self, water: Water) -> Float64:
        return build_point_table(water, *self.grid.compute_nodes_m(), self.height_m, self.refractive_index)


@inline_kernel
def shuffle_index(iteration: int, count: int) -> Array:
    """A permutation by a large prime stride, which distributes costly regions evenly among the threads."""
    return np.int64(iteration) * 1_000_003 % count


@inline_kernel
def compute_shared_variance(total: float, squares: float, count: float) -> float:
    """The regularized fraction of their variance that `count` photos have in common, times `count` - 1."""
    return 1.5 * (total * total - squares) / (squares + 0.5 * count)


@parallel_kernel
def _count_media(views: PhotoViews, points: Float64, rows: int, columns: int) -> NDArray[np.int32]:
    """The number of photos that show each node, and the number that show water there: [2, nodes]."""
    counts = np.zeros((2, rows * columns), np.int32)
    for row in prange(rows):
        for column in range(0, columns, SPAN):
            start, end = np.int64(row) * columns + column, np.int64(row) * columns + min(column + SPAN, columns)
            for index in cull_cameras(views.cameras, points, start, end):
                for k in range(start, end):
                    u, v = project_straight(views.cameras[index], points[X, k], points[Y, k], points[Z, k])
                    if u > 0:
                        counts[0, k] += 1
                        counts[1, k] += views.media[get_pixel_index(views.cameras[index], u, v)] == WATER
    return counts


@serial_kernel
def _correlate_points(views: PhotoViews, points: Float64) -> tuple[Float64, Float64]:
    """The score and the view count of each point of a small point table."""
    size = points.shape[1]
    x, y, z, u, v = np.empty(size), np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    count, total, squares = np.zeros(size), np.zeros(size), np.zeros(size)
    for index in cull_cameras(views.cameras, points, 0, size):
        camera = views.cameras[index]
        for k in range(size):  # Separate loops vectorize, and their short dependency chains overlap in the CPU.
            x[k], y[k], z[k] = compute_apparent_point(camera, points, k)
        for k in range(size):
            u[k], v[k] = project_straight(camera, x[k], y[k], z[k])
        for k in range(size):
            value = sample_bilinear(views.intensity, camera, u[k], v[k]) if u[k] > 0 else np.nan
            if not np.isnan(value):
                count[k], total[k], squares[k] = count[k] + 1, total[k] + value, squares[k] + value * value
    # If the score grew with the count, the survey's border would sink to where one more photo sees it.
    for k in range(size):
        total[k] = compute_shared_variance(total[k], squares[k], count[k]) / (count[k] - 1) if count[k] > 1 else 0.0
    return total, count


@parallel_kernel
def _correlate_views(views: PhotoViews, grid: MapGrid, bases: Float64, offsets: Array) -> tuple[Float32, Array]:
    """The score and the view count of each height. `bases` is the point table of each node's lowest height."""
    scores, view_counts = np.zeros(offsets[-1], np.float32), np.zeros(offsets[-1], np.uint8)
    block_columns = (grid.columns + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    block_count = block_columns * ((grid.rows + _BLOCK_SIZE - 1) // _BLOCK_SIZE)
    for iteration in prange(block_count):
        block = shuffle_index(iteration, block_count)
        top, left = block // block_columns * _BLOCK_SIZE, block % block_columns * _BLOCK_SIZE
        bottom, right = min(top + _BLOCK_SIZE, grid.rows), min(left + _BLOCK_SIZE, grid.columns)
        size = 0
        for row in range(top, bottom):
            size += offsets[row * grid.columns + right] - offsets[row * grid.columns + left]
        if size == 0:
            continue
        points, slots, k = np.empty((8, size)), np.empty(size, np.int64), 0
        for row in range(top, bottom):
            for node in range(row * grid.columns + left, row * grid.columns + right):
                for slot in range(offsets[node], offsets[node + 1]):
                    for term in range(8):
                        points[term, k] = bases[term, node]
                    points[Z, k] += (slot - offsets[node]) * grid.cell_m
                    slots[k], k = slot, k + 1
        block_scores, counts = _correlate_points(views, points)
        for k in range(size):
            scores[slots[k]], view_counts[slots[k]] = block_scores[k], min(counts[k], 255)
    return scores, view_counts


@parallel_kernel
def average_scores(scores: Float32, grid: MapGrid, min_steps: Array, offsets: Array) -> Float32:
    """The mean of each score and its eight neighbours at the same height."""
    means = np.empty_like(scores)
    for row in prange(grid.rows):
        for column in range(grid.columns):
            node = row * grid.columns + column
            for slot in range(offsets[node], offsets[node + 1]):
                total, count = 0.0, 0
                for other_row in range(max(row - 1, 0), min(row + 2, grid.rows)):
                    for other_column in range(max(column - 1, 0), min(column + 2, grid.columns)):
                        other = other_row * grid.columns + other_column
                        other_slot = offsets[other] + slot - offsets[node] + min_steps[node] - min_steps[other]
                        if offsets[other] <= other_slot < offsets[other + 1]:
                            total, count = total + scores[other_slot], count + 1
                means[slot] = total / count
    return means


@parallel_kernel
def _add_path_scores(totals: Float32, scores: Float32, lines: Array, min_steps: Array, offsets: Array) -> None:
    """Add the score of the best path that reaches each height of each node along `lines` [lines, nodes]."""
    max_count = np.diff(offsets).max()
    for line in prange(len(lines)):
        previous, current = np.empty(max_count, np.float32), np.empty(max_count, np.float32)
        previous_count, previous_min_step, previous_best = 0, 0, 0.0
        for node in lines[line]:
            count, best = offsets[node + 1] - offsets[node], -1e9
            for k in range(count):
                incoming, same_height = previous_best - _JUMP_PENALTY, k + min_steps[node] - previous_min_step
                for other in range(max(same_height - 1, 0), min(same_height + 2, previous_count)):
                    incoming = max(incoming, previous[other] - (other != same_height) * _STEP_PENALTY)
                current[k] = scores[offsets[node] + k] + incoming - previous_best
                totals[offsets[node] + k] += current[k]
                best = max(best, current[k])
            previous, current = current, previous
            previous_count, previous_min_step, previous_best = count, min_steps[node], (best if count else 0.0)


@parallel_kernel
def _find_peaks(totals: Float32, scores: Float32, offsets: Array) -> tuple[Array, Float64]:
    """Each node's best slot, and the fraction of a step from it to the vertex of a parabola through its scores."""
    slots, fractions = np.zeros(len(offsets) - 1, np.int64), np.zeros(len(offsets) - 1)
    for node in prange(len(slots)):
        if offsets[node] < offsets[node + 1]:
            slot = slots[node] = offsets[node] + np.argmax(totals[offsets[node] : offsets[node + 1]])
            if offsets[node] < slot < offsets[node + 1] - 1:
                curvature = max(2 * scores[slot] - scores[slot - 1] - scores[slot + 1], 1e-3)
                fractions[node] = min(max((scores[slot + 1] - scores[slot - 1]) / (2 * curvature), -0.5), 0.5)
    return slots, fractions


def select_heights(scores: Float32, grid: MapGrid, min_steps: Array, offsets: Array) -> tuple[Array, Float64]:
    """Each node's slot in `scores`, [nodes], and its height, [rows, columns]."""
    totals, nodes = np.zeros_like(scores), np.arange(len(min_steps)).reshape(grid.shape)
    for lines in (nodes, nodes[:, ::-1], nodes.T, nodes.T[:, ::-1]):
        _add_path_scores(totals, scores, np.ascontiguousarray(lines), min_steps, offsets)
    slots, fractions = _find_peaks(totals, scores, offsets)
    return slots, ((min_steps + slots - offsets[:-1] + fractions) * grid.cell_m).reshape(grid.shape)


def fill_gaps(values: Float64, is_valid: NDArray[np.bool_]) -> Float64:
    """Extend the valid values smoothly into the gaps."""
    filled = values[tuple(ndimage.distance_transform_edt(~is_valid, return_distances=False, return_indices=True))]
    for _ in range(8):
        filled = np.where(is_valid, values, ndimage.uniform_filter(filled, 3, mode="nearest"))
    return filled


def sweep_level(views: PhotoViews, grid: MapGrid, low_m: Array, high_m: Array, water: Water) -> HeightMap:
    """Search each node between `low_m` and `high_m`, which are scalars or [rows, columns]."""
    x_m, y_m = grid.compute_nodes_m()
    points = build_point_table(water, x_m, y_m, water.get_height_m(x_m, y_m), 1.0)
    photo_counts, water_counts = _count_media(views, points, *grid.shape).reshape(2, *grid.shape)
    # A few photos suffice to show water, because a bridge hides it from the rest.
    index = np.where(water_counts > 0.1 * photo_counts, water.refractive_index, 1.0)
    min_steps = np.full(grid.shape, np.floor(low_m / grid.cell_m), np.int64).ravel()
    max_steps = np.full(grid.shape, np.ceil(high_m / grid.cell_m), np.int64).ravel()
    step_counts = (max_steps - min_steps + 1) * (photo_counts.ravel() >= 2)
    if not step_counts.any():
        return HeightMap(grid, np.full(grid.shape, low_m), np.zeros(grid.shape, bool), index, photo_counts)
    offsets = np.cumulative_sum(step_counts, include_initial=True)
    points[INDEX], points[Z] = index.ravel(), min_steps * grid.cell_m
    scores, view_counts = _correlate_views(views, grid, points, offsets)
    scores = average_scores(scores, grid, min_steps, offsets)
    slots, height_m = select_heights(scores, grid, min_steps, offsets)
    score, count = ((values[slots] * (step_counts > 0)).reshape(grid.shape) for values in (scores, view_counts))
    # Chance correlation falls with the number of pairs, and the search takes the maximum over many heights.
    is_matched = (ndimage.uniform_filter(score, 3) > 0.06 + 0.66 / np.maximum(count - 1, 1)) & (count >= 3)
    is_matched = remove_small_surfaces(is_matched, height_m / grid.cell_m, 25)
    return HeightMap(grid, fill_gaps(height_m, is_matched) if is_matched.any() else height_m, is_matched, index, count)


def sweep_pyramid(
    store: PhotoStore, water: Water, low_m: Array, high_m: Array, pixel_m: float, downscale_factors: list[int]
) -> Iterator[HeightMap]:
    """The height map inside a box for each of `downscale_factors`, coarsest first. A cell is one downscaled pixel.

    The first two levels search the whole box, since the first loses narrow objects high above the ground. The others
    search around the previous level.
    """
    previous = None
    for level, factor in enumerate(downscale_factors):
        grid = MapGrid.from_corners(low_m, high_m, factor * pixel_m)
        limits_m = [low_m[2], high_m[2]]
        if previous and level > 1 and previous.is_matched.any():
            margin_m = np.where(ndimage.minimum_filter(previous.is_matched, 3), 2, 8) * previous.grid.cell_m
            lower_m = ndimage.minimum_filter(previous.height_m, 7) - margin_m
            upper_m = ndimage.maximum_filter(previous.height_m, 7) + margin_m
            nodes_m = grid.compute_nodes_m()
            limits_m = [previous.grid.interpolate_values(z, *nodes_m, 0).clip(*limits_m) for z in (lower_m, upper_m)]
        previous = sweep_level(build_photo_views(store, water, factor), grid, limits_m[0], limits_m[1], water)
        yield previous
