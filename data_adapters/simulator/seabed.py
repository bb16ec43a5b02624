"""A synthetic seabed, different for every seed. Its mean height is zero."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from data_adapters.simulator.ray_caster import BOX, CYLINDER, ELLIPSOID, HeightGrid, Solids, apply_matrix, sample_height
from water_core.arrays import Array, Float32, Float64
from water_core.kernels import inline_kernel, serial_kernel

_TERRAIN_SIZE, _CELL_M, _NOISE_SIZE = 256, 0.25, 64
_SEDIMENTS = [0.52, 0.44, 0.32], [0.6, 0.57, 0.5], [0.3, 0.29, 0.28]
_CORALS = [0.5, 0.2, 0.16], [0.5, 0.38, 0.1], [0.26, 0.17, 0.36]
_MATERIALS = np.array([*_SEDIMENTS, [0.22, 0.17, 0.13], [0.1, 0.18, 0.06], *_CORALS])  # With rock and weed.


class SolidTexture(NamedTuple):
    """Three materials in patches, multiplied by octaves of tinted noise."""

    noise: Float32
    """A periodic cube with features about five nodes wide."""
    noise_from_local: Float64
    """[layers, 3, 4]. The first two layers define the patches."""
    tints: Float64
    """[layers, 3]"""
    materials: Float64
    """Linear RGB and the contrast of the grain, [3, 4]."""


@cache
def _generate_noise() -> Float32:
    axes = np.meshgrid(*[fft.fftfreq(_NOISE_SIZE)] * 2, fft.rfftfreq(_NOISE_SIZE), indexing="ij")
    white_noise = np.random.default_rng(0).standard_normal((_NOISE_SIZE,) * 3)
    noise = fft.irfftn(fft.rfftn(white_noise) * np.exp(-((np.linalg.norm(axes, axis=0) / 0.13) ** 2)))
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


@inline_kernel
def _sample_noise(noise: Float32, x: float, y: float, z: float) -> float:
    i, j, k = math.floor(x), math.floor(y), math.floor(z)
    last, total = _NOISE_SIZE - 1, 0.0
    for di in range(2):
        for dj in range(2):
            row, column = (i + di) & last, (j + dj) & last
            low, high = noise[row, column, k & last], noise[row, column, (k + 1) & last]
            total += (x - i if di else 1 - x + i) * (y - j if dj else 1 - y + j) * (low + (z - k) * (high - low))
    return total


@serial_kernel
def sample_albedo(texture: SolidTexture, points_m: Array, footprints_m: Array, indices: Array, colours: Array) -> Array:
    """Linear RGB [n, 3], low-pass filtered to `footprints_m` [n]. `indices` select a solid's `colours`, or are -1."""
    noise, matrices, tints, materials = texture
    albedo, mixture, grain = np.empty((len(points_m), 3), np.float32), np.empty(4), np.empty(3)
    nodes_per_m = [math.sqrt(m[0, 0] ** 2 + m[0, 1] ** 2 + m[0, 2] ** 2) for m in matrices]
    for n in range(len(points_m)):
        for band in range(4):
            mixture[band] = colours[indices[n], band] if indices[n] >= 0 and band < 3 else materials[0, band]
        grain[0] = grain[1] = grain[2] = 0.0
        for layer in range(len(tints)):
            blur = footprints_m[n] * nodes_per_m[layer]
            if blur > 4:
                continue
            x, y, z = apply_matrix(matrices, layer, points_m[n, 0], points_m[n, 1], points_m[n, 2])
            x, y, z = x + matrices[layer, 0, 3], y + matrices[layer, 1, 3], z + matrices[layer, 2, 3]
            value = _sample_noise(noise, x, y, z) * (1 - blur * blur / 16) ** 2
            if layer < 2:
                cover = min(max(0.5 + (value - 0.2 - 0.7 * layer) / (0.15 + blur), 0.0), 1.0)
                cover *= 0.5 if indices[n] >= 0 else 1.0
                for band in range(4):
                    mixture[band] += cover * (materials[layer + 1, band] - mixture[band])
            for band in range(3):
                grain[band] += value * tints[layer, band]
        for band in range(3):
            albedo[n, band] = min(mixture[band] * max(1 + mixture[3] * grain[band], 0.1), 0.95)
    return albedo


@serial_kernel
def complete_normals(grid: HeightGrid, points_m: Float64, solid_indices: Array, normals: Float64) -> None:
    """In place: set the terrain's normals where `solid_indices` are -1, and normalize all."""
    for n in range(len(points_m)):
        x, y, z = normals[n, 0], normals[n, 1], normals[n, 2]
        if solid_indices[n] < 0:
            east, north, z = points_m[n, 0], points_m[n, 1], grid.cell_m
            x = sample_height(grid, east - z / 2, north) - sample_height(grid, east + z / 2, north)
            y = sample_height(grid, east, north - z / 2) - sample_height(grid, east, north + z / 2)
        length = math.sqrt(x * x + y * y + z * z)
        normals[n, 0], normals[n, 1], normals[n, 2] = x / length, y / length, z / length


