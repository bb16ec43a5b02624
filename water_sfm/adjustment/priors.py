"""The observations that georeference a block: camera positions and control points."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from water_core.arrays import Float64
from water_core.survey import Marker, MarkerError, Survey
from water_sfm.adjustment.block import GNSS_ROW, GNSS_SHIFT, Block, PositionPriors
from water_sfm.markers import make_marker_tracks
from water_sfm.similarity import stack_vectors
from water_sfm.tracks import Mask, Tracks, triangulate_tracks

_SURVEY_GRADE_M = 0.1  # Positions with less scatter come from RTK or PPK.
_INITIAL_SIGMA_M = 0.03
"""Tight, so that RTK positions can straighten a block. The tie points are stiff enough to reveal worse positions."""
_MIN_SIGMA_M, _CONTROL_SIGMA_M, _LEVER_ARM_SIGMA_M, _SHIFT_SIGMA_M = 0.005, 0.01, 0.3, 100.0


def _estimate_scatter_m(errors_m: Float64) -> Float64:
    """Robust sigmas [3] of the residuals [n, 3] of a seven-parameter fit."""
    plan_m, height_m = np.median(np.abs(errors_m[:, :2])), np.median(np.abs(errors_m[:, 2]))
    return 1.4826 * np.array([plan_m, plan_m, height_m]) / np.sqrt(max(1 - 7 / errors_m.size, 0.2))


def _get_usable_markers(survey: Survey) -> list[Marker]:
    return [m for m in survey.markers if m.position_m is not None and len({o.photo_index for o in m.observations}) > 1]


def make_antenna_priors(survey: Survey, poses_given: bool) -> PositionPriors:
    """Given poses may derive from control that their file omits, so GNSS, if precise, constrains only their shape."""
    centres_m = survey.local_from_cameras[:, :3, 3]
    measured_m = stack_vectors(photo.measured_m for photo in survey.photos)
    is_measured = np.isfinite(measured_m[:, 0])
    if poses_given:
        offsets_m = (measured_m - centres_m)[is_measured]
        if is_measured.mean() < 0.5 or _estimate_scatter_m(offsets_m - offsets_m.mean(0)).max() > 0.5:
            measured_m, is_measured = centres_m, np.ones(len(centres_m), bool)
        elif all(marker.is_check for marker in _get_usable_markers(survey)):
            measured_m = measured_m - offsets_m.mean(0)
    sigma_m = np.where(is_measured, _INITIAL_SIGMA_M, np.inf)[:, None].repeat(3, 1)
    return PositionPriors(np.where(is_measured[:, None], measured_m, centres_m), sigma_m)


def _assess_antennas(block: Block) -> tuple[Float64, Float64, bool]:
    """The stated sigmas [photos, 3], 0 if absent; the residuals' scatter [3]; and whether both imply consumer GNSS."""
    stated_m = stack_vectors((photo.measured_sigma_m for photo in block.initial_survey.photos), 0.0)
    scatter_m = _estimate_scatter_m(block.antenna_errors_m[np.isfinite(block.antennas.sigma_m[:, 0])])
    return stated_m, scatter_m, not (0 < np.median(stated_m) < _SURVEY_GRADE_M or max(scatter_m) <= _SURVEY_GRADE_M)


def has_only_consumer_gnss(block: Block, poses_given: bool) -> bool:
    """Return True if `block` has no given poses, no control points and no survey-grade GNSS positions."""
    stated_m, _, is_consumer = _assess_antennas(block)
    is_imprecise = bool(is_consumer or np.median(stated_m) > 10 * _SURVEY_GRADE_M)
    return is_imprecise and not poses_given and not block.is_control.any()


def reweight_antennas(block: Block) -> Block:
    """Weight each position by its stated sigma, or by the scatter of all where that is larger."""
    stated_m, scatter_m, is_consumer = _assess_antennas(block)
    scatter_m = np.maximum(scatter_m, _MIN_SIGMA_M)
    if is_consumer:
        scatter_m *= 3  # Its error is mostly slow drift, which the scatter omits and the block must not follow.
    elif np.median(stated_m) > 10 * _SURVEY_GRADE_M:
        stated_m *= 0  # Metashape states 10 m for every position by default.
    sigma_m = np.where(np.isfinite(block.antennas.sigma_m), np.maximum(stated_m, scatter_m), np.inf)
    return replace(block, antennas=block.antennas._replace(sigma_m=sigma_m))


def _triangulate_markers(block: Block, markers: list[Marker]) -> tuple[Tracks, Float64, Mask]:
    """Their tracks, their triangulated minus surveyed positions, and whether the nearest tie point is floodable."""
    tracks = make_marker_tracks(markers)
    nearest = KDTree(block.points_m[:, :2]).query(triangulate_tracks(block.survey, tracks)[0][:, :2])[1]
    points_m = triangulate_tracks(block.survey, tracks, block.water, block.is_floodable[nearest])[0]
    return tracks, points_m - stack_vectors(marker.position_m for marker in markers), block.is_floodable[nearest]


def add_control_points(block: Block) -> Block:
    """Add the control points to a block that has none, and free the GNSS offsets."""
    block = block.set_prior_sigma((GNSS_ROW, slice(2)), _LEVER_ARM_SIGMA_M)
    if not (markers := [marker for marker in _get_usable_markers(block.initial_survey) if not marker.is_check]):
        return block
    tracks, errors_m, is_floodable = _triangulate_markers(block, markers)
    # The control may be tens of metres from the GNSS, which is too far for Gauss-Newton steps.
    shift_m = -np.median(errors_m, 0)
    block = block.translate_scene(shift_m).set_offsets(GNSS_SHIFT, block.parameter_offsets[GNSS_SHIFT] - shift_m)
    surveyed_m = stack_vectors(marker.position_m for marker in markers)
    sigma_m = stack_vectors((marker.sigma_m for marker in markers), _CONTROL_SIGMA_M).clip(1e-3)
    control = PositionPriors(np.vstack([block.control.mean_m, surveyed_m]), np.vstack([block.control.sigma_m, sigma_m]))
    # A point starts at its surveyed position, so that a blunder shows in its observations and the loss ignores it.
    points_m = np.vstack([block.points_m, surveyed_m])
    block = block.set_points(block.tracks + tracks, points_m, np.append(block.is_floodable, is_floodable))
    return replace(block, control=control).set_prior_sigma(GNSS_SHIFT, _SHIFT_SIGMA_M)


def compute_marker_errors(block: Block) -> tuple[MarkerError, ...]:
    markers = _get_usable_markers(block.initial_survey)
    errors_m = _triangulate_markers(block, markers)[1].tolist() if markers else []
    return tuple(MarkerError(m.name, m.is_check, tuple(e)) for m, e in zip(markers, errors_m, strict=True))
