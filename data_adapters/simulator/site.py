"""A small synthetic shore, stored as grids."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from data_adapters.simulator.ground import GRAVEL, SAND, WEED, Box, Ground
from data_adapters.simulator.ray_caster import HeightGrid
from water_core.arrays import Array, Float32, Float64

_NODE_COUNT = 1025


@dataclass(frozen=True)
class Site(Ground):
    """A bed that rises eastwards to a beach, with a wreck on it and a jetty over it."""

    pit: bool = False
    """Add a dry depression behind the beach, whose floor lies below the water level."""

    @property
    def half_extent_m(self) -> float:
        return 4 * self.size_m

    def _generate_noise(self, stream: int, wavelength_m: float, node_count: int = _NODE_COUNT) -> Array:
        """Smooth float32 noise of unit variance over the whole extent."""
        coarse_count = min(node_count, max(4, round(2 * self.half_extent_m / wavelength_m)))
        values = np.random.default_rng([self.seed, stream]).standard_normal((coarse_count,) * 2, np.float32)
        return cv2.resize(values, (node_count, node_count), interpolation=cv2.INTER_CUBIC)

    @cached_property
    def heights_m(self) -> Float32:
        """The terrain on a square grid over ±`half_extent_m`, [north, east]."""
        east = np.linspace(-4, 4, _NODE_COUNT, dtype=np.float32)
        profile_m = self.depth_m * np.tanh(1.1 * (east - 0.5)) * np.where(east > 0.5, 0.6, 1).astype(np.float32)
        relief = 0.018 * self.size_m * self._generate_noise(0, 0.5 * self.size_m) + 0.04 * self._generate_noise(1, 1.3)
        if self.pit:
            relief -= 0.9 * self.depth_m * np.exp(-(((east - 1.15) / 0.22) ** 2) - ((east[:, None] + 0.3) / 0.3) ** 2)
        return np.asarray(cv2.GaussianBlur(profile_m[None], (0, 0), 20) + relief, np.float32)

    @cached_property
    def terrain(self) -> HeightGrid:
        cell_m = 2 * self.half_extent_m / (_NODE_COUNT - 1)
        return HeightGrid.from_heights(self.heights_m, -self.half_extent_m, cell_m, is_periodic=False)

    @cached_property
    def _albedo(self) -> Float32:
        node_count = min(4097, round(2 * self.half_extent_m / 0.04))
        grain: Array = sum(self._generate_noise(2 + k, 0.09 * 2.2**k, node_count) for k in range(4)) / 2
        gravel = (self._generate_noise(6, 4.0, node_count) * 4).clip(0, 1)[..., None]
        weed = (self._generate_noise(7, 2.5, node_count) * 4 - 4).clip(0, 1)[..., None]
        colour = (1 - weed) * ((1 - gravel) * np.array(SAND) + gravel * np.array(GRAVEL)) + weed * np.array(WEED)
        return (colour * np.exp(grain[..., None] * (0.05 + 0.3 * np.maximum(gravel, weed)))).astype(np.float32)

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        if not self.structures:
            return ()
        rng, size = np.random.default_rng([self.seed, 8]), self.size_m
        x, y = size * rng.uniform([-0.45, -0.3], [-0.3, -0.15])
        wreck = Box((x, y, float(self.sample_height_m(x, y))), (0.2 * size, 0.08 * size, 1.0), rng.uniform(0, 3))
        return wreck, Box((0.4 * size, 0.33 * size, 1.1), (0.45 * size, 0.8, 0.13), rng.uniform(-0.2, 0.2))

    def is_behind_beach(self, points_m: Float64) -> Array:
        return self.pit & (points_m[..., 0] > 0.8 * self.size_m)

    def sample_albedo(self, texture_xy_m: Array) -> Float32:
        scale = (len(self._albedo) - 1) / (2 * self.half_extent_m)
        coordinates = (texture_xy_m.reshape(-1, 2) + self.half_extent_m) * scale
        # OpenCV needs the coordinates as an image with sides under 32,768.
        padded = np.resize(coordinates.astype(np.float32), (len(coordinates) // 1024 + 1, 1024, 2))
        albedo: Array = cv2.remap(self._albedo, padded, np.empty(0), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return albedo.reshape(-1, 3)[: len(coordinates)].reshape(*texture_xy_m.shape[:-1], 3)
