"""Four tiles that each have the same slope at a different height."""

from functools import partial

import numpy as np
import pytest

from exports.seams import BAND_PIXELS, SeamBlender, TileSurface
from water_core.surface_samples import SurfaceSamples

PIXEL_M, OFFSETS_M = 0.05, (0.0, 0.03, -0.02, 0.01)


def read_samples(offset_m, box):
    x, y = np.mgrid[-7.95:8:0.1, -7.95:8:0.1].reshape(2, -1)
    points, ones = np.column_stack([x, y, 0.2 * x + offset_m]), np.ones(len(x), np.float32)
    normals, rgb = np.outer(ones, [-0.2, 0, 1]) / 1.04**0.5, np.full((len(x), 3), 100 + 1000 * offset_m, np.uint8)
    samples = SurfaceSamples(points, normals, rgb, ones > 0, 9 * ones, 0.02 * ones, 0.02 * ones)
    return samples.select_rows(((points[:, :2] >= box[0]) & (points[:, :2] < box[1])).all(1))


def test_blending_is_continuous_has_no_duplicates_and_changes_nothing_beyond_the_band():
    corners = [(-8, -8), (0, -8), (-8, 0), (0, 0)]
    tiles = [
        TileSurface(np.add(corner, [[0], [8]]), partial(read_samples, offset_m))
        for corner, offset_m in zip(corners, OFFSETS_M, strict=True)
    ]
    blender = SeamBlender(tiles, PIXEL_M)
    points, rgb = (np.concatenate([piece[field] for piece in blender.blend_tiles()]) for field in (0, 2))
    column, row = np.floor(points[:, :2] / 0.1 + 80).astype(int).T
    assert len(points) == len(np.unique(column * 160 + row)) == 160**2
    offsets_m, greys = np.zeros((2, 160, 160))
    offsets_m[row, column], greys[row, column] = points[:, 2] - 0.2 * points[:, 0], rgb[:, 0]
    for axis in (0, 1):
        assert np.abs(np.diff(offsets_m, axis=axis)).max() < 0.002 and np.abs(np.diff(greys, axis=axis)).max() <= 3
    unblended = 80 - BAND_PIXELS // 2
    assert np.allclose(offsets_m[:unblended, :unblended], OFFSETS_M[0]) and np.allclose(
        offsets_m[:unblended, -unblended:], OFFSETS_M[1]
    )
    assert blender.measure_offsets_m() == pytest.approx((0.025, 0.03), abs=0.0055)
