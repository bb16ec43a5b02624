"""Splitting a survey into rectangular tiles that each fit in memory and follow the ground that its photos cover."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from data_adapters.studio import memory
from water_core.arrays import Array, Float64
from water_core.errors import BathyfactoError, SurveyError
from water_core.photo_windows import Box, compute_ray_lattice, compute_ray_slopes
from water_core.records import RecordFormat, read_record, write_record
from water_core.survey import Bounds, Survey

TILES_FILE, _FORMAT = "tiles.json", RecordFormat("bathyfacto tiles", 1)
_MARGIN_PIXELS = 40
"""How far a tile's model extends beyond its core, which keeps the core clear of the poorly constrained border."""
_MAX_SURVEY_BYTES, _MAX_TILE_BYTES = 3.2e9, 1.2e9
"""For one model of a whole survey, and for a tile. Two tiles are trained at once."""
_MIN_SIDE_PIXELS, _MAX_TILE_COUNT = 128, 20_000
_HEIGHT_MARGIN = 0.15
"""As a fraction of the flying height: for structures too narrow to be in the ground points, and for a faint bed."""


@dataclass(frozen=True)
class Tile:
    core_m: tuple[float, float, float, float]
    """The exported area: west, south, east and north in the local frame. Cores do not overlap."""
    box_m: Box  # The modelled volume.
    photo_pixels: int  # The count of those whose rays end in the box.
    memory_bytes: int


@dataclass(frozen=True)
class Tiling:
    tiles: tuple[Tile, ...]
    inputs: str  # A digest of the prepared survey and the options.


def get_tile_directory(run: Path, tile_index: int) -> Path:
    return run / "tiles" / f"{tile_index:04}"


def save_tiling(tiling: Tiling, run: Path) -> None:
    write_record(run / TILES_FILE, _FORMAT, tiling)


def load_tiling(run: Path) -> Tiling:
    return read_record(run / TILES_FILE, _FORMAT, Tiling)


def build_whole_survey_tile(survey: Survey) -> Tile:
    assert survey.bounds is not None
    box_m = *survey.bounds.low_m, *survey.bounds.high_m
    return Tile((*box_m[:2], *box_m[3:5]), box_m, sum(survey.pixel_counts), memory.estimate_survey_memory(survey))


class _Cells(NamedTuple):
    """The cells that photos cover, on a grid that starts at the survey's south-west corner."""

    indices: Array  # Column and row, [cells, 2].
    photo_pixels: Array
    is_mapped: Array  # At least three photos cover the cell, or it contains a ground point.
    height_range_m: Float64
    """The minimum and maximum of its ground points and the one nearest to its centre, [cells, 2]."""
    flying_height_m: Float64

    def select_span(self, start: Array, stop: Array) -> _Cells:
        is_inside = ((self.indices >= start) & (self.indices < stop)).all(1)
        return _Cells._make(values[is_inside] for values in self)


def _compute_cell_keys(points_m: Float64, bounds: Bounds, cell_m: float) -> Array:
    return np.floor((points_m[:, :2] - bounds.low_m[:2]) / cell_m).astype(np.int64) @ [1 << 32, 1]


