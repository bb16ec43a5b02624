"""Samples in disjoint pieces, which are loaded one at a time because a whole survey's do not fit in memory.

A box is the minimum corner and then the maximum corner: [2, 3], or [2, 2] in plan.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from water_core.arrays import Array, Float64
from water_core.surface_samples import SurfaceSamples

UNBOUNDED_BOX = np.array([[-np.inf, -np.inf], [np.inf, np.inf]])


@dataclass(frozen=True)
class PieceSummary:
    """The local box of all samples, and the counts of the supported ones."""

    box_m: Float64
    bed_points: int
    land_points: int

    @classmethod
    def from_samples(cls, samples: SurfaceSamples) -> Self:
        is_wet = samples.wet[np.isfinite(samples.uncertainty_m)]
        return cls(compute_bounding_box(samples.points_m), int(is_wet.sum()), int((~is_wet).sum()))


@dataclass(frozen=True, eq=False)
class Piece:
    """Never empty."""

    summary: PieceSummary
    load_samples: Callable[[], SurfaceSamples]


def compute_bounding_box(points: Float64) -> Float64:
    """Reducing each column separately is several times faster than reducing along axis 0."""
    return np.array([(column.min(), column.max()) for column in points.T]).T


def merge_boxes_m(pieces: Iterable[Piece]) -> Float64:
    return compute_bounding_box(np.concatenate([piece.summary.box_m for piece in pieces]))


def pad_box(box: Array, margin: float) -> Array:
    return box + np.array([[-margin], [margin]])


def is_inside_box(points: Float64, box: Float64) -> Array:
    """In plan. The box is half-open, so adjacent boxes share no point."""
    x, y = points[:, 0], points[:, 1]
    return (x >= box[0, 0]) & (x < box[1, 0]) & (y >= box[0, 1]) & (y < box[1, 1])


def to_pieces(samples: SurfaceSamples) -> tuple[Piece, ...]:
    return (Piece(PieceSummary.from_samples(samples), lambda: samples),) if len(samples.wet) else ()


def iterate_samples_in_box(pieces: Iterable[Piece], box_m: Float64) -> Iterator[SurfaceSamples]:
    """Load only the pieces that overlap `box_m` in plan, and crop them to it."""
    for piece in pieces:
        low_m, high_m = piece.summary.box_m[:, :2]
        if (low_m < box_m[1]).all() and (high_m >= box_m[0]).all():
            samples = piece.load_samples()
            if is_inside_box(piece.summary.box_m, box_m).all():
                yield samples
            elif len(indices := np.flatnonzero(is_inside_box(samples.points_m, box_m))):
                yield samples.select_rows(indices)


def concatenate_samples(parts: Iterable[SurfaceSamples]) -> SurfaceSamples:
    if len(parts := list(parts)) == 1:
        return parts[0]
    empty = [np.empty(0, dtype) for dtype in ("3f8", "3f4", "3u1", "?", "u2", "f4", "f4")]
    return SurfaceSamples._make(map(np.concatenate, zip(empty, *parts, strict=True)))


def read_samples_in_box(pieces: Iterable[Piece], box_m: Float64) -> SurfaceSamples:
    return concatenate_samples(iterate_samples_in_box(pieces, box_m))


def crop_pieces(pieces: Iterable[Piece], box_m: Float64, map_box: Float64, to_map: Callable) -> Iterator[Piece]:
    """Keep the samples in `map_box`. The local `box_m` contains it, and limits the samples that are projected."""

    def crop_piece(piece: Piece) -> SurfaceSamples:
        samples = read_samples_in_box([piece], box_m)
        return samples.select_rows(is_inside_box(to_map(samples.points_m), map_box))

    for piece in pieces:
        if len((samples := crop_piece(piece)).wet):
            yield Piece(PieceSummary.from_samples(samples), partial(crop_piece, piece))
