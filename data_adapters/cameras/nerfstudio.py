"""Nerfstudio's transforms.json."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from data_adapters.cameras.colmap import BROWN_MODELS
from data_adapters.cameras.documents import read_json
from data_adapters.cameras.lenses import DISTORTION_TERMS, UnusableLensError, assign_lenses, fit_fisheye
from data_adapters.cameras.records import FLIP_Y_Z, CameraFile, CameraRecord, check_photo_count, infer_space, to_array
from data_adapters.photos.decoding import get_stored_size, open_image
from data_adapters.photos.names import PHOTO_SUFFIXES
from water_core.lens import Lens


def _read_image_size(frame: dict[str, Any], path: Path) -> tuple[int, int]:
    if "w" in frame and "h" in frame:
        return int(float(frame["w"])), int(float(frame["h"]))
    candidates = (path.parent / (frame["file_path"] + suffix) for suffix in ("", *PHOTO_SUFFIXES))
    if (image_path := next(filter(Path.is_file, candidates), None)) is None:
        raise ValueError(f"it gives no w and h, and {frame['file_path']} is missing")
    with open_image(image_path) as image:
        return get_stored_size(image)


def _parse_calibration(frame: dict[str, Any], path: Path) -> tuple[str, Lens]:
    """The camera model's name and its terms."""
    width, height = _read_image_size(frame, path)
    has_only_angle = "fl_x" not in frame and "camera_angle_x" in frame
    fx = width / 2 / math.tan(frame["camera_angle_x"] / 2) if has_only_angle else frame["fl_x"]
    lengths = [fx, frame.get("fl_y", fx), frame.get("cx", width / 2), frame.get("cy", height / 2)]
    distortion = frame.get("distortion_params") or [frame.get(name, 0) for name in DISTORTION_TERMS]
    model = "OPENCV_FISHEYE" if frame.get("is_fisheye") else frame.get("camera_model", "OPENCV")
    fx, fy, cx, cy = to_array(lengths, 4).tolist()
    return str(model).strip().upper(), Lens(width, height, fx, fy, cx, cy, 0.0, *to_array(distortion, 6).tolist())


def _create_lens(calibration: tuple[str, Lens]) -> Lens:
    model, terms = calibration
    if model not in (*BROWN_MODELS, "OPENCV_FISHEYE"):
        raise UnusableLensError(f"the unsupported camera model {model!r}")
    return terms if model in BROWN_MODELS else fit_fisheye(terms)


def read_transforms(path: Path) -> CameraFile:
    """Inverts the transform and scale that `ns-process-data` applied to the poses."""
    document = read_json(path)
    frames = sorted(document.pop("frames"), key=lambda frame: frame["file_path"])
    check_photo_count(len(frames), path)
    usable, notes = assign_lenses(frames, lambda frame: _parse_calibration(document | frame, path), _create_lens, path)
    applied = to_array(document.get("applied_transform", np.eye(4))[:3], 3, 4)
    inverse, scale = np.linalg.inv(applied[:, :3]), float(document.get("applied_scale", 1))
    cameras = []
    for frame, lens in usable:
        pose = to_array(frame["transform_matrix"][:3], 3, 4)
        centre = inverse @ (pose[:, 3] / scale - applied[:, 3])
        cameras.append(CameraRecord(frame["file_path"], lens, inverse @ pose[:, :3] @ FLIP_Y_Z, centre))
    return CameraFile("Nerfstudio", cameras, infer_space(cameras), notes=notes)
