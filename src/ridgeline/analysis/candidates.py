"""The points that may be suggested as runs, and how likely each is to be of use."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.analysis.optimization import Values, in_parts, moments
from ridgeline.analysis.space import Space
from ridgeline.analysis.specification import Specification
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Model

_MAX_RUN_COUNT = 5000


def _estimate_success_probability(u: Tensor, finished: Tensor, failed: Tensor) -> Tensor:
    """Estimate the probability that a run at each point finishes, by inverse-distance weights."""
    if not len(failed):
        return torch.ones_like(u[:, 0])
    log_weights = (
        -2 * (u.shape[1] + 1) * torch.cdist(u, torch.cat([finished, failed])).clamp_min(1e-9).log()
    )
    probability = log_weights.softmax(1)[:, : len(finished)].sum(1)
    return probability * (probability > 0.9)


@dataclass(frozen=True)
class Candidates:
    """Those that are new, allowed, away from `failed` runs, and may meet the `constraints`."""

    model: Model
    space: Space
    pending: Tensor
    failed: Tensor
    constraints: Specification | None
    draws: Values

    def exploring(self, count: int, seed: int) -> Tensor:
        """Points u through the box, and pushed out to its faces, where a fit is least sure."""
        u = self.space.spread(count, seed)
        scales = u.new_tensor([1.0, 1.15, 1.6, 4.0]).repeat(count)[:count, None]
        return (u * scales).clamp(-1, 1)

    def scores(self, function: Values, x: Tensor) -> Tensor:
        """The posterior mean of a function of the response, over its standard deviation."""
        return in_parts(lambda part: torch.div(*moments(self.draws, function, part)), x)

    def among(self, u: Tensor, minimum_count: int) -> tuple[Tensor, Tensor]:
        """Return `minimum_count` or more rounded inputs, and their probabilities of success."""
        space, runs = self.space, self.model.training_inputs[-_MAX_RUN_COUNT:]
        u = space.unit(x := space.rounded(space.inputs(u)))
        is_new = torch.cdist(u, space.unit(torch.cat([runs, self.pending]))).amin(1) > 1e-6
        is_new &= ~(torch.cdist(u, u) < 1e-6).tril(-1).any(1)
        probability = (
            _estimate_success_probability(u, space.unit(runs), space.unit(self.failed))
            * is_new
            * space.allows(x)
        )
        causes = "the bounds and steps"
        if self.constraints is not None:
            feasibility = torch.special.ndtr(
                self.scores(self.constraints.margins(self.model), x)
            ).prod(1)
            probability, causes = (
                probability * feasibility * (feasibility > 0.05),
                format_items(map(str, self.constraints.limits)),
            )
        if (remaining_count := int(probability.count_nonzero())) < minimum_count:
            raise InputError(
                f"Only {remaining_count} new runs were found that are allowed, and likely to "
                f"finish and meet {causes}."
            )
        return x[probability > 0], probability[probability > 0]
