"""Inconsistencies within a survey that would silently make its map wrong."""

from pathlib import Path

import numpy as np

from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.survey import Survey
from water_sfm.markers import triangulate_marker

_DATUM_OFFSET_M = 5.0  # Refraction and ordinary errors stay well below this, and most geoid heights well above it.
_FOOT_M = 0.3048


def _diagnose_offset(survey: Survey, offset_m: float, stated_points_m: Float64) -> str:
    """The likely reason why `stated_points_m` [n, 3] lie `offset_m` above the heights that the photos give."""
    stated_m = float(np.median(survey.frames.to_crs(stated_points_m)[:, 2])) * survey.frames.system.height_unit_m
    if (geoid := survey.frames.geoid) and abs(abs(offset_m) - abs(geoid.height_m)) < 0.1 * abs(geoid.height_m):
        return f"the geoid lies {geoid.height_m:.1f} m above the ellipsoid, so one of the two is on the other datum"
    true_m = stated_m - offset_m
    if min(abs(stated_m * _FOOT_M - true_m), abs(true_m * _FOOT_M - stated_m)) < 0.02 * abs(offset_m):
        return "one of the two is probably in feet and the other in metres"
    if abs(offset_m) < 110:
        return "one of the two is probably above sea level and the other above the ellipsoid"
    return "they are probably measured from different zeros, such as the take-off point"


def _format_offset(offset_m: float) -> str:
    return f"{abs(offset_m):.1f} m {'above' if offset_m > 0 else 'below'}"


def check_marker_heights(survey: Survey, error_source: Path) -> None:
    """Refuse surveyed markers whose heights contradict the cameras'."""
    markers = [marker for marker in survey.markers if marker.position_m is not None]
    pairs = [(m.position_m, point_m) for m in markers if (point_m := triangulate_marker(survey, m)) is not None]
    remedy = "put both on one height datum"
    if pairs:
        surveyed_m, triangulated_m = np.array(pairs).transpose(1, 0, 2)
        offset_m = float(np.median((surveyed_m - triangulated_m)[:, 2]))
        flying_height_m = np.median(survey.local_from_cameras[:, 2, 3]) - np.median(triangulated_m[:, 2])
        # A focal length that is a few per cent off moves the ground by that fraction of the flying height.
        if abs(offset_m) > max(_DATUM_OFFSET_M, 0.1 * flying_height_m):
            cause = f"the markers lie {_format_offset(offset_m)} where the photos show them"
            raise SurveyError(error_source, f"{cause}: {_diagnose_offset(survey, offset_m, surveyed_m)}", remedy)
    elif markers and is_looking_down(survey):
        surveyed_m = np.array([marker.position_m for marker in markers])
        if (offset_m := float(np.median(surveyed_m[:, 2]) - survey.local_from_cameras[:, 2, 3].max())) > 0:
            reason = "their heights are probably on different datums or in different units"
            cause = f"the markers lie {_format_offset(offset_m)} the highest camera: {reason}"
            raise SurveyError(error_source, cause, remedy)


def get_gnss_height_notes(survey: Survey) -> list[str]:
    """An offset between recorded and aligned positions is only noted, since the adjustment estimates it."""
    if not (photos := [photo for photo in survey.photos if photo.measured_m is not None]):
        return []
    measured_m = np.array([photo.measured_m for photo in photos])
    offset_m = float(np.median(measured_m[:, 2] - [photo.local_from_camera[2, 3] for photo in photos]))
    if abs(offset_m) < 2 * _DATUM_OFFSET_M:
        return []
    reason = _diagnose_offset(survey, offset_m, measured_m)
    return [f"The recorded GNSS heights lie {_format_offset(offset_m)} the aligned cameras: {reason}."]


def get_ground_height_notes(survey: Survey, ground_z_m: float) -> list[str]:
    """An offset of the markers from `ground_z_m` is only noted, since cliffs or a high take-off point may cause it."""
    surveyed_m = np.array([m.position_m for m in survey.markers if m.position_m is not None and not m.observations])
    if not len(surveyed_m) or abs(offset_m := float(np.median(surveyed_m[:, 2]) - ground_z_m)) < 4 * _DATUM_OFFSET_M:
        return []
    reason = f"Unless the terrain explains it, {_diagnose_offset(survey, offset_m, surveyed_m)}"
    return [f"The markers lie {_format_offset(offset_m)} the ground or take-off point. {reason}."]


def is_looking_down(survey: Survey) -> bool:
    return bool(np.median(survey.local_from_cameras[:, 2, 2]) < -0.25)


def check_z_up(survey: Survey, error_source: Path) -> None:
    """Refraction needs the vertical. Without a CRS, only cameras that look along -z confirm it."""
    if not survey.frames.system.is_georeferenced and not is_looking_down(survey):
        remedy = "georeference it, by GNSS positions in the photos or a gcp_list.txt; a dive needs `viewpoint=water`"
        raise SurveyError(error_source, "its cameras do not look down, so its z axis is not up", remedy)


def check_aerial_survey(survey: Survey, error_source: Path) -> Survey:
    """Run the checks, and return the survey with their notes."""
    check_z_up(survey, error_source)
    check_marker_heights(survey, error_source)
    return survey.add_notes(*get_gnss_height_notes(survey))
