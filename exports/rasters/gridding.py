"""Rasterizes samples into the layers of one block. The values do not depend on the division into blocks."""

import math
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np
from scipy.ndimage import binary_dilation

from exports.context import MapSamples
from exports.pieces import UNBOUNDED_BOX, iterate_samples_in_box, pad_box
from exports.rasters.colour import fit_water_colour, remove_water_colour
from exports.rasters.grid import LayerStack, RasterGrid
from exports.source import ExportSource
from water_core.arrays import Array, Float32, Float64
from water_core.chunks import crop_to_span
from water_core.kernels import serial_kernel
from water_core.optics import decode_srgb
from water_core.surface_samples import COVERAGE_FACTOR, WALL_NORMAL_Z

_MIN_COVERAGE = 0.4
"""The fraction of a cell that samples must cover for it to have a value."""
_DROP_OFF_NORMAL_Z, _DROP_OFF_SPACINGS = np.cos(np.radians(20)), 4
_CENTROID_OFFSET_SPACINGS = 0.15
_MAX_CACHED_SAMPLES = 2_500_000
"""A block of coarse cells has more samples, which are read twice instead."""

type Face = Literal["top", "bed", "water", "colour"]
_FACES_BY_LAYER: dict[str, set[Face]] = {
    "elevation": {"top", "water"},
    "depth": {"bed", "water"},
    "max-depth": {"bed", "water"},
    "uncertainty": {"top", "bed", "water"},
    "water-surface": {"water"},
    "orthophoto": {"colour"},
}


@serial_kernel
def _update_max_heights(coordinates: Float64, heights: Float64, max_heights: Float64) -> None:
    for k in range(len(coordinates)):
        if 0 <= coordinates[k, 0] < max_heights.shape[1] and 0 <= coordinates[k, 1] < max_heights.shape[0]:
            row, column = int(coordinates[k, 1]), int(coordinates[k, 0])
            max_heights[row, column] = max(max_heights[row, column], heights[k])


@serial_kernel
def _accumulate_samples(
    coordinates: Array, heights: Array, values: Array, half: Array, max_drop: float, max_heights: Array, sums: Array
) -> None:
    """Distribute each sample's footprint over the cells under it. `coordinates` and its `half` size are in cells.

    Adds to `sums` [rows, columns, 4 + values]: over all samples, the area and the first two moments of the drop from
    `max_heights`; then, over those within `max_drop`, the area and the area-weighted `values`.
    """
    row_count, column_count = max_heights.shape
    for k in range(len(coordinates)):
        x, y = coordinates[k, 0], coordinates[k, 1]
        if x + half[0] <= 0 or y + half[1] <= 0:
            continue
        for row in range(max(int(y - half[1]), 0), min(int(y + half[1]) + 1, row_count)):
            overlap = max(min(y + half[1], row + 1) - max(y - half[1], row), 0.0)
            for column in range(max(int(x - half[0]), 0), min(int(x + half[0]) + 1, column_count)):
                area = overlap * max(min(x + half[0], column + 1) - max(x - half[0], column), 0.0)
                if max_heights[row, column] == -np.inf:
                    max_heights[row, column] = heights[k]
                drop, cell = max_heights[row, column] - heights[k], sums[row, column]
                cell[0], cell[1], cell[2] = cell[0] + area, cell[1] + area * drop, cell[2] + area * drop * drop
                if abs(drop) < max_drop:
                    cell[3] += area
                    for index in range(values.shape[1]):
                        cell[4 + index] += area * values[k, index]


