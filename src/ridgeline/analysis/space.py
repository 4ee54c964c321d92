"""The inputs that a search may move, within bounds, and those that follow them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.analysis.design import sobol_scores
from ridgeline.analysis.inputs import find_position
from ridgeline.core.arrays import Data, Grid, convert_to_input_type
from ridgeline.core.errors import InputError, format_items, validate_positive
from ridgeline.core.protocol import Model

type Steps = float | Mapping[str, float | None] | Mapping[int, float | None] | None


def _read_bounds(bounds: Data, names: Sequence[str], runs: Tensor) -> tuple[Tensor, Tensor]:
    limits = torch.stack(runs.aminmax(dim=0), 1)
    if isinstance(bounds, pd.DataFrame):
        bounds = dict(zip(bounds.index, bounds.to_numpy(), strict=True))
    if isinstance(bounds, Mapping):
        for key, pair in bounds.items():
            if np.shape(pair) not in ((), (2,)):
                raise InputError(f"The bounds of {key!r} must be (low, high), or a number.")
            limits[find_position(key, names, "bounds")] = torch.as_tensor(pair, dtype=runs.dtype)
    elif bounds is not None:
        if tuple(np.shape(bounds)) != (len(names), 2):
            raise InputError(
                f"bounds has shape {tuple(np.shape(bounds))}; give (low, high) for each of the "
                f"inputs {format_items(names)}."
            )
        limits = (
            bounds.to(runs) if torch.is_tensor(bounds) else runs.new_tensor(np.array(bounds, float))
        )
    is_valid = (limits.isfinite().all(1) & (limits[:, 0] <= limits[:, 1])).tolist()
    if invalid_names := [name for name, valid in zip(names, is_valid, strict=True) if not valid]:
        raise InputError(
            f"The bounds of {format_items(invalid_names)} are missing, crossed or not finite."
        )
    return limits[:, 0], limits[:, 1]


def sample_bounds(bounds: Data, names: Sequence[str], count: int) -> Tensor:
    """Sample about `count` points `(·, D)` within `bounds`, which must cover every input."""
    unknown = torch.full((1, len(names)), torch.nan, dtype=torch.float64, device="cpu")
    low, high = _read_bounds(bounds, names, unknown)
    fractions = torch.special.ndtr(sobol_scores(count, len(names), 0))
    return torch.cat([low.lerp(high, fractions), low[None], high[None]])


class Space:
    """Points u in [-1, 1] for each free input. An input that the runs tie to others stays tied.

    `steps` rounds inputs, by name or all alike, and `allowed` maps inputs (n, D) to booleans.
    """

    def __init__(
        self,
        model: Model,
        bounds: Data,
        steps: Steps = None,
        allowed: Callable[[Tensor], ArrayLike] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"The model is {type(model).__name__}; give a fitted surrogate.")
        runs, self.names, self._allowed = model.training_inputs, list(model.inputs_.names), allowed
        self.low, self.high = _read_bounds(bounds, self.names, runs)
        self._given, self._named = bounds, model.inputs_.named and not torch.is_tensor(bounds)
        self._domain = domain = model.domain
        is_free, self._bounded = self.low < self.high, list[int]()
        for tie in domain.ties:
            is_free[index := tie.index] = False
            if not tie.sources:
                points = runs[:1].repeat(2, 1)
                points[:, index] = torch.stack([self.low[index], self.high[index]])
                domain.validate_inputs(points)
            elif self.low[index] == self.high[index] and is_free[tie.sources].any():
                raise InputError(
                    f"Input {domain.describe_tie(tie)} in every run, so it cannot be fixed alone. "
                    "Fix those inputs instead."
                )
            elif len(tie.sources) > 1 or (self.low[index], self.high[index]) != tuple(
                runs[:, index].aminmax()
            ):
                self._bounded.append(index)
        self.free = is_free.nonzero()[:, 0]
        if not len(self.free):
            raise InputError("The bounds leave no input free to move.")
        self._steps = torch.zeros_like(self.low)
        for key, step in (
            steps if isinstance(steps, Mapping) else dict.fromkeys(self.names, steps)
        ).items():
            if step is not None:
                self._steps[find_position(key, self.names, "steps")] = validate_positive(
                    step, "A step"
                )

    @property
    def restricted(self) -> bool:
        return self._allowed is not None or bool(self._bounded)

    @property
    def constraint_names(self) -> list[str]:
        """The columns of `compute_violations`."""
        return [f"the bounds of {self.names[index]}" for index in self._bounded]

    def compute_violations(self, x: Tensor) -> Tensor:
        """Compute how far `(n, k)` the tied inputs lie beyond their own bounds, in their ranges."""
        excess = (self.low - x).maximum(x - self.high)[:, self._bounded]
        return excess / (self._domain.high - self._domain.low).to(x)[self._bounded] - 1e-6

    def inputs(self, u: Tensor) -> Tensor:
        fractions = u.new_zeros(len(u), len(self.names)).index_copy(1, self.free, (u + 1) / 2)
        return self._domain.apply_ties(self.low.lerp(self.high, fractions))

    def unit(self, x: Tensor) -> Tensor:
        return (2 * (x - self.low) / (self.high - self.low) - 1)[:, self.free]

    def spread(self, count: int, seed: int) -> Tensor:
        return 2 * torch.special.ndtr(sobol_scores(count, len(self.free), seed)).to(self.low) - 1

    def rounded(self, x: Tensor) -> Tensor:
        """To whole steps within the bounds."""
        steps, is_discrete = self._steps, (self._steps > 0) & (self.low < self.high)
        first, last = (self.low / steps - 1e-9).ceil(), (self.high / steps + 1e-9).floor()
        if (is_discrete & (first > last)).any():
            raise InputError("A step is so large that no multiple of it lies within the bounds.")
        # Dividing gives 0.3 where multiplying by 0.1 gives 0.30000000000000004.
        return self._domain.apply_ties(
            torch.where(is_discrete, (x / steps).round().clamp(first, last) / (1 / steps), x)
        )

    def allows(self, x: Tensor) -> Tensor:
        is_allowed = torch.ones_like(x[:, 0]) if self._allowed is None else self._allowed(x)
        is_within_bounds = (self.compute_violations(x) <= 0).all(1)
        return torch.as_tensor(is_allowed, device=x.device).bool() & is_within_bounds

    def result(self, x: Tensor) -> Grid:
        """A tensor for a tensor of bounds, a DataFrame for named inputs, and else an array."""
        return (
            pd.DataFrame(convert_to_input_type(x, None), columns=self.names)
            if self._named
            else convert_to_input_type(x, self._given)
        )
