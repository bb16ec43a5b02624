"""Initial tracks, from SIFT features matched between pairs of photos."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from water_core.arrays import Float64
from water_core.lens import unproject_pixel
from water_core.photo_cache import compute_downscale_factor
from water_core.photo_reader import PhotoReader
from water_core.progress import Progress, ignore_progress, map_in_threads
from water_core.survey import Survey
from water_sfm.matching.features import Features, extract_features
from water_sfm.tracks import Indices, Tracks

type Pair = tuple[int, int]
type Matches = dict[Pair, NDArray[np.int16]]
"""For photos (a, b) with a < b: the indices of matching features in a and in b, [n, 2]."""

_MAX_DISTANCE_RATIO, _MIN_MATCHES, _PAIR_BATCH_SIZE = 0.85, 15, 4000
_EPIPOLAR_TOLERANCE_RAD = 0.004
"""Wide enough for refraction and an uncalibrated lens, which both bend the epipolar lines."""


def _match_descriptors(first: Features, second: Features) -> Indices:
    """Mutual nearest neighbours that pass Lowe's ratio test."""
    if min(len(first.pixels), len(second.pixels)) < _MIN_MATCHES:
        return np.empty((0, 2), np.int64)
    a, b = (features.descriptors.astype(np.float32) for features in (first, second))
    cosines = (a / np.linalg.norm(a, axis=1, keepdims=True)) @ (b / np.linalg.norm(b, axis=1, keepdims=True)).T
    rows, nearest = np.arange(len(a)), cosines.argmax(1)
    best = cosines[rows, nearest]
    is_mutual = best >= cosines.max(0)[nearest]
    cosines[rows, nearest] = 0
    return np.column_stack([rows, nearest])[is_mutual & (1 - best < _MAX_DISTANCE_RATIO**2 * (1 - cosines.max(1)))]


class Matcher:
    """Holds a survey's features, and the matches of the pairs of photos tried so far."""

    def __init__(self, survey: Survey, reader: PhotoReader, side: int, progress: Progress = ignore_progress) -> None:
        """Photos are downscaled to at most `side` pixels."""
        self._lenses, self._progress = list(map(survey.get_lens, survey.photos)), progress
        directory = Path(tempfile.mkdtemp(prefix="bathyfacto-features-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        downscale_factor = compute_downscale_factor(survey.lenses, side)
        self.features = extract_features(survey, reader, downscale_factor, directory, progress)
        self.matches: Matches = {}

    def _match_pair(self, pair: Pair) -> NDArray[np.int16]:
        matches = _match_descriptors(self.features[pair[0]], self.features[pair[1]]).astype(np.int16)
        if len(matches) < _MIN_MATCHES:
            return matches[:0]
        a, b = (
            1000 * np.column_stack(unproject_pixel(self._lenses[photo], *self.features[photo].pixels[indices].T))
            for photo, indices in zip(pair, matches.T, strict=True)
        )
        _, inliers = cv2.findFundamentalMat(a, b, cv2.USAC_DEFAULT, 1000 * _EPIPOLAR_TOLERANCE_RAD, 0.999, 2000)
        # Chance alone puts a few matches on any epipolar geometry.
        if inliers is None or inliers.sum() < _MIN_MATCHES + 0.1 * len(matches):
            return matches[:0]
        return matches[inliers.ravel() > 0]

    def match_pairs(self, pairs: Iterable[Pair], stage: str = "Matching photos") -> None:
        pairs = sorted(set(pairs) - set(self.matches))
        with threadpool_limits(1, "blas"):
            self.matches.update(zip(pairs, map_in_threads(self._match_pair, pairs, stage, self._progress), strict=True))

    def retain_photos(self, photo_indices: list[int]) -> None:
        """Drop the other photos, and renumber. `photo_indices` are ascending."""
        new = {old_index: new_index for new_index, old_index in enumerate(photo_indices)}
        self.features, self._lenses = [self.features[old] for old in new], [self._lenses[old] for old in new]
        self.matches = {(new[a], new[b]): matches for (a, b), matches in self.matches.items() if a in new and b in new}

    def build_tracks(self) -> tuple[Tracks, list[Indices]]:
        """The tracks, and each photo's point index (or -1) per feature. A photo that a track meets twice is omitted."""
        starts = np.cumsum([0, *(len(features.pixels) for features in self.features)])
        labels = np.arange(starts[-1], dtype=np.int32)
        for pairs in batched(self.matches, _PAIR_BATCH_SIZE, strict=False):
            edges = labels[np.concatenate([self.matches[pair] + starts[list(pair)] for pair in pairs])]
            graph = coo_array((np.ones(len(edges)), edges.T), (starts[-1],) * 2)
            labels = csgraph.connected_components(graph, directed=False)[1][labels]
        order = np.argsort(labels, kind="stable")
        points, photos = labels[order].astype(np.int64), np.arange(len(self.features)).repeat(np.diff(starts))[order]
        tracks = Tracks(points, photos, np.concatenate([features.pixels for features in self.features])[order])
        _, inverse, counts = np.unique(points * len(starts) + photos, return_inverse=True, return_counts=True)
        tracks, point_mask = tracks.filter_observations(counts[inverse] == 1)
        return tracks, np.split(np.where(point_mask, np.cumsum(point_mask) - 1, -1)[labels], starts[1:-1])

    def sample_matches(self, survey: Survey) -> Matches:
        """The matches of about 200 evenly spread points per photo, and about 30 others for each pair."""
        tracks, point_indices = self.build_tracks()
        is_sampled = np.append(tracks.sample_evenly(survey, 200), False)
        return {
            (a, b): rows[is_sampled[point_indices[a][rows[:, 0]]] | (np.arange(len(rows)) % (len(rows) // 30 + 1) == 0)]
            for (a, b), rows in self.matches.items()
            if len(rows)
        }


def find_neighbour_pairs(positions_m: Float64, count: int) -> set[Pair]:
    """Pair each photo with the `count` nearest by `positions_m` [photos, n], and with the nearest in each quadrant.

    Photos lie much closer along a flight line than across, so the nearest alone could leave the lines disconnected.
    """
    total = len(positions_m)
    distances, nearest = KDTree(positions_m).query(positions_m, list(range(1, min(8 * count, total) + 1)))
    photos = np.broadcast_to(np.arange(total)[:, None], nearest.shape)
    graph = coo_array((distances.ravel() + 1e-6, (photos.ravel(), nearest.ravel())), (total, total))
    pairs = list(zip(photos[:, : count + 1].flat, nearest[:, : count + 1].flat, strict=True))
    pairs += zip(*csgraph.minimum_spanning_tree(graph).nonzero(), strict=True)
    bearings = np.arctan2(positions_m[nearest, 1] - positions_m[:, 1:2], positions_m[nearest, 0] - positions_m[:, :1])
    quadrants = np.round((bearings - bearings[:, min(1, total - 1), None]) / (np.pi / 2)) % 4
    for quadrant in range(4):
        mask = (quadrants == quadrant) & (distances > 0)
        pairs += [(photo, nearest[photo, mask[photo].argmax()]) for photo in np.flatnonzero(mask.any(1))]
    return {(int(min(pair)), int(max(pair))) for pair in pairs if pair[0] != pair[1]}
