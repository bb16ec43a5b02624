"""Sharp, evenly spaced keyframes from a video, which is read once and never held in memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from water_core.contrast import normalize_contrast_uint8
from water_core.errors import SurveyError
from water_core.photo_cache import MAX_SIDE
from water_core.progress import Progress

MAX_SECONDS, MAX_FRAMES, MAX_MEGAPIXELS = 1200, 2000, 40
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mxf,asf"  # No playlists: they name other files and URLs to read.
_CANDIDATES_PER_S, _TRACKING_SIDE_PX = 15, 320
_MIN_MOTION, _MAX_MOTION = 0.05, 0.09  # Between keyframes, as fractions of the long side.
_UNTRACKED_INTERVAL_S = 0.7  # Between keyframes where tracking fails.
_CLIP_REMEDY = "give a part of it, as in `clip=60 360`"


class _Candidate(NamedTuple):
    time_s: float
    frame: Any
    thumbnail: NDArray[np.uint8]
    sharpness: float


def has_drone_subtitles(video: Path) -> bool:
    """Drones write their altitude into a subtitle file beside the video."""
    for subtitles in filter(Path.is_file, map(video.with_suffix, (".srt", ".SRT"))):
        with subtitles.open("rb") as file:
            if re.search(rb"rel_alt|abs_alt|BAROMETER|\bH\.S\b", file.read(4096)):
                return True
    return False


def _create_candidate(time_s: float, frame: Any) -> _Candidate:
    scale = min(2 * _TRACKING_SIDE_PX / max(frame.width, frame.height), 1)
    size = {"width": round(frame.width * scale), "height": round(frame.height * scale)}
    grey = frame.to_ndarray(format="gray", interpolation="AREA", **size).astype(np.float32)
    # A ratio of fine to coarse detail depends on neither the exposure nor the veiling light.
    fine, coarse = cv2.GaussianBlur(grey, (0, 0), 0.8), cv2.blur(grey, (7, 7))
    sharpness = cv2.norm(cv2.Laplacian(fine, -1)) / (cv2.norm(coarse - cv2.blur(coarse, (15, 15))) + 1e-3)
    scale = min(_TRACKING_SIDE_PX / max(grey.shape), 1)
    thumbnail = cv2.resize(fine, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return _Candidate(time_s, frame, normalize_contrast_uint8(thumbnail, 5.0), sharpness)


def _compute_flow(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The optical flow on an 8 x 8 grid, as fractions of the long side, [64, 2]; NaN where tracking fails."""
    grid = np.dstack(np.meshgrid(*[np.linspace(0.1, 0.9, 8)] * 2)).reshape(-1, 2)
    pixels = (grid * first.shape[::-1]).astype(np.float32)
    if first.shape != second.shape:
        return pixels * np.nan
    track_pixels: Any = cv2.calcOpticalFlowPyrLK
    forward, forward_status, _ = track_pixels(first, second, pixels, None, maxLevel=4)
    backward, backward_status, _ = track_pixels(second, first, forward, None, maxLevel=4)
    is_valid = (forward_status & backward_status > 0) & (np.linalg.norm(backward - pixels, axis=1, keepdims=True) < 0.7)
    return np.where(is_valid, forward - pixels, np.nan) / max(first.shape)


def _measure_motion(total_flow: NDArray[np.float64], untracked_motion: float) -> float:
    return float(np.quantile(np.linalg.norm(total_flow, axis=1), 0.7)) + untracked_motion


def _select_keyframes(candidates: Iterator[_Candidate]) -> Iterator[_Candidate]:
    """Each is the sharpest candidate between `_MIN_MOTION` and `_MAX_MOTION` from the previous keyframe."""
    previous = best = None
    total_flow = flow_at_best = np.zeros((64, 2))  # Summed as vectors, so that camera shake cancels.
    untracked_motion = untracked_at_best = 0.0
    min_motion, max_motion = 0.0, _MAX_MOTION - _MIN_MOTION  # For the first keyframe.
    for candidate in candidates:
        if previous:
            flow = _compute_flow(previous.thumbnail, candidate.thumbnail)
            if (is_tracked := np.isfinite(flow[:, 0])).sum() >= 8:
                total_flow = total_flow + np.where(is_tracked[:, None], flow, np.median(flow[is_tracked], 0))
            else:
                step = min(_MAX_MOTION * (candidate.time_s - previous.time_s) / _UNTRACKED_INTERVAL_S, _MAX_MOTION)
                untracked_motion = max(untracked_motion + step, _MIN_MOTION)
        previous = candidate
        if best and _measure_motion(total_flow, untracked_motion) > max_motion:
            yield best
            best, min_motion, max_motion = None, _MIN_MOTION, _MAX_MOTION
            total_flow, untracked_motion = total_flow - flow_at_best, untracked_motion - untracked_at_best
        is_sharpest = best is None or candidate.sharpness > best.sharpness
        if is_sharpest and _measure_motion(total_flow, untracked_motion) >= min_motion:
            best, flow_at_best, untracked_at_best = candidate, total_flow, untracked_motion
    if best:
        yield best


