"""A regular grid over the map."""

from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from water_core.arrays import Array, Float64


class MapGrid(NamedTuple):
    """Nodes at (west + column · cell, south + row · cell) in the local frame."""

    west_m: float
    south_m: float
    cell_m: float
    rows: int
    columns: int

    @classmethod
    def from_corners(cls, low_m: Array, high_m: Array, cell_m: float) -> Self:
        columns, rows = (int(np.ceil((high_m[axis] - low_m[axis]) / cell_m)) + 1 for axis in (0, 1))
        return cls(float(low_m[0]), float(low_m[1]), float(cell_m), rows, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def corners_m(self) -> Float64:
        """The south-west and the north-east node, [2, 2]."""
        return [self.west_m, self.south_m] + self.cell_m * np.array([[0, 0], [self.columns - 1, self.rows - 1]])

    def compute_nodes_m(self) -> tuple[Float64, Float64]:
        """x and y, each [rows, columns]."""
        row, column = np.indices(self.shape)
        return self.west_m + column * self.cell_m, self.south_m + row * self.cell_m

    def interpolate_values(self, values: Array, x_m: Float64, y_m: Float64, order: int = 1) -> Array:
        grid_coordinates = [(y_m - self.south_m) / self.cell_m, (x_m - self.west_m) / self.cell_m]
        return ndimage.map_coordinates(values, grid_coordinates, order=order, mode="nearest")
