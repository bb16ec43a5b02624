"""The SIMD lanes against NumPy."""

import numba
import numpy as np
import pytest

from water_mvs import simd


@numba.njit
def evaluate_lanes(values, words, result):
    lanes = simd.load_lanes(values, 2)
    lanes += 1
    simd.store_lanes(result, 0, simd.compute_exp2(min(lanes, 3.0) * 2 - simd.fill_lanes(1)) / 4 + (lanes > 0))
    simd.store_lanes(result, 16, simd.gather_bytes(words, 1, simd.floor_lanes(max(0, lanes)))[2])
    return simd.sum_lanes(lanes), simd.is_any_positive(lanes), simd.is_any_positive(lanes - 100)


def test_lanes_agree_with_numpy():
    rng = np.random.default_rng(0)
    values, words = rng.uniform(-6, 6, 18).astype(np.float32), rng.integers(0, 2**32, 9, np.uint32)
    lanes, result = values[2:] + 1, np.zeros((2, 16), np.float32)
    assert evaluate_lanes(values, words, result) == (pytest.approx(lanes.sum(), abs=1e-4), True, False)
    assert result[0] == pytest.approx(2 ** (lanes.clip(max=3) * 2 - 1) / 4 + (lanes > 0), rel=1e-5)
    assert (result[1] == (words[1 + lanes.clip(0).astype(int)] >> 16) % 256).all()
