"""Where the optimiser starts. The loss has many local minima; random starts find bad ones."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ridgeline.inference.evidence import Candidate
from ridgeline.kernels.base_kernels import Link
from ridgeline.kernels.prior import Hyperparameters
from ridgeline.kernels.stationary import (
    inverse_multiquadric,
    inverse_multiquadric_slope,
    mean_gradient,
)
from ridgeline.numerics.gaussian import solve

_REFINEMENTS = 4


def screening(x: Tensor, y: Tensor) -> Tensor:
    """A centred log score (D,) of each input's effect, from a ridge regression on x and x².

    From an even start, an input with a symmetric effect is easily lost among many idle ones.
    """
    squares = x.square() - 1
    features = torch.cat([x, squares / squares.std(0).clamp_min(0.1)], 1)
    ridge = x.new_full((1,), 0.2 * features.shape[1])
    coefficients = solve(features @ features.mT, ridge, (y - y.mean()) / y.std()) @ features
    effect = coefficients.square().view(2, -1).sum(0)
    score = torch.log(effect + 0.3 * effect.mean() + 1e-12)
    return score - score.mean()


def plain_start(x: Tensor, y: Tensor, link: Link, *, spread: float, warped: bool) -> Candidate:
    """A candidate with no active variables."""
    inputs = x.shape[1]
    level = -1 - math.log(inputs)
    hyper = Hyperparameters(
        directions=x.new_zeros(1, inputs, 0),
        log_column_variance=x.new_zeros(1, 0),
        log_row_variance=x.new_zeros(1, inputs),
        log_relevance=level + 0.7 * spread * screening(x, y)[None],
        log_link_variance=x.new_zeros(1),
        log_rest_variance=x.new_full((1,), -1.0),
        log_linear_variance=x.new_full((1,), level),
        log_noise_variance=x.new_full((1,), -3.0),
        bend=x.new_zeros(1),
        link=link.initial(x)[None],
    )
    return Candidate(y, hyper, spread, warped)


def rough_starts(start: Candidate, x: Tensor) -> list[Candidate]:
    """The plain `start` again with length scales near the runs' spacing, if that is shorter.

    From long length scales, a quickly varying output is fitted as noise.
    """
    spacing = torch.cdist(x, x).topk(2, largest=False).values[:, 1].square().mean()
    level = (0.3 / spacing).log().clamp_max(6)
    if level < start.hyper.log_relevance.mean() + math.log(2):
        return []
    hyper = start.hyper._replace(
        log_relevance=level.expand_as(start.hyper.log_relevance),
        log_rest_variance=x.new_zeros(1),
        log_noise_variance=x.new_full((1,), -6.0),
    )
    return [replace(start, hyper=hyper)]


def leading_directions(x: Tensor, targets: Tensor, gradients: Tensor) -> Tensor:
    """Directions (D, min(n, D)), most active first, from a rough fit's gradients at the runs.

    A kernel along the axes sees oblique directions only faintly. So a kernel ridge regression is
    fitted in the metric of the gradients' outer product, and gives sharper gradients in its turn.
    """
    zero, ridge = x.new_zeros(()), x.new_full((1,), 0.003)
    for refinement in range(_REFINEMENTS + 1):
        _, singular, right = torch.linalg.svd(gradients, full_matrices=False)
        lengths = (singular / singular[0].clamp_min(1e-300)).clamp_min(1e-4).sqrt()
        if refinement == _REFINEMENTS:
            break
        metric = right.mT * lengths / lengths.norm()
        z = x @ metric
        covariance = inverse_multiquadric(z, z, zero)
        slope = inverse_multiquadric_slope(covariance, zero)
        gradients = mean_gradient(slope, z, z, solve(covariance + 1, ridge, targets)) @ metric.mT
    # A sign that does not depend on the order of the columns, for links that are not even.
    return 0.5 * right.mT * lengths * torch.where((right**3).sum(-1) < 0, -1, 1)


def ridge_start(plain: Candidate, directions: Tensor, *, spread: float, warped: bool) -> Candidate:
    """A candidate on these directions (D, d) that takes the rest from a fitted plain one.

    Its other terms start weak, or they would keep what the active variables should explain.
    """
    squares = directions.square()
    share = (squares / squares.sum(0)).mean(1)
    rows = (0.8 * share / share.mean() + 0.2).log()
    rows = rows - rows.mean()
    hyper = plain.hyper._replace(
        directions=directions[None],
        log_row_variance=rows[None],
        log_column_variance=(squares / rows.exp()[:, None]).mean(0).log()[None],
        log_rest_variance=rows.new_full((1,), -3.0),
        log_linear_variance=-3 - rows.logsumexp(0, keepdim=True),
        log_noise_variance=(plain.hyper.log_noise_variance + 1).clamp_min(-4),
        bend=plain.hyper.bend * warped,
    )
    return Candidate(plain.y, hyper, spread, warped)
