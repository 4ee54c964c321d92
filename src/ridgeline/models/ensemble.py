"""The fitted model of one output: a weighted ensemble of GPs under one warp."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ridgeline.core.model_file import add_key_prefix, extract_prefixed_tensors
from ridgeline.kernels.base_kernels import Link
from ridgeline.models.posterior import Posterior, PosteriorEvaluation
from ridgeline.models.subspace_exact_gp import SubspaceExactGP, parameter_values
from ridgeline.transforms.output import Warp

if TYPE_CHECKING:
    from ridgeline.inference.stacking import StackingResult

_BUFFERS = ("weights", "bend", "variance_scale")


class EnsembleEvaluation(NamedTuple):
    """The ensemble's mean (n,) at some points, and the parts of its covariance."""

    mean: Tensor
    disagreement: Tensor  # (members, n): √weight · (the member's mean − the ensemble's)
    members: list[PosteriorEvaluation]


class StackedEnsemble(torch.nn.Module):
    """The Gaussian process with the mean and covariance of a mixture of its members.

    The covariance and noise are multiplied by a scale that leave-one-out residuals set. A constant
    output has no members.
    """

    weights: Tensor
    bend: Tensor
    variance_scale: Tensor

    def __init__(self, x: Tensor, y: Tensor, state: Mapping[str, Tensor], link: Link) -> None:
        super().__init__()
        self.x, self.y, self.link = x, y, link
        for name in _BUFFERS:
            self.register_buffer(name, state[name])
        self.warp = Warp.of(y, self.bend)
        members = [
            SubspaceExactGP(
                x, self.warp.targets, extract_prefixed_tensors(state, f"member{k}."), link
            )
            for k in range(len(self.weights))
        ]
        self.members = torch.nn.ModuleList(members)
        self._members = members
        self.posteriors = [
            Posterior(x, self.warp.targets, m.hyperparameters(), link) for m in members
        ]

    @classmethod
    def of(cls, x: Tensor, y: Tensor, stack: StackingResult | None, link: Link) -> StackedEnsemble:
        """The ensemble that a search found, or for None that of a constant output."""
        if stack is None:
            one = y.new_ones(())
            return cls(x, y, {"weights": y[:0], "bend": one, "variance_scale": one}, link)
        state = {
            "weights": stack.weights,
            "bend": stack.warp.bend,
            "variance_scale": stack.variance_scale,
        }
        for k, member in enumerate(stack.members):
            state |= add_key_prefix(parameter_values(member.hyper), f"member{k}.")
        return cls(x, y, state, link)

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that, with the runs, restore this ensemble."""
        state = {name: getattr(self, name) for name in _BUFFERS}
        for k, member in enumerate(self._members):
            state |= add_key_prefix(member.values(), f"member{k}.")
        return state

    def _compute_weighted_sum(self, values: list[Tensor], zero: Tensor) -> Tensor:
        return sum((w * value for w, value in zip(self.weights, values, strict=True)), zero)

    @property
    def radial(self) -> bool:
        """Whether `BatchedMeans` can batch it."""
        return all(each.link.radial(each.hyper.link) for each in self.posteriors if each.hyper.dim)

    @property
    def noise_variance(self) -> Tensor:
        noise = [posterior.hyper.noise_variance[0, 0] for posterior in self.posteriors]
        return self.variance_scale * self._compute_weighted_sum(noise, self.y.new_zeros(()))

    def mean(self, points: Tensor) -> Tensor:
        means = [posterior.mean(points) for posterior in self.posteriors]
        return self._compute_weighted_sum(means, points.new_zeros(len(points)))

    def at(self, points: Tensor) -> EnsembleEvaluation:
        members = [posterior.at(points) for posterior in self.posteriors]
        means = torch.cat([points.mT[:0], *(member.mean[None] for member in members)])
        mean = self.weights @ means
        return EnsembleEvaluation(mean, self.weights.sqrt()[:, None] * (means - mean), members)

    def variance(self, a: EnsembleEvaluation) -> Tensor:
        variances = [
            p.variance(evaluation) for p, evaluation in zip(self.posteriors, a.members, strict=True)
        ]
        return self.variance_scale * self._compute_weighted_sum(
            variances, a.disagreement.square().sum(0)
        )

    def covariance(self, a: EnsembleEvaluation, b: EnsembleEvaluation) -> Tensor:
        triples = zip(self.posteriors, a.members, b.members, strict=True)
        covariances = [posterior.covariance(left, right) for posterior, left, right in triples]
        return self.variance_scale * self._compute_weighted_sum(
            covariances, a.disagreement.mT @ b.disagreement
        )
