"""Maximising the plain model's likelihood over orthonormal W and the other parameters."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ridgeline.inference.exact_gp import PlainFit, PlainModel
from ridgeline.numerics.manifolds import geoopt
from ridgeline.numerics.stiefel import cayley_curve, ego_line_search

_TOLERANCE, _MAX_STALLED_ROUNDS = 0.01, 3  # nats in a round, and rounds in a row that gain less
_SCALE_EVALUATIONS = 3
_GEOOPT_STEPS = 6  # in a round, which then costs about as much as a Cayley round

Observer = Callable[[Tensor], None]  # is given the log likelihoods after each round
Ascent = Callable[[PlainModel, PlainFit, int, Observer], PlainFit]


def _take_cayley_step(model: PlainModel, fit: PlainFit, length: Tensor) -> tuple[PlainFit, Tensor]:
    """One step in W, and the length round which to look for the next."""
    with torch.enable_grad():
        point = fit.projection.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(model.log_likelihood(point, fit.scales).sum(), point)
    curve = cayley_curve(fit.projection, gradient)
    best, gain = ego_line_search(
        lambda step: model.log_likelihood(curve(step), fit.scales) - fit.log_likelihood, length
    )
    projection = torch.where(gain[:, None, None] > 0, curve(best), fit.projection)
    moved = PlainFit(projection, fit.scales, fit.log_likelihood + gain.clamp_min(0))
    return moved, torch.where(gain > 0, best.clamp_max(1), length / 10)


def alternate(model: PlainModel, fit: PlainFit, rounds: int, observe: Observer) -> PlainFit:
    """Rounds of one Cayley step in W and a few quasi-Newton steps in the rest."""
    length, stalled = torch.full_like(fit.log_likelihood, 0.1), 0
    for _ in range(rounds):
        previous = fit.log_likelihood
        fit, length = _take_cayley_step(model, fit, length)
        fit = model.fit_scales(fit, _SCALE_EVALUATIONS)
        observe(fit.log_likelihood)
        stalled = 0 if (fit.log_likelihood - previous > _TOLERANCE).any() else stalled + 1
        if stalled == _MAX_STALLED_ROUNDS:
            break
    return fit


def _run_riemannian_optimizer(
    optimizer: Callable[[list[dict[str, object]]], torch.optim.Optimizer],
    model: PlainModel,
    fit: PlainFit,
    rounds: int,
    observe: Observer,
) -> PlainFit:
    """Steps of a geoopt optimiser in all parameters at once; each start keeps its best point."""
    projection = geoopt.ManifoldParameter(fit.projection.clone(), geoopt.EuclideanStiefel())
    scales = torch.nn.Parameter(fit.scales.clone())
    optimizer_instance = optimizer([{"params": [projection]}, {"params": [scales], "lr": 0.1}])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer_instance, rounds * _GEOOPT_STEPS
    )
    best = PlainFit(*(part.clone() for part in fit))
    for _ in range(rounds):
        for _ in range(_GEOOPT_STEPS):
            with torch.enable_grad():
                value = model.log_likelihood(projection, scales)
                gradients = torch.autograd.grad(-value.sum() / len(model.x), (projection, scales))
            is_better = value > best.log_likelihood
            for best_part, current in zip(
                best, (projection.data, scales.data, value.detach()), strict=True
            ):
                best_part[is_better] = current[is_better]
            # Near a noise-free optimum the gradient is very large. A failed start is not moved.
            projection.grad, scales.grad = (each.nan_to_num(0).clamp(-1, 1) for each in gradients)
            optimizer_instance.step()
            scheduler.step()
        observe(best.log_likelihood)
    return best


OPTIMIZERS: dict[str, Ascent] = {
    "cayley": alternate,
    "adam": partial(_run_riemannian_optimizer, partial(geoopt.optim.RiemannianAdam, lr=0.05)),
    "sgd": partial(
        _run_riemannian_optimizer, partial(geoopt.optim.RiemannianSGD, lr=0.02, momentum=0.8)
    ),
}
