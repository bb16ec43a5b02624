"""Coordinate reference systems through PROJ: their horizontal and vertical parts, and transformations between them.

Coordinates are always (east or longitude, north or latitude, height), whatever axis order the CRS declares.
"""

import re
import warnings
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pyproj import CRS, Transformer
from pyproj.crs import CompoundCRS, ProjectedCRS
from pyproj.crs.coordinate_operation import UTMConversion
from pyproj.exceptions import ProjError
from pyproj.transformer import AreaOfInterest, TransformerGroup

from water_core.arrays import Array, Float64
from water_core.errors import SurveyError

GNSS = "EPSG:4979"
"""WGS 84 longitude, latitude and ellipsoidal height."""
_UTM_NAME = re.compile(r"WGS[ -]?84[\s/]+UTM\s*(?:zone\s*)?(\d{1,2})\s*([NS])", re.IGNORECASE)
_PROJCS = re.compile(r'PROJCS\["([^"]*)".*?AUTHORITY\["EPSG","(\d+)"\]\](?=\s*(?:$|,\s*VERT_CS))', re.DOTALL)
_MAX_DATUM_ERROR_M = 0.5


def _replace_by_epsg_definition(projcs: re.Match[str]) -> str:
    """Some programs write projections that PROJ misreads. If a WKT's name matches its EPSG code, the code prevails."""
    with suppress(ProjError):
        if (epsg_crs := CRS.from_epsg(projcs[2])).name == projcs[1]:
            with suppress(ProjError):
                if get_plan_crs(CRS(projcs[0])).coordinate_operation == epsg_crs.coordinate_operation:
                    return projcs[0]
            return epsg_crs.to_wkt("WKT1_GDAL")
    return projcs[0]


def to_wkt(crs: CRS) -> str:
    """WKT1, which LAS requires, if it is lossless for `crs`; otherwise WKT2."""
    with suppress(ProjError):
        if CRS(wkt := crs.to_wkt("WKT1_GDAL")).equals(crs, ignore_axis_order=True):
            return wkt
    return crs.to_wkt()


def parse_crs(text: str, error_source: Path | str) -> CRS:
    """Accepts an EPSG code, WKT, a PROJ string, a CRS's name or OpenDroneMap's `WGS84 UTM 17N`."""
    text = " ".join(text.split())
    if (utm := _UTM_NAME.fullmatch(text)) and 1 <= int(utm[1]) <= 60:
        text = f"EPSG:{(32600 if utm[2] in 'Nn' else 32700) + int(utm[1])}"
    text = re.sub(r"^(?:EPSG[\s:]*)?(?=\d)", "EPSG:", text, flags=re.IGNORECASE)
    try:
        crs = CRS(_PROJCS.sub(_replace_by_epsg_definition, text))
    except ProjError as error:
        cause = f"{text[:60]!r} is not a known coordinate system"
        raise SurveyError(error_source, cause, "name one as in EPSG:25833, or EPSG:25833+5773 with heights") from error
    plan = get_plan_crs(crs)
    if not (plan.is_geographic or plan.is_projected or plan.is_engineering):
        cause = f"{crs.name} is geocentric here" if plan.is_geocentric else f"{crs.name} has no horizontal axes"
        raise SurveyError(error_source, cause, "use a projected or geographic CRS")
    # A PROJ string has no name. Without a datum it would match any CRS on its ellipsoid.
    is_anonymous = crs.name == "unknown" and not crs.is_bound and crs.datum and "unknown" not in crs.datum.name.lower()
    epsg_crs = CRS.from_epsg(code) if is_anonymous and (code := crs.to_epsg()) else crs
    return epsg_crs if epsg_crs.equals(crs, ignore_axis_order=True) else crs


def find_crs_by_name(name: str) -> CRS | None:
    """The projection, with any vertical CRS, of exactly this name or code: PROJ's own matching is approximate."""
    parts = []
    # A GNSS rover adds its geoid model to the registered name, as in NAVD88(GEOID18) height.
    for text in filter(None, re.sub(r"(?i) ?\(\w*geoid\w*\)", "", name).split(" + ")[:2]):
        with suppress(ProjError):
            if (crs := CRS(text)).name == text or re.fullmatch(r"(?i)(EPSG:)?[\d+]{4,}", text):
                parts.append(crs)
    if len(parts) == 2 and parts[1].is_vertical:
        parts = [CRS(CompoundCRS(name, parts).to_wkt())]
    return parts[0] if parts and parts[0].is_projected else None


def _list_components(crs: CRS) -> list[CRS]:
    if crs.is_bound and crs.source_crs:
        return _list_components(crs.source_crs)
    return [component for sub_crs in crs.sub_crs_list for component in _list_components(sub_crs)] or [crs]


def get_plan_crs(crs: CRS) -> CRS:
    return _list_components(crs)[0].to_2d()


