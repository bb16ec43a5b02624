"""A cloud too large for memory is read twice: for a random subsample, and for its points near those compared."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from exports.accuracy.distances import NEIGHBOUR_COUNT, PointSurface
from exports.accuracy.reading import Dataset, concatenate_datasets
from exports.pieces import compute_bounding_box, is_inside_box, pad_box
from water_core.arrays import Float64

MAX_LOADED_POINTS, SUBSAMPLE_SIZE = 5_000_000, 250_000


class Cloud(NamedTuple):
    """In the local frame. If `sample` is only a subsample, `read_chunks` streams all points."""

    sample: Dataset
    read_chunks: Callable[[], Iterable[Dataset]] | None = None

    def read_neighbours(self, points_m: Float64) -> Dataset:
        """At least the neighbours in plan, and the nearest in space, of each of `points_m` that the cloud covers."""
        if self.read_chunks is None:
            return self.sample
        radius_m, parts = max(3 * PointSurface(self.sample.points).spacing_m, 1.0), []
        for chunk in self.read_chunks():
            parts.append(_select_neighbours(chunk, points_m, radius_m))
            if sum(len(part.points) for part in parts) > MAX_LOADED_POINTS:  # In an unsorted file, all chunks add some.
                parts = [_select_neighbours(concatenate_datasets(parts), points_m, radius_m)]
        return concatenate_datasets(parts)


def _select_neighbours(chunk: Dataset, points_m: Float64, radius_m: float) -> Dataset:
    points_m = points_m[is_inside_box(points_m, pad_box(compute_bounding_box(chunk.points), radius_m))]
    is_selected = np.zeros(len(chunk.points) + 1, bool)  # A query without a result returns the last index.
    for axis_count, count in (2, NEIGHBOUR_COUNT), (3, 1):
        tree = KDTree(chunk.points[:, :axis_count], 64, compact_nodes=False, balanced_tree=False)
        is_selected[tree.query(points_m[:, :axis_count], count, distance_upper_bound=radius_m, workers=-1)[1]] = True
    return chunk.select_rows(is_selected[:-1])


def subsample_chunks(chunks: Iterable[Dataset]) -> tuple[Dataset, bool]:
    """Keep every point with the same probability. Also returns whether all were kept."""
    rng, fraction, parts = np.random.default_rng(0), 1.0, []
    for chunk in chunks:
        parts.append(chunk if fraction == 1 else chunk.select_rows(rng.random(len(chunk.points)) < fraction))
        count = sum(len(part.points) for part in parts)
        if chunk.faces is None and count > (MAX_LOADED_POINTS if fraction == 1 else 2 * SUBSAMPLE_SIZE):
            parts = [part.select_rows(rng.random(len(part.points)) < SUBSAMPLE_SIZE / count) for part in parts]
            fraction *= SUBSAMPLE_SIZE / count
    return concatenate_datasets(parts), fraction == 1
