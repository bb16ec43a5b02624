"""The operations of `lattice` as CPU kernels, whose loops can exit early and skip empty space.

`layout` is `Lattice.columns`, and `flat_layout` the same raveled. A cell is an index into the raveled map grid.
Unsigned indices avoid numba's test for negative ones, and float32 constants avoid its conversions.
"""

from typing import Any, cast

import cv2
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange
from numba.extending import intrinsic
from torch import Tensor

from bathyfacto.nerf.geometry import RayLimits
from bathyfacto.nerf.surface.lattice import Crossings, Lattice
from water_core.arrays import Array, Float32
from water_core.kernels import inline_kernel, parallel_kernel
from water_core.refraction import KinkedRays

_FINE, _COARSE = 4, 32
"""The side, in columns, of the blocks that a ray can skip."""
_PREFETCH_POINTS = 48
"""How far ahead a loop prefetches. A table is larger than the cache, and rays access it at random."""
_ONE, _ZERO, _f32 = cast(float, np.float32(1)), cast(float, np.float32(0)), cast(type[float], np.float32)
type _NodePair = tuple[np.uint64, np.uint64, float]
"""The nodes below and above a level, and the weight of the upper one."""


@cast(Any, intrinsic)
def _prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Start loading an element of the raveled array into the cache. Any index is safe."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer, word = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer()), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type), [pointer, *map(word, (0, 3, 1))]
        )

    return numba.void(array, numba.uint64), emit_code


@inline_kernel
def _find_cell(shape: tuple[int, ...], spacing: Float32, x: float, y: float) -> tuple[int, int, float, float]:
    """The row and the column, and the fractions of a cell east and north."""
    x = min(max((x - spacing[0]) / spacing[2], _ZERO), _f32(shape[1] - 1))
    y = min(max((y - spacing[1]) / spacing[2], _ZERO), _f32(shape[0] - 1))
    column, row = min(max(int(x), 0), shape[1] - 2), min(max(int(y), 0), shape[0] - 2)
    return row, column, x - _f32(column), y - _f32(row)


@inline_kernel
def _find_pair(flat_layout: Array, cell: int, level: float) -> _NodePair:
    first, last = np.uint64(flat_layout[np.uint64(3 * cell)]), flat_layout[np.uint64(3 * cell + 2)] - 1
    if last == 0:
        return first, first, _ZERO
    level -= _f32(flat_layout[np.uint64(3 * cell + 1)])
    if not 0 <= level < last:
        end = first + np.uint64(last * (level > 0))
        return end, end, _ZERO
    return first + np.uint64(level), first + np.uint64(level) + np.uint64(1), level - np.floor(level)


@inline_kernel
def _find_corners(flat_layout: Array, cell: int, width: int, level: float) -> tuple[_NodePair, ...]:
    """South-west, south-east, north-west and north-east."""
    south = _find_pair(flat_layout, cell, level), _find_pair(flat_layout, cell + 1, level)
    return (*south, _find_pair(flat_layout, cell + width, level), _find_pair(flat_layout, cell + width + 1, level))


@inline_kernel
def _read_pair(table: Float32, pair: _NodePair, channel: int) -> tuple[float, float]:
    """A column's value, and its derivative per level."""
    low = table[pair[0], np.uint64(channel)]
    step = table[pair[1], np.uint64(channel)] - low
    return low + pair[2] * step, step


@inline_kernel
def _blend_corners(a: float, b: float, c: float, d: float, x: float, y: float) -> float:
    """Bilinear, for values in the order of `_find_corners`."""
    south = a + x * (b - a)
    return south + y * (c + x * (d - c) - south)


@parallel_kernel
def _locate_points(layout: Array, spacing: Float32, points: Float32) -> tuple[Array, Float32]:
    """Each point's south-west cell, [points]; and its fractions of a cell east and north and its level, [3, points]."""
    cells, offsets = np.empty(points.shape[1], np.int64), np.empty_like(points)
    for k in prange(len(cells)):
        row, column, offsets[0, k], offsets[1, k] = _find_cell(layout.shape, spacing, points[0, k], points[1, k])
        cells[k], offsets[2, k] = row * layout.shape[1] + column, points[2, k] / spacing[3]
    return cells, offsets


@inline_kernel
def _prefetch_cells(table: Float32, flat_layout: Array, width: int, cells: Array, k: int) -> None:
    far, near = cells[min(k + 2 * _PREFETCH_POINTS, len(cells) - 1)], cells[min(k + _PREFETCH_POINTS, len(cells) - 1)]
    for row_offset in (0, width):
        _prefetch_element(flat_layout, np.uint64(3 * (far + row_offset)))
        _prefetch_element(table, np.uint64(flat_layout[np.uint64(3 * (near + row_offset))] * table.shape[1]))


