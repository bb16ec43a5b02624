"""The three coordinate frames, and `Frames`, which converts between the local frame and the other two.

- crs: the user's coordinates, x east or longitude, in the CRS's own units and height datum.
- local: east, north, up in metres from an origin near the survey, float64. Unlike a map grid, it is Cartesian.
- scene: the local frame shifted and scaled to about ±1 for Nerfstudio, float32.

Values from PROJ's grid files are stored as affine fits, so a prepared survey converts identically on every machine.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from water_core.arrays import Array, Float64
from water_core.records import JsonObject

if TYPE_CHECKING:
    from water_core.crs import CoordinateSystem


def transform_points(matrix: Float64, points: Float64) -> Float64:
    """Apply an affine `matrix` [4, 4] to `points` [..., 3]."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def estimate_similarity(source: Float64, target: Float64, rigid: bool = False) -> Float64:
    """Umeyama's similarity [4, 4], which maps `source` [n, 3] onto `target`. If `rigid`, its scale is 1."""
    source_offsets, target_offsets = source - source.mean(0), target - target.mean(0)
    left, singular_values, right = np.linalg.svd(target_offsets.T @ source_offsets)
    signs = np.array([1, 1, np.linalg.det(left @ right)])
    scale = 1 if rigid else (singular_values @ signs) / max((source_offsets**2).sum(), 1e-30)
    matrix = np.eye(4)
    matrix[:3, :3] = left * signs @ right * scale
    matrix[:3, 3] = target.mean(0) - matrix[:3, :3] @ source.mean(0)
    return matrix


class GeoidOrigin(StrEnum):
    GIVEN = auto()
    DERIVED = auto()
    """From PROJ's grid or the camera file."""


def migrate_geoid_source(frames: JsonObject) -> None:
    """Derive `Geoid.origin` from the text that release 0.3.0 and earlier compared."""
    if (geoid := frames.get("geoid")) and geoid["source"] == "--geoid-height":
        geoid["origin"] = GeoidOrigin.GIVEN


@dataclass(frozen=True)
class Geoid:
    """The ellipsoidal height of a vertical datum's zero: a plane over the local frame."""

    height_m: float
    source: str
    """Its provenance, as text for the user."""
    slope: tuple[float, float] = (0.0, 0.0)
    """The gradient to the east and to the north."""
    origin: GeoidOrigin = GeoidOrigin.DERIVED


@dataclass(frozen=True)
class Frames:
    """Points are [..., 3]. `to_scene` and `from_scene` also accept torch tensors."""

    crs_wkt: str | None
    """None for a local system in metres with z up."""
    origin: tuple[float, float, float]
    """The local frame's origin, in the CRS."""
    scene_centre_m: tuple[float, float, float] = (0.0, 0.0, 0.0)
    scene_unit_m: float = 1.0
    geoid: Geoid | None = None
    """For a compound CRS. While it is unknown, heights stay on their datum and cannot be converted to another."""
    other_geoid_m: float | None = None
    """For an ellipsoidal CRS: the given geoid height, which applies to input points on another vertical datum."""
    height_source: str | None = None
    """What the heights refer to, where the CRS does not say and they are not known to be on its ellipsoid."""
    datum_shift: tuple[tuple[float, ...], ...] | None = None
    """[4, 4] to the local frame from east, north, up at the origin, where the CRS is not the one first read."""

    @cached_property
    def system(self) -> CoordinateSystem:
        from water_core.crs import get_coordinate_system  # Imported lazily: training needs no PROJ.

        return get_coordinate_system(self.crs_wkt)

    @property
    def origin_lon_lat(self) -> Float64:
        return self.system.to_lon_lat(np.array(self.origin[:2]))

    @property
    def height_datum(self) -> str:
        if self.system.vertical:
            return self.system.vertical.name
        geodetic = self.system.plan.geodetic_crs
        return self.height_source or (f"ellipsoidal ({geodetic.name})" if geodetic else "local")

    @property
    def has_ellipsoidal_heights(self) -> bool:
        """Whether heights can be converted to ellipsoidal ones."""
        return self.system.is_georeferenced and bool(self.geoid or not self.system.vertical)

    def get_geoid_height_m(self, points_m: Float64) -> Array:
        """Ellipsoidal height of the CRS's zero at local points [..., 3]. 0 if it is unknown."""
        return self.geoid.height_m + points_m[..., :2] @ np.array(self.geoid.slope) if self.geoid else 0.0

    @cached_property
    def local_from_cartesian(self) -> Float64:
        """[4, 4] from geocentric metres, or from the local system's axes in metres."""
        geoid_m = self.get_geoid_height_m(np.zeros(3))
        origin, rotation = self.system.to_cartesian(np.array(self.origin), geoid_m), np.eye(3)
        if self.system.is_georeferenced:
            up = self.system.to_cartesian(np.array(self.origin), geoid_m + 1e4) - origin
            up /= np.linalg.norm(up)
            east = np.array([-up[1], up[0], 0]) / np.hypot(up[0], up[1])
            rotation = np.stack([east, np.cross(up, east), up])
        shift = np.array(self.datum_shift) if self.datum_shift else np.eye(4)
        return shift @ np.block([[rotation, -rotation @ origin[:, None]], [np.zeros(3), 1]])

    def from_crs(self, points: Float64) -> Float64:
        points_m = transform_points(self.local_from_cartesian, self.system.to_cartesian(points))
        if self.geoid:
            cartesian_m = self.system.to_cartesian(points, self.get_geoid_height_m(points_m))
            points_m = transform_points(self.local_from_cartesian, cartesian_m)
        return points_m

    def to_crs(self, points_m: Float64) -> Float64:
        cartesian_m = transform_points(np.linalg.inv(self.local_from_cartesian), points_m)
        return self.system.from_cartesian(cartesian_m, self.get_geoid_height_m(points_m))

    def to_geodetic(self, points_m: Float64) -> Float64:
        """Longitude, latitude and ellipsoidal height on the CRS's datum, [..., 3]. Heights are NaN where unknown."""
        points = self.to_crs(points_m)
        heights_m = points[..., 2] * self.system.height_unit_m
        heights_m = heights_m + (self.get_geoid_height_m(points_m) if self.has_ellipsoidal_heights else np.nan)
        return np.concatenate([self.system.to_lon_lat(points[..., :2]), heights_m[..., None]], -1)

    def to_scene(self, points_m: Array) -> Array:
        return (points_m - self._get_centre_like(points_m)) / self.scene_unit_m

    def from_scene(self, points: Array) -> Array:
        return points * self.scene_unit_m + self._get_centre_like(points)

    def _get_centre_like(self, points: Array) -> Array:
        return (np.array if isinstance(points, np.ndarray) else points.new_tensor)(self.scene_centre_m)
