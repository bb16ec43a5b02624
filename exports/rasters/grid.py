"""The north-up grid in the CRS that all rasters share. It is processed in blocks; `water_core.chunks` defines spans."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from exports.context import ExportContext
from water_core.arrays import Array, Float32, Float64
from water_core.chunks import Chunk, compute_span, find_chunks, get_chunk_span


@dataclass(frozen=True)
class RasterGrid:
    corner: Float64
    """West and north, [2]."""
    cell_size: Float64
    """Along x and y, in the CRS's units, [2]."""
    cell_m: float
    shape: tuple[int, ...]
    block_size: ClassVar[int] = 1024
    """A multiple of a file's tile size."""

    @classmethod
    def from_boxes(cls, map_boxes: Float64, context: ExportContext) -> Self:
        """Covers `map_boxes` [n, 2, 3], and is aligned to multiples of the cell size."""
        (west, south), (east, north) = compute_span(map_boxes[..., :2].reshape(-1, 2) / context.cell_size).tolist()
        return cls(context.cell_size * [west, north], context.cell_size, context.cell_m, (north - south, east - west))

    @property
    def extent(self) -> Float64:
        """West and south, then east and north: [2, 2]."""
        return np.sort(self.to_map(np.array([(0, 0), self.shape[::-1]])), axis=0)

    @property
    def span(self) -> Array:
        return np.array([(0, 0), self.shape])

    def to_grid(self, points: Float64) -> Float64:
        """Fractional column and row, [n, 2]. A cell's centre is at 0.5."""
        return (points[:, :2] - self.corner) / (self.cell_size * [1, -1])

    def to_map(self, grid_coordinates: Array) -> Float64:
        return self.corner + grid_coordinates * self.cell_size * [1, -1]

    def crop_grid(self, span: Array) -> RasterGrid:
        return RasterGrid(self.to_map(span[0, ::-1]), self.cell_size, self.cell_m, tuple((span[1] - span[0]).tolist()))

    def clip_span(self, span: Array) -> Array:
        return span.clip(0, self.shape)

    def get_block_span(self, block: Chunk) -> Array:
        return self.clip_span(get_chunk_span(block, self.block_size))

    def find_blocks(self, *spans: Array) -> list[Chunk]:
        """Those that overlap any of `spans`, in row-major order."""
        return sorted(set().union(*(find_chunks(self.clip_span(span), self.block_size) for span in spans)))


@dataclass(frozen=True)
class LayerStack(RasterGrid):
    """Its properties are [rows, columns], with NaN where there is no value."""

    context: ExportContext
    layers: dict[str, Array]
    """The requested layers, each [bands, rows, columns]."""

    @property
    def elevation(self) -> Float32:
        """Of the highest surface, wet or dry, in the CRS's height unit."""
        return self.layers["elevation"][0]

    @property
    def depth_m(self) -> Float32:
        """Of the shoalest submerged surface, even beneath a bridge."""
        return self.layers["depth"][0]

    @property
    def uncertainty_m(self) -> Float32:
        return self.layers["uncertainty"][0]

    @property
    def depth_uncertainty_m(self) -> Float32:
        return self.layers["uncertainty"][1]

    @property
    def water_surface(self) -> Float32:
        """Its height in the CRS wherever there is water, even over an unseen bed. NaN if the level is unknown."""
        return self.layers["water-surface"][0]
