"""A map grid of any size that stores only the square chunks that photos cover.

Values are arrays [chunks, CHUNK_SIZE, CHUNK_SIZE, ...]. They are processed in blocks of chunks, each copied into one
dense array with a margin, so that time and memory follow the covered area and not its bounding box.
"""

from collections.abc import Callable, Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import ndimage

from water_core.arrays import Array, Float64
from water_core.chunks import connect_labels, find_chunks, get_borders
from water_core.map_grid import MapGrid

CHUNK_SIZE, BLOCK_CHUNKS, MARGIN = 64, 6, 16
"""Nodes along a chunk's side, chunks along a block's side, and nodes around a block."""


class GridWindow(NamedTuple):
    grid: MapGrid
    start: NDArray[np.int64]
    """Its first row and column in the whole grid."""
    chunk_indices: NDArray[np.int64]
    """The chunks that it owns. Its margin may overlap others."""


def group_equal_rows(values: Array) -> list[NDArray[np.int64]]:
    """The row indices for each distinct row of `values` [n, 2]."""
    order = np.lexsort(values.T)
    return np.split(order, np.flatnonzero(np.diff(values[order], axis=0).any(1)) + 1) if len(order) else []


class SparseGrid:
    def __init__(self, grid: MapGrid, boxes_m: Float64) -> None:
        """Keep the chunks of `grid` that overlap any of `boxes_m` [n, 2, 2], a south-west and a north-east corner."""
        self.grid, self._shape = grid, np.array(grid.shape)
        spans = np.add(self._round_to_nodes(boxes_m), [[0], [1]]).clip(0, self._shape)
        spans = spans[(spans[:, 1] > spans[:, 0]).all(1)]
        self._chunks = np.array(sorted(set().union(*(find_chunks(span, CHUNK_SIZE) for span in spans))))
        self._keys = self._chunks @ [grid.columns, 1]

    def _round_to_nodes(self, xy_m: Float64) -> NDArray[np.int64]:
        """The row and column nearest to positions [..., 2]."""
        return np.round((xy_m - self.grid.corners_m[0]) / self.grid.cell_m).astype(int)[..., ::-1]

    def _get_chunk_indices(self, chunks: Array) -> NDArray[np.int64]:
        """For chunks [n, 2]; -1 for those that are not stored."""
        indices = np.searchsorted(self._keys, chunks @ np.array([self.grid.columns, 1])).clip(0, len(self._keys) - 1)
        return np.where((self._chunks[indices] == chunks).all(1), indices, -1)

    def _find_overlapping_chunks(self, start: Array, grid: MapGrid) -> NDArray[np.int64]:
        indices = self._get_chunk_indices(list(find_chunks(np.array([start, start + grid.shape]), CHUNK_SIZE)))
        return indices[indices >= 0]

    def create_values(self, fill_value: float, dtype: DTypeLike, *channels: int) -> Array:
        return np.full((len(self._chunks), CHUNK_SIZE, CHUNK_SIZE, *channels), fill_value, dtype)

    def _create_window(self, first: Array, last: Array, chunk_indices: Array = None) -> GridWindow:
        first = np.clip(first - MARGIN, 0, self._shape - 2)
        last = np.clip(last + MARGIN, first + 1, self._shape - 1)
        west_m, south_m = (self.grid.corners_m[0] + first[::-1] * self.grid.cell_m).tolist()
        grid = MapGrid(west_m, south_m, self.grid.cell_m, *(last - first + 1).tolist())
        chunk_indices = self._find_overlapping_chunks(first, grid) if chunk_indices is None else chunk_indices
        return GridWindow(grid, first, chunk_indices)

    def get_window(self, low_m: Float64, high_m: Float64) -> GridWindow:
        """Between two corners, clamped to the grid."""
        return self._create_window(self._round_to_nodes(low_m), self._round_to_nodes(high_m))

    def list_blocks(self) -> list[GridWindow]:
        """Each chunk belongs to exactly one block."""
        starts = CHUNK_SIZE * self._chunks
        blocks = group_equal_rows(self._chunks // BLOCK_CHUNKS)
        return [self._create_window(starts[k].min(0), starts[k].max(0) + CHUNK_SIZE - 1, k) for k in blocks]

    def _iterate_overlaps(self, window: GridWindow, chunk_indices: Array) -> Iterator[tuple[Array, Array]]:
        """For each chunk, the slices of the values and of the window's dense array."""
        for index, corner in zip(chunk_indices, CHUNK_SIZE * self._chunks[chunk_indices] - window.start, strict=True):
            span = np.column_stack([corner.clip(0), np.minimum(corner + CHUNK_SIZE, window.grid.shape)])
            yield (index, *starmap(slice, span - corner[:, None])), tuple(starmap(slice, span))

    def read_window(self, values: Array, window: GridWindow, fill_value: float = 0) -> Array:
        dense = np.full((*window.grid.shape, *values.shape[3:]), fill_value, values.dtype)
        for source, target in self._iterate_overlaps(window, self._find_overlapping_chunks(window.start, window.grid)):
            dense[target] = values[source]
        return dense

    def write_window(self, values: Array, window: GridWindow, dense: Array) -> None:
        """Only into the chunks that `window` owns."""
        for target, source in self._iterate_overlaps(window, window.chunk_indices):
            values[target] = dense[source]

    def get_owned_mask(self, window: GridWindow) -> NDArray[np.bool_]:
        is_owned = np.zeros(window.grid.shape, bool)
        for _, slices in self._iterate_overlaps(window, window.chunk_indices):
            is_owned[slices] = True
        return is_owned

    def _map_blocks(self, function: Callable[[GridWindow], Array], dtype: DTypeLike) -> Array:
        result = self.create_values(0, dtype)
        for window in self.list_blocks():
            self.write_window(result, window, function(window))
        return result

    def apply_filter(self, function: Callable[..., Array], dtype: DTypeLike, *values: Array) -> Array:
        """`function` takes dense arrays, and its radius is at most `MARGIN`. Missing chunks read as zero."""
        return self._map_blocks(lambda window: function(*(self.read_window(v, window) for v in values)), dtype)

    def evaluate_at_nodes(self, function: Callable[[Float64, Float64], Array], dtype: DTypeLike) -> Array:
        """`function` takes x and y."""
        return self._map_blocks(lambda window: function(*window.grid.compute_nodes_m()), dtype)

    def find_nodes(self, xy_m: Float64) -> tuple[tuple[Array, ...], NDArray[np.bool_]]:
        """The index of the nearest node for those positions [n, 2] that lie on stored chunks, and a mask of them."""
        nodes = self._round_to_nodes(xy_m)
        chunk_indices = self._get_chunk_indices(nodes // CHUNK_SIZE)
        is_inside = (chunk_indices >= 0) & (nodes < self._shape).all(1)
        return (chunk_indices[is_inside], *nodes[is_inside].T % CHUNK_SIZE), is_inside

    def get_positions_m(self, mask: NDArray[np.bool_]) -> Float64:
        """[n, 2]"""
        chunk_indices, *offsets = np.nonzero(mask)
        nodes = CHUNK_SIZE * self._chunks[chunk_indices] + np.column_stack(offsets)
        return self.grid.corners_m[0] + nodes[:, ::-1] * self.grid.cell_m

    def label_components(self, mask: NDArray[np.bool_]) -> NDArray[np.int32]:
        """As `ndimage.label`, across the borders of the chunks."""
        within_chunk = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
        labels, count = ndimage.label(mask, within_chunk)
        return connect_labels(self._chunks, get_borders(labels), count)[labels]

    def select_connected(self, mask: NDArray[np.bool_], seeds: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The connected components of `mask` that contain any of `seeds`."""
        labels = self.label_components(mask)
        return (np.bincount(labels[seeds & mask], minlength=labels.max() + 1) > 0)[labels]
