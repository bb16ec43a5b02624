"""Points for kernels to project, [8, points]: the five terms of the water's tangent plane there, then x, y and z."""

import numpy as np

from water_core.arrays import Array, Float64, Vector
from water_core.camera_table import build_plane_table, get_plane, may_see_box, project_point
from water_core.kernels import inline_kernel, serial_kernel
from water_core.refraction import compute_sight_line
from water_core.water import Water

INDEX, X, Y, Z = 4, 5, 6, 7
SPAN = 64
"""Nodes of a grid row that share one frustum test."""


def build_point_table(water: Water, x_m: Float64, y_m: Float64, z_m: Float64, refractive_index: Array) -> Float64:
    return np.concatenate([build_plane_table(water, x_m, y_m, refractive_index), [x_m, y_m, z_m]]).reshape(8, -1)


@inline_kernel
def project_table_point(camera: Array, points: Float64, k: int, z_offset_m: float = 0.0) -> tuple[float, float]:
    return project_point(camera, points[X, k], points[Y, k], points[Z, k] + z_offset_m, get_plane(points, k))


@inline_kernel
def compute_apparent_point(camera: Array, points: Float64, k: int) -> Vector:
    """The local point whose `project_straight` equals `project_table_point`."""
    x, y, z = camera.centre_m[0], camera.centre_m[1], camera.centre_m[2]
    point = points[X, k], points[Y, k], points[Z, k] - camera.tide_m  # The planes are at mean tide.
    dx, dy, dz = compute_sight_line((x, y, z - camera.tide_m), point, get_plane(points, k), True)
    return x + dx, y + dy, z + dz


@serial_kernel
def cull_cameras(cameras: Array, points: Float64, start: int, end: int) -> list[int]:
    """The cameras that may see the bounding box of the points from `start` to `end`."""
    low, high, water_m = (np.inf, np.inf, np.inf), (-np.inf, -np.inf, -np.inf), -np.inf
    for k in range(start, end):
        x, y, z, plane = points[X, k], points[Y, k], points[Z, k], get_plane(points, k)
        low = min(low[0], x), min(low[1], y), min(low[2], z)
        high = max(high[0], x), max(high[1], y), max(high[2], z)
        water_m = max(water_m, (plane.offset - plane.normal_x * x - plane.normal_y * y) / plane.normal_z)
    return [index for index in range(len(cameras)) if may_see_box(cameras[index], low, high, water_m)]
