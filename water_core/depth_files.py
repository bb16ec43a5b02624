"""A prepared survey's depth maps and sparse points, as files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from plyfile import PlyData, PlyElement, PlyParseError

from water_core.arrays import Float32, Float64
from water_core.errors import SurveyError

_VERTEX_DTYPE = np.dtype([*((axis, "f8") for axis in "xyz"), *((band, "u1") for band in ("red", "green", "blue"))])


class PointCloud(NamedTuple):
    positions_m: Float64
    """In the local frame, [n, 3]."""
    rgb: NDArray[np.uint8]
    """The colours in the photos, [n, 3]."""


def _create_read_error(path: Path, error: Exception) -> SurveyError:
    return SurveyError(path, f"cannot be read ({error})", "restore it, or prepare the survey again")


def save_points(points: PointCloud, path: Path) -> Path:
    vertices = np.rec.fromarrays([*points.positions_m.T, *points.rgb.T], _VERTEX_DTYPE)
    PlyData([PlyElement.describe(vertices, "vertex")]).write(path)
    return path


def load_points(path: Path) -> PointCloud:
    try:
        vertices = PlyData.read(path)["vertex"].data
        parts = (structured_to_unstructured(vertices[names]) for names in (["x", "y", "z"], ["red", "green", "blue"]))
        return PointCloud._make(map(np.array, parts))
    except (OSError, KeyError, ValueError, PlyParseError) as error:
        raise _create_read_error(path, error) from error


def save_depth(depth_m: Float32, path: Path) -> Path:
    """`depth_m` [rows, columns] is the camera's z, 0 where unknown. It spans the whole photo, at any resolution."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, depth_m.astype(np.float32))
    return path


def load_depth(path: Path) -> Float32:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise _create_read_error(path, error) from error
