"""Circuits whose elements vary smoothly with a design, even where their poles cross or merge.

Each is H(s) = C(s − A)⁻¹B + D + sE behind delayed ports, with s = j(f − centre) / half,
where half is negative for data in exp(−jωt).
The parameters are the real parts of its complex elements, its real elements, the ports' delays,
and last the imaginary parts.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.arrays import get_tensor_options
from ridgeline.numerics.least_squares import Linearised
from ridgeline.rational.model import Rational
from ridgeline.representations.base import Representation, squares


class Elements(NamedTuple):
    """One row for each member. `direct` is D and E, (B, 2, P·P)."""

    direct: Tensor
    own: Tensor
    reals: Tensor
    delay: Tensor

    def packed(self) -> Tensor:
        values = torch.cat([self.direct.flatten(1), self.own], 1)
        return torch.cat([values.real, self.reals, self.delay, values.imag], 1)


@dataclass(frozen=True)
class Ladder(Representation):
    centre: float
    half: float
    order: int
    ports: int
    delayed: bool

    @abstractmethod
    def _count_elements(self) -> tuple[int, int]:
        """Of its own complex and real elements."""

    @abstractmethod
    def _build_state_space(self, elements: Elements) -> tuple[Tensor, Tensor, Tensor]:
        """A, B and C."""

    @abstractmethod
    def _compute_jacobian(
        self, elements: Elements, states_forward: Tensor, states_adjoint: Tensor
    ) -> Tensor:
        """Of H (B, elements, P·P, F), given (s − A)⁻¹B and (s − A)⁻ᵀCᵀ, each (B, n, ·, F)."""

    @abstractmethod
    def realised(self, modes: Rational) -> Tensor:
        """The parameters for these poles and residues, on the centred axis."""

    @property
    def conjugated(self) -> bool:
        return self.half < 0

    def unpacked(self, z: Tensor) -> Elements:
        (complex_count, reals), direct = self._count_elements(), 2 * self.ports**2
        real, reals_, delay, imag = z.split(
            [direct + complex_count, reals, self.ports * self.delayed, direct + complex_count], 1
        )
        values = torch.complex(real, imag)
        return Elements(values[:, :direct].unflatten(1, (2, -1)), values[:, direct:], reals_, delay)

    def _pack_parameters(self, modes: Rational, complex_elements: Tensor, reals: Tensor) -> Tensor:
        direct = torch.stack([modes.constant, modes.proportional], 1).flatten(2)
        return Elements(
            direct, complex_elements, reals, modes.port_delay[:, : self.ports * self.delayed]
        ).packed()

    def _diagonalise(self, elements: Elements) -> tuple[Tensor, ...]:
        """Stable poles, V, V⁻¹, V⁻¹B and CV."""
        a, b, c = self._build_state_space(elements)
        poles, vectors = (
            part.to(a.device) for part in torch.linalg.eig(a.where(a.isfinite(), 0).cpu())
        )
        inverse = torch.linalg.inv_ex(vectors).inverse
        poles = torch.complex(-poles.real.abs().clamp_min(1e-12), poles.imag)
        return poles, vectors, inverse, inverse @ b, c @ vectors

    def _convert_to_rational(
        self, elements: Elements, poles: Tensor, inputs: Tensor, outputs: Tensor
    ) -> Rational:
        square = self.ports, self.ports
        residues = (outputs.mT[..., None] * inputs[:, :, None]).flatten(2).unflatten(2, square)
        delay = elements.delay if self.delayed else poles.real.new_zeros(len(poles), self.ports)
        constant, slope = elements.direct.unflatten(2, square).unbind(1)
        return Rational(poles, residues, constant, slope, delay)

    def modes(self, z: Tensor) -> Rational:
        """The poles and residues on the centred axis."""
        poles, _, _, inputs, outputs = self._diagonalise(elements := self.unpacked(z))
        return self._convert_to_rational(elements, poles, inputs, outputs)

    def axis(self, hz: Tensor) -> Tensor:
        return (hz - self.centre) / self.half

    def __call__(self, z: Tensor, index: Tensor) -> Tensor:
        return self.modes(z).response(self.axis(index) / (2 * math.pi)).flatten(2)

    def linearised(self, z: Tensor, index: Tensor, y: Tensor) -> Linearised:
        elements, omega = self.unpacked(z), self.axis(index)
        poles, vectors, inverse, inputs, outputs = self._diagonalise(elements)
        modes = self._convert_to_rational(elements, poles, inputs, outputs)
        fractions, values = modes.fractions(omega).mT[:, :, None], modes.undelayed(omega)
        states_forward, states_adjoint = (
            (basis @ (fractions * ends[..., None]).flatten(2)).unflatten(2, (-1, len(omega)))
            for basis, ends in ((vectors, inputs), (inverse.mT, outputs.mT))
        )
        identity = torch.eye(self.ports**2, device=z.device, dtype=z.dtype)[..., None]
        direct = torch.cat([identity * (1 + 0j * omega), identity * (1j * omega)])
        jacobians = [
            direct.expand(len(z), -1, -1, -1),
            self._compute_jacobian(elements, states_forward, states_adjoint),
        ]
        values, y = values.flatten(2).mT, y.mT
        if self.delayed:
            ports = identity[: self.ports, : self.ports]
            port_incidence = (ports + ports.mT).flatten(1)[..., None]
            jacobians.append(values[:, None] * (port_incidence * -1j * omega))
            y = y / modes.turns(omega).flatten(2).mT
        rows = torch.cat([*jacobians, (values - y)[:, None]], 1).flatten(2)
        products, count = rows.conj() @ rows.mT, rows.shape[1] - 1
        indices = torch.arange(z.shape[1], device=z.device)
        element_indices, phase_factor = (
            indices % count,
            torch.where(indices < count, 1, 1j).to(rows),
        )
        curvature = products[:, element_indices[:, None], element_indices] * (
            phase_factor.conj()[:, None] * phase_factor
        )
        gradient = products[:, element_indices, -1] * phase_factor.conj()
        return Linearised(squares(values - y), gradient.real, curvature.real)


def _compute_lanczos_basis(matrix: Tensor, first: Tensor, *, symmetric: bool) -> Tensor:
    """Columns Q that make the matrix banded and `first` (B, n, P) triangular.

    They are orthonormal, or for a complex `symmetric` matrix have QᵀQ = 1. Each square root then
    takes the sign that is nearest the batch's median.
    """
    basis = first[..., :0]
    for k in range(matrix.shape[1]):
        column = (
            first[..., [k]] if k < first.shape[2] else matrix @ basis[..., [k - first.shape[2]]]
        )
        for _ in range(2):
            column = column - basis @ ((basis.mT if symmetric else basis.mH) @ column)
        square = (column.mT if symmetric else column.mH) @ column + 1e-200
        median_root = torch.complex(square.real.nanmedian(), square.imag.nanmedian()).sqrt()
        basis = torch.cat([basis, column / (median_root * (square / median_root**2).sqrt())], 2)
    return basis


@dataclass(frozen=True)
class Tapped(Ladder):
    """One lossless ladder ending in a resistor, whose nodes are tapped for each entry.

    A = jT − γe₁e₁ᵀ with T real and tridiagonal, so it is stable whatever its elements are. Each
    stable set of poles has exactly one such ladder, and its states are orthonormal.
    """

    kind = "tapped_ladder"

    def _count_elements(self) -> tuple[int, int]:
        return self.ports**2 * self.order, 2 * self.order

    def _compute_couplings(self, elements: Elements) -> Tensor:
        """γ, and then T's off-diagonal."""
        return elements.reals[:, self.order :].clamp(-30, 30).exp()

    def _build_state_space(self, elements: Elements) -> tuple[Tensor, Tensor, Tensor]:
        couplings, first = (
            self._compute_couplings(elements),
            torch.eye(self.order, 1, **get_tensor_options(elements.own)),
        )
        upper = torch.diag_embed(couplings[:, 1:], 1)
        chain = torch.diag_embed(elements.reals[:, : self.order]) + upper + upper.mT
        loss = couplings[:, :1, None]
        taps = elements.own.unflatten(1, (-1, self.order))
        return 1j * chain - loss * (first @ first.mT), (2 * loss).sqrt() * first, taps

    def _compute_jacobian(
        self, elements: Elements, states_forward: Tensor, states_adjoint: Tensor
    ) -> Tensor:
        couplings = self._compute_couplings(elements)[..., None, None]
        identity = torch.eye(self.ports**2, **get_tensor_options(states_forward))[:, None, :, None]
        tuning = states_adjoint * states_forward
        loss = (couplings[:, :1] / 2).sqrt() * states_adjoint[:, :1] - couplings[:, :1] * tuning[
            :, :1
        ]
        between = (
            1j
            * couplings[:, 1:]
            * (
                states_adjoint[:, 1:] * states_forward[:, :-1]
                + states_adjoint[:, :-1] * states_forward[:, 1:]
            )
        )
        return torch.cat(
            [(identity * states_forward[:, None]).flatten(1, 2), 1j * tuning, loss, between], 1
        )

    def realised(self, modes: Rational) -> Tensor:
        feed = (-2 * modes.poles.real).sqrt()[..., None] + 0j
        outer = feed @ feed.mT
        hermitian = torch.diag_embed(modes.poles.imag) + 0.5j * (outer.tril(-1) - outer.triu(1))
        basis = _compute_lanczos_basis(hermitian, feed, symmetric=False)
        chain = (basis.mH @ hermitian @ basis).real
        couplings = torch.cat([-modes.poles.real.sum(1, keepdim=True), chain.diagonal(1, 1, 2)], 1)
        reals = torch.cat([chain.diagonal(0, 1, 2), couplings.clamp_min(1e-12).log()], 1)
        # A tap is the inner product of the response with its state, a sum over the poles.
        mirrored = torch.diag_embed(-modes.poles.conj()[..., None].expand(-1, -1, self.order))
        cascade = torch.diag_embed(modes.poles) - outer.tril(-1)
        states = torch.linalg.solve_triangular(
            mirrored - cascade[:, None], feed[:, None], upper=False
        )
        taps = modes.residues.flatten(2).mT @ states[..., 0].conj() @ basis
        return self._pack_parameters(modes, taps.flatten(1), reals)

    def named(self, z: Tensor) -> dict[str, Tensor]:
        elements = self.unpacked(z)
        tunings = self.centre + self.half * elements.reals[:, : self.order]
        couplings = abs(self.half) * self._compute_couplings(elements)
        names = [f"tuning{k + 1}" for k in range(self.order)] + ["damping"]
        names += [f"coupling{k}_{k + 1}" for k in range(1, self.order)]
        return dict(zip(names, torch.cat([tunings, couplings], 1).mT, strict=True))


