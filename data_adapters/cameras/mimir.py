"""A track of MIMIR-UW (Álvarez-Tuñón et al. 2023): up to three cameras, with depth, segmentation and true poses.

Its world is north, east, down; its body's and sensors' axes are forward, right, down. Ours is east, north, up.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import batched
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from data_adapters.cameras.documents import read_json, translate_parse_errors
from data_adapters.cameras.records import check_photo_count, to_array
from data_adapters.photos.decoding import MAX_MEGAPIXELS, decode_image
from data_adapters.tables.delimited import Row, Table, parse_number, read_table, split_words
from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.lens import Lens

_POSES_FILE = "pose_groundtruth/data.csv"
_ENU_FROM_NED = np.array([[0.0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])
_SENSOR_FROM_CAMERA = np.array([[0.0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
_MAX_GAP_NS = 250_000_000
"""A pose is interpolated between two that are at most this far apart."""
_SYNC_TOLERANCE_NS = 1_000_000
_MOVING_CLASS = re.compile("fish|shark|whale|dolphin|turtle|jelly|bubble|alga|weed|kelp|foliage", re.IGNORECASE)
_PALETTE = bytes.fromhex(
    "000000 996c06 7069bf 597948 bee140 cebe3b 510d24 73b0c3 a1ab1b 87a9b4 1d1ac7 6610ef f26b92 9cc617 3159a0 44da74"
    "0bec09 c41e08 79431c 003541 923446 e2958f 977eab c22707 cd78a1 d4333c d350d0 bd87bc 3648cd 67fc9d 7c157b 138445"
)
_COLOURS = dict(enumerate(batched(_PALETTE, 3, strict=True)))
"""AirSim's segmentation colours for its first object IDs."""


@dataclass(frozen=True)
class View:
    image: Path
    depth: Path | None
    segmentation: Path | None


@dataclass(frozen=True)
class TrackCamera:
    name: str
    lens: Lens
    views: tuple[View, ...]
    local_from_cameras: Float64
    """[views, 4, 4], in metres."""
    moving_colours: tuple[tuple[int, ...], ...]

    @property
    def has_depth(self) -> bool:
        return any(view.depth for view in self.views)

    def read_moving_mask(self, view: View) -> NDArray[np.bool_] | None:
        """True on fish, bubbles and algae, [height, width]; None without a segmentation."""
        if not (view.segmentation and self.moving_colours):
            return None
        byte_weights = np.array([1 << 16, 1 << 8, 1], np.int32)
        labels = np.asarray(decode_image(view.segmentation, self.lens).convert("RGB")) @ byte_weights
        return np.isin(labels, np.array(self.moving_colours) @ byte_weights)


@dataclass(frozen=True)
class Track:
    cameras: tuple[TrackCamera, ...]
    notes: tuple[str, ...]


def find_track(directory: Path) -> Path | None:
    """The directory of the sensors: the archive has auv0 below the track, its README above."""
    return next((track for track in (directory, directory / "auv0") if (track / _POSES_FILE).is_file()), None)


def _parse_time_ns(table: Table, row: Row, column: int) -> int:
    """Avoids float64, which would lose the last digits. Scientific notation must have fifteen significant digits."""
    text = row[column].lstrip("'").replace(",", ".")
    if re.fullmatch(r"\d{1,3}([.\s']\d{3}){2,6}", text):
        text = re.sub(r"\D", "", text)
    if re.fullmatch(r"\d{1,19}(\.0*)?|\d\.\d{14,}[eE]\+?1\d", text) and (time_ns := int(Decimal(text))) < 1 << 63:
        return time_ns
    cause = f"{row[column][:30]!r} is not a time in whole nanoseconds"
    raise table.create_error(row, cause, "restore the file: a spreadsheet rounds such numbers")


def _find_pose_columns(table: Table) -> list[int]:
    """Of the time, x, y, z and the quaternion's x, y, z, w: by their headings, or else in the archive's order."""
    expected_keys = [("t", "timestamp"), *(("t", axis) for axis in "xyz"), *(("q", axis) for axis in "xyzw")]
    for header in table.headers:
        keys = [(words[0][0], words[-1]) if (words := split_words(cell)) else ("", "") for cell in header.cells]
        if all(keys.count(key) == 1 for key in expected_keys):
            return list(map(keys.index, expected_keys))
    if len(table.rows[0].cells) != 8:
        raise table.create_error(table.rows[0], "lacks the 8 columns of a MIMIR-UW pose", "restore the file's header")
    return [0, 1, 2, 3, 5, 6, 7, 4]


