"""Triangulation of markers along straight rays."""

from collections.abc import Sequence

import numpy as np

from water_core.arrays import Float64
from water_core.camera import Camera
from water_core.survey import Marker, Survey
from water_sfm.tracks import Tracks, intersect_rays

_MIN_PARALLAX_RAD = np.radians(1.0)


def make_marker_tracks(markers: Sequence[Marker]) -> Tracks:
    rows = [(index, o.photo_index, o.u, o.v) for index, marker in enumerate(markers) for o in marker.observations]
    table = np.array(rows, np.float64).reshape(-1, 4)
    return Tracks(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2:])


def triangulate_marker(survey: Survey, marker: Marker) -> Float64 | None:
    """The local point [3] that best fits the marker's observations; None if their parallax is too small."""
    if len(marker.observations) < 2:
        return None
    tracks = make_marker_tracks([marker])
    origins_m, directions, *_ = Camera.from_survey(survey, tracks.photo_index).cast_rays(tracks.pixels)
    offsets_m = origins_m - origins_m[0]
    point_m, parallax_rad = intersect_rays(tracks.point_index, offsets_m, directions)
    if parallax_rad[0] < _MIN_PARALLAX_RAD:
        return None
    # Inverse squared ranges minimize angles, as reprojection errors do, and not distances.
    weights = 1 / (np.square(point_m - offsets_m).sum(1)[:, None, None] + 1e-12)
    return origins_m[0] + intersect_rays(tracks.point_index, offsets_m, directions, weights / weights.mean())[0][0]


def compute_reprojection_errors_px(survey: Survey, marker: Marker, point_m: Float64) -> list[float]:
    tracks = make_marker_tracks([marker])
    pixels = Camera.from_survey(survey, tracks.photo_index).project_points(point_m).pixels
    return np.linalg.norm(pixels - tracks.pixels, axis=1).tolist()


def triangulate_control_points(survey: Survey, markers: Sequence[Marker]) -> tuple[Float64, Float64]:
    """The triangulated and the surveyed positions, each [n, 3], of the control points that have both."""
    control = [marker for marker in markers if marker.position_m is not None and not marker.is_check]
    pairs = [(point_m, m.position_m) for m in control if (point_m := triangulate_marker(survey, m)) is not None]
    triangulated_m, surveyed_m = np.array(pairs, np.float64).reshape(-1, 2, 3).transpose(1, 0, 2)
    return triangulated_m, surveyed_m
