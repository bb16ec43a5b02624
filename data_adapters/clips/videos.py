"""A video as a frame sequence, read by seeking, so that long footage needs neither memory nor disk space."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_adapters.clips.sequences import Frame, FrameSequence
from data_adapters.photos.video import open_video, to_display_pixels
from water_core.errors import SurveyError

_MAX_DECODED_GAP = 60
"""In frames. A longer gap is faster to seek over than to decode."""


def _seek_to_frame(stream: Any, timestamps: NDArray[np.int64], index: int) -> Iterator[Any]:
    """Decode from frame `index` or earlier. A container without an index, such as MTS, seeks to a later key frame."""
    for backoff in (0, *(8 << exponent for exponent in range(20))):
        # Decoding timestamps precede presentation timestamps, so seek to one second before the first.
        timestamp = timestamps[index - backoff] if backoff <= index else timestamps[0] - 1 / stream.time_base
        stream.container.seek(int(timestamp), stream=stream)
        first = next(decoded := stream.container.decode(stream), None)
        if first and first.pts is not None and (first.pts <= timestamps[index] or backoff > index):
            return chain([first], decoded)
        if backoff > index:
            break
    return iter(())


def _read_frames(path: Path, timestamps: NDArray[np.int64], frame_indices: Sequence[int]) -> Iterator[Frame]:
    with open_video(path) as stream:
        frame: Any = None
        for previous, index in zip((None, *frame_indices), frame_indices, strict=False):
            if previous is None or index - previous > _MAX_DECODED_GAP:
                frame, decoded = None, _seek_to_frame(stream, timestamps, index)
            while frame is None or (frame.pts or 0) < timestamps[index]:
                if (frame := next(decoded, None)) is None:
                    raise SurveyError(path, f"frame {index} cannot be decoded", "copy it again, or convert it to MP4")
            yield Frame(np.ascontiguousarray(to_display_pixels(frame, stream)))


def open_video_sequence(path: Path) -> FrameSequence:
    with open_video(path) as stream:
        packets = (packet for packet in stream.container.demux(stream) if not (packet.is_discard or packet.is_corrupt))
        timestamps = np.unique([packet.pts for packet in packets if packet.pts is not None])
    if not len(timestamps):
        raise SurveyError(path, "holds no frames with timestamps", "convert it to MP4")
    return FrameSequence(str(path), len(timestamps), partial(_read_frames, path, timestamps))
