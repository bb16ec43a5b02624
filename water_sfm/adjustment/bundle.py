"""Refractive bundle adjustment: Gauss-Newton on a `Block`, under a Cauchy loss whose scale follows the residuals."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from water_core.arrays import Array, Float64
from water_sfm.adjustment.block import FIXED_SIGMA, GNSS_ROW, Block
from water_sfm.adjustment.normal_equations import NormalEquations

_CAUCHY_SCALE, _ANTENNA_CAUCHY_SCALE = 2.5, 5.0  # The error, in sigmas, at which an observation has half its weight.
RAYLEIGH_MEDIAN = 1.177  # The median length of a two-dimensional normal error, in sigmas.
MIN_NOISE_PX, _MARKER_SIGMA_PX, _POINT_SIGMA_M = 0.02, 0.5, 100.0


def _sum_squares(errors: Float64) -> Float64:
    return np.einsum("ni,ni->n", errors, errors)


def compute_cauchy_loss(errors: Float64, scale: float = _CAUCHY_SCALE) -> Float64:
    return scale**2 * np.log1p(_sum_squares(errors) / scale**2)


def compute_cauchy_weights(errors: Float64, scale: float = _CAUCHY_SCALE) -> Float64:
    """Factors [n, 1] on the errors, for iteratively reweighted least squares."""
    return (1 + _sum_squares(errors)[:, None] / scale**2) ** -0.5


def estimate_sigma(errors: Float64, point_count: int) -> float:
    """Of one coordinate, from errors [observations, 2] to which `point_count` points were fitted."""
    redundancy_ratio = max(1 - 1.5 * point_count / len(errors), 0.25)
    return float(np.sqrt(np.median(_sum_squares(errors)) / redundancy_ratio) / RAYLEIGH_MEDIAN)


def _get_sigmas_px(block: Block) -> Float64:
    sigmas_px = np.where(block.is_control, max(_MARKER_SIGMA_PX, block.noise_px), block.noise_px)
    return sigmas_px[block.tracks.point_index, None]


def compute_point_costs(block: Block, errors_px: Float64) -> Float64:
    return block.tracks.sum_by_point(compute_cauchy_loss(errors_px / _get_sigmas_px(block)))


class Linearization:
    """A block's least-squares problem near its current values."""

    def __init__(self, block: Block) -> None:
        self._block, sigmas_px = block, _get_sigmas_px(block)
        self._weights = compute_cauchy_weights(block.errors_px / sigmas_px) / sigmas_px
        rows, by_parameter, by_point = block.compute_jacobians()
        by_parameter *= self._weights.astype(np.float32)[..., None, None]
        by_point *= self._weights[..., None]
        point_weights, row_count = block.control.sigma_m**-2.0 + _POINT_SIGMA_M**-2, len(block.prior_sigma)
        self.equations = NormalEquations(block.tracks, rows, by_parameter, by_point, point_weights, row_count)
        errors = block.antenna_errors_m / block.antennas.sigma_m
        weights = compute_cauchy_weights(errors, _ANTENNA_CAUCHY_SCALE)
        self._prior_errors = np.append(errors * weights, block.parameter_offsets / block.prior_sigma)
        antennas = self._differentiate_antennas(weights / block.antennas.sigma_m)
        xy_m = np.zeros((row_count, 2))
        xy_m[block.rows_by_photo] = block.poses[:, None, :2, 3]  # A lens that few photos share is ordered among them.
        prior = sparse.vstack([antennas, sparse.diags_array(1 / block.prior_sigma.ravel())], "csr")
        self.equations.factorize_with_prior(prior, xy_m)

    def _differentiate_antennas(self, weights: Float64) -> sparse.csr_array:
        """The Jacobian of the antenna errors times `weights` [photos, 3], by translation, lever arm and GNSS shift."""
        poses, index = self._block.poses, np.arange(self._block.prior_sigma.size).reshape(-1, 6)
        identity = np.broadcast_to(np.eye(3), (len(poses), 3, 3))
        values = np.concatenate([identity, poses[:, :3, :3], identity], -1) * weights[..., None]
        columns = np.hstack([index[: len(poses), 3:], np.tile(index[GNSS_ROW], (len(poses), 1))]).repeat(3, 0).ravel()
        return sparse.csr_array((values.ravel(), columns, 9 * np.arange(weights.size + 1)), (weights.size, index.size))

    def compute_step(self) -> tuple[Float64, Float64]:
        block = self._block
        control_gradient = (block.points_m - block.control.mean_m) / block.control.sigma_m**2
        return self.equations.compute_step(block.errors_px * self._weights, self._prior_errors, control_gradient)

    def predict_point_costs(self, errors_px: Float64) -> Float64:
        """Each point's cost if the block had these errors, as under another water surface, and were adjusted again."""
        residuals = self.equations.predict_residuals(errors_px * self._weights, self._prior_errors)
        return compute_point_costs(self._block, residuals / self._weights)

    def compute_covariance(self, index: Array) -> Float64:
        """Of the parameters at `index`, [n, n]."""
        flat_index = np.arange(self._block.prior_sigma.size).reshape(-1, 6)[index].ravel()
        unit_vectors = np.equal.outer(np.arange(self._block.prior_sigma.size), flat_index).astype(np.float64)
        return self.equations.cholesky.solve_system(unit_vectors)[flat_index]


class Objective:
    """What `adjust_block` minimizes: reprojection errors, antenna and control positions, and parameter priors."""

    def update_noise(self, block: Block) -> Block:
        return replace(block, noise_px=max(estimate_sigma(block.errors_px, len(block.tracks)), MIN_NOISE_PX))

    def compute_cost(self, block: Block) -> float:
        antennas = compute_cauchy_loss(block.antenna_errors_m / block.antennas.sigma_m, _ANTENNA_CAUCHY_SCALE)
        control = _sum_squares((block.points_m - block.control.mean_m) / block.control.sigma_m)
        priors = _sum_squares(block.parameter_offsets / block.prior_sigma)
        return compute_point_costs(block, block.errors_px).sum() + antennas.sum() + control.sum() + priors.sum()

    def compute_step(self, block: Block) -> tuple[Float64, Float64]:
        return Linearization(block).compute_step()

    def apply_step(self, block: Block, step: Float64, point_step_m: Float64) -> Block:
        # A parameter that has just been fixed returns to zero, however short the step.
        offsets = np.where(block.prior_sigma <= FIXED_SIGMA, 0.0, block.parameter_offsets + step)
        return replace(block, parameter_offsets=offsets, points_m=block.points_m + point_step_m)


def adjust_block(
    block: Block, max_steps: int = 20, tolerance: float = 1e-4, objective: Objective | None = None
) -> Block:
    """Take steps, each with a backtracking line search, until the cost falls by less than the fraction `tolerance`."""
    objective = objective or Objective()
    for _ in range(max_steps):
        block = objective.update_noise(block)
        step, point_step_m = objective.compute_step(block)
        cost = objective.compute_cost(block)
        for step_length in 0.5 ** np.arange(8):
            candidate = objective.apply_step(block, step_length * step, step_length * point_step_m)
            if (new_cost := objective.compute_cost(candidate)) < cost:
                block = candidate
                break
        if not cost - new_cost >= tolerance * cost:
            break
    return objective.update_noise(block)


def reject_outliers(block: Block) -> Block:
    """Drop the observations that have almost no weight under the loss, and those behind their camera."""
    is_inlier = _sum_squares(block.errors_px) < np.maximum(8 * _get_sigmas_px(block)[:, 0], 1.5) ** 2
    return block.filter_observations(is_inlier & (block.compute_depths_m() > 0))
