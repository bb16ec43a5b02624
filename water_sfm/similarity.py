"""Robust similarity transforms [4, 4], which georeference poses."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from water_core.arrays import Array, Float64
from water_core.errors import SurveyError
from water_core.frames import estimate_similarity, transform_points
from water_core.survey import Survey
from water_sfm.tracks import Mask

_MAX_TILT_SIGMA_RAD = np.radians(3.0)
_DOWN_SIGMA_RAD = 0.05  # The error of a vertical that is taken from the cameras' mean attitude.


def make_affine(linear: Array, translation: Array) -> Float64:
    return np.block([[linear, translation.reshape(3, 1)], [0, 0, 0, 1]])


def stack_vectors(vectors: Iterable[Float64 | None], missing: float = np.nan) -> Float64:
    return np.array([np.full(3, missing) if vector is None else vector for vector in vectors]).reshape(-1, 3)


def replace_poses(survey: Survey, poses: Float64) -> Survey:
    photos = (replace(photo, local_from_camera=pose) for photo, pose in zip(survey.photos, poses, strict=True))
    return replace(survey, photos=tuple(photos))


def transform_poses(survey: Survey, similarity: Float64) -> Survey:
    poses = similarity @ survey.local_from_cameras
    poses[:, :3, :3] /= np.cbrt(np.linalg.det(similarity[:3, :3]))
    return replace_poses(survey, poses)


def _fit_robust_similarity(source: Float64, target_m: Float64) -> tuple[Float64, Mask, Float64]:
    """By least median of squares, then least squares, on points [n, 3]. Also the inlier mask and inlier residuals."""

    def get_residuals_m(matrix: Float64) -> Float64:
        return np.linalg.norm(transform_points(matrix, source) - target_m, axis=1)

    is_inlier = np.ones(len(source), bool)
    matrix = estimate_similarity(source, target_m)
    if len(source) > 5:
        rng = np.random.default_rng(0)
        samples = (rng.choice(len(source), 4, replace=False) for _ in range(100))
        candidates = (estimate_similarity(source[sample], target_m[sample]) for sample in samples)
        matrix = min(candidates, key=lambda candidate: np.median(get_residuals_m(candidate)))
        for _ in range(2):
            is_inlier = get_residuals_m(matrix) <= np.maximum(5 * np.median(get_residuals_m(matrix)), 0.05)
            matrix = estimate_similarity(source[is_inlier], target_m[is_inlier])
    return matrix, is_inlier, get_residuals_m(matrix)[is_inlier]


def fit_similarity(source: Float64, target_m: Float64, error_source: Path, label: str) -> tuple[Float64, str]:
    """The similarity from `source` to `target_m` [n, 3], and a note on its residuals. `label` names the points."""
    matrix, is_inlier, residuals_m = _fit_robust_similarity(source, target_m)
    rms_m = float(np.sqrt(np.mean(residuals_m**2)))
    length_m, width_m, _ = np.linalg.svdvals(transform_points(matrix, source[is_inlier]) - target_m[is_inlier].mean(0))
    if np.linalg.norm(residuals_m) > 0.3 * length_m:
        cause = f"the {label} do not match the cameras ({rms_m:.1f} m RMS)"
        raise SurveyError(error_source, cause, "check their names and axes")
    if max(rms_m, 0.02) / np.sqrt(3) > _MAX_TILT_SIGMA_RAD * width_m:
        remedy = "give a gcp_list.txt with three or more points, each seen in two photos"
        raise SurveyError(error_source, f"the {label} lie too near one line to level the survey", remedy)
    return matrix, f"Georeferenced from {is_inlier.sum()} of {len(source)} {label}, {rms_m:.3f} m RMS."


def fit_poses_to_positions(poses: Float64, measured_m: Float64, down: Float64) -> Float64:
    """The similarity from poses [n, 4, 4] to their positions [n, 3], which are NaN where unknown.

    Collinear positions leave the roll undetermined; `down` [3], the approximate vertical in the poses' frame, sets it.
    """
    from scipy.spatial.transform import Rotation  # Deferred: reading a camera file does not need scipy.spatial.

    is_measured = np.isfinite(measured_m[:, 0])
    # A receiver without a signal repeats its last fix, and a majority of equal targets would fit a scale of zero.
    target_m, first_indices = np.unique(measured_m[is_measured], axis=0, return_index=True)
    source = poses[is_measured, :3, 3][first_indices]
    matrix, is_inlier, residuals_m = _fit_robust_similarity(source, target_m)
    source, target_m, scale = source[is_inlier], target_m[is_inlier], np.cbrt(np.linalg.det(matrix[:3, :3]))
    weights = np.append(np.full(len(source), max(np.median(residuals_m), 0.01)), _DOWN_SIGMA_RAD) ** -2.0
    source_vectors = np.vstack([scale * (source - source.mean(0)), down])
    rotation = Rotation.align_vectors(np.vstack([target_m - target_m.mean(0), [0, 0, -1]]), source_vectors, weights)[0]
    return make_affine(scale * rotation.as_matrix(), target_m.mean(0) - scale * rotation.apply(source.mean(0)))
