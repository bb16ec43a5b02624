"""Joining tiles. Each contributes the samples in its core, blended with its neighbours' surfaces near the border."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from exports.pieces import pad_box
from water_core.arrays import Array, Float64
from water_core.surface_samples import SPACING_PIXELS, SurfaceSamples

BAND_PIXELS = 16
"""The half width of the blended band along a seam."""
_MAX_MATCH_SPACINGS, _MIN_NORMAL_COSINE = 4, 0.7
"""Within these limits, the samples of two tiles lie on the same face."""
_MAX_OFFSETS_PER_TILE = 2000


class TileSurface(NamedTuple):
    core_m: Float64
    read_samples: Callable[[Float64], SurfaceSamples]
    """In a box [2, 2] like `core_m`, which may extend beyond it."""


@dataclass(frozen=True)
class SeamBlender:
    tiles: Sequence[TileSurface]
    pixel_m: float

    def _compute_weights(self, core_m: Float64, points_m: Float64) -> Float64:
        """1 well inside the core, 0.5 on its border, and 0 beyond the band."""
        inside_m = np.minimum(points_m[:, :2] - core_m[0], core_m[1] - points_m[:, :2])
        return (0.5 + inside_m / (2 * BAND_PIXELS * self.pixel_m)).clip(0, 1).prod(1)

    def _match_neighbours(self, tile: TileSurface, samples: SurfaceSamples) -> Iterator[tuple[Array, ...]]:
        """For each neighbour: indices into `samples`, its weights, the offsets along the normals to it, and its RGB."""
        radius_m, band_m = _MAX_MATCH_SPACINGS * SPACING_PIXELS * self.pixel_m, BAND_PIXELS * self.pixel_m
        lows_m, highs_m = np.moveaxis(pad_box([other.core_m for other in self.tiles], band_m), 1, 0)
        is_in_band = self._compute_weights(tile.core_m, samples.points_m) < 1
        band_indices = np.flatnonzero(is_in_band & np.isfinite(samples.uncertainty_m))
        for tile_index in np.flatnonzero(((lows_m < tile.core_m[1]) & (highs_m > tile.core_m[0])).all(1)).tolist():
            if (neighbour := self.tiles[tile_index]) is tile:
                continue
            indices = band_indices[self._compute_weights(neighbour.core_m, samples.points_m[band_indices]) > 0]
            target = neighbour.read_samples(pad_box(tile.core_m, band_m / 4)).select_supported()
            ranges_m, nearest = KDTree(target.points_m).query(samples.points_m[indices], distance_upper_bound=radius_m)
            indices, target = indices[ranges_m < radius_m], target.select_rows(nearest[ranges_m < radius_m])
            source = samples.select_rows(indices)
            is_match = (np.vecdot(source.normals, target.normals) > _MIN_NORMAL_COSINE) & (source.wet == target.wet)
            offsets_m = np.vecdot(source.normals + target.normals, target.points_m - source.points_m) / 2
            weights = self._compute_weights(neighbour.core_m, source.points_m)
            yield tuple(column[is_match] for column in (indices, weights, offsets_m, target.rgb))

    def measure_offsets_m(self) -> tuple[float, float] | None:
        """The median and 95th percentile of the distance between the tiles' surfaces at the seams, before blending."""
        parts = [np.empty(0)]
        for tile in self.tiles:
            matches = self._match_neighbours(tile, tile.read_samples(tile.core_m))
            offsets_m = np.concatenate([[], *(offsets_m[weights > 0.4] for _, weights, offsets_m, _ in matches)])
            parts.append(offsets_m[:: len(offsets_m) // _MAX_OFFSETS_PER_TILE + 1])
        sizes_m = np.abs(np.concatenate(parts))
        return tuple(np.quantile(sizes_m, [0.5, 0.95]).round(4).tolist()) if len(sizes_m) else None

    def blend_tiles(self) -> Iterator[SurfaceSamples]:
        """At a seam both sides take the same mean of the two tiles, so the surface is continuous."""
        for tile in self.tiles:
            samples = tile.read_samples(tile.core_m)
            weight_sums = self._compute_weights(tile.core_m, samples.points_m)
            offset_sums_m, rgb_sums = np.zeros_like(weight_sums), samples.rgb * weight_sums[:, None]
            for indices, weights, offsets_m, rgb in self._match_neighbours(tile, samples):
                weight_sums[indices] += weights
                offset_sums_m[indices] += weights * offsets_m
                rgb_sums[indices] += weights[:, None] * rgb
            points_m = samples.points_m + samples.normals * (offset_sums_m / weight_sums)[:, None]
            yield samples._replace(points_m=points_m, rgb=(rgb_sums / weight_sums[:, None]).round().astype(np.uint8))
