"""A survey's validated export options, and its samples in map coordinates with depths below a named reference."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import cast

import numpy as np

from exports.options import ExportOptions, Layer
from water_core.arrays import Array, Float32, Float64
from water_core.errors import OutputError
from water_core.frames import Frames
from water_core.surface_samples import SPACING_PIXELS, SurfaceSamples, compute_dive_box_m
from water_core.survey import Survey
from water_core.water import Water

_MAX_TIDAL_RANGE_M, _MAX_DEPTH_M = 20.0, 11_000.0
"""A chart datum beyond these is in another height system."""
_MIN_CELL_SPACINGS = 0.9
"""Finer cells would show detail that was not measured."""
_DEFAULT_CELL_COUNT, _MAX_CELL_COUNT = 10e6, 40e6
"""Limits for the box of an underwater survey, which can be very large relative to its ground pixel."""
_MAX_FILL_CELLS = 1000
"""Applies above `_MAX_CELL_COUNT`, because each block is read with a margin of the fill distance."""
_REQUIRED_LAYERS: dict = {"chart_datum": "depth", "contour_interval": "contours", "water_surface": "water-surface"}
NO_SCALE = "unknown, since nothing gave the survey a scale"
"""The `length_unit` tag of an unscaled survey's files."""


def round_up(value: float, mantissas: Array = (1, 1.5, 2, 2.5, 4, 5, 7.5, 10)) -> float:
    """To one of `mantissas` times a power of ten."""
    power = 10 ** np.floor(np.log10(value))
    return float(f"{mantissas[np.searchsorted(mantissas, value / power - 1e-9)] * power:.3g}")


def compute_water_level(survey: Survey) -> float:
    """At the survey's centre, in the height system of its CRS."""
    assert survey.water is not None
    return float(survey.frames.to_crs(np.array([0.0, 0.0, survey.water.get_depth_m(np.zeros(3))]))[2])


def compute_map_jacobian(frames: Frames, point_m: Float64 | float = 0.0) -> Float64:
    """The CRS's x and y (rows) per metre east and north (columns), [2, 2]."""
    xy = frames.to_crs(np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 0]]) + point_m)[:, :2]
    return (xy[:2] - xy[2]).T


def _find_missing_layers(survey: Survey, has_chart_datum: bool) -> dict[Layer, tuple[str, str]]:
    """The layers that an underwater survey cannot have, each with a cause and a remedy."""
    if not survey.scaled:
        reason = "the survey has no scale, and so no depths", "prepare it with `scale` and `water_level`"
        return {"depth": reason, "contours": reason, "water-surface": reason}
    if survey.water:
        return {}
    cause, remedy = "the photos were taken under water, whose level is unknown", "prepare them with `water_level`"
    depth_layers: tuple[Layer, ...] = () if has_chart_datum else ("depth", "contours")
    return dict.fromkeys(depth_layers, (cause, f"give `chart_datum`, or {remedy}")) | {"water-surface": (cause, remedy)}


