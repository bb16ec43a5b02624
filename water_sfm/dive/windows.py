"""A long sequence as overlapping windows, each predicted in its own frame and scale, and merged into one."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from water_core.arrays import Float32, Float64
from water_sfm.similarity import make_affine

type Predictions = list[FramePrediction]


class FramePrediction(NamedTuple):
    """One frame of a `water_recon.prediction.Prediction`."""

    pose: Float64
    intrinsics: Float32
    depth: Float32
    confidence: Float32
    restored: Float32 | None = None
    water: Float32 | None = None


def split_into_windows(count: int, length: int) -> list[range]:
    """Windows of equal `length` that overlap by a quarter of it or more, and by at least two frames if they can."""
    if count <= length:
        return [range(count)]
    stride = max(length - max(length // 4, 2), 1)
    starts = np.linspace(0, count - length, -((length - count) // stride) + 1).round().astype(int)
    return [range(start, start + length) for start in starts]


def _estimate_scale(target: FramePrediction, source: FramePrediction) -> float:
    confidence = target.confidence * source.confidence * (target.depth > 0) * (source.depth > 0)
    mask = (confidence >= np.median(confidence)) & (confidence > 0)
    return float(np.median(target.depth[mask].astype(float) / source.depth[mask])) if mask.any() else 1.0


def _align_window(overlap: Predictions, window: Predictions) -> Iterator[FramePrediction]:
    """Transform `window` so that its first frames match `overlap`.

    The rotation comes from the cameras' axes and the scale from their depths, since their positions may be collinear.
    """
    target, source = (np.array([frame.pose for frame in frames[: len(overlap)]], float) for frames in (overlap, window))
    scale = float(np.exp(np.mean(np.log(list(map(_estimate_scale, overlap, window, strict=False))))))
    rotation = Rotation.from_matrix(target[:, :3, :3] @ source[:, :3, :3].mT).mean().as_matrix()
    translation = (target[:, :3, 3] - scale * source[:, :3, 3] @ rotation.T).mean(0)
    for frame in window:
        pose = make_affine(rotation @ frame.pose[:3, :3], scale * rotation @ frame.pose[:3, 3] + translation)
        water = None if frame.water is None else (frame.water / [[scale], [scale], [1]]).astype(np.float32)
        yield frame._replace(pose=pose, depth=frame.depth * np.float32(scale), water=water)


def merge_windows(count: int, length: int, predict_window: Callable[[range], Predictions]) -> Iterator[FramePrediction]:
    """Each frame in order, from the window whose middle is nearer. Two windows are in memory at a time."""
    windows, overlap, start = split_into_windows(count, length), list[FramePrediction](), 0
    for window, next_window in zip_longest(windows, windows[1:], fillvalue=range(count, count)):
        frames = list(_align_window(overlap, predict_window(window))) if overlap else predict_window(window)
        stop = (window.stop + next_window.start) // 2
        yield from frames[start - window.start : stop - window.start]
        overlap, start = frames[next_window.start - window.start :], stop