@dataclass(frozen=True)
class Seabed:
    seed: int = 0

    @cached_property
    def terrain(self) -> HeightGrid:
        """Dunes with reefs on them."""
        rng = np.random.default_rng([self.seed, 0])
        frequencies = np.hypot(fft.fftfreq(_TERRAIN_SIZE, _CELL_M)[:, None], fft.rfftfreq(_TERRAIN_SIZE, _CELL_M))

        def draw_field(wavelength_m: float) -> Float32:
            spectrum = rng.standard_normal((*frequencies.shape, 2), np.float32).view(np.complex64)[..., 0]
            values = fft.irfft2(spectrum * np.exp(-((frequencies * wavelength_m) ** 2)).astype(np.float32))
            return (values - values.mean()) / values.std()

        reefs = np.tanh(2 * (draw_field(rng.uniform(5, 10)) - rng.uniform(0.3, 1.5))) / 2 + 0.5
        heights_m = rng.uniform(0.1, 0.9) * draw_field(rng.uniform(12, 25)) + rng.uniform(0.1, 0.9) * reefs
        heights_m += (0.015 + rng.uniform(0.02, 0.1) * reefs) * draw_field(1.3)
        grid = HeightGrid.from_heights((heights_m - heights_m.mean()).astype(np.float32), 0, _CELL_M, is_periodic=True)
        return grid._replace(max_refinements=3)  # Only grazing rays need more.

    def sample_height_m(self, points_m: Float64) -> Float64:
        """Of the terrain, without the solids, at points [n, 2 or 3]."""
        return self.terrain.sample_heights_m(*np.array(points_m[:, :2].T, float, order="C"))

    @cached_property
    def texture(self) -> SolidTexture:
        rng = np.random.default_rng([self.seed, 1])
        sizes_m = np.array([rng.uniform(1.5, 5), rng.uniform(0.4, 1.2), *rng.uniform(0.6, 1.1) / 2.7 ** np.r_[:4]])
        count = len(sizes_m)
        matrices = Rotation.random(count, random_state=rng).as_matrix() * (5 / sizes_m)[:, None, None]
        tints = rng.uniform(0.1, 0.22, (count, 1)) * (1 + rng.normal(0, 0.2, (count, 3)))
        colours = _MATERIALS[[rng.integers(3), *rng.choice(np.r_[2:8], 2, replace=False)]]
        materials = np.c_[colours * rng.lognormal(0, 0.12, (3, 3)), rng.uniform([0.5, 0.9, 0.9], [1.1, 1.4, 1.4])]
        offsets = rng.uniform(0, _NOISE_SIZE, (count, 3))
        return SolidTexture(_generate_noise(), np.dstack([matrices, offsets]), tints, materials)

    @cached_property
    def sun_direction(self) -> Float64:
        direction = np.append(np.random.default_rng([self.seed, 2]).uniform(-0.7, 0.7, 2), 1)
        return direction / np.linalg.norm(direction)

    def scatter_solids(self, cameras_m: Float64) -> Solids:
        """Rocks, crates and pillars around the cameras [n, 3], at least 0.8 m from each."""
        rng = np.random.default_rng([self.seed, 3])
        low_m, high_m = cameras_m.min(0) - 10, cameras_m.max(0) + 10
        count = round(rng.uniform(0.1, 0.3) * np.prod((high_m - low_m)[:2]))
        shapes = rng.choice([ELLIPSOID, BOX, CYLINDER], count, p=rng.dirichlet([6, 2, 2]))
        half_sizes_m = rng.lognormal(-0.9, 0.5, (count, 1)).clip(max=1.2) * rng.uniform(0.6, 1.4, (count, 3))
        half_sizes_m[shapes == CYLINDER] *= [0.5, 0.5, 2.8]
        centres_m = rng.uniform(low_m, high_m, (count, 3))
        centres_m[:, 2] = self.sample_height_m(centres_m) + half_sizes_m[:, 2] * rng.uniform(0.1, 0.7, count)
        axes = Rotation.from_euler("xyz", rng.normal(0, [0.15, 0.15, 3], (count, 3))).inv().as_matrix()
        colours = _MATERIALS[rng.integers(len(_MATERIALS), size=count)] * rng.lognormal(0, 0.25, (count, 3))
        solids = Solids.from_axes(shapes, centres_m, half_sizes_m, axes, colours)
        return solids.select_rows(cdist(centres_m, cameras_m).min(1) > solids.radii_m + 0.8)
