"""The sparse grid against the same operations on one dense array, and preparation in many small blocks."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.flight_files import write_cameras
from water_core import sparse_grid
from water_core.map_grid import MapGrid
from water_core.sparse_grid import CHUNK_SIZE, SparseGrid
from water_mvs.masks import photo_masks

GRID = MapGrid(-20.0, 7.0, 0.5, 500, 830)


def create_blobs(seed):
    """A grid that lacks some chunks, a window of all of it, and random blobs on its chunks, dense and chunked."""
    rng = np.random.default_rng(seed)
    grid = SparseGrid(GRID, rng.uniform([-40, -10], [400, 260], (40, 1, 2)) + np.array([[0], [30]]))
    window = grid.get_window(np.full(2, -1e4), np.full(2, 1e4))
    blobs = (ndimage.gaussian_filter(rng.normal(size=GRID.shape), 5) > 0) & grid.get_owned_mask(window)
    values = grid.create_values(0, bool)
    grid.write_window(values, window, blobs)
    assert window.grid == GRID and 0.3 < grid.get_owned_mask(window).mean() < 0.95
    return grid, window, blobs, values


@pytest.mark.parametrize("seed", range(3))
def test_labels_filters_and_positions_ignore_the_borders_of_chunks_and_blocks(seed):
    grid, window, blobs, values = create_blobs(seed)
    labels, is_stored = grid.read_window(grid.label_components(values), window), grid.get_owned_mask(window)
    expected, count = ndimage.label(blobs)
    assert ((labels > 0) == blobs).all()
    assert len(np.unique(labels * 10_000 + expected)) == len(np.unique(labels)) == count + 1
    smooth = grid.apply_filter(lambda dense: ndimage.uniform_filter(1.0 * dense, 31), float, values)
    assert np.allclose(grid.read_window(smooth, window), ndimage.uniform_filter(1.0 * blobs, 31) * is_stored)
    nodes, is_inside = grid.find_nodes(np.dstack(GRID.compute_nodes_m()).reshape(-1, 2) + 0.2)
    assert (is_inside == is_stored.ravel()).all() and (values[nodes] == blobs.ravel()[is_inside]).all()
    assert (grid.get_positions_m(values)[:, 0] == grid.evaluate_at_nodes(lambda x, y: x, float)[values]).all()


def test_the_memory_of_a_long_diagonal_follows_its_area():
    centres_m, area = np.arange(0, 50_000, 50.0)[:, None, None], 50_000 * 600
    grid = SparseGrid(MapGrid(0.0, 0.0, 1.0, 50_000, 50_000), centres_m + np.array([[-150.0, -150], [150, 150]]))
    assert len(grid.create_values(0, bool)) * CHUNK_SIZE**2 < 1.3 * area
    assert sum(block.grid.rows * block.grid.columns for block in grid.list_blocks()) < 2.2 * area


def test_small_blocks_and_an_outlying_camera_give_correct_masks(raw_survey, flight, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_grid, "BLOCK_CHUNKS", 1)
    monkeypatch.setattr(photo_masks, "_GROUP_NODES", 50)
    shutil.copytree(raw_survey, tmp_path / "in", ignore=shutil.ignore_patterns("medium_masks"))
    poses = flight.compute_poses()
    poses[0, :3, 3] += [1e6, 0, 0]
    write_cameras(flight, tmp_path / "in" / "cameras.xml", flight.lens, poses)
    survey = prepare(tmp_path / "in", tmp_path / "out", PrepareOptions(keep_poses=True))
    assert max(np.subtract(survey.bounds.high_m, survey.bounds.low_m)) < 40
    pairs = ((photo.mask, raw_survey / "medium_masks" / photo.mask.name) for photo in survey.photos[1:])
    assert np.mean([np.array(Image.open(path)) == np.array(Image.open(expected)) for path, expected in pairs]) > 0.97
