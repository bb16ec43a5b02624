"""The surface that the photos support, as an export would contain it, indexed by position."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from exports.context import ExportContext
from exports.pieces import concatenate_samples, is_inside_box, to_pieces
from exports.rasters.colour import fit_water_colour, remove_water_colour
from water_core.arrays import Array, Float32, Float64
from water_core.optics import decode_srgb
from water_core.surface_samples import SPACING_PIXELS, SurfaceSamples
from water_core.survey import Survey

_SEARCH_RADIUS = 1.25  # In sample spacings. The surface counts as supported within this distance of a supported sample.


class Readings(NamedTuple):
    """Each is [points], and NaN where the photos do not support the point."""

    wet: Float64  # 1 under water, 0 on land.
    depth_m: Float64  # Below the water surface at mid-survey; NaN on land too.
    elevation: Float64  # In the CRS's own height system and unit.
    uncertainty_m: Float64  # 95 % bound of the elevation.
    depth_uncertainty_m: Float64


class Section(NamedTuple):
    """The supported samples on a line. Arrays are [samples]."""

    length_m: float
    stations_m: Float64
    readings: Readings


class SupportedSurface:
    def __init__(self, candidates: SurfaceSamples, survey: Survey, steps: int) -> None:
        """`candidates`, supported or not, were sampled from the model after `steps` of training."""
        self.pieces, self.survey, self.frames, self.steps = to_pieces(candidates), survey, survey.frames, steps
        context = ExportContext(survey)
        self.water, self.spacing_m, self.samples = context.water, context.spacing_m, candidates.select_supported()
        self._subset = self.samples.select_rows(slice(None, None, max(len(self.samples.wet) // 20_000, 1)))

    @property
    def supported_count(self) -> int:
        return sum(piece.summary.bed_points + piece.summary.land_points for piece in self.pieces)

    @cached_property
    def subset_readings(self) -> Readings:
        """Of a uniform subset of the samples, which sets the colour scales."""
        return self._build_readings(self._subset.points_m, self._subset)

    @cached_property
    def _water_colour(self) -> tuple[Float64, Float64, Float64] | None:
        if not (wet := self._subset.wet).any():
            return None
        return fit_water_colour(decode_srgb(self._subset.rgb[wet] / 255), self.subset_readings.depth_m[wet])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.samples.points_m, balanced_tree=False, compact_nodes=False)

    def _build_readings(self, points_m: Float64, nearest: SurfaceSamples) -> Readings:
        depths_m = self.water.get_depth_m(points_m).clip(0), nearest.depth_uncertainty_m
        depth_m, depth_uncertainty_m = np.where(nearest.wet, depths_m, np.nan)
        elevation, uncertainty_m = self.frames.to_crs(points_m)[:, 2], nearest.uncertainty_m.astype(float)
        return Readings(nearest.wet.astype(float), depth_m, elevation, uncertainty_m, depth_uncertainty_m)

    def _find_nearest(self, points_m: Float64) -> Array:
        """Indices into `samples`; -1 where none supports the point."""
        radius_m = _SEARCH_RADIUS * self.spacing_m
        distances_m, indices = self._tree.query(points_m, distance_upper_bound=radius_m, workers=-1)
        return np.where(np.isfinite(distances_m), indices, -1)

    def read_points(self, points_m: Float64) -> Readings:
        """For a frame, at local points [points, 3] on the model's surface. They are NaN where a ray missed it."""
        values = np.full((len(Readings._fields), len(points_m)), np.nan)
        hits = np.flatnonzero(np.isfinite(points_m[:, 0]))
        nearest = self._find_nearest(points_m[hits])
        hits, nearest = hits[nearest >= 0], nearest[nearest >= 0]
        values[:, hits] = self._build_readings(points_m[hits], self.samples.select_rows(nearest))
        return Readings(*values)

    def measure_point(self, point_m: Float64) -> Readings:
        """At one such point [3], from the samples that an export would contain."""
        return self.read_points(point_m[None])

    def remove_water_colour(self, rgb: Float32, readings: Readings) -> Float64:
        """From sRGB [points, 3], wherever `readings` has a depth."""
        if self._water_colour is None:
            return rgb.astype(float)
        return remove_water_colour(np.round(255 * rgb).astype(np.uint8), readings.depth_m, self._water_colour) / 255

    def extract_section(self, start_m: Float64, end_m: Float64) -> Section:
        """Between two local points [3], in a corridor just wide enough to contain a row of samples."""
        east_m, north_m = end_m[:2] - start_m[:2]
        length_m, heading = float(np.hypot(east_m, north_m)), np.arctan2(north_m, east_m)
        axes = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
        assert self.survey.bounds is not None
        half_width_m = 0.75 * SPACING_PIXELS * self.survey.bounds.pixel_m
        corridor_m = np.array([[0, -half_width_m], [length_m, half_width_m]])
        parts = []
        for piece in self.pieces:
            box_m = piece.summary.box_m[:, :2] - start_m[:2]
            half_size_m = np.abs(axes) @ np.ptp(box_m, axis=0) / 2
            if is_inside_box(box_m.mean(0)[None] @ axes.T, corridor_m + np.array([-half_size_m, half_size_m]))[0]:
                samples = piece.load_samples()
                offsets_m = (samples.points_m[:, :2] - start_m[:2]) @ axes.T
                parts.append(samples.select_rows(is_inside_box(offsets_m, corridor_m)))
        samples = concatenate_samples(parts).select_supported()
        stations_m = (samples.points_m[:, :2] - start_m[:2]) @ axes[0]
        return Section(length_m, stations_m, self._build_readings(samples.points_m, samples))
