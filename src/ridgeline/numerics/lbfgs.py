"""Preconditioned L-BFGS over a batch of independent problems.

Each member has its own history and line search, and leaves the batch when it has converged.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

_HISTORY_SIZE = 20
_CONVERGENCE_WINDOW = 4


class Evaluation(NamedTuple):
    """A loss (B,) and its gradient (B, P), with what is known of the problem's scale there.

    `precondition` applies an approximate inverse Hessian to vectors (B, P). `reach` gives the
    length (B,) of steps (B, P), where 1 is the longest that is worth trying.
    """

    loss: Tensor
    gradient: Tensor
    precondition: Callable[[Tensor], Tensor]
    reach: Callable[[Tensor], Tensor]


@dataclass
class _State:
    member: Tensor
    point: Tensor
    losses: Tensor  # at the latest accepted points, newest last
    gradient: Tensor
    step: Tensor  # the next to try
    moves: Tensor
    gradient_changes: Tensor

    def select(self, keep: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[keep] for field in fields(self)))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _append_history(history: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([history[:, 1:], newest[:, None]], 1)


def _compute_quasi_newton_step(state: _State, evaluation: Evaluation) -> Tensor:
    """The two-loop recursion as two triangular solves. Unused history slots hold zeros."""
    moves, changes = state.moves, state.gradient_changes
    products = moves @ changes.mT
    curvatures = products.diagonal(dim1=-2, dim2=-1)
    has_curvature = curvatures[:, -1] > 0
    scale = curvatures[:, -1] / _dot(changes[:, -1], evaluation.precondition(changes[:, -1]))
    scale = torch.where(has_curvature, scale, 0.5)
    curvatures.masked_fill_(curvatures == 0, 1.0)
    first = torch.linalg.solve_triangular(products, moves @ state.gradient[..., None], upper=True)
    middle = scale[:, None] * evaluation.precondition(state.gradient - (first.mT @ changes)[:, 0])
    excess = curvatures[..., None] * first - changes @ middle[..., None]
    second = torch.linalg.solve_triangular(products.mT, excess, upper=False)
    step = -middle - (second.mT @ moves)[:, 0]
    return step / evaluation.reach(step).clamp_min(1)[:, None]


def _advance(state: _State, trial: Evaluation) -> None:
    """Accept the steps that lowered the loss enough, and shorten the others."""
    slope, loss_change = _dot(state.gradient, state.step), trial.loss - state.losses[:, -1]
    change = trial.gradient - state.gradient
    curvature = _dot(state.step, change)
    accept = ((loss_change < 1e-4 * slope) & curvature.isfinite())[:, None]
    is_history_updated = (accept & (curvature[:, None] > 1e-10))[..., None]
    state.moves = torch.where(
        is_history_updated, _append_history(state.moves, state.step), state.moves
    )
    state.gradient_changes = torch.where(
        is_history_updated, _append_history(state.gradient_changes, change), state.gradient_changes
    )
    state.point = torch.where(accept, state.point + state.step, state.point)
    state.gradient = torch.where(accept, trial.gradient, state.gradient)
    state.losses = torch.where(accept, _append_history(state.losses, trial.loss), state.losses)
    shrink = (0.5 * slope / (slope - loss_change)).nan_to_num(0.1).clamp(0.1, 0.5)
    state.step = torch.where(
        accept, _compute_quasi_newton_step(state, trial), shrink[:, None] * state.step
    )


def minimize(
    objective: Callable[[Tensor, Tensor], Evaluation],
    start: Tensor,
    *,
    evaluations: int,
    tolerance: float,
    observe: Callable[[int, Tensor], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Minimise from `start` (B, P), and return the best points and their losses.

    `objective(points, members)` evaluates the members that are still running. One stops when
    its steps gain less than `tolerance` each; a loss that is NaN at the start stays NaN.
    `observe` is given the number of evaluations so far, and every member's loss.
    """
    member = torch.arange(len(start), device=start.device)
    first = objective(start, member)
    empty = start.new_zeros(len(start), _HISTORY_SIZE, start.shape[1])
    losses = _append_history(
        start.new_full((len(start), _CONVERGENCE_WINDOW + 1), torch.inf), first.loss
    )
    state = _State(member, start, losses, first.gradient, start, empty, empty)
    state.step = _compute_quasi_newton_step(state, first)
    best, loss = start.clone(), first.loss.clone()
    del first  # its preconditioner may hold n × n matrices
    for count in range(1, evaluations):
        is_improving = state.losses[:, 0] - state.losses[:, -1] > _CONVERGENCE_WINDOW * tolerance
        running = is_improving & (_dot(state.gradient, state.step) < -1e-3 * tolerance)
        remaining = int(running.sum())
        if remaining == 0:
            break
        if remaining < len(running):
            state = state.select(running)
        _advance(state, objective(state.point + state.step, state.member))
        best[state.member], loss[state.member] = state.point, state.losses[:, -1]
        if observe is not None:
            observe(count, loss)
    return best, loss
