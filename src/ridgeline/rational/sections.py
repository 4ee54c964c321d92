"""Poles in sections, each with two real parameters and two real coefficients.

A section's response is c₀φ₀ + c₁φ₁. So whatever its poles are, the fit is a real least-squares
problem of one shape, and every value of the parameters θ (B, n) is stable.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.numerics.batching import eigenvalues

_MIN_DAMPING, _MAX_POLE_MAGNITUDE = 1e-12, 1e4  # a pole's damping and its size, on the scaled axis


def _over(weights: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    """weights / (real + j·imaginary), several times faster than complex division."""
    scale = weights / torch.addcmul(real * real, imaginary, imaginary)
    return torch.complex(real * scale, imaginary * -scale)


class Sections(ABC):
    """A kind of section, on a scaled frequency axis ω (F,), where s = jω."""

    poles_each: ClassVar[int]

    def size(self, order: int) -> int:
        """The number of parameters, and of coefficients, for this many poles."""
        return 2 * order // self.poles_each

    def order(self, theta: Tensor) -> int:
        return theta.shape[-1] * self.poles_each // 2

    def inverse(self, theta: Tensor, omega: Tensor) -> Tensor:
        """φ₀ = 1/q of each section, (B, sections, F)."""
        return _over(omega.new_ones(()), *self._compute_denominator(theta, omega))

    @abstractmethod
    def _compute_denominator(self, theta: Tensor, omega: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def turn(self, omega: Tensor) -> Tensor:
        """φ₁/φ₀."""

    @abstractmethod
    def polynomial(self, omega: Tensor, powers: tuple[int, ...]) -> Tensor:
        """The basis (m, F) of the constant and proportional terms."""

    @abstractmethod
    def motion(self, theta: Tensor) -> Tensor:
        """M (B, sections, 2, 2, 2): ∂(cᵀφ)/∂θᵢ is (Mᵢc)ᵀφ/q, apart from a term in φ itself."""

    @abstractmethod
    def zeros(self, theta: Tensor, coefficients: Tensor, constant: Tensor) -> Tensor:
        """The zeros (B, order) of constant + Σ cᵀφ."""

    @abstractmethod
    def of_poles(self, poles: Tensor) -> Tensor:
        """θ for these poles (B, order), with unstable ones mirrored."""

    @abstractmethod
    def fractions(self, theta: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Poles (B, order), and residues (B, K, order) for coefficients (B, K, n)."""

    @abstractmethod
    def resonances(self, centre: Tensor, width: Tensor) -> Tensor:
        """θ (…, sections, 2) of sections with these frequencies and half-widths."""

    @abstractmethod
    def centres(self, theta: Tensor) -> Tensor:
        """Each section's frequency (B, sections)."""

    @abstractmethod
    def bounds(self, theta: Tensor, width: Tensor, farthest: float) -> tuple[Tensor, Tensor]:
        """θ at which the sections are this narrow, and their poles this far out."""


def _stable(poles: Tensor) -> tuple[Tensor, Tensor]:
    poles = poles.nan_to_num(1, 1, 1)
    return poles.real.abs().clamp(_MIN_DAMPING, _MAX_POLE_MAGNITUDE), poles.imag.clamp(
        -_MAX_POLE_MAGNITUDE, _MAX_POLE_MAGNITUDE
    )


def _paired(theta: Tensor) -> Tensor:
    return (pad(theta, (0, 1)) if theta.shape[-1] % 2 else theta).unflatten(-1, (-1, 2))


