"""One row of a `Priors` table as a Pyro distribution."""

import math
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from ridgeline.calibration.priors import QUANTILE_TABLE, Priors, interpolate_rows


class TabulatedPrior(TorchDistribution):
    """The distribution of an input whose normal score is Normal(`score_mean`, `score_std`).

    With a standard normal score it is the input's marginal prior, and with other moments its
    conditional under the Gaussian copula. It needs only the quantile table, so it serves SciPy
    priors and loaded model files too.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    has_rsample = True

    def __init__(self, priors: Priors, index: int, score_mean: Tensor, score_std: Tensor) -> None:
        self.score_mean, self.score_std = score_mean, score_std
        self._quantiles, self._log_slopes = priors.quantiles[index], priors.log_slopes[index]
        self._score_limits = tuple(float(limit[index]) for limit in priors.score_limits)
        super().__init__(score_mean.shape)

    @property
    def support(self) -> constraints.Constraint:
        is_bounded_below, is_bounded_above = map(math.isfinite, self._score_limits)
        low, high = self._quantiles[0], self._quantiles[-1]
        if is_bounded_below and is_bounded_above:
            return constraints.interval(low, high)
        if is_bounded_below:
            return constraints.greater_than_eq(low)
        return constraints.less_than(high) if is_bounded_above else constraints.real

    def rsample(self, sample_shape: tuple[int, ...] | list[int] = ()) -> Tensor:
        normals = self._quantiles.new_empty((*sample_shape, *self.batch_shape)).normal_()
        scores = (self.score_mean + self.score_std * normals).clamp(*self._score_limits)
        return _interpolate_at_scores(self._quantiles, scores)

    def compute_score(self, value: Tensor) -> Tensor:
        """Invert the quantile function, extrapolating linearly outside the table."""
        knot_counts = (self._quantiles <= value.reshape(-1, 1)).sum(1)
        left = (knot_counts - 1).clamp(0, QUANTILE_TABLE.knot_count - 2)
        low, high = self._quantiles.gather(0, left), self._quantiles.gather(0, left + 1)
        fraction = (value.reshape(-1) - low) / (high - low).where(high > low, 1.0)
        scores = (left + fraction) * QUANTILE_TABLE.spacing - QUANTILE_TABLE.max_score
        return scores.reshape(value.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        score, limit = self.compute_score(value), QUANTILE_TABLE.max_score
        log_slope = _interpolate_at_scores(self._log_slopes, score.clamp(-limit, limit))
        standardised = (score - self.score_mean) / self.score_std
        log_normaliser = (self.score_std * math.sqrt(2 * math.pi)).log()
        log_density = -standardised.square() / 2 - log_normaliser - log_slope
        return log_density.where(self.support.check(value), -torch.inf)


def _interpolate_at_scores(row: Tensor, scores: Tensor) -> Tensor:
    coordinates = scores.reshape(-1, 1) / QUANTILE_TABLE.max_score
    return interpolate_rows(row[None], coordinates).reshape(scores.shape)
