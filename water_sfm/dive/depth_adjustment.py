"""Bundle adjustment with straight rays, in which each point also has a depth prior in its first photo.

The priors constrain the points with little parallax, and keep a start that is degrees off from collapsing.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.spatial.transform import Rotation

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_sfm.adjustment import bundle
from water_sfm.adjustment.block import FIXED_SIGMA, Block
from water_sfm.adjustment.normal_equations import NormalEquations
from water_sfm.dive.depth_priors import DepthPriors
from water_sfm.dive.scene import sample_nearest
from water_sfm.dive.tracking import WeightedTracks
from water_sfm.tracks import Mask, Tracks, triangulate_tracks

type FeatureTracks = WeightedTracks | None
_RELATIVE_DEPTH_SIGMA = 0.1


def _unproject_tracks(block: Block, tracks: Tracks, priors: DepthPriors) -> Float64:
    """Each point at the prior depth of its first observation."""
    points_m = np.empty((len(tracks), 3))
    for index, prior in enumerate(priors):
        if prior and (mask := tracks.photo_index[tracks.first_rows] == index).any():
            camera, pixels = Camera.from_survey(block.survey, index), tracks.pixels[tracks.first_rows[mask]]
            points_m[mask] = camera.unproject_pixels(pixels, sample_nearest(prior.depth_m, camera.lens, pixels))
    return points_m


class _DepthObjective(bundle.Objective):
    """A prior depth is one more observation, whose second coordinate is zero."""

    def __init__(self, block: Block, relative_sigmas: Float64) -> None:
        tracks = block.tracks
        self._relative_sigmas, self._first = relative_sigmas[:, None], tracks.first_rows
        self._first_photos = tracks.photo_index[self._first]
        self._prior_depths_m = np.abs(block.points_camera_m[self._first, 2])
        self._order = np.argsort(np.append(tracks.point_index, np.arange(len(tracks))), kind="stable")
        columns = tracks.point_index, tracks.photo_index, tracks.pixels
        self._tracks = Tracks(*(self._interleave_rows(column, column[self._first]) for column in columns))

    def _interleave_rows(self, observation_rows: Array, depth_rows: Array) -> Array:
        return np.concatenate([observation_rows, depth_rows])[self._order]

    def _compute_log_ratios(self, block: Block) -> Float64:
        return np.log((block.points_camera_m[self._first, 2] / self._prior_depths_m).clip(1e-6))

    def _compute_errors(self, block: Block) -> Float64:
        depth_errors = (self._compute_log_ratios(block) - self._log_scales) / _RELATIVE_DEPTH_SIGMA
        return self._interleave_rows(block.errors_px / self.sigmas_px, np.outer(depth_errors, [1, 0]))

    def update_noise(self, block: Block) -> Block:
        """Also estimate the scale error of each photo's prior."""
        sigma = bundle.estimate_sigma(block.errors_px / self._relative_sigmas, len(block.tracks))
        self.sigmas_px = np.maximum(sigma * self._relative_sigmas, bundle.MIN_NOISE_PX)
        photos, log_ratios = self._first_photos, self._compute_log_ratios(block).clip(-1, 1)
        self._log_scales = (np.bincount(photos, log_ratios) / np.bincount(photos).clip(1))[photos]
        return block

    def compute_cost(self, block: Block) -> float:
        prior_cost = np.square(block.parameter_offsets / block.prior_sigma).sum()
        return bundle.compute_cauchy_loss(self._compute_errors(block)).sum() + prior_cost

    def compute_step(self, block: Block) -> tuple[Float64, Float64]:
        rows, by_parameter, by_point = block.compute_jacobians()
        # Only the pose and the first six lens terms are ever free here.
        rows, by_parameter = rows[:, :2], by_parameter[:, :2] / self.sigmas_px[..., None, None]
        points_m, axes = block.points_camera_m[self._first], block.poses[self._first_photos, :3, 2]
        by_depth = 1 / (_RELATIVE_DEPTH_SIGMA * np.maximum(points_m[:, 2:], 0.1 * self._prior_depths_m[:, None]))
        depth_by_pose, depth_by_point = np.zeros((len(axes), 2, 2, 6)), np.zeros((len(axes), 2, 3))
        depth_by_pose[:, 0, 0] = by_depth * np.hstack([np.cross([0, 0, 1], points_m), -axes])
        depth_by_point[:, 0] = by_depth * axes
        weights = bundle.compute_cauchy_weights(errors := self._compute_errors(block))
        rows = self._interleave_rows(rows, rows[self._first])
        by_parameter = self._interleave_rows(by_parameter, depth_by_pose) * weights[..., None, None]
        by_point = self._interleave_rows(by_point / self.sigmas_px[..., None], depth_by_point) * weights[..., None]
        point_weights = np.broadcast_to(self._prior_depths_m[:, None] ** -2.0, points_m.shape)
        equations = NormalEquations(self._tracks, rows, by_parameter, by_point, point_weights, len(block.prior_sigma))
        equations.factorize_with_prior(sparse.diags_array(1 / block.prior_sigma.ravel(), format="csr"))
        prior_errors = (block.parameter_offsets / block.prior_sigma).ravel()
        return equations.compute_step(errors * weights, prior_errors, np.zeros_like(points_m))

    def apply_step(self, block: Block, step: Float64, point_step_m: Float64) -> Block:
        """Each point moves with its first camera, so that a whole segment of the path can rotate in a few steps."""
        step, rows = np.where(block.prior_sigma <= FIXED_SIGMA, 0, step), block.photo_rows
        rotation = Rotation.from_rotvec(block.parameter_offsets[rows, :3]) * Rotation.from_rotvec(step[rows, :3])
        stepped = replace(block, parameter_offsets=block.parameter_offsets + step)
        stepped = stepped.set_offsets((rows, slice(3)), rotation.as_rotvec())
        photos, points_m = self._first_photos, block.points_camera_m[self._first]
        step_m = np.vecmat(point_step_m - step[photos, 3:], block.poses[photos, :3, :3])
        step_m -= np.cross(step[photos, :3], points_m)
        # Step in inverse depth, in which parallax is linear.
        depth_change = step_m[:, 2:] / points_m[:, 2:].clip(1e-9)
        points_m = (points_m + step_m - depth_change * points_m) / (1 - depth_change).clip(0.5, 2)
        poses = stepped.poses[photos]
        return replace(stepped, points_m=np.matvec(poses[:, :3, :3], points_m) + poses[:, :3, 3])


def adjust_with_depth_priors(
    block: Block, patches: WeightedTracks, priors: DepthPriors, max_steps: int, features: FeatureTracks
) -> tuple[Block, Mask]:
    """The block fitted to the tracked `patches` and to any matched `features`, and its inlier observations."""
    points_m = _unproject_tracks(block, patches.tracks, priors)
    if features:
        patches = patches.append_tracks(features)
        points_m = np.vstack([points_m, triangulate_tracks(block.survey, features.tracks)[0]])
    block = block.set_points(patches.tracks, points_m, False)
    objective = _DepthObjective(block, patches.relative_sigmas)
    block = bundle.adjust_block(block, max_steps, 0.003, objective)
    is_inlier = (np.linalg.norm(block.errors_px / objective.sigmas_px, axis=1) < 5) & (block.points_camera_m[:, 2] > 0)
    return replace(block, noise_px=float(np.median(objective.sigmas_px))), is_inlier
