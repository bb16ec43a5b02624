"""Files that each release stored, and comparisons with them.

Each archive was written by the release that it is named for, in the directory /surveys, and is never regenerated.

- 0.1.0: a simulated survey of six photos in `shore/`, its `run/` of 100 steps with `--keep-poses`, that run's cloud in
  the scene frame, and the configuration of `bathyfacto-paper`.
- 0.2.0: the `run/` of 40 steps of `water-splat` on a simulated dive of twelve photos, with its water level.
- 0.3.0: a simulated survey of six photos in `shore/`, and its `run/` in four tiles of 100 steps with `--keep-poses`.
- 0.3.0-records: a `run/`, without its checkpoint, that has an alignment, control and check points, a weir and a given
  geoid; the prepared surveys `sloping/`, `dry/` and `unreferenced/`; a set of `scenes/`; a tiny `initial/` network,
  its `unfinished/` and finished (`adapted/`) adaptation, and the latter's `prediction.npz` for the first scene.
- 0.4.0: a `run/` of six photos, without its checkpoint, with a given geoid and salinity.
"""

import json
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
import rasterio
from scipy.spatial import KDTree

from water_core.records import encode_record


def unpack_release(release, directory):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.xz"), directory)
    return directory


def contains_values(actual, expected):
    """True if every value of `expected` is in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        keys = expected.keys() - {"format", "version"}
        return all(contains_values(actual[key], expected[key]) for key in keys)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_values, actual, expected, strict=True))
    return actual == expected


def assert_record_is_complete(record, path):
    """Paths in a loaded survey are absolute, and in its file relative."""
    text = json.dumps(encode_record(record)).replace(f"{path.parent}/", "")
    assert contains_values(json.loads(text), json.loads(path.read_text())), path


def are_nearly_all_close(actual, expected, tolerance):
    """Another processor's rounding may move a few rays into the next voxel."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.isclose(actual, expected, 0, tolerance, equal_nan=True).mean() > 0.995


def match_points(actual_m, expected_m):
    distances_m, nearest_indices = KDTree(actual_m).query(expected_m)
    assert len(actual_m) == pytest.approx(len(expected_m), rel=0.002)
    assert are_nearly_all_close(distances_m, 0, 0.0011)
    return nearest_indices


def assert_same_cloud(actual_path, expected_path):
    actual, expected = laspy.read(actual_path), laspy.read(expected_path)
    nearest_indices = match_points(actual.xyz, expected.xyz)
    for name in ("classification", "views", "depth", "uncertainty", "depth_uncertainty"):
        assert are_nearly_all_close(np.array(actual[name])[nearest_indices], expected[name], 1e-3), name


def assert_same_deliverables(actual_directory, expected_directory):
    assert_same_cloud(actual_directory / "cloud.laz", expected_directory / "cloud.laz")
    for path in expected_directory.glob("*.tif"):
        with rasterio.open(actual_directory / path.name) as actual, rasterio.open(path) as expected:
            assert (actual.crs, actual.transform, actual.units) == (expected.crs, expected.transform, expected.units)
            assert actual.descriptions == expected.descriptions
            assert contains_values(actual.tags(), expected.tags() | {"software": actual.tags()["software"]})
            assert are_nearly_all_close(actual.read(), expected.read(), 1e-3 if actual.nodata else 1), path.name