@dataclass(frozen=True)
class Coupled(Ladder):
    """Resonators that are coupled to their neighbours and fed from the ports, as in a filter.

    A is complex symmetric and C = Bᵀ, so it is reciprocal. In the `banded` form each resonator
    meets as many on each side as there are ports; otherwise the ports feed uncoupled modes.
    """

    kind = "coupled_ladder"
    banded: bool = True

    def _get_element_indices(self) -> tuple[Tensor, Tensor]:
        """The rows and columns (2, ·) of the elements of A's upper half, and of B."""
        a, b = (
            torch.ones(self.order, self.order, device="cpu").triu(),
            torch.ones(self.order, self.ports, device="cpu"),
        )
        a, b = (a.tril(self.ports), b.triu()) if self.banded else (a.tril(), b)
        return a.nonzero().mT, b.nonzero().mT

    def _count_elements(self) -> tuple[int, int]:
        return sum(each.shape[1] for each in self._get_element_indices()), 0

    def _build_state_space(self, elements: Elements) -> tuple[Tensor, Tensor, Tensor]:
        (i, j), (k, port), complex_elements = *self._get_element_indices(), elements.own
        a, b = (
            complex_elements.new_zeros(len(complex_elements), self.order, size)
            for size in (self.order, self.ports)
        )
        a[:, i, j], b[:, k, port] = complex_elements[:, : len(i)], complex_elements[:, len(i) :]
        return a + a.triu(1).mT, b, b.mT

    def _compute_jacobian(
        self, elements: Elements, states_forward: Tensor, states_adjoint: Tensor
    ) -> Tensor:
        (i, j), (k, port) = self._get_element_indices()
        left = states_forward[:, i] * torch.where(i == j, 0.5, 1).to(states_forward)[:, None, None]
        fed = torch.eye(self.ports, **get_tensor_options(states_forward))[port, :, None].expand_as(
            states_forward[:, k]
        )
        half = torch.cat([left, fed], 1)[:, :, :, None] * states_forward[:, torch.cat([j, k]), None]
        return (half + half.transpose(2, 3)).flatten(2, 3)

    def realised(self, modes: Rational) -> Tensor:
        residues = (modes.residues + modes.residues.mT) / 2
        leading = torch.linalg.svd(residues).U[..., :1]
        feeds = (leading * (leading.mH @ residues @ leading.conj()).sqrt())[..., 0]
        a = torch.diag_embed(modes.poles)
        if self.banded:
            basis = _compute_lanczos_basis(a, feeds, symmetric=True)
            a, feeds = basis.mT @ a @ basis, basis.mT @ feeds
        (i, j), (k, port) = self._get_element_indices()
        complex_elements = torch.cat([a[:, i, j], feeds[:, k, port]], 1)
        return self._pack_parameters(modes, complex_elements, complex_elements.real[:, :0])

    def named(self, z: Tensor) -> dict[str, Tensor]:
        (i, j), complex_elements = self._get_element_indices()[0].tolist(), self.unpacked(z).own
        return {
            f"tuning{a + 1}" if a == b else f"coupling{a + 1}_{b + 1}": (
                self.centre + self.half * value.imag if a == b else abs(self.half) * value.abs()
            )
            for a, b, value in zip(i, j, complex_elements.mT, strict=False)
        }
