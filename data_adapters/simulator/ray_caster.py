"""The ray caster of every simulated world: a terrain and solids. Directions are unit length, and z is up."""

import math
from typing import Any, NamedTuple, Self

import numba
import numpy as np

from water_core.arrays import Array, Float32, Float64, Vector
from water_core.kernels import inline_kernel, serial_kernel

ELLIPSOID, BOX, CYLINDER = range(3)
_HEIGHT_TOLERANCE_M = 1e-4

type Terrain = Any
"""A NamedTuple with the two kernels of `HeightGrid` and its last three fields."""


class Solids(NamedTuple):
    """Each is the unit ball, cube or upright cylinder in its own frame."""

    shapes: Array
    centres_m: Float64
    solid_from_local: Float64
    """[n, 3, 3]"""
    radii_m: Float64
    """Of the bounding spheres, [n]."""
    colours: Float64
    """Linear RGB, [n, 3]."""

    @classmethod
    def from_axes(cls, shapes: Array, centres_m: Array, half_sizes_m: Array, axes: Array, colours: Array) -> Self:
        """`half_sizes_m` [n, 3] lie along the rows of `axes` [n, 3, 3]."""
        radii_m = np.where(shapes == ELLIPSOID, half_sizes_m.max(1), np.linalg.norm(half_sizes_m, axis=1))
        return cls(shapes, centres_m, np.ascontiguousarray(axes / half_sizes_m[:, :, None]), radii_m, colours)

    def select_rows(self, selection: Array) -> Solids:
        return Solids(*(column[selection] for column in self))


class HeightGrid(NamedTuple):
    """A bilinear terrain. Beyond its nodes it repeats if `is_periodic`, and else continues the outermost heights."""

    heights_m: Float32
    """[north, east], square. If periodic, the side is a power of two."""
    origin_m: float
    """x and y of the first node."""
    cell_m: float
    is_periodic: bool
    top_m: float
    max_slope: float
    """The gradient's 99.5th percentile."""
    max_refinements: int = 20

    @classmethod
    def from_heights(cls, heights_m: Float32, origin_m: float, cell_m: float, is_periodic: bool) -> Self:
        max_slope = float(np.quantile(np.hypot(*np.gradient(heights_m, cell_m))[::2, ::2], 0.995))
        return cls(heights_m, float(origin_m), cell_m, is_periodic, float(heights_m.max()), max_slope)

    @serial_kernel
    def sample_heights_m(self, x_m: Float64, y_m: Float64) -> Float64:
        return np.array([sample_height(self, x_m[n], y_m[n]) for n in range(len(x_m))])

    @serial_kernel
    def intersect_rays(self, origins_m: Float64, directions: Float64, max_ranges_m: Float64) -> Float64:
        return march_rays(sample_height, self, origins_m, directions, max_ranges_m)


@inline_kernel
def sample_height(grid: HeightGrid, x_m: float, y_m: float) -> float:
    heights_m, last = grid.heights_m, len(grid.heights_m) - 1
    x, y = (x_m - grid.origin_m) / grid.cell_m, (y_m - grid.origin_m) / grid.cell_m
    if not grid.is_periodic:
        x, y, last = min(max(x, 0.0), last - 1e-9), min(max(y, 0.0), last - 1e-9), -1
    i, j = math.floor(x), math.floor(y)
    i0, i1, j0, j1 = i & last, (i + 1) & last, j & last, (j + 1) & last
    south = heights_m[j0, i0] + (x - i) * (heights_m[j0, i1] - heights_m[j0, i0])
    return south + (y - j) * (heights_m[j1, i0] + (x - i) * (heights_m[j1, i1] - heights_m[j1, i0]) - south)


# Inlined before type inference: numba cannot cache a kernel that passes a function at run time.
@numba.njit(inline="always")
def march_rays(height_at: Any, terrain: Terrain, origins_m: Array, directions: Array, max_ranges_m: Array) -> Float64:
    """The ranges [n] to the surface `height_at(terrain, x, y)`, or `max_ranges_m` [n] where those are shorter.

    Steps are as long as `terrain.max_slope` allows, and regula falsi refines the first that ends below the surface.
    """
    ranges_m = max_ranges_m.copy()
    for n in range(len(ranges_m)):
        x, y, z = origins_m[n, 0], origins_m[n, 1], origins_m[n, 2]
        dx, dy, dz = directions[n, 0], directions[n, 1], directions[n, 2]
        approach_rate = terrain.max_slope * math.sqrt(dx * dx + dy * dy) - dz
        near, above = 0.0, z - height_at(terrain, x, y)
        while approach_rate > 0 and near < ranges_m[n] and (dz < 0 or z + near * dz < terrain.top_m):
            far = near + max(above / approach_rate, 0.1 + 0.02 * near)
            below = z + far * dz - height_at(terrain, x + far * dx, y + far * dy)
            if below < 0:
                for _ in range(terrain.max_refinements):
                    root = near + (far - near) * above / (above - below)
                    residual = z + root * dz - height_at(terrain, x + root * dx, y + root * dy)
                    if abs(residual) < _HEIGHT_TOLERANCE_M:
                        break
                    if residual > 0:
                        near, above = root, residual
                    else:
                        far, below = root, residual
                ranges_m[n] = min(root, ranges_m[n])
                break
            near, above = far, below
    return ranges_m


