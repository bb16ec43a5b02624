"""Surfels for an aerial survey: the solid that the refractive sweep finds, with its walls and decks."""

import numpy as np
from scipy import ndimage

from water_core.arrays import Array, Float64
from water_mvs.seed.solid import DECK_THICKNESS, Seed
from water_mvs.surfels import Surfels, compute_limited_slopes, make_surfels, normalize_vectors

_DOWN = np.array([0.0, 0.0, -1.0])


def _cover_height_map(seed: Seed, height_m: Float64, mask: Array) -> Surfels:
    east, north = (compute_limited_slopes(height_m, axis)[mask] / seed.grid.cell_m for axis in (1, 0))
    centres_m = np.column_stack([values[mask] for values in (*seed.grid.compute_nodes_m(), height_m)])
    normals = normalize_vectors(np.column_stack([-east, -north, np.ones(len(east))]))
    return make_surfels(centres_m, normals, _DOWN, seed.grid.cell_m, seed.is_floodable[mask])


def _cover_walls(seed: Seed) -> Surfels:
    """A vertical stack of surfels beside each cell that is higher than a neighbour."""
    cell_m, top_m = seed.grid.cell_m, seed.top_m
    base_m = ndimage.minimum_filter(top_m, footprint=ndimage.generate_binary_structure(2, 1))
    base_m = np.where(seed.ground_m < top_m, np.maximum(base_m, top_m - (DECK_THICKNESS + 1) * cell_m), base_m)
    counts = np.ceil((top_m - base_m) / cell_m - 1.5).astype(int).clip(0).ravel()
    cells = np.repeat(np.arange(len(counts)), counts)
    levels_below_top = np.arange(len(cells)) - (np.cumsum(counts) - counts)[cells] + 0.7
    east, north = (-ndimage.gaussian_filter(top_m, 1.5, order).ravel()[cells] for order in ((0, 1), (1, 0)))
    normals = normalize_vectors(np.column_stack([east + 1e-9, north, 0 * east]))
    centres_m = np.column_stack([values.ravel()[cells] for values in (*seed.grid.compute_nodes_m(), top_m)])
    centres_m += cell_m * (levels_below_top[:, None] * _DOWN + 0.4 * normals)
    return make_surfels(centres_m, normals, -normals, cell_m, seed.is_floodable.ravel()[cells])


def create_aerial_surfels(seed: Seed) -> Surfels:
    top = _cover_height_map(seed, seed.top_m, np.ones(seed.top_m.shape, bool))
    under_decks = _cover_height_map(seed, seed.ground_m, seed.ground_m < seed.top_m)
    return Surfels.concatenate_rows([top, under_decks, _cover_walls(seed)])
