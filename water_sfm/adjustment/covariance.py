"""Which parameters a block determines, and the uncertainty of its ground and its water level."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from water_core.arrays import Array, Float64
from water_sfm.adjustment.block import FIXED_SIGMA, GNSS_SHIFT, LENS_SIGMAS, LEVER_ARM, SLOPE, WATER_ROW, Block
from water_sfm.adjustment.bundle import Linearization, adjust_block

SIGMA_INFLATION_FACTOR = 2.0
"""On formal sigmas, because ripples and unmodelled distortion correlate neighbouring points."""
_FALSE_ALARM_RATE = 0.005
_STRICT_FOCAL_SIGMA, _LENIENT_FOCAL_SIGMA = 0.002, 0.006
"""Relative formal sigmas below which a focal length is adjusted: always, or if its offset is plausible. A flat nadir
flight has about 1 %, and a rolling shutter biases its focal length by twenty times that."""


def fix_undetermined_focal_lengths(block: Block) -> tuple[Block, list[int]]:
    """Free the focal lengths that the block determines and fix the rest, whose lens indices are returned."""
    index, prior_sigma = block.focal_index, LENS_SIGMAS["f"]
    linearization = Linearization(block.set_prior_sigma(index, prior_sigma))
    sigmas = np.sqrt(np.diag(linearization.compute_covariance(index)))
    offsets = (block.parameter_offsets + linearization.compute_step()[0])[index]
    is_undetermined = sigmas > np.where(np.abs(offsets) < 1.5 * prior_sigma, _LENIENT_FOCAL_SIGMA, _STRICT_FOCAL_SIGMA)
    block = block.set_prior_sigma(index, np.where(is_undetermined, FIXED_SIGMA, prior_sigma))
    return block.set_offsets(block.prior_sigma <= FIXED_SIGMA, 0), np.flatnonzero(is_undetermined).tolist()


def fix_insignificant_parameters(block: Block) -> Block:
    """Reset each lens, slope and GNSS offset that fails a chi-squared test, and adjust the rest again."""
    linearization = Linearization(block)
    lens_rows = range(len(block.prior_sigma))[block.focal_index[0]]
    lens_groups: list[tuple[Array, float]] = [(slice(row, row + 2), SIGMA_INFLATION_FACTOR) for row in lens_rows]
    # The others depend mostly on the positions, whose scatter is measured and so needs no inflation.
    for index, inflation in [*lens_groups, (SLOPE, 1.0), (LEVER_ARM, 1.0), (GNSS_SHIFT, 1.0)]:
        is_free = block.prior_sigma[index].ravel() > FIXED_SIGMA
        offsets = block.parameter_offsets[index].ravel()[is_free]
        chi_squared = offsets @ np.linalg.solve(linearization.compute_covariance(index)[is_free][:, is_free], offsets)
        if chi_squared < inflation**2 * chdtri(max(is_free.sum(), 1), _FALSE_ALARM_RATE):
            block = block.fix_parameters(index)
    del linearization  # A large block has no memory for two.
    return adjust_block(block)


class Uncertainty(NamedTuple):
    plan_m: float
    height_m: float
    level_m: float  # Of the water relative to the ground.
    relative_depth_sigma: float  # From the focal length and the block's scale.


def estimate_uncertainty(block: Block, focal_sigma: float) -> Uncertainty:
    """Standard uncertainties, in which a fixed focal length has the relative prior sigma `focal_sigma`."""
    index = block.focal_index
    linearization = Linearization(block.set_prior_sigma(index, np.maximum(block.prior_sigma[index], focal_sigma)))
    equations = linearization.equations

    def propagate_variances(jacobian: Float64) -> Float64:
        jacobian = jacobian.reshape(-1, block.prior_sigma.size)
        return np.einsum("np,pn->n", jacobian, equations.cholesky.solve_system(jacobian.T))

    sample = np.arange(0, len(block.tracks), len(block.tracks) // 50 + 1)
    east, north, up = np.median(propagate_variances(equations.differentiate_points(sample)).reshape(-1, 3), 0)
    level = 0.0
    if len(submerged := np.flatnonzero(block.is_submerged)) > 10:
        sample = submerged[:: len(submerged) // 50 + 1]
        points_m, centre_m = block.points_m[sample], block.points_m[sample, :2].mean(0)
        # A scale error changes depths in proportion, a level error all alike: so regress to a depth of zero.
        design = np.column_stack([np.ones(len(sample)), block.water.get_depth_m(points_m), points_m[:, :2] - centre_m])
        depth_jacobian = -(np.linalg.pinv(design)[0] @ equations.differentiate_points(sample)[:, 2]).reshape(-1, 6)
        depth_jacobian[WATER_ROW, :3] += [1, *centre_m]
        # The bed sinks as the water rises, so depth changes `refractive_index` times as fast as the level.
        level = SIGMA_INFLATION_FACTOR**2 * propagate_variances(depth_jacobian / block.water.refractive_index)[0]
    scale_jacobian, radii_m = np.zeros_like(block.prior_sigma), block.poses[:, :3, 3] - block.poses[:, :3, 3].mean(0)
    scale_jacobian[block.photo_rows, 3:] = radii_m / np.square(radii_m).sum()
    focal = min(SIGMA_INFLATION_FACTOR**2 * np.diag(linearization.compute_covariance(index)).max(), focal_sigma**2)
    return Uncertainty(*np.sqrt([east + north, up, level, focal + propagate_variances(scale_jacobian)[0]]).tolist())
