"""Contrast normalization against closed forms."""

import numpy as np
import pytest

from water_core.contrast import normalize_contrast, normalize_contrast_uint8
from water_core.photo_store import NO_DATA, WATER


def test_a_gap_in_the_data_leaves_no_edge():
    image = np.full((40, 40, 4), [120, 120, 120, WATER], np.uint8)
    image[10:20, 10:20] = 255, 0, 0, NO_DATA
    intensity = normalize_contrast(image, 2)
    assert np.isnan(intensity).sum() == 25 and np.nanmax(np.abs(intensity)) < 0.01


@pytest.mark.parametrize("amplitude", [10, 100])
def test_the_contrast_of_stripes_is_independent_of_their_amplitude(amplitude):
    grey = np.tile(np.uint8([128 - amplitude, 128 + amplitude]), (40, 20))
    expected = np.tile([-1, 1], (40, 20))
    assert np.allclose(normalize_contrast(np.dstack([grey] * 4), 1), expected, atol=1e-3)
    assert np.allclose(normalize_contrast_uint8(grey, 3.0), 128 + 40 * expected, atol=1)
