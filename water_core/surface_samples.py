"""Surface samples: what every method produces, and every deliverable is made from."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array, Float32, Float64
from water_core.survey import Bounds

SPACING_PIXELS = 2
"""Ground pixels between samples."""
COVERAGE_FACTOR = 1.96
"""Standard uncertainties in a 95 % bound."""
WALL_NORMAL_Z = 0.5
"""A face whose normal has a smaller z is a wall, on which a vertical error has no meaning."""


class PhotoHits(NamedTuple):
    """Where one photo's rays hit the surface, one ray for each block of `stride` x `stride` pixels."""

    ray_hits: Float32
    """[rows, columns, 7]: local point, sRGB from 0 to 1, and 1 if submerged. NaN where the ray hit nothing."""
    stride: int


class SurfaceSamples(NamedTuple):
    """Field names are the keys of stored pieces. Each field is [samples] or [samples, 3]."""

    points_m: Float64
    """In the local frame."""
    normals: Float32
    """Unit length, out of the ground."""
    rgb: NDArray[np.uint8]
    """sRGB: as photographed in a flight, and with the water's effect removed in a dive."""
    wet: NDArray[np.bool_]
    """True if seen through water."""
    views: NDArray[np.uint16]
    """The number of photos that show the sample."""
    uncertainty_m: Float32
    """95 % bound of the height; infinite without support."""
    depth_uncertainty_m: Float32
    """95 % bound of the depth below the water surface."""

    def select_rows(self, selection: Array) -> Self:
        return type(self)._make(values[selection] for values in self)

    def select_supported(self) -> Self:
        return self.select_rows(np.isfinite(self.uncertainty_m))


def compute_dive_box_m(bounds: Bounds) -> Float64:
    """South-west and north-east corners, [2, 2]. They exceed `bounds`, since plain ground has few sparse points."""
    low_m, high_m = np.array([bounds.low_m[:2], bounds.high_m[:2]])
    return np.array([low_m - (high_m - low_m) / 2, high_m + (high_m - low_m) / 2])