class Rasterizer:
    def __init__(self, source: ExportSource, grid: RasterGrid, layers: Collection[str]) -> None:
        self._source, self._grid = source, grid
        self._faces = set[Face]().union(*(_FACES_BY_LAYER[layer] for layer in layers))
        self._drop_off_cells = round(_DROP_OFF_SPACINGS * source.spacing_m / source.cell_m) or 1
        # A default cell spans about one sample, unless a dive's extent enlarged it, and so it keeps its mean.
        self._keeps_shoals = bool(source.options.cell_size) or source.cell_m > 1.5 * source.spacing_m
        self._water_colour = None
        if "colour" in self._faces and source.bed_count and not source.survey.underwater:  # A dive's is restored.
            bed = source.statistics.colour_samples
            self._water_colour = fit_water_colour(decode_srgb(bed.samples.rgb / 255), bed.water_depth_m)

    def _locate_points(self, part: MapSamples, face: Face, span: Array) -> tuple[Float64, Float64]:
        """The coordinates within `span` [n, 2] and the local heights [n] of a face's points."""
        points, heights_m = part.points, part.samples.points_m[:, 2]
        if face == "water":
            points = np.concatenate([points.compress(part.samples.wet, 0), part.unseen_water_points])
            heights_m = np.zeros(len(points))
        elif face == "bed":
            points, heights_m = points.compress(part.samples.wet, 0), heights_m[part.samples.wet]
        # Measured from the grid's corner and not the block's, so that all blocks round alike.
        return self._grid.to_grid(points) - span[0, ::-1], np.ascontiguousarray(heights_m)

    def _gather_values(self, part: MapSamples, face: Face) -> Float64:
        """[n, values]. For "top" and "bed" they start with the water depth, the normal's z, a value and its bound."""
        samples = part.samples
        if face == "water":
            over_bed = part.points[:, 2] + part.water_depth_m / self._source.frames.system.height_unit_m
            return np.concatenate([over_bed[samples.wet], part.unseen_water_points[:, 2]])[:, None]
        if face == "colour":
            water = self._water_colour
            return (remove_water_colour(samples.rgb, part.water_depth_m, water) if water else samples.rgb).astype(float)
        shared = np.nan_to_num(part.water_depth_m), samples.normals[:, 2]
        if face == "bed":
            return np.column_stack([array[samples.wet] for array in (*shared, part.depth_m, part.depth_uncertainty_m)])
        return np.column_stack([*shared, part.points[:, 2], samples.uncertainty_m, samples.views])

    def _average_sums(self, sums: Float64) -> tuple[Float32, Float32]:
        """The means on each cell's top face, [values, rows, columns], and the sigma of height due to a step in it."""
        area, drop, drop_sq, face_area = np.moveaxis(sums[..., :4], 2, 0)
        is_covered = (area >= _MIN_COVERAGE) & (face_area > 0)
        area, face_area = np.where(is_covered, area, np.nan), np.where(is_covered, face_area, np.nan)
        # Subtract the variance of a 45 degree slope, on which the mean is still the centre's height.
        step_sq = drop_sq / area - (drop / area) ** 2 - (self._source.cell_m**2 + self._source.spacing_m**2) / 12
        means = np.empty((sums.shape[2] - 4, *area.shape), np.float32)
        np.divide(np.moveaxis(sums[..., 4:], 2, 0), face_area, means)
        return means, np.sqrt(step_sq.clip(0)).astype(np.float32)

    def _compute_lower_limits_m(self, part: MapSamples, face: Face) -> Float64:
        """Each point's height, or negative depth for "bed", minus its bound: [n]. Both faces use the smaller bound."""
        samples = part.samples
        bound_m = np.fmin(samples.uncertainty_m, np.where(samples.wet, samples.depth_uncertainty_m, np.nan))
        if face == "bed":
            return (-part.depth_m - bound_m)[samples.wet]
        return part.points[:, 2] * self._source.frames.system.height_unit_m - bound_m

    def _compute_statistics(self, span: Array) -> tuple[dict[Face, tuple[Float32, Float32]], dict[Face, Float64]]:
        """Each face's averages, empty if no sample is near `span`; and the highest lower limit in each cell."""
        source, window = self._source, self._grid.crop_grid(span)
        is_whole_survey = (span == self._grid.span).all() and not source.options.area
        box_m = UNBOUNDED_BOX if is_whole_survey else source.to_local_box_m(window.extent)

        def read_parts() -> Iterable[MapSamples]:
            return map(source.to_map_samples, iterate_samples_in_box(source.all_pieces, box_m))

        sample_count = min(source.point_count, math.prod(window.shape) * (source.cell_m / source.spacing_m) ** 2)
        cached_parts = list(read_parts()) if sample_count < _MAX_CACHED_SAMPLES else None
        max_heights = {face: np.full(window.shape, -np.inf) for face in self._faces}
        limits_m: dict[Face, Float64] = {face: np.full(window.shape, -np.inf) for face in self._faces & {"top", "bed"}}
        for part in cached_parts or read_parts():
            for face in self._faces:
                coordinates, heights_m = self._locate_points(part, face, span)
                _update_max_heights(coordinates, heights_m, max_heights[face])
                if face in limits_m:
                    _update_max_heights(coordinates, self._compute_lower_limits_m(part, face), limits_m[face])
        half_size, sums = source.sample_size / source.cell_size / 2, {}
        for part in cached_parts or read_parts():
            for face in self._faces:
                points, values = self._locate_points(part, face, span), self._gather_values(part, face)
                if face not in sums:
                    sums[face] = np.zeros((*window.shape, 4 + values.shape[1]))
                _accumulate_samples(*points, values, half_size, 2 * source.cell_m, max_heights[face], sums[face])
        return {face: self._average_sums(sums.pop(face)) for face in list(sums)}, limits_m

    def _mask_steep_cells(self, means: Float32, step_m: Float32, water_surface: Float32) -> tuple[Float32, Float32]:
        """Return the means from the face's value on, and each cell's bound.

        From the air, a slope next to unseen water may be the edge of a cliff, over a much greater depth. From under
        water the top is unseen: a wall or a ceiling does not give its cell's maximum height.
        """
        water_depth_m, normal_z, _, bound_m = means[:4]
        if self._source.survey.underwater:
            means[:, normal_z < WALL_NORMAL_Z] = np.nan
        else:
            is_unseen = np.isfinite(water_surface) & np.isnan(water_depth_m)
            is_near_unseen = binary_dilation(is_unseen, iterations=self._drop_off_cells)
            means[:, is_near_unseen & (water_depth_m > 0) & (normal_z < _DROP_OFF_NORMAL_Z)] = np.nan
        # Samples are unevenly spaced, so their centroid is off the cell's centre, up or down its slope.
        slope = np.tan(np.arccos(normal_z.clip(WALL_NORMAL_Z, 1)))
        sigma_m = np.hypot(step_m, _CENTROID_OFFSET_SPACINGS * self._source.spacing_m * slope)
        return means[2:], np.hypot(bound_m, COVERAGE_FACTOR * sigma_m)

    def rasterize_span(self, span: Array) -> LayerStack | None:
        """The requested layers and any that share their faces. None if no sample is near."""
        padded_span = pad_box(span, self._drop_off_cells)
        if not self._source.options.area:  # The samples continue beyond an area's grid.
            padded_span = self._grid.clip_span(padded_span)
        cells, limits_m = self._compute_statistics(padded_span)
        if not cells:
            return None
        layers, bounds_m = {}, []
        if "water" in cells:
            layers["water-surface"] = water = cells["water"][0]
        # A mean would hide a shoal, so a cell with water is raised to its limit, and its bound grows by as much.
        if "top" in cells:
            means, bound_m = self._mask_steep_cells(*cells["top"], water[0])
            unit_m = self._source.frames.system.height_unit_m
            has_water = np.isfinite(water[0]) | self._source.survey.underwater
            rise_m = (limits_m["top"] - means[0] * unit_m).clip(0) * (has_water & self._keeps_shoals)
            means[0], bound_m[:] = means[0] + rise_m / unit_m, bound_m + rise_m
            layers["elevation"], layers["views"], bounds_m = means[:1], means[2:], [bound_m]
        if "bed" in cells:
            means, bound_m = self._mask_steep_cells(*cells["bed"], water[0])
            rise_m = (limits_m["bed"] + means[0]).clip(0) * self._keeps_shoals
            means[0], bound_m[:] = means[0] - rise_m, bound_m + rise_m
            layers["depth"], layers["uncertainty"] = means[:1], np.stack([*bounds_m, bound_m])
            layers["max-depth"] = np.where(np.isnan(means[:1]) & np.isfinite(limits_m["bed"]), -limits_m["bed"], np.nan)
        if "colour" in cells:
            rgb = cells["colour"][0]
            layers["orthophoto"] = np.vstack([np.nan_to_num(rgb).round(), 255 * np.isfinite(rgb[:1])]).astype(np.uint8)
        layers = {name: np.ascontiguousarray(crop_to_span(bands, padded_span, span)) for name, bands in layers.items()}
        return LayerStack(**vars(self._grid.crop_grid(span)), context=self._source, layers=layers)
