"""Rational functions with delayed ports, as batches of tensors in SI units."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.arrays import reuse_pages

BLOCK_ENTRIES = {True: 2**18, False: 2**26}  # on the CPU, a block stays in the cache


class Rational(NamedTuple):
    """Hᵢⱼ(s) = exp(−s(τᵢ + τⱼ)) (Σₖ Rₖᵢⱼ / (s − pₖ) + Dᵢⱼ + s Eᵢⱼ), for B members of P ports.

    In a real model, a pole with a positive imaginary part is followed by its conjugate.
    """

    poles: Tensor  # (B, n)
    residues: Tensor  # (B, n, P, P)
    constant: Tensor  # (B, P, P)
    proportional: Tensor  # (B, P, P)
    port_delay: Tensor  # (B, P)

    def at(self, members: Tensor | slice) -> "Rational":
        return Rational(*(part[members] for part in self))

    @property
    def delay(self) -> Tensor:
        """Of each entry, (B, P, P)."""
        return self.port_delay[:, :, None] + self.port_delay[:, None]

    def fractions(self, omega: Tensor) -> Tensor:
        """1 / (jω − p), shape (B, F, n)."""
        real, imaginary = -self.poles.real[:, None], omega[:, None] - self.poles.imag[:, None]
        scale = torch.addcmul(real * real, imaginary, imaginary).reciprocal()
        return torch.complex(real * scale, imaginary * -scale)

    def undelayed(self, omega: Tensor) -> Tensor:
        """The rational part (B, F, P, P) at ω (F,), in rad/s."""
        values = (self.fractions(omega) @ self.residues.flatten(2)).unflatten(
            2, self.constant.shape[1:]
        )
        slope = (1j * omega)[:, None, None]
        return torch.addcmul(values + self.constant[:, None], slope, self.proportional[:, None])

    def turns(self, omega: Tensor) -> Tensor:
        """What the delays multiply it by."""
        phase = self.delay[:, None] * -omega[:, None, None]
        return torch.complex(phase.cos(), phase.sin())

    def response(self, hz: Tensor) -> Tensor:
        """(B, F, P, P), in exp(+jωt)."""
        omega, (count, order, ports, _) = 2 * math.pi * hz, self.residues.shape
        delayed = self.port_delay.requires_grad or self.port_delay.any()
        values = self.residues.new_empty(count, len(hz), ports, ports)
        step = max(1, BLOCK_ENTRIES[hz.is_cpu] // (max(len(hz), 1) * max(order, ports**2)))
        reuse_pages()
        for first in range(0, count, step):
            part = self.at(block := slice(first, first + step))
            values[block] = part.undelayed(omega) * (part.turns(omega) if delayed else 1)
        return values

    def sorted(self) -> "Rational":
        """By frequency, with the real poles first."""
        poles = self.poles.detach()
        order = (-poles.real).argsort(stable=True)
        order = order.gather(1, poles.imag.abs().gather(1, order).argsort(stable=True))
        residues = self.residues.take_along_dim(order[..., None, None], 1)
        return self._replace(poles=self.poles.gather(1, order), residues=residues)

    def padded(self, order: int) -> "Rational":
        """With poles that have no residue, up to this order."""
        count, own, ports, _ = self.residues.shape
        spare = -self.poles.detach().abs().amax(1, keepdim=True).expand(-1, order - own)
        blank = self.residues.new_zeros(count, order - own, ports, ports)
        return self._replace(
            poles=torch.cat([self.poles, spare], 1), residues=torch.cat([self.residues, blank], 1)
        )


def rms_error(
    model: Rational, conjugated: Tensor, hz: Tensor, s: Tensor, weights: Tensor
) -> Tensor:
    """(B,), against finite data (B, F, P, P), with weights that broadcast to it."""
    misfit = model.response(hz) - torch.where(conjugated[:, None, None, None], s.conj(), s)
    misfit = torch.view_as_real(misfit * weights).flatten(1)
    peak = misfit.abs().amax(-1).clamp_min(1e-300)  # so that squaring cannot overflow
    total = weights.expand(s.shape).flatten(1).norm(dim=-1)
    return peak * (misfit / peak[:, None]).norm(dim=-1) / total


def packed(values: Tensor, poles: Tensor) -> Tensor:
    """A real model's values for each pole (B, n, …) as reals: Re and Im in a pair's two places."""
    lower = (poles.imag < 0).view(*poles.shape, *[1] * (values.ndim - 2))
    return torch.where(lower, -values.imag, values.real)


def unpacked(values: Tensor, poles: Tensor) -> Tensor:
    """The inverse of `packed`."""
    sign = poles.imag.sign().view(*poles.shape, *[1] * (values.ndim - 2))
    real = torch.where(sign < 0, values.roll(1, 1), values)
    return torch.complex(real, sign * torch.where(sign < 0, values, values.roll(-1, 1)))


def packed_slopes(slopes: Tensor, poles: Tensor) -> Tensor:
    """Derivatives (B, n, …) in each pole's complex value, as derivatives in the packed reals."""
    sign = poles.imag.sign().view(*poles.shape, *[1] * (slopes.ndim - 2))
    upper = torch.where(sign > 0, slopes + slopes.roll(-1, 1), slopes)
    return torch.where(sign < 0, 1j * (slopes.roll(1, 1) - slopes), upper)
