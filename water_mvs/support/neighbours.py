"""Weighted sums over the neighbours of each sample, found through a grid with the samples' own spacing."""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from water_core.arrays import Array, Float32, Float64
from water_core.kernels import inline_kernel, parallel_kernel


class PointGridIndex(NamedTuple):
    """Points sorted by the map cell that they lie over, in row-major order."""

    points_m: Float64
    cell_indices: NDArray[np.int32]
    """Each point's row and column, [points, 2]."""
    offsets: NDArray[np.int64]
    """Each cell's first point, then the total: [rows · columns + 1]."""
    rows: int
    columns: int
    spacing_m: float


def build_point_index(points_m: Float64, low_m: Array, spacing_m: float) -> tuple[PointGridIndex, NDArray[np.int64]]:
    """Also returns the order that sorts the points. `low_m` is a corner south-west of them all."""
    cells = ((points_m[:, 1::-1] - low_m[1::-1]) / spacing_m).astype(np.int32)
    rows, columns = (cells.max(0, initial=0) + 1).tolist()
    flat_cells = cells[:, 0].astype(np.int64) * columns + cells[:, 1]
    order = np.argsort(flat_cells, kind="stable")
    offsets = np.cumulative_sum(np.bincount(flat_cells, minlength=rows * columns), include_initial=True)
    return PointGridIndex(points_m[order], cells[order], offsets, rows, columns, spacing_m), order


@inline_kernel
def _get_offset(points: Float64, k: int, j: int, radius_m: float) -> tuple[float, float, float, float]:
    """The vector from point `k` to point `j`, and a weight that falls to zero at `radius_m`."""
    x, y, z = points[j, 0] - points[k, 0], points[j, 1] - points[k, 1], points[j, 2] - points[k, 2]
    return x, y, z, max(1 - (x * x + y * y + z * z) / radius_m**2, 0.0)


@parallel_kernel
def _compute_covariances(index: PointGridIndex, radius: int) -> Float32:
    """Of each point's neighbours, in squared spacings: xx, yy, zz, xy, xz, yz."""
    points, cells, offsets, rows, columns, spacing = index
    result = np.empty((len(points), 6), np.float32)
    for k in prange(len(points)):
        west, east = max(cells[k, 1] - radius, 0), min(cells[k, 1] + radius + 1, columns)
        n = sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        for row in range(max(cells[k, 0] - radius, 0), min(cells[k, 0] + radius + 1, rows)):
            for j in range(offsets[row * columns + west], offsets[row * columns + east]):
                x, y, z, w = _get_offset(points, k, j, (radius + 0.7) * spacing)
                n, sx, sy, sz = n + w, sx + w * x, sy + w * y, sz + w * z
                xx, yy, zz = xx + w * x * x, yy + w * y * y, zz + w * z * z
                xy, xz, yz = xy + w * x * y, xz + w * x * z, yz + w * y * z
        products = sx * sx, sy * sy, sz * sz, sx * sy, sx * sz, sy * sz
        for term, moment in enumerate((xx, yy, zz, xy, xz, yz)):
            result[k, term] = (moment - products[term] / n) / (n * spacing * spacing)
    return result


def fit_planes(index: PointGridIndex, to_cameras: Array) -> tuple[Float32, Float32]:
    """Unit normals [points, 3] on the side of `to_cameras` [points, 3], and the neighbours' RMS distance in metres."""
    xx, yy, zz, xy, xz, yz = _compute_covariances(index, 2).T
    ridge = 1e-3  # Keeps an isolated point's matrix invertible; its normal is then `to_cameras`.
    xx, yy, zz = xx + ridge, yy + ridge, zz + ridge
    a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    d, e, f = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    x, y, z = np.asarray(to_cameras, np.float32).T
    for _ in range(4):  # Inverse iteration with the adjugate preserves the side, and is far faster than `eigh`.
        x, y, z = a * x + d * y + e * z, d * x + b * y + f * z, e * x + f * y + c * z
        length = np.sqrt(x * x + y * y + z * z)
        x, y, z = x / length, y / length, z / length
    variance = xx * x * x + yy * y * y + zz * z * z + 2 * (xy * x * y + xz * x * z + yz * y * z) - ridge
    return np.column_stack([x, y, z]), np.sqrt(variance.clip(0)) * np.float32(index.spacing_m)


@parallel_kernel
def sum_neighbours(index: PointGridIndex, normals: Float32, values: Float32, radius: int) -> Float32:
    """Sums of `values` [points, n] within `radius` spacings. The normals separate a wall from the ground below it."""
    points, cells, offsets, rows, columns, spacing = index
    sums = np.zeros(values.shape, np.float32)
    for k in prange(len(points)):
        west, east = max(cells[k, 1] - radius, 0), min(cells[k, 1] + radius + 1, columns)
        for row in range(max(cells[k, 0] - radius, 0), min(cells[k, 0] + radius + 1, rows)):
            for j in range(offsets[row * columns + west], offsets[row * columns + east]):
                proximity = _get_offset(points, k, j, (radius + 0.7) * spacing)[3]
                if proximity > 0:
                    dot = normals[j, 0] * normals[k, 0] + normals[j, 1] * normals[k, 1] + normals[j, 2] * normals[k, 2]
                    weight = np.float32(proximity * max(2 * dot - 1, 0.0))
                    for term in range(values.shape[1]):
                        sums[k, term] += weight * values[j, term]
    return sums
