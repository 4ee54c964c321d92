"""The covariance k₀ of the link function, which maps active variables to the output."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import NamedTuple, Protocol

import torch
from gpytorch.kernels import Kernel, RBFKernel, RQKernel
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.kernels.projected import log_scaled
from ridgeline.kernels.stationary import inverse_multiquadric, mean_gradient, squared_exponential
from ridgeline.numerics.lbfgs import Evaluation, minimize

# The length scale of the default link's heavy-tailed part, over that of its smooth part.
_TAIL_LENGTH = 2.0
# Wide enough that rounding in a nearly singular fit does not swamp the difference.
_DIFFERENCE_STEP = 1e-3
# Of each unconstrained parameter about its start. It holds those that have no prior of their own.
_WEAK_PRIOR_STD = 50.0


class LinkCovariance(NamedTuple):
    """s² k₀(a, b), shape (B, n, m), and a map from weights (B, m) to that mean's gradient in a."""

    matrix: Tensor
    gradient: Callable[[Tensor], Tensor]


class Link(Protocol):
    """A kernel as a function of batches: points (B, n, d), own parameters (B, p), log s² (B,)."""

    def initial(self, like: Tensor) -> Tensor:
        """Starting values (p,) of the kernel's own parameters."""

    def compute_log_prior(self, own: Tensor, *, with_jacobian: bool = False) -> Tensor | float:
        """Compute the log density `(B,)` of the priors that are registered on the kernel.

        `with_jacobian` makes it a density of `own`, the unconstrained values, for a sampler.
        """
        return 0.0

    def compute_prior_precision(self, like: Tensor) -> Tensor:
        """Compute those priors' curvature `(p,)` at `initial`; 0 for a parameter without one."""
        return torch.zeros_like(self.initial(like))

    def module(self, own: Tensor) -> Kernel:
        """The GPyTorch kernel with these parameters."""

    def parameters_of(self, kernel: Kernel, like: Tensor) -> Tensor:
        """The inverse of `module`."""

    def covariance(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> LinkCovariance:
        """Between each of a and each of b."""

    def variance(self, a: Tensor, own: Tensor, log_variance: Tensor) -> Tensor:
        """At each of a, shape (B, n)."""

    def terms(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> Iterator[Tensor]:
        """New matrices that add up to the covariance, one at a time."""
        yield self.covariance(a, b, own, log_variance).matrix

    def radial(self, own: Tensor) -> list[tuple[bool, float, Tensor | float]]:
        """Its terms, if each is a squared exponential (True) or an inverse multiquadric, with their
        lengths and log variances."""
        return []


class SmoothLink(Link):
    """The squared exponential, in closed form."""

    def initial(self, like: Tensor) -> Tensor:
        return like.new_zeros(0)

    def module(self, own: Tensor) -> Kernel:
        with own.device:
            kernel = RBFKernel().to(own)
        kernel.lengthscale = own.new_ones(1)
        return kernel

    def parameters_of(self, kernel: Kernel, like: Tensor) -> Tensor:
        return like.new_zeros(0)

    def covariance(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> LinkCovariance:
        matrix = squared_exponential(a, b, log_variance)
        return LinkCovariance(matrix, partial(mean_gradient, matrix, a, b))

    def variance(self, a: Tensor, own: Tensor, log_variance: Tensor) -> Tensor:
        return log_variance.exp()[:, None].expand(a.shape[:-1])

    def radial(self, own: Tensor) -> list[tuple[bool, float, Tensor | float]]:
        return [(True, 1.0, 0.0)]


class DefaultLink(Link):
    """A squared exponential plus a longer inverse multiquadric, in closed form.

    Alone, the first must shorten its length scale to turn a sharp corner, and then falls back to
    the mean just beyond the runs. Its own parameter is the log ratio of their variances.
    """

    def initial(self, like: Tensor) -> Tensor:
        return like.new_zeros(1)

    def module(self, own: Tensor) -> Kernel:
        with own.device:
            tail = log_scaled(RQKernel()).to(own)
        tail.base_kernel.lengthscale = own.new_full((1,), _TAIL_LENGTH)
        tail.base_kernel.alpha = own.new_full((1,), 0.5)
        tail.raw_outputscale.data.copy_(own[0])
        return SmoothLink().module(own) + tail

    def parameters_of(self, kernel: Kernel, like: Tensor) -> Tensor:
        return kernel.kernels[1].raw_outputscale.detach()[None]

    def terms(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> Iterator[Tensor]:
        yield squared_exponential(a, b, log_variance)
        yield inverse_multiquadric(a / _TAIL_LENGTH, b / _TAIL_LENGTH, log_variance + own[:, 0])

    def radial(self, own: Tensor) -> list[tuple[bool, float, Tensor | float]]:
        return [(True, 1.0, 0.0), (False, _TAIL_LENGTH, own[:, 0])]

    def covariance(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> LinkCovariance:
        smooth, tail = self.terms(a, b, own, log_variance)

        def gradient(weights: Tensor) -> Tensor:
            # The tail's slope is its cube times this, which is cheaper to apply to the weights.
            factor = torch.exp(-2 * (log_variance + own[:, 0]))[:, None] / _TAIL_LENGTH**2
            of_tail = mean_gradient(tail**3, a, b, factor * weights)
            return mean_gradient(smooth, a, b, weights) + of_tail

        return LinkCovariance(smooth + tail, gradient)

    def variance(self, a: Tensor, own: Tensor, log_variance: Tensor) -> Tensor:
        return (log_variance.exp()[:, None] * (1 + own.exp())).expand(a.shape[:-1])


class _Dense(torch.nn.Module):
    """Evaluates a kernel at once, while `functional_call` still has its parameters swapped."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, a: Tensor, b: Tensor, diag: bool) -> Tensor:
        return self.kernel(a, b, diag=diag).to_dense()


class _LogPrior(torch.nn.Module):
    """Sums a kernel's registered priors, as GPyTorch's own marginal likelihood does."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self) -> Tensor:
        priors = self.kernel.named_priors()
        return torch.stack(
            [prior.log_prob(get_value(module)).sum() for _, module, prior, get_value, _ in priors]
        ).sum()


class KernelLink(Link):
    """An arbitrary GPyTorch kernel. Its parameters are fitted with the others, under its priors."""

    def __init__(self, kernel: Kernel, like: Tensor) -> None:
        self._dense = _Dense(copy.deepcopy(kernel).to(like))
        self._shapes = {
            name: value.shape
            for name, value in self._dense.kernel.named_parameters()
            if value.requires_grad
        }
        self._dense.requires_grad_(False)
        self._start = self.parameters_of(self._dense.kernel, like)
        self._precision, self._log_prior = torch.zeros_like(self._start), None
        if len(self._start) and next(self._dense.kernel.named_priors(), None):
            self._log_prior = _LogPrior(self._dense.kernel)
            self._start_at_prior_mode()

    def _start_at_prior_mode(self) -> None:
        """A narrow prior that is far from the start would take up the fit's few steps."""
        start = self._start

        def compute_loss(own: Tensor) -> Tensor:
            return ((own - start) / _WEAK_PRIOR_STD).square().sum(-1) / 2 - self.compute_log_prior(
                own
            )

        def evaluate(own: Tensor, members: Tensor) -> Evaluation:
            with torch.enable_grad():
                loss = compute_loss(own := own.detach().requires_grad_())
                (gradient,) = torch.autograd.grad(loss.sum(), own)
            return Evaluation(
                loss.detach(), gradient, torch.clone, lambda step: step.abs().amax(-1) / 5
            )

        self._start = minimize(evaluate, start[None], evaluations=200, tolerance=1e-8)[0][0]
        steps = _DIFFERENCE_STEP * torch.eye(len(start), dtype=start.dtype, device=start.device)
        above, centre, below = (
            torch.as_tensor(self.compute_log_prior(self._start + sign * steps))
            for sign in (1, 0, -1)
        )
        self._precision = (
            ((2 * centre - above - below) / _DIFFERENCE_STEP**2).abs().nan_to_num(0, 0)
        )

    def compute_log_prior(self, own: Tensor, *, with_jacobian: bool = False) -> Tensor | float:
        if (log_prior := self._log_prior) is None:
            return 0.0
        values = [
            {f"kernel.{name}": value for name, value in self._unflatten_parameters(row).items()}
            for row in own
        ]
        total = torch.stack([torch.func.functional_call(log_prior, each) for each in values])
        if with_jacobian:
            slopes = self._constrain(own + _DIFFERENCE_STEP) - self._constrain(
                own - _DIFFERENCE_STEP
            )
            total = total + (slopes / (2 * _DIFFERENCE_STEP))[
                :, self._precision > 0
            ].abs().log().sum(1)
        return total

    def _constrain(self, own: Tensor) -> Tensor:
        def constrain(name: str, raw: Tensor) -> Tensor:
            constraint = self._dense.kernel.constraint_for_parameter_name(name)
            return (raw if constraint is None else constraint.transform(raw)).flatten()

        return torch.stack(
            [
                torch.cat([*starmap(constrain, self._unflatten_parameters(row).items())])
                for row in own
            ]
        )

    def compute_prior_precision(self, like: Tensor) -> Tensor:
        return self._precision

    def _unflatten_parameters(self, own: Tensor) -> dict[str, Tensor]:
        parts = own.split([shape.numel() for shape in self._shapes.values()]) if len(own) else ()
        pairs = zip(self._shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in pairs}

    def _evaluate(self, a: Tensor, b: Tensor, own: Tensor, diag: bool) -> Tensor:
        def member(a: Tensor, b: Tensor, own: Tensor) -> Tensor:
            swapped = {
                f"kernel.{name}": value for name, value in self._unflatten_parameters(own).items()
            }
            return torch.func.functional_call(self._dense, swapped, (a, b, diag))

        return torch.stack([member(*each) for each in zip(a, b, own, strict=True)])

    def initial(self, like: Tensor) -> Tensor:
        return self._start

    def module(self, own: Tensor) -> Kernel:
        kernel = copy.deepcopy(self._dense.kernel)
        for name, value in self._unflatten_parameters(own).items():
            kernel.get_parameter(name).data.copy_(value)
        return kernel

    def parameters_of(self, kernel: Kernel, like: Tensor) -> Tensor:
        values = (kernel.get_parameter(name).detach().flatten() for name in self._shapes)
        return torch.cat([like.new_zeros(0), *values])

    def covariance(self, a: Tensor, b: Tensor, own: Tensor, log_variance: Tensor) -> LinkCovariance:
        def matrix(points: Tensor) -> Tensor:
            return log_variance.exp()[:, None, None] * self._evaluate(points, b, own, diag=False)

        def gradient(weights: Tensor) -> Tensor:
            # Differences, because the fit differentiates this again and the second derivatives
            # of GPyTorch's Matérn kernels are wrong or missing.
            steps = _DIFFERENCE_STEP * torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
            changes = [(matrix(a + h) - matrix(a - h)) @ weights[..., None] for h in steps]
            return torch.cat(changes, -1) / (2 * _DIFFERENCE_STEP)

        return LinkCovariance(matrix(a), gradient)

    def variance(self, a: Tensor, own: Tensor, log_variance: Tensor) -> Tensor:
        return log_variance.exp()[:, None] * self._evaluate(a, a, own, diag=True)


def link_for(
    kernel: Kernel | None, like: Tensor, default: Callable[[], Link] = DefaultLink
) -> Link:
    """The link for a user's kernel, or the default one."""
    if not isinstance(kernel, Kernel | None):
        raise InputError(f"kernel is {kernel!r}; it must be an instance of a GPyTorch kernel.")
    return default() if kernel is None else KernelLink(kernel, like)
