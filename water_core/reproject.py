"""Georeferencing a local frame, converting points into it from other CRSs, and changing its output CRS."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pyproj import CRS
from pyproj.crs import CompoundCRS
from pyproj.exceptions import ProjError

from water_core.arrays import Float64
from water_core.crs import GNSS, CoordinateSystem, apply_transformer, create_transformer, find_utm_crs, to_wkt
from water_core.errors import SurveyError
from water_core.frames import Frames, Geoid, GeoidOrigin
from water_core.survey import Survey

MAX_RANGE_M = 1e5
"""A point farther from the local origin is a gross error."""
_LATTICE_M = np.stack(np.meshgrid(*[[-1.0, 0.0, 1.0]] * 3), -1).reshape(-1, 3) * [300, 300, 100]
"""Local points that span a typical survey. Geoids and datum shifts are fitted as affine maps over them."""


class MissingGeoidError(SurveyError):
    """Heights must be converted between two datums whose separation is unknown."""

    @classmethod
    def from_vertical_crs(cls, error_source: Path | str, vertical: CRS | None) -> SurveyError:
        cause = f"converting {vertical and vertical.name} needs a geoid grid that is not installed"
        return cls(error_source, cause, "install it with `pyproj sync`, or give `geoid_height`")


def _fit_affine(points: Float64, values: Float64) -> Float64:
    """[outputs, inputs + 1]: the slopes, then the constant."""
    return np.linalg.lstsq(np.column_stack([points, np.ones(len(points))]), values)[0].T


def _fit_geoid_to_grid(system: CoordinateSystem, lattice: Float64) -> Geoid | None:
    """`lattice` is `_LATTICE_M` in `system`."""
    geoid_m = system.sample_geoid_grid(lattice[:, :2]) if system.is_georeferenced and system.vertical else None
    if geoid_m is None:
        return None
    east_slope, north_slope, height_m = _fit_affine(_LATTICE_M[:, :2], geoid_m).tolist()
    return Geoid(height_m, "PROJ's grid", (east_slope, north_slope))


def create_frames(crs: CRS | None, xyz: Float64, error_source: Path | str, height_source: str | None = None) -> Frames:
    """A local frame whose origin is `xyz` in `crs`, with the geoid if PROJ has its grid."""
    system = CoordinateSystem(crs)
    wkt = to_wkt(system.crs) if system.is_georeferenced or system.height_unit_m != 1 else None
    frames = Frames(wkt, tuple(np.asarray(xyz).tolist()), height_source=height_source)
    try:
        cartesian_m = frames.system.to_cartesian(np.array(frames.origin))
    except ProjError as error:
        raise SurveyError(error_source, f"PROJ cannot use {system.crs.name}", "export in an EPSG system") from error
    if not np.isfinite(cartesian_m).all():
        cause = f"({xyz[0]:.6g}, {xyz[1]:.6g}) is outside the domain of {frames.system.crs.name}"
        raise SurveyError(error_source, cause, "check the coordinate system and the order of the axes")
    return replace(frames, geoid=_fit_geoid_to_grid(frames.system, frames.to_crs(_LATTICE_M)))


def create_frames_from_gnss(lon_lat_height: Float64, error_source: Path | str) -> Frames:
    """A local frame in the UTM zone of GNSS positions [n, 3]. Heights stay as the camera recorded them."""
    gnss = CoordinateSystem(GNSS)
    centroid_m = gnss.to_cartesian(lon_lat_height).mean(0)
    utm = CoordinateSystem(find_utm_crs(*gnss.from_cartesian(centroid_m)[:2]))
    return create_frames(utm.crs, utm.from_cartesian(centroid_m), error_source, "as the camera's GNSS recorded them")


def set_geoid_height(frames: Frames, geoid_height_m: float | None) -> Frames:
    """`geoid_height_m` applies to the survey's vertical datum or, if it has none, to that of any other input."""
    if geoid_height_m is None:
        return frames
    if frames.system.vertical:
        return replace(frames, geoid=Geoid(geoid_height_m, "the given geoid height", origin=GeoidOrigin.GIVEN))
    return replace(frames, other_geoid_m=geoid_height_m)


