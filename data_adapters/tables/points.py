"""Tables of surveyed points: control, check and water points."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from pyproj import CRS

from data_adapters.photos.names import NameIndex
from data_adapters.tables.columns import find_columns, join_photo_name
from data_adapters.tables.delimited import Row, parse_coordinate, parse_number, parse_unit_m, read_table
from water_core.arrays import Float64
from water_core.crs import (
    CoordinateSystem,
    find_crs_by_name,
    get_plan_crs,
    get_vertical_crs,
    has_height_axis,
    parse_crs,
)
from water_core.errors import SurveyError
from water_core.frames import Frames
from water_core.reproject import convert_to_local, create_frames
from water_core.survey import Marker, Observation, Survey
from water_sfm.markers import triangulate_control_points

_CRS_IN_LINE = re.compile(
    r"(?:COMPD_CS|PROJCS|GEOGCS|LOCAL_CS|COMPOUNDCRS|PROJCRS|GEOGCRS|BOUNDCRS)\[.*\]|\+(?:proj|init)=.*\w"
    r"|EPSG[ :]*\d+(?:\s*\+\s*(?:EPSG:)?\d+)?|WGS ?84[ /]+UTM (?:zone )?\d+ ?[NS]\b",
    re.IGNORECASE,
)
_SUMMARY_LABEL = re.compile(r"(total|sum|mean|average|median|min|max|minimum|maximum)( error)?:?", re.IGNORECASE)
_SAME_DATUM_TOLERANCE_M = 10.0
_TYPICAL_DISTANCE_M, _MAX_DISTANCE_M = 100.0, 5000.0
"""Of a point from the cameras' bounding box."""


def _compute_distances_to_cameras_m(survey: Survey, points_m: Float64) -> Float64:
    """The plan distance from the cameras' bounding box, [n]."""
    cameras_m = survey.local_from_cameras[:, :2, 3] if survey.photos else np.zeros((1, 2))
    offsets_m = np.maximum(cameras_m.min(0) - points_m[:, :2], points_m[:, :2] - cameras_m.max(0)).clip(0)
    return np.nan_to_num(np.hypot(*offsets_m.T), nan=np.inf)


