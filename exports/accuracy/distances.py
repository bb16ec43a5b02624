"""Distances from points to a surface that is given as points or as a mesh, in local metres."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from water_core.arrays import Array, Float64
from water_core.surface_samples import WALL_NORMAL_Z

NEIGHBOUR_COUNT, _BATCH_SIZE = 9, 100_000


class SurfaceDistances(NamedTuple):
    """Each is [points], and NaN where the surface does not cover the point in plan."""

    above_m: Float64
    distance_m: Float64


def select_probe_points(points_m: Float64) -> Float64:
    return points_m[:: len(points_m) // 2000 + 1]


class PointSurface:
    """The surface through points. Its `spacing_m` is measured at `probes_m`, and is infinite for too few points."""

    def __init__(self, points_m: Float64, probes_m: Float64 | None = None) -> None:
        self._points_m, self._tree = points_m, KDTree(points_m[:, :2], balanced_tree=False)
        probes_m = select_probe_points(points_m) if probes_m is None else probes_m
        # The eighth neighbour, because the nearest is misleading for soundings along a line or points up a wall.
        self.spacing_m = max(float(np.median(self._tree.query(probes_m[:, :2], [NEIGHBOUR_COUNT])[0])) / 2**0.5, 1e-3)

    def is_covering(self, points_m: Float64) -> Array:
        return self._tree.query(points_m[:, :2], workers=-1)[0] <= self.spacing_m

    def measure_distances(self, points_m: Float64) -> tuple[SurfaceDistances, Array]:
        """To a plane through the neighbours in plan. Also returns the index of the nearest of them, [points]."""
        batches = map(self._fit_planes, np.array_split(points_m, len(points_m) // _BATCH_SIZE + 1))
        above_m, distance_m, nearest = map(np.concatenate, zip(*batches, strict=True))
        return SurfaceDistances(above_m, distance_m), nearest

    def _fit_planes(self, points_m: Float64) -> tuple[Float64, Float64, Array]:
        plan_m, neighbours = self._tree.query(points_m[:, :2], NEIGHBOUR_COUNT, workers=-1)
        offsets = (self._points_m[neighbours] - points_m[:, None]) / self.spacing_m
        lengths = np.linalg.norm(offsets, axis=2)
        nearest = np.arange(len(lengths)), lengths.argmin(1)
        is_same_face = np.abs(offsets[..., 2] - offsets[nearest][:, 2:]) < 3  # Under a bridge there are two faces.
        weights = is_same_face / (0.25 + (plan_m / self.spacing_m) ** 2) ** 2
        design = np.concatenate([offsets[..., :2], np.ones_like(offsets[..., :1])], 2)
        weighted = (design * (weights / weights.sum(1, keepdims=True))[..., None]).mT
        # The ridge term makes the plane horizontal across collinear points.
        plane = np.linalg.solve(weighted @ design + np.diag([1e-3, 1e-3, 0]), weighted @ offsets[..., 2:])[..., 0]
        above_m = np.where(plan_m[:, 0] <= self.spacing_m, -plane[:, 2] * self.spacing_m, np.nan)
        normal_m = np.abs(above_m) / np.sqrt(1 + plane[:, 0] ** 2 + plane[:, 1] ** 2)
        return above_m, np.minimum(normal_m, lengths[nearest] * self.spacing_m), neighbours[nearest]


class MeshSurface:
    def __init__(self, vertices_m: Float64, faces: Array) -> None:
        import open3d as o3d

        self._low_m, self._high_m = vertices_m.min(0), vertices_m.max(0)
        self._scene: Any = o3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(vertices_m.astype(np.float32), faces.astype(np.uint32))  # type: ignore[call-overload]

    def _cast_vertically(self, origins_m: Float64, sign: int) -> Float64:
        rays = np.hstack([origins_m, np.broadcast_to((0, 0, sign), origins_m.shape)]).astype(np.float32)
        return self._scene.cast_rays(rays)["t_hit"].numpy().astype(np.float64)

    def measure_distances(self, points_m: Float64) -> SurfaceDistances:
        # Each ray starts 1 cm behind its point, so that both cannot miss a point on the surface.
        down_m, up_m = (self._cast_vertically(points_m - (0, 0, 0.01 * sign), sign) - 0.01 for sign in (-1, 1))
        above_m = np.where(np.abs(down_m) <= np.abs(up_m), down_m, -up_m)
        closest = self._scene.compute_closest_points(points_m.astype(np.float32))
        offsets_m, normals = points_m - closest["points"].numpy(), closest["primitive_normals"].numpy()
        distance_m, is_covered = np.linalg.norm(offsets_m, axis=1), np.isfinite(above_m)
        is_at_wall = np.hypot(offsets_m[:, 0], offsets_m[:, 1]) > np.sqrt(1 - WALL_NORMAL_Z**2) * distance_m
        is_at_wall &= (np.abs(normals[:, 2]) < WALL_NORMAL_Z) | (np.abs(above_m) > 2 * distance_m + 0.01)
        above_m = np.where(is_at_wall, np.copysign(distance_m, np.vecdot(offsets_m, normals)), above_m)
        return SurfaceDistances(*np.where(is_covered, [above_m, distance_m], np.nan))

    def sample_top(self, low_m: Float64, high_m: Float64, count: int) -> Float64:
        """Up to `count` points [n, 3] of the top surface, uniform over a box in plan."""
        low_m, high_m = np.maximum(low_m, self._low_m[:2]), np.minimum(high_m, self._high_m[:2])
        xy_m = low_m + (high_m - low_m) * np.random.default_rng(0).random((count, 2))
        points_m = np.column_stack([xy_m, np.full(count, self._high_m[2] + 1)])
        points_m[:, 2] -= self._cast_vertically(points_m, -1)
        return points_m[np.isfinite(points_m[:, 2])]
