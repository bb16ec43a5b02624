"""A survey's initial poses and depth maps, from a feed-forward network. torch is imported only when it runs."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from water_core.arrays import Array, Float64
from water_core.depth_files import save_depth
from water_core.errors import SurveyError
from water_core.photo_reader import PhotoReader
from water_core.progress import Progress
from water_core.survey import Survey
from water_sfm.dive.windows import FramePrediction, merge_windows
from water_sfm.matching.features import read_photo

_DEFAULT_MODEL, _MAX_SIDE = "lsxi77777/Wat3R", 1036
_MIN_CONFIDENCE_RATIO = 0.3
"""A depth is dropped if its confidence is below this fraction of its photo's upper quartile."""


class NetworkEstimate(NamedTuple):
    survey: Survey  # With the network's poses, focal lengths and depth maps, in an arbitrary unit.
    water: Float64 | None  # Rows as in `Optics`, per that unit, [3, 3].


def find_cached_weights() -> Path | None:
    """The default model's name, if it is downloaded already."""
    from huggingface_hub import try_to_load_from_cache

    is_cached = isinstance(try_to_load_from_cache(_DEFAULT_MODEL, "model.safetensors"), str)
    return Path(_DEFAULT_MODEL) if is_cached else None


def describe_weight_sources() -> str:
    from water_recon.weights import WEIGHTS_REMEDY

    return f"with `weights`, {WEIGHTS_REMEDY}"


def _get_frame_size(survey: Survey) -> tuple[int, int]:
    first, *_ = lenses = list(map(survey.get_lens, survey.photos))
    for photo, lens in zip(survey.photos, lenses, strict=True):
        if abs(lens.width * first.height / (lens.height * first.width) - 1) > 0.03:
            cause = f"has another aspect ratio than {survey.photos[0].name}, and the network accepts only one"
            raise SurveyError(photo.name, cause, "omit it, or omit `weights`")
    scale = min(_MAX_SIDE / max(first.width, first.height), 1)
    return round(first.width * scale), round(first.height * scale)


def predict_survey(
    survey: Survey, reader: PhotoReader, weights: Path, directory: Path, progress: Progress
) -> NetworkEstimate:
    """Run the photos through the network in order. Depth maps and restored images are written to `directory`."""
    from water_recon.loading import load_reconstructor

    size, notes = _get_frame_size(survey), []

    def announce_download(text: str) -> None:
        print(text, flush=True)
        notes.append(text.replace("Downloading", "Downloaded"))

    network = load_reconstructor(weights, announce=announce_download)

    @lru_cache(network.window)
    def read_frame(index: int) -> Array:
        return cv2.resize(read_photo(survey, survey.photos[index], reader), size, interpolation=cv2.INTER_AREA)[..., :3]

    def predict_window(window: range) -> list[FramePrediction]:
        progress("Predicting poses", window.start, len(survey.photos))
        tensors = network.predict(np.stack(list(map(read_frame, window))))
        return [FramePrediction._make(t if t is None else t[k].numpy() for t in tensors) for k in range(len(window))]

    photos, focals_px, waters = list(survey.photos), np.empty(len(survey.photos)), []
    for index, frame in enumerate(merge_windows(len(photos), network.window, predict_window)):
        lens = survey.get_lens(photos[index])
        is_valid = (frame.confidence >= _MIN_CONFIDENCE_RATIO * np.quantile(frame.confidence, 0.75)) & (frame.depth > 0)
        path = save_depth(frame.depth * is_valid, directory / f"{index:05d}.npy")
        photos[index] = replace(photos[index], local_from_camera=frame.pose.astype(float), depth=path)
        focals_px[index] = np.mean(frame.intrinsics[:2] * [lens.width, lens.height] / frame.depth.shape[::-1])
        if frame.restored is not None:
            restored = (255 * frame.restored.transpose(1, 2, 0).clip(0, 1) + 0.5).astype(np.uint8)
            Image.fromarray(restored).save(path.with_suffix(".png"), compress_level=1)
        waters += [] if frame.water is None else [frame.water]
    lenses, lens_indices = list(survey.lenses), np.array([photo.lens_index for photo in photos])
    for index in np.unique(lens_indices):
        focal_px = max(float(np.median(focals_px[lens_indices == index])), 0.2 * size[0])
        lenses[index] = replace(lenses[index], fx=focal_px, fy=focal_px)
    survey = replace(survey, photos=tuple(photos), lenses=tuple(lenses)).add_notes(*notes)
    return NetworkEstimate(survey, np.median(waters, 0) if waters else None)
