"""Coarse-to-fine pose refinement: track patches with the current poses and depths, adjust, and repeat."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, csgraph

from water_core.progress import Progress
from water_core.survey import Survey
from water_sfm.adjustment.block import FIXED_SIGMA, Block, PositionPriors
from water_sfm.dive.depth_adjustment import FeatureTracks, adjust_with_depth_priors
from water_sfm.dive.depth_priors import DepthPriors, update_depth_priors
from water_sfm.dive.tracking import Level, WeightedTracks, track_patches
from water_sfm.tracks import Mask

CALIBRATED_SIGMAS = (0.03, FIXED_SIGMA, FIXED_SIGMA, 0.02, 0.01, FIXED_SIGMA)
"""The prior sigmas of f, cx, cy and k1 to k3, as in `LENS_SIGMAS`."""
UNCALIBRATED_SIGMAS = (0.2, FIXED_SIGMA, FIXED_SIGMA, 0.1, 0.05, FIXED_SIGMA)
FIXED_FOCAL_SIGMAS = (FIXED_SIGMA, *UNCALIBRATED_SIGMAS[1:])  # A flat flight cannot calibrate its focal length.
_ROTATION_SIGMA_RAD, _RELATIVE_POSITION_SIGMA, UNMEASURED_PRIOR_SCALE = 0.1, 0.15, 5.0
"""A position's sigma is a fraction of the median depth. Poses that were not measured drift, so theirs are scaled up."""
_MAX_PATCHES = 40_000  # In all the photos together. Each costs the adjustment about 15 kB.
_MIN_OBSERVATIONS, _MIN_SHARED_POINTS, _MAX_ERROR_PX = 20, 12, 0.6
"""A registered photo's observations, the points that connect it to another, and its median error in level pixels."""


@dataclass(frozen=True)
class PoseFit:
    block: Block  # Without its outlier observations.
    depth_priors: DepthPriors
    is_registered: Mask  # The photos whose poses the tracks confirm.
    trusts_given_poses: bool = False
    """The given poses proved right for nearly all registered photos, so the other photos keep theirs."""

    @cached_property
    def is_connected(self) -> Mask:
        """The largest connected component of the registered photos."""
        tracks, shape = self.block.tracks, (len(self.block.tracks), len(self.is_registered))
        weights = 1.0 * self.is_registered[tracks.photo_index]
        incidence = coo_array((weights, (tracks.point_index, tracks.photo_index)), shape).tocsr()
        labels = csgraph.connected_components(incidence.T @ incidence >= _MIN_SHARED_POINTS, directed=False)[1]
        return self.is_registered & (labels == np.bincount(labels, self.is_registered).argmax())

    @property
    def connected_count(self) -> int:
        return int(self.is_connected.sum())


def make_block(survey: Survey, priors: DepthPriors, lens_sigmas: tuple[float, ...], prior_scale: float = 1.0) -> Block:
    block = Block.from_survey(survey, PositionPriors.from_count(len(survey.photos))).fix_parameters(...)
    depth_m = np.median([np.median(prior.depth_m) for prior in priors if prior] or 1.0)
    pose_sigmas = prior_scale * np.repeat([_ROTATION_SIGMA_RAD, _RELATIVE_POSITION_SIGMA * depth_m], 3)
    return block.set_prior_sigma(block.photo_rows, pose_sigmas).set_prior_sigma(block.focal_index[0], lens_sigmas)


def _fit_poses(
    block: Block, patches: WeightedTracks, priors: DepthPriors, level: Level, steps: int, features: FeatureTracks
) -> PoseFit | None:
    if len(patches.tracks) < _MIN_OBSERVATIONS and not features:
        return None
    block, is_inlier = adjust_with_depth_priors(block, patches, priors, steps, features)
    photos, widths = block.tracks.photo_index, [block.survey.lenses[index].width for index in block.lens_indices]
    max_errors_px = _MAX_ERROR_PX * np.divide(widths, [image.shape[1] for image in level])
    is_accurate = is_inlier & (np.linalg.norm(block.errors_px, axis=1) < max_errors_px[photos])
    counts = np.bincount(photos, is_accurate, len(level))
    is_registered = (counts >= _MIN_OBSERVATIONS) & (counts > np.bincount(photos, minlength=len(level)) / 2)
    block = block.filter_observations(is_inlier)
    # Two rays intersect by chance far more often than three, so a photo with unusually few points needs long tracks.
    is_long = block.tracks.track_lengths[block.tracks.point_index] > 2
    long_counts = np.bincount(block.tracks.photo_index, is_long, len(level))
    is_registered &= (counts > 0.15 * np.median(counts)) | (long_counts >= _MIN_OBSERVATIONS)
    if len(block.tracks) < _MIN_OBSERVATIONS:
        return None
    return PoseFit(block, update_depth_priors(block, priors), is_registered)


def evaluate_fixed_poses(survey: Survey, level: Level, priors: DepthPriors) -> PoseFit | None:
    block = make_block(survey, priors, CALIBRATED_SIGMAS).fix_parameters(...)
    return _fit_poses(block, track_patches(survey, level, priors, (2, 0), 150, 3), priors, level, 3, None)


def _search_poses(block: Block, level: Level, priors: DepthPriors) -> PoseFit | None:
    """By a wide search between neighbours, repeated while the poses rotate enough to change those neighbours."""
    fit = None
    for _ in range(3):
        patches = track_patches(block.survey, level, priors, (3, 1), 100, None)
        if not (candidate := _fit_poses(block, patches, priors, level, 30, None)):
            break
        max_rotation_rad = np.abs(candidate.block.parameter_offsets - block.parameter_offsets)[: len(level), :3].max()
        fit, block, priors = candidate, candidate.block, candidate.depth_priors
        if fit.connected_count == len(level) and max_rotation_rad < _ROTATION_SIGMA_RAD:
            break
    return fit


def refine_poses(
    block: Block, pyramid: list[Level], priors: DepthPriors, progress: Progress, features: FeatureTracks = None
) -> PoseFit | None:
    """None if the photos have nothing in common. Poses that come with their `features` skip the coarse levels."""
    progress("Refining the poses", 0, len(pyramid))
    if features:
        fit, pyramid = None, pyramid[-2:]
    elif not (fit := _search_poses(block, pyramid[0], priors)):
        return None
    coarser = None
    for completed, level in enumerate(pyramid, 1):
        block, priors = (fit.block, fit.depth_priors) if fit else (block, priors)
        count = int(np.clip(_MAX_PATCHES / len(level), 80, 500 if completed == len(pyramid) else 200))
        patches = track_patches(block.survey, level, priors, (3, 4), count, 1)
        yields = np.bincount(patches.tracks.photo_index, minlength=len(level)) / count
        # In turbid water noise dominates the finer level, so the coarser one's tracks are still needed.
        if coarser and (yields < 0.5 * coarser[2]).any():
            patches, level, yields = patches.append_tracks(coarser[0]), coarser[1], coarser[2]
        fit = _fit_poses(block, patches, priors, level, 10, features) or fit
        coarser = patches, level, yields
        progress("Refining the poses", completed, len(pyramid))
    return fit
