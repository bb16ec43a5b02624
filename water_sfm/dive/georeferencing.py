"""A dive's frame: its scale, its vertical, and the registration of refined poses to their camera file."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from water_core.arrays import Float64
from water_core.depth_files import PointCloud
from water_core.errors import SurveyError
from water_core.frames import Frames, transform_points
from water_core.survey import Survey
from water_sfm.dive.scene import compute_median_range_m, concatenate_points
from water_sfm.markers import triangulate_control_points
from water_sfm.similarity import fit_poses_to_positions, fit_similarity, make_affine, transform_poses

type Scene = tuple[Survey, PointCloud]
_NEIGHBOUR_COUNT, _MAX_RELATIVE_NOISE, _MAX_ROTATION_RAD = 10, 0.01, 0.5
_UNSCALED_RANGE = 3.0
"""With no scale, the ground is put this many units from the cameras, so that a unit is of the order of a metre."""


def transform_scene(survey: Survey, points: PointCloud, matrix: Float64) -> Scene:
    return transform_poses(survey, matrix), points._replace(positions_m=transform_points(matrix, points.positions_m))


def compute_camera_spread_m(survey: Survey) -> float:
    """The cameras' RMS distance from their centroid."""
    return float(np.sqrt(survey.local_from_cameras[:, :3, 3].var(0).sum()))


def scale_scene(survey: Survey, points: PointCloud, scale: float) -> Scene:
    """About the origin of the camera file's coordinates, or about the local origin if the survey is georeferenced."""
    if not survey.frames.system.is_georeferenced:
        x, y, z = survey.frames.origin
        survey = replace(survey, frames=replace(survey.frames, origin=(scale * x, scale * y, scale * z)))
    return transform_scene(survey, points, np.diag([scale, scale, scale, 1.0]))


def _estimate_coarse_up(poses: Float64) -> Float64:
    """Behind and above the cameras: within 45 degrees of up, whether they look ahead or down."""
    direction = -poses[:, :3, 1:3].sum((0, 2))
    return direction / np.linalg.norm(direction)


def is_upright(survey: Survey) -> bool:
    """False for a frame whose z is some camera's optical axis, as structure from motion leaves it."""
    return bool(_estimate_coarse_up(survey.local_from_cameras)[2] > 0)


def align_with_gravity(survey: Survey, points: PointCloud) -> Scene:
    """Rotate z to be perpendicular to the image rows, and to the principal axes of the cameras and of the points."""
    poses, coarse_up = survey.local_from_cameras, _estimate_coarse_up(survey.local_from_cameras)
    scatter = poses[:, :3, 0].T @ poses[:, :3, 0] / len(poses) + 0.02 * (np.eye(3) - np.outer(coarse_up, coarse_up))
    for positions_m, weight in ((poses[:, :3, 3], 0.1), (points.positions_m, 0.4)):
        distances_m = np.linalg.norm(positions_m - np.median(positions_m, 0), axis=1)
        covariance = np.cov(positions_m[distances_m <= 3 * np.median(distances_m)].T)
        scatter += weight * covariance / (np.trace(covariance) + 1e-30)
    up = np.linalg.eigh(scatter)[1][:, 0]
    rotation = Rotation.align_vectors([0, 0, 1], up * np.sign(up @ coarse_up))[0].as_matrix()
    return transform_scene(survey, points, make_affine(rotation, -rotation @ np.median(poses[:, :3, 3], 0)))


def normalize_frame(survey: Survey, points: PointCloud) -> Scene:
    """Drop any georeference, for a level frame with an arbitrary unit."""
    photos = tuple(replace(photo, measured_m=None) for photo in survey.photos)
    survey = replace(survey, frames=Frames(None, (0.0, 0.0, 0.0)), photos=photos, scaled=False)
    scale = _UNSCALED_RANGE / compute_median_range_m(survey, points.positions_m)
    return scale_scene(*align_with_gravity(survey, points), scale)


def set_georeferencing_sigmas(survey: Survey, residuals_m: Float64, spread_m: float) -> Survey:
    """From the `residuals_m` [n, 3] of a similarity fit to positions with the RMS radius `spread_m`."""
    if survey.alignment is None:
        return survey
    east_m, north_m, up_m = np.sqrt(np.mean(residuals_m**2, 0) / max(len(residuals_m) - 7 / 3, 0.5)).tolist()
    plan_m, scale_sigma = math.hypot(east_m, north_m), math.hypot(east_m, north_m, up_m) / math.sqrt(3) / spread_m
    alignment = replace(survey.alignment, plan_sigma_m=plan_m, height_sigma_m=up_m, depth_sigma=scale_sigma)
    return replace(survey, alignment=alignment)