@parallel_kernel
def _gather_values(
    table: Float32, spacing: Float32, layout: Array, cells: Array, offsets: Float32, directions: Float32
) -> Float32:
    result, flat_layout, width = np.zeros((2, table.shape[1], len(cells)), np.float32), layout.ravel(), layout.shape[1]
    for k in prange(len(cells)):
        dx, dy, dz = directions[0, k] / spacing[2], directions[1, k] / spacing[2], directions[2, k] / spacing[3]
        if dx == 0 and dy == 0 and dz == 0:
            continue
        _prefetch_cells(table, flat_layout, width, cells, np.int64(k))
        x, y, pairs = offsets[0, k], offsets[1, k], _find_corners(flat_layout, cells[k], width, offsets[2, k])
        for channel in range(table.shape[1]):
            (a, up_a), (b, up_b) = _read_pair(table, pairs[0], channel), _read_pair(table, pairs[1], channel)
            (c, up_c), (d, up_d) = _read_pair(table, pairs[2], channel), _read_pair(table, pairs[3], channel)
            east, north = b - a + y * (d - c - b + a), c - a + x * (d - b - c + a)
            result[0, channel, k] = _blend_corners(a, b, c, d, x, y)
            result[1, channel, k] = dx * east + dy * north + dz * _blend_corners(up_a, up_b, up_c, up_d, x, y)
    return result


@inline_kernel
def _add_to_pair(totals: Float32, pair: _NodePair, weight: float, values: Float32, k: int) -> None:
    for channel in range(totals.shape[1]):
        value = weight * values[np.uint64(channel), np.uint64(k)]
        totals[pair[0], np.uint64(channel)] += (_ONE - pair[2]) * value
        if pair[2] > 0:
            totals[pair[1], np.uint64(channel)] += pair[2] * value


@parallel_kernel
def _add_values(totals: Float32, layout: Array, cells: Array, offsets: Float32, values: Float32, bands: int) -> None:
    """Each thread takes one band of rows, so that no two write to the same node."""
    flat_layout, (rows, width, _) = layout.ravel(), layout.shape
    for band in prange(bands):
        start, end = np.int64(band) * rows // bands * width, (np.int64(band) + 1) * rows // bands * width
        for k in range(len(cells)):
            if not start - width <= cells[k] < end:
                continue
            magnitude = _ZERO
            for channel in range(len(values)):
                magnitude += abs(values[channel, k])
            if magnitude == 0:  # Most rays pass no edge, so their edge samples have no gradient.
                continue
            _prefetch_cells(totals, flat_layout, width, cells, k)
            x, y, level = offsets[0, k], offsets[1, k], offsets[2, k]
            for cell, weight in ((cells[k], _ONE - y), (cells[k] + width, y)):
                if start <= cell < end:
                    _add_to_pair(totals, _find_pair(flat_layout, cell, level), weight * (_ONE - x), values, k)
                    _add_to_pair(totals, _find_pair(flat_layout, cell + 1, level), weight * x, values, k)


def _to_planar(vectors: Tensor) -> Float32:
    return vectors.detach().T.contiguous().numpy()


def _to_locations(lattice: Lattice, points: Tensor) -> tuple[Array, ...]:
    return (layout := lattice.columns.numpy()), *_locate_points(layout, lattice.spacing.numpy(), _to_planar(points))


class _Interpolation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, lattice: Lattice, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.locations = table.shape, _to_locations(lattice, points)
        result = _gather_values(table.detach().numpy(), lattice.spacing.numpy(), *ctx.locations, _to_planar(directions))
        values, derivatives = (torch.from_numpy(part.T) for part in result)
        ctx.mark_non_differentiable(derivatives)
        return values, derivatives

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        # NumPy requests huge pages, so its new table causes fewer page faults than torch's.
        totals = torch.from_numpy(np.empty(ctx.shape, np.float32)).zero_()
        _add_values(totals.numpy(), *ctx.locations, _to_planar(gradients[0]), numba.get_num_threads())
        return totals, None, None, None


interpolate_table = _Interpolation.apply


def scatter_values(totals: Tensor, lattice: Lattice, points: Tensor, values: Tensor) -> None:
    _add_values(totals.numpy(), *_to_locations(lattice, points), _to_planar(values), numba.get_num_threads())


