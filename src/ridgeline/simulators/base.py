"""What the built-in simulators share."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from ridgeline.core.arrays import Array, Columns, Data, as_grid, convert_to_input_type


class Simulator(ABC):
    """A batched function of named inputs. Each is a frozen dataclass, so its repr identifies it.

    It computes on the device of a tensor that it is given, and otherwise on the CPU.
    """

    batch_size: ClassVar[int] = 1000

    @property
    @abstractmethod
    def input_names(self) -> list[str]: ...

    @property
    def output_names(self) -> list[str]:
        """The names of the `P` real output columns."""
        return ["y"]

    @property
    def distribution(self) -> Distribution:
        """The distribution from which its study samples the `D` inputs."""
        return Normal(torch.zeros(len(self.input_names), dtype=torch.float64, device="cpu"), 1.0)

    @abstractmethod
    def _outputs(self, x: Tensor) -> Tensor: ...

    def tabulated(self, outputs: Array) -> Array:
        """Convert outputs `(n, ...)` to real columns under `output_names`."""
        return outputs

    def _batches(self, x: Data) -> list[Tensor]:
        device = x.device if isinstance(x, Tensor) else torch.device("cpu")
        columns = Columns(self.input_names, named=True)
        return list(columns.chunks(as_grid(x, "x"), self.batch_size, device, "simulator"))

    def __call__(self, x: Data) -> Array:
        """Compute outputs `(n,)`, or `(n, P)` if there are several, for inputs `(n, D)`."""
        return convert_to_input_type(
            torch.cat([self._outputs(batch) for batch in self._batches(x)]), x
        )


class SimulatorWithGradient(Simulator):
    """A simulator of one output that also knows its gradient."""

    @abstractmethod
    def _value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]: ...

    def _outputs(self, x: Tensor) -> Tensor:
        return self._value_and_gradient(x)[0]

    def value_and_gradient(self, x: Data) -> tuple[Array, Array]:
        """Compute outputs `(n,)` and their gradients `(n, D)`, for inputs `(n, D)`."""
        values, gradients = zip(*map(self._value_and_gradient, self._batches(x)), strict=True)
        return convert_to_input_type(torch.cat(values), x), convert_to_input_type(
            torch.cat(gradients), x
        )