def _make_similarity(parameters: Float64, centre_m: Float64) -> Float64:
    """From a rotation vector, a log scale and a translation, [7], about `centre_m`."""
    linear = np.exp(parameters[3]) * Rotation.from_rotvec(parameters[:3]).as_matrix()
    return make_affine(linear, centre_m + parameters[4:] - linear @ centre_m)


def _run_icp(source_m: Float64, target_m: Float64, range_m: float, sigma: float) -> Float64 | None:
    """The small similarity from `source_m` to `target_m` [n, 3], by point-to-plane ICP on the source's planes.

    `sigma` is its prior, in radians and as a fraction of `range_m`. None if the clouds do not share a surface.
    """
    tree, centre_m, target_m = KDTree(source_m), np.median(source_m, 0), target_m[:: len(target_m) // 5000 + 1]
    patches_m = source_m[tree.query(source_m, _NEIGHBOUR_COUNT)[1]]
    centroids_m = patches_m.mean(1)
    patches_m -= centroids_m[:, None]
    variances, axes = np.linalg.eigh(patches_m.mT @ patches_m / _NEIGHBOUR_COUNT)
    parameters, prior = np.zeros(7), (sigma * np.repeat([1, range_m], [4, 3])) ** -2.0
    for _ in range(25):
        points_m = transform_points(_make_similarity(parameters, centre_m), target_m)
        distances_m, nearest = tree.query(points_m)
        normals, (normal_variances, plane_variances, _) = axes[nearest, :, 0], variances[nearest].T
        residuals_m = np.vecdot(points_m - centroids_m[nearest], normals)
        # There is no plane beyond the source's boundary, or at a corner.
        mask = (distances_m**2 - residuals_m**2 < 2 * plane_variances) & (normal_variances < 0.1 * plane_variances)
        if mask.sum() < 100:
            return None
        offsets_m, normals, residuals_m = points_m[mask] - centre_m, normals[mask], residuals_m[mask]
        noise_m = 1.5 * np.median(np.abs(residuals_m)) + 1e-6 * range_m
        design = np.column_stack([np.cross(offsets_m, normals), np.vecdot(offsets_m, normals), normals])
        weighted = design.T / (noise_m**2 + (residuals_m / 2.5) ** 2)
        parameters -= np.linalg.solve(weighted @ design + np.diag(prior), weighted @ residuals_m + prior * parameters)
    if noise_m > _MAX_RELATIVE_NOISE * range_m or (parameters**2 * prior).max() > 4**2:
        return None
    return np.linalg.inv(_make_similarity(parameters, centre_m))


def register_to_camera_file(scene: Scene, given: Survey, given_points: PointCloud | None, error_source: Path) -> Scene:
    """Fit the scene to the `given` poses; then to the file's control, or to its points if they are accurate."""
    poses_by_image = {photo.image: photo.local_from_camera for photo in given.photos}
    poses, targets = scene[0].local_from_cameras, np.array([poses_by_image[photo.image] for photo in scene[0].photos])
    down = (poses[:, :3, :3] @ -targets[:, 2, :3, None]).mean(0)[:, 0]
    survey, points = transform_scene(*scene, fit_poses_to_positions(poses, targets[:, :3, 3], down))
    residuals_m = survey.local_from_cameras[:, :3, 3] - targets[:, :3, 3]
    angles_rad = np.arccos(((survey.local_from_cameras * targets)[:, :3, :3].sum((1, 2)) / 2 - 0.5).clip(-1, 1))
    rms_rad, rms_m = np.sqrt(np.mean(angles_rad**2)), np.sqrt(np.mean(residuals_m**2) * 3)
    if np.median(angles_rad) > _MAX_ROTATION_RAD:
        cause = f"its cameras look {np.degrees(np.median(angles_rad)):.0f}° away from what the photos show"
        raise SurveyError(error_source, cause, "check its axes, or use `bathyfacto reconstruct`")
    note = f"The given poses were off by {np.degrees(rms_rad):.2f}° and {rms_m:.3f} m RMS; `keep_poses` keeps them."
    survey = set_georeferencing_sigmas(survey, residuals_m, compute_camera_spread_m(survey)).add_notes(note)
    triangulated_m, surveyed_m = triangulate_control_points(survey, survey.markers)
    if len(surveyed_m) >= 3:
        matrix, note = fit_similarity(triangulated_m, surveyed_m, error_source, "control points")
        return transform_scene(survey.add_notes(note), points, matrix)
    range_m = compute_median_range_m(survey, points.positions_m)
    sigma = max(rms_rad, rms_m / range_m, 1e-4) / np.sqrt(len(poses))
    if given_points and (icp := _run_icp(points.positions_m, given_points.positions_m, range_m, sigma)) is not None:
        survey, points = transform_scene(survey.add_notes("The file's points fix their frame."), points, icp)
        return survey, concatenate_points(points, given_points)
    return survey, points
