"""Least squares with the points eliminated (the Schur complement), in sparse blocks of six parameters.

Residuals r are weighted, two per observation. A is their Jacobian by the parameters, B by the points. With B'B = LL'
for each point and Q = B inv(L'), the parameters' step solves (A'A - A'QQ'A) x = -A'(r - QQ'r). In the kernels, point p
has the observations from `starts[p]` to `starts[p + 1]`, and `a[n, part]` belongs to parameter row `rows[n, part]`.
"""

import numpy as np
from scipy import sparse

from water_core.arrays import Array, Float32, Float64
from water_core.kernels import serial_kernel
from water_sfm.adjustment.cholesky import Cholesky
from water_sfm.tracks import Indices, Tracks


@serial_kernel
def _reduce_matrix(starts: Indices, rows: Array, a: Float32, q: Float64, indptr: Array, indices: Array) -> Float64:
    """The blocks [entries, 6, 6] of A'A - A'QQ'A on and above the diagonal, in the given CSR pattern."""
    reduced = np.zeros((len(indices), 6, 6))
    slots, slot_rows = np.full(len(indptr), -1), np.empty(len(indptr), np.int64)
    qa, a_double = np.empty((len(indptr), 3, 6)), np.empty(a.shape[1:])

    def add_product(row: int, column: int, left: Float64, right: Float64, sign: float) -> None:
        low, high = indptr[row], indptr[row + 1] - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if indices[middle] < column else (low, middle)
        for k in range(len(left)):
            for i in range(6):
                for j in range(6):
                    reduced[low, i, j] += sign * left[k, i] * right[k, j]

    for point in range(len(starts) - 1):
        count = 0
        for n in range(starts[point], starts[point + 1]):
            for part, k, i in np.ndindex(a_double.shape):
                a_double[part, k, i] = a[n, part, k, i]
            for part in range(rows.shape[1]):
                row = rows[n, part]
                if slots[row] < 0:
                    slots[row], slot_rows[count], qa[count] = count, row, 0.0
                    count += 1
                for k in range(3):
                    for i in range(6):
                        qa[slots[row], k, i] += q[n, 0, k] * a[n, part, 0, i] + q[n, 1, k] * a[n, part, 1, i]
                for other in range(part, rows.shape[1]):
                    add_product(row, rows[n, other], a_double[part], a_double[other], 1.0)
        for first in range(count):
            slots[slot_rows[first]] = -1
            for second in range(count):
                if slot_rows[first] <= slot_rows[second]:
                    add_product(slot_rows[first], slot_rows[second], qa[first], qa[second], -1.0)
    return reduced


@serial_kernel
def _reduce_gradient(starts: Indices, rows: Array, a: Float32, q: Float64, r: Float64, g: Float64, size: int) -> Array:
    """A'(r - Q(Q'r + g)), [size, 6]."""
    gradient = np.zeros((size, 6))
    for point in range(len(starts) - 1):
        x, y, z = g[point, 0], g[point, 1], g[point, 2]
        for n in range(starts[point], starts[point + 1]):
            for k in range(2):
                x, y, z = x + q[n, k, 0] * r[n, k], y + q[n, k, 1] * r[n, k], z + q[n, k, 2] * r[n, k]
        for n in range(starts[point], starts[point + 1]):
            for k in range(2):
                residual = r[n, k] - q[n, k, 0] * x - q[n, k, 1] * y - q[n, k, 2] * z
                for part in range(rows.shape[1]):
                    for i in range(6):
                        gradient[rows[n, part], i] += a[n, part, k, i] * residual
    return gradient


@serial_kernel
def _substitute_step(starts: Indices, rows: Array, a: Float32, q: Float64, r: Float64, step: Float64) -> tuple:
    """With s = r + A step: Q's [points, 3], and s - QQ's [observations, 2]."""
    qs, residuals = np.zeros((len(starts) - 1, 3)), np.empty(r.shape)
    for point in range(len(starts) - 1):
        for n in range(starts[point], starts[point + 1]):
            for k in range(2):
                s = r[n, k]
                for part in range(rows.shape[1]):
                    for i in range(6):
                        s += a[n, part, k, i] * step[rows[n, part], i]
                residuals[n, k] = s
                for i in range(3):
                    qs[point, i] += q[n, k, i] * s
        for n in range(starts[point], starts[point + 1]):
            for k in range(2):
                for i in range(3):
                    residuals[n, k] -= q[n, k, i] * qs[point, i]
    return qs, residuals


