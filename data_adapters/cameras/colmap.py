"""A COLMAP sparse model, text or binary, with or without rigs."""

import mmap
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from data_adapters.cameras.lenses import UnusableLensError, assign_lenses, fit_lens
from data_adapters.cameras.records import CameraFile, CameraRecord, check_photo_count, infer_space, to_array
from data_adapters.photos.names import is_photo_name
from data_adapters.tables.delimited import read_text
from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.lens import Lens

FILE_STEMS = ("cameras", "images", "points3D", "rigs", "frames")
BROWN_MODELS = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_MAX_MEGABYTES, _MAX_POINTS_MEGABYTES, _MAX_POINT_COUNT = 4000, 200, 300_000
_RECORD_SIZES = {"images": (64, 8, 24), "points3D": (43, 8, 8), "frames": (64, 4, 16)}
"""Bytes in a binary record's fixed part, in its item count, and in each item."""
_ESCAPED_SPACE = "\x1f"


def _create_lens(camera: Any) -> Lens:
    """From a `pycolmap.Camera`. COLMAP's pixel origin is the image's corner, like ours."""
    model, names = camera.model.name, camera.params_info.replace(" ", "").split(",")
    terms = dict(zip(names, to_array(camera.params, len(names)).tolist(), strict=True))
    if model in BROWN_MODELS and not any(terms.pop(denominator_term, 0) for denominator_term in ("k4", "k5", "k6")):
        if "f" in terms:
            terms["fx"] = terms["fy"] = terms.pop("f")
        return Lens(camera.width, camera.height, **{"k1" if name == "k" else name: v for name, v in terms.items()})
    if "cx" not in terms:
        raise UnusableLensError(f"a {model} camera")

    def project_to_pixel(x: Float64, y: Float64) -> Float64:
        return camera.img_from_cam(np.column_stack([x.ravel(), y.ravel(), np.ones(x.size)])).T.reshape(2, *x.shape)

    return fit_lens(camera.width, camera.height, project_to_pixel, model)


def _check_record_lengths(path: Path) -> None:
    """pycolmap trusts the counts in a binary file, and exhausts the memory on a truncated one."""
    if path.stat().st_size < 8:
        raise ValueError(f"{path.name} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        record_count, offset = int.from_bytes(content[:8], "little"), 8
        if path.stem != "points3D":
            check_photo_count(record_count, path)
        if path.stem not in _RECORD_SIZES:
            return
        fixed_size, count_size, item_size = _RECORD_SIZES[path.stem]
        for _ in range(record_count):
            offset += fixed_size
            if path.stem == "images":  # Skip the null-terminated name.
                offset = content.find(b"\0", offset) + 1 or len(content)
            offset += count_size + item_size * int.from_bytes(content[offset : offset + count_size], "little")
            if offset > len(content):
                raise ValueError(f"{path.name} is truncated")


def _escape_name(line: str) -> str:
    """pycolmap ends a photo's name at its first space."""
    return " ".join([*(cells := line.split(None, 9))[:9], cells[-1].replace(" ", _ESCAPED_SPACE)])


def _stage_file(source: Path, target: Path) -> None:
    """Validate one file of the model, and copy it to where pycolmap will read it."""
    # Points can be triangulated again from the photos, so a large file is not worth parsing.
    if source.stem == "points3D" and not (source.is_file() and source.stat().st_size < _MAX_POINTS_MEGABYTES * 1e6):
        target.write_bytes(bytes(8 if source.suffix == ".bin" else 0))
    elif not source.is_file():
        if source.stem in ("cameras", "images"):
            raise SurveyError(source, "is missing", "copy the whole COLMAP model")
    elif source.stat().st_size > _MAX_MEGABYTES * 1e6:
        raise SurveyError(source, f"is larger than {_MAX_MEGABYTES} MB", "split the survey")
    elif source.suffix == ".bin":
        _check_record_lengths(source)
        source.copy(target)
    else:
        lines = [line.strip() for line in read_text(source, _MAX_MEGABYTES).splitlines()]
        if source.stem == "images":
            check_photo_count(len(lines) // 2, source)
            lines = [_escape_name(line) if is_photo_name(line[-8:]) and line[0] != "#" else line for line in lines]
        target.write_text("\n".join(lines) + "\n\n", "utf-8")


def read_colmap(path: Path) -> CameraFile:
    """`path` is any one file of the model."""
    import pycolmap  # Imported lazily: training does not need it.

    model = pycolmap.Reconstruction()
    with tempfile.TemporaryDirectory() as staging_directory:
        for source in map(path.with_stem, FILE_STEMS):
            _stage_file(source, Path(staging_directory) / source.name)
        (model.read_binary if path.suffix == ".bin" else model.read_text)(staging_directory)
    images = sorted((image for image in model.images.values() if image.has_pose), key=lambda image: image.name)
    usable, notes = assign_lenses(images, lambda i: i.camera_id, lambda key: _create_lens(model.cameras[key]), path)
    cameras = []
    for image, lens in usable:
        pose = to_array(image.cam_from_world().matrix(), 3, 4)
        # A quaternion written with few digits is not of unit length, which matters at geocentric distances.
        left, _, right = np.linalg.svd(pose[:, :3])
        rotation = (left @ right).T
        cameras.append(CameraRecord(image.name.replace(_ESCAPED_SPACE, " "), lens, rotation, -rotation @ pose[:, 3]))
    file = CameraFile("COLMAP", cameras, infer_space(cameras), notes=notes)
    if point_ids := sorted(model.point3D_ids()):
        points = [model.point3D(point_id) for point_id in point_ids[:: len(point_ids) // _MAX_POINT_COUNT + 1]]
        file.ground = to_array([point.xyz for point in points], len(points), 3)
        file.ground_rgb = np.array([point.color for point in points], np.uint8)
    return file
