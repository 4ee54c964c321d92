"""Links: from a few parameters to a whole response."""

__lazy_modules__ = ["scipy.interpolate"]

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline
from torch import Tensor

from ridgeline.core.arrays import real_parts
from ridgeline.numerics.least_squares import Linearised
from ridgeline.representations.axes import Axes

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def as_reals(values: Tensor) -> Tensor:
    """Responses (B, F, E) as rows of real numbers."""
    return real_parts(values).flatten(1)


def squares(values: Tensor) -> Tensor:
    """The sum (B,) of the squared magnitudes of each response."""
    return as_reals(values).square().sum(1)


@dataclass(frozen=True)
class Representation(ABC):
    """Its fields are tensors, or what JSON can hold. Responses have E entries at each index."""

    kind: ClassVar[str]

    @abstractmethod
    def __call__(self, z: Tensor, index: Tensor) -> Tensor:
        """Responses (B, F, E) for real parameters (B, Z)."""

    @property
    def conjugated(self) -> bool:
        """Whether it was found to be in exp(−jωt)."""
        return False

    def expanded(self, axes: Axes, latents: Tensor, index: Tensor) -> Tensor:
        return self(axes.parameters(latents), index)

    def linearised(self, z: Tensor, index: Tensor, y: Tensor) -> Linearised:
        """The least-squares problem of fitting responses `y`."""

        def evaluate_row(row: Tensor) -> Tensor:
            return as_reals(self(row[None], index))[0]

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.script.*")  # inside PyTorch's own code
            residuals, jacobian = (
                as_reals(self(z, index) - y),
                torch.vmap(torch.func.jacfwd(evaluate_row))(z),
            )
        return Linearised(
            residuals.square().sum(1), (residuals[:, None] @ jacobian)[:, 0], jacobian.mT @ jacobian
        )

    def named(self, z: Tensor) -> dict[str, Tensor]:
        """The parameters (B,) that mean something to a user, in their units."""
        return {}


@lru_cache(16)  # a sampler asks for the same one thousands of times
def _build_design_matrix(index: bytes, knots: bytes, degree: int) -> "csr_array":
    knot_values = np.frombuffer(knots).copy()
    return BSpline.design_matrix(
        np.frombuffer(index).clip(knot_values[0], knot_values[-1]), knot_values, degree
    )


@dataclass(frozen=True)
class Spline(Representation):
    """The parameters are B-spline coefficients of the response, or of its logarithm."""

    kind = "spline"
    knots: Tensor
    degree: int
    is_complex: bool
    logarithmic: bool = False

    @classmethod
    def through(cls, index: Tensor, axes: Axes, **fields: bool) -> tuple["Spline", Axes]:
        """The cubic interpolant, for axes whose parameters are the values at `index`."""
        assert axes.forward is not None
        rows = torch.cat([axes.origin[None], axes.forward]).unflatten(1, (len(index), -1))
        spline = make_interp_spline(index.cpu(), rows.cpu().numpy(), min(3, len(index) - 1), axis=1)
        rows = rows.new_tensor(spline.c).transpose(0, 1).flatten(1)
        return cls(rows.new_tensor(spline.t), spline.k, **fields), Axes(rows[0], rows[1:])

    @classmethod
    def straight(cls, index: Tensor, is_complex: bool) -> "Spline":
        """Straight lines between the values at `index`, which are its parameters."""
        return cls(torch.cat([index[:1], index, index[-1:]]), 1, is_complex)

    def _evaluate_spline(self, z: Tensor, index: Tensor) -> Tensor:
        design = _build_design_matrix(
            *(each.detach().cpu().double().numpy().tobytes() for each in (index, self.knots)),
            self.degree,
        )
        column_indices = (
            torch.as_tensor(design.indices, device=z.device).long().view(len(index), -1)
        )
        weights = z.new_tensor(design.data).view(*column_indices.shape, 1)
        coefficients = z.unflatten(1, (design.shape[1], -1))
        return (coefficients[:, column_indices] * weights).sum(2)

    def _convert_to_response(self, values: Tensor) -> Tensor:
        if self.is_complex:
            return torch.view_as_complex(values.unflatten(2, (-1, 2)).contiguous())
        return values.clamp_max(300).exp() if self.logarithmic else values

    def __call__(self, z: Tensor, index: Tensor) -> Tensor:
        return self._convert_to_response(self._evaluate_spline(z, index))

    def expanded(self, axes: Axes, latents: Tensor, index: Tensor) -> Tensor:
        if axes.forward is None or len(latents) < len(axes.forward):
            return super().expanded(axes, latents, index)
        origin, forward = (
            self._evaluate_spline(axes.origin[None], index),
            self._evaluate_spline(axes.forward, index),
        )
        return self._convert_to_response(torch.tensordot(latents, forward, 1).add_(origin))
