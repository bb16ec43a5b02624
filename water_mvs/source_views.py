"""The photos that best measure the range of another photo's surface, for stereo matching and for verifying it."""

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array
from water_core.photo_store import PhotoStore

MATCHED_VIEW_COUNT, MIN_VIEWS = 6, 3
"""The source views that a photo is matched against, and the photos that must agree on a supported sample."""
_RANKED_COUNT, _MAX_COUNT = 12, 48
_BEST_PARALLAX = np.radians(12)


def rank_source_views(store: PhotoStore, reference: int, points_m: Array, candidate_count: int) -> NDArray[np.int64]:
    """Of the `candidate_count` nearest photos, those that show any of the points [n, 3]: the best, then by distance.

    Each of the best shows, at a similar scale and with some parallax, the points that its predecessors cover least.
    """
    centres_m = store.local_from_cameras[:, :3, 3]
    candidates = np.argsort(np.linalg.norm(centres_m - centres_m[reference], axis=1))[:candidate_count]
    candidates = candidates[candidates != reference]
    is_visible = store.get_camera(candidates[:, None]).project_points(points_m).is_visible
    rays_m, source_rays_m = points_m - centres_m[reference], points_m - centres_m[candidates, None]
    range_m, source_range_m = np.linalg.norm(rays_m, axis=-1), np.linalg.norm(source_rays_m, axis=-1)
    parallax = np.arccos(((rays_m * source_rays_m).sum(-1) / (range_m * source_range_m)).clip(-1, 1 - 1e-12))
    scores = np.exp(-(np.log(parallax / _BEST_PARALLAX) ** 2) / 1.5 - np.log(source_range_m / range_m) ** 2 / 0.3)
    scores = (scores + 1e-6) * is_visible
    point_weights, is_available, ranked = np.ones(len(points_m)), is_visible.any(1), []
    for _ in range(min(_RANKED_COUNT, is_available.sum())):
        ranked.append(best := np.argmax(np.where(is_available, scores @ point_weights, -1)))
        point_weights *= 1 - 0.5 * scores[best]
        is_available[best] = False
    return candidates[[*ranked, *np.flatnonzero(is_available)]][:_MAX_COUNT]
