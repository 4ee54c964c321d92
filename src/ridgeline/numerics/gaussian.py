"""The exact Gaussian log density and linear solve, with hand-derived gradients.

Both take any leading batch dimensions (starts, outputs), the same for all arguments, and never
wait on the device. A member whose covariance is not positive definite yields NaN, and leaves the
others untouched. Noise is a variance for each run, (..., n), or for all, (..., 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ridgeline.numerics.autograd import BackwardContext, first_order_only

_BLOCK_SIZE, _MIN_BLOCKED_SIZE = 96, 350


class Density(NamedTuple):
    """log N(r; 0, K) with its by-products K⁻¹ and K⁻¹r, which carry no gradient."""

    log_density: Tensor
    precision: Tensor
    weights: Tensor


def _get_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def cholesky(covariance: Tensor, noise: Tensor) -> Tensor:
    """The lower factor with the noise added, without a gradient. Its diagonal is NaN on failure."""
    factor = covariance.detach().clone(memory_format=torch.contiguous_format)
    diagonal = _get_diagonal(factor).add_(noise.detach())
    info = factor.new_empty(factor.shape[:-2], dtype=torch.int32)
    # The transpose is in LAPACK's order, so it is factorised where it lies.
    transpose = factor.mT
    torch.linalg.cholesky_ex(transpose, upper=True, out=(transpose, info))
    diagonal.masked_fill_(info[..., None] > 0, math.nan)
    return factor


def definite_cholesky(covariance: Tensor) -> Tensor:
    """The differentiable lower factor of a posterior covariance (n, n).

    Near noise-free runs that is a small difference of large terms, which rounding can leave
    indefinite; the diagonal is then raised just past the most negative eigenvalue.
    """
    factor, info = torch.linalg.cholesky_ex(covariance)
    if not info:
        return factor
    values = torch.linalg.eigvalsh(covariance.detach())
    lift = 2 * values[0].abs() + 1e-13 * values[-1].abs() + 1e-100
    return torch.linalg.cholesky(covariance + torch.diag(lift.expand(len(values))))


def inverse_(factor: Tensor) -> Tensor:
    """K⁻¹ = L⁻ᵀL⁻¹ from its lower factor L, which it may overwrite.

    A single large one is built in place by blocks: matrix products use the cores better than
    LAPACK's routine does, and fresh pages of memory cost as much as the arithmetic. Takahashi's
    recurrence is faster still, but loses every digit on dense, noise-free designs.
    """
    size = factor.shape[-1]
    if size < _MIN_BLOCKED_SIZE or factor.shape[:-2].numel() > 1:
        return torch.cholesky_inverse(factor).mT
    width = _BLOCK_SIZE * (1 + size // 1000)
    blocks = [(start, min(start + width, size)) for start in range(0, size, width)]
    matrix = factor.view(size, size)
    for start, end in blocks:  # forward substitution turns each row of L into that of L⁻¹
        row = matrix.new_zeros(end - start, end)
        row.diagonal(start).fill_(1)
        for first in range(0, start, 2 * width):
            last = min(first + 2 * width, start)
            known = matrix[first:last, :last]
            row[:, :last].addmm_(matrix[start:end, first:last], known, alpha=-1)
        corner = matrix[start:end, start:end]
        matrix[start:end, :end] = torch.linalg.solve_triangular(corner, row, upper=False)
    for start, end in blocks:  # each overwrites rows of L⁻¹ that the later ones do not need
        row = matrix[start:, start:end].mT @ matrix[start:, :end]
        matrix[start:end, :end], matrix[:start, start:end] = row, row[:, :start].mT
    return factor


def _solve(factor: Tensor, vector: Tensor) -> Tensor:
    # Unlike cholesky_solve, two triangular solves do not copy the factor.
    half = torch.linalg.solve_triangular(factor, vector[..., None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]


def _compute_log_density(factor: Tensor, residual: Tensor, weights: Tensor) -> Tensor:
    terms = torch.addcmul(_get_diagonal(factor).log(), residual, weights, value=0.5)
    return -0.5 * math.log(2 * math.pi) * residual.shape[-1] - terms.sum(-1)


def log_density_value(covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
    """The log density alone, at a third of the cost, for a line search."""
    factor = cholesky(covariance, noise)
    return _compute_log_density(factor, residual, _solve(factor, residual))


def density_values(covariance: Tensor, noise: Tensor, residual: Tensor) -> Density:
    """`gaussian_density` without its gradient, for functions that derive their own."""
    factor = cholesky(covariance, noise)
    weights = _solve(factor, residual)
    return Density(_compute_log_density(factor, residual, weights), inverse_(factor), weights)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, covariance: Tensor, noise: Tensor, residual: Tensor
    ) -> tuple[Tensor, ...]:
        value, precision, weights = density_values(covariance, noise, residual)
        ctx.save_for_backward(precision, weights)
        ctx.mark_non_differentiable(precision, weights)
        ctx.set_materialize_grads(False)
        return value, precision, weights

    @staticmethod
    @first_order_only
    def backward(
        ctx: BackwardContext, upstream: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        precision, weights = ctx.saved_tensors
        negated_upstream = -upstream[..., None]
        residual_gradient = weights * negated_upstream
        covariance_gradient = precision * (0.5 * negated_upstream[..., None])
        covariance_gradient.addcmul_(
            residual_gradient[..., :, None], weights[..., None, :], value=-0.5
        )
        return covariance_gradient, _get_diagonal(covariance_gradient).clone(), residual_gradient


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
        factor = cholesky(covariance, noise)
        weights = _solve(factor, residual)
        ctx.save_for_backward(factor, weights)
        return weights

    @staticmethod
    @first_order_only
    def backward(ctx: BackwardContext, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor, weights = ctx.saved_tensors
        residual_gradient = _solve(factor, upstream)
        left = -residual_gradient
        return left[..., :, None] * weights[..., None, :], left * weights, residual_gradient


def gaussian_density(covariance: Tensor, noise: Tensor, residual: Tensor) -> Density:
    """The density of `residual` (..., n) under N(0, K), with K = `covariance` + diag(`noise`).

    With α = K⁻¹r, its gradient is ½(ααᵀ − K⁻¹) in K and −α in r, so nothing is differentiated
    through the Cholesky factor. It serves any kernel that autograd can differentiate.
    """
    return Density(*_LogDensity.apply(covariance, noise, residual))


def solve(covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
    """α = K⁻¹r, shape (..., n), differentiable at the cost of one more solve."""
    return _Solve.apply(covariance, noise, residual)
