"""The water of a survey: its surface and its refractive index. Methods accept NumPy arrays and torch tensors."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from array_api_compat import array_namespace, device

from water_core.arrays import Array, Float64, Vector
from water_core.records import StoredAs
from water_core.refraction import DEFAULT_REFRACTIVE_INDEX, KinkedRays, SurfacePlane, kink_rays

MAX_SLOPE = 0.03
"""Steeper water is white water, which no ray passes through."""


class WaterPresence(StrEnum):
    PRESENT = auto()
    ABSENT = auto()
    """The photos show no water. The surface lies below the ground and refracts nothing."""


class IndexOrigin(StrEnum):
    DEFAULT = auto()
    """The refractive index is assumed, so it is less certain."""
    SPECIFIED = auto()
    """It is given, computed from salinity and temperature, or set to 1."""


@dataclass(frozen=True)
class SurfaceOffsetGrid:
    """A river's height above its mean plane, at nodes (west + column · cell, south + row · cell)."""

    west_m: float
    south_m: float
    cell_m: float
    rows_m: tuple[tuple[float, ...], ...]
    """At least 2 x 2. The outermost values continue beyond the grid."""


@dataclass(frozen=True)
class Water:
    """In the local frame, z = level_m + slope · (x, y) - curvature (x² + y²) / 2 + offset_grid(x, y) + tide[photo].

    `photo_indices` index `Survey.photos` and select the tide. Without them the surface is at mean tide.
    """

    level_m: float
    slope: tuple[float, float] = (0.0, 0.0)
    """dz/dx and dz/dy."""
    source: str = "given"
    """Text for the user, as is `index_source`. Code never compares it."""
    refractive_index: Annotated[float, StoredAs("index")] = DEFAULT_REFRACTIVE_INDEX
    index_source: str = "default"
    sigma_m: float = 0.0
    """Standard uncertainty of the level. A depth moves by the refractive index times its error, the bed by a third."""
    curvature_per_m: float = 0.0
    """The inverse of the earth's radius, where the survey is wide enough for that to matter."""
    offset_grid: Annotated[SurfaceOffsetGrid | None, StoredAs("rise")] = None
    tide_m: tuple[float, ...] = ()
    """The level at each photo's time minus the mean level. Empty for a constant level."""
    presence: WaterPresence = WaterPresence.PRESENT
    index_origin: IndexOrigin = IndexOrigin.DEFAULT

    def specify_refractive_index(self, refractive_index: float, source: str) -> Self:
        return replace(self, refractive_index=refractive_index, index_source=source, index_origin=IndexOrigin.SPECIFIED)

    @property
    def is_planar(self) -> bool:
        return not (self.curvature_per_m or self.offset_grid)

    def get_plane_height_m(self, x_m: Array, y_m: Array) -> Array:
        """Of the mean plane."""
        return self.level_m + self.slope[0] * x_m + self.slope[1] * y_m

    def get_height_m(self, x_m: Array, y_m: Array, photo_indices: Array = None) -> Array:
        return self._evaluate_surface(x_m, y_m, photo_indices)[0]

    def get_depth_m(self, points_m: Array) -> Array:
        """Vertical depth at mean tide, [...], of local points [..., 3]; negative above the surface."""
        return self.get_height_m(points_m[..., 0], points_m[..., 1]) - points_m[..., 2]

    def is_near_fall(self, x_m: Float64, y_m: Float64, radius_m: Array) -> Array:
        """True where there is white water, as at a weir, within about `radius_m`. NumPy only."""
        steps = (1, 0), (-1, 0), (0, 1), (0, -1)
        heights_m = [self.get_height_m(x_m + east * radius_m, y_m + north * radius_m) for east, north in steps]
        return np.ptp(heights_m, axis=0) > 2 * MAX_SLOPE * radius_m + 0.02

    def get_tangent_plane(self, x_m: Array, y_m: Array, photo_indices: Array = None) -> SurfacePlane:
        """At positions [...]. Fields that do not vary are scalars."""
        if self.is_planar:
            intercept_m = self._add_tide(self.level_m, photo_indices, x_m)
            slope_x, slope_y = self.slope
        else:
            height_m, slope_x, slope_y = self._evaluate_surface(x_m, y_m, photo_indices)
            intercept_m = height_m - slope_x * x_m - slope_y * y_m
        up = (1 + slope_x * slope_x + slope_y * slope_y) ** -0.5
        return SurfacePlane(-slope_x * up, -slope_y * up, up, intercept_m * up, self.refractive_index)

    def get_entry_plane(self, centre_m: Vector, point_m: Vector, photo_indices: Array = None) -> SurfacePlane:
        """The tangent plane near where the ray from a camera centre to a point enters the water."""
        x_m, y_m, z_m = point_m
        if self.offset_grid:
            apparent_depth_m = (self.get_height_m(x_m, y_m) - z_m).clip(0) / self.refractive_index
            fraction = apparent_depth_m / (centre_m[2] - z_m).clip(1e-3)
            x_m, y_m = x_m + (centre_m[0] - x_m) * fraction, y_m + (centre_m[1] - y_m) * fraction
        return self.get_tangent_plane(x_m, y_m, photo_indices)

    def kink_rays(
        self, origins_m: Array, directions: Array, may_refract: Array = True, photo_indices: Array = None
    ) -> KinkedRays:
        """Refract local rays [..., 3]. `may_refract` and `photo_indices` are [..., 1] or scalars."""
        xp = array_namespace(directions)
        entry_m = origins_m
        if self.is_planar:
            plane = self.get_tangent_plane(entry_m[..., :1], entry_m[..., 1:2], photo_indices)
            normal = self._get_table("normal", plane[:3], directions)
        else:
            descent = xp.where(directions[..., 2:] < -1e-3, -directions[..., 2:], 1.0)
            # The surface is far flatter than the rays, so this fixed-point iteration converges quickly.
            for _ in range(3 if self.offset_grid else 1):
                height_m = origins_m[..., 2:] - self.get_height_m(entry_m[..., :1], entry_m[..., 1:2], photo_indices)
                entry_m = origins_m + directions * (height_m / descent)
            plane = self.get_tangent_plane(entry_m[..., :1], entry_m[..., 1:2], photo_indices)
            normal = xp.concat(plane[:3], axis=-1)
        return kink_rays(origins_m, directions, normal, plane.offset, self.refractive_index, may_refract)

    def _add_tide(self, height_m: Array, photo_indices: Array, like: Array) -> Array:
        if not self.tide_m or photo_indices is None:
            return height_m
        return height_m + self._get_table("tide", self.tide_m, like)[photo_indices]

    def _evaluate_surface(self, x_m: Array, y_m: Array, photo_indices: Array) -> tuple[Array, Array, Array]:
        """The height, dz/dx and dz/dy."""
        height_m = self.get_plane_height_m(x_m, y_m)
        slope_x, slope_y = self.slope
        if self.curvature_per_m:
            height_m = height_m - self.curvature_per_m / 2 * (x_m * x_m + y_m * y_m)
            slope_x, slope_y = slope_x - self.curvature_per_m * x_m, slope_y - self.curvature_per_m * y_m
        if self.offset_grid:
            offset_m, offset_slope_x, offset_slope_y = self._interpolate_offsets(self.offset_grid, x_m, y_m)
            height_m = height_m + offset_m
            slope_x, slope_y = slope_x + offset_slope_x, slope_y + offset_slope_y
        return self._add_tide(height_m, photo_indices, x_m), slope_x, slope_y

    def _interpolate_offsets(self, grid: SurfaceOffsetGrid, x_m: Array, y_m: Array) -> tuple[Array, Array, Array]:
        """The bilinear offset and its slopes, which are clamped to `MAX_SLOPE`."""
        if isinstance(x_m, float | int):
            x_m, y_m = np.asarray(x_m, np.float64), np.asarray(y_m, np.float64)
        xp = array_namespace(x_m)
        table = self._get_table("offsets", grid.rows_m, x_m)
        u, v = (x_m - grid.west_m) / grid.cell_m, (y_m - grid.south_m) / grid.cell_m
        column, row = xp.floor(u).clip(0, table.shape[1] - 2), xp.floor(v).clip(0, table.shape[0] - 2)
        x_fraction, y_fraction = (u - column).clip(0, 1), (v - row).clip(0, 1)
        i, j = xp.astype(row, xp.int64), xp.astype(column, xp.int64)
        south_west, north_west = table[i, j], table[i + 1, j]
        south_step, north_step = table[i, j + 1] - south_west, table[i + 1, j + 1] - north_west
        y_step = north_west - south_west + x_fraction * (north_step - south_step)
        x_step = south_step + y_fraction * (north_step - south_step)
        slope_x, slope_y = ((step / grid.cell_m).clip(-MAX_SLOPE, MAX_SLOPE) for step in (x_step, y_step))
        return south_west + x_fraction * south_step + y_fraction * y_step, slope_x, slope_y

    @cached_property
    def _tables(self) -> dict[Any, Array]:
        return {}

    def _get_table(self, name: str, values: tuple, like: Array) -> Array:
        """`values` with the dtype and device of `like`, copied to that device only once."""
        key = name, str(like.dtype), str(device(like))
        if key not in self._tables:
            self._tables[key] = array_namespace(like).asarray(values, dtype=like.dtype, device=device(like))
        return self._tables[key]
