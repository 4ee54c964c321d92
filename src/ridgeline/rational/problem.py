"""Spectra in the form that the fit works on, and their best residues for given poles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.core.arrays import reuse_pages
from ridgeline.numerics.batching import factor_rows
from ridgeline.rational.model import BLOCK_ENTRIES
from ridgeline.rational.sections import Sections


def as_real(values: Tensor) -> Tensor:
    """(…, F) complex as (…, 2F) real, without a copy."""
    return torch.view_as_real(values).flatten(-2)


class Projection(NamedTuple):
    """The QR factors of a weighted basis: orthonormal rows (B, G, N, 2F), and R (B, G, N, N)."""

    rows: Tensor
    triangle: Tensor

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates of values (B, G, K, 2F) on the rows, and what those leave."""
        along = values @ self.rows.mT
        flat = (part.flatten(0, 1) for part in (values, along, self.rows))
        return along, torch.baddbmm(*flat, alpha=-1).view(values.shape)

    def coefficients(self, along: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.triangle.mT, along, upper=False, left=False)


@dataclass(frozen=True)
class Problem:
    """B spectra of G × K entries, at F scaled frequencies; the entries of a group share weights.

    The weighted data has a mean square of 1. Entry k is delayed by `ports`[k] · τ, for the ports'
    delays τ in units of 1/ω.
    """

    sections: Sections
    powers: tuple[int, ...]  # of s, beside the poles
    omega: Tensor  # (F,), ascending
    data: Tensor  # (B, G, K, F), times the weights
    weights: Tensor  # (B, G, 1, F)
    ports: Tensor  # (G·K, P)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, members: Tensor | slice) -> "Problem":
        return replace(self, data=self.data[members], weights=self.weights[members])

    @cached_property
    def polynomial(self) -> Tensor:
        return self.sections.polynomial(self.omega, self.powers)

    @cached_property
    def constant(self) -> Tensor:
        """The basis of a constant, with its real part last."""
        return self.sections.polynomial(self.omega, (0,)).flip(0)

    @cached_property
    def turn(self) -> Tensor:
        return self.sections.turn(self.omega)

    @property
    def energy(self) -> float:
        """Of each member's data."""
        return float(self.data.shape[1:].numel())

    def conjugated(self, which: Tensor) -> "Problem":
        data = torch.where(which[:, None, None, None], self.data.conj(), self.data)
        return replace(self, data=data)

    def advanced(self, delays: Tensor) -> "Problem":
        """With these delays (B, P) taken out."""
        phase = (delays @ self.ports.mT).view(*self.data.shape[:-1], 1) * self.omega
        return replace(self, data=self.data * torch.complex(phase.cos(), phase.sin()))

    def padding(self, size: int) -> int:
        return (size + len(self.powers) * 2 // self.sections.poles_each + 1) // 2

    def padded(self, size: int) -> "Problem":
        """With empty frequencies added, which `project` needs for `size` parameters."""
        extra = (0, self.padding(size))
        return replace(
            self,
            omega=pad(self.omega, extra, value=1.0),
            data=pad(self.data, extra),
            weights=pad(self.weights, extra),
        )

    def blockwise(
        self, function: Callable[..., Sequence[Tensor]], rows: int, *given: Tensor
    ) -> list[Tensor]:
        """`function(problem, *given)`, which makes `rows` signals a group, on a few at a time."""
        entries = BLOCK_ENTRIES[self.data.is_cpu]
        step = max(1, entries // (rows * self.data[0, :, 0].numel()))
        if step >= len(self):
            return list(function(self, *given))
        reuse_pages()
        blocks = (slice(first, first + step) for first in range(0, len(self), step))
        results = [function(self[block], *(each[block] for each in given)) for block in blocks]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def basis(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted basis (B, G, N, F), sections first, and each section's 1/q (B, 1, S, F)."""
        inverse = self.sections.inverse(theta, self.omega)[:, None]
        first = inverse * self.weights
        pairs = torch.stack([first, first * self.turn], -2).flatten(2, 3)[:, :, : theta.shape[-1]]
        return torch.cat([pairs, self.polynomial * self.weights], 2), inverse

    def project(self, basis: Tensor, ridge: Tensor) -> Projection:
        """Factorise a padded basis, which it overwrites.

        The padding takes a penalty on each term's size, times `ridge` (B,). So terms cannot grow
        without bound to cancel each other, and coinciding poles are no harm.
        """
        real = as_real(basis)
        norms = torch.linalg.vector_norm(real.detach(), dim=-1)
        penalty = torch.addcmul(norms.new_tensor(1e-150), norms, ridge[:, None, None])
        real[..., -real.shape[-2] :].diagonal(dim1=-2, dim2=-1).copy_(penalty)
        return Projection(*factor_rows(real))


def squares(values: Tensor) -> Tensor:
    """The sum of squares (B,) of real values (B, …)."""
    return torch.linalg.vector_norm(values.flatten(1), dim=-1).square()


def ridge_for(loss: Tensor, problem: Problem) -> Tensor:
    """A penalty that is felt once terms are a thousand times the data, whatever the error."""
    return (1e-3 * (loss / problem.energy).sqrt()).clamp_min(1e-11)
