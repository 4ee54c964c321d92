"""A quadratic ridge function, whose active subspace is known exactly."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.numerics.manifolds import orthonormalise
from ridgeline.simulators.base import SimulatorWithGradient


class Coefficients(NamedTuple):
    projection: Tensor  # (D, d): W
    constant: Tensor  # α
    linear: Tensor  # (d,): β
    quadratic: Tensor  # (d, d): Γ


@dataclass(frozen=True)
class Quadratic(SimulatorWithGradient):
    """f(x) = α + βᵀz + zᵀΓz with z = Wᵀx, from inputs `(n, input_dim)` to outputs `(n,)`.

    Args:
        input_dim: The number of inputs.
        active_dim: The number of columns of W, at most `input_dim`.
        seed: The seed that draws W uniformly, and α, β and Γ standard normal.
    """

    input_dim: int = 10
    active_dim: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        if validate_integer(self.active_dim, "The true dimension") > validate_integer(
            self.input_dim, "input_dim"
        ):
            raise InputError(
                f"The true dimension is {self.active_dim}; it must be from 1 to {self.input_dim}."
            )

    @property
    def input_names(self) -> list[str]:
        """The names `x0`, `x1`, … of the inputs."""
        return [f"x{k}" for k in range(self.input_dim)]

    @cached_property
    def coefficients(self) -> Coefficients:
        """W `(D, d)`, the scalar α, β `(d,)` and Γ `(d, d)`."""
        generator, dim = create_generator(self.seed), self.active_dim
        double = torch.zeros((), dtype=torch.float64, device="cpu")
        shapes = (self.input_dim, dim), (), (dim,), (dim, dim)
        matrix, *others = (sample_standard_normal(generator, double, *shape) for shape in shapes)
        return Coefficients(orthonormalise(matrix)[0], *others)

    def _value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        projection, constant, linear, quadratic = (part.to(x) for part in self.coefficients)
        z = x @ projection
        value = constant + ((linear + z @ quadratic) * z).sum(-1)
        return value, (linear + z @ (quadratic + quadratic.mT)) @ projection.mT
