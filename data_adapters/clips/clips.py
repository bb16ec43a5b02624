"""Drawing clips of overlapping frames from frame sequences, for training and evaluation."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_adapters.clips.overlap import compute_overlaps, estimate_image_shift
from data_adapters.clips.resampling import Size, resample_frame
from data_adapters.clips.sequences import Frame, FrameSequence
from water_core.arrays import Float32
from water_core.errors import SurveyError

_MAX_STRIDE = 30
"""Frames between neighbours in a drawn clip: a second of video."""
_SEGMENT_LENGTH = 100
"""Frames in the segments into which Ren et al. split a sequence for evaluation."""
_MIN_OVERLAP, _MAX_SHIFT = 0.5, 0.25
_ATTEMPTS_FOR_GOOD_OVERLAP, _MAX_ATTEMPTS = 20, 500
"""After the first limit any overlap is accepted, so that mostly empty depth maps do not abort training."""


@dataclass(frozen=True)
class Clip:
    """Frames in capture order. Unknown labels are None. A batch has one more leading axis."""

    name: str
    frame_indices: NDArray[np.int64]
    images: NDArray[np.uint8]
    """sRGB, [frames, height, width, 3]."""
    depth: Float32 | None
    """The camera's z, 0 where unknown: [frames, height, width]."""
    world_from_cameras: Float32 | None
    """[frames, 4, 4]; x right, y down, z forward. The world's origin is at the first camera, to suit float32."""
    intrinsics: Float32 | None
    """fx, fy, cx, cy of the undistorted images, [frames, 4]. The first pixel's centre is at 0.5."""
    static: NDArray[np.bool_] | None
    """False on moving objects, [frames, height, width]."""
    clear: NDArray[np.uint8] | None
    """The images without the water."""


def _stack_labels(labels: Sequence[Any]) -> Any:
    return None if any(label is None for label in labels) else np.stack(labels)


def _count_bytes(frame: Frame) -> int:
    return 1000 + sum(value.nbytes for value in frame if isinstance(value, np.ndarray))


@dataclass
class _FrameCache:
    """A least-recently-used cache of resampled frames."""

    free_bytes: float
    frames: OrderedDict[tuple[FrameSequence, int, Size], Frame] = field(default_factory=OrderedDict)

    def read_frames(self, sequence: FrameSequence, frame_indices: Sequence[int], size: Size) -> list[Frame]:
        missing = sorted({index for index in frame_indices if (sequence, index, size) not in self.frames})
        for index, frame in zip(missing, sequence.read_frames(missing) if missing else (), strict=True):
            self.frames[sequence, index, size] = frame = resample_frame(frame, size)
            self.free_bytes -= _count_bytes(frame)
        for index in frame_indices:
            self.frames.move_to_end((sequence, index, size))
        frames = [self.frames[sequence, index, size] for index in frame_indices]
        while self.free_bytes < 0:
            self.free_bytes += _count_bytes(self.frames.popitem(last=False)[1])
        return frames


