"""A dive's initial poses or points, from matched features."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np
from scipy.cluster.vq import vq

from water_core.depth_files import PointCloud
from water_core.photo_reader import PhotoReader
from water_core.progress import ignore_progress
from water_core.survey import Survey
from water_sfm.dive.depth_priors import drop_depth_maps
from water_sfm.dive.scene import MIN_POINTS, colour_tie_points
from water_sfm.matching.incremental import apply_reconstruction, run_incremental_sfm
from water_sfm.matching.matcher import Matcher, Pair, find_neighbour_pairs
from water_sfm.tracks import Tracks, filter_tracks, triangulate_tracks

COARSE_SIDE = 960  # In pixels. Water leaves little finer detail, and features only have to initialize the refinement.
_SEQUENCE_GAPS, _RETRIEVED_COUNT, _WORD_COUNT, _MAX_EXHAUSTIVE_PHOTOS = (1, 2, 4), 3, 64, 12


def triangulate_features(survey: Survey, reader: PhotoReader) -> PointCloud | None:
    matcher = Matcher(survey, reader, COARSE_SIDE)
    matcher.match_pairs(find_neighbour_pairs(survey.local_from_cameras[:, :3, 3], 3))
    if len(tracks := filter_tracks(survey, matcher.build_tracks()[0])) < MIN_POINTS:
        return None
    return colour_tie_points(survey, tracks, triangulate_tracks(survey, tracks)[0], reader)


def _retrieve_similar_pairs(matcher: Matcher, excluded: set[Pair]) -> set[Pair]:
    """By VLAD (Jégou et al. 2010)."""
    words = np.concatenate([features.descriptors[:50] for features in matcher.features]).astype(np.float32)
    if len(words) < _WORD_COUNT:
        return set()
    words = np.random.default_rng(0).choice(words, _WORD_COUNT, replace=False)
    sums = np.zeros((len(matcher.features), _WORD_COUNT, 128))
    for photo_sums, features in zip(sums, matcher.features, strict=True):
        if len(descriptors := features.descriptors.astype(np.float32)):
            nearest = vq(descriptors, words)[0]
            np.add.at(photo_sums, nearest, descriptors - words[nearest])
    sums /= np.linalg.norm(sums, axis=2, keepdims=True) + 1e-9
    vectors = (sums - sums.mean(0)).reshape(len(sums), -1).astype(np.float32)
    scores = vectors @ vectors.T
    for a, b in [*excluded, *enumerate(range(len(scores)))]:
        scores[a, b] = scores[b, a] = -np.inf
    best = np.argsort(-scores)[:, :_RETRIEVED_COUNT].tolist()
    return {(min(a, b), max(a, b)) for a, row in enumerate(best) for b in row}


def iterate_feature_poses(
    survey: Survey, reader: PhotoReader, is_calibrated: bool, side: int
) -> Iterator[tuple[Survey, Tracks]]:
    """The largest group of photos that structure from motion registers, in an arbitrary frame, and their tracks.

    Later results grow from other photos, because over a planar bed the first pair may converge to a false geometry.
    """
    matcher, count = Matcher(survey, reader, side), len(survey.photos)
    is_exhaustive = count <= _MAX_EXHAUSTIVE_PHOTOS
    pairs = {(a, a + gap) for gap in (range(1, count) if is_exhaustive else _SEQUENCE_GAPS) for a in range(count - gap)}
    matcher.match_pairs(pairs if is_exhaustive else pairs | _retrieve_similar_pairs(matcher, pairs))
    for first_photo in (None, 2 * count // 3, count // 3):
        model = run_incremental_sfm(survey, matcher, not is_calibrated, ignore_progress, first_photo=first_photo)
        if not model:
            return
        posed, photo_indices = apply_reconstruction(model, drop_depth_maps(survey))
        posed = replace(posed, lenses=survey.lenses if is_calibrated else posed.lenses).select_photos(photo_indices)
        (subset := copy(matcher)).retain_photos(photo_indices)
        yield posed, filter_tracks(posed, subset.build_tracks()[0])