@parallel_kernel
def _compute_block_tops(heights: Float32, layout: Array, spacing: Float32) -> Float32:
    """For each fine block, a height `top` above which f ≥ z - top."""
    tops = np.full((layout.shape[0] // _FINE + 1, layout.shape[1] // _FINE + 1), -1e9, np.float32)
    for block_row in prange(len(tops)):
        for row in range(block_row * _FINE, min(block_row * _FINE + _FINE, layout.shape[0])):
            for column in range(layout.shape[1]):
                first_node, first_level, count = layout[row, column, 0], layout[row, column, 1], layout[row, column, 2]
                top = heights[np.uint64(first_node + count - 1), 0]
                top = max(top, _f32(first_level + count - 1) * spacing[3]) if count > 1 else top
                tops[block_row, column // _FINE] = max(tops[block_row, column // _FINE], top)
    return tops


@parallel_kernel
def _march_rays(
    heights: Float32, layout: Array, spacing: Float32, fine: Float32, coarse: Float32, rays: Float32, band: float
) -> Float32:
    """`rays` is [12, rays]: `KinkedRays`, near, far. `fine` and `coarse` are the tops over 3 x 3 blocks."""
    result, cell_size, flat_layout = np.full((2, rays.shape[1]), -1.0, np.float32), spacing[2], layout.ravel()
    width, infinity = layout.shape[1], _f32(np.inf)
    for k in prange(rays.shape[1]):
        near, older_f, previous_f = rays[10, k], -infinity, -infinity
        step, first_minimum, last_outside, root_step = 0, -1, -1, 0.0
        steps_per_m = _ONE / (max(-rays[5, k], -rays[8, k], _f32(1e-3)) * cell_size)
        steps_per_cell = _ONE / np.sqrt(max(_ONE - min(rays[5, k] ** 2, rays[8, k] ** 2), _f32(1e-6)))
        while near + step * cell_size <= rays[11, k]:
            distance = near + _f32(step) * cell_size
            dry = min(distance, rays[9, k])
            wet = distance - dry
            z = rays[2, k] + dry * rays[5, k] + wet * rays[8, k]
            x, y = rays[0, k] + dry * rays[3, k] + wet * rays[6, k], rays[1, k] + dry * rays[4, k] + wet * rays[7, k]
            row, column, east, north = _find_cell(layout.shape, spacing, x, y)
            if previous_f > band or step == 0:
                fine_clearance = z - band - fine[np.uint64(row // _FINE), np.uint64(column // _FINE)]
                coarse_clearance = z - band - coarse[np.uint64(row // _COARSE), np.uint64(column // _COARSE)]
                fine_skip = min(fine_clearance * steps_per_m, _f32(_FINE - 1) * steps_per_cell)
                skip = int(max(fine_skip, min(coarse_clearance * steps_per_m, _f32(_COARSE - 1) * steps_per_cell)))
                if skip > 1:
                    older_f, previous_f, last_outside, step = infinity, infinity, step + skip - 1, step + skip
                    continue
            pairs = _find_corners(flat_layout, row * width + column, width, z / spacing[3])
            a, b = _read_pair(heights, pairs[0], 0)[0], _read_pair(heights, pairs[1], 0)[0]
            c, d = _read_pair(heights, pairs[2], 0)[0], _read_pair(heights, pairs[3], 0)[0]
            f = z - _blend_corners(a, b, c, d, east, north)
            if first_minimum < 0 and previous_f < band and previous_f < older_f and previous_f <= f:
                first_minimum = step - 1
            if f > 0:
                last_outside = step
            elif previous_f > 0:
                root_step = last_outside + (previous_f / (previous_f - f) if previous_f < np.inf else 1.0)
            if f < -band:
                if last_outside >= 0:
                    result[0, k] = near + root_step * cell_size
                break
            older_f, previous_f, step = previous_f, f, step + 1
        if 0 <= first_minimum < last_outside:
            result[1, k] = near + first_minimum * cell_size
    return result


def march_rays(heights: Tensor, lattice: Lattice, rays: KinkedRays, limits: RayLimits, band: float) -> Crossings:
    shape = heights.detach().numpy(), lattice.columns.numpy(), lattice.spacing.numpy()
    fine_tops, ratio = _compute_block_tops(*shape), _COARSE // _FINE
    coarse_tops = cv2.dilate(fine_tops, np.ones((ratio, ratio)), anchor=(0, 0))[::ratio, ::ratio]
    dilated_tops = (cv2.dilate(tops, np.ones((3, 3))) for tops in (fine_tops, coarse_tops))
    packed_rays = torch.cat([part.T for part in (*rays, *limits)]).contiguous().numpy()
    return Crossings(*torch.from_numpy(_march_rays(*shape, *dilated_tops, packed_rays, _f32(band)))[..., None])
