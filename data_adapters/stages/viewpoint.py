"""Classifying a survey's cameras as in the air or under water, from its files and photos."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_adapters.photos import decoding, exif, images
from data_adapters.stages.inputs import Viewpoint
from water_core.arrays import Float64
from water_core.depth_files import load_points
from water_core.errors import SurveyError
from water_core.survey import Survey
from water_sfm.dive.feature_poses import triangulate_features
from water_sfm.dive.georeferencing import is_upright
from water_sfm.dive.scene import iterate_visible_points

_SAMPLED_PHOTO_COUNT = 8
_WEAK_CAST, _STRONG_CAST, _FULL_CAST = 0.12, 0.45, 0.9
"""Fractions of pixels with attenuated red. It is low near a pale bed, and may be 1 for shallows seen from the air."""
_MAX_UNDERWATER_RANGE_M = 12.0  # No bed is mapped through more water.
_DOWNWARD_SINE, _STEEP_SINE = 0.25, 0.8  # Of the angle by which the cameras look below the horizon, on average.
_CAST_REASON = "the photos have a blue-green cast"


class ViewpointEstimate(NamedTuple):
    viewpoint: Viewpoint | None
    """None if only a search for the water surface can decide."""
    reason: str | None = None
    """None if the evidence is conclusive."""

    @property
    def notes(self) -> list[str]:
        location, other = ("in the air", "water") if self.viewpoint == "air" else ("under water", "air")
        note = f"The cameras are taken to be {location}, since {self.reason}; `viewpoint={other}` overrides this."
        return [note] if self.reason else []


NO_SURFACE = ViewpointEstimate("water", f"{_CAST_REASON} and show no surface")


def _sample_paths(paths: list[Path]) -> list[Path]:
    return paths[:: len(paths) // _SAMPLED_PHOTO_COUNT + 1]


def _measure_colour_cast(paths: list[Path]) -> float:
    """The lower quartile, over a sample of photos, of the fraction of pixels with red below green and about blue."""
    fractions = []
    for path in _sample_paths(paths):
        with decoding.open_image(path) as image:
            image.draft("RGB", (64, 64))
            red, green, blue = np.asarray(image.convert("RGB").resize((32, 32)), np.float32).T
        fractions.append(np.mean((red < 0.93 * green) & (red < 1.1 * blue)))
    return float(np.quantile(fractions or [0], 0.25))


def _triangulate_photo_subset(survey: Survey) -> tuple[Survey, Float64]:
    """Five neighbouring photos, and any points [n, 3] that they share."""
    centres_m = survey.local_from_cameras[:, :3, 3]
    distances_m = np.linalg.norm(centres_m - centres_m[len(centres_m) // 2], axis=1)
    subset = survey.select_photos(sorted(np.argsort(distances_m)[:5]))
    points = triangulate_features(replace(subset, underwater=True), images)
    return subset, points.positions_m if points else np.empty((0, 3))


def _is_facing_flat_ground(survey: Survey, ground_m: Float64) -> bool:
    depth_ratios = [np.divide(*np.quantile(xyz[:, 2], [0.9, 0.1])) for xyz in iterate_visible_points(survey, ground_m)]
    return bool(depth_ratios and np.median(depth_ratios) < 1.3)


def _create_ambiguity_error(error_source: Path) -> SurveyError:
    cause = "a drone or a diver may have taken these photos of flat ground, and nothing says which"
    return SurveyError(error_source, cause, "give `viewpoint=water`, or georeference a flight")


def _classify_by_poses(survey: Survey, ground_m: Float64 | None, cast: float, error_source: Path) -> ViewpointEstimate:
    is_georeferenced = survey.frames.system.is_georeferenced
    has_z_up = is_georeferenced or is_upright(survey)
    if cast < (_WEAK_CAST if has_z_up else _STRONG_CAST):
        return ViewpointEstimate("air", None if is_georeferenced else "they look down and the photos have no cast")
    depression_sine = -survey.local_from_cameras[:, 2, 2].mean()
    if ground_m is None:
        survey, ground_m = _triangulate_photo_subset(survey)
    if not has_z_up and _is_facing_flat_ground(survey, ground_m):
        raise _create_ambiguity_error(error_source)
    range_m = np.median([np.quantile(xyz[:, 2], 0.25) for xyz in iterate_visible_points(survey, ground_m)] or np.nan)
    suggests_air = is_georeferenced or cast < _STRONG_CAST
    is_far = range_m > _MAX_UNDERWATER_RANGE_M or (np.isnan(range_m) and suggests_air)
    if is_far and depression_sine > (_DOWNWARD_SINE if suggests_air else _STEEP_SINE):
        return ViewpointEstimate("air", "they look down, and not from near the ground")
    if depression_sine > (_DOWNWARD_SINE if is_far else _STEEP_SINE):
        return ViewpointEstimate(None)
    return ViewpointEstimate("water", f"{_CAST_REASON} and the cameras do not look down as a drone's do")


def classify_viewpoint(
    paths: list[Path], posed: Survey | None, ground_m: Float64 | None, error_source: Path, has_dive_options: bool
) -> ViewpointEstimate:
    """For a survey whose options and masks do not decide. `posed` and `ground_m` [n, 3] are the camera file's."""
    metadata = list(map(exif.read_metadata, _sample_paths(paths)))
    if any(tags.relative_altitude_m is not None or tags.rtk_fixed is not None for tags in metadata):
        return ViewpointEstimate("air")
    has_cast = (cast := _measure_colour_cast(paths)) > _STRONG_CAST
    if any(tags.lon_lat_height for tags in metadata):
        return ViewpointEstimate("air", "the photos record GNSS positions" if has_cast else None)
    if posed:
        return _classify_by_poses(posed, ground_m, cast, error_source)
    if has_cast or has_dive_options:
        return ViewpointEstimate("water", f"{_CAST_REASON + ' and' if has_cast else 'the photos'} record no position")
    return ViewpointEstimate("air")  # Refused later as a flight without positions, with `viewpoint` as a remedy.


def confirm_dive(survey: Survey, error_source: Path) -> None:
    """Refuse a presumed dive whose estimated poses would equally fit a flight along a shore."""
    assert survey.points is not None
    is_flat = _is_facing_flat_ground(survey, load_points(survey.points).positions_m)
    if is_flat and _measure_colour_cast([photo.image for photo in survey.photos if photo.image]) < _FULL_CAST:
        raise _create_ambiguity_error(error_source)
