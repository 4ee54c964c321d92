"""A user's kernel in a model file, which can hold its parameters but not its code."""

import copy
from typing import TypedDict

import gpytorch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel
from torch import Tensor

from ridgeline.core.errors import ModelFileError

_BUILTIN_KERNELS = {kernel.__name__: kernel for kernel in (RBFKernel, MaternKernel, RQKernel)}


class KernelDescription(TypedDict):
    """The structure of a kernel, as JSON."""

    outline: list[list[str | float | None]]  # for each module: its path, class name and `nu`
    frozen: list[str]  # the parameters that are not trained
    ard_num_dims: int | None


def describe_kernel(
    kernel: gpytorch.kernels.Kernel | None,
) -> tuple[KernelDescription | None, dict[str, Tensor]]:
    """Return a kernel's description and state, to rebuild a built-in one or verify another."""
    if kernel is None:
        return None, {}
    outline: list[list[str | float | None]] = [
        [name, type(part).__name__, getattr(part, "nu", None)]
        for name, part in kernel.named_modules()
    ]
    frozen = [name for name, value in kernel.named_parameters() if not value.requires_grad]
    description = KernelDescription(
        outline=outline, frozen=frozen, ard_num_dims=kernel.ard_num_dims
    )
    return description, dict(kernel.state_dict())


def restore_kernel(
    description: KernelDescription | None,
    state: dict[str, Tensor],
    given: gpytorch.kernels.Kernel | None,
) -> gpytorch.kernels.Kernel | None:
    """Restore the kernel that a model was fitted with, from `given` or a built-in class."""
    if description is None:
        if given is not None:
            raise ModelFileError("This model was fitted with the default kernel; do not give one.")
        return None
    _, name, nu = description["outline"][0]
    kernel = copy.deepcopy(given)
    if kernel is None and name in _BUILTIN_KERNELS:
        kernel = _BUILTIN_KERNELS[name](
            ard_num_dims=description["ard_num_dims"], **({"nu": nu} if nu else {})
        )
    actual, shapes = describe_kernel(kernel)
    if (
        kernel is None
        or actual is None
        or actual["outline"] != description["outline"]
        or {k: v.shape for k, v in shapes.items()} != {k: v.shape for k, v in state.items()}
    ):
        raise ModelFileError(
            f"This model was fitted with its own {name}, and files hold no code. Give the same "
            "kernel again: ridgeline.load(path, kernel=...), or the fit's model settings."
        )
    kernel.double().load_state_dict(state)
    for parameter, value in kernel.named_parameters():
        value.requires_grad_(parameter not in description["frozen"])
    return kernel
