"""The median of the photos over a map grid."""

from collections.abc import Iterable

import numpy as np
from numba import prange

from water_core.arrays import Array, Float32, Float64
from water_core.camera_table import get_pixel_index, pack_images
from water_core.kernels import parallel_kernel
from water_core.map_grid import MapGrid
from water_mvs.point_table import SPAN, cull_cameras, project_table_point

_MAX_VIEWS, _CHANNELS = 24, 4


@parallel_kernel
def _compute_medians(cameras: Array, values: Float32, points: Float64, rows: int, columns: int) -> Float32:
    medians = np.full((rows * columns, _CHANNELS), np.nan, np.float32)
    for row in prange(rows):
        ordered = np.empty((_CHANNELS, _MAX_VIEWS), np.float32)
        for column in range(0, columns, SPAN):
            start, end = np.int64(row) * columns + column, np.int64(row) * columns + min(column + SPAN, columns)
            camera_indices = cull_cameras(cameras, points, start, end)
            for node in range(start, end):
                count = 0
                for index in camera_indices:
                    u, v = project_table_point(cameras[index], points, node)
                    pixel = get_pixel_index(cameras[index], u, v)
                    if u < 0 or count == _MAX_VIEWS or np.isnan(values[pixel, 0]):
                        continue
                    for channel in range(_CHANNELS):  # Insertion sort.
                        rank = count
                        while rank > 0 and ordered[channel, rank - 1] > values[pixel, channel]:
                            ordered[channel, rank], rank = ordered[channel, rank - 1], rank - 1
                        ordered[channel, rank] = values[pixel, channel]
                    count += 1
                for channel in range(_CHANNELS if count else 0):
                    medians[node, channel] = (ordered[channel, (count - 1) // 2] + ordered[channel, count // 2]) / 2
    return medians


def build_mosaic(cameras: Array, images: Iterable[Float32], grid: MapGrid, points: Float64) -> Float32:
    """[rows, columns, 4] at the grid's point table; NaN where no photo has data. `images` have the cameras' size."""
    medians = _compute_medians(cameras, pack_images(cameras, images, _CHANNELS), points, *grid.shape)
    return medians.reshape(*grid.shape, _CHANNELS)
