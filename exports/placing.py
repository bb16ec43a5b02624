"""Points and normals in a file's frame, and the sidecar record that converts them back to the map."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from exports.context import ExportContext, compute_map_jacobian
from exports.options import Frame
from water_core.arrays import Array, Float64
from water_core.frames import Frames, migrate_geoid_source
from water_core.records import RecordFormat, read_record, write_record

_FORMAT = RecordFormat("bathyfacto frame", 2, {1: lambda content: migrate_geoid_source(content["frames"])})


@dataclass(frozen=True)
class Placement:
    """Stored beside a file that is not in the map frame, or that cannot name its CRS."""

    frame: Frame
    frames: Frames
    local_from_file: Float64 | None
    """[4, 4]; None in the map frame."""
    geocentric_from_local: Float64
    """[4, 4] to metres on the CRS's datum, or to the axes of a local system."""
    tags: dict[str, str]
    extra_decimals: int = 0

    @classmethod
    def from_context(cls, context: ExportContext, frame: Frame) -> Self:
        frames, matrix = context.frames, np.eye(4)
        if frame == "scene":
            matrix[:3] = np.column_stack([np.eye(3) * frames.scene_unit_m, frames.scene_centre_m])
        geocentric = np.linalg.inv(frames.local_from_cartesian)
        tags = context.tags | {"frame": frame}
        return cls(frame, frames, None if frame == "map" else matrix, geocentric, tags, context.extra_decimals)

    @property
    def crs_wkt(self) -> str | None:
        return self.frames.crs_wkt if self.frame == "map" else None

    @property
    def decimals(self) -> tuple[int, int, int]:
        """For a resolution of 1 mm along each axis, or finer if the samples are very close together."""
        count = 3 + self.extra_decimals
        if self.frame == "scene":
            return (count + max(int(np.ceil(np.log10(self.frames.scene_unit_m))), 0),) * 3
        return (8, 8, count) if self.crs_wkt and self.frames.system.plan.is_geographic else (count,) * 3

    def from_local(self, points_m: Float64) -> Float64:
        if self.frame == "map":
            return self.frames.to_crs(points_m)
        return self.frames.to_scene(points_m) if self.frame == "scene" else points_m

    def to_map(self, points: Float64) -> Float64:
        if self.frame == "map":
            return points
        return self.frames.to_crs(self.frames.from_scene(points) if self.frame == "scene" else points)

    def rotate_normals(self, normals: Array) -> Array:
        """From east and north to the map's axes, [n, 3]."""
        if self.frame != "map":
            return normals
        jacobian = compute_map_jacobian(self.frames)
        return np.c_[normals[:, :2] @ (jacobian.T / np.linalg.norm(jacobian, axis=1)), normals[:, 2]]


def get_placement_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.frame.json")


def write_placement(path: Path, placement: Placement) -> None:
    write_record(get_placement_path(path), _FORMAT, placement)


def read_placement(path: Path) -> Placement | None:
    return read_record(sidecar, _FORMAT, Placement) if (sidecar := get_placement_path(path)).is_file() else None
