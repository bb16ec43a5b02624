"""SIFT features of a survey's photos."""

import tempfile
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Float64
from water_core.contrast import normalize_contrast_uint8
from water_core.photo_reader import PhotoReader, count_decoding_threads
from water_core.progress import Progress, map_in_threads
from water_core.survey import Photo, Survey
from water_sfm.tracks import Mask

_MAX_FEATURES, _BATCH_SIZE, _THUMBNAIL_PIXELS = 2500, 48, 100_000
_MAX_THREADS = 12  # Each takes about 150 MB.


class Features(NamedTuple):
    pixels: Float64  # [n, 2], in the photo at its full size.
    path: Path  # Of the descriptors [n, 128], which for thousands of photos would take a gigabyte of memory.

    @property
    def descriptors(self) -> NDArray[np.uint8]:
        return np.load(self.path)


def read_photo(survey: Survey, photo: Photo, reader: PhotoReader, downscale_factor: int = 1) -> NDArray[np.uint8]:
    assert photo.image is not None
    return reader.read_image(photo.image, survey.lenses[photo.lens_index], None, downscale_factor)


def _write_grey_image(survey: Survey, reader: PhotoReader, downscale_factor: int, directory: Path, index: int) -> Mask:
    """Returns which of its pixels hold data."""
    image = read_photo(survey, survey.photos[index], reader, downscale_factor)
    grey = cv2.cvtColor(image.astype(np.float32) if survey.underwater else image, cv2.COLOR_RGBA2GRAY)
    grey = normalize_contrast_uint8(grey, len(grey) / 30) if survey.underwater else grey
    (directory / f"{index}.pgm").write_bytes(cv2.imencode(".pgm", grey)[1].tobytes())
    return image[..., 3] == 255


def _run_sift(directory: Path, data_masks: dict[int, Mask]) -> Any:
    """Returns the open database. It works on files, because COLMAP's extractor for arrays holds the GIL."""
    import pycolmap

    pycolmap.logging.minloglevel = int(pycolmap.logging.Level.FATAL)
    options = pycolmap.FeatureExtractionOptions(num_threads=min(numba.get_num_threads(), _MAX_THREADS))
    options.sift.peak_threshold, options.sift.max_num_orientations = 0.0012, 1  # A bed has little contrast.
    # Octave -1 costs seven times as much, and only a thumbnail needs it.
    octaves = {f"{index}.pgm": -1 if mask.size < _THUMBNAIL_PIXELS else 0 for index, mask in data_masks.items()}
    for first_octave in set(octaves.values()):
        options.sift.first_octave, path = first_octave, directory / "features.db"
        names = [name for name, octave in octaves.items() if octave == first_octave]
        pycolmap.extract_features(path, directory, names, extraction_options=options, device=pycolmap.Device.cpu)
    return pycolmap.Database.open(path)


def _select_features(database: Any, index: int, has_data: Mask) -> tuple[Float64, NDArray[np.uint8]]:
    image_id = database.read_image_with_name(f"{index}.pgm").image_id
    keypoints = database.read_keypoints(image_id).reshape(-1, 6)
    descriptors = np.array(database.read_descriptors(image_id).data)
    column, row = keypoints[:, :2].clip(0, np.array(has_data.shape[::-1]) - 1).astype(int).T
    # Larger features are more robust to a change of viewpoint.
    order = np.argsort(-np.hypot(keypoints[:, 2], keypoints[:, 4]), kind="stable")
    order = order[has_data[row[order], column[order]]][:_MAX_FEATURES]
    order = order[descriptors[order].any(1)]
    return keypoints[order, :2].astype(np.float64), descriptors[order]


def extract_features(
    survey: Survey, reader: PhotoReader, factor: int, directory: Path, progress: Progress
) -> list[Features]:
    """From the photos downscaled by `factor`. The descriptors are stored in `directory`."""
    features = []
    for indices in batched(range(len(survey.photos)), _BATCH_SIZE, strict=False):
        progress("Finding features", indices[0], len(survey.photos))
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            write_image = partial(_write_grey_image, survey, reader, factor, Path(scratch))
            masks = map_in_threads(write_image, indices, max_workers=count_decoding_threads(survey))
            data_masks = dict(zip(indices, masks, strict=True))
            with _run_sift(Path(scratch), data_masks) as database:
                for index, has_data in data_masks.items():
                    pixels, descriptors = _select_features(database, index, has_data)
                    features.append(Features(pixels * factor, directory / f"{index}.npy"))
                    np.save(features[-1].path, descriptors)
    return features
