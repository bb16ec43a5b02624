"""The exactly known scene of a simulated flight: a terrain and boxes, in a local frame with the water at z = 0."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from data_adapters.simulator.ray_caster import BOX, Solids, Terrain, cast_rays
from water_core.arrays import Array, Float32, Float64
from water_core.refraction import NO_INTERSECTION

SAND, GRAVEL, WEED = (0.52, 0.44, 0.32), (0.3, 0.29, 0.28), (0.07, 0.14, 0.04)
"""Linear RGB."""


@dataclass(frozen=True)
class Box:
    centre_m: tuple[float, float, float]
    half_size_m: tuple[float, float, float]
    heading_rad: float = 0.0

    @property
    def axes(self) -> Float64:
        """As rows, [3, 3]."""
        cos, sin = np.cos(self.heading_rad), np.sin(self.heading_rad)
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])

    def intersect_rays(self, origins_m: Float64, directions: Float64) -> Float64:
        """The range along each ray [..., 3], or `NO_INTERSECTION`."""
        return cast_rays(None, _to_solids((self,)), origins_m, directions, NO_INTERSECTION)[0]

    def compute_distance_m(self, points_m: Float64) -> Float64:
        """Signed, positive outside."""
        excess_m = np.abs((points_m - self.centre_m) @ self.axes.T) - self.half_size_m
        return np.linalg.norm(excess_m.clip(0), axis=-1) + excess_m.max(-1).clip(max=0)


def _to_solids(boxes: tuple[Box, ...]) -> Solids:
    rows = np.reshape([(box.centre_m, box.half_size_m, *box.axes) for box in boxes], (-1, 5, 3))
    return Solids.from_axes(np.full(len(rows), BOX), rows[:, 0].copy(), rows[:, 1], rows[:, 2:], np.zeros((0, 3)))


@dataclass(frozen=True)
class Ground(ABC):
    seed: int = 0
    size_m: float = 12.0
    """Half the width of the area that a `Flight` covers."""
    depth_m: float = 3.0
    """The approximate maximum."""
    structures: bool = True

    @property
    @abstractmethod
    def boxes(self) -> tuple[Box, ...]:
        """The wrecks and the jetties."""

    @property
    @abstractmethod
    def terrain(self) -> Terrain: ...

    @abstractmethod
    def sample_albedo(self, texture_xy_m: Array) -> Float32:
        """Linear RGB, [..., 3], at texture coordinates [..., 2]."""

    def sample_height_m(self, x_m: Array, y_m: Array) -> Float64:
        return self.terrain.sample_heights_m(*(np.array(v, float).ravel() for v in (x_m, y_m))).reshape(np.shape(x_m))

    def intersect_rays(self, origins_m: Float64, directions: Float64) -> tuple[Float64, Array]:
        """The range along rays [..., 3] to the first surface, and whether that is a box."""
        ranges_m, indices, _ = cast_rays(self.terrain, _to_solids(self.boxes), origins_m, directions, NO_INTERSECTION)
        return ranges_m, indices >= 0

    def is_behind_beach(self, points_m: Float64) -> Array:
        """True, [...], for points [..., 3] that stay dry even below the water level."""
        return np.zeros(points_m.shape[:-1], bool)

    def to_texture_xy_m(self, points_m: Float64, is_on_box: Array) -> Float64:
        """[..., 2]. A box shows another part of the texture, sheared so that its sides are textured too."""
        x, y, z = np.moveaxis(points_m, -1, 0)
        return np.stack([x + is_on_box * (0.7 * z + 5), y + is_on_box * (0.7 * z - 2 * self.size_m)], -1)

    def compute_distance_m(self, points_m: Float64) -> Float64:
        """Signed distance from points [n, 3] to the surface, positive outside; vertical over the terrain."""
        above_m = points_m[:, 2] - self.sample_height_m(points_m[:, 0], points_m[:, 1])
        return np.min([above_m, *(box.compute_distance_m(points_m) for box in self.boxes)], 0)
