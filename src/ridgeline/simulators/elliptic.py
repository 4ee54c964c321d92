"""Steady diffusion through a random medium, with its adjoint gradient."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from ridgeline.core.errors import validate_integer, validate_positive
from ridgeline.simulators.base import SimulatorWithGradient
from ridgeline.simulators.five_point import FivePointSolver
from ridgeline.simulators.karhunen_loeve import ExponentialField


@dataclass(frozen=True)
class EllipticPDE(SimulatorWithGradient):
    """−∇·(a∇u) = 1 on the unit square, with no flux on the right and u = 0 on the other sides.

    The inputs `(n, terms)` are the standard normal coefficients of log a. The output `(n,)` is the
    mean of u on the right edge. It is solved on the CPU by finite volumes, to second order.

    Args:
        correlation_length: ℓ in the covariance exp(−‖s − t‖₁ / ℓ) of log a.
        terms: The number of Karhunen-Loève terms of log a.
        cells: The number of cells along each side.
    """

    correlation_length: float = 1.0
    terms: int = 100
    cells: int = 100

    batch_size: ClassVar[int] = 50

    def __post_init__(self) -> None:
        validate_positive(self.correlation_length, "correlation_length")
        validate_integer(self.terms, "terms", maximum=2000)
        validate_integer(self.cells, "cells", minimum=4, maximum=400)

    @property
    def input_names(self) -> list[str]:
        """The names `x0`, `x1`, … of the inputs."""
        return [f"x{k}" for k in range(self.terms)]

    @cached_property
    def field(self) -> ExponentialField:
        """The Karhunen-Loève expansion of log a."""
        return ExponentialField(self.correlation_length, self.terms)

    @property
    def centres(self) -> np.ndarray:
        """The coordinates `(cells,)` of the cell centres along one side."""
        return (np.arange(self.cells) + 0.5) / self.cells

    @cached_property
    def _solver(self) -> FivePointSolver:
        return FivePointSolver(self.cells)

    @cached_property
    def _factors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        faces = np.linspace(0, 1, self.cells + 1)
        return [self.field.factors(faces, self.centres), self.field.factors(self.centres, faces)]

    def conductances(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the conductances of the cells' faces for one input `x` `(terms,)`.

        Returns:
            Those for horizontal flux `(cells + 1, cells)` and vertical flux `(cells, cells + 1)`.
        """
        horizontal, vertical = (np.exp((left * x) @ right.T) for left, right in self._factors)
        horizontal[0] *= 2  # a wall is half a cell away
        vertical[:, [0, -1]] *= 2
        horizontal[-1] = 0
        return horizontal, vertical

    def solution(self, x: np.ndarray, source: np.ndarray | float = 1.0) -> np.ndarray:
        """Solve for u `(cells, cells)` at the cell centres, indexed [horizontal, vertical].

        Args:
            x: One input, of shape `(terms,)`.
            source: The right-hand side, as one number or `(cells, cells)`.
        """
        load = np.broadcast_to(source, (1, self.cells, self.cells)) / self.cells**2
        return self._solver(*self.conductances(np.asarray(x)), load)[0]

    def _run(self, x: np.ndarray) -> np.ndarray:
        """The output and its gradient. The system is symmetric, so one factor serves both."""
        conductances, loads = self.conductances(x), np.zeros((2, self.cells, self.cells))
        loads[0], loads[1, -1] = self.cells**-2, 1 / self.cells
        solutions = self._solver(*conductances, loads)  # u and its adjoint
        gradient = np.zeros(self.terms)
        for axis, (left, right) in enumerate(self._factors):
            drop, adjoint_drop = np.diff(solutions, axis=axis + 1, prepend=0, append=0)
            gradient -= (left * ((conductances[axis] * drop * adjoint_drop) @ right)).sum(0)
        return np.r_[solutions[0, -1].mean(), gradient]

    def _value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = np.array([self._run(row) for row in x.detach().cpu().numpy()])
        results = x.new_tensor(rows).view(len(x), 1 + self.terms)
        return results[:, 0], results[:, 1:]
