"""The runs that most reduce the surrogate's variance, through the box or near a limit."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.analysis.candidates import Candidates
from ridgeline.analysis.optimization import Values
from ridgeline.core.arrays import real_parts
from ridgeline.core.protocol import Model, Surrogate
from ridgeline.core.randomness import create_generator
from ridgeline.inference.modes import find_local_minima

_MAX_ENTRIES, _MAX_POINT_COUNT, _MAX_LATENT_COUNT, _DRAW_COUNT, _MAX_EVALUATIONS = (
    2**24,
    1536,
    12,
    256,
    30,
)


def _flatten_to_real(responses: Tensor) -> Tensor:
    return real_parts(responses).reshape(len(responses), -1)


class _LatentUncertainty(NamedTuple):
    """For the `latents` that matter: covariances (L, m, m), noise (L, m), and effects (L, m)."""

    covariance: Tensor
    noise: Tensor
    effects: Tensor
    latents: Tensor | None = None


def _compute_latent_uncertainty(
    model: Model, x: Tensor, generator: torch.Generator
) -> _LatentUncertainty:
    if not isinstance(model, Surrogate):  # the leading components of its draws stand in for latents
        parts = model.sample_joint(x, _DRAW_COUNT, generator)
        values = torch.cat([_flatten_to_real(part.flatten(0, 1)) for part in parts]).unflatten(
            0, (_DRAW_COUNT, -1)
        )
        values = values - values.mean(0)
        axes = torch.linalg.svd(values[:4].flatten(0, 1), full_matrices=False).Vh[
            :_MAX_LATENT_COUNT
        ]
        scores = (values @ axes.mT).movedim(2, 0)
        covariance = scores.mT @ scores / _DRAW_COUNT
        return _LatentUncertainty(
            covariance, 0.05 * covariance.diagonal(0, 1, 2), torch.ones_like(scores[:, 0])
        )
    (mean, std), runs = (
        model.compute_latent_marginals(x),
        model.estimate(model.training_inputs[:200]),
    )
    unit = 1 if model.has_index else _flatten_to_real(runs).std(0).clamp_min(1e-100)

    def compute_effects(latents: Tensor, rows: slice) -> Tensor:
        """The squared change of the response for a unit change of each latent."""
        centre, squared_changes = _flatten_to_real(model.decode(mean[:, rows])), []
        for k in latents.tolist():
            perturbed, step = mean[:, rows].clone(), 0.1 * std[k, rows] + 1e-100
            perturbed[k] += step
            squared_changes.append(
                ((_flatten_to_real(model.decode(perturbed)) - centre) / unit).square().sum(1)
                / step**2
            )
        return torch.stack(squared_changes)

    probe_rows, all_latents = (
        slice(None, None, 1 + len(x) // 6),
        torch.arange(len(mean), device=x.device),
    )
    selected_latents = (
        (compute_effects(all_latents, probe_rows) * std[:, probe_rows] ** 2)
        .sum(1)
        .argsort(descending=True)[:_MAX_LATENT_COUNT]
    )
    covariance = model.compute_latent_covariance(x, x)[selected_latents]
    noise = (std[selected_latents] ** 2 - covariance.diagonal(0, 1, 2)).clamp_min(0)
    return _LatentUncertainty(
        covariance,
        noise + 1e-6 * std[selected_latents] ** 2,
        compute_effects(selected_latents, slice(None)),
        selected_latents,
    )


def _select_by_variance_reduction(
    uncertainty: _LatentUncertainty,
    integration_weights: Tensor,
    probability: Tensor,
    pending_count: int,
    count: int,
) -> list[int]:
    """Greedily, the points that most reduce the weighted variance. The first are pending."""
    covariance, noise, effects, _ = uncertainty
    weights, indices, probability = (
        (effects * integration_weights)[:, None, integration_weights > 0],
        [],
        probability.clone(),
    )
    for step in range(pending_count + count):
        total = covariance.diagonal(0, 1, 2).clamp_min(0) + noise + 1e-300
        reductions = (
            (weights @ covariance[:, integration_weights > 0].square())[:, 0] / total
        ).sum(0)
        k = (
            step
            if step < pending_count
            else int(torch.where(probability > 0, reductions * probability, -1).argmax())
        )
        column = (covariance[:, k] / total[:, k, None].sqrt())[..., None]
        covariance, probability[k] = covariance.baddbmm_(column, column.mT, alpha=-1), 0
        indices.append(k)
    return indices[pending_count:]


def _optimize_batch(
    candidates: Candidates,
    batch: Tensor,
    integration_points: Tensor,
    weights: Tensor,
    uncertainty: _LatentUncertainty,
) -> Tensor:
    """Points u, from moving a batch of runs together to where it reduces the variance most.

    In many inputs no list of random points holds a batch that is near the best.
    """
    model, space, pending = candidates.model, candidates.space, candidates.pending
    assert isinstance(model, Surrogate)
    size = len(pending) + len(batch)
    noise = torch.diag_embed(uncertainty.noise.median(1, keepdim=True).values.expand(-1, size))

    def compute_variance_reduction(angles: Tensor) -> Tensor:
        runs = torch.cat([pending, space.inputs(angles.view(len(batch), -1).sin())])
        covariance = model.compute_latent_covariance(runs, torch.cat([runs, integration_points]))[
            uncertainty.latents
        ]
        batch_covariance, cross = covariance.split([size, len(integration_points)], 2)
        solved = torch.linalg.solve_ex(batch_covariance + noise, cross).result
        return ((cross * solved).sum(1) * weights).sum()

    start = (0.98 * space.unit(batch).clamp(-1, 1)).asin().view(1, -1)
    if not 0 < (scale := compute_variance_reduction(start)) < torch.inf:
        return space.unit(batch)
    optimum, _ = find_local_minima(
        lambda a: -10 * len(batch) * compute_variance_reduction(a)[None] / scale,
        start,
        _MAX_EVALUATIONS,
    )
    return optimum.view(len(batch), -1).sin()


def informative_runs(candidates: Candidates, limit: Values | None, count: int, seed: int) -> Tensor:
    """With a `limit`, the variance is weighted where that function of the response may be zero."""
    model, space, pending = candidates.model, candidates.space, candidates.pending
    size = max(min(_MAX_POINT_COUNT, int((_MAX_ENTRIES / model.count_latents()) ** 0.5)), 3 * count)
    is_constrained = limit is not None or candidates.constraints is not None or space.restricted
    x, probability = candidates.among(
        candidates.exploring(size * (4 if is_constrained else 1), seed), count
    )
    integration_points = space.inputs(space.spread(size // 3, seed + 1))
    integration_weights = space.allows(integration_points).to(x)
    if limit is not None:
        distances, nearest = candidates.scores(limit, x).abs().sort()
        x, probability = x[nearest], probability[nearest]
        integration_points, integration_weights = (
            x[: size // 3],
            1 / (1 + distances[: size // 3] ** 2),
        )
    integration_weights = (
        integration_weights if integration_weights.any() else integration_weights + 1
    )

    def select_batch(x: Tensor, probability: Tensor) -> tuple[Tensor, _LatentUncertainty]:
        points, offset = torch.cat([pending, x, integration_points]), len(pending) + len(x)
        uncertainty = _compute_latent_uncertainty(model, points, create_generator(seed + 1))
        padded = (
            pad(integration_weights, (offset, 0)),
            pad(probability, (len(pending), len(integration_points))),
        )
        return points[
            _select_by_variance_reduction(uncertainty, *padded, len(pending), count)
        ], uncertainty

    batch, uncertainty = select_batch(
        x[: size - len(integration_points)], probability[: size - len(integration_points)]
    )
    if uncertainty.latents is None:
        return batch
    optimized_batch = _optimize_batch(
        candidates,
        batch,
        integration_points,
        uncertainty.effects[:, -len(integration_points) :] * integration_weights,
        uncertainty,
    )
    # A moved run may no longer be feasible, so the choice is made again.
    return select_batch(*candidates.among(torch.cat([optimized_batch, space.unit(batch)]), count))[
        0
    ]
