"""Fusion of ray hits into one weighted mean for each voxel."""

import numpy as np

from water_core.arrays import Array, Float64
from water_core.kernels import serial_kernel


@serial_kernel
def _add_to_voxels(
    rows: Array, weights: Array, frame: Float64, box: Float64, heads: Array, links: Array, sums: Float64, count: int
) -> tuple[int, Float64]:
    """`heads` is a hash table of linked lists, and `links` [voxels, 2] holds each voxel's key and successor."""
    extent, (west, south, bottom, spacing) = np.array([[np.inf, np.inf], [-np.inf, -np.inf]]), frame
    for k in range(len(rows)):
        x, y, z = rows[k, 0], rows[k, 1], rows[k, 2]
        if not (box[0, 0] <= x < box[1, 0] and box[0, 1] <= y < box[1, 1]):
            continue
        column, row = int(np.floor((x - west) / spacing)), int(np.floor((y - south) / spacing))
        level = int(np.floor((z - bottom) / spacing))
        key, bucket = (row << 42) + (column << 21) + level, (column + 4099 * row + 1_000_003 * level) & (len(heads) - 1)
        voxel = heads[bucket]
        while voxel >= 0 and links[voxel, 0] != key:
            voxel = links[voxel, 1]
        if voxel < 0:
            links[count, 0], links[count, 1] = key, heads[bucket]
            heads[bucket] = voxel = count
            count += 1
        for channel in range(rows.shape[1]):
            sums[voxel, channel] += weights[k] * rows[k, channel]
        sums[voxel, -1] += weights[k]
        extent[0, 0], extent[0, 1] = min(extent[0, 0], x), min(extent[0, 1], y)
        extent[1, 0], extent[1, 1] = max(extent[1, 0], x), max(extent[1, 1], y)
    return count, extent


class VoxelSums:
    """Only occupied voxels are stored, so `box_m`, a south-west and a north-east corner [2, 2], may be of any size."""

    def __init__(self, origin_m: Array, spacing_m: float, box_m: Float64, channels: int, expected_count: int) -> None:
        self._frame, self._box_m, self._count = np.append(origin_m, spacing_m), box_m, 0
        self._heads = np.full(1 << expected_count.bit_length(), -1, np.int32)
        self._links, self._sums = np.empty((0, 2), np.int64), np.empty((0, channels + 1))

    def add_rows(self, rows: Array, weights: Array) -> Float64:
        """`rows` [n, channels] start with x, y and z. Returns the corners [2, 2] around those inside the box."""
        if self._count + len(rows) > len(self._sums):
            for table in (self._links, self._sums):  # In place: a copy would be the export's peak of memory.
                table.resize((self._count * 9 // 8 + len(rows), table.shape[1]), refcheck=False)
        tables = self._frame, self._box_m, self._heads, self._links, self._sums
        self._count, extent_m = _add_to_voxels(rows, weights, *tables, self._count)
        return extent_m

    def finalize_means(self) -> Float64:
        """[voxels, channels], computed in place."""
        sums = self._sums[: self._count]
        sums /= sums[:, -1:].copy()
        return sums[:, :-1]
