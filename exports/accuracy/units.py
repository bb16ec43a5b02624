"""The units and vertical CRS that LAS and GeoTIFF files declare apart from their horizontal CRS."""

import re
from contextlib import suppress
from math import isclose
from pathlib import Path

import laspy
from pyproj import CRS
from pyproj.crs import CompoundCRS
from pyproj.database import get_units_map
from pyproj.exceptions import CRSError

from water_core.crs import get_plan_crs, get_vertical_crs, has_height_axis
from water_core.errors import SurveyError

_PLAN_UNIT_KEY, _VERTICAL_CRS_KEY, _HEIGHT_UNIT_KEY = 3076, 4096, 4099
_UNIT_TOLERANCE = 1e-5
"""Relative. Writers confuse the international and the US survey foot, so the CRS decides between those."""


def _find_unit_m(code_or_name: object) -> float | None:
    """The length of an EPSG unit. None if it is unknown."""
    key = str(code_or_name).strip().lower().replace("feet", "foot")
    key = re.sub(r"^(us.*f(oo)?t|f(oo)?t.?us)$", "us-ft", re.sub(r"met(er|re)s?$", "metre", key))
    units = get_units_map("EPSG", "linear").values()
    return next((unit.conv_factor for unit in units if key in (unit.code, unit.name, unit.proj_short_name)), None)


def _set_axis_unit(crs: CRS, unit_m: float | None) -> CRS:
    if unit_m is None or isclose(unit_m, crs.axis_info[0].unit_conversion_factor, rel_tol=_UNIT_TOLERANCE):
        return crs
    projjson: dict = crs.to_json_dict() | {"name": f"{crs.name} in units of {unit_m:.7g} m"}
    for axis in projjson["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": f"{unit_m:.7g} m", "conversion_factor": unit_m}
    return CRS.from_json_dict({key: value for key, value in projjson.items() if key != "id"})


def parse_las_crs(header: laspy.LasHeader) -> tuple[CRS | None, float | None]:
    """The CRS, and the height unit in metres if a GeoKey gives it. laspy reads only the horizontal CRS's key."""
    crs = header.parse_crs()
    if crs and has_height_axis(crs):
        return crs, None
    keys = {key.id: key.value_offset for record in header.vlrs.get("GeoKeyDirectoryVlr") for key in record.geo_keys}
    if crs and crs.is_projected and not header.vlrs.get("WktCoordinateSystemVlr"):
        crs = _set_axis_unit(crs, _find_unit_m(keys.get(_PLAN_UNIT_KEY)))
    unit_m = _find_unit_m(keys.get(_HEIGHT_UNIT_KEY))
    with suppress(CRSError):  # GeoTIFF 1.0 also has codes for user-defined systems, datums and ellipsoids.
        if (vertical := CRS.from_epsg(keys.get(_VERTICAL_CRS_KEY, 0))).is_vertical:
            vertical = _set_axis_unit(vertical, unit_m)
            crs = crs and CRS(CompoundCRS(f"{crs.name} + {vertical.name}", [crs, vertical]).to_wkt())
            unit_m = vertical.axis_info[0].unit_conversion_factor
    return crs, unit_m


def parse_dem_crs(wkt: str | None, band_unit: str | None, path: Path) -> tuple[CRS | None, float | None]:
    """As `parse_las_crs`. GDAL reports a height unit without a datum as a vertical CRS on an unknown one."""
    crs, unit_m = CRS(wkt) if wkt else None, _find_unit_m(band_unit)
    if crs is None or (vertical := get_vertical_crs(crs)) is None:
        return crs, unit_m
    axis = vertical.axis_info[0]
    if not vertical.datum or vertical.datum.name.lower() == "unknown":
        return get_plan_crs(crs), unit_m or axis.unit_conversion_factor
    if unit_m and not isclose(unit_m, axis.unit_conversion_factor, rel_tol=_UNIT_TOLERANCE):
        cause = f"its band's unit is {band_unit}, but that of {vertical.name} is {axis.unit_name}"
        raise SurveyError(path, cause, "correct the wrong one, with gdal_edit's -units or -a_srs")
    return crs, None
