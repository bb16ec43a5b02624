"""A dive's poses: each source of initial poses is refined in turn, until one connects nearly all the photos."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from water_core.arrays import Float64
from water_core.photo_cache import MAX_SIDE, compute_downscale_factor
from water_core.photo_reader import PhotoReader
from water_core.progress import Progress
from water_core.survey import Survey
from water_sfm.adjustment.block import Block
from water_sfm.adjustment.bundle import RAYLEIGH_MEDIAN
from water_sfm.dive import network, refinement
from water_sfm.dive.depth_priors import DepthPriors, make_depth_priors, update_depth_priors
from water_sfm.dive.feature_poses import COARSE_SIDE, iterate_feature_poses
from water_sfm.dive.refinement import CALIBRATED_SIGMAS, UNCALIBRATED_SIGMAS, PoseFit, make_block, refine_poses
from water_sfm.dive.tracking import Level, WeightedTracks, build_pyramid, correct_sequence_poses
from water_sfm.tracks import Tracks, triangulate_tracks

_MIN_CONNECTED_FRACTION, _MAX_WORSE_FRACTION, _MIN_GIVEN_ERROR_PX, _MAX_FEATURE_ERROR_PX = 0.9, 0.25, 0.6, 3.0
_FEATURE_RELATIVE_SIGMA = 1.5  # About twice that of an average patch.


def _triangulate_block(survey: Survey, tracks: Tracks) -> Block:
    return make_block(survey, [], CALIBRATED_SIGMAS).set_points(tracks, triangulate_tracks(survey, tracks)[0], False)


def _compute_median_errors_px(block: Block) -> Float64:
    """Of each photo; zero for one with no observations."""
    errors_px, groups = np.linalg.norm(block.errors_px, axis=1), block.tracks.group_by_photo(len(block.poses))
    return np.array([np.sort(errors_px[rows])[len(rows) // 2] if len(rows) else 0.0 for rows in groups])


def _select_best_fit(*fits: PoseFit | None) -> PoseFit | None:
    return max(filter(None, fits), key=lambda fit: fit.connected_count, default=None)


class PoseEstimator:
    def __init__(
        self, survey: Survey, weights: Path | None, directory: Path, progress: Progress, reader: PhotoReader
    ) -> None:
        """The network writes its maps to the scratch `directory`."""
        self.survey, self._weights, self._progress, self._reader = survey, weights, progress, reader
        self._run_network = partial(network.predict_survey, survey, reader, directory=directory, progress=progress)
        self.network_estimate = self._run_network(weights) if weights else None

    @cached_property
    def _pyramid(self) -> list[Level]:
        return build_pyramid(self.survey, self._reader)

    def get_photo_indices(self, subset: Survey) -> list[int]:
        indices = {photo.image: index for index, photo in enumerate(self.survey.photos)}
        return [indices[photo.image] for photo in subset.photos]

    def _refine_initial_poses(
        self, survey: Survey, priors: DepthPriors, is_calibrated: bool, features: WeightedTracks | None
    ) -> PoseFit | None:
        lens_sigmas = CALIBRATED_SIGMAS if is_calibrated else UNCALIBRATED_SIGMAS
        block = make_block(survey, priors, lens_sigmas, refinement.UNMEASURED_PRIOR_SCALE)
        pyramid = [[level[index] for index in self.get_photo_indices(survey)] for level in self._pyramid]
        fit = refine_poses(block, pyramid, priors, self._progress, features)
        # Across a gap in the tracks, such initial poses may be wrong by any amount.
        return fit and replace(fit, is_registered=fit.is_connected)

    def _fit_from_network(self, is_calibrated: bool) -> PoseFit | None:
        if self.network_estimate is None and (weights := network.find_cached_weights()):
            self.network_estimate = self._run_network(weights)
        if self.network_estimate is None:
            return None
        survey = self.network_estimate.survey.add_notes("A network gave the first poses.")
        survey = replace(survey, lenses=self.survey.lenses) if is_calibrated else survey
        priors = make_depth_priors(survey, None)
        survey = correct_sequence_poses(survey, self._pyramid[0], priors)
        return self._refine_initial_poses(survey, priors, is_calibrated, None)

    def _fit_from_features(self, is_calibrated: bool, side: int) -> PoseFit | None:
        """Retries while the refinement connects far fewer photos than the features registered."""
        self._progress("Matching features", 0, None)
        best, factor = None, compute_downscale_factor(self.survey.lenses, side)
        for survey, tracks in iterate_feature_poses(self.survey, self._reader, is_calibrated, side):
            if len(tracks):
                block = _triangulate_block(survey.add_notes("Matched features gave the first poses."), tracks)
                block = block.filter_observations(np.hypot(*block.errors_px.T) < _MAX_FEATURE_ERROR_PX * factor)
                sample = block.tracks.select_points(block.tracks.sample_evenly(survey, 150))
                features = WeightedTracks(sample, np.full(len(sample.pixels), _FEATURE_RELATIVE_SIGMA * factor))
                priors = update_depth_priors(block, [None] * len(survey.photos))
                fit = self._refine_initial_poses(block.initial_survey, priors, is_calibrated, features)
                best = _select_best_fit(best, fit)
            if best and best.connected_count >= _MIN_CONNECTED_FRACTION * len(survey.photos):
                break
        return best

    def estimate_poses(self, is_calibrated: bool, best: PoseFit | None = None) -> PoseFit | None:
        """The network comes first if its weights were given, and otherwise only if matching fails."""
        sides = {compute_downscale_factor(self.survey.lenses, side): side for side in (COARSE_SIDE, MAX_SIDE)}.values()
        methods: list[Callable[[bool], PoseFit | None]] = [partial(self._fit_from_features, side=s) for s in sides]
        methods.insert(0 if self._weights else len(methods), self._fit_from_network)
        for fit_poses in methods:
            if not best or best.connected_count < _MIN_CONNECTED_FRACTION * len(self.survey.photos):
                best = _select_best_fit(best, fit_poses(is_calibrated))
        return best

    def _compare_given_poses(self, fit: PoseFit) -> tuple[PoseFit, float]:
        """The fit's tracks under the given poses, and the fraction of its photos that these fit clearly worse."""
        indices, tracks = np.array(self.get_photo_indices(fit.block.initial_survey)), fit.block.tracks
        given = _triangulate_block(self.survey, replace(tracks, photo_index=indices[tracks.photo_index]))
        given_px = _compute_median_errors_px(given)[indices]
        level_px = self.survey.get_lens(self.survey.photos[0]).width / self._pyramid[-1][0].shape[1]
        is_worse = given_px > np.maximum(3 * _compute_median_errors_px(fit.block), _MIN_GIVEN_ERROR_PX * level_px)
        given = replace(given, noise_px=float(np.median(given_px[fit.is_registered])) / RAYLEIGH_MEDIAN)
        is_registered = np.isin(np.arange(len(self.survey.photos)), indices[fit.is_registered])
        return PoseFit(given, fit.depth_priors, is_registered, True), float(is_worse[fit.is_registered].mean())

    def check_given_poses(self, points_m: Float64 | None, keep_poses: bool) -> tuple[PoseFit | None, bool]:
        """A fit that starts from the survey's poses, if the photos allow any, and whether it had to change them."""
        self._progress("Checking the poses", 0, None)
        priors = make_depth_priors(self.survey, points_m)
        fixed = refinement.evaluate_fixed_poses(self.survey, self._pyramid[-1], priors)
        fixed = replace(fixed, trusts_given_poses=True) if fixed and fixed.is_registered.mean() > 0.5 else None
        if keep_poses or (fixed and fixed.is_registered.all()):
            return fixed, False
        fit = refine_poses(make_block(self.survey, priors, CALIBRATED_SIGMAS), self._pyramid, priors, self._progress)
        if fit and fit.connected_count >= 3:
            given, worse_fraction = self._compare_given_poses(fit)
            if worse_fraction < _MAX_WORSE_FRACTION:
                return (replace(fit, trusts_given_poses=True), True) if worse_fraction else (given, False)
        if not (fit := self.estimate_poses(True, fit)) or fit.connected_count < 3:
            return fixed, False
        given, worse_fraction = self._compare_given_poses(fit)
        return (fit, True) if worse_fraction else (given, False)