def _build_cells(survey: Survey, bounds: Bounds, ground_m: Float64, cell_m: float) -> _Cells:
    """Project each photo onto a level plane at the median height of the nearest ground points."""
    tree, footprints = KDTree(ground_m[:, :2], balanced_tree=False), []
    for photo in survey.photos:
        lens, centre_m = survey.lenses[photo.lens_index], photo.local_from_camera[:3, 3]
        height_m = centre_m[2] - np.median(ground_m[tree.query(centre_m[:2], min(200, len(ground_m)))[1], 2])
        xy_m = centre_m[:2] + max(height_m, 0) * compute_ray_slopes(photo, lens).reshape(-1, 2)
        xy_m = xy_m[((xy_m > bounds.low_m[:2]) & (xy_m < bounds.high_m[:2])).all(1)]
        keys, ray_counts = np.unique(_compute_cell_keys(xy_m, bounds, cell_m), return_counts=True)
        footprints.append((keys, ray_counts * compute_ray_lattice(lens)[0] ** 2, np.full(len(keys), height_m)))
    photo_keys, pixels, heights_m = map(np.concatenate, zip(*footprints, strict=True))
    ground_keys = _compute_cell_keys(ground_m, bounds, cell_m)
    keys = np.union1d(photo_keys, ground_keys)
    photo_cells, ground_cells = np.searchsorted(keys, photo_keys), np.searchsorted(keys, ground_keys)
    view_counts, pixels, sums_m = (np.bincount(photo_cells, values, len(keys)) for values in (None, pixels, heights_m))
    indices = np.column_stack([keys >> 32, keys & 0xFFFFFFFF])
    height_range_m = ground_m[tree.query(bounds.low_m[:2] + (indices + 0.5) * cell_m)[1], 2:].repeat(2, 1)
    np.minimum.at(height_range_m[:, 0], ground_cells, ground_m[:, 2])
    np.maximum.at(height_range_m[:, 1], ground_cells, ground_m[:, 2])
    is_mapped = view_counts >= 3
    is_mapped[ground_cells] = True
    flying_height_m = np.where(view_counts > 0, sums_m / view_counts.clip(1), sums_m.sum() / view_counts.sum())
    return _Cells(indices, pixels, is_mapped, height_range_m, flying_height_m)


@dataclass(frozen=True)
class _TileSplitter:
    """A `span` is the first cell's column and row, then those after the last, [2, 2]."""

    survey: Survey
    bounds: Bounds
    cell_m: float
    max_side_cells: float

    def _build_tile(self, cells: _Cells, span: Array) -> Tile:
        assert self.survey.water is not None
        bounds, margin_m = self.bounds, _MARGIN_PIXELS * self.bounds.pixel_m
        core_m = np.minimum(bounds.low_m[:2] + span * self.cell_m, bounds.high_m[:2])
        xy_m = (core_m + np.array([[-margin_m], [margin_m]])).clip(bounds.low_m[:2], bounds.high_m[:2])
        centres_m = bounds.low_m[:2] + (cells.indices + 0.5) * self.cell_m
        fractions = ((np.minimum(centres_m - xy_m[0], xy_m[1] - centres_m) / self.cell_m) + 0.5).clip(0, 1).prod(1)
        pixels = int(fractions @ cells.photo_pixels)
        level_m = self.survey.water.get_height_m(*core_m.mean(0))
        padding_m = _HEIGHT_MARGIN * np.median(cells.flying_height_m)
        lowest_m, highest_m = cells.height_range_m[:, 0].min(), cells.height_range_m[:, 1].max()
        bottom_m = max(np.clip(level_m, lowest_m - padding_m, lowest_m) - padding_m, bounds.low_m[2])
        bottom_m -= (bottom_m - bounds.low_m[2]) % (8 * bounds.pixel_m)  # Aligns the voxels of all tiles.
        top_m = min(max(highest_m, level_m) + padding_m, bounds.high_m[2])
        box_m = tuple(np.column_stack([xy_m, [bottom_m, top_m]]).ravel().tolist())
        # A window is axis-aligned in its photo, and covers the box's sides as well as its ground.
        window_pixels = 1.2 * pixels * np.prod(1 + 0.4 * (top_m - bottom_m) / (xy_m[1] - xy_m[0]))
        memory_bytes = memory.estimate_model_memory(self.survey, box_m, window_pixels)
        return Tile(tuple(core_m.ravel().tolist()), box_m, pixels, memory_bytes)

    def split_span(self, cells: _Cells, span: Array) -> Iterator[Tile]:
        """Shrink `span` to its mapped cells, and bisect its longer side until each part fits."""
        inside = cells.select_span(*span)
        if not len(mapped := inside.indices[inside.is_mapped]):
            return
        span = np.clip([mapped.min(0) - 1, mapped.max(0) + 2], *span)  # One more cell, since the ground is not level.
        margin_cells = math.ceil(_MARGIN_PIXELS * self.bounds.pixel_m / self.cell_m)
        cells = cells.select_span(span[0] - margin_cells, span[1] + margin_cells)
        tile = self._build_tile(cells, span)
        sides = span[1] - span[0]
        axis = int(sides.argmax())
        part_count = math.ceil(sides[axis] / self.max_side_cells) or 1
        is_divisible = sides[axis] * self.cell_m >= 2 * _MIN_SIDE_PIXELS * self.bounds.pixel_m
        if is_divisible and tile.memory_bytes > _MAX_TILE_BYTES:  # The new margins add about 15 %.
            part_count = max(part_count, math.ceil(tile.memory_bytes / _MAX_TILE_BYTES * 1.15))
        if part_count == 1:
            yield tile
            return
        strips = (cells.indices[:, axis] - span[0, axis]).clip(0, sides[axis] - 1)
        ground_bytes = memory.BYTES_PER_GROUND_PIXEL * (sides[1 - axis] * (self.cell_m / self.bounds.pixel_m) ** 2)
        photo_bytes = 1.5 * memory.BYTES_PER_PHOTO_PIXEL * np.bincount(strips, cells.photo_pixels, sides[axis])
        total_bytes = np.cumsum(ground_bytes + photo_bytes)
        first_count = part_count // 2
        split = span[0, axis] + 1 + np.abs(total_bytes[:-1] - total_bytes[-1] * first_count / part_count).argmin()
        # However uneven the load, each half must still fit into its number of parts.
        limit = min(self.max_side_cells, sides[axis])
        split = np.clip(split, span[1, axis] - (part_count - first_count) * limit, span[0, axis] + first_count * limit)
        for side in (1, 0):
            half = span.copy()
            half[side, axis] = split
            yield from self.split_span(cells, half)


