"""Hand-derived gradients that are of the first order only."""

from collections.abc import Callable
from functools import wraps
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx


class BackwardContext(Protocol):
    """The attributes that autograd adds to a `FunctionCtx` before it calls `backward`."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


def first_order_only[**P, R](backward: Callable[P, R]) -> Callable[P, R]:
    """Make a `backward` method raise if its result is to be differentiated again.

    PyTorch's `once_differentiable` raises only where the upstream gradient needs a gradient of its
    own. Otherwise the second derivative silently lacks this function's part.
    """

    @wraps(backward)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "This result has first derivatives only, so create_graph=True is not supported. "
                "Take finite differences of its gradient instead."
            )
        return backward(*arguments, **options)

    return run


class _FirstOrderIdentity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: FunctionCtx, upstream: Tensor) -> Tensor:
        return upstream


def restrict_to_first_order(values: Tensor) -> Tensor:
    """Return `values`, through which a second derivative raises."""
    return _FirstOrderIdentity.apply(values)
