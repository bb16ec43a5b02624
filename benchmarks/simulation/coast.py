"""An unbounded synthetic coast in closed form, whose memory does not depend on the area flown.

It consists of plots, in a coast frame whose x runs across the shore. Each plot rises from deep water to a beach and has
a wreck and a jetty, so that all hectares have the same statistics.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np

from data_adapters.simulator.ground import GRAVEL, SAND, WEED, Box, Ground
from data_adapters.simulator.ray_caster import march_rays
from water_core.arrays import Array, Float32, Float64
from water_core.kernels import inline_kernel, serial_kernel

PLOT_M = (45.6, 36.0)
"""Across the shore and along it."""


class _Terrain(NamedTuple):
    noise_layers: Float64
    cos_heading: float
    sin_heading: float
    crest_m: float
    """The x of a beach's crest in the coast frame."""
    depth_m: float
    top_m: float = 4.0
    max_slope: float = 0.0
    """Zero gives the longest steps. That is safe because the terrain is everywhere less steep than the rays."""
    max_refinements: int = 20

    @serial_kernel
    def sample_heights_m(self, x_m: Float64, y_m: Float64) -> Float64:
        return np.array([_sample_height(self, x_m[n], y_m[n]) for n in range(len(x_m))])

    @serial_kernel
    def intersect_rays(self, origins_m: Float64, directions: Float64, max_ranges_m: Float64) -> Float64:
        return march_rays(_sample_height, self, origins_m, directions, max_ranges_m)


@inline_kernel
def _hash_node(column: np.integer, row: np.integer) -> np.float32:
    """A random value within ±2³¹. Hashed, because a noise table would repeat and cause false matches."""
    bits = np.uint32(column * 0x9E3779B1 + row * 0x6C8E9CF5)
    bits = np.uint32((bits ^ (bits >> 15)) * 0x85EBCA6B)
    return np.float32(np.int32((bits ^ (bits >> 13)) * 0xC2B2AE35))


@numba.njit(inline="always")
def _sample_noise(layers: Float64, layer: int, x_m: float, y_m: float) -> np.float32:
    """Smooth noise of unit variance. Each of `layers` is (cos, sin) divided by the node spacing, and an offset."""
    x = layers[layer, 0] * x_m - layers[layer, 1] * y_m + layers[layer, 2]
    y = layers[layer, 1] * x_m + layers[layer, 0] * y_m + layers[layer, 3]
    i, j, u, v = np.int32(np.floor(x)), np.int32(np.floor(y)), x - np.floor(x), y - np.floor(y)
    u, v = np.float32(u * u * (3 - 2 * u)), np.float32(v * v * (3 - 2 * v))
    south = _hash_node(i, j) + u * (_hash_node(i + 1, j) - _hash_node(i, j))
    north = _hash_node(i, j + 1) + u * (_hash_node(i + 1, j + 1) - _hash_node(i, j + 1))
    return (south + v * (north - south)) * np.float32(2.33 / 2**31)


@inline_kernel
def _sample_height(terrain: _Terrain, x_m: float, y_m: float) -> float:
    phase = (terrain.cos_heading * x_m + terrain.sin_heading * y_m - terrain.crest_m) / (2 * PLOT_M[0])
    inland = abs(2 * (phase - math.floor(phase)) - 1)
    inland *= 0.6 + 0.4 * inland
    layers = terrain.noise_layers
    relief_m = 0.18 * _sample_noise(layers, 0, x_m, y_m) + 0.035 * _sample_noise(layers, 1, x_m, y_m)
    return (terrain.depth_m + 1.4) * inland * inland * (3 - 2 * inland) - terrain.depth_m + relief_m


