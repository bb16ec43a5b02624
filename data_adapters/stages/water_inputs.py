"""The water as the user specifies it: a level, markers, points, a raster, a tide table or an outline."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import shapely
from pyproj import CRS

from data_adapters.photos.exif import read_metadata
from data_adapters.tables.points import PointTable
from data_adapters.tables.tides import CLOCK_OFFSET_REMEDY, ZONE_REMEDY, read_tide
from water_core.arrays import Float64
from water_core.crs import get_plan_crs, parse_crs
from water_core.errors import SurveyError
from water_core.reproject import convert_to_local
from water_core.survey import Survey
from water_core.water import Water
from water_core.water_priors import GAUGE_SIGMA_M, WaterPolygon, WaterPriors, get_earth_curvature_per_m
from water_sfm.waterline import fit_water_plane, fit_water_surface, interpolate_offset_grid

_WATER_NAME = re.compile(r"water|wasser|shore|\bwl(?![a-z])|\bwse(?![a-z])|\beow(?![a-z])", re.IGNORECASE)
_CONTROL_NAME = re.compile(r"gcp|control|check|chk|target|\bcp(?![a-z])|under|submerged|\bbed\b", re.IGNORECASE)
_MAX_TIDE_INTERVAL_S = 7200.0


@dataclass(frozen=True)
class WaterInputs:
    level: float | None = None
    """In the survey's height system and unit."""
    points_table: Path | None = None
    raster: Path | None = None
    tide_table: Path | None = None
    clock_offset_h: float | None = None
    polygon: Path | None = None
    no_water: bool = False
    refractive_index: tuple[float, str] | None = None
    """The value and its source; None for the default."""

    def _apply_refractive_index(self, water: Water) -> Water:
        return water.specify_refractive_index(*self.refractive_index) if self.refractive_index else water

    def read_priors(self, survey: Survey, error_source: Path) -> WaterPriors:
        curvature_per_m = get_earth_curvature_per_m(survey)
        given = candidate = None
        if self.level is not None:
            given = create_level_surface(survey, self.level, "the given water level")
        elif self.points_table:
            markers = PointTable(self.points_table, "water").parse_markers(survey)
            points_m = np.array([marker.position_m for marker in markers if marker.position_m is not None])
            given = fit_water_surface(points_m, curvature_per_m, self.points_table)
        elif self.raster:
            given = read_raster_surface(survey, self.raster)
        elif self.tide_table:
            given = read_tide_surface(survey, self.tide_table, self.clock_offset_h)
        elif not self.no_water:
            given, candidate = fit_marker_surface(survey, error_source)
        given, candidate = (water and self._apply_refractive_index(water) for water in (given, candidate))
        base = given or self._apply_refractive_index(Water(0.0, curvature_per_m=curvature_per_m))
        polygon = read_polygon(self.polygon, survey) if self.polygon else None
        if polygon and survey.photos[0].mask:
            raise SurveyError("`water_polygon`", "conflicts with the survey's medium_masks/", "give one or the other")
        error_source = self.points_table or self.raster or self.tide_table or error_source
        return WaterPriors(base, error_source, given, candidate, polygon, self.no_water)


def create_level_surface(survey: Survey, height: float, source: str) -> Water:
    """Still water at a `height` in the survey's height system and unit."""
    level_m = float(survey.frames.from_crs(np.array([*survey.frames.origin[:2], height]))[2])
    return Water(level_m, source=source, sigma_m=GAUGE_SIGMA_M, curvature_per_m=get_earth_curvature_per_m(survey))


def fit_marker_surface(survey: Survey, error_source: Path) -> tuple[Water | None, Water | None]:
    """The surface through the markers named as waterline; or else, second, a candidate plane through the others."""
    markers = [item for item in survey.markers if item.position_m is not None and not _CONTROL_NAME.search(item.name)]
    positions_m = np.array([marker.position_m for marker in markers])
    if any(is_waterline := [bool(_WATER_NAME.search(marker.name)) for marker in markers]):
        return fit_water_surface(positions_m[is_waterline], get_earth_curvature_per_m(survey), error_source), None
    if len(markers) < 3:
        return None, None
    try:
        plane = fit_water_plane(positions_m, get_earth_curvature_per_m(survey), error_source)
    except SurveyError:
        return None, None
    # Control points lie at all heights. Only a waterline puts nearly every marker on one almost level plane.
    return None, plane if np.mean(np.abs(plane.get_depth_m(positions_m)) < 0.05) >= 0.75 else None


