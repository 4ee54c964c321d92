"""Stage I: a link's parameters for every run, made to vary smoothly with the inputs.

A response leaves some combinations of parameters undetermined, and may have several fits. So each
run is fitted again, from and towards what the other runs predict for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.models.grouped_gp import GroupedGP
from ridgeline.numerics.least_squares import Linearised, levenberg_marquardt
from ridgeline.representations.axes import Axes, group_sizes, principal
from ridgeline.representations.base import Representation, squares

_BLOCK_ENTRIES = 2**20
_PENALTY_WEIGHT = 0.01  # the cost of a typical deviation from the prediction, relative to its error
_ROUNDS = 5


class Problem(NamedTuple):
    """A link, and the responses (n, F, E) that it should give `at` an index."""

    link: Representation
    at: Tensor
    y: Tensor

    def linearised(self, z: Tensor, rows: Tensor | slice = slice(None)) -> Linearised:
        y = self.y[rows]
        step = max(1, _BLOCK_ENTRIES * (1 if z.is_cpu else 64) // (y[0].numel() * z.shape[1]))
        pairs = zip(z.split(step), y.split(step), strict=True)
        blocks = [self.link.linearised(part, self.at, values) for part, values in pairs]
        return Linearised(*map(torch.cat, zip(*blocks, strict=True)))

    def errors(self, z: Tensor) -> Tensor:
        """Each run's sum of squares."""
        return squares(self.link(z, self.at) - self.y).nan_to_num(torch.inf, torch.inf)

    def fitted(
        self,
        start: Tensor,
        towards: Tensor,
        stiffness: Tensor,
        steps: int,
        enough: Tensor | float = 0,
    ) -> tuple[Tensor, Tensor]:
        """Minimise the errors plus Σ stiffness·(z − towards)². Returns z and that sum."""

        def linearise(z: Tensor, rows: Tensor) -> Linearised:
            loss, gradient, curvature = self.linearised(z, rows)
            deviation = z - towards[rows]
            curvature = curvature + stiffness.diag()
            return Linearised(
                loss + deviation.square() @ stiffness, gradient + stiffness * deviation, curvature
            )

        infinity = torch.full_like(start, torch.inf)
        limit = torch.zeros_like(start[:, 0]) + enough
        result = levenberg_marquardt(
            linearise, start, (-infinity, infinity), steps=steps, tolerance=0.03, enough=limit
        )
        return result.point, result.loss.nan_to_num(torch.inf, torch.inf)


def select_subsample_indices(y: Tensor, count: int) -> Tensor:
    """Select about `count` indices along responses (n, F, E), closest where they change fastest."""
    if y.shape[1] <= count:
        return torch.arange(y.shape[1], device=y.device)
    change = y.diff(dim=1).abs().square().mean((0, 2)).sqrt()
    length = pad((change + 0.5 * change.mean() + 1e-100).cumsum(0), (1, 0))
    marks = torch.linspace(0, 1, count, dtype=length.dtype, device=y.device) * length[-1]
    return torch.searchsorted(length, marks).clamp_max(len(length) - 1).unique()


def robust_trend(x: Tensor, z: Tensor) -> Tensor:
    """Each run's parameters (n, Z) by a linear regression on the others, with Huber's loss."""
    design = pad(x, (1, 0), value=1.0)
    ridge = torch.diag(x.new_tensor([1e-9] + [0.01 + 4 * (x.shape[1] / len(x)) ** 4] * x.shape[1]))
    values, weights = z.mT.nan_to_num(0, 0, 0), z.mT.isfinite().to(z) + 1e-9
    base_weights, residuals = weights, values - z.nanmedian(0).values.nan_to_num()[:, None]
    for _ in range(12):
        limit = 2 * residuals.abs().median(1, keepdim=True).values + 1e-100
        weights = base_weights * (limit / residuals.abs()).clamp(1e-9, 1)
        weighted = design.mT * weights[:, None]
        solved = torch.linalg.solve_ex(weighted @ design + ridge, weighted).result
        residuals = values - (design @ (solved @ values[..., None]))[..., 0]
    leverage = (design * solved.mT).sum(2)
    return (values - residuals / (1 - leverage).clamp_min(0.02)).mT


class Smoothed(NamedTuple):
    """The runs' parameters `z`, their regression, and each run's leave-one-out sum of squares."""

    z: Tensor
    axes: Axes
    process: GroupedGP
    held_out: Tensor
    errors: Tensor


def _regress_parameters(
    problem: Problem, x: Tensor, z: Tensor, previous: Smoothed | None
) -> Smoothed:
    curvature = problem.linearised(
        z[:: 1 + len(z) // 32], slice(None, None, 1 + len(z) // 32)
    ).curvature
    axes, latents = principal(z, curvature.nan_to_num(0, 0, 0).mean(0))
    sizes = group_sizes(latents.shape[1], 2)
    start = previous.process.logs if previous and previous.process.sizes == sizes else None
    process = GroupedGP.fit(x, latents, sizes, start)
    held_out = axes.parameters(process.held_out()[0].mT)
    return Smoothed(z, axes, process, held_out, problem.errors(held_out))


def _refit_parameters(
    problem: Problem, z: Tensor, expected: Tensor, expected_errors: Tensor
) -> Tensor:
    deviation = (z - expected).square()
    variance = 2.2 * deviation.nanmedian(0).values
    stiffness = (
        _PENALTY_WEIGHT
        * expected_errors.median()
        / z.shape[1]
        / (variance + 1e-8 * variance.mean() + 1e-100)
    )
    current_loss = (problem.errors(z) + deviation @ stiffness).nan_to_num(torch.inf)
    z, loss = problem.fitted(
        torch.where((current_loss < expected_errors)[:, None], z, expected), expected, stiffness, 6
    )
    if (is_poor_fit := loss > 4 * loss.median()).any():
        subproblem = problem._replace(y=problem.y[is_poor_fit])
        refitted, refitted_loss = subproblem.fitted(
            expected[is_poor_fit], expected[is_poor_fit], stiffness, 25
        )
        z[is_poor_fit] = torch.where(
            (refitted_loss < loss[is_poor_fit])[:, None], refitted, z[is_poor_fit]
        )
    return z


def smoothed(problem: Problem, x: Tensor, z: Tensor) -> Smoothed:
    """From separate fits `z` (n, Z) of the runs, whose standardised inputs are `x`."""
    expected = robust_trend(x, z)
    z = _refit_parameters(problem, z, expected, problem.errors(expected))
    best = _regress_parameters(problem, x, z, None)
    for _ in range(_ROUNDS):
        z = _refit_parameters(problem, best.z, best.held_out, best.errors)
        previous, latest = best.errors.sum(), _regress_parameters(problem, x, z, best)
        best = latest if latest.errors.sum() < previous else best
        if not latest.errors.sum() < 0.85 * previous:
            break
    return best