def get_vertical_crs(crs: CRS) -> CRS | None:
    """The CRS of heights above a geoid or a tidal datum; None if heights are ellipsoidal or undeclared."""
    return next(iter(_list_components(crs)[1:]), None)


def format_crs(crs: CRS) -> str:
    """EPSG codes if every component has one; otherwise WKT."""
    codes = [component.to_epsg() for component in _list_components(crs)]
    return "EPSG:" + "+".join(map(str, codes)) if all(codes) else crs.to_wkt()


def has_height_axis(crs: CRS) -> bool:
    return len(crs.axis_info) > 2


def add_ellipsoidal_axis(crs: CRS) -> CRS:
    """Give a two-dimensional `crs` ellipsoidal heights, in its horizontal unit."""
    system = CoordinateSystem(crs)
    if system.has_height_axis or not system.is_georeferenced:
        return crs
    if system.plan_unit_m == 1:
        return crs.to_3d()
    projjson = crs.to_3d().to_json_dict()
    axes = projjson.get("source_crs", projjson)["coordinate_system"]["axis"]
    axes[2]["unit"] = axes[0]["unit"]
    return CRS.from_json_dict(projjson)


def apply_transformer(transformer: Transformer, points: Float64, direction: str = "FORWARD") -> Float64:
    """[..., 2] or [..., 3]; infinite where a point is outside the CRS's domain."""
    points = np.asarray(points, np.float64)
    columns = points.reshape(-1, points.shape[-1]).T
    # pyproj converts an array of one element to a scalar, which NumPy deprecates.
    axes = columns.tolist() if columns.shape[1] == 1 else columns
    return np.stack(transformer.transform(*axes, direction=direction), -1).reshape(points.shape)  # type: ignore[call-overload]


class CoordinateSystem:
    """A CRS and its Cartesian space: geocentric metres on its own datum, or a local system's axes in metres.

    `plan_unit_m` is 1 for a geographic CRS. `height_unit_m` is negative for an axis that points down.
    """

    def __init__(self, crs: CRS | str | None) -> None:
        self.crs = CRS.from_user_input(crs or 'LOCAL_CS["Local coordinates",UNIT["metre",1]]')
        self.plan, self.vertical = get_plan_crs(self.crs), get_vertical_crs(self.crs)
        self.is_georeferenced = not self.plan.is_engineering
        self.has_height_axis = has_height_axis(self.crs)
        axes = self.crs.axis_info
        # Undeclared heights are in the horizontal unit, as in surveying software.
        self.plan_unit_m = self.height_unit_m = 1.0 if self.plan.is_geographic else axes[0].unit_conversion_factor
        if self.has_height_axis:
            self.height_unit_m = axes[2].unit_conversion_factor * (-1 if axes[2].direction == "down" else 1)

    @cached_property
    def _geocentric_transformer(self) -> Transformer:
        # pyproj's GeocentricCRS cannot take a datum ensemble, such as WGS 84 or ETRS89.
        assert self.plan.geodetic_crs is not None
        datum = {key: value for key, value in self.plan.geodetic_crs.to_json_dict().items() if key.startswith("datum")}
        axes = [{"name": a, "abbreviation": a, "direction": f"geocentric{a}", "unit": "metre"} for a in "XYZ"]
        space = {"subtype": "Cartesian", "axis": axes}
        geocentric = {"type": "GeodeticCRS", "name": "geocentric", "coordinate_system": space} | datum
        return Transformer.from_crs(self.plan.to_3d(), CRS(geocentric), always_xy=True, allow_ballpark=False)

    def to_cartesian(self, points: Float64, geoid_m: Array = 0.0) -> Float64:
        """[..., 3]; `geoid_m` [...] is the ellipsoidal height of the CRS's zero height."""
        if not self.is_georeferenced:
            return points * np.array([self.plan_unit_m, self.plan_unit_m, self.height_unit_m])
        ellipsoidal = np.array(points, np.float64)
        ellipsoidal[..., 2] = ellipsoidal[..., 2] * self.height_unit_m + geoid_m
        return apply_transformer(self._geocentric_transformer, ellipsoidal)

    def from_cartesian(self, cartesian_m: Float64, geoid_m: Array = 0.0) -> Float64:
        if not self.is_georeferenced:
            return cartesian_m / np.array([self.plan_unit_m, self.plan_unit_m, self.height_unit_m])
        points = apply_transformer(self._geocentric_transformer, cartesian_m, "INVERSE")
        points[..., 2] = (points[..., 2] - geoid_m) / self.height_unit_m
        return points

    def to_lon_lat(self, xy: Float64) -> Float64:
        """Degrees from Greenwich on the CRS's own datum, [..., 2]."""
        geodetic = self.plan.geodetic_crs
        assert geodetic is not None and geodetic.prime_meridian is not None
        angles = apply_transformer(Transformer.from_crs(self.plan, geodetic, always_xy=True), xy)
        meridian_rad = geodetic.prime_meridian.longitude * float(geodetic.prime_meridian.unit_conversion_factor)
        return np.degrees(angles * geodetic.axis_info[0].unit_conversion_factor + [meridian_rad, 0])

    def is_in_area_of_use(self, lon: float, lat: float, margin_deg: float = 4.0) -> bool:
        """`margin_deg` admits a neighbouring zone, which is common practice, but not a wrong hemisphere."""
        if (area := self.plan.area_of_use or self.crs.area_of_use) is None:
            return bool(np.isfinite([lon, lat]).all())
        span_deg = (area.east - area.west) % 360 or 360
        is_in_lon_range = (lon - area.west + margin_deg) % 360 <= span_deg + 2 * margin_deg
        return bool(is_in_lon_range and area.south - margin_deg <= lat <= area.north + margin_deg)

    def sample_geoid_grid(self, xy: Float64) -> Float64 | None:
        """The ellipsoidal height, in metres, of the CRS's zero height at `xy` [n, 2]; None if PROJ lacks the grid."""
        if self.vertical is None or not len(xy):
            return np.zeros(len(xy))
        with suppress(ProjError):
            # With allow_ballpark, PROJ would return zero and raise nothing.
            target = self.plan.to_3d()
            transformer = Transformer.from_crs(self.crs, target, always_xy=True, allow_ballpark=False, only_best=True)
            heights_m = apply_transformer(transformer, np.column_stack([xy, np.zeros(len(xy))]))[:, 2]
            return heights_m if np.isfinite(heights_m).all() else None
        return None


