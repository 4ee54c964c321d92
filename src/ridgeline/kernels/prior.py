"""The prior over functions that every candidate model shares.

    f(x) = g(Aᵀx) + h(x) + βᵀx + constant

g is the link on the active variables, h a GP on all inputs for what they miss, and β is linear.
Row i of A and βᵢ share a prior variance rᵢ, so an idle input vanishes from both. To integrate A
out, g is linearised in it, which adds Σₖ cₖ ∂ₖg(x) ∂ₖg(x′) xᵀ diag(r) x′ to the covariance.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.kernels.base_kernels import Link, LinkCovariance
from ridgeline.kernels.stationary import inverse_multiquadric, weighted_sum_

# The least noise variance, relative to the prior variance: K stays positive definite in float64.
_JITTER = 1e-10
OFF = -60.0  # the log variance of a term that a model lacks


class Hyperparameters(NamedTuple):
    """A batch of B candidates for D inputs and d active variables. d may be 0."""

    directions: Tensor  # (B, D, d): A, the projection over the length scales
    log_column_variance: Tensor  # (B, d): c
    log_row_variance: Tensor  # (B, D): r
    log_relevance: Tensor  # (B, D): the inverse squared length scales of h
    log_link_variance: Tensor  # (B,)
    log_rest_variance: Tensor  # (B,): of h
    log_linear_variance: Tensor  # (B,): of β, over r
    log_noise_variance: Tensor  # (B,)
    bend: Tensor  # (B,): of the output transform
    link: Tensor  # (B, p): the link kernel's own parameters

    @property
    def dim(self) -> int:
        return self.directions.shape[-1]

    @property
    def least_noise_variance(self) -> Tensor:
        return _JITTER * (1 + self.log_link_variance.exp() + self.log_rest_variance.exp())

    @property
    def noise_variance(self) -> Tensor:
        """(B, 1)."""
        return (self.log_noise_variance.exp() + self.least_noise_variance)[:, None]


class Covariances(NamedTuple):
    """The prior's terms between points a (n, D) and b (m, D), for each candidate."""

    total: Tensor  # (B, n, m): of f, given A
    rows: Tensor  # (B, n, m): a diag(r) bᵀ
    link: LinkCovariance | None  # of g


def covariances(a: Tensor, b: Tensor, hyper: Hyperparameters, link: Link) -> Covariances:
    """Evaluate the prior given A."""
    scale = torch.exp(0.5 * hyper.log_relevance)[:, None]
    scaled, active = a * scale, a @ hyper.directions
    scaled_b, active_b = (scaled, active) if b is a else (b * scale, b @ hyper.directions)
    rest = inverse_multiquadric(scaled, scaled_b, hyper.log_rest_variance)
    rows = (a * hyper.log_row_variance.exp()[:, None]) @ b.mT
    total = torch.addcmul(rest, rows, hyper.log_linear_variance.exp()[:, None, None]).add_(1)
    ridge = None
    if hyper.dim:
        ridge = link.covariance(active, active_b, hyper.link, hyper.log_link_variance)
        total += ridge.matrix
    return Covariances(total, rows, ridge)


def mean(a: Tensor, b: Tensor, weights: Tensor, hyper: Hyperparameters, link: Link) -> Tensor:
    """The total covariance times `weights` (B, m), with one matrix in memory at a time."""
    scale = torch.exp(0.5 * hyper.log_relevance)[:, None]
    linear = torch.exp(hyper.log_row_variance + hyper.log_linear_variance[:, None]) * (weights @ b)
    total = linear @ a.mT + weights.sum(-1, keepdim=True)
    add = partial(weighted_sum_, weights=weights)
    total = total + add(inverse_multiquadric(a * scale, b * scale, hyper.log_rest_variance))
    if not hyper.dim:
        return total
    active = a @ hyper.directions, b @ hyper.directions
    return sum(map(add, link.terms(*active, hyper.link, hyper.log_link_variance)), total)


def link_slopes(terms: Covariances, weights: Tensor, hyper: Hyperparameters) -> Tensor:
    """√cₖ ∂ₖg at the points a, shape (B, n, d), for the fit with these `weights` (B, m) on b."""
    if terms.link is None:
        return terms.total.new_zeros(*terms.total.shape[:-1], 0)
    return terms.link.gradient(weights) * torch.exp(0.5 * hyper.log_column_variance)[:, None]


def integrated(terms: Covariances, slopes_a: Tensor, slopes_b: Tensor) -> Tensor:
    """The covariance (B, n, m) of f with A integrated out."""
    if terms.link is None:
        return terms.total
    return torch.addcmul(terms.total, slopes_a @ slopes_b.mT, terms.rows)


def integrated_variance(a: Tensor, slopes: Tensor, hyper: Hyperparameters, link: Link) -> Tensor:
    """The diagonal (B, n) of that covariance."""
    rows = hyper.log_row_variance.exp() @ (a * a).mT
    variance = rows * (hyper.log_linear_variance.exp()[:, None] + (slopes * slopes).sum(-1))
    variance = variance + 1 + hyper.log_rest_variance.exp()[:, None]
    if hyper.dim:
        variance = variance + link.variance(
            a @ hyper.directions, hyper.link, hyper.log_link_variance
        )
    return variance
