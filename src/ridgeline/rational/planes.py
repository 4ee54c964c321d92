"""The residues that fit S-parameters best for given poles, among those that are passive.

The gain is convex in the residues, and Re(uᴴS v) ≤ 1 holds for every passive S and unit u and v.
So the singular vectors at each peak give a plane that cuts off no passive model, and the nearest
point within all such planes so far tends to the best one.
"""

__lazy_modules__ = ["scipy.optimize"]

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from ridgeline.rational.model import Rational, packed_slopes, unpacked
from ridgeline.rational.passivity import gain, probes, samples_between_crossings
from ridgeline.rational.problem import as_real

_ROUNDS, _CHECKS, _PLANES = 40, 3, 60
_SLACK = 0.03  # of the error: how far inside the limit to aim, and how far outside to stop


class Target(NamedTuple):
    """Data (F, P, P) in exp(+jωt) without its delays, and whether the model has a constant."""

    omega: Tensor
    s: Tensor
    weights: Tensor
    constant: bool

    def error(self, model: Rational) -> float:
        misfit = (model.undelayed(self.omega)[0] - self.s) * self.weights
        return float(misfit.norm() / self.weights.norm())


class _Planes:
    """The model as y (P·P, N), scaled so that its squared error is floor² + ‖y − start‖²."""

    def __init__(self, model: Rational, target: Target, expected: float) -> None:
        self._model, self._constant, self._ports = model, target.constant, target.s.shape[-1]
        weights = target.weights.flatten(1).mT / target.weights.norm()
        shared = bool((weights == weights[:1]).all())
        inside = self._rows(target.omega) * weights[: 1 if shared else None, None]
        # A little weight on all other frequencies keeps terms that the band cannot see in check.
        outside = self._rows(probes(model))
        outside = outside * (0.1 * expected + 1e-12) / math.sqrt(outside.shape[-1] * len(weights))
        rows = as_real(torch.cat([inside, outside.expand(len(inside), -1, -1)], -1))
        basis, self._triangle = torch.linalg.qr(rows.mT)
        data = as_real((target.s.flatten(1).mT * weights).contiguous())
        groups, basis = data.view(len(basis), -1, data.shape[-1]), basis[:, : data.shape[-1]]
        self.start = (along := groups @ basis).flatten(0, 1)
        self.floor = float((groups - along @ basis.mT).norm())
        self._normals, self._limits = self.start.new_zeros(0, self.start.numel()), data[0, :0]

    def _rows(self, omega: Tensor) -> Tensor:
        rows = packed_slopes(self._model.fractions(omega).mT, self._model.poles)[0]
        return torch.cat([rows, torch.ones_like(rows[: int(self._constant)])])

    def model(self, y: Tensor) -> Rational:
        found = torch.linalg.solve_triangular(self._triangle, y[..., None], upper=True)[..., 0]
        found, order = found.mT.unflatten(1, (self._ports, -1)), self._model.poles.shape[1]
        return self._model._replace(
            residues=unpacked(found[None, :order], self._model.poles),
            constant=found[order:].sum(0)[None] + 0j,
            proportional=torch.zeros_like(self._model.proportional),
        )

    def add(self, omega: Tensor, left: Tensor, right: Tensor, limits: Tensor) -> None:
        """Re(leftᴴ S(jω) rightᴴ) ≤ limit, for each row."""
        entries = (left[:, :, None] * right[:, None]).conj().flatten(1)
        normals = (entries.mT[:, None] * self._rows(omega)).real
        normals = torch.linalg.solve_triangular(self._triangle.mT, normals, upper=False)
        normals = normals.flatten(0, 1).mT
        lengths = normals.norm(dim=-1)
        self._normals = torch.cat([self._normals, normals / lengths[:, None]])
        self._limits = torch.cat([self._limits, limits / lengths])

    def nearest(self) -> Tensor:
        """Lawson and Hanson's least-distance problem. Planes that no longer bind are dropped."""
        excess = self._normals @ self.start.flatten() - self._limits
        size = excess.max()
        columns = torch.cat([self._normals, excess[:, None] / size], 1).mT
        target = torch.zeros_like(columns[:, :1])
        target[-1] = 1
        reduced = torch.linalg.qr(torch.cat([columns, target], 1), mode="r").R.numpy()
        shares, misfit = scipy.optimize.nnls(
            reduced[:, :-1], reduced[:, -1], maxiter=50 * len(excess)
        )
        step = size / max(misfit**2, 1e-300) * (torch.from_numpy(shares) @ self._normals)
        kept = (shares > 0) | (np.arange(len(shares)) >= len(shares) - _PLANES)
        self._normals, self._limits = self._normals[kept], self._limits[kept]
        return self.start - step.view_as(self.start)


def passive_residues(model: Rational, target: Target, to_beat: float) -> Rational | None:
    """For a real batch of one on the CPU; None as soon as its error is sure to pass `to_beat`."""
    band, planes = target.omega, _Planes(model, target, target.error(model))
    y, omega = planes.start, torch.cat([probes(model), band[:: 1 + len(band) // 1000]]).unique()
    model, low, high = planes.model(y), band.min(), band.max()
    for _ in range(_CHECKS):
        beyond = ((omega - omega.clamp(low, high)).abs() / (high - low)).clamp_max(1)
        for _ in range(_ROUNDS):
            if (error := math.hypot(planes.floor, (y - planes.start).norm())) > to_beat:
                return None
            values = model.undelayed(omega)[0]
            gains = torch.linalg.svdvals(values)
            if gains.max() <= 1 + (slack := min(_SLACK * error + 1e-9, 1e-2)):
                break
            around = torch.nn.functional.max_pool1d(gains.mT, 3, 1, 1).mT
            rows, which = ((gains > 1) & (gains >= around)).nonzero().unbind(1)
            worst = gains[rows, which].argsort(descending=True)[:_PLANES]
            rows, which = rows[worst], which[worst]
            left, _, right = torch.linalg.svd(values[rows])
            each = torch.arange(len(rows), device=rows.device)
            limits = 1 - slack - min(100 * slack, 0.01) * beyond[rows] ** 2
            planes.add(omega[rows], left[each, :, which], right[each, which], limits)
            model = planes.model(y := planes.nearest())
        between = samples_between_crossings(model)
        if (gains := gain(model, between)).max() <= 1:
            return model
        if not (over := gains > 1 + slack).any():
            break
        omega = torch.cat([omega, between[over]]).unique()
    # What the planes leave is taken off all frequencies alike.
    while (peak := float(gain(model, samples_between_crossings(model)).max())) > 1:
        factor = 1 / (1 + 1.1 * (peak - 1) + 1e-9)
        model = model._replace(residues=factor * model.residues, constant=factor * model.constant)
    return model
