"""Typed inputs that `prepare` parses from its options. `WaterInputs` and `ScaleInputs` are beside their methods."""

from pathlib import Path
from typing import Literal, NamedTuple

from pyproj import CRS

Viewpoint = Literal["air", "water"]


class GeoreferencingInputs(NamedTuple):
    control_table: Path | None = None
    crs: CRS | None = None
    geoid_height_m: float | None = None


class PoseInputs(NamedTuple):
    keep_poses: bool
    network_weights: Path | None


class ResolutionInputs(NamedTuple):
    downscale_factor: int | None
    ground_pixel_m: float | None
    single_model: bool
    """The method cannot work in tiles, so the flight must fit in one model."""