def read_raster_surface(survey: Survey, path: Path) -> Water:
    """The raster's heights are in the survey's height system, unless it names its own."""
    import rasterio

    try:
        with rasterio.open(path) as raster:
            scale = min(1.0, 1000 / max(raster.shape))
            heights = raster.read(1, masked=True, out_shape=tuple(max(2, round(side * scale)) for side in raster.shape))
            cell_scales = np.divide(raster.shape, heights.shape)[::-1]
            crs_from_cell = np.reshape(raster.transform[:6], (2, 3)) * [*cell_scales, 1]
            crs = CRS(raster.crs.to_wkt()) if raster.crs else get_plan_crs(survey.frames.system.crs)
    except rasterio.errors.RasterioError as error:
        raise SurveyError(path, f"cannot be read as a raster ({error})", "give a GeoTIFF of heights") from error
    rows, columns = np.nonzero(~np.ma.getmaskarray(heights) & np.isfinite(heights.data))
    xy = crs_from_cell @ [columns + 0.5, rows + 0.5, np.ones(len(rows))]
    points = np.column_stack([*xy, heights.data[rows, columns]])
    points_m = convert_to_local(survey.frames, crs, points, path) if len(points) else points
    xy_m, cameras_m = points_m[:, :2], survey.local_from_cameras[:, :2, 3]
    margin_m = 100 + np.ptp(cameras_m, axis=0).max() / 2
    is_used = ((xy_m > cameras_m.min(0) - margin_m) & (xy_m < cameras_m.max(0) + margin_m)).all(1)
    if is_used.sum() < 3:
        raise SurveyError(path, "has no heights near the photos", "check its coordinate system and its extent")
    # More cells than the offset grid has nodes would only slow the triangulation.
    is_used &= np.random.default_rng(0).random(len(is_used)) < 50_000 / is_used.sum()
    level_m = float(np.median(points_m[is_used, 2]))
    offset_grid = interpolate_offset_grid(xy_m[is_used], points_m[is_used, 2] - level_m)
    return Water(level_m, source=f"the raster {path.name}", sigma_m=2 * GAUGE_SIGMA_M, offset_grid=offset_grid)


def read_tide_surface(survey: Survey, path: Path, clock_offset_h: float | None) -> Water:
    """A level for each photo, from a table of levels in the survey's height system."""
    times_s, levels_m, utc_offsets_s = read_tide(path, survey.frames.system.height_unit_m, clock_offset_h is None)
    photo_times_s = []
    for photo in survey.photos:
        assert photo.image is not None
        if (metadata := read_metadata(photo.image)).time_s is None:
            raise SurveyError(photo.image, "does not record its capture time", "restore its EXIF, or omit `tide`")
        if clock_offset_h is None and not metadata.time_is_utc:
            raise SurveyError(photo.image, "does not record its time zone", CLOCK_OFFSET_REMEDY)
        if metadata.time_is_utc and np.isnan(utc_offsets_s).any():
            utc = np.datetime64(round(metadata.time_s), "s")
            cause = f"names no zone, so `clock_offset` may refer to {photo.name}'s {utc} UTC or to its local time"
            raise SurveyError(path, cause, f"omit it, and {ZONE_REMEDY}")
        time_s = metadata.time_s - 3600 * (clock_offset_h or 0)
        if not metadata.time_is_utc:  # `time_s` is what the table's clock showed.
            time_s -= np.interp(time_s, times_s + np.nan_to_num(utc_offsets_s), np.nan_to_num(utc_offsets_s))
        photo_times_s.append(time_s)
    intervals_s = np.diff(times_s)[np.searchsorted(times_s, photo_times_s).clip(1, len(times_s) - 1) - 1]
    is_covered = (photo_times_s >= times_s[0]) & (photo_times_s <= times_s[-1]) & (intervals_s <= _MAX_TIDE_INTERVAL_S)
    if not is_covered[index := is_covered.argmin()]:
        time = np.datetime64(round(photo_times_s[index]), "s")
        cause = f"has no level near {time} UTC, for {survey.photos[index].name}"
        raise SurveyError(path, cause, "give at least hourly levels for the whole flight, or check `clock_offset`")
    photo_levels_m = np.interp(photo_times_s, times_s, levels_m)
    source = f"the tide table {path.name} ({np.ptp(photo_levels_m):.2f} m during the flight)"
    water = create_level_surface(survey, photo_levels_m.mean() / survey.frames.system.height_unit_m, source)
    return replace(water, sigma_m=3 * GAUGE_SIGMA_M, tide_m=tuple((photo_levels_m - photo_levels_m.mean()).tolist()))


def _iterate_polygons(geometry: shapely.Geometry) -> Iterator[shapely.Geometry]:
    for part in shapely.get_parts(geometry):
        if part.geom_type == "Polygon":
            yield part
        elif part.geom_type in ("MultiPolygon", "GeometryCollection"):
            yield from _iterate_polygons(part)


def read_polygon(path: Path, survey: Survey) -> WaterPolygon:
    """GeoJSON in the CRS that the file names, in longitude and latitude, or else in the survey's CRS."""
    frames, remedy = survey.frames, "give the water as polygons in GeoJSON"
    try:
        text = path.read_text("utf-8-sig")
        crs_name = (msgspec.json.decode(text, type=dict).get("crs") or {}).get("properties", {}).get("name")
        area = shapely.MultiPolygon(list(_iterate_polygons(shapely.from_geojson(text))))
    except (OSError, ValueError, AttributeError, msgspec.DecodeError, shapely.GEOSException) as error:
        raise SurveyError(path, f"cannot be read ({error})", remedy) from error
    if area.is_empty:
        raise SurveyError(path, "holds no polygon", remedy)
    is_in_degrees = frames.system.is_georeferenced and np.abs(area.bounds).max() <= 180
    crs = get_plan_crs(parse_crs(crs_name or "EPSG:4326", path) if crs_name or is_in_degrees else frames.system.crs)

    def to_local(xy: Float64) -> Float64:
        return convert_to_local(frames, crs, np.column_stack([xy, np.full(len(xy), frames.origin[2])]), path)[:, :2]

    area = shapely.transform(area, to_local)
    cameras = shapely.multipoints(survey.local_from_cameras[:, :2, 3])
    if not np.isfinite(area.bounds).all() or area.distance(cameras) > 500:
        raise SurveyError(path, "lies far from the photos", "check its coordinate system and the order of its axes")
    return WaterPolygon(shapely.union_all(shapely.make_valid(shapely.get_parts(area))))
