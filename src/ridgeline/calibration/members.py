"""Draws from the posterior of the real process, as functions of the design inputs."""

import torch
from torch import Tensor

from ridgeline.calibration.likelihood import Likelihood
from ridgeline.core.randomness import sample_standard_normal

_FOURIER_FEATURE_COUNT = 16


class RandomFourierField:
    """Smooth random functions of unit variance, in antithetic pairs."""

    def __init__(self, x: Tensor, generator: torch.Generator, count: int, *shape: int) -> None:
        self._frequencies = 2 * sample_standard_normal(
            generator, x, x.shape[1], _FOURIER_FEATURE_COUNT
        )
        half = (
            sample_standard_normal(generator, x, count // 2, *shape, 2 * _FOURIER_FEATURE_COUNT)
            / _FOURIER_FEATURE_COUNT**0.5
        )
        self._coefficients = torch.cat([half, -half])

    def __call__(self, x: Tensor) -> Tensor:
        """Evaluate the functions at `x` `(m, D)`, giving `(count, *shape, m)`."""
        phases = (x @ self._frequencies).mT
        return self._coefficients @ torch.cat([phases.cos(), phases.sin()])


class PosteriorMembers:
    """One function sample for each position, or without a generator its posterior mean.

    A process is sampled exactly at the observations and follows its conditional mean elsewhere. A
    random field adds the residual variance, so the marginal at every point is exact.
    """

    def __init__(
        self, likelihood: Likelihood, positions: Tensor, generator: torch.Generator | None
    ) -> None:
        response = self._response = likelihood.response
        state = likelihood.unknowns.decode_positions(positions)
        self._theta, self._processes = state.theta, likelihood.get_processes(state)
        self._values, self._fields = (
            likelihood.condition_processes(state, generator),
            list[RandomFourierField](),
        )
        if generator is not None:
            x, shape = likelihood.error.standardize(response.data.x), response.free.shape
            self._fields = [
                RandomFourierField(x, generator, len(positions), *shape) for _ in self._processes
            ]

    def __call__(self, x: Tensor, real: bool) -> Tensor:
        """Extended latents (S, m, Z) of the real process, or else of the simulator."""
        response, steps = self._response, []
        for k, (process, scale) in enumerate(self._processes[: None if real else 1]):
            cross = process.covariance(response.data.x, x)
            half = torch.linalg.solve_triangular(process.factor, cross, upper=False)
            steps.append((self._values[k].movedim(0, 2) @ half).movedim(2, 0))
            if self._fields:
                residual_std = (process.variance(x) - half.square().sum(2)).clamp_min(1e-300).sqrt()
                steps.append(
                    self._fields[k](process.standardize(x)) * residual_std * scale[..., None]
                )
        return response.add_scaled_steps(
            response.mean(x, self._theta), torch.stack(steps).sum(0).mT
        )
