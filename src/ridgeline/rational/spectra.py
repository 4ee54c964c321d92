"""Spectra as users give them: their layout, frequencies and weights."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.core.arrays import Array, Data
from ridgeline.core.errors import InputError

MAX_PORTS, MAX_FREQUENCIES = 64, 200_000


def numbers(data: Data, what: str, *, real: bool = False) -> Tensor:
    """A tensor of the data, without a copy where it is one already."""
    if not isinstance(data, Tensor):
        try:
            array = np.ma.filled(data, np.nan) if np.ma.isMA(data) else np.asarray(data)
            array = array if array.dtype.kind in "biufc" else array.astype(complex)
        except (TypeError, ValueError) as error:
            raise InputError(f"{what} must be an array of numbers.") from error
        data = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if real and data.is_complex():
        raise InputError(f"{what} must be real.")
    return data.double() if real else data


def frequencies(hz: Data) -> Tensor:
    """(F,), in hertz."""
    values = numbers(getattr(hz, "f", hz), "hz", real=True)
    if values.ndim > 1:
        raise InputError(f"hz has shape {tuple(values.shape)}; give one list of frequencies.")
    if not values.isfinite().all():
        raise InputError(f"hz[{int((~values.isfinite()).int().argmax())}] is not a finite number.")
    return values.reshape(-1)


@dataclass(frozen=True)
class Layout:
    """Which of (F,), (B, F), (F, P, P) and (B, F, P, P) was given, and whether as a tensor."""

    batched: bool
    matrix: bool
    tensors: bool

    @classmethod
    def of(cls, shape: torch.Size, count: int, tensors: bool) -> "Layout":
        layout = cls(len(shape) in (2, 4), len(shape) > 2, tensors)
        square = not layout.matrix or shape[-1] == shape[-2]
        if not 1 <= len(shape) <= 4 or not square or shape[int(layout.batched)] != count:
            raise InputError(
                f"s has shape {tuple(shape)}. For {count} frequencies it must be ({count},), "
                f"(B, {count}), ({count}, P, P) or (B, {count}, P, P)."
            )
        if 0 in shape or (layout.matrix and shape[-1] > MAX_PORTS):
            raise InputError(f"s has shape {tuple(shape)}; give spectra of 1 to {MAX_PORTS} ports.")
        return layout

    def full(self, values: Tensor) -> Tensor:
        """As (B, F, P, P)."""
        values = values if self.batched else values[None]
        return values if self.matrix else values[..., None, None]

    def members(self, values: Tensor) -> Array:
        """Values (B, …) as the user's kind of array, without B if there was none."""
        values = values if self.batched else values[0]
        return values if self.tensors else values.detach().cpu().resolve_conj().numpy().copy()[()]

    def entries(self, values: Tensor) -> Array:
        """The same for values (B, …, P, P)."""
        return self.members(values if self.matrix else values[..., 0, 0])

    def weights(self, given: ArrayLike | None, shape: torch.Size) -> Tensor | None:
        """(B or 1, F, P or 1, P or 1), from one for each frequency or from the shape of s."""
        if given is None:
            return None
        weights = numbers(given, "weights", real=True).detach()
        if not (weights.isfinite() & (weights >= 0)).all():
            raise InputError("weights must be finite and not negative.")
        count, weight_shape = shape[int(self.batched)], weights.shape
        if weight_shape == (count,) or (self.batched and weight_shape == shape[:2]):
            return weights.reshape(-1, count, 1, 1)
        if weight_shape == shape or (self.batched and weight_shape == shape[1:]):
            return self.full(weights if weight_shape == shape else weights[None])
        raise InputError(
            f"weights has shape {tuple(weight_shape)}; give ({count},), or the shape of s, "
            f"{tuple(shape)}."
        )