def _has_same_vertical_datum(source: CoordinateSystem, target: CoordinateSystem) -> bool:
    if source.vertical and target.vertical:
        return source.vertical.datum == target.vertical.datum
    return source.vertical is target.vertical


def convert_to_local(
    frames: Frames, crs: CRS, points: Float64, error_source: Path | str, prefer_towgs84: bool = False
) -> Float64:
    """Convert `points` [n, 3] from `crs`; those outside its domain become non-finite.

    If `crs` has no height axis, heights are on the survey's datum.
    """
    source, target, points = CoordinateSystem(crs), frames.system, np.asarray(points, np.float64)
    if source.is_georeferenced != target.is_georeferenced:
        cause = f"its points are in {crs.name}, but the survey is in {target.crs.name}"
        raise SurveyError(error_source, cause, "give both in one coordinate system")
    if not target.is_georeferenced:
        return frames.from_crs(points * source.height_unit_m / target.height_unit_m)
    heights_m = points[:, 2] * source.height_unit_m
    transformer = create_transformer(crs, target.crs, frames.origin_lon_lat, error_source, prefer_towgs84)
    converted = apply_transformer(transformer, np.column_stack([points[:, :2], heights_m]))
    is_on_survey_datum = not source.has_height_axis or (target.vertical and _has_same_vertical_datum(source, target))
    converted[:, 2] = (heights_m if is_on_survey_datum else converted[:, 2]) / target.height_unit_m
    with np.errstate(invalid="ignore"):
        points_m = frames.from_crs(converted)
        if is_on_survey_datum or not (source.vertical or target.vertical):
            return points_m
        # The caller reports distant points, which may lie outside the geoid's grid.
        is_near = np.linalg.norm(points_m, axis=1) < MAX_RANGE_M
        if source.vertical and frames.other_geoid_m is not None:
            converted[is_near, 2] = (heights_m[is_near] + frames.other_geoid_m) / target.height_unit_m
            return frames.from_crs(converted)
        geoid_m = source.sample_geoid_grid(points[is_near, :2])
        if geoid_m is None or not frames.has_ellipsoidal_heights:
            raise MissingGeoidError.from_vertical_crs(error_source, (source if geoid_m is None else target).vertical)
        converted[is_near, 2] += (geoid_m - frames.get_geoid_height_m(points_m[is_near])) / target.height_unit_m
        return frames.from_crs(converted)


def convert_gnss_to_local(frames: Frames, lon_lat_height: Float64, error_source: Path | str) -> Float64:
    """Convert WGS 84 longitudes, latitudes and ellipsoidal heights [n, 3]."""
    return convert_to_local(frames, CRS(GNSS), lon_lat_height, error_source)


def _resolve_output_system(frames: Frames, crs: CRS | None) -> CoordinateSystem:
    """Validate `crs`, by default the survey's UTM zone. Without a height axis it inherits the survey's."""
    source = frames.system
    if not source.is_georeferenced:
        raise SurveyError("`crs`", "the survey is in a local system", "georeference it, or omit `crs`")
    lon, lat = frames.origin_lon_lat
    target = CoordinateSystem(crs or find_utm_crs(lon, lat, source.plan.geodetic_crs))
    if source.vertical and not target.has_height_axis:
        name = f"{target.crs.name} + {source.vertical.name}"
        target = CoordinateSystem(CompoundCRS(name, [target.plan, source.vertical]).to_wkt())
    if not target.plan.is_projected:
        cause = f"{target.crs.name} is not a map projection"
    elif not target.is_in_area_of_use(lon, lat):
        cause = f"{target.crs.name} does not cover the survey at longitude {lon:.2f}, latitude {lat:.2f}"
    else:
        return target
    raise SurveyError("`crs`", cause, f"choose another, such as {find_utm_crs(lon, lat).to_string()}")