def plan_tiles(survey: Survey, tile_size_m: float | None = None) -> tuple[Tile, ...]:
    """One tile if the whole survey fits. `tile_size_m` is the maximum length of a core's side."""
    assert survey.bounds is not None
    bounds, whole = survey.bounds, build_whole_survey_tile(survey)
    sides_m = np.subtract(bounds.high_m, bounds.low_m)[:2]
    is_too_wide = tile_size_m is not None and sides_m.max() > tile_size_m
    if is_too_wide and survey.ground is None:
        raise SurveyError("`tile_size`", "the survey was prepared by a release without tiles", "prepare it again")
    if survey.ground is None or (whole.memory_bytes <= _MAX_SURVEY_BYTES and not is_too_wide):
        return (whole,)
    if tile_size_m and tile_size_m < (min_m := _MIN_SIDE_PIXELS * bounds.pixel_m):
        raise BathyfactoError("`tile_size`", f"{tile_size_m:g} m is mostly margin", f"give {math.ceil(min_m)} or more")
    try:
        ground_m = np.load(survey.ground)
    except (OSError, ValueError, EOFError) as error:
        raise SurveyError(survey.ground, f"cannot be read ({error})", "prepare the survey again") from error
    # A cell must contain a lattice ray of each photo that covers it.
    cell_m = 2 * max(compute_ray_lattice(lens)[0] for lens in survey.lenses) * bounds.pixel_m
    cells = _build_cells(survey, bounds, ground_m, cell_m)
    if tile_size_m and len(cells.indices) * (cell_m / tile_size_m) ** 2 > _MAX_TILE_COUNT:
        raise BathyfactoError("`tile_size`", f"{tile_size_m:g} m gives over {_MAX_TILE_COUNT:,} tiles", "increase it")
    splitter = _TileSplitter(survey, bounds, cell_m, max(tile_size_m // cell_m, 1) if tile_size_m else math.inf)
    return tuple(splitter.split_span(cells, np.array([[0, 0], np.ceil(sides_m / cell_m)], np.int64))) or (whole,)