@inline_kernel
def _intersect_unit_solid(shape: int, origin: Vector, direction: Vector, max_range: float) -> tuple[float, Vector]:
    """The range and the outward normal in the solid's frame, whose first axes are round and the others flat."""
    round_axis_count = 3 if shape == ELLIPSOID else 2 if shape == CYLINDER else 0
    enter, leave, face = 0.0, max_range, -1
    a, b, c = 1e-12, 0.0, -1.0  # a t² + 2 b t + c = 0 on the round surface.
    for axis in range(3):
        start, step = origin[axis], direction[axis] + 1e-12
        if axis < round_axis_count:
            a, b, c = a + step * step, b + start * step, c + start * start
        else:
            middle, half = -start / step, abs(1 / step)
            if middle - half > enter:
                enter, face = middle - half, axis
            leave = min(leave, middle + half)
    if b * b < a * c:
        return max_range, direction
    middle, half = -b / a, math.sqrt(b * b - a * c) / a
    if middle - half > enter:
        enter, face = middle - half, -1
    if not 0 < enter < min(leave, middle + half):
        return max_range, direction
    x, y, z = origin[0] + enter * direction[0], origin[1] + enter * direction[1], origin[2] + enter * direction[2]
    if face < 0:
        return enter, (x, y, z * (shape == ELLIPSOID))
    return enter, (x * (face == 0), y * (face == 1), z * (face == 2))


@inline_kernel
def apply_matrix(matrices: Float64, k: int, x: float, y: float, z: float) -> Vector:
    return (
        matrices[k, 0, 0] * x + matrices[k, 0, 1] * y + matrices[k, 0, 2] * z,
        matrices[k, 1, 0] * x + matrices[k, 1, 1] * y + matrices[k, 1, 2] * z,
        matrices[k, 2, 0] * x + matrices[k, 2, 1] * y + matrices[k, 2, 2] * z,
    )


@serial_kernel
def _intersect_solids(solids: Solids, origins_m: Float64, directions: Float64, max_range_m: float) -> tuple:
    shapes, centres_m, matrices, radii_m, _ = solids
    ranges_m, solid_indices = np.full(len(directions), max_range_m), np.full(len(directions), -1)
    normals = np.empty((len(directions), 3))
    for n in range(len(directions)):
        x, y, z = origins_m[n, 0], origins_m[n, 1], origins_m[n, 2]
        dx, dy, dz = directions[n, 0], directions[n, 1], directions[n, 2]
        for k in range(len(shapes)):
            ox, oy, oz = x - centres_m[k, 0], y - centres_m[k, 1], z - centres_m[k, 2]
            if ox * ox + oy * oy + oz * oz - (ox * dx + oy * dy + oz * dz) ** 2 < radii_m[k] ** 2:
                origin, direction = apply_matrix(matrices, k, ox, oy, oz), apply_matrix(matrices, k, dx, dy, dz)
                range_m, (a, b, c) = _intersect_unit_solid(shapes[k], origin, direction, max_range_m)
                if range_m < ranges_m[n]:
                    ranges_m[n], solid_indices[n] = range_m, k
                    for i in range(3):
                        normals[n, i] = matrices[k, 0, i] * a + matrices[k, 1, i] * b + matrices[k, 2, i] * c
    return ranges_m, solid_indices, normals


def cast_rays(terrain: Terrain, solids: Solids, origins_m: Array, rays: Array, max_range_m: float) -> tuple[Array, ...]:
    """For directions `rays` [..., 3]: the range (`max_range_m` for a miss), the solid's index (or -1) and its normal.

    The normals are not normalized, and are undefined where no solid is hit. `terrain` may be None.
    """
    shape, directions = rays.shape[:-1], np.require(rays, np.float64, ["C", "W"]).reshape(-1, 3)
    origins_m = np.array(np.broadcast_to(origins_m, rays.shape), np.float64, order="C").reshape(-1, 3)
    solid_ranges_m, solid_indices, normals = _intersect_solids(solids, origins_m, directions, max_range_m)
    ranges_m = terrain.intersect_rays(origins_m, directions, solid_ranges_m) if terrain else solid_ranges_m
    solid_indices[ranges_m < solid_ranges_m] = -1
    return ranges_m.reshape(shape), solid_indices.reshape(shape), normals.reshape(rays.shape)
