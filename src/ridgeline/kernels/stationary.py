"""Dense covariance matrices at unit length scale, in as few passes over memory as possible.

Each is one matrix product and one elementwise function, and its gradient is two thin products.
Points are (..., n, d) and (..., m, d), and the log of the signal variance is (...).
"""

import math

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import pad

from ridgeline.numerics.autograd import BackwardContext


def _compute_affine_squared_distance(
    a: Tensor, b: Tensor, slope: Tensor | float, offset: Tensor
) -> Tensor:
    """slope·‖a − b‖² + offset. Smooth kernels need no clamp at the rounding error near zero."""
    square_a = (a * a).sum(-1, keepdim=True)
    ones_a = torch.ones_like(square_a)
    square_b = square_a if b is a else (b * b).sum(-1, keepdim=True)
    ones_b = ones_a if b is a else torch.ones_like(square_b)
    left = torch.cat([-2 * a, square_a + offset / slope, ones_a], -1)
    return left.mul_(slope) @ torch.cat([b, ones_b, square_b], -1).mT


def compute_weighted_differences(slope: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Σⱼ slopeᵢⱼ (bⱼ − aᵢ), and Σⱼ slopeᵢⱼ."""
    sums = slope.sum(-1, keepdim=True)
    return torch.addcmul(slope @ b, sums, a, value=-1), sums


def squared_exponential_values(a: Tensor, b: Tensor, log_variance: Tensor) -> Tensor:
    """`squared_exponential` for functions that derive their own gradient."""
    bits = 1 / math.log(2)  # exp2 is several times faster than exp on some processors
    return _compute_affine_squared_distance(
        a, b, -0.5 * bits, bits * log_variance[..., None, None]
    ).exp2_()


class _SquaredExponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, a: Tensor, b: Tensor, log_variance: Tensor) -> Tensor:
        value = squared_exponential_values(a, b, log_variance)
        ctx.save_for_backward(a, b, value)
        return value

    @staticmethod
    def backward(ctx: BackwardContext, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        a, b, value = ctx.saved_tensors
        slope = upstream * value
        a_gradient, sums = compute_weighted_differences(slope, a, b)
        b_gradient = (
            compute_weighted_differences(slope.mT, b, a)[0] if ctx.needs_input_grad[1] else None
        )
        return a_gradient, b_gradient, sums.sum((-2, -1))


class _InverseMultiquadric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, a: Tensor, b: Tensor, log_variance: Tensor) -> Tensor:
        scale = torch.exp(-2 * log_variance[..., None, None])
        value = _compute_affine_squared_distance(a, b, scale, scale).rsqrt_()
        ctx.save_for_backward(a, b, log_variance, value)
        return value

    @staticmethod
    def backward(ctx: BackwardContext, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        a, b, log_variance, value = ctx.saved_tensors
        slope = upstream * value
        variance_gradient = slope.sum((-2, -1))
        slope.mul_(value).mul_(value)
        scale = torch.exp(-2 * log_variance[..., None, None])
        b_gradient = (
            scale * compute_weighted_differences(slope.mT, b, a)[0]
            if ctx.needs_input_grad[1]
            else None
        )
        return scale * compute_weighted_differences(slope, a, b)[0], b_gradient, variance_gradient


def squared_exponential(a: Tensor, b: Tensor, log_variance: Tensor) -> Tensor:
    """s² exp(−½‖a − b‖²)."""
    return _SquaredExponential.apply(a, b, log_variance)


def inverse_multiquadric(a: Tensor, b: Tensor, log_variance: Tensor) -> Tensor:
    """s² / √(1 + ‖a − b‖²): a mixture of squared exponentials of all length scales."""
    return _InverseMultiquadric.apply(a, b, log_variance)


def weighted_sum_(covariance: Tensor, weights: Tensor) -> Tensor:
    """Σⱼ covarianceᵢⱼ weightsⱼ. Without a gradient it overwrites the matrix, at half the cost."""
    weights = weights[..., None, :]
    return (covariance * weights if covariance.requires_grad else covariance.mul_(weights)).sum(-1)


def mean_gradient(slope: Tensor, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """The gradient of Σⱼ k(a, bⱼ) weightsⱼ at each a, where ∂k/∂a = slope·(b − a)."""
    sums = slope @ (pad(b, (0, 1), value=1.0) * weights[..., None])
    return sums[..., :-1] - sums[..., -1:] * a


def inverse_multiquadric_slope(covariance: Tensor, log_variance: Tensor) -> Tensor:
    """The `slope` of that kernel. The squared exponential is its own slope."""
    return covariance**3 * torch.exp(-2 * log_variance[..., None, None])
