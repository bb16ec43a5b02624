"""The Cholesky factor of a block's normal matrix, as a band with a border.

A photo shares points only with its neighbours, so sorting the photos across the map leaves a narrow band. The few
parameters that all photos share, such as the lens and the water, go last, in a dense border.
"""

from contextlib import suppress
from functools import partial

import numpy as np
from scipy import linalg, sparse
from threadpoolctl import ThreadpoolController

from water_core.arrays import Array, Float64

_BORDER_DEGREE_RATIO, _SORT_DIRECTION_COUNT = 3, 12
"""A row with this many times the median number of neighbours goes in the border."""
_RIDGES = (1e-13, 1e-10, 1e-7, 1e-4)
"""Fractions added to the diagonal. Rounding can make the eigenvalue of a poorly determined direction negative."""
_limit_to_one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")
"""A band's steps are too small to parallelize: threads gain little, and lose tenfold when a core is busy."""


def _order_rows(adjacency: sparse.csr_array, xy_m: Float64 | None) -> tuple[Array, int, int]:
    """Each row's rank, the number of rows in the band, and its bandwidth."""
    degrees = np.diff(adjacency.indptr)
    in_band = degrees <= _BORDER_DEGREE_RATIO * np.median(degrees[degrees >= min(2, degrees.max())])
    adjacency = adjacency[in_band][:, in_band]
    orders = [sparse.csgraph.reverse_cuthill_mckee(adjacency, True)]
    if xy_m is not None:
        angles = np.linspace(0, np.pi, _SORT_DIRECTION_COUNT, endpoint=False)
        orders += list(np.argsort(xy_m[in_band] @ [np.cos(angles), np.sin(angles)], axis=0).T)
    rows, columns = adjacency.nonzero()
    widths = [int((ranks[rows] - ranks[columns]).max(initial=0)) for ranks in map(np.argsort, orders)]
    order = np.append(np.flatnonzero(in_band)[orders[np.argmin(widths)]], np.flatnonzero(~in_band))
    return np.argsort(order), int(in_band.sum()), min(widths)


class Cholesky:
    def __init__(self, upper: sparse.bsr_array, xy_m: Float64 | None) -> None:
        """`upper` holds the 6 x 6 blocks on and above the diagonal. Map positions `xy_m` [rows, 2] help order them."""
        count = upper.shape[0] // 6
        adjacency = sparse.csr_array((np.ones(len(upper.indices)), upper.indices, upper.indptr), (count, count))
        ranks, band_rows, width = _order_rows((adjacency + adjacency.T).tocsr(), xy_m)
        self._ranks, self._band_size = (6 * ranks[:, None] + np.arange(6)).ravel(), 6 * band_rows
        rows, columns = ranks[np.arange(count).repeat(np.diff(upper.indptr))], ranks[upper.indices]
        lower = np.where((rows < columns)[:, None, None], upper.data.mT, upper.data)
        arguments = 6 * np.maximum(rows, columns), 6 * np.minimum(rows, columns), lower, 6 * width + 6
        for ridge in _RIDGES[:-1]:
            with suppress(linalg.LinAlgError):
                self._factorize_blocks(*arguments, ridge)
                return
        self._factorize_blocks(*arguments, _RIDGES[-1])

    def _factorize_blocks(self, rows: Array, columns: Array, lower: Float64, width: int, ridge: float) -> None:
        size, total = self._band_size, len(self._ranks)
        band, border = np.zeros((width, size), order="F"), np.zeros((total - size, total))
        for i, j in np.ndindex(6, 6):
            row, column, values = rows + i, columns + j, lower[:, i, j]
            values = np.where(row == column, values * (1 + ridge), values)
            in_band, in_border = (row < size) & (row >= column), row >= size
            band[(row - column)[in_band], column[in_band]] = values[in_band]
            border[row[in_border] - size, column[in_border]] = values[in_border]
        with _limit_to_one_thread():
            self._band = linalg.cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        self._border = self._solve_band(border[:, :size].T, "N").T
        self._corner = np.linalg.cholesky(border[:, size:] - self._border @ self._border.T)

    def _solve_band(self, vectors: Float64, transpose: str) -> Float64:
        return linalg.lapack.dtbtrs(self._band, vectors, "L", transpose)[0] if vectors.size else vectors

    def solve_system(self, vectors: Float64) -> Float64:
        """The inverse matrix, which is the parameters' covariance, times `vectors` [parameters, ...]."""
        ordered = np.empty((len(vectors), vectors.size // len(vectors)))
        ordered[self._ranks] = vectors.reshape(ordered.shape)
        head = self._solve_band(ordered[: self._band_size], "N")
        tail = np.linalg.solve(self._corner, ordered[self._band_size :] - self._border @ head)
        tail = np.linalg.solve(self._corner.T, tail)
        head = self._solve_band(head - self._border.T @ tail, "T")
        return np.vstack([head, tail])[self._ranks].reshape(vectors.shape)
