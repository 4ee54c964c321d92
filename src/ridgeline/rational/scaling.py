"""From spectra in SI units to a `Problem`, and from its solution back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.rational.model import Rational
from ridgeline.rational.pole_search import residual_of
from ridgeline.rational.problem import Problem
from ridgeline.rational.search import Trial
from ridgeline.rational.sections import Quadratics, Sections, Unpaired


@dataclass(frozen=True)
class Axis:
    """The distinct frequencies, scaled, and the place of each given one among them."""

    sections: Sections
    centre: float  # rad/s
    unit: float
    omega: Tensor
    places: Tensor

    @classmethod
    def of(cls, hz: Tensor, *, real: bool) -> "Axis":
        distinct, places = (2 * math.pi * hz).unique(return_inverse=True)
        centre = 0.0 if real else float(distinct[0] + distinct[-1]) / 2
        unit = float(distinct[-1]) - centre
        return cls(
            Quadratics() if real else Unpaired(), centre, unit, (distinct - centre) / unit, places
        )

    def problem(
        self, s: Tensor, weights: Tensor, powers: tuple[int, ...]
    ) -> tuple[Problem, Tensor]:
        """For finite s (B, F, P, P) and weights (B, F, P or 1, P or 1), with each one's scale (B,).

        Samples at one frequency become their weighted mean, which leaves the optimum as it is.
        """
        count, _, ports, _ = s.shape
        values, weights = s.flatten(2).mT, weights.flatten(2).mT
        values = values.reshape(count, weights.shape[1], -1, values.shape[-1])
        squares = weights[:, :, None].square()

        def gathered(part: Tensor) -> Tensor:
            return part.new_zeros(*part.shape[:-1], len(self.omega)).index_add(
                -1, self.places, part
            )

        weights = gathered(squares).sqrt()
        data = gathered(values * squares) * torch.where(weights > 0, 1 / weights, 0)
        flat = torch.view_as_real(data.detach()).flatten(1)
        peak = flat.abs().amax(-1).clamp_min(1e-300)  # so that squaring cannot overflow
        scale = peak * (flat / peak[:, None]).norm(dim=-1) / math.sqrt(data[0].numel())
        scale = torch.where(scale > 0, scale, 1)
        one = torch.eye(ports, dtype=scale.dtype, device=scale.device)
        incidence = (one[:, None] + one).flatten(0, 1)
        data = data * scale.reciprocal()[:, None, None, None]
        return Problem(self.sections, powers, self.omega, data, weights, incidence), scale

    def rational(self, problem: Problem, trial: Trial, scale: Tensor) -> Rational:
        """The fit with its best residues, in SI units."""
        size, ports = trial.theta.shape[-1], problem.ports.shape[1]
        problem = problem.conjugated(trial.conjugated)
        if trial.delays.requires_grad or trial.delays.any():
            problem = problem.advanced(trial.delays)
        rows = size + problem.data.shape[2]
        (found,) = problem.blockwise(
            lambda *given: residual_of(*given)[1:2], rows, trial.theta, trial.ridge
        )
        found = found.flatten(1, 2) * scale[:, None, None]
        poles, residues = self.sections.fractions(trial.theta, found[..., :size])
        terms = found[..., size:] + 0j
        if isinstance(self.sections, Unpaired):
            terms = terms[..., ::2] + 1j * terms[..., 1::2]
        by_power = dict(zip(problem.powers, terms.unbind(-1), strict=True))
        constant, slope = (by_power.get(k, torch.zeros_like(residues[..., 0])) for k in (0, 1))
        slope, delays = slope / self.unit, trial.delays / self.unit
        turn = torch.exp(1j * self.centre * delays @ problem.ports.mT.to(slope))
        parts = (
            residues.mT * self.unit * turn[:, None],
            (constant - 1j * self.centre * slope) * turn,
            slope * turn,
        )
        residues, constant, slope = (part.unflatten(-1, (ports, ports)) for part in parts)
        return Rational(
            poles * self.unit + 1j * self.centre, residues, constant, slope, delays
        ).sorted()
