"""Rasters that are processed in square chunks: index arithmetic, and connected components across chunks.

A span is a rectangle of cells, [2, 2]: the first row and column, then the exclusive last row and column.
"""

from itertools import product

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from water_core.arrays import Array

type Chunk = tuple[int, int]
"""Row and column among the chunks."""


def compute_span(grid_coordinates: Array) -> Array:
    """The smallest span that contains fractional `grid_coordinates` [n, 2]."""
    return np.floor([grid_coordinates.min(0), grid_coordinates.max(0) + 1]).astype(int)


def get_chunk_span(chunk: Chunk, chunk_size: Array) -> Array:
    return np.array([chunk, np.add(chunk, 1)]) * chunk_size


def find_chunks(span: Array, chunk_size: Array) -> set[Chunk]:
    """The chunks that overlap `span`."""
    (top, left), (bottom, right) = (span[0] // chunk_size).tolist(), (-(-span[1] // chunk_size)).tolist()
    return set(product(range(top, bottom), range(left, right)))


def crop_to_span(values: Array, values_span: Array, requested_span: Array) -> Array:
    """A view of `values` [..., rows, columns], which cover `values_span`."""
    (top, left), (bottom, right) = requested_span - values_span[0]
    return values[..., top:bottom, left:right]


def get_borders(labels: Array) -> Array:
    """The first row, last row, first column and last column, [..., 4, size], of chunks [..., size, size]."""
    return np.stack([labels[..., 0, :], labels[..., -1, :], labels[..., 0], labels[..., -1]], -2)


def connect_labels(chunks: Array, borders: Array, label_count: int) -> Array:
    """The component of each label, [label_count + 1], once labels that touch across chunks [n, 2] are merged.

    `borders` [n, 4, size] hold labels that are unique over all chunks. Label 0, the background, is component 0.
    """
    links = []
    for axis in 0, 1:
        order = np.lexsort((chunks[:, axis], chunks[:, 1 - axis]))
        is_adjacent = (np.diff(chunks[order], axis=0) == (1 - axis, axis)).all(1)
        before, after = borders[order[:-1][is_adjacent], 2 * axis + 1], borders[order[1:][is_adjacent], 2 * axis]
        links.append(np.stack([before, after])[:, (before > 0) & (after > 0)])
    pairs = np.hstack(links)
    return connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (label_count + 1,) * 2), directed=False)[1]
