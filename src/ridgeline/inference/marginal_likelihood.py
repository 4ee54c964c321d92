"""The exact marginal likelihood of a GPyTorch model."""

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ridgeline.kernels.projected import ProjectedKernel, is_plain_rbf
from ridgeline.kernels.stationary import compute_weighted_differences, squared_exponential_values
from ridgeline.numerics.autograd import BackwardContext, first_order_only
from ridgeline.numerics.gaussian import density_values, gaussian_density


class _RidgeDensity(torch.autograd.Function):
    """The density under s² exp(−½‖Aᵀx − Aᵀx′‖²), with the kernel's gradient fused into it.

    That gradient is formed in the memory of K⁻¹, and by symmetry pulled back to A only once.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: Tensor,
        directions: Tensor,
        signal: Tensor,
        noise: Tensor,
        residual: Tensor,
    ) -> Tensor:
        z = x @ directions
        z -= z.mean(-2, keepdim=True)
        covariance = squared_exponential_values(z, z, signal.log())
        value, excess, weights = density_values(covariance, noise, residual)
        excess.addcmul_(weights[..., :, None], weights[..., None, :], value=-1)  # K⁻¹ − ααᵀ
        noise_gradient = 0.5 * excess.diagonal(dim1=-2, dim2=-1)
        z_gradient, sums = compute_weighted_differences(excess.mul_(covariance), z, z)
        ctx.save_for_backward(
            x.mT @ z_gradient, 0.5 * sums.sum((-2, -1)) / signal, noise_gradient, weights
        )
        return value

    @staticmethod
    @first_order_only
    def backward(ctx: BackwardContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        direction_gradient, signal_gradient, noise_gradient, residual_gradient = ctx.saved_tensors
        scale = -upstream
        column = scale[..., None]
        return (
            None,
            direction_gradient * column[..., None],
            signal_gradient * scale,
            noise_gradient * column,
            residual_gradient * column,
        )


def ridge_log_density(
    x: Tensor, directions: Tensor, signal: Tensor, noise: Tensor, residual: Tensor
) -> Tensor:
    """The log density of `residual` (..., n) under a squared-exponential GP on x @ `directions`.

    `directions` (..., D, d) is the projection over the length scales, and `signal` (...) and
    `noise` (..., 1) are variances. It is differentiable in everything but `x` (n, D).
    """
    if directions.shape[:-2] != residual.shape[:-1]:
        directions = directions.expand(*residual.shape[:-1], -1, -1)
    return _RidgeDensity.apply(x, directions, signal, noise, residual)


def _is_projected_rbf(covariance: object) -> bool:
    """Whether this is a scaled, projected RBF kernel on fixed inputs."""
    if not isinstance(covariance, LazyEvaluatedKernelTensor):
        return False
    scale = covariance.kernel
    return (
        type(scale) is ScaleKernel
        and type(scale.base_kernel) is ProjectedKernel
        and is_plain_rbf(scale.base_kernel.base_kernel)
        and not covariance.x1.requires_grad
    )


def log_marginal_likelihood(model: gpytorch.models.ExactGP) -> Tensor:
    """Compute log p(y | x) of any single-task `ExactGP`, or batch of them, exactly at every n.

    Unlike GPyTorch's own it is not divided by n, and omits the parameters' priors.

    Args:
        model: The model, with its training data and a Gaussian likelihood.

    Returns:
        The log likelihood, in the model's batch shape. It has first derivatives only, and is NaN
            where the covariance is not positive definite.
    """
    prior = model.forward(*model.train_inputs)
    covariance, noise = prior.lazy_covariance_matrix, model.likelihood.noise
    residual = model.train_targets - prior.mean
    if noise.ndim > 1 or len(covariance.shape) > 2:  # a batch of models may share its targets
        residual = residual.expand(
            torch.broadcast_shapes(residual.shape, noise.shape, covariance.shape[:-1])
        )
    if _is_projected_rbf(covariance):
        projected, x = covariance.kernel.base_kernel, covariance.x1
        directions = projected.compute_projection().to(x.dtype) / projected.base_kernel.lengthscale
        return ridge_log_density(x, directions, covariance.kernel.outputscale, noise, residual)
    dense = covariance.to_dense().expand(*residual.shape, -1)
    return gaussian_density(dense, noise, residual).log_density