@contextmanager
def open_video(video: Path) -> Iterator[Any]:
    """Yield its video stream."""
    import av

    try:
        with av.open(str(video.absolute()), options={"format_whitelist": _CONTAINERS}) as container:
            if (stream := container.streams.best("video")) is None:
                raise SurveyError(video, "has no video stream", "give a video, or a directory of photos")
            if stream.width * stream.height > MAX_MEGAPIXELS * 1e6:  # type: ignore[attr-defined]
                raise SurveyError(video, f"its frames have more than {MAX_MEGAPIXELS} million pixels", "downscale it")
            yield stream
    except av.FFmpegError as error:
        cause = f"cannot be read as a video ({error.strerror})"
        raise SurveyError(video, cause, "copy it again, or give an MP4, MOV, MKV, AVI or MTS file") from error


def _read_frames(stream: Any, video: Path, clip_s: tuple[float, float], progress: Progress) -> Iterator[_Candidate]:
    stream.thread_type = "AUTO"
    container, (start_s, end_s) = stream.container, clip_s
    duration_s = min(end_s, container.duration / 1e6 if container.duration else start_s) - start_s
    duration_error = SurveyError(video, f"is longer than {MAX_SECONDS // 60} minutes", _CLIP_REMEDY)
    if duration_s > MAX_SECONDS:
        raise duration_error
    stream_start_s = float((stream.start_time or 0) * stream.time_base)
    if start_s:
        container.seek(int((stream_start_s + start_s) / stream.time_base), stream=stream)
    previous_s = -np.inf
    for index, frame in enumerate(container.decode(stream)):
        time_s = index / float(stream.guessed_rate or 25) if frame.time is None else frame.time - stream_start_s
        if time_s > end_s:
            break
        if max(time_s - start_s, index / 480) > MAX_SECONDS:
            raise duration_error
        if time_s >= start_s and time_s - previous_s > 0.9 / _CANDIDATES_PER_S and not frame.is_corrupt:
            progress("Choosing frames", int(time_s - start_s), int(duration_s) or None)
            yield _create_candidate(previous_s := time_s, frame)


def to_display_pixels(frame: Any, stream: Any) -> NDArray[np.uint8]:
    """RGB with square pixels and the display rotation applied, at most `MAX_SIDE` pixels on a side."""
    width, height = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
    scale = min(MAX_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels: Any = cv2.resize(frame.to_ndarray(format="rgb24"), size, interpolation=cv2.INTER_AREA)
    return np.rot90(pixels, round(frame.rotation / 90))


def extract_frames(video: Path, directory: Path, clip_s: tuple[float, float] | None, progress: Progress) -> list[Path]:
    """Write the keyframes into `directory`, each named by its time in milliseconds."""
    paths: list[Path] = []
    with open_video(video) as stream:
        for keyframe in _select_keyframes(_read_frames(stream, video, clip_s or (0, np.inf), progress)):
            if len(paths) == MAX_FRAMES:
                raise SurveyError(video, f"needs over {MAX_FRAMES:,} frames by {keyframe.time_s:.0f} s", _CLIP_REMEDY)
            paths.append(directory / f"frame_{round(keyframe.time_s * 1000):08d}.jpg")
            Image.fromarray(to_display_pixels(keyframe.frame, stream)).save(paths[-1], quality=97, subsampling=0)
    if len(paths) < 3:
        cause = f"shows {len(paths)} distinct views{' within `clip`' * bool(clip_s)}, where 3 are needed"
        raise SurveyError(video, cause, "give an interval in which the camera moves")
    return paths
