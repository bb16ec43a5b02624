"""Speckle filters: a chance match between photos extends over only about one patch."""

import cv2
import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Float64


def remove_small_components(mask: NDArray[np.bool_], min_area: int) -> NDArray[np.bool_]:
    """`mask` [rows, columns] without its 4-connected components of fewer than `min_area` cells."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return mask & (statistics[:, cv2.CC_STAT_AREA][np.asarray(labels, np.int32)] >= min_area)


def remove_small_surfaces(mask: NDArray[np.bool_], heights: Float64, min_area: int) -> NDArray[np.bool_]:
    """The same, where neighbours are connected only if their `heights`, in cells, differ by less than 2."""
    graph = np.zeros((2 * mask.shape[0] - 1, 2 * mask.shape[1] - 1), np.uint8)
    graph[::2, ::2] = mask
    graph[1::2, ::2] = mask[1:] & mask[:-1] & (np.abs(np.diff(heights, axis=0)) < 2)
    graph[::2, 1::2] = mask[:, 1:] & mask[:, :-1] & (np.abs(np.diff(heights, axis=1)) < 2)
    labels = np.asarray(cv2.connectedComponents(graph, connectivity=4)[1][::2, ::2], np.int32)
    return mask & (np.bincount(labels.ravel())[labels] >= min_area)
