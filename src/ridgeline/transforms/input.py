"""The input transform."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.core.arrays import varies


@dataclass(frozen=True)
class Scaling:
    """Standardises the inputs that vary, and drops the others."""

    kept: Tensor
    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Scaling":
        kept = varies(x)
        # Sorted, so that not even the rounding depends on the order of the runs.
        spread, centre = torch.std_mean(x[:, kept].sort(0).values, 0, correction=0)
        return cls(kept, centre, spread)

    def __call__(self, x: Tensor) -> Tensor:
        return (x[:, self.kept] - self.centre) / self.spread

    def restored(self, directions: Tensor) -> Tensor:
        """Directions with a row of zeros for each dropped input."""
        full = directions.new_zeros(len(self.kept), directions.shape[1])
        full[self.kept] = directions
        return full
