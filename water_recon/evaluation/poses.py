"""Errors of camera poses, invariant to their frame and scale. Poses are world_from_cameras, [frames, 4, 4]."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from water_core.arrays import Array, Float64
from water_core.frames import estimate_similarity, transform_points


class PairErrors(NamedTuple):
    rotation_deg: Float64
    translation_deg: Float64
    """The angle between the baselines. As in the papers' protocol, the opposite direction counts as correct."""


class TrajectoryErrors(NamedTuple):
    """Root mean squares, in the true poses' unit. RPE is between consecutive frames."""

    ate: float
    rpe_translation: float
    rpe_rotation_deg: float


def _orthonormalise_poses(poses: Array) -> Float64:
    """float32 leaves rotations too far from orthogonal for evo."""
    poses = np.asarray(poses).astype(np.float64)
    poses[:, :3, :3] = Rotation.from_matrix(poses[:, :3, :3]).as_matrix()
    return poses


def compute_pair_errors(predicted: Array, true: Array) -> PairErrors:
    i, j = np.triu_indices(len(true), 1)
    predicted, true = (np.linalg.solve(poses[i], poses[j]) for poses in map(_orthonormalise_poses, (predicted, true)))
    rotation_errors = Rotation.from_matrix(predicted[:, :3, :3]).inv() * Rotation.from_matrix(true[:, :3, :3])
    baselines, true_baselines = predicted[:, :3, 3], true[:, :3, 3]
    sines = np.linalg.norm(np.cross(baselines, true_baselines), axis=1)
    angles = np.arctan2(sines, np.abs(np.vecdot(baselines, true_baselines)))
    # A true baseline of zero has no direction, and no error. A predicted one of zero gets the maximum error.
    angles[~baselines.any(1) & true_baselines.any(1)] = np.pi / 2
    return PairErrors(np.degrees(rotation_errors.magnitude()), np.degrees(angles))


def compute_pose_auc(errors: PairErrors, limit_deg: int) -> float:
    """The fraction of pairs with both errors below a threshold, averaged over 1, 2, ... `limit_deg` degrees."""
    return float((np.maximum(*errors) < np.arange(1, limit_deg + 1)[:, None]).mean())


def compute_trajectory_errors(predicted: Array, true: Array) -> TrajectoryErrors:
    """By evo, after the similarity that best fits the positions. evo is optional: its licence is the GPL."""
    # Only evo.core: evo.tools writes its settings to the home directory, and prints a notice.
    from evo.core.metrics import APE, RPE, PoseRelation, StatisticsType
    from evo.core.trajectory import PosePath3D

    def compute_rmse(metric: APE | RPE, poses: Float64) -> float:
        metric.process_data((PosePath3D(poses_se3=list(true)), PosePath3D(poses_se3=list(poses))))
        return float(metric.get_statistic(StatisticsType.rmse))

    predicted, true = _orthonormalise_poses(predicted), _orthonormalise_poses(true)
    similarity = estimate_similarity(predicted[:, :3, 3], true[:, :3, 3])  # evo's alignment rejects a straight path.
    aligned, scaled = predicted.copy(), predicted.copy()
    aligned[:, :3, 3] = transform_points(similarity, predicted[:, :3, 3])
    scaled[:, :3, 3] *= np.linalg.norm(similarity[0, :3])
    relations = PoseRelation.translation_part, PoseRelation.rotation_angle_deg
    relative_errors = (compute_rmse(RPE(relation), scaled) for relation in relations)
    return TrajectoryErrors(compute_rmse(APE(PoseRelation.translation_part), aligned), *relative_errors)
