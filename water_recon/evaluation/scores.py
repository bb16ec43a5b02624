"""Every metric that a clip's labels allow, accumulated over clips, for a model and for trivial baselines."""

from collections import defaultdict
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from water_core.arrays import Array, Float32, Float64
from water_recon.evaluation.depth import ALIGNMENTS, compute_depth_errors, fit_fixed_depth_map
from water_recon.evaluation.images import compute_image_errors
from water_recon.evaluation.points import compute_point_errors, unproject_to_world
from water_recon.evaluation.poses import compute_pair_errors, compute_pose_auc, compute_trajectory_errors
from water_recon.prediction import Prediction

AUC_LIMITS_DEG = (5, 15, 30)
_MIN_PIXELS, _BASELINE_GRID, _BASELINE_CLIPS = 50, (36, 48), 1000


class GroundTruth(NamedTuple):
    """A clip at the size of the prediction's maps. A missing label is None."""

    images: Array
    """8-bit sRGB, [frames, h, w, 3]."""
    depth: Array = None
    """[frames, h, w]; 0 where unknown."""
    world_from_cameras: Array = None
    intrinsics: Array = None
    static: Array = None
    clear: Array = None


def has_evo() -> bool:
    return find_spec("evo") is not None


class _MetricSeries:
    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)
        self.rotation_errors_deg: list[Float64] = []

    def add_errors(self, errors: Any, suffix: str = "") -> None:
        for name, value in errors._asdict().items():
            self.values[name + suffix].append(value)

    def add_depth_errors(self, predicted: Array, true: Array, max_depth: float) -> None:
        for alignment in ALIGNMENTS:
            self.add_errors(compute_depth_errors(predicted, true, alignment, max_depth), f"_{alignment}")

    def compute_summary(self) -> dict[str, float]:
        """Means over the clips, and the median rotation error over all their pairs of frames."""
        summary = {name: float(np.mean(values)) for name, values in self.values.items()}
        if self.rotation_errors_deg:
            summary["rotation_median_deg"] = float(np.median(np.concatenate(self.rotation_errors_deg)))
        return summary


class MetricAccumulator:
    """The baselines are the best fixed depth map, identity rotations, and the input images."""

    def __init__(self) -> None:
        self._model, self._baseline = _MetricSeries(), _MetricSeries()
        self._depth_samples: list[tuple[Float32, float]] = []

    def _add_depth(self, prediction: Prediction, truth: GroundTruth, max_depth: float) -> None:
        depth = np.where(truth.depth <= max_depth, truth.depth, 0)
        if np.count_nonzero(depth) < _MIN_PIXELS:
            return
        self._model.add_depth_errors(prediction.depth, depth, max_depth)
        sides = zip(_BASELINE_GRID, depth.shape[1:], strict=True)
        rows, columns = (((np.arange(count) + 0.5) * side / count).astype(int) for count, side in sides)
        if (sample := depth[:, rows[:, None], columns]).any():
            self._depth_samples.append((sample, max_depth))
        masks = depth > 0 if truth.static is None else (depth > 0) & truth.static
        if truth.world_from_cameras is not None and masks.sum() >= _MIN_PIXELS:
            points = unproject_to_world(prediction.depth, prediction.intrinsics, prediction.world_from_cameras, masks)
            true_points = unproject_to_world(depth, truth.intrinsics, truth.world_from_cameras, masks)
            self._model.add_errors(compute_point_errors(points, true_points))

    def _add_poses(self, predicted: Array, true: Array) -> None:
        errors = compute_pair_errors(predicted, true)
        self._model.rotation_errors_deg.append(errors.rotation_deg)
        identities = np.tile(np.eye(4), (len(true), 1, 1))
        self._baseline.rotation_errors_deg.append(compute_pair_errors(identities, true).rotation_deg)
        for limit_deg in AUC_LIMITS_DEG:
            self._model.values[f"auc_{limit_deg}"].append(compute_pose_auc(errors, limit_deg))
        if len(true) > 2 and has_evo():  # A similarity fits any two positions exactly.
            self._model.add_errors(compute_trajectory_errors(predicted, true))

    def add_clip(self, prediction: Prediction, truth: GroundTruth, max_depth: float = np.inf) -> None:
        """True depths beyond `max_depth` are not scored."""
        if truth.depth is not None:
            self._add_depth(prediction, truth, max_depth)
        if truth.world_from_cameras is not None and len(truth.images) > 1:
            self._add_poses(prediction.world_from_cameras, truth.world_from_cameras)
        masks = np.ones(truth.images.shape[:3], bool) if truth.depth is None else truth.depth > 0
        is_underwater = truth.clear is not None and not np.array_equal(truth.clear, truth.images)
        if prediction.restored is not None and is_underwater and masks.any():
            clear = truth.clear / 255
            self._model.add_errors(compute_image_errors(prediction.restored.permute(0, 2, 3, 1), clear, masks))
            self._baseline.add_errors(compute_image_errors(truth.images / 255, clear, masks))

    def compute_summaries(self) -> tuple[dict[str, float], dict[str, float]]:
        """The model's metrics and the baselines', under the same names."""
        fixed_errors = _MetricSeries()
        if samples := self._depth_samples:
            fixed_map = fit_fixed_depth_map([depth for depth, _ in samples[:: len(samples) // _BASELINE_CLIPS + 1]])
            for depth, max_depth in samples:
                fixed_errors.add_depth_errors(np.broadcast_to(fixed_map, depth.shape), depth, max_depth)
        return self._model.compute_summary(), fixed_errors.compute_summary() | self._baseline.compute_summary()
