"""A fit as branches of resistors, inductors and capacitors (Gustavsen and Semlyen's form)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ridgeline.core.arrays import Data
from ridgeline.rational.model import Rational
from ridgeline.rational.spectra import frequencies

_COLUMNS = ["to_port", "from_port", "branch", "R", "L", "C", "R_parallel"]
_Branch = tuple[str, float, float, float, float]


def _synthesize_pole_pair(pole: complex, residue: complex) -> Iterator[_Branch]:
    """r/(s − p) and its conjugate are (c₁s + c₀)/(s² + as + b)."""
    c1, c0 = 2 * residue.real, -2 * (residue * pole.conjugate()).real
    if abs(residue.real) < 1e-3 * abs(residue):  # one branch would need an infinite inductance
        yield from _synthesize_pole_pair(pole, residue + abs(residue))
        yield from _synthesize_pole_pair(pole, -abs(residue) + 0j)
        return
    zero = c0 / c1
    capacitance = c1 / abs(pole + zero) ** 2
    shunt = 1 / (zero * capacitance) if zero else math.inf
    yield "resonance", (-2 * pole.real - zero) / c1, 1 / c1, capacitance, shunt


def _synthesize_branches(model: Rational, i: int, j: int) -> Iterator[_Branch]:
    if constant := model.constant[0, i, j].real.item():
        yield "constant", 1 / constant, 0, math.nan, math.nan
    if slope := model.proportional[0, i, j].real.item():
        yield "proportional", 0, 0, slope, math.inf
    for pole, residue in zip(
        model.poles[0].tolist(), model.residues[0, :, i, j].tolist(), strict=True
    ):
        if residue and pole.imag > 0:
            yield from _synthesize_pole_pair(pole, residue)
        elif residue and pole.imag == 0:
            yield "real pole", -pole.real / residue.real, 1 / residue.real, math.nan, math.nan


@dataclass(frozen=True)
class Circuit:
    """For each entry, parallel branches of R and L in series with C ∥ R_parallel.

    Attributes:
        elements: A row for each branch, in ohms, henries and farads, with no C where it is NaN.
            Values may be negative.
        port_delay: The ports' delays `(P,)`, in seconds.
        matrix: Whether the fitted data had port axes.
    """

    elements: pd.DataFrame
    port_delay: np.ndarray
    matrix: bool

    @classmethod
    def of(cls, model: Rational, matrix: bool) -> "Circuit":
        """Synthesise the branches of `model`, a batch of one with a real impulse response."""
        entries = np.ndindex(model.constant.shape[1:])
        rows = [
            (i + 1, j + 1, *branch)
            for i, j in entries
            for branch in _synthesize_branches(model, i, j)
        ]
        return cls(pd.DataFrame(rows, columns=_COLUMNS), model.port_delay[0].numpy(), matrix)

    def response(self, hz: Data) -> np.ndarray:
        """Compute the response from the elements and the delays alone, in exp(+jωt).

        Returns:
            For `hz` of shape `(F,)`, complex values `(F, P, P)`, or `(F,)` if not `matrix`.
        """
        s, ports = 2j * math.pi * frequencies(hz).detach().cpu().numpy(), len(self.port_delay)
        total = np.zeros((len(s), ports, ports), complex)
        for i, j, _, resistance, inductance, capacitance, shunt in self.elements[
            _COLUMNS
        ].to_numpy():
            series = resistance + s * inductance
            if math.isnan(capacitance):
                total[:, i - 1, j - 1] += 1 / series
            else:
                across = s * capacitance + 1 / shunt
                total[:, i - 1, j - 1] += across / (1 + series * across)
        total *= np.exp(-s[:, None, None] * (self.port_delay[:, None] + self.port_delay))
        return total if self.matrix else total[:, 0, 0]
