"""The samples to export, streamed piece by piece, and the statistics that writers need in advance."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from exports.context import ExportContext, MapSamples, compute_map_jacobian
from exports.options import ExportOptions
from exports.pieces import Piece, compute_bounding_box, concatenate_samples, crop_pieces, merge_boxes_m, pad_box
from water_core.arrays import Float64
from water_core.errors import OutputError
from water_core.progress import Progress, ignore_progress
from water_core.surface_samples import SurfaceSamples
from water_core.survey import Survey

_CACHED_PIECE_COUNT = 4
_MAX_COLOUR_SAMPLES, _MAX_CORRECTION_SAMPLES, _MAX_HEIGHT_SAMPLES = 100_000, 2000, 1_000_000


class SourceStatistics(NamedTuple):
    map_boxes: Float64
    """In the CRS, of each piece that has supported ground or water: [n, 2, 3]."""
    colour_samples: MapSamples
    """A regular subsample of the bed, as is `correction_samples`."""
    correction_samples: MapSamples
    median_z_m: float


def transform_box(box: Float64, transform: Callable[[Float64], Float64]) -> Float64:
    """A box [2, 3] that contains the image of `box` under a slightly nonlinear `transform`."""
    lattice = np.stack(np.meshgrid(*np.linspace(box[0], box[1], 5).T), -1).reshape(-1, 3)
    low, high = compute_bounding_box(transform(lattice))
    return np.array([low - (high - low) / 1000, high + (high - low) / 1000])


class ExportSource(ExportContext):
    """`pieces` are cropped to the option `area`, and `all_pieces` are not. Counts are of supported samples."""

    def __init__(
        self, pieces: tuple[Piece, ...], survey: Survey, options: ExportOptions, progress: Progress = ignore_progress
    ) -> None:
        super().__init__(survey, options)
        self._progress = progress
        self._last_map_samples: MapSamples | None = None
        load_samples = lru_cache(_CACHED_PIECE_COUNT)(lambda piece: piece.load_samples())  # Blocks share pieces.
        self.pieces = self.all_pieces = tuple(Piece(piece.summary, partial(load_samples, piece)) for piece in pieces)
        if options.area and pieces:
            area = np.reshape(options.area, (2, 2))
            box_m = self.to_local_box_m(area.clip(*self._map_box[:, :2]))  # The CRS may be undefined far away.
            self.pieces = tuple(crop_pieces(self.all_pieces, box_m, area, self.frames.to_crs))
        self.bed_count = sum(piece.summary.bed_points for piece in self.pieces)
        self.point_count = self.bed_count + sum(piece.summary.land_points for piece in self.pieces)
        if not self.point_count and options.area:
            raise OutputError("`area`", "the photos support no ground in it", "choose another part of the survey")
        if not self.point_count:
            raise OutputError("the run", "its photos support no ground", "train for longer, or check the poses")

    @cached_property
    def _map_box(self) -> Float64:
        return transform_box(merge_boxes_m(self.all_pieces), self.frames.to_crs)

    def to_local_box_m(self, map_box: Float64) -> Float64:
        """A box in plan that contains every sample whose footprint overlaps `map_box` [2, 2]."""
        box_m = transform_box(np.column_stack([map_box, self._map_box[:, 2]]), self.frames.from_crs)
        return pad_box(box_m[:, :2], self.spacing_m)

    def track_progress[Item](self, stage: str, items: Collection[Item]) -> Iterator[Item]:
        progress = self._progress if len(items) > 1 else ignore_progress
        for index, item in enumerate(items):
            progress(stage, index, len(items))
            yield item
        progress(stage, len(items), len(items))

    def to_map_samples(self, samples: SurfaceSamples) -> MapSamples:
        """Caches the last result, so that a survey of one piece is projected only once."""
        if self._last_map_samples is None or self._last_map_samples.candidates is not samples:
            self._last_map_samples = MapSamples(samples, self)
        return self._last_map_samples

    def _project_extremes(self, samples: SurfaceSamples, box_m: Float64) -> Float64:
        """The few CRS points that may be extreme along its axes. Within a piece the projection is nearly linear."""
        indices = np.flatnonzero(np.isfinite(samples.uncertainty_m) | (samples.wet & (not self.survey.underwater)))
        jacobian, tolerance_m = compute_map_jacobian(self.frames, box_m.mean(0)), np.ptp(box_m, axis=0).max() / 100
        is_extreme = np.zeros(len(indices), bool)
        for east, north in jacobian / np.linalg.norm(jacobian, axis=1, keepdims=True):
            along_m = (east * samples.points_m[:, 0] + north * samples.points_m[:, 1])[indices]
            is_extreme |= along_m <= along_m.min(initial=np.inf) + tolerance_m
            is_extreme |= along_m >= along_m.max(initial=-np.inf) - tolerance_m
        extremes = MapSamples(samples.select_rows(indices[is_extreme]), self)
        return np.concatenate([extremes.points, extremes.unseen_water_points])

    @cached_property
    def statistics(self) -> SourceStatistics:
        boxes, heights_m, subsamples, bed_offset = [], [], [], 0
        steps = [self.bed_count // max_count + 1 for max_count in (_MAX_COLOUR_SAMPLES, _MAX_CORRECTION_SAMPLES)]
        for piece in self.track_progress("Reading points", self.pieces):
            samples = piece.load_samples()
            if len(extremes := self._project_extremes(samples, piece.summary.box_m)):
                boxes.append(compute_bounding_box(extremes))
            indices = np.flatnonzero(np.isfinite(samples.uncertainty_m))
            heights_m.append(samples.points_m[indices[:: self.point_count // _MAX_HEIGHT_SAMPLES + 1], 2])
            bed_indices = indices[samples.wet[indices]]
            subsamples.append([samples.select_rows(bed_indices[-bed_offset % step :: step]) for step in steps])
            bed_offset += len(bed_indices)
        colour, correction = (MapSamples(concatenate_samples(parts), self) for parts in zip(*subsamples, strict=True))
        return SourceStatistics(np.array(boxes), colour, correction, float(np.median(np.concatenate(heights_m))))
