"""Errors of depth maps known up to scale. A clip's frames share one alignment; a true depth of 0 is unknown."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from water_core.arrays import Array, Float32

type Alignment = Literal["scale", "scale_shift"]
ALIGNMENTS: tuple[Alignment, ...] = ("scale", "scale_shift")
_MIN_DEPTH, _FIT_ITERATIONS = 1e-3, 6


class DepthErrors(NamedTuple):
    abs_rel: float
    """The mean of |predicted - true| / true."""
    delta: float
    """The fraction of pixels within a factor of 1.25."""
    rmse: float
    log10: float


def _compute_weighted_median(values: Array, weights: Array) -> Array:
    """Along the first axis: the m that minimises the sum of weight |m - value|."""
    order = np.argsort(values, 0)
    sums = np.cumsum(np.take_along_axis(weights, order, 0), 0, np.float64)
    return np.take_along_axis(values, np.take_along_axis(order, (2 * sums >= sums[-1]).argmax(0)[None], 0), 0)[0]


def _align_depths(predicted: Array, true: Array, alignment: Alignment) -> Array:
    """Fit a scale by least absolute error, or a scale and a shift by least squares."""
    if alignment == "scale":
        return predicted * _compute_weighted_median(true / predicted, predicted)
    centred = predicted - predicted.mean()
    sum_of_squares = centred @ centred
    return true.mean() + centred * (centred @ true / sum_of_squares if sum_of_squares > 1e-20 * true.size else 0)


def compute_depth_errors(predicted: Array, true: Array, alignment: Alignment, max_depth: float = np.inf) -> DepthErrors:
    """The maps have one shape, and at least one known depth. Aligned depths are clipped to `max_depth`."""
    is_valid = np.asarray(true) > 0
    predicted, true = (np.asarray(depth)[is_valid].astype(np.float64) for depth in (predicted, true))
    predicted = _align_depths(predicted.clip(1e-12), true, alignment).clip(_MIN_DEPTH, max_depth)
    errors, log_errors = np.abs(predicted - true), np.abs(np.log10(predicted / true))
    means = (errors / true).mean(), (log_errors < np.log10(1.25)).mean(), np.sqrt((errors**2).mean()), log_errors.mean()
    return DepthErrors(*map(float, means))


def fit_fixed_depth_map(clips: Sequence[Float32]) -> Float32:
    """The one map [h, w] with the least AbsRel over all `clips` [frames, h, w], each of which has its own scale.

    It is fitted to the ground truth, so a network that ignores its images can do no better. The fit alternates between
    the map and the scales: AbsRel is a weighted absolute error in either.
    """
    scales = [np.median(true[true > 0]) for true in clips]
    weights = np.concatenate([np.full((len(true), 1, 1), 1 / np.count_nonzero(true), np.float32) for true in clips])
    for _ in range(_FIT_ITERATIONS):
        maps = np.concatenate([true / scale for true, scale in zip(clips, scales, strict=True)])
        fixed_map = _compute_weighted_median(maps, np.divide(weights, maps, np.zeros_like(maps), where=maps > 0))
        ratios = ((true / fixed_map.clip(1e-12))[true > 0] for true in clips)
        scales = [_compute_weighted_median(ratio, 1 / ratio) for ratio in ratios]
    return fixed_map
