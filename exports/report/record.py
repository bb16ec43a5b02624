"""The report's values, as stored in report.json."""

import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from exports.context import MapSamples, compute_water_level
from exports.report.accumulator import Histogram, ReportAccumulator, SummaryStatistics
from exports.surface import SurfaceProvenance
from water_core.arrays import Float64
from water_core.camera import Camera
from water_core.coverage import Coverage, compute_coverage
from water_core.jerlov import find_nearest_jerlov_type
from water_core.optics import Optics
from water_core.records import RecordFormat, encode_record, write_record
from water_core.survey import Alignment, Survey
from water_sfm.tracks import intersect_rays

REPORT_FILE, FORMAT = "report.json", RecordFormat("bathyfacto report", 3)
_LIBRARIES = "nerfstudio", "torch", "numpy", "pyproj", "rasterio", "laspy"


@dataclass(frozen=True)
class MeasuredOptics(Optics):
    jerlov_type: str | None
    """The nearest type; None if the survey has no scale."""


@dataclass(frozen=True)
class Report:
    """A run's results and inputs. Fields that do not apply to an underwater survey are None."""

    bathyfacto: str
    method: str
    device: str
    cloud: str
    """The file's name, in the run's directory."""
    files: dict[str, str]
    crs_wkt: str | None
    crs_name: str
    height_datum: str
    depth_reference: str | None
    bed_points: int
    land_points: int
    ground_pixel_m: float
    cell_m: float
    bed_area_m2: float
    unseen_area_m2: float | None
    """Water in the photos under which no bed was found."""
    depth_m: SummaryStatistics | None
    """This and the next three are over the bed's cells. Uncertainties are 95 % bounds."""
    depth_uncertainty_m: SummaryStatistics | None
    bed_uncertainty_m: SummaryStatistics | None
    iho_orders: dict[str, float]
    """The fraction whose stated depth uncertainty is within each order's vertical limit."""
    refraction_correction_m: SummaryStatistics | None
    """How much higher straight rays would put the bed."""
    water_level: float | None
    """At the survey's centre, in the height system of the CRS."""
    water_slope: tuple[float, float] | None
    water_sigma_m: float | None
    water_source: str | None
    refractive_index: float | None
    refractive_index_source: str | None
    photos: int
    flight: Coverage | None
    alignment: Alignment | None
    gnss_rms_m: tuple[float, float, float] | None
    """Of the cameras' positions from the recorded ones: east, north, up."""
    notes: tuple[str, ...]
    settings: dict[str, Any]
    versions: dict[str, str]
    seconds: dict[str, float]
    underwater: bool = False
    scaled: bool = True
    """False if nothing gave a scale. Every length is then in the cameras' own unit."""
    optics: MeasuredOptics | None = None
    tiles: int = 1
    seam_m: tuple[float, float] | None = None
    """As in `SurfaceProvenance`."""


def _rename_metre_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {re.sub(r"_m(2?)$", r"_unit\1", name): _rename_metre_keys(item) for name, item in value.items()}


def write_report(path: Path, report: Report) -> None:
    """For an unscaled survey, keys end in `_unit` instead of `_m`, so that no program reads the values as metres."""
    write_record(path, FORMAT, report if report.scaled else _rename_metre_keys(encode_record(report)))


def compute_gnss_residuals_m(survey: Survey) -> Float64:
    """Position minus recorded position, [photos, 3]; NaN where none was recorded."""
    recorded_m = [np.full(3, np.nan) if photo.measured_m is None else photo.measured_m for photo in survey.photos]
    return survey.local_from_cameras[:, :3, 3] - recorded_m


def compute_refraction_corrections_m(bed: MapSamples) -> Float64:
    """The height above each sample at which the rays of its nearest photos would intersect without refraction."""
    survey, points_m = bed.context.survey, bed.samples.points_m
    if not len(points_m):
        return np.empty(0)
    view_counts = bed.samples.views.clip(3, len(survey.photos))
    ranks = np.arange(view_counts.max())
    nearest = KDTree(survey.local_from_cameras[:, :2, 3]).query(points_m[:, :2], ranks + 1)[1]
    point_indices, _ = used = np.nonzero(ranks < view_counts[:, None])
    cameras = replace(Camera.from_survey(survey, nearest[used], survey.water), photo_index=None)  # At mean tide.
    x_m, y_m, z_m = points_m[point_indices].T
    sight_lines_m = np.column_stack(cameras.compute_sight_lines((x_m, y_m, z_m)))
    offsets_m = cameras.centre_m + sight_lines_m - points_m[point_indices]
    directions = sight_lines_m / np.linalg.norm(sight_lines_m, axis=1, keepdims=True)
    return intersect_rays(point_indices, offsets_m, directions)[0][:, 2]


def build_report(
    totals: ReportAccumulator, provenance: SurfaceProvenance, files: dict, settings: dict, seconds: dict[str, float]
) -> Report:
    source, survey, optics = totals.source, provenance.survey, provenance.optics
    is_aerial = not survey.underwater
    water = None if "water-surface" in source.missing_layers else source.water
    jerlov_type = find_nearest_jerlov_type(optics) if optics and survey.scaled else None
    corrections_m = compute_refraction_corrections_m(source.statistics.correction_samples) if is_aerial else np.empty(0)
    residuals_m = compute_gnss_residuals_m(survey)
    residuals_m = residuals_m[np.isfinite(residuals_m).all(1)]
    return Report(
        bathyfacto=version("bathyfacto"),
        method=provenance.method,
        device=provenance.device,
        cloud=files["cloud"],
        files=files,
        crs_wkt=survey.frames.crs_wkt,
        crs_name=survey.frames.system.crs.name,
        height_datum=survey.frames.height_datum,
        depth_reference=source.depth_reference,
        bed_points=source.bed_count,
        land_points=source.point_count - source.bed_count,
        ground_pixel_m=source.bounds.pixel_m,
        cell_m=round(source.cell_m, 4 + source.extra_decimals),
        bed_area_m2=round(totals.bed_cells * source.cell_m**2, 1 + 2 * source.extra_decimals),
        unseen_area_m2=round(totals.unseen_cells * source.cell_m**2, 1) if is_aerial else None,
        depth_m=totals.depth_m.summary,
        depth_uncertainty_m=totals.depth_uncertainty_m.summary,
        bed_uncertainty_m=totals.bed_uncertainty_m.summary,
        iho_orders=totals.iho_orders,
        refraction_correction_m=Histogram().add_values(corrections_m).summary,
        water_level=compute_water_level(survey) if water else None,
        water_slope=water.slope if water else None,
        water_sigma_m=water.sigma_m if water else None,
        water_source=water.source if water else None,
        refractive_index=source.water.refractive_index if is_aerial else None,
        refractive_index_source=source.water.index_source if is_aerial else None,
        photos=len(survey.photos),
        flight=compute_coverage(survey, source.statistics.median_z_m) if is_aerial else None,
        alignment=survey.alignment,
        gnss_rms_m=tuple(np.sqrt((residuals_m**2).mean(0)).round(4).tolist()) if len(residuals_m) else None,
        notes=survey.notes,
        settings={"steps": provenance.steps} | settings,
        versions={"python": python_version()} | {name: version(name) for name in _LIBRARIES},
        seconds={stage: round(value, 1) for stage, value in seconds.items()},
        underwater=survey.underwater,
        scaled=survey.scaled,
        optics=MeasuredOptics(**vars(optics), jerlov_type=jerlov_type) if optics else None,
        tiles=provenance.tiles,
        seam_m=provenance.seam_m,
    )