def reproject_frames(frames: Frames, crs: CRS | None, geoid_height_m: float | None = None) -> Frames:
    """The same local frame with `crs` as its output CRS. If that is None, a geographic CRS becomes its UTM zone.

    `geoid_height_m` is the ellipsoidal height of the zero height of `crs`, for when PROJ lacks the grid.
    """
    if crs is None and not frames.system.plan.is_geographic:
        return frames
    source, target = frames.system, _resolve_output_system(frames, crs)
    lattice = frames.to_crs(_LATTICE_M)
    heights_m = lattice[:, 2] * source.height_unit_m
    lattice[:, 2] = heights_m + frames.get_geoid_height_m(_LATTICE_M)
    lattice = apply_transformer(create_transformer(source.crs, target.crs, frames.origin_lon_lat, "`crs`"), lattice)
    if not np.isfinite(lattice).all():
        raise SurveyError("`crs`", f"the survey is outside the domain of {target.crs.name}", "choose another")
    output = replace(frames, crs_wkt=to_wkt(target.crs), datum_shift=None)
    if not _has_same_vertical_datum(source, target):
        if frames.height_source and not source.vertical and geoid_height_m is None:
            cause = f"the survey's heights are {frames.height_source}, which may or may not be ellipsoidal"
            remedy = "give `geoid_height`, the survey's height of the new zero (0 if they already refer to it)"
            raise SurveyError("`crs`", cause, remedy)
        output = replace(output, geoid=_fit_geoid_to_grid(target, lattice), height_source=None)
        # A given geoid height refers to the source's ellipsoid, a grid's to the target's.
        if geoid_height_m is not None and not source.vertical:
            output = set_geoid_height(output, geoid_height_m)
        else:
            heights_m = lattice[:, 2]
        for side in (frames, output):
            if not side.has_ellipsoidal_heights:
                raise MissingGeoidError.from_vertical_crs("`crs`", side.system.vertical)
        heights_m = heights_m - output.get_geoid_height_m(_LATTICE_M)
    elif not source.vertical and source.plan.datum != target.plan.datum:
        output = replace(output, height_source=frames.height_datum)
    lattice[:, 2] = heights_m / target.height_unit_m
    output = replace(output, origin=tuple(lattice[len(lattice) // 2].tolist()))
    datum_shift = np.vstack([_fit_affine(output.from_crs(lattice), _LATTICE_M), [0, 0, 0, 1]])
    return replace(output, datum_shift=tuple(map(tuple, datum_shift.tolist())))


def set_output_crs(survey: Survey, crs: CRS | None, geoid_height_m: float | None = None) -> Survey:
    """Call this last: every input in the survey's original CRS must already have been read."""
    source, output = survey.frames, reproject_frames(survey.frames, crs, geoid_height_m)
    geoid_origins = [frames.geoid.origin for frames in (source, output) if frames.geoid]
    if geoid_height_m is not None and GeoidOrigin.GIVEN not in geoid_origins:
        raise SurveyError("`geoid_height`", "no CRS has heights above a geoid", "give `crs` as in EPSG:25833+5773")
    if output.system.crs == source.system.crs:
        return survey
    note = f"The output is in {output.system.crs.name}; heights: {output.height_datum}"
    if output.geoid and output.geoid != source.geoid:
        note += f", whose zero lies {output.geoid.height_m:.3f} m above the ellipsoid, from {output.geoid.source}"
    accuracy_m = create_transformer(source.system.crs, output.system.crs, source.origin_lon_lat, "`crs`").accuracy
    note += f". The datum transformation is accurate to {accuracy_m:g} m." if accuracy_m > 0 else "."
    return replace(survey, frames=output).add_notes(note)