class PointTable:
    """`roles` is always the roles, in `columns`, of two plan coordinates and a height or depth."""

    def __init__(
        self, path: Path, surface: str | None = None, crs: CRS | None = None, level: float | None = None
    ) -> None:
        """`surface` selects among heights, `crs` is the table's, and depths start at the survey's height `level`."""
        table = read_table(path, lambda row: sum(parse_coordinate(c) is not None for c in row) >= 3, "x, y and z")
        self.path, self.table, self.columns, self.level = path, table, find_columns(table, surface), level
        if "image" in self.columns and table.separator == " ":
            self.table = replace(table, rows=tuple(map(join_photo_name, table.rows)))
        self.crs_name = self.columns.get_cell(table.rows[0], "crs")
        self._rover_unit_m = parse_unit_m(self.crs_name.split(" + ")[-1].partition("(")[2])
        matches = (_CRS_IN_LINE.search(line.replace('""', '"').replace("\t", " ")) for line in table.preamble)
        declared = next((parse_crs(match[0], path) for match in matches if match), None) or find_crs_by_name(
            self.crs_name
        )
        if crs and declared and declared not in (crs, get_plan_crs(crs)):
            raise SurveyError(path, f"declares {declared.name}, not {crs.name}", "omit `reference_crs`")
        self.declared_crs = crs or declared
        if "depth" in self.columns and CoordinateSystem(self.declared_crs).height_unit_m < 0:  # Its axis points down.
            self.columns.indices["height"] = self.columns.indices.pop("depth")

    def parse_positions(self, roles: tuple[str, ...]) -> tuple[list[Row], Float64]:
        """The rows that give a position, and those positions as written, [n, 3]."""
        rows, positions = [], []
        header, indices = self.columns.header, [self.columns.indices[role] for role in roles]
        for row in (row for row in self.table.rows if not _SUMMARY_LABEL.fullmatch(row[0])):
            cells = [row[index] for index in indices]
            position = [parse_coordinate(cell) for cell in cells]
            if "image" in self.columns and cells[2].lower() == "nan":  # OpenDroneMap's unknown height.
                position[2] = np.nan
            is_blank = not any(cells) and len(row.cells) > max(indices)
            if None not in position:
                if header and parse_number(row[len(header.cells)]) is not None:
                    raise self.table.create_error(row, "has more values than there are headings", "head every column")
                rows.append(row)
                positions.append(position)
            # A row that passes this test is a note, a repeated header, or a point that was not surveyed.
            elif position != [None] * 3 or (not is_blank and len(re.findall(r"\d[.,]\d", " ".join(row.cells))) > 1):
                axis = position.index(None)
                raise self.table.create_error(row, f"{cells[axis]!r} is not a number for {roles[axis]}")
        if np.isnan(np.array(positions, np.float64).reshape(-1, 3)[:, 2]).all():
            raise SurveyError(self.path, f"has no values for {', '.join(roles)}", "fill or remove those columns")
        return rows, np.array(positions, np.float64)

    def _infer_crs(self, roles: tuple[str, ...], positions: Float64, frames: Frames) -> CRS:
        is_local = self.crs_name and not frames.system.is_georeferenced  # The survey uses a rover's grid unnamed.
        crs = frames.system.plan if is_local else self.declared_crs or frames.system.plan
        plan = get_plan_crs(crs)
        are_angles = roles[0] == "lon" or (not self.declared_crs and np.median(np.abs(positions[:, :2])) <= 180)
        if roles[0] == "lon" and plan.geodetic_crs is None:
            raise SurveyError(self.path, "has longitudes, but the survey is not georeferenced", "give x and y")
        if are_angles and plan.geodetic_crs and not plan.is_geographic:
            crs = plan = get_plan_crs(plan.geodetic_crs)
        if roles[2] == "depth" or (
            roles[2] == "height" and "ellipsoidal" in self.columns and not frames.system.vertical
        ):
            return plan  # These heights are on the survey's datum.
        return plan.to_3d() if roles[2] == "ellipsoidal" and plan.geodetic_crs else crs

    def _compute_height_offset(self, role: str, reference_height: float) -> float:
        """The distance of a column's median from `reference_height`; infinite for an absent column."""
        heights = (parse_number(self.columns.get_cell(row, role)) for row in self.table.rows)
        return float(abs(np.median([height for height in heights if height is not None] or np.inf) - reference_height))

    def _select_height_role(self, survey: Survey) -> str:
        """The height column that is on the survey's datum, or can be converted to it."""
        frames, columns, declared_crs = survey.frames, self.columns, self.declared_crs
        if "height" not in columns:
            if "ellipsoidal" in columns or self.level is not None:
                return "ellipsoidal" if "ellipsoidal" in columns else "depth"
            cause = f"no column is headed as a height, and {columns.get_heading('depth')!r} is relative to the water"
            raise SurveyError(self.path, cause, "add a column 'water level', or to assess give `water_level`")
        if frames.system.vertical or not frames.system.is_georeferenced:
            return "height"
        is_convertible = not columns.is_orthometric or (declared_crs and get_vertical_crs(declared_crs))
        if "ellipsoidal" not in columns and is_convertible:
            return "height"
        # Orthometric control is often entered in a CRS with ellipsoidal heights. The survey's markers reveal that.
        if markers_m := [marker.position_m for marker in survey.markers if marker.position_m is not None]:
            marker_height = np.median(frames.to_crs(np.array(markers_m))[:, 2])
            max_offset = min(self._compute_height_offset("ellipsoidal", marker_height), _SAME_DATUM_TOLERANCE_M)
            if self._compute_height_offset("height", marker_height) < max_offset:
                return "height"
        if "ellipsoidal" in columns:
            return "ellipsoidal"
        if frames.height_source or not survey.photos:
            return "height"
        cause = f"{columns.get_heading('height')!r} is above sea level, but the survey's heights are ellipsoidal"
        raise SurveyError(self.path, cause, "give ellipsoidal heights, or name the CRS as in EPSG:25833+5773 on line 1")

    def _find_unit_m(self, role: str, row: Row) -> float | None:
        quantity = {"height": "height", "ellipsoidal": "height", "depth": "depth"}.get(role, "plan")
        return self.table.find_unit_m(self.columns.header, row, self.columns.indices[role], quantity)

    def _find_height_unit_m(self, roles: tuple[str, ...], row: Row, frames: Frames) -> float:
        """Negative for an axis that points down. A rover writes all heights in one unit."""
        unit_m = (CoordinateSystem(self.declared_crs) if self.declared_crs else frames.system).height_unit_m
        if roles[2] == "ellipsoidal":
            unit_m = 1.0 if roles[0] == "lon" and not self.declared_crs else abs(unit_m)
            unit_m = parse_unit_m(self.columns.get_heading("height")) or unit_m
        stated_m = self._find_unit_m(roles[2], row) or self._rover_unit_m or abs(unit_m)
        sign = -1 if self.declared_crs and unit_m < 0 else 1
        return sign * stated_m if abs(stated_m / abs(unit_m) - 1) > 1e-5 else unit_m

    def _parse_local_points(self, plan_roles: tuple[str, str], survey: Survey) -> tuple[list[Row], Float64]:
        """Rows and their local positions; an unknown height is NaN. The survey's extent determines the axis order."""
        frames, roles = survey.frames, (*plan_roles, self._select_height_role(survey))
        rows, positions = self.parse_positions(roles)
        system = CoordinateSystem(crs := self._infer_crs(roles, positions, frames))
        for axis in () if system.plan.is_geographic else (0, 1):
            factor = (self._find_unit_m(roles[axis], rows[0]) or system.plan_unit_m) / system.plan_unit_m
            # "ft" is written for both kinds of foot, and their 2 ppm would move a state-plane point by metres.
            positions[:, axis] *= factor if abs(factor - 1) > 1e-5 else 1
        positions[:, 2] *= self._find_height_unit_m(roles, rows[0], frames) / system.height_unit_m
        if roles[2] == "depth" and self.level is not None:
            positions[:, 2] = self.level * frames.system.height_unit_m / system.height_unit_m
        both_orders = np.nan_to_num(np.vstack([positions, positions[:, [1, 0, 2]]]))
        points_m, swapped_m = np.split(convert_to_local(frames, crs, both_orders, self.path), 2)
        distances_m, swapped_distances_m = (_compute_distances_to_cameras_m(survey, p) for p in (points_m, swapped_m))
        median_m, swapped_median_m = np.sort([distances_m, swapped_distances_m])[:, len(rows) // 2]
        if median_m > _TYPICAL_DISTANCE_M and swapped_median_m < min(median_m / 4, _MAX_DISTANCE_M):
            if plan_roles != ("x", "y"):
                headings = " and ".join(repr(self.columns.get_heading(role)) for role in plan_roles)
                raise SurveyError(self.path, f"{headings} fit the survey only if swapped", "exchange the two headings")
            points_m, distances_m = swapped_m, swapped_distances_m
        if distances_m.max() > _MAX_DISTANCE_M:
            index = np.argmax(distances_m > _MAX_DISTANCE_M)
            distance = f"{distances_m[index] / 1000:,.0f} km from" if np.isfinite(distances_m[index]) else "far outside"
            cause = f"({positions[index, 0]:.10g}, {positions[index, 1]:.10g}) in {crs.name} lies {distance} the survey"
            remedy = "correct it, or name the table's CRS on line 1, as in EPSG:25833"
            raise self.table.create_error(rows[index], cause, remedy)
        points_m[np.isnan(positions[:, 2]), 2] = np.nan
        if "depth" in self.columns:  # Soundings are under water, so most have the sign that means down.
            depths = self.parse_positions(roles := (*plan_roles, "depth"))[1][:, 2]
            points_m[:, 2] -= depths * np.copysign(self._find_height_unit_m(roles, rows[0], frames), np.median(depths))
        return rows, points_m

    def _parse_sigmas_m(self, row: Row) -> Float64 | None:
        def parse_sigma_m(*axes: str) -> float | None:
            for role in [*(f"sigma {axis}" for axis in axes), "sigma"]:
                if role in self.columns and (sigma := parse_number(self.columns.get_cell(row, role))) and sigma > 0:
                    return sigma * (parse_unit_m(self.columns.get_heading(role)) or self._rover_unit_m or 1.0)
            return None

        if "/" in (cell := self.columns.get_cell(row, "sigma")):  # Metashape: plan/height or x/y/z.
            sigmas_m = [parse_number(cell.split("/")[index]) for index in (0, -2, -1)]
        else:
            sigmas_m = [parse_sigma_m("east", "x", "lon"), parse_sigma_m("north", "y", "lat"), parse_sigma_m("height")]
        return np.array(sigmas_m, np.float64) if all(sigmas_m) else None

    def _parse_observations(self, row: Row, survey: Survey, photo_names: NameIndex) -> tuple[Observation, ...]:
        """Empty if the row's photo is not in `survey`."""
        photo_indices = photo_names.find_matches(name := self.columns.get_cell(row, "image"))
        u, v = (parse_number(self.columns.get_cell(row, role)) for role in "uv")
        if u is None or v is None:
            raise self.table.create_error(row, "has no pixel position")
        if len(photo_indices) > 1:
            raise self.table.create_error(row, f"{len(photo_indices)} photos are called {name!r}", "add its directory")
        for lens in (survey.lenses[survey.photos[index].lens_index] for index in photo_indices):
            if not (-1 <= u <= lens.width and -1 <= v <= lens.height):
                cause = f"pixel ({u:g}, {v:g}) is outside a photo of {lens.width} x {lens.height}"
                raise self.table.create_error(row, cause, "give pixels at the calibrated image size")
        # OpenDroneMap's pixel origin is the centre of the first pixel.
        return tuple(Observation(index, u + 0.5, v + 0.5) for index in photo_indices)

    def _check_gcp_height_unit(self, markers: tuple[Marker, ...], survey: Survey) -> None:
        """Under a CRS in feet, GCP lists have heights in feet or in metres. Refuse feet if the photos show metres."""
        crs, frames = self.declared_crs, survey.frames
        unit_m = CoordinateSystem(crs).height_unit_m
        if crs is None or unit_m == 1 or has_height_axis(crs) or self._find_unit_m("height", self.table.rows[0]):
            return
        is_posed = survey.photos and survey.local_from_cameras[:, :3, 3].any()
        if is_posed and (pairs_m := np.array(triangulate_control_points(survey, markers))).size:
            triangulated_m, stated_m = frames.to_crs(pairs_m)[..., 2] * frames.system.height_unit_m
            if 2 * np.median(np.abs(stated_m / unit_m - triangulated_m)) < np.median(np.abs(stated_m - triangulated_m)):
                cause = f"{crs.name} implies heights in feet, but they fit the photos in metres"
                raise SurveyError(
                    self.path, cause, "add the line '# Heights in metres' or '# Heights in feet' below the CRS"
                )

    def parse_markers(self, survey: Survey) -> tuple[Marker, ...]:
        errors = []
        # A GNSS rover lists both grid and geographic coordinates, and its grid may not be the survey's.
        for plan_roles in self.columns.plan_roles:
            try:
                return self._create_markers(plan_roles, survey)
            except SurveyError as error:
                errors.append(error)
        raise errors[0]

    def _create_markers(self, plan_roles: tuple[str, str], survey: Survey) -> tuple[Marker, ...]:
        get_cell, has_observations = self.columns.get_cell, "image" in self.columns
        has_sigmas = any(role.startswith("sigma") for role in self.columns.indices)
        photo_names = NameIndex(photo.name for photo in survey.photos)
        markers: dict[object, Marker] = {}
        for row, point_m in zip(*self._parse_local_points(plan_roles, survey), strict=True):
            # OpenDroneMap repeats a point on one line per observation.
            key = point_m.round(4).tobytes() if has_observations else row.line_number
            name = get_cell(row, "name") or f"point {len(markers) + 1}"
            is_check = get_cell(row, "enabled").lower() in ("0", "false", "no")
            is_check |= "check" in get_cell(row, "kind").lower() or (has_observations and name[:4].upper() == "CHK-")
            sigma_m = self._parse_sigmas_m(row) if has_sigmas else None
            marker = markers.setdefault(key, Marker(name, None if np.isnan(point_m[2]) else point_m, sigma_m, is_check))
            if has_observations:
                observations = marker.observations + self._parse_observations(row, survey, photo_names)
                markers[key] = replace(marker, observations=observations)
        if has_observations:
            self._check_gcp_height_unit(tuple(markers.values()), survey)
        return tuple(markers.values())


def read_control_frames(path: Path, crs: CRS | None = None) -> Frames:
    """A local frame at a table's median point, for cameras that have none. `crs` applies if the table names none."""
    table = PointTable(path)
    plan_roles = table.columns.plan_roles[0]
    height_role = next(role for role in ("height", "ellipsoidal", "depth") if role in table.columns)
    _, positions = table.parse_positions((*plan_roles, height_role))
    default_crs = CRS("EPSG:4326") if plan_roles[0] == "lon" else crs
    return create_frames(table.declared_crs or default_crs, np.nanmedian(positions, 0), path)
