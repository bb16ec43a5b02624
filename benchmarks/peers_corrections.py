"""The corrections that are applied to an ordinary cloud afterwards. Written without the product's optics."""

import numpy as np

from benchmarks.peers_stereo import is_in_view
from water_core.arrays import Float64
from water_core.lens import Lens


def correct_depths_per_camera(
    points_m: Float64, apparent_m: Float64, lens: Lens, poses: Float64, refractive_index: float
) -> Float64:
    """Dietrich (2017): true depths [n] of points [n, 3] at apparent depths `apparent_m`; NaN where not visible.

    Each photo's ray to a point is refracted by Snell's law, and intersected with the point's vertical.
    The depths of the intersections are averaged.
    """
    sums, counts = np.zeros(len(points_m)), np.zeros(len(points_m))
    for pose in poses:
        x, y, z = (points_m - pose[:3, 3]).T
        cos_air = -z / np.sqrt(x * x + y * y + z * z)
        is_visible = is_in_view(lens, pose, points_m)
        # tan(air) / tan(water), in a form that holds straight below the camera too.
        sums += is_visible * np.sqrt(refractive_index**2 - 1 + cos_air**2) / cos_air
        counts += is_visible
    return apparent_m * sums / np.where(counts, counts, np.nan)
