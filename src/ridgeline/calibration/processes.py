"""The two Gaussian processes over the design inputs: the surrogate's error and the discrepancy."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ridgeline.calibration.response import ObservationModel
from ridgeline.inference.model_selection import Scaling
from ridgeline.kernels.stationary import inverse_multiquadric

_TREND_PRIOR_STD = 10.0  # relative to the runs' standard deviation, so effectively flat


class Process(ABC):
    """An independent process for each free latent, in its units. Shapes broadcast to (B, K, …)."""

    def __init__(self, response: ObservationModel) -> None:
        self.response = response

    @abstractmethod
    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the covariance `(B, K, n, m)` between design inputs `(n, D)` and `(m, D)`."""

    @abstractmethod
    def variance(self, a: Tensor) -> Tensor:
        """Return the variance `(B, K, n)`: the diagonal of `covariance` plus any white term."""

    @cached_property
    def factor(self) -> Tensor:
        """The Cholesky factor `(B, K, n, n)` at the observations. Replicates share a white term."""
        x = self.response.data.x
        matrix = self.covariance(x, x)
        white = (self.variance(x) - matrix.diagonal(0, -2, -1)).clamp_min(0)
        matrix = matrix + white[..., None] * (x[:, None] == x).all(2)
        # Rounding leaves the covariance near noise-free runs slightly indefinite.
        values = torch.linalg.eigvalsh(matrix)
        jitter = 2 * values[..., :1].clamp_max(0).abs() + 1e-9 * values[..., -1:].abs() + 1e-40
        return torch.linalg.cholesky(matrix + torch.diag_embed(jitter.expand_as(values)))

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling.of(self.response.model.training_inputs[:, self.response.design])

    def standardize(self, x: Tensor) -> Tensor:
        """Scale `x` `(m, D)` so that the runs' mean squared distance from their centre is 1."""
        scores = self._scaling(x) if x.shape[1] else x
        return scores / max(1, scores.shape[1]) ** 0.5


class SurrogateError(Process):
    """The surrogate's posterior covariance, averaged over the rows of `thetas`."""

    def __init__(self, response: ObservationModel, thetas: Tensor) -> None:
        super().__init__(response)
        self._thetas = thetas.split(1)

    def _average_free_latents(self, values: list[Tensor]) -> Tensor:
        free, own = self.response.free, self.response.latent_count
        scale = (free < own) / self.response.unit**2 / len(values)
        total = torch.stack(values).sum(0)[free.clamp_max(own - 1)]
        return total * scale.view(*scale.shape, *[1] * (total.ndim - 2))

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        model, inputs = self.response.model, self.response.inputs
        return self._average_free_latents(
            [model.compute_latent_covariance(inputs(a, t), inputs(b, t)) for t in self._thetas]
        )

    def variance(self, a: Tensor) -> Tensor:
        model, inputs = self.response.model, self.response.inputs
        return self._average_free_latents(
            [model.compute_latent_marginals(inputs(a, t))[1] ** 2 for t in self._thetas]
        )


class Discrepancy(Process):
    """A constant plus an inverse multiquadric kernel, of unit variance for every latent."""

    def __init__(self, response: ObservationModel, length: float) -> None:
        super().__init__(response)
        self.length = length

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.standardize(a) / self.length, self.standardize(b) / self.length
        return (0.3 + 0.7 * inverse_multiquadric(a, b, a.new_zeros(())))[None, None]

    def variance(self, a: Tensor) -> Tensor:
        return a.new_ones(1, 1, len(a))


class Trend(Process):
    """The chapter's regression mean of the discrepancy, with wide priors on its coefficients."""

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return _TREND_PRIOR_STD**2 * (1 + self.standardize(a) @ self.standardize(b).mT)[None, None]

    def variance(self, a: Tensor) -> Tensor:
        return _TREND_PRIOR_STD**2 * (1 + self.standardize(a).square().sum(1))[None, None]
