"""Many columns of values at the same runs, as Gaussian processes that share kernels in groups.

A kernel is a smooth term with a length scale for each input, a linear regression whose
coefficients are integrated out, and noise. Each column multiplies its group's by its own variance.
"""

import math
from collections.abc import Callable, Sequence

import gpytorch
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.nn.utils.rnn import pad_sequence

from ridgeline.core.errors import FitError
from ridgeline.core.randomness import sample_standard_normal
from ridgeline.kernels.stationary import inverse_multiquadric
from ridgeline.numerics.gaussian import cholesky, definite_cholesky, inverse_
from ridgeline.numerics.lbfgs import Evaluation, minimize

_MIN_RELATIVE_NOISE = 1e-11  # of the other terms, so that the factorisation holds
_MAX_EFFECTIVE_COLUMNS = 4  # columns' worth: those of a group are far from independent
_FOURIER_FEATURE_COUNT, _BATCH_ENTRIES = 64, 2**24


def _compute_covariance(logs: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """(G, n, m). `logs` (G, D + 3) are of 1/lengths, then of the three terms' variances."""
    scales = logs[:, None, :-3].exp()
    smooth = inverse_multiquadric(a * scales, b * scales, logs[:, -3])
    return torch.addcmul(smooth, logs[:, -2, None, None].exp(), 1 + a @ b.mT)


def _compute_noise_variance(logs: Tensor) -> Tensor:
    terms = logs[:, -3:].exp()
    return terms[:, 2:] + _MIN_RELATIVE_NOISE * (terms[:, :1] + (logs.shape[1] - 2) * terms[:, 1:2])


def _pad_groups(y: Tensor, sizes: Sequence[int]) -> Tensor:
    """Columns (n, P) as (G, n, M), with zeros where a group has fewer than M."""
    return pad_sequence(list(y.mT.split(list(sizes))), batch_first=True).mT


def _fit_hyperparameters(x: Tensor, y: Tensor, start: Tensor | None) -> Tensor:
    """The `logs` for padded groups (G, n, M), with each column's variance profiled out."""
    runs, size = x.shape
    centre = x.new_tensor([-0.5 * math.log(size) - 0.7] * size + [0, -4, -12])
    prior_precision = x.new_tensor([1.5] * size + [0.1, 3, 6]) ** -2
    present = y.any(1).to(y)
    column_weights = present * (_MAX_EFFECTIVE_COLUMNS / present.sum(1, keepdim=True)).clamp_max(1)

    def objective(logs: Tensor, members: Tensor) -> Evaluation:
        with torch.enable_grad():
            logs = logs.detach().requires_grad_()
            matrix, noise = _compute_covariance(logs, x, x), _compute_noise_variance(logs)
        factor, values, counts = cholesky(matrix, noise), y[members], column_weights[members]
        half_determinant = factor.diagonal(dim1=1, dim2=2).log().sum(1)
        precision = inverse_(factor)
        weights = precision @ values
        squares = (weights * values).sum(1) + (counts == 0)
        loss = (counts * (half_determinant[:, None] + runs / 2 * squares.log())).sum(1)
        slope = (precision * (counts.sum(1) / 2)[:, None, None]).baddbmm_(
            weights * (counts * runs / squares)[:, None], weights.mT, alpha=-0.5
        )
        noise_gradient = slope.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
        (gradient,) = torch.autograd.grad([matrix, noise], logs, [slope, noise_gradient])
        deviation = logs.detach() - centre
        scale = 1 / (prior_precision + counts.sum(1, keepdim=True) * runs / (4 + 2 * size))
        return Evaluation(
            loss + 0.5 * deviation.square() @ prior_precision,
            gradient + prior_precision * deviation,
            lambda vectors: vectors * scale,
            lambda steps: steps.abs().amax(1) / 2,
        )

    default_start = centre + x.new_tensor([0] * (size + 2) + [8])
    start = default_start.repeat(len(y), 1) if start is None else start
    return minimize(objective, start, evaluations=40, tolerance=0.05)[0]


class GroupedGP(gpytorch.Module):
    """Of `y` (n, P) at standardised `x` (n, D), in consecutive groups of these `sizes`."""

    def __init__(self, x: Tensor, y: Tensor, sizes: Sequence[int], logs: Tensor) -> None:
        super().__init__()
        self.logs = torch.nn.Parameter(logs, requires_grad=False)
        self.x, self.y, self.sizes = x, y, list(sizes)
        counts = torch.tensor(self.sizes, device=x.device)
        self._group = torch.repeat_interleave(counts)
        self._index_in_group = torch.arange(y.shape[1], device=x.device)
        self._index_in_group -= (counts.cumsum(0) - counts)[self._group]
        self._factor = cholesky(_compute_covariance(logs, x, x), _compute_noise_variance(logs))
        if not self._factor.isfinite().all():
            raise FitError("A Gaussian process failed. Look for extreme values among the runs.")
        self._weights = torch.cholesky_solve(_pad_groups(y, sizes), self._factor)
        self._variances = (self._unpad_outputs(self._weights) * y.mT).mean(1, keepdim=True).abs()

    @classmethod
    def fit(
        cls, x: Tensor, y: Tensor, sizes: Sequence[int], start: Tensor | None = None
    ) -> "GroupedGP":
        step = max(1, _BATCH_ENTRIES // (32 if x.is_cpu else 1) // len(x) ** 2)
        groups = _pad_groups(normalize(y, dim=0, eps=1e-300), sizes).split(step)
        starts = [None] * len(groups) if start is None else start.split(step)
        logs = [_fit_hyperparameters(x, *pair) for pair in zip(groups, starts, strict=True)]
        return cls(x, y, sizes, torch.cat(logs))

    def _unpad_outputs(self, padded: Tensor) -> Tensor:
        return padded[self._group, :, self._index_in_group]

    def _condition_on_runs(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean (P, m), L⁻¹k (G, n, m), and the variance (G, m) that is left."""
        cross = _compute_covariance(self.logs, self.x, points)
        whitened = torch.linalg.solve_triangular(self._factor, cross, upper=False)
        smooth, linear, _ = self.logs[:, -3:, None].exp().unbind(1)
        remaining = smooth + linear * (1 + points.square().sum(1)) - whitened.square().sum(1)
        return self._unpad_outputs(cross.mT @ self._weights), whitened, remaining.clamp_min(1e-300)

    def mean(self, points: Tensor) -> Tensor:
        return self._unpad_outputs(_compute_covariance(self.logs, points, self.x) @ self._weights)

    def marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance (P, m) of new runs."""
        mean, _, remaining = self._condition_on_runs(points)
        return mean, self._variances * (remaining + _compute_noise_variance(self.logs))[self._group]

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the lower factors (P, m, m) of the covariances without noise."""
        mean, whitened, _ = self._condition_on_runs(points)
        remaining = _compute_covariance(self.logs, points, points) - whitened.mT @ whitened
        factors = torch.stack([definite_cholesky(each) for each in remaining])
        return mean, self._variances.clamp_min(1e-200).sqrt()[..., None] * factors[self._group]

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """(P, n, m), without noise."""
        whitened = self._condition_on_runs(a)[1]
        remaining = _compute_covariance(self.logs, a, b) - whitened.mT @ (
            whitened if b is a else self._condition_on_runs(b)[1]
        )
        return self._variances[..., None] * remaining[self._group]

    def precisions(self) -> Tensor:
        """Of each column (P, n, n), up to its variance."""
        return torch.cholesky_inverse(self._factor)[self._group]

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The mean and variance (P, n) of each run, from the others."""
        precision = torch.cholesky_inverse(self._factor).diagonal(dim1=1, dim2=2)[self._group]
        return self.y.mT - self._unpad_outputs(
            self._weights
        ) / precision, self._variances / precision

    def deviations(self, count: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Posterior functions less their mean, as a map from points to (count, P, m).

        Random Fourier features are conditioned on the runs, and then scaled to the exact variance.
        """
        x, (smooth, linear, _) = self.x, (self.logs[:, -3:, None, None] / 2).exp().unbind(1)
        frequencies = sample_standard_normal(
            generator, x, x.shape[1], _FOURIER_FEATURE_COUNT
        ) * sample_standard_normal(generator, x, _FOURIER_FEATURE_COUNT)
        frequencies = self.logs[:, :-3, None].exp() * frequencies

        def prior(points: Tensor) -> Tensor:
            phases, amplitude = points @ frequencies, smooth / _FOURIER_FEATURE_COUNT**0.5
            trend = linear * pad(points, (1, 0), value=1.0)
            return torch.cat([amplitude * phases.cos(), amplitude * phases.sin(), trend], 2)

        noise = torch.diag_embed(_compute_noise_variance(self.logs).sqrt().expand(-1, len(x)))
        run_features = torch.cat([prior(x), noise], 2)
        run_features = torch.linalg.solve_triangular(self._factor, run_features, upper=False)
        draws = [
            sample_standard_normal(generator, x, size, run_features.shape[2], count)
            for size in self.sizes
        ]

        def evaluate(points: Tensor) -> Tensor:
            _, whitened, remaining = self._condition_on_runs(points)
            features = normalize(
                pad(prior(points), (0, len(x))) - whitened.mT @ run_features, dim=2
            )
            pairs = zip(features * remaining.sqrt()[..., None], draws, strict=True)
            return torch.cat([a @ b for a, b in pairs]).permute(2, 0, 1) * self._variances.sqrt()

        return evaluate
