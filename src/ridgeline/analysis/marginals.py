"""Distributions of single inputs, as maps from standard normal scores to values."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, biject_to

from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import InputError

Marginal = Callable[[Tensor], Tensor]
_TABLE_SIZE = 2**18


class FrozenDistribution(Protocol):
    """A distribution of `scipy.stats` with its parameters set."""

    dist: object

    def ppf(self, q: np.ndarray) -> np.ndarray:
        """Return the quantiles at the probabilities `q`."""


type MarginalLike = float | Distribution | FrozenDistribution  # a number fixes its input


def seeded_sample(distribution: Distribution, count: int, seed: int) -> Tensor:
    """Draws (count, -1). Distributions take no generator, so the global one is put back after."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        return distribution.sample((count,)).reshape(count, -1).to("cpu", torch.float64)


def _convert_to_probabilities(scores: Tensor) -> Tensor:
    return torch.special.ndtr(scores).clamp(1e-16, 1 - 1e-16)


def empirical(values: Tensor) -> Marginal:
    """Each column of `values` (m, k) as a distribution that takes only those values."""
    ordered = values.sort(0).values
    return lambda scores: ordered.gather(
        0, (_convert_to_probabilities(scores) * len(ordered)).long()
    )


def _integrate_density(distribution: Distribution, draws: Tensor) -> Marginal:
    """From the density, on a grid that `draws` show where to put. Its tails are smooth."""
    support = distribution.support
    assert support is not None  # `_build_torch_marginal` treats an unknown support as discrete
    transform = biject_to(support)
    low, middle, high = transform.inv(draws).quantile(draws.new_tensor([0.2, 0.5, 0.8]))
    grid = (
        middle
        + (high - low) / 2 * torch.linspace(-12, 12, 20_001, **get_tensor_options(draws)).sinh()
    )
    values = transform(grid)
    inside = support.check(values) & (values.diff(append=values[-1:]) > 0)
    grid, values = grid[inside], values[inside]
    density = distribution.log_prob(values).flatten() + transform.log_abs_det_jacobian(grid, values)
    cumulative_mass = (
        torch.cumulative_trapezoid(density.detach().exp().nan_to_num(0, 0), grid).cpu().numpy()
    )
    quantiles = values[1:].detach().cpu().numpy()
    return lambda scores: torch.from_numpy(
        np.interp(
            _convert_to_probabilities(scores), cumulative_mass / cumulative_mass[-1], quantiles
        )
    )


def _build_torch_marginal(distribution: Distribution) -> Marginal:
    if isinstance(distribution, Normal):
        mean, std = (
            part.detach().to("cpu", torch.float64).flatten()
            for part in (distribution.loc, distribution.scale)
        )
        return lambda scores: torch.addcmul(mean, std, scores)
    shape = distribution.batch_shape
    device = distribution.sample((0,)).device

    def compute_quantiles(scores: Tensor) -> Tensor:
        levels = _convert_to_probabilities(scores).to(device).reshape(len(scores), *shape)
        return distribution.icdf(levels).detach().to(scores).reshape(scores.shape)

    try:
        compute_quantiles(torch.zeros(1, shape.numel(), dtype=torch.float64, device="cpu"))
    except NotImplementedError:
        count = max(_TABLE_SIZE // 16, min(_TABLE_SIZE, 32 * _TABLE_SIZE // shape.numel()))
        values = seeded_sample(distribution, count, 0)
        if shape.numel() > 1 or getattr(distribution.support, "is_discrete", True):
            return empirical(values)
        return _integrate_density(distribution, values.to(device))
    return compute_quantiles


def marginals_of(distribution: object, name: str) -> tuple[Marginal, int]:
    """The map for one input or for a batch of independent ones, on (n, k), and that k."""
    if isinstance(distribution, Tensor) and distribution.numel() == 1:
        distribution = distribution.item()
    if isinstance(distribution, Real) and math.isfinite(value := float(distribution)):
        return lambda scores: torch.full_like(scores, value), 1
    if isinstance(distribution, Distribution) and not distribution.event_shape:
        return _build_torch_marginal(distribution), distribution.batch_shape.numel()
    if hasattr(distribution, "ppf") and hasattr(distribution, "dist"):
        return lambda scores: scores.new_tensor(
            distribution.ppf(_convert_to_probabilities(scores).numpy())
        ), 1
    raise InputError(
        f"The distribution of {name} is {distribution!r}. Give a number, or a distribution of one "
        "variable from torch.distributions, Pyro or scipy.stats."
    )