@serial_kernel
def _sample_albedo(layers: Float64, x_m: Float64, y_m: Float64) -> Float32:
    values, albedo = np.zeros((3, len(x_m)), np.float32), np.empty((len(x_m), 3), np.float32)
    for layer in range(2, len(layers)):  # One layer at a time, so that the inner loop is vectorised.
        total = values[min(layer - 2, 2)]
        for n in range(len(x_m)):
            total[n] += _sample_noise(layers, layer, x_m[n], y_m[n])
    for n in range(len(x_m)):
        grain = values[2, n]
        gravel = min(max(3.5 * values[0, n] + 0.5 * grain + 0.5, 0.0), 1.0)
        weed = min(max(3.5 * values[1, n] - 0.25 * grain - 4, 0.0), 1.0)
        # Squared to stay positive, as an exponential would at several times the cost.
        shade = (1 + grain * (0.026 + 0.075 * max(gravel, weed))) ** 2
        for band in range(3):
            colour = SAND[band] + gravel * (GRAVEL[band] - SAND[band])
            albedo[n, band] = shade * (colour + weed * (WEED[band] - colour))
    return albedo


@dataclass(frozen=True)
class Coast(Ground):
    depth_m: float = 4.7
    plots: tuple[int, int] = (1, 1)
    """The number flown, across the shore and along it. Two across are a channel with a beach on each side."""
    heading_rad: float = 0.0
    """Of the coast frame's x axis, anticlockwise from east."""
    grain_m: float = 0.09
    """The finest texture. Two ground pixels or more keep it from aliasing."""

    @property
    def half_size_m(self) -> Float64:
        """Of the flown plots, in the coast frame, [2]."""
        return np.multiply(self.plots, PLOT_M) / 2

    @property
    def axes(self) -> Float64:
        """The coast frame's axes, as rows: [3, 3]."""
        return Box((0, 0, 0), (1, 1, 1), self.heading_rad).axes

    def compute_plot_centres_m(self) -> Float64:
        """In the coast frame, [plots, 2]; each row of plots begins at the beach."""
        along, across = np.indices(self.plots[::-1]).reshape(2, -1)
        return (self.half_size_m - (np.column_stack([across, along]) + 0.5) * PLOT_M) * [1, -1]

    @cached_property
    def _noise_layers(self) -> Float64:
        """Two of relief, gravel, weed, and then the grain. Each has its own rotation."""
        grains_m = self.grain_m * 2.1 ** np.arange(1 + round(math.log(0.8 / self.grain_m, 2.1)))
        scales = 1 / np.array([7.0, 1.5, 3.0, 3.0, *grains_m])
        angles, *shifts = np.random.default_rng([self.seed, 0]).uniform(0, 1e6, (len(scales), 3)).T
        return np.column_stack([scales * np.cos(angles), scales * np.sin(angles), *shifts])

    @cached_property
    def terrain(self) -> _Terrain:
        cos, sin = math.cos(self.heading_rad), math.sin(self.heading_rad)
        return _Terrain(self._noise_layers, cos, sin, self.half_size_m[0], float(self.depth_m))

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        rng, boxes = np.random.default_rng([self.seed, 8]), []
        for plot_index, centre_m in enumerate(self.compute_plot_centres_m() if self.structures else ()):
            inland, side = (-1) ** (plot_index % self.plots[0]), rng.choice([-1, 1])
            offsets_m = rng.uniform([[-14, -10], [9, 4]], [[-5, -3], [11, 11]]) * [inland, side]
            wreck_m, jetty_m = (centre_m + offsets_m) @ self.axes[:2, :2]
            boxes.append(Box((*wreck_m, float(self.sample_height_m(*wreck_m))), (3.5, 1.2, 1.0), rng.uniform(0, 3)))
            boxes.append(Box((*jetty_m, 1.1), (8.0, 0.9, 0.13), self.heading_rad + rng.uniform(-0.2, 0.2)))
        return tuple(boxes)

    def sample_albedo(self, texture_xy_m: Array) -> Float32:
        x_m, y_m = (texture_xy_m[..., axis].astype(np.float64).ravel() for axis in (0, 1))
        return _sample_albedo(self._noise_layers, x_m, y_m).reshape(*texture_xy_m.shape[:-1], 3)
