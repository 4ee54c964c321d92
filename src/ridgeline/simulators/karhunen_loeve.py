"""The Karhunen-Loève expansion of the covariance exp(−‖s − t‖₁/β) on the unit square."""

__lazy_modules__ = ["scipy.optimize"]

import numpy as np
import scipy.optimize


class ExponentialField:
    """The `terms` leading modes. The kernel is separable, so each is a product of two in 1-D."""

    def __init__(self, correlation_length: float, terms: int) -> None:
        self._rate = rate = 1 / correlation_length

        def frequency(k: int) -> float:
            def excess(value: float) -> float:
                return value - k * np.pi - 2 * np.arctan2(rate, value)

            return scipy.optimize.brentq(excess, k * np.pi, (k + 1) * np.pi, xtol=1e-14)

        frequencies = np.array([frequency(k) for k in range(terms)])
        variances = 2 * rate / (frequencies**2 + rate**2)
        products = np.outer(variances, variances).ravel()
        leading = np.argsort(-products, kind="stable")[:terms]
        self.variances = products[leading]
        self._first, self._second = np.divmod(leading, terms)
        self._frequencies = frequencies[: max(self._first.max(), self._second.max()) + 1]

    def _evaluate_modes(self, positions: np.ndarray) -> np.ndarray:
        """The orthonormal eigenfunctions in one dimension, (positions, modes)."""
        frequencies, rate = self._frequencies, self._rate
        phases = np.outer(positions, frequencies)
        norms = np.sqrt((frequencies**2 + rate**2) / 2 + rate)
        return (frequencies * np.cos(phases) + rate * np.sin(phases)) / norms

    def factors(self, across: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """U and V such that the field on the grid `across` × `up` is U diag(x) Vᵀ."""
        scaled = self._evaluate_modes(across)[:, self._first] * np.sqrt(self.variances)
        return scaled, self._evaluate_modes(up)[:, self._second]
