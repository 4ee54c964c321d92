"""The Cayley step on orthonormal matrices, and the EGO line search for its length."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Steps are tried within this factor, either way, of the last one.
_WINDOW = 10.0
_FIRST_TRIALS, _GRID, _LENGTH_SCALE = (-0.6, 0.0, 0.6), 41, 0.6


def cayley_curve(point: Tensor, gradient: Tensor) -> Callable[[Tensor], Tensor]:
    """τ ↦ (I − τA/2)⁻¹(I + τA/2) W with A = GWᵀ − WGᵀ, for W and G (..., D, d) and τ (...).

    The curve is orthonormal throughout, and starts uphill (Wen and Yin, 2013). A is UVᵀ with 2d
    columns, so only a 2d × 2d system is solved. G is scaled to leave W at unit speed.
    """
    tangent = gradient - point @ (gradient.mT @ point)
    # Taking W·sym(WᵀG) off G leaves A as it is, and keeps the system well scaled near an optimum.
    overlap = point.mT @ gradient
    gradient = gradient - point @ (overlap + overlap.mT) / 2
    gradient = gradient / tangent.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-300)
    left, right = torch.cat([gradient, point], -1), torch.cat([point, -gradient], -1)
    inner, start = right.mT @ left, right.mT @ point
    identity = torch.eye(inner.shape[-1], dtype=point.dtype, device=point.device)

    def curve(length: Tensor) -> Tensor:
        length = length[..., None, None]
        solved = torch.linalg.solve_ex(identity - length / 2 * inner, start).result
        return point + length * left @ solved

    return curve


def _compute_expected_improvement(tried: Tensor, values: Tensor, grid: Tensor) -> Tensor:
    """On `grid` (G,), under a GP through `values` at `tried` (B, k)."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return torch.exp(-0.5 * ((a[..., :, None] - b[..., None, :]) / _LENGTH_SCALE) ** 2)

    spread, centre = torch.std_mean(values, -1, keepdim=True)
    values = (values - centre) / spread.clamp_min(1e-300)
    cross, own = kernel(tried, grid), kernel(tried, tried)
    own.diagonal(dim1=-2, dim2=-1).add_(1e-6)
    weights = torch.linalg.solve_ex(own, cross).result
    gain = (values[:, None] @ weights)[:, 0] - values.amax(-1, keepdim=True)
    std = (1 - (weights * cross).sum(-2)).clamp_min(1e-12).sqrt()
    score = gain / std
    return gain * torch.special.ndtr(score) + std * torch.exp(-0.5 * score**2) / math.tau**0.5


def ego_line_search(
    gain: Callable[[Tensor], Tensor], around: Tensor, *, trials: int = 3
) -> tuple[Tensor, Tensor]:
    """The best step lengths (B,) near `around`, and their gains, by efficient global optimisation.

    After three fixed lengths, each of `trials` maximises the expected improvement of a GP over the
    length's logarithm (Jones, Schonlau and Welch, 1998). A gain that is NaN counts as the worst.
    """
    grid = torch.linspace(-1, 1, _GRID, dtype=around.dtype, device=around.device)
    tried = around.new_tensor(_FIRST_TRIALS).expand(len(around), -1)

    def evaluate(position: Tensor) -> Tensor:
        return gain(around * _WINDOW**position).nan_to_num(-1e100, -1e100, -1e100)

    gains = torch.stack([evaluate(position) for position in tried.mT], -1)
    for _ in range(trials):
        # An overlong step can lose a thousand times what the best one gains.
        values = torch.asinh(gains / gains.abs().amin(-1, keepdim=True).clamp_min(1e-12))
        position = grid[_compute_expected_improvement(tried, values, grid).argmax(-1)]
        tried = torch.cat([tried, position[:, None]], -1)
        gains = torch.cat([gains, evaluate(position)[:, None]], -1)
    best, index = gains.max(-1)
    return around * _WINDOW ** tried.gather(-1, index[:, None])[:, 0], best
