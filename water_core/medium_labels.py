"""What the tie points show about where the water is."""

from dataclasses import dataclass, field

import numpy as np

from water_core.arrays import Float64


@dataclass(frozen=True)
class MediumLabels:
    xy_m: Float64 = field(default_factory=lambda: np.empty((0, 2)))
    labels: Float64 = field(default_factory=lambda: np.empty(0))
    """For each of the positions `xy_m` [n, 2]: 1 if submerged, -1 if dry although below the water level."""
    ground_m: Float64 | None = None
    """Points on the ground, [m, 3]."""
