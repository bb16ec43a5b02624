"""The content of a camera file, before it is converted to a local frame. Every reader returns a `CameraFile`."""

from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS

from water_core.arrays import Array, Float64
from water_core.errors import SurveyError
from water_core.lens import Lens
from water_core.survey import Observation

MAX_PHOTO_COUNT = 100_000
FLIP_Y_Z = np.diag([1.0, -1.0, -1.0])
"""Between our camera axes and those with y up and z backward."""


class Space(StrEnum):
    """The coordinates of a file's poses: its CRS's own, geocentric metres on its datum, or unknown scale and tilt."""

    MAP = auto()
    GEOCENTRIC = auto()
    ARBITRARY = auto()


@dataclass(frozen=True)
class Position:
    xyz: Float64
    """[3], east or longitude first, in `crs` or else in the file's CRS."""
    crs: CRS | None = None
    sigma_m: Float64 | None = None


@dataclass(frozen=True)
class CameraRecord:
    name: str
    lens: Lens
    rotation: Float64
    """[3, 3] from camera axes (x right, y down, z forward) to those of the file's space."""
    centre: Float64
    position: Position | None = None
    """As measured by GNSS."""


@dataclass(frozen=True)
class MarkerRecord:
    name: str
    position: Position | None
    is_check: bool = False
    observations: tuple[Observation, ...] = ()
    """Their `photo_index` refers to `CameraFile.cameras`."""


@dataclass
class CameraFile:
    format: str
    cameras: list[CameraRecord]
    space: Space
    crs: CRS | None = None
    markers: list[MarkerRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    geoid_height_m: float | None = None
    height_source: str | None = None
    ground: Float64 | None = None
    """Points on the ground, [n, 3] in `space`."""
    ground_rgb: NDArray[np.uint8] | None = None

    @property
    def centres(self) -> Float64:
        return np.array([camera.centre for camera in self.cameras])


def to_array(values: Array, *shape: int, label: str = "a field") -> Float64:
    """Raises ValueError unless `values` are finite and fill `shape`; `translate_parse_errors` reports it."""
    with suppress(ValueError):
        if (np.abs(array := np.array(values, np.float64)) < 1e12).all():
            return array.reshape(shape)
    raise ValueError(f"{label} must hold {np.prod(shape, dtype=int)} finite numbers, found {str(values)[:40]}")


def check_photo_count(count: int, path: Path) -> None:
    if count > MAX_PHOTO_COUNT:
        raise SurveyError(path, f"lists more than {MAX_PHOTO_COUNT:,} photos", "split the survey")


def is_geocentric(points: Float64) -> bool:
    """Whether `points` [n, 3] lie one earth radius from the origin. UTM coordinates can too, but with a small z."""
    median = np.median(points, 0)
    return bool(6.35e6 < np.linalg.norm(median) < 6.4e6 and (abs(median[2]) > 9e3 or np.ptp(points[:, 2]) > 1e3))


def infer_space(cameras: list[CameraRecord], default: Space = Space.ARBITRARY) -> Space:
    return Space.GEOCENTRIC if cameras and is_geocentric(np.array([camera.centre for camera in cameras])) else default
