"""The runs with the highest expected improvement."""

import torch
from torch import Tensor

from ridgeline.analysis.candidates import Candidates
from ridgeline.analysis.optimization import Values, minima, moments
from ridgeline.analysis.space import Space
from ridgeline.core.protocol import Model
from ridgeline.core.randomness import create_generator, sample_standard_normal

_DRAW_COUNT, _LOCAL_RADIUS, _INCUMBENT_COUNT = 256, 0.08, 10


def _select_by_expected_improvement(
    values: Tensor, probability: Tensor, is_local: Tensor, known_count: int, count: int
) -> list[int]:
    """Greedily, by expected improvement over draws (S, m), in which the first points are known.

    Every second one is local to the best run, since in many inputs far points always promise more.
    """
    best, indices, probability = (
        values[:, :known_count].amin(1, keepdim=True),
        [],
        probability.clone(),
    )
    scale = 0.02 * values.std(0).nanmedian() + 1e-100
    for step in range(count):
        # Smoothed, so that points still rank where no draw improves.
        improvements = ((best - values) / scale).clamp(-1e6, 1e6)
        improvements = (improvements + (improvements.square() + 1).sqrt()).mean(0)
        improvements = improvements * torch.where(is_local | (step % 2 == 0), 1, 1e-12)
        indices.append(
            k := int(torch.where(probability > 0, improvements * probability, -1).argmax())
        )
        best, probability[k] = best.minimum(values[:, [k]]), 0
    return indices


def _generate_lcb_candidates(
    model: Model, space: Space, loss: Values, margins: Values | None, count: int, seed: int
) -> Tensor:
    """Points u at and near the minima of the objective's mean and lower confidence bound."""
    generator, runs = create_generator(seed), model.training_inputs[:2000]
    draws, values = model.sample_marginals(4, generator), loss(model.estimate(runs))
    u = torch.cat([space.unit(runs[values.argsort()[:4]]), space.spread(4, seed)])
    local_minima = []
    for exploration_weight in (0.0, 2.0):

        def compute_lcb(x: Tensor, exploration_weight: float = exploration_weight) -> Tensor:
            mean, std = (
                moments(draws, loss, x) if exploration_weight else (loss(model.estimate(x)), 0)
            )
            violation = (
                0 if margins is None else margins(model.estimate(x)).clamp_max(0).square().sum(1)
            )
            return (mean - exploration_weight * std) / (values.std() + 1e-100) + 100 * violation

        local_minima.append(minima(space, compute_lcb, u, 20))
    centres = torch.cat([*local_minima, u[:4]])
    indices = torch.randint(len(centres), (2, count), generator=generator, device="cpu")
    # A third start from the best run, or from the minimum that lies nearest it.
    nearest = (centres[:-4] - u[0]).norm(dim=1).argmin().cpu()
    indices[0, ::3], indices[1, ::3] = nearest, len(centres) - 4
    sizes = torch.logspace(-2, -0.3, count, dtype=u.dtype, device=u.device)[:, None]
    interpolated = centres[indices[0]].lerp(centres[indices[1]], sizes)
    return torch.cat(
        [centres, interpolated + sizes * sample_standard_normal(generator, u, count, u.shape[1])]
    ).clamp(-1, 1)


def improving_runs(candidates: Candidates, loss: Values, count: int, seed: int) -> Tensor:
    model, space, constraints = candidates.model, candidates.space, candidates.constraints
    margins = None if constraints is None else constraints.margins(model)
    lcb_candidates = _generate_lcb_candidates(model, space, loss, margins, 200 + 2 * count, seed)
    feasible = candidates.among(
        torch.cat([lcb_candidates, candidates.exploring(1024, seed)]), count
    )
    x, probability = (each[: 256 + 3 * count] for each in feasible)
    runs = model.training_inputs[:2000]
    penalised_loss = loss(responses := model.estimate(runs))
    if margins is not None:
        penalised_loss = penalised_loss - 1e3 * penalised_loss.std() * margins(responses).clamp_max(
            0
        ).sum(1)
    known = torch.cat([runs[penalised_loss.argsort()[:_INCUMBENT_COUNT]], candidates.pending])
    points, probability = torch.cat([known, x]), torch.cat([known[:, 0] * 0, probability])
    parts = model.sample_joint(points, _DRAW_COUNT, create_generator(seed + 1))
    values = torch.cat([loss(part.flatten(0, 1)) for part in parts]).view(_DRAW_COUNT, -1)
    is_local = (space.unit(points) - space.unit(known[:1])).square().mean(1) < _LOCAL_RADIUS**2
    return points[_select_by_expected_improvement(values, probability, is_local, len(known), count)]
