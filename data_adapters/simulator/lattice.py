"""Evaluate a costly, piecewise smooth function of the pixel on a lattice, and at every pixel only near edges."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from water_core.arrays import Array
from water_core.lens import Window

_MAX_SECOND_DIFFERENCE = 0.02
"""A larger one marks an edge. The error of linear interpolation is an eighth of it."""


def evaluate_on_lattice(function: Callable[[Array, Array], Sequence[Array]], window: Window, step: int) -> list[Array]:
    """`function` maps pixels u, v [n] to arrays [n, channels], which are returned as [height, width, channels].

    Nodes are `step` pixels apart. A feature that fits between them can be missed.
    """
    left, top, width, height = window
    margin = 2 * (step > 1)
    u, v = (step * (np.arange(-margin, -(-size // step) + margin) + 0.5) for size in (width, height))
    u, v = np.meshgrid(left + u, top + v)
    nodes = [values.reshape(*u.shape, -1) for values in function(u.ravel(), v.ravel())]
    if step == 1:
        return nodes

    def upsample_nodes(values: Array) -> Array:
        upsampled = cv2.resize(values.astype(np.float32), None, fx=step, fy=step, interpolation=cv2.INTER_LINEAR)
        return np.atleast_3d(upsampled)[step : step + height, step : step + width]

    stacked = np.concatenate(nodes, -1)
    curvature = np.maximum(np.abs(np.diff(stacked[1:-1], 2, axis=1)), np.abs(np.diff(stacked[:, 1:-1], 2, axis=0)))
    fields = [upsample_nodes(values[1:-1, 1:-1]) for values in nodes]
    if (is_edge := (curvature > _MAX_SECOND_DIFFERENCE).any(-1)).any():
        rows, columns = np.nonzero(upsample_nodes(is_edge)[..., 0] > 0)
        for field, values in zip(fields, function(left + columns + 0.5, top + rows + 0.5), strict=True):
            field[rows, columns] = values
    return fields