def _read_poses(path: Path) -> tuple[NDArray[np.int64], Float64]:
    """Ascending times [n], and positions with quaternions [n, 7]."""
    description = "a time, a position and a quaternion"
    table = read_table(path, lambda cells: sum(parse_number(cell) is not None for cell in cells) >= 8, description)
    time_column, *pose_columns = _find_pose_columns(table)
    poses = {}
    for row in table.rows:
        values: Any = [parse_number(row[column]) for column in pose_columns]
        if values.count(None) == len(values) and parse_number(row[time_column]) is None:
            continue
        if None in values or max(map(abs, values)) > 1e6 or abs(sum(term * term for term in values[3:]) - 1) > 0.02:
            raise table.create_error(row, "does not hold a position and a unit quaternion")
        poses[_parse_time_ns(table, row, time_column)] = values
    if len(poses) < 2:
        raise SurveyError(path, "holds fewer than two poses", "copy the whole track")
    return np.array(sorted(poses)), np.array([poses[time_ns] for time_ns in sorted(poses)])


def _is_image_name(name: str) -> bool:
    return name.lower().endswith((".png", ".jpg", ".exr", ".pfm"))


def _is_file_row(cells: tuple[str, ...]) -> bool:
    return any(map(_is_image_name, cells)) and any(parse_number(cell) is not None for cell in cells)


def _list_files(sensor_directory: Path) -> dict[int, Path | None]:
    """A sensor's files by time; None if missing. Only its data/ is searched, whatever path a row gives."""
    if not (sensor_directory / "data.csv").is_file():
        return {}
    table = read_table(sensor_directory / "data.csv", _is_file_row, "a time and a file's name")
    # The recorder listed depth maps as .pfm, so names are matched without their suffix.
    by_stem = {path.stem: path for path in sorted(sensor_directory.glob("data/[!.]*")) if _is_image_name(path.name)}
    cells, by_time = next(row.cells for row in table.rows if _is_file_row(row.cells)), {}
    name_column = cells.index(next(filter(_is_image_name, cells)))
    time_column = cells.index(max((cell for cell in cells if parse_number(cell) is not None), key=len))
    for row in table.rows:
        if _is_image_name(name := row[name_column]):
            by_time[_parse_time_ns(table, row, time_column)] = by_stem.get(PureWindowsPath(name).stem)
        elif parse_number(row[time_column]) is not None:
            raise table.create_error(row, "names no file")
    check_photo_count(len(by_time), table.path)
    return by_time


def _match_files(paths: dict[int, Path | None], frame_times_ns: NDArray[np.int64]) -> list[Path | None]:
    times_ns = sorted(paths)
    starts, ends = (np.searchsorted(times_ns, frame_times_ns + sign * _SYNC_TOLERANCE_NS) for sign in (-1, 1))
    return [paths[times_ns[start]] if end > start else None for start, end in zip(starts, ends, strict=True)]


def _read_sensor(path: Path) -> tuple[Lens, Float64]:
    """The lens, and body_from_camera [4, 4]. The file is JSON, despite its name."""
    with translate_parse_errors(path, "copy it again from the archive"):
        sensor = read_json(path, dict, 1)
        (fx, skew, cx), (_, fy, cy), _ = to_array(sensor["intrinsics"], 3, 3).tolist()
        terms = dict(zip(("k1", "k2", "p1", "p2", "k3"), map(float, sensor["distortion_coefficients"]), strict=False))
        width, height = map(int, sensor["resolution"])
        if not (min(width, height, fx, fy) > 0 and width * height <= MAX_MEGAPIXELS * 1e6):
            raise ValueError("its calibration is not that of a lens")
        mount = to_array(sensor["T_BS"], 4, 4)
        if not np.allclose(mount[:3, :3] @ mount[:3, :3].T, np.eye(3), atol=2e-3) or np.linalg.det(mount) < 0:
            raise ValueError("T_BS is not a rigid motion")
    return Lens(width, height, fx, fy, cx, cy, skew, **terms), mount @ _SENSOR_FROM_CAMERA


