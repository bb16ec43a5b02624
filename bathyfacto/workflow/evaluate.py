"""Evaluating a feed-forward network on labelled data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from data_adapters.clips.clips import Clips
from data_adapters.clips.sequences import FrameSequence
from data_adapters.clips.sources import open_clips
from water_core.errors import BathyfactoError, SurveyError
from water_core.progress import Progress, ignore_progress
from water_core.records import RecordFormat
from water_recon.architecture import compute_frame_size
from water_recon.evaluation.scores import GroundTruth, MetricAccumulator
from water_recon.loading import load_reconstructor
from water_recon.prediction import Prediction
from water_recon.weights import Announce

FORMAT = RecordFormat("bathyfacto evaluation", 1)
MAX_FRAMES = 200


@dataclass(frozen=True)
class Protocol:
    """The frames that the network receives, and the depths that are scored. `bathyfacto evaluate` documents each."""

    frames: int = 10
    stride: int | None = None
    shuffle: bool = False
    max_depth: float = 30.0

    def __post_init__(self) -> None:
        if not 1 <= self.frames <= MAX_FRAMES:
            raise BathyfactoError("`frames`", f"{self.frames} is out of range", f"give 1 to {MAX_FRAMES}")
        for name in "stride", "max_depth":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise BathyfactoError(f"`{name}`", f"{value} is out of range", "give more than 0")


@dataclass(frozen=True)
class Evaluation:
    """The metrics of one source. Those that its labels do not allow are absent."""

    source: str
    clips: int
    frames: int
    model: dict[str, float]
    baseline: dict[str, float]
    """Of the best fixed depth map, identity rotations, and the input images."""


def _open_labelled_clips(source: Path) -> Clips:
    sequences = [s for s in open_clips([source]).sequences if s.has_depth or s.world_from_cameras is not None]
    if not sequences:
        remedy = "give labelled data, such as `bathyfacto simulate` writes"
        raise SurveyError(source, "has neither depth maps nor poses", remedy)
    return Clips(sequences, cache_megabytes=0)


def evaluate_clips(
    name: str,
    clips: Clips,
    predict: Callable[[np.ndarray], Prediction],
    long_side: int,
    protocol: Protocol,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """`predict` receives 8-bit frames in whole patches, `long_side` pixels long, and must return maps of that size."""

    @cache
    def read_size(sequence: FrameSequence) -> tuple[int, int]:
        height, width = next(iter(sequence.read_frames([0]))).image.shape[:2]
        return compute_frame_size(height, width, long_side)[::-1]

    metrics = MetricAccumulator()
    selections = list(clips.split_sequences(protocol.frames, protocol.stride))
    for clip_index, (sequence, frame_indices) in enumerate(selections):
        progress(f"Evaluating {name}", clip_index, len(selections))
        clip = clips.read_clip(sequence, frame_indices, read_size(sequence))
        order = np.arange(len(frame_indices))
        if protocol.shuffle:
            np.random.default_rng(clip_index).shuffle(order)
        prediction = Prediction._make(x if x is None else x[np.argsort(order)] for x in predict(clip.images[order]))
        truth = GroundTruth._make(getattr(clip, field) for field in GroundTruth._fields)
        metrics.add_clip(prediction, truth, protocol.max_depth if sequence.is_metric else math.inf)
    model, baseline = metrics.compute_summaries()
    if not model:
        cause = f"has no depths within {protocol.max_depth:g} m, and no clip of two posed frames"
        raise SurveyError(name, cause, "check its depth maps, `max_depth` and `frames`")
    return Evaluation(name, len(selections), sum(len(indices) for _, indices in selections), model, baseline)


def evaluate_network(
    sources: Sequence[Path],
    weights: str | Path,
    protocol: Protocol | None = None,
    device: str | None = None,
    progress: Progress = ignore_progress,
    announce: Announce = print,
) -> list[Evaluation]:
    """One result per source, which is a path for `open_clips`. `weights` is as for `load_reconstructor`."""
    if not sources:
        raise BathyfactoError("evaluate", "no data is given", "give a directory with depth maps or poses")
    named_clips = [(str(source), _open_labelled_clips(source)) for source in sources]
    model = load_reconstructor(weights, device, announce)
    long_side = model.network.arch.long_side
    return [evaluate_clips(*pair, model.predict, long_side, protocol or Protocol(), progress) for pair in named_clips]