class Clips:
    """A draw depends only on its arguments, so training resumes exactly from its step. Not thread-safe."""

    def __init__(self, sequences: Sequence[FrameSequence], cache_megabytes: float = 1000) -> None:
        self.sequences, self._cache = tuple(sequences), _FrameCache(cache_megabytes * 1e6)
        self._frame_counts = np.array([sequence.frame_count for sequence in sequences])
        self.max_frame_count = int(self._frame_counts.max(initial=0))
        self._max_strides: dict[FrameSequence, int] = {}

    def __len__(self) -> int:
        return len(self.sequences)

    def labelled(self) -> Clips:
        """The sequences that have depth maps and poses, possibly none. They share this cache."""
        subset = Clips([sequence for sequence in self.sequences if sequence.is_labelled])
        subset._cache = self._cache
        return subset

    def read_clip(self, sequence: FrameSequence, frame_indices: Sequence[int], size: Size) -> Clip:
        """A frame whose aspect ratio differs from that of `size` is cropped about its centre."""
        frames = self._cache.read_frames(sequence, frame_indices, size)
        images, lenses, depths, statics, clears = zip(*frames, strict=True)
        poses: Any = None
        if sequence.world_from_cameras is not None:
            poses = sequence.world_from_cameras[list(frame_indices)]
            poses[:, :3, 3] -= poses[0, :3, 3].copy()
            poses = poses.astype(np.float32)
        if any(static is not None for static in statics):
            statics = tuple(np.ones(size[::-1], bool) if static is None else static for static in statics)
        intrinsics = [lens and np.array([lens.fx, lens.fy, lens.cx, lens.cy], np.float32) for lens in lenses]
        depth, *labels = map(_stack_labels, (depths, intrinsics, statics, clears))
        return Clip(sequence.name, np.array(frame_indices), np.stack(images), depth, poses, *labels)

    def _sample_overlapping_frames(
        self, sequence: FrameSequence, length: int, size: Size, rng: np.random.Generator
    ) -> tuple[float, list[int]]:
        """The minimum overlap of neighbours, and `length` indices whose steps are as long as `_MIN_OVERLAP` allows."""
        poses = sequence.world_from_cameras
        assert poses is not None
        stride = int(rng.integers(1, 1 + np.clip((len(poses) - 1) // max(length - 1, 1), 1, _MAX_STRIDE)))
        indices, min_overlap = [int(rng.integers(len(poses) - stride * (length - 1)))], 1.0
        while len(indices) < length:
            (frame,), last = self._cache.read_frames(sequence, indices[-1:], size), indices[-1]
            overlaps = compute_overlaps(frame, poses[last], poses[last + 1 : last + 1 + stride])
            step = max(1, int(np.logical_and.accumulate(overlaps >= _MIN_OVERLAP).sum()))
            indices.append(last + step)
            min_overlap = min(min_overlap, overlaps[step - 1])
        return min_overlap, indices

    def _estimate_max_stride(self, sequence: FrameSequence) -> int:
        """From the optical flow at three positions in `sequence`."""
        if sequence not in self._max_strides:
            starts = np.unique(np.linspace(0, sequence.frame_count - 2, 5)[1:-1].astype(int)).tolist()
            pairs = (self._cache.read_frames(sequence, [start, start + 1], (128, 96)) for start in starts)
            shift = float(np.median([estimate_image_shift(first.image, second.image) for first, second in pairs]))
            self._max_strides[sequence] = max(1, int(_MAX_SHIFT / max(shift, _MAX_SHIFT / _MAX_STRIDE)))
        return self._max_strides[sequence]

    def _draw_clip(self, length: int, size: Size, rng: np.random.Generator) -> Clip:
        if not 1 <= length <= self.max_frame_count:
            cause = f"a clip of {length} frames was requested, and the longest sequence has {self.max_frame_count}"
            raise SurveyError(self.sequences[0].name if self.sequences else "the data", cause, "give longer sequences")
        # The square root discounts long sequences, whose frames are redundant.
        cumulative_weights = np.cumsum(np.sqrt(self._frame_counts) * (self._frame_counts >= length))
        candidates = []
        for attempt in range(_MAX_ATTEMPTS):
            sequence = self.sequences[cumulative_weights.searchsorted(rng.uniform(0, cumulative_weights[-1]), "right")]
            if not sequence.is_labelled:
                count = sequence.frame_count
                max_stride = min(self._estimate_max_stride(sequence), (count - 1) // (length - 1)) if length > 1 else 1
                stride = int(rng.integers((max_stride + 2) // 3, max_stride + 1))
                start = int(rng.integers(count - stride * (length - 1)))
                return self.read_clip(sequence, range(start, start + stride * length, stride), size)
            candidates.append((*self._sample_overlapping_frames(sequence, length, size, rng), sequence))
            overlap, indices, sequence = max(candidates, key=lambda candidate: candidate[0])
            if overlap >= _MIN_OVERLAP / 2 or (overlap > 0 and attempt >= _ATTEMPTS_FOR_GOOD_OVERLAP):
                return self.read_clip(sequence, indices, size)
        cause = f"no {length} consecutive frames were found to have depths and to overlap"
        raise SurveyError(sequence.name, cause, "check the poses and the depth maps' unit, or request shorter clips")

    def draw(self, key: int | Sequence[int], frames: int, size: Size) -> Clip:
        """A clip of overlapping frames. `key` is any non-negative integers, such as (seed, step, rank)."""
        return self._draw_clip(frames, size, np.random.default_rng(key))

    def batch(self, key: int | Sequence[int], count: int, frames: int, size: Size) -> Clip:
        """`count` clips, stacked, with the labels that all of them have."""
        rng = np.random.default_rng(key)
        clips = [self._draw_clip(frames, size, rng) for _ in range(count)]
        if any(clip.static is not None for clip in clips):
            all_static = np.ones(clips[0].images.shape[:3], bool)
            clips = [replace(clip, static=all_static) if clip.static is None else clip for clip in clips]
        arrays = (_stack_labels([getattr(clip, item.name) for clip in clips]) for item in fields(Clip)[1:])
        return Clip(", ".join(clip.name for clip in clips), *arrays)

    def split_sequences(self, length: int, stride: int | None = None) -> Iterator[tuple[FrameSequence, list[int]]]:
        """For evaluation: split every sequence into segments, and select up to `length` evenly spaced frames of each.

        A segment has at most `_SEGMENT_LENGTH` frames; with a `stride`, just enough for frames that far apart.
        """
        for sequence in self.sequences:
            if stride:
                span = stride * (length - 1) + 1
                for start in range(0, max(sequence.frame_count - span, 0) + 1, stride * length):
                    yield sequence, list(range(start, min(start + span, sequence.frame_count), stride))
                continue
            segment_count = -(-sequence.frame_count // max(_SEGMENT_LENGTH, length))
            for segment in np.array_split(np.arange(sequence.frame_count), segment_count):
                yield sequence, np.unique(np.linspace(segment[0], segment[-1], length).round().astype(int)).tolist()
