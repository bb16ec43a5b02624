"""A whole survey's samples, decimated until they fit in memory and load quickly."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from exports.pieces import compute_bounding_box, concatenate_samples
from exports.surface import Surface, load_surface, save_surface
from water_core.progress import Progress, ignore_progress
from water_core.surface_samples import SPACING_PIXELS, SurfaceSamples

_MAX_SAMPLE_COUNT, _MAX_CELL_COUNT = 1.5e6, 6e6
"""Approximate. The cells fill the samples' bounding box, which is mostly empty for a winding river."""


def _decimate_samples(samples: SurfaceSamples, cell_m: float) -> SurfaceSamples:
    """The sample nearest the centre of each cell, supported or not, in the cell's mean colour."""
    x, y = samples.points_m[:, 0] / cell_m, samples.points_m[:, 1] / cell_m
    column, row = np.rint(x), np.rint(y)
    cells = ((row - row.min()) * (np.ptp(column) + 1) + column - column.min()).astype(np.intp)
    # The distance is in the high bits and the index in the low bits, so one minimum finds both.
    keys = (np.hypot(x - column, y - row) * 1000).astype(np.int64) << 32 | np.arange(len(x))
    counts = np.bincount(cells)
    min_keys = np.full(len(counts), np.iinfo(np.int64).max)
    np.minimum.at(min_keys, cells, keys)
    is_used = counts > 0
    rgb = np.column_stack([np.bincount(cells, channel)[is_used] for channel in samples.rgb.T]) / counts[is_used, None]
    return samples.select_rows(min_keys[is_used] & 0xFFFFFFFF)._replace(rgb=rgb.round().astype(np.uint8))


def load_or_build_overview(surface: Surface, directory: Path, progress: Progress = ignore_progress) -> Surface:
    """Cached in the surface's `directory`. Its ground pixel is larger; its cells centre on multiples of its spacing."""
    if cached := load_surface(directory / "overview"):
        return cached
    survey, boxes_m = surface.provenance.survey, np.array([piece.summary.box_m[:, :2] for piece in surface.pieces])
    assert survey.bounds is not None
    covered_m2 = np.ptp(boxes_m, axis=1).prod(1).sum()
    total_m2 = np.ptp(compute_bounding_box(boxes_m.reshape(-1, 2)), axis=0).prod()
    spacing_m, parts = SPACING_PIXELS * survey.bounds.pixel_m, []
    factor = max(math.ceil(math.sqrt(max(covered_m2 / _MAX_SAMPLE_COUNT, total_m2 / _MAX_CELL_COUNT)) / spacing_m), 2)
    for index, piece in enumerate(surface.pieces):
        progress("Making the overview", index, len(surface.pieces))
        parts.append(_decimate_samples(piece.load_samples(), factor * spacing_m))
    survey = replace(survey, photos=(), bounds=replace(survey.bounds, pixel_m=factor * survey.bounds.pixel_m))
    provenance = replace(surface.provenance, survey=survey)
    return save_surface([concatenate_samples(parts)], provenance, directory / "overview")
