"""GPyTorch kernels that act on a linear map of their inputs."""

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from linear_operator import LinearOperator
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.core.randomness import create_generator
from ridgeline.kernels.stationary import squared_exponential
from ridgeline.numerics.manifolds import geoopt, orthonormalise


def logarithmic() -> GreaterThan:
    """A constraint under which a positive parameter's raw value is its logarithm."""
    return GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log)


def log_scaled(kernel: Kernel) -> ScaleKernel:
    return ScaleKernel(kernel, outputscale_constraint=logarithmic())


def is_plain_rbf(kernel: Kernel) -> bool:
    """Whether the closed form of the squared exponential can stand in for the kernel."""
    return type(kernel) is RBFKernel and kernel.active_dims is None


def _evaluate_mapped_kernel(
    base: Kernel, matrix: Tensor, x1: Tensor, x2: Tensor, diag: bool, **params: object
) -> Tensor | LinearOperator:
    closed_form = is_plain_rbf(base) and not diag
    if closed_form:
        matrix = matrix / base.lengthscale
    z1 = x1 @ matrix
    z2 = z1 if x2 is x1 else x2 @ matrix
    if not closed_form:
        return base(z1, z2, diag=diag, **params)
    centre = z1.detach().mean(-2, keepdim=True)  # far from the origin, distances lose digits
    centred = z1 - centre
    return squared_exponential(centred, centred if z2 is z1 else z2 - centre, z1.new_zeros(()))


class ProjectedKernel(Kernel):
    """k(x, x′) = k₀(Wᵀx, Wᵀx′), for any GPyTorch kernel k₀ and orthonormal W `(D, d)`.

    W is `projection`, a geoopt parameter on the Stiefel manifold: geoopt's optimisers keep it
    there. A Euclidean optimiser, such as BoTorch's, may move it off: the kernel then uses its
    orthonormal factor, and `eval()` stores that.

    Args:
        base_kernel: The kernel k₀.
        input_dim: The number of inputs D.
        active_dim: The dimension d of the subspace.
        projection: The initial W, of shape `(..., D, d)`. None samples one uniformly for each
            member of the base kernel's batch.
        seed: The random seed of that sample.

    Raises:
        InputError: If `active_dim` is not in `[1, D]`, or `projection` has another shape or columns
            that are not orthonormal.
    """

    def __init__(
        self,
        base_kernel: Kernel,
        input_dim: int,
        active_dim: int,
        *,
        projection: Tensor | None = None,
        seed: int = 0,
    ) -> None:
        if not 1 <= active_dim <= input_dim:
            raise InputError(f"active_dim is {active_dim}; it must be from 1 to {input_dim}.")
        if projection is None:
            shape = (*base_kernel.batch_shape, input_dim, active_dim)
            generator = create_generator(seed)
            draw = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            projection = orthonormalise(draw)[0]
        if projection.shape[-2:] != (input_dim, active_dim):
            raise InputError(f"projection must have shape (..., {input_dim}, {active_dim}).")
        # Unlike the canonical metric, the Euclidean one solves no D × D system at each step.
        manifold = geoopt.EuclideanStiefel()
        if not manifold.check_point_on_manifold(projection):
            raise InputError("projection must have orthonormal columns.")
        super().__init__(batch_shape=projection.shape[:-2])
        self.base_kernel = base_kernel
        self.projection = geoopt.ManifoldParameter(
            projection.detach().clone(memory_format=torch.contiguous_format), manifold=manifold
        )

    def compute_projection(self) -> Tensor:
        """Compute W: the Q of `projection`'s QR factorisation, which on the manifold is itself."""
        matrix = self.projection.as_subclass(Tensor)
        if not self.projection.requires_grad:
            return matrix
        factor = torch.linalg.cholesky_ex(matrix.mT @ matrix, upper=True).L
        return torch.linalg.solve_triangular(factor, matrix, upper=True, left=False)

    def train(self, mode: bool = True) -> "ProjectedKernel":
        """Set the training mode. Evaluation mode stores the orthonormal W in `projection`."""
        if not mode:
            self.projection.data.copy_(self.compute_projection().detach())
        return super().train(mode)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object
    ) -> Tensor | LinearOperator:
        """Compute the covariance `(..., n, m)` of `x1` `(..., n, D)` and `x2` `(..., m, D)`."""
        return _evaluate_mapped_kernel(
            self.base_kernel, self.compute_projection().to(x1.dtype), x1, x2, diag, **params
        )


class MetricKernel(Kernel):
    """k(z, z′) = k₀(Mᵀz, Mᵀz′) for a square M: length scales that need not follow the axes."""

    def __init__(self, base_kernel: Kernel, metric: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.metric = torch.nn.Parameter(metric)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object
    ) -> Tensor | LinearOperator:
        return _evaluate_mapped_kernel(self.base_kernel, self.metric, x1, x2, diag, **params)