class ExportContext:
    """The quantities that all deliverables of a survey share. Raises OutputError if `options` do not suit `survey`."""

    def __init__(self, survey: Survey, options: ExportOptions | None = None) -> None:
        assert survey.bounds is not None
        self.survey, self.frames, self.bounds = survey, survey.frames, survey.bounds
        self.options = options or ExportOptions()
        self.water = cast(Water, survey.water)  # None only if the layer "water-surface" is missing.
        self.missing_layers = _find_missing_layers(survey, self.options.chart_datum is not None)
        self.length_unit = "m" if survey.scaled else "units"
        self.spacing_m = SPACING_PIXELS * self.bounds.pixel_m
        # Decimals beyond the millimetre: underwater samples may be that close together, or have no scale.
        self.extra_decimals = max(int(np.ceil(-np.log10(self.spacing_m / 50))) - 3, 0) if survey.underwater else 0
        self.map_jacobian = compute_map_jacobian(self.frames)
        # Both sizes are along the CRS's x and y, in its units: [2].
        self.sample_size = self.spacing_m * np.linalg.norm(self.map_jacobian, axis=1)
        self.cell_size = self._choose_cell_size()
        self.cell_m = float(self.cell_size[0] / self.sample_size[0] * self.spacing_m)
        self._check_extent()
        self._check_depth_options()

    def _choose_cell_size(self) -> Float64:
        """For a CRS in degrees, the option `cell_size` is in metres."""
        unit_size = self.sample_size / self.spacing_m if self.frames.system.plan.is_geographic else np.ones(2)
        finest = minimum = default = float((_MIN_CELL_SPACINGS * self.sample_size / unit_size).max())
        if self.survey.underwater:
            area = (np.abs(self.map_jacobian) @ np.ptp(compute_dive_box_m(self.bounds), axis=0) / unit_size).prod()
            minimum, default = (max(finest, np.sqrt(area / count)) for count in (_MAX_CELL_COUNT, _DEFAULT_CELL_COUNT))
        if (requested := self.options.cell_size) and requested < minimum:
            cause = "is finer than the samples" if requested < finest else f"gives over {_MAX_CELL_COUNT:,.0f} cells"
            raise OutputError("`cell_size`", f"{requested:g} {cause}", f"give {round_up(minimum)} or more")
        return (requested or round_up(default)) * unit_size

    def _check_extent(self) -> None:
        options, box_m = self.options, np.array([self.bounds.low_m, self.bounds.high_m])
        max_fill_m = _MAX_FILL_CELLS * self.cell_m
        if options.fill_gaps > max_fill_m and (np.ptp(box_m, axis=0)[:2] / self.cell_m).prod() > _MAX_CELL_COUNT:
            cause = f"{options.fill_gaps:g} m is over {_MAX_FILL_CELLS:,} cells"
            raise OutputError("`fill_gaps`", cause, f"give up to {max_fill_m:.3g}, or a larger `cell_size`")
        if options.area:
            x_m, y_m = compute_dive_box_m(self.bounds).T
            corners = self.frames.to_crs(np.array([(x, y, box_m[0, 2]) for x in x_m for y in y_m]))[:, :2]
            if (options.area[:2] > corners.max(0)).any() or (options.area[2:] < corners.min(0)).any():
                x, y, _ = self.frames.to_crs(box_m.mean(0))
                cause = f"lies outside the survey, whose centre is at {x:.7g} {y:.7g}"
                raise OutputError("`area`", cause, f"give it in {self.frames.system.plan.name}")

    def _check_depth_options(self) -> None:
        datum, unit_m = self.options.chart_datum, self.frames.system.height_unit_m
        for option, layer in _REQUIRED_LAYERS.items():
            if getattr(self.options, option) != getattr(ExportOptions, option) and layer in self.missing_layers:
                raise OutputError(f"`{option}`", *self.missing_layers[layer])
        if datum is None:
            return
        if self.survey.water is None:
            lowest = self.frames.to_crs(self.survey.local_from_cameras[:, :3, 3])[:, 2].min()
            is_plausible = -_MAX_TIDAL_RANGE_M < (datum - float(lowest)) * unit_m < _MAX_DEPTH_M
            cause = f"{datum:g} cannot be near the water's surface, with a camera at {lowest:.2f}"
        else:
            level = compute_water_level(self.survey)
            is_plausible = abs((level - datum) * unit_m) < _MAX_TIDAL_RANGE_M
            cause = f"{datum:g} is over {_MAX_TIDAL_RANGE_M:g} m from the water level of {level:.2f}"
        if not is_plausible:
            raise OutputError("`chart_datum`", cause, f"give its height as {self.frames.height_datum}")

    @property
    def depth_reference(self) -> str | None:
        if "depth" in self.missing_layers:
            return None
        if self.options.chart_datum is None:
            level = compute_water_level(self.survey)
            return f"the water surface at mid-survey, at height {level:.3f} at the survey's centre"
        return f"{self.options.chart_datum_name or 'chart datum'}, at height {self.options.chart_datum:.3f}"

    @property
    def tags(self) -> dict[str, str]:
        """The metadata of every file."""
        tags = {
            "software": f"bathyfacto {version('bathyfacto')}",
            "height_datum": self.frames.height_datum,
            "depth_reference": self.depth_reference,
            "uncertainty": "95 % bound in metres" if self.survey.scaled else "95 % bound",
            "water_source": None if "water-surface" in self.missing_layers else self.water.source,
            "refractive_index": None if self.survey.underwater else f"{self.water.refractive_index:.4f}",
            "length_unit": None if self.survey.scaled else NO_SCALE,
        }
        return {name: value for name, value in tags.items() if value is not None}


def check_options(survey: Survey, options: ExportOptions) -> None:
    ExportContext(survey, options)


@dataclass(frozen=True)
class MapSamples:
    """Samples in memory. Arrays have one row for each supported sample, except those of the unseen water."""

    candidates: SurfaceSamples
    """Including the unsupported ones, which only mark the extent of the water."""
    context: ExportContext

    @cached_property
    def samples(self) -> SurfaceSamples:
        return self.candidates.select_supported()

    @cached_property
    def points(self) -> Float64:
        """In the CRS."""
        return self.context.frames.to_crs(self.samples.points_m)

    @cached_property
    def unseen_water_m(self) -> Float64:
        """Local points on the water surface over the unsupported samples, [n, 3]."""
        if self.context.survey.underwater:
            return np.empty((0, 3))
        x_m, y_m, _ = self.candidates.points_m[self.candidates.wet & ~np.isfinite(self.candidates.uncertainty_m)].T
        return np.column_stack([x_m, y_m, self.context.water.get_height_m(x_m, y_m)])

    @cached_property
    def unseen_water_points(self) -> Float64:
        return self.context.frames.to_crs(self.unseen_water_m)

    @cached_property
    def water_depth_m(self) -> Float64:
        """Below the water surface at mid-survey; NaN on land, or if the level is unknown."""
        if "water-surface" in self.context.missing_layers:
            return np.full(len(self.samples.wet), np.nan)
        return np.where(self.samples.wet, self.context.water.get_depth_m(self.samples.points_m).clip(0), np.nan)

    @cached_property
    def depth_m(self) -> Float64:
        """Below the depth reference, so negative on a bed that dries; NaN on land."""
        if (datum := self.context.options.chart_datum) is None:
            return self.water_depth_m
        depth_m = (datum - self.points[:, 2]) * self.context.frames.system.height_unit_m
        return np.where(self.samples.wet, depth_m, np.nan)

    @cached_property
    def depth_uncertainty_m(self) -> Float32:
        """A chart datum is a height in the CRS, so a depth below it is as uncertain as a height."""
        has_datum = self.context.options.chart_datum is not None
        bound_m = self.samples.uncertainty_m if has_datum else self.samples.depth_uncertainty_m
        return np.where(np.isfinite(self.depth_m), bound_m, np.nan)
