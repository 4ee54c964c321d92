"""A posterior that replaces an output's ensemble: on features, with gradients, or sparse."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.transforms.output import Warp


def compute_rms_error(warp: Warp, residuals: Tensor) -> Tensor:
    """The RMS, in the output's own units, of residuals on the warped scale."""
    errors = warp.decode(warp.targets - residuals) - warp.decode(warp.targets)
    return (errors / warp.span).square().mean().sqrt().nan_to_num(torch.inf) * warp.span


def estimate_variance_scale(scores: Tensor) -> Tensor:
    """The factor on the variance that puts 95% of these held-out scores in their intervals."""
    return (1.05 * (1 + 5 / len(scores)) * scores.abs().quantile(0.95) / 1.96).square()


class Evaluation(Protocol):
    """A process's mean `(n,)` at some points, with the factors of its covariance there."""

    @property
    def mean(self) -> Tensor: ...


class GaussianProcess[E: Evaluation](Protocol):
    """A posterior over standardised points, with training inputs `x` of shape `(n, D)`."""

    x: Tensor

    def at(self, points: Tensor, /) -> E: ...

    def variance(self, a: E, /) -> Tensor: ...

    def covariance(self, a: E, b: E, /) -> Tensor: ...


class LatentProcess[E: Evaluation](GaussianProcess[E], Protocol):
    """The posterior of one output on the warped scale: a `StackedEnsemble` or a `Refinement`."""

    warp: Warp

    @property
    def noise_variance(self) -> Tensor: ...

    def mean(self, points: Tensor) -> Tensor: ...


class Refinement[E: Evaluation](ABC):
    """It predicts as a `StackedEnsemble` does, and is rebuilt from its `state`.

    `own` is the user's network, for the kind that has one.
    """

    kind: ClassVar[str]
    warp: Warp
    noise_variance: Tensor

    def __init__(
        self, base: StackedEnsemble, state: Mapping[str, Tensor], own: torch.nn.Module | None = None
    ) -> None:
        self.base, self.state, self.x = base, dict(state), base.x

    @abstractmethod
    def mean(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def at(self, points: Tensor) -> E:
        """The `mean`, and what `variance` and `covariance` need."""

    @abstractmethod
    def variance(self, a: E) -> Tensor: ...

    @abstractmethod
    def covariance(self, a: E, b: E) -> Tensor: ...