def _find_sparsity(starts: Indices, rows: Array, size: int) -> tuple[Indices, Indices]:
    """The CSR pattern of the pairs of parameter rows that share a point, on and above the diagonal."""
    indptr = (starts * rows.shape[1]).astype(np.int32)
    incidence = sparse.csr_array((np.ones(rows.size, bool), rows.flatten(), indptr), (len(starts) - 1, size))
    incidence.sum_duplicates()
    pattern = sparse.triu(incidence.T @ incidence, format="csr").sorted_indices()
    return pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64)


class NormalEquations:
    """One linearization, which can be solved for many residuals."""

    def __init__(self, tracks: Tracks, rows: Array, a: Array, b: Float64, point_weights: Float64, size: int) -> None:
        """`a` is [observations, parts, 2, 6], with `rows` ascending and below `size`. `b` is overwritten by Q.

        `point_weights` [points, 3] are prior inverse variances. A dominates the memory, so it is stored as float32.
        """
        self._inverse_roots, self._size = np.empty((len(tracks), 3, 3)), size
        for points, span, chunk in tracks.iterate_chunks():
            point_matrices = chunk.sum_by_point(b[span].mT @ b[span]) + point_weights[points, None] * np.eye(3)
            self._inverse_roots[points] = np.linalg.inv(np.linalg.cholesky(point_matrices)).mT
            b[span] = b[span] @ self._inverse_roots[points][chunk.point_index]
        starts = np.append(tracks.first_rows, len(b))
        self._terms = starts, np.ascontiguousarray(rows, np.int32), np.ascontiguousarray(a, np.float32), b
        indptr, indices = _find_sparsity(*self._terms[:2], size)
        blocks = _reduce_matrix(*self._terms, indptr, indices)
        self._reduced = sparse.bsr_array((blocks, indices, indptr), (6 * size, 6 * size))

    def factorize_with_prior(self, prior: sparse.csr_array, xy_m: Float64 | None = None) -> None:
        """`prior` holds further Jacobian rows [n, parameters], weighted like the residuals. `Cholesky` takes `xy_m`."""
        upper = (prior.T @ prior).tocoo()
        upper.data[upper.row // 6 > upper.col // 6] = 0
        upper.eliminate_zeros()
        self._prior, self.cholesky = prior, Cholesky(self._reduced + upper.tobsr((6, 6)), xy_m)

    def _solve_reduced(self, residuals: Float64, prior_residuals: Float64, g: Float64) -> tuple[Float64, ...]:
        gradient = _reduce_gradient(*self._terms, residuals, g, self._size).ravel() + self._prior.T @ prior_residuals
        step = -self.cholesky.solve_system(gradient).reshape(-1, 6)
        return step, *_substitute_step(*self._terms, residuals, step)

    def compute_step(self, residuals: Float64, prior_residuals: Float64, gradient: Float64) -> tuple[Float64, Float64]:
        """Of the parameters [size, 6] and of the points. `gradient` [points, 3] is that of the points' priors."""
        g = np.einsum("nij,ni->nj", self._inverse_roots, gradient, order="C")
        step, qs, _ = self._solve_reduced(residuals, prior_residuals, g)
        return step, -np.einsum("nij,nj->ni", self._inverse_roots, qs + g)

    def predict_residuals(self, residuals: Float64, prior_residuals: Float64) -> Float64:
        """What remains of `residuals` [observations, 2] after the optimal step."""
        return self._solve_reduced(residuals, prior_residuals, np.zeros((len(self._inverse_roots), 3)))[2]

    def differentiate_points(self, point_indices: Indices) -> Float64:
        """The derivatives of the points' optimal positions by the parameters, [points, 3, parameters]."""
        starts, rows, a, q = self._terms
        jacobians = np.zeros((len(point_indices), self._size, 3, 6))
        for jacobian, point in zip(jacobians, point_indices, strict=True):
            span = slice(starts[point], starts[point + 1])
            np.add.at(jacobian, rows[span], -self._inverse_roots[point] @ q[span, None].mT @ a[span])
        return jacobians.swapaxes(1, 2).reshape(len(point_indices), 3, -1)