def _read_moving_classes(track: Path) -> dict[str, tuple[int, ...]]:
    """From segmentation.json, in the track's or its environment's directory, which gives each class an AirSim ID."""
    candidates = (directory / "segmentation.json" for directory in (track, *track.resolve().parents[:2]))
    if not (path := next(filter(Path.is_file, candidates), None)):
        return {}
    remedy = 'give each class as "name": ID or "name": [red, green, blue]'
    try:
        labels = read_json(path, dict[str, int | tuple[int, int, int]], 1)
    except msgspec.DecodeError as error:
        raise SurveyError(path, f"is not a list of classes ({error})", remedy) from error
    labels = {name: label for name, label in labels.items() if _MOVING_CLASS.search(name)}
    for label in labels.values():
        if isinstance(label, int) and label not in _COLOURS:
            raise SurveyError(path, f"the colour of ID {label} is not known", remedy)
    return {name: _COLOURS.get(label, label) for name, label in labels.items()}


def _interpolate_poses(times_ns: NDArray[np.int64], poses: Float64, frame_times_ns: NDArray[np.int64]) -> Float64:
    """local_from_body, [frames, 4, 4]."""
    from scipy.spatial.transform import Rotation, Slerp  # Imported lazily: `inspect` always calls `find_track`.

    times_ns, frame_times_ns = times_ns - times_ns[0], frame_times_ns - times_ns[0]
    matrices = np.tile(np.eye(4), (len(frame_times_ns), 1, 1))
    matrices[:, :3, :3] = Slerp(times_ns, Rotation.from_quat(poses[:, 3:]))(frame_times_ns).as_matrix()
    matrices[:, :3, 3] = np.column_stack([np.interp(frame_times_ns, times_ns, axis) for axis in poses[:, :3].T])
    return _ENU_FROM_NED @ matrices


def read_track(track: Path) -> Track:
    """`track` is the result of `find_track`. Decodes no image."""
    pose_times_ns, poses = _read_poses(track / _POSES_FILE)
    classes, cameras, unposed_count, missing_count = _read_moving_classes(track), [], 0, 0
    for directory in sorted(track.glob("rgb/cam*/")):
        rgb, depths, labels = (_list_files(track / kind / directory.name) for kind in ("rgb", "depth", "segmentation"))
        images = {time_ns: path for time_ns, path in rgb.items() if path}
        missing_count += len(rgb) - len(images)
        times_ns = np.array([t for t in sorted(images) if pose_times_ns[0] <= t <= pose_times_ns[-1]], np.int64)
        after, before = np.searchsorted(pose_times_ns, times_ns), np.searchsorted(pose_times_ns, times_ns, "right") - 1
        times_ns = times_ns[pose_times_ns[after] - pose_times_ns[before] <= _MAX_GAP_NS]
        unposed_count += len(images) - len(times_ns)
        if len(times_ns):
            lens, body_from_camera = _read_sensor(directory / "sensor.yaml")
            paths = [images[t] for t in times_ns], _match_files(depths, times_ns), _match_files(labels, times_ns)
            views = tuple(map(View, *paths, strict=True))
            local_from_cameras = _interpolate_poses(pose_times_ns, poses, times_ns) @ body_from_camera
            cameras.append(TrackCamera(directory.name, lens, views, local_from_cameras, tuple(classes.values())))
    if not cameras:
        cause = f"none of its {unposed_count} frames has a pose" if unposed_count else "has no frames in rgb/cam0/data"
        raise SurveyError(track, cause, "copy the whole track, with each camera's data.csv")
    notes = [f"{unposed_count} frames are left out: no pose was recorded at their times."] if unposed_count else []
    notes += [f"{missing_count} frames are listed in data.csv, but their files are missing."] if missing_count else []
    if classes and any(view.segmentation for camera in cameras for view in camera.views):
        notes.append(f"These classes are masked as moving: {', '.join(classes)}.")
    else:
        notes.append("Nothing is masked as moving: that needs segmentation/, and fish or algae in segmentation.json.")
    return Track(tuple(cameras), tuple(notes))