class Quadratics(Sections):
    """(c₀ + c₁s) / (s² + as + b) with θ = (log b, log a): a conjugate pair, or two real poles.

    An odd order ends in half a section, c₀ / (s + b).
    """

    poles_each = 2

    def _compute_denominator(self, theta: Tensor, omega: Tensor) -> tuple[Tensor, Tensor]:
        b, a = _paired(theta).exp()[..., None].unbind(-2)
        square = (omega * omega).expand(theta.shape[-1] // 2, -1)
        return b - (pad(square, (0, 0, 0, 1)) if theta.shape[-1] % 2 else square), a * omega

    def turn(self, omega: Tensor) -> Tensor:
        return 1j * omega

    def polynomial(self, omega: Tensor, powers: tuple[int, ...]) -> Tensor:
        s = 1j * omega
        return torch.stack([torch.ones_like(s), s])[(0 not in powers) : 1 + (1 in powers)]

    def motion(self, theta: Tensor) -> Tensor:
        b, a = _paired(theta).exp().unbind(-1)
        zero = torch.zeros_like(a)
        entries = -b, zero, zero, -b, zero, a * b, -a, a * a
        return torch.stack(entries, -1).unflatten(-1, (2, 2, 2))

    def zeros(self, theta: Tensor, coefficients: Tensor, constant: Tensor) -> Tensor:
        size, (b, a) = theta.shape[-1], _paired(theta).exp().unbind(-1)
        root, count = b.sqrt(), b.shape[-1]
        # The states are (√b, s)/q, which keeps each block balanced.
        blocks = torch.stack([torch.zeros_like(a), root, -root, -a], -1).unflatten(-1, (2, 2))
        matrix = torch.diag_embed(blocks.movedim(1, -1)).permute(0, 3, 1, 4, 2)
        matrix = matrix.reshape(-1, 2 * count, 2 * count)[:, :size, :size]
        output = coefficients / constant
        output[:, : size - 1 : 2] /= root[:, : size // 2]
        matrix[:, 1::2] -= output[:, None]
        if size % 2:
            matrix[:, -1] -= output
            matrix[:, -1, -1] -= b[:, -1]
        return eigenvalues(matrix.nan_to_num(0, 0, 0))

    def of_poles(self, poles: Tensor) -> Tensor:
        damping, frequency = _stable(poles)
        # Conjugates become neighbours, and the real poles follow them.
        rank = torch.where(frequency == 0, -damping, frequency.abs() + damping / 3)
        order = rank.argsort(-1, descending=True)
        damping, frequency = (_paired(part.gather(-1, order)) for part in (damping, frequency))
        theta = torch.stack([damping.prod(-1) - frequency.prod(-1), damping.sum(-1)], -1).flatten(1)
        if poles.shape[-1] % 2:
            theta = torch.cat([theta[:, :-2], theta[:, -1:]], -1)
        return theta.abs().log()

    def fractions(self, theta: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        even = theta.shape[-1] // 2 * 2
        b, a = theta[:, None, 0:even:2].exp(), theta[:, None, 1:even:2].exp()
        excess = a * a / 4 - b
        real, root = excess > 0, excess.abs().maximum(1e-12 * b).sqrt()  # never a double pole
        far = -a / 2 - root
        first = torch.where(real, b / far + 0j, torch.complex(-a / 2, root))
        second = torch.where(real, far + 0j, first.conj())
        c0, c1 = coefficients[..., 0:even:2], coefficients[..., 1:even:2]
        residue = (c0 + c1 * first) / (first - second)
        other = torch.where(real, (c0 + c1 * second) / (second - first), residue.conj())
        poles, residues = (
            torch.stack(p, -1).flatten(-2) for p in ((first, second), (residue, other))
        )
        poles = torch.cat([poles[:, 0], -theta[:, even:].exp()], -1)
        return poles, torch.cat([residues, coefficients[..., even:]], -1)

    def resonances(self, centre: Tensor, width: Tensor) -> Tensor:
        return torch.stack([centre**2 + width**2, 2 * width], -1).log()

    def centres(self, theta: Tensor) -> Tensor:
        return (theta[:, ::2] / 2).exp()

    def bounds(self, theta: Tensor, width: Tensor, farthest: float) -> tuple[Tensor, Tensor]:
        low = self.resonances(torch.zeros_like(width), width).flatten(1)[:, : theta.shape[-1]]
        low[:, ::2] = theta[:, ::2] - 14
        high = theta.new_tensor([farthest**2, farthest]).log().repeat(width.shape[-1])
        if theta.shape[-1] % 2:
            high = torch.cat([high[:-2], high[-1:]])
        return low, high.expand_as(low)


class Unpaired(Sections):
    """(c₀ + jc₁) / (s − p) with θ = (Im p, log −Re p), for an axis centred on the band."""

    poles_each = 1

    def _compute_denominator(self, theta: Tensor, omega: Tensor) -> tuple[Tensor, Tensor]:
        offset = omega - theta[:, ::2, None]
        return theta[:, 1::2, None].exp().expand_as(offset), offset

    def turn(self, omega: Tensor) -> Tensor:
        return 1j * torch.ones_like(omega)

    def polynomial(self, omega: Tensor, powers: tuple[int, ...]) -> Tensor:
        real = Quadratics().polynomial(omega, powers)
        return torch.stack([real, 1j * real], 1).flatten(0, 1)

    def motion(self, theta: Tensor) -> Tensor:
        damping = theta[:, 1::2].exp()
        zero, one = torch.zeros_like(damping), torch.ones_like(damping)
        entries = zero, -one, one, zero, -damping, zero, zero, -damping
        return torch.stack(entries, -1).unflatten(-1, (2, 2, 2))

    def zeros(self, theta: Tensor, coefficients: Tensor, constant: Tensor) -> Tensor:
        poles, residues = self.fractions(theta, coefficients[:, None])
        matrix = torch.diag_embed(poles) - residues / torch.complex(*constant.mT)[:, None, None]
        return eigenvalues(matrix.nan_to_num(0, 0, 0))

    def of_poles(self, poles: Tensor) -> Tensor:
        damping, frequency = _stable(poles)
        return self.resonances(frequency, damping).flatten(1)

    def fractions(self, theta: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        poles = torch.complex(-theta[:, 1::2].exp(), theta[:, ::2])
        return poles, torch.complex(coefficients[..., ::2], coefficients[..., 1::2])

    def resonances(self, centre: Tensor, width: Tensor) -> Tensor:
        return torch.stack([centre, width.log()], -1)

    def centres(self, theta: Tensor) -> Tensor:
        return theta[:, ::2]

    def bounds(self, theta: Tensor, width: Tensor, farthest: float) -> tuple[Tensor, Tensor]:
        far = torch.full_like(width, farthest)
        return self.resonances(-far, width).flatten(1), self.resonances(far, far).flatten(1)
