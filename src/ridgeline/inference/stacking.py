"""Weighting fitted candidates by their leave-one-out errors, and calibrating the result."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from ridgeline.core.errors import FitError
from ridgeline.inference.evidence import Candidate, select_best
from ridgeline.kernels.base_kernels import Link
from ridgeline.models.posterior import Posterior
from ridgeline.transforms.output import Warp

# The errors are noisy estimates, so the weights are shrunk towards uniform weights.
_SHRINKAGE = 0.2
# A member costs as much to predict with however little it weighs.
_MIN_WEIGHT = 0.05
_ALL_FAILED_MESSAGE = "Every candidate model failed. Look for extreme values among the runs."


class StackingResult(NamedTuple):
    """The candidates of non-zero weight, under one warp, with their leave-one-out residuals."""

    members: list[Candidate]
    weights: Tensor
    warp: Warp
    residuals: Tensor
    variance_scale: Tensor


def held_out(x: Tensor, candidate: Candidate, warp: Warp, link: Link) -> tuple[Tensor, Tensor]:
    """The candidate's leave-one-out residuals under this warp, and the variances it gives them."""
    posterior = Posterior(x, warp.targets, candidate.hyper, link)
    return posterior.leave_one_out(candidate.spread)


def blend_weights(residuals: Tensor) -> Tensor:
    """Non-negative weights, summing to one, that minimise the ensemble's squared residual."""
    errors = (residuals / residuals.norm(dim=1).min().clamp_min(1e-100)).cpu().numpy()
    products = errors @ errors.T
    root = np.linalg.cholesky(products + np.diag(_SHRINKAGE * products.diagonal() + 1e-12))
    weights, _ = scipy.optimize.nnls(root.T, np.linalg.solve(root, np.ones(len(root))))
    weights[weights < _MIN_WEIGHT * weights.sum()] = 0
    return residuals.new_tensor(weights / weights.sum())


def compute_small_sample_inflation(count: int) -> float:
    """Widens a tiny design's intervals as Student's t would, for parameters taken as known."""
    return 1 + (8 / count) ** 2 + (6 / count) ** 6


def _compute_variance_scale(scores: Tensor) -> Tensor:
    """The factor on the variance, given the runs' standardised leave-one-out residuals.

    It puts 95% of them inside the 95% interval, with a margin, but never narrows it: residuals
    smaller than predicted indicate overfitting.
    """
    std_scale = 1.05 * scores.abs().quantile(0.95) / 1.96
    return (
        std_scale.clamp_min(1) * (compute_small_sample_inflation(len(scores)) + 5 / len(scores))
    ).square()


def stack(x: Tensor, candidates: Sequence[Candidate], link: Link) -> StackingResult:
    """Stack the candidates for one output, under the warp of the one with the best evidence."""
    candidates = [candidate for candidate in candidates if np.isfinite(candidate.loss)]
    if not candidates:
        raise FitError(_ALL_FAILED_MESSAGE)
    best = select_best(candidates)
    warp = Warp.of(best.y, best.hyper.bend[0])
    loo_results = [held_out(x, candidate, warp, link) for candidate in candidates]
    residuals, variances = (torch.stack(part) for part in zip(*loo_results, strict=True))
    is_valid = (residuals.isfinite() & (variances > 0)).all(1)
    if not is_valid.any():
        raise FitError(_ALL_FAILED_MESSAGE)
    weights = residuals.new_zeros(len(candidates))
    weights[is_valid] = blend_weights(residuals[is_valid])
    members = [each for each, weight in zip(candidates, weights.tolist(), strict=True) if weight]
    weights, residuals, variances = (part[weights > 0] for part in (weights, residuals, variances))
    residual = weights @ residuals
    variance = weights @ (variances + (residuals - residual).square())
    return StackingResult(
        members, weights, warp, residual, _compute_variance_scale(residual / variance.sqrt())
    )