get_coordinate_system = lru_cache(16)(CoordinateSystem)
"""Shares instances, because PROJ takes tens of milliseconds to create a geocentric transformer."""


def find_utm_crs(lon: float, lat: float, geodetic: CRS | None = None) -> CRS:
    """The UTM zone that contains (`lon`, `lat`), on the datum of `geodetic` or else WGS 84."""
    zone, hemisphere = int((lon + 180) // 6) % 60 + 1, "N" if lat >= 0 else "S"
    if geodetic is None or geodetic.name == "WGS 84":
        return CRS.from_epsg((32600 if lat >= 0 else 32700) + zone)
    name = f"{geodetic.name} / UTM zone {zone}{hemisphere}"
    crs = ProjectedCRS(UTMConversion(str(zone), hemisphere), name, geodetic_crs=geodetic)
    return CRS.from_epsg(code) if (code := crs.to_epsg()) else CRS(crs.to_wkt())


def _has_same_datum(source: CRS, target: CRS) -> bool:
    """A PROJ string with only an ellipsoid names no datum; it matches any datum on that ellipsoid."""
    assert source.datum and target.datum and source.ellipsoid and target.ellipsoid
    is_unnamed = any(datum.name.lower().startswith("unknown") for datum in (source.datum, target.datum))
    has_same_ellipsoid = abs(source.ellipsoid.semi_minor_metre - target.ellipsoid.semi_minor_metre) < 0.01
    return source.datum == target.datum or (is_unnamed and has_same_ellipsoid)


def create_transformer(
    source: CRS, target: CRS, lon_lat: Float64, error_source: Path | str, prefer_towgs84: bool = False
) -> Transformer:
    """Transforms plan coordinates and ellipsoidal metres near `lon_lat`, never by a ballpark datum shift.

    `prefer_towgs84` uses a WKT's own TOWGS84, as the software that wrote it did.
    """
    horizontal_parts = (next(iter(crs.sub_crs_list), crs) for crs in (source, target))
    bound = [crs.to_2d().to_3d() if crs.is_bound else None for crs in horizontal_parts]
    source, target = get_plan_crs(source).to_3d(), get_plan_crs(target).to_3d()
    if _has_same_datum(source, target):
        return Transformer.from_crs(source, target, always_xy=True)
    if any(crs and (prefer_towgs84 or "unknown" in crs.name.lower()) for crs in bound):
        return Transformer.from_crs(bound[0] or source, bound[1] or target, always_xy=True)
    area = AreaOfInterest(lon_lat[0], lon_lat[1], lon_lat[0], lon_lat[1])
    with warnings.catch_warnings(action="ignore"):  # pyproj warns of missing grids, which are checked below.
        group = TransformerGroup(source, target, always_xy=True, allow_ballpark=False, area_of_interest=area)
    for operation in group.unavailable_operations:
        if not group.transformers or 0 <= operation.accuracy < _MAX_DATUM_ERROR_M < group.transformers[0].accuracy:
            grid_names = ", ".join(grid.short_name for grid in operation.grids if not grid.available)
            cause = f"converting {source.name} to {target.name} needs the grid {grid_names}"
            raise SurveyError(error_source, cause, "install it with `pyproj sync --file NAME`")
    if not group.transformers:
        cause = f"no transformation from {source.name} to {target.name} is known at this location"
        raise SurveyError(error_source, cause, "use a coordinate system that covers the survey")
    return group.transformers[0]
