"""The seed's solid as the field's columns of signed heights."""

import numpy as np
from numba import prange

from water_core.arrays import Array, Float32, Float64
from water_core.kernels import parallel_kernel
from water_mvs.seed.solid import DECK_THICKNESS, WALL_MARGIN


def make_column_layout(low_m: Float64, high_m: Float64, level_step_m: float) -> Array:
    """`Lattice.columns` for columns that span `low_m` to `high_m`."""
    first_level = np.where(high_m > low_m, np.floor(low_m / level_step_m), np.round(low_m / level_step_m))
    count = np.where(high_m > low_m, np.ceil(high_m / level_step_m) - first_level + 1, 1)
    return np.stack([np.cumsum(count).reshape(count.shape) - count, first_level, count], -1).astype(np.int32)


@parallel_kernel
def compute_seed_heights(layout: Array, top_m: Float64, ground_m: Float64, cell_m: float) -> Float32:
    """The table of heights H, [nodes, 1], for which z - H is the signed distance to the seed's solid."""
    rows, width = top_m.shape
    heights = np.empty((layout[-1, -1, 0] + layout[-1, -1, 2], 1), np.float32)
    for row in prange(rows):
        for column in range(width):
            first_node, first_level, count = layout[row, column, 0], layout[row, column, 1], layout[row, column, 2]
            heights[first_node, 0] = top_m[row, column]
            for step in range(count if count > 1 else 0):
                z, outside, inside = (first_level + step) * cell_m, np.inf, np.inf
                for near_row in range(max(row - WALL_MARGIN, 0), min(row + WALL_MARGIN + 1, rows)):
                    for near_column in range(max(column - WALL_MARGIN, 0), min(column + WALL_MARGIN + 1, width)):
                        top, ground = top_m[near_row, near_column], ground_m[near_row, near_column]
                        deck_distance = max(z - top, top - z - DECK_THICKNESS * cell_m)
                        vertical = z - top if ground >= top else min(z - ground, deck_distance)
                        horizontal = max(np.hypot(near_row - row, near_column - column) - 0.5, 0.0) * cell_m
                        outside = min(outside, np.hypot(horizontal, max(vertical, 0.0)))
                        inside = min(inside, np.hypot(horizontal, min(vertical, 0.0)))
                heights[first_node + step, 0] = z - (outside - inside)
    return heights
