"""The dataset format of BathyFacto's authors: data.npz, or train.npz with val.npz."""

from pathlib import Path
from typing import Any

import numpy as np

from data_adapters.cameras import records
from data_adapters.cameras.lenses import UnusableLensError, assign_lenses
from data_adapters.cameras.records import CameraFile, CameraRecord, MarkerRecord, Position, Space, to_array
from data_adapters.cameras.safe_npz import read_npz
from water_core.arrays import Float64
from water_core.crs import GNSS, CoordinateSystem
from water_core.frames import transform_points
from water_core.lens import Lens

_KEYS = ("image_filenames", "cameras", "marker_positions", "metadata", "chunk_rotation", "chunk_translation",
         "applied_scale", "normalization_scale", "normalization_center", "normalization_rotation")  # fmt: skip
_PERSPECTIVE = 1
"""The value of Nerfstudio's `CameraType.PERSPECTIVE`."""


def _parse_world_from_scene(data: dict[str, Any]) -> tuple[Float64, Float64]:
    """The similarity [3, 4], and its rotation [3, 3]."""
    rotation = to_array(data.get("chunk_rotation", np.eye(3)), 3, 3)
    rotation = rotation @ to_array(data.get("normalization_rotation", np.eye(3)), 3, 3).T
    scale, scene_scale = (to_array(data.get(key, 1)).item() for key in ("applied_scale", "normalization_scale"))
    centre, shift = (to_array(data.get(key, np.zeros(3)), 3) for key in ("normalization_center", "chunk_translation"))
    return np.column_stack([scale * scene_scale * rotation, scale * rotation @ centre + shift]), rotation


def _create_lens(terms: tuple[float, ...]) -> Lens:
    camera_type, width, height, fx, fy, cx, cy, *distortion = terms
    if camera_type != _PERSPECTIVE:
        raise UnusableLensError(f"Nerfstudio's camera type {camera_type:g}")
    return Lens(int(width), int(height), fx, fy, cx, cy, 0.0, *distortion)


def _parse_cameras(data: dict[str, Any], path: Path) -> tuple[list[CameraRecord], list[str]]:
    names = data["image_filenames"]
    records.check_photo_count(count := len(names), path)
    fields: dict[str, Any] = {"camera_type": _PERSPECTIVE, "distortion_params": np.zeros(6)}
    fields |= {key: value for key, value in data["cameras"].items() if value is not None}
    columns = [np.reshape(fields[key], (-1, 1)) for key in ("camera_type", "width", "height", "fx", "fy", "cx", "cy")]
    columns.append(np.reshape(fields["distortion_params"], (-1, 6)))
    terms = to_array(np.hstack([np.broadcast_to(column, (count, column.shape[1])) for column in columns]), count, 13)
    usable, notes = assign_lenses(range(count), lambda index: tuple(terms[index].tolist()), _create_lens, path)
    poses = to_array(np.asarray(fields["camera_to_worlds"])[:, :3], count, 3, 4)
    world_from_scene, rotation = _parse_world_from_scene(data)
    rotations, centres = rotation @ poses[..., :3] @ records.FLIP_Y_Z, transform_points(world_from_scene, poses[..., 3])
    return [CameraRecord(str(names[index]), lens, rotations[index], centres[index]) for index, lens in usable], notes


def _parse_water_points(data: dict[str, Any]) -> Float64:
    """World points [n, 3] on the dataset's water plane, spanning its markers and cameras; or else its markers."""
    points = np.reshape(data.get("marker_positions", []), (-1, 3))
    if plane := data.get("metadata", {}).get("water_surface", {}).get("plane_model"):
        points = np.vstack([points, np.asarray(data["cameras"]["camera_to_worlds"])[:, :3, 3]]).astype(np.float64)
        # The projected corners of a box span the plane whatever its orientation, so a fit recovers it.
        corners = np.stack(np.meshgrid(*zip(points.min(0), points.max(0), strict=True)), -1).reshape(-1, 3)
        normal = to_array(plane["normal"], 3)
        points = corners - np.outer(corners @ normal + float(plane["d"]), normal) / (normal @ normal)
    return transform_points(_parse_world_from_scene(data)[0], points)


def read_npz_dataset(path: Path) -> CameraFile:
    data = read_npz(path, _KEYS)
    cameras, notes = _parse_cameras(data, path)
    if path.name == "train.npz" and (validation_path := path.with_name("val.npz")).is_file():
        cameras += _parse_cameras(read_npz(validation_path, _KEYS), validation_path)[0]
    cameras = sorted({camera.name: camera for camera in cameras}.values(), key=lambda camera: camera.name)
    water_points = _parse_water_points(data)
    if (space := records.infer_space(cameras, Space.MAP)) is Space.GEOCENTRIC:
        water_points = CoordinateSystem(GNSS).from_cartesian(water_points)
        notes.append("The dataset stores its georeference in float32, to about 0.25 m; its cameras.xml is exact.")
    markers = [MarkerRecord(f"water {number}", Position(point)) for number, point in enumerate(water_points, 1)]
    return CameraFile("BathyFacto NPZ", cameras, space, markers=markers, notes=notes)
