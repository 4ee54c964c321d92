"""A direct solver for five-point diffusion systems on a square grid."""

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController


class FivePointSolver:
    """Banded Cholesky on the black cells of a chessboard.

    A white cell touches only black ones, so the white ones are eliminated first at no cost. That
    halves the unknowns and keeps the bandwidth.
    """

    def __init__(self, size: int) -> None:
        row, column = np.divmod(np.arange(size * size), size)
        self._white = white = (row + column) % 2 == 1
        self._size, self._count = size, int((~white).sum())
        rows = row[white] + np.array([[-1], [0], [0], [1]])
        columns = column[white] + np.array([[0], [-1], [1], [0]])
        self._inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < size)
        # (4, white cells), in ascending order. Those beyond a wall get no weight.
        self._neighbours = np.where(self._inside, (rows * size + columns) // 2, 0)
        self._pairs = first, second = np.triu_indices(4)
        entries = self._neighbours[first] * size + self._neighbours[second]
        self._entries = np.where(self._inside[first] & self._inside[second], entries, 0).ravel()
        self._threads = ThreadpoolController()

    def __call__(self, across: np.ndarray, up: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """Solutions for `loads` (k, m, m), given the faces' conductances (m + 1, m), (m, m + 1)."""
        white, (first, second) = self._white, self._pairs
        faces = np.stack([across[:-1], up[:, :-1], up[:, 1:], across[1:]]).reshape(4, -1)
        diagonal, flat = faces.sum(0), loads.reshape(len(loads), -1)
        links = faces[:, white] * self._inside
        shares = links / diagonal[white]
        couplings = -(shares[first] * links[second]).ravel()
        bands = np.bincount(self._entries, couplings, self._count * (self._size + 1))
        bands[:: self._size + 1] += diagonal[~white]
        passed = [
            np.bincount(self._neighbours.ravel(), (shares * load).ravel(), self._count)
            for load in flat[:, white]
        ]
        with self._threads.limit(limits=1, user_api="blas"):  # threads slow so narrow a band
            black = scipy.linalg.solveh_banded(
                bands.reshape(self._count, -1).T,
                (flat[:, ~white] + passed).T,
                overwrite_ab=True,
                lower=True,
                check_finite=False,
            ).T
        solutions = np.empty(flat.shape)
        solutions[:, ~white] = black
        nearby = (shares * black[:, self._neighbours]).sum(1)
        solutions[:, white] = flat[:, white] / diagonal[white] + nearby
        return solutions.reshape(loads.shape)
