"""Levenberg-Marquardt within bounds, over a batch of independent problems."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Linearised(NamedTuple):
    """‖r‖² (B,), Jᵀr (B, n) and JᵀJ (B, n, n), for residuals r with Jacobian J."""

    loss: Tensor
    gradient: Tensor
    curvature: Tensor


class Minimum(NamedTuple):
    point: Tensor
    loss: Tensor
    converged: Tensor


def damped_step(here: Linearised, free: Tensor, damping: Tensor) -> Tensor:
    """The step in the `free` parameters. One that hardly matters still moves by about 1 at most."""
    matrix = here.curvature * (free[:, :, None] & free[:, None, :])
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    diagonal.mul_(1 + 1e-14).add_((damping * here.loss)[:, None] + ~free)
    return torch.linalg.solve_ex(matrix, -here.gradient * free).result


def levenberg_marquardt(
    linearise: Callable[[Tensor, Tensor], Linearised],
    start: Tensor,
    bounds: tuple[Tensor, Tensor],
    *,
    steps: int,
    tolerance: float,
    enough: Tensor,
) -> Minimum:
    """Minimise from `start` (B, n), in parameters for which a step of 1 is a long one.

    `linearise(points, members)` evaluates the members that are still running. One leaves when its
    loss is below `enough` (B,), or a step promises less than `tolerance` of it.
    """
    member = torch.arange(len(start), device=start.device)
    point, (low, high), here = start, bounds, linearise(start, member)
    result = Minimum(start.clone(), here.loss.clone(), torch.ones_like(member, dtype=torch.bool))
    damping = torch.full_like(here.loss, 0.03)
    for _ in range(steps):
        free = torch.where(here.gradient > 0, point > low, point < high)
        step = damped_step(here, free, damping)
        promised = -(step * here.gradient).sum(-1)
        # A heavily damped step promises little even where there is much to gain.
        running = (promised * (1 + damping.sqrt()) > tolerance * here.loss) & (here.loss > enough)
        remaining = int(running.sum())
        if remaining < len(member):
            result.point[member], result.loss[member] = point, here.loss
            if not remaining:
                return result
            state = member, point, low, high, damping, enough, step, promised, *here
            member, point, low, high, damping, enough, step, promised, *kept = (
                part[running] for part in state
            )
            here = Linearised(*kept)
        moved = (point + step).clamp(low, high)
        trial = linearise(moved, member)
        gain = ((here.loss - trial.loss) / promised).nan_to_num(-1)
        better = gain > 0
        damping = damping * (1 - (2 * gain - 1) ** 3).clamp(0.1, 8)
        point = torch.where(better[:, None], moved, point)
        here = Linearised(
            torch.where(better, trial.loss, here.loss),
            torch.where(better[:, None], trial.gradient, here.gradient),
            torch.where(better[:, None, None], trial.curvature, here.curvature),
        )
    result.point[member], result.loss[member], result.converged[member] = point, here.loss, False
    return result
