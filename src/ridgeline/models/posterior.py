"""One candidate, conditioned on the runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.kernels import prior
from ridgeline.kernels.base_kernels import Link
from ridgeline.kernels.prior import Hyperparameters
from ridgeline.kernels.stationary import (
    inverse_multiquadric,
    inverse_multiquadric_slope,
    mean_gradient,
)
from ridgeline.numerics.gaussian import cholesky, inverse_, solve

# The linearised leave-one-out error ignores that a fit also chose which inputs and directions to
# use. Wider priors compensate: on the inputs' log variances, and on the variance of A.
_PRIOR_SCALE_INFLATION, _PRIOR_VARIANCE_INFLATION = 2.0, 2.0


class PosteriorEvaluation(NamedTuple):
    """The posterior at n points, and what its covariance with other points is made from."""

    points: Tensor  # (n, D)
    mean: Tensor  # (n,)
    slopes: Tensor  # (1, n, d)
    whitened: Tensor  # (N, n): L⁻¹ times the covariance with the runs


class Posterior:
    """The GP whose mean is the fit at the best A, and whose covariance has A integrated out."""

    def __init__(self, x: Tensor, targets: Tensor, hyper: Hyperparameters, link: Link) -> None:
        self.x, self.hyper, self.link = x, hyper, link
        terms = prior.covariances(x, x, hyper, link)
        self.weights = solve(terms.total, hyper.noise_variance, targets[None])
        self.slopes = prior.link_slopes(terms, self.weights, hyper)
        self.factor = cholesky(
            prior.integrated(terms, self.slopes, self.slopes), hyper.noise_variance
        )[0]

    def mean(self, points: Tensor) -> Tensor:
        return prior.mean(points, self.x, self.weights, self.hyper, self.link)[0]

    def at(self, points: Tensor) -> PosteriorEvaluation:
        terms = prior.covariances(points, self.x, self.hyper, self.link)
        slopes = prior.link_slopes(terms, self.weights, self.hyper)
        cross = prior.integrated(terms, slopes, self.slopes)[0]
        whitened = torch.linalg.solve_triangular(self.factor, cross.mT, upper=False)
        return PosteriorEvaluation(points, terms.total[0] @ self.weights[0], slopes, whitened)

    def variance(self, a: PosteriorEvaluation) -> Tensor:
        prior_variance = prior.integrated_variance(a.points, a.slopes, self.hyper, self.link)[0]
        return (prior_variance - a.whitened.square().sum(0)).clamp_min(0)

    def covariance(self, a: PosteriorEvaluation, b: PosteriorEvaluation) -> Tensor:
        terms = prior.covariances(a.points, b.points, self.hyper, self.link)
        return prior.integrated(terms, a.slopes, b.slopes)[0] - a.whitened.mT @ b.whitened

    def _compute_gradient_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs as h scales them, h's `slope`, and the other terms' gradients (N, D)."""
        hyper = self.hyper
        scaled = self.x * torch.exp(0.5 * hyper.log_relevance[0])
        residual_term = inverse_multiquadric(scaled, scaled, hyper.log_rest_variance[0])
        linear_variance = torch.exp(hyper.log_row_variance[0] + hyper.log_linear_variance)
        link = self.slopes[0] * torch.exp(-0.5 * hyper.log_column_variance)
        other_gradients = (
            linear_variance * (self.weights[0] @ self.x) + link @ hyper.directions[0].mT
        )
        return (
            scaled,
            inverse_multiquadric_slope(residual_term, hyper.log_rest_variance[0]),
            other_gradients,
        )

    def gradients(self) -> Tensor:
        """The gradient (N, D) of the mean at each run."""
        scaled, slope, other_gradients = self._compute_gradient_terms()
        residual_term = mean_gradient(slope, scaled, scaled, self.weights[0])
        return residual_term * torch.exp(0.5 * self.hyper.log_relevance[0]) + other_gradients

    def leave_one_out(self, spread: float) -> tuple[Tensor, Tensor]:
        """Each run's residual (N,) had the fit not seen it, and the variance it would be given.

        The inputs' 2·D variances were tuned on the runs as A was, so they too are linearised and
        integrated out, under their prior's `spread`. Without that, the most flexible model wins.
        """
        (scaled, slope, other_gradients), weights = self._compute_gradient_terms(), self.weights[0]
        first = mean_gradient(slope, scaled, scaled, weights)
        second = mean_gradient(slope, scaled**2, scaled**2, weights)
        relevance_jacobian, row_jacobian = scaled * first - 0.5 * second, self.x * other_gradients
        jacobian = (
            _PRIOR_SCALE_INFLATION * spread * torch.cat([relevance_jacobian, row_jacobian], -1)
        )

        terms = prior.covariances(self.x, self.x, self.hyper, self.link)
        inflated = prior.integrated(terms, _PRIOR_VARIANCE_INFLATION * self.slopes, self.slopes)[0]
        inflated = torch.addmm(inflated, jacobian, jacobian.mT)
        # The added terms may far exceed the noise that keeps the matrix definite.
        noise = self.hyper.noise_variance[0] + 1e-13 * inflated.diagonal()
        precision = inverse_(cholesky(inflated, noise)).diagonal()
        return weights / precision, 1 / inverse_(self.factor.clone()).diagonal()
