"""Limits on a response, and the fraction of parts that meet them all."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.analysis.index_bands import Band, as_curve_model
from ridgeline.analysis.inputs import sample_inputs
from ridgeline.analysis.propagation import propagate_quantity
from ridgeline.analysis.quantity import (
    Output,
    Quantity,
    build_quantity,
    find_required_index,
    resample_for,
)
from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.progress import Callback
from ridgeline.core.protocol import Model
from ridgeline.core.threads import limit_threads_by_model


class Limit(NamedTuple):
    """A `quantity`, as `propagate` takes an output, that must hold at every point of a band."""

    quantity: Output
    minimum: float | None = None
    maximum: float | None = None
    start: float | None = None
    stop: float | None = None

    def __str__(self) -> str:
        sides = [
            f"{sign} {at:g}"
            for sign, at in ((">=", self.minimum), ("<=", self.maximum))
            if at is not None
        ]
        ends = [
            f" {word} {at:g}"
            for word, at in (("from", self.start), ("to", self.stop))
            if at is not None
        ]
        name = getattr(self.quantity, "__name__", self.quantity)
        return f"{name} {' and '.join(sides)}{''.join(ends)}"

    def _get_band(self, model: Model) -> Band | None:
        if isinstance(self.quantity, str) and model.source_model.view(self.quantity):
            return Band(as_curve_model(model), self.quantity, self.start, self.stop)
        return None

    def _get_output(self, model: Model) -> Output:
        if (self.start, self.stop) == (None, None):
            return self.quantity
        if not model.has_index or not isinstance(self.quantity, str):
            raise InputError(f"The limit {self} has a band, which needs a named curve.")
        ends = ("" if each is None else repr(float(each)) for each in (self.start, self.stop))
        return f"{self.quantity}@{':'.join(ends)}"

    def find_required_index(self, model: Model) -> np.ndarray:
        band = self._get_band(model)
        return band.refine_index() if band else find_required_index(model, self._get_output(model))

    def build_margin(self, model: Model) -> Callable[[Tensor], Tensor]:
        """Build the function from responses to the least margin `(n,)`, negative for a failure."""
        band = self._get_band(model)
        quantity = None if band else build_quantity(model, self._get_output(model))

        def compute_extreme(responses: Tensor, largest: bool) -> Tensor:
            if band is not None:
                return band.compute_extreme(responses, largest=largest)
            assert quantity is not None
            return (torch.amax if largest else torch.amin)(quantity(responses), 1)

        def compute_margin(responses: Tensor) -> Tensor:
            margins = []
            if self.minimum is not None:
                margins.append(compute_extreme(responses, False) - self.minimum)
            if self.maximum is not None:
                margins.append(self.maximum - compute_extreme(responses, True))
            return torch.stack(margins).amin(0)

        return compute_margin


class Specification:
    """Limits on a response, all of which a part must meet.

    Args:
        limits: Dicts or a DataFrame's rows. Each has a `quantity`, as `propagate` takes an output,
            and a `minimum`, a `maximum` or both. `start` and `stop` restrict it to a band of a
            curve.

    Raises:
        InputError: If there is no limit, or one has an unknown key, no bound or crossed bounds.
    """

    def __init__(self, limits: Iterable[Mapping[str, Any]] | pd.DataFrame) -> None:
        rows = limits.to_dict("records") if isinstance(limits, pd.DataFrame) else list(limits)
        if not rows or not all(
            isinstance(r, Mapping) and "quantity" in r and set(r) <= set(Limit._fields)
            for r in rows
        ):
            raise InputError(
                f"Give at least one limit, each with some of {format_items(Limit._fields)}."
            )
        self.limits = [Limit(**{k: v for k, v in row.items() if not pd.isna(v)}) for row in rows]
        for limit in self.limits:
            if (limit.minimum, limit.maximum) == (None, None):
                raise InputError(f"The limit on {limit.quantity!r} needs a minimum or a maximum.")
            if (
                limit.minimum is not None
                and limit.maximum is not None
                and limit.minimum > limit.maximum
            ):
                raise InputError(f"The limit {limit} has its minimum above its maximum.")

    def __repr__(self) -> str:
        return "\n".join(map(str, self.limits))

    def find_required_index(self, model: Model) -> np.ndarray:
        """Return the values of a curve's index at which the limits are evaluated."""
        return np.concatenate([limit.find_required_index(model) for limit in self.limits])

    def margins(self, model: Model) -> Callable[[Tensor], Tensor]:
        """Build the function from responses `(n, ...)` to each limit's least margin `(n, limits)`,
        divided by its standard deviation over the runs. A negative margin is a failure.
        """
        functions = [limit.build_margin(model) for limit in self.limits]

        def compute_margins(responses: Tensor) -> Tensor:
            return torch.stack([function(responses) for function in functions], 1)

        std = compute_margins(model.estimate(model.training_inputs[:200])).std(0).clamp_min(1e-100)
        return lambda responses: compute_margins(responses) / std.to(responses.device)


@dataclass(frozen=True)
class Yield:
    """The fraction of parts that meet every limit.

    Attributes:
        value: The yield, in [0, 1].
        low: The lower end of its interval, which allows for the surrogate's uncertainty.
        high: The upper end.
        failures: A row for each limit, with its failure `rate`, `low` and `high`.
        outside: The fraction of parts outside the runs' range.
        notes: The model's caveats.
    """

    value: float
    low: float
    high: float
    failures: pd.DataFrame
    outside: float
    notes: list[str]

    def __repr__(self) -> str:
        head = f"Yield {self.value:.2%} ({self.low:.2%} to {self.high:.2%}). Failures:"
        lines = [head, self.failures.to_string(float_format="{:.2%}".format)]
        lines += [f"{self.outside:.2%} of the parts lie outside the runs' range."] * (
            self.outside > 0
        )
        return "\n".join([*lines, *self.notes])


@limit_threads_by_model
def estimate_yield(
    model: Model,
    distribution: Data,
    specification: Specification,
    samples: int = 100_000,
    *,
    level: float = 0.95,
    seed: int = 0,
    callback: Callback | None = None,
) -> Yield:
    """Estimate the fraction of parts that meet `specification`, by Monte Carlo.

    Args:
        model: A fitted model with `D` inputs.
        distribution: The inputs' distribution, as `propagate` takes one.
        specification: The limits.
        samples: The number of parts to sample.
        level: The interval's probability, in (0, 1).
        seed: The seed of the random draws.
        callback: Called with a `Progress` as the work advances.

    Returns:
        The yield and each limit's failure rate, with intervals.

    Raises:
        InputError: If `distribution` or a limit does not match the model.
    """
    model = resample_for(model, specification)
    model = model.with_examples(partial(sample_inputs, distribution, model.inputs_))
    notes, margins = model.warn_about_removed_runs(), specification.margins(model)

    def prepend_minimum_margin(responses: Tensor) -> Tensor:
        limit_margins = margins(responses)
        return torch.cat([limit_margins.amin(1, keepdim=True), limit_margins], 1)

    names = ["least margin", *map(str, specification.limits)]
    quantity = Quantity(prepend_minimum_margin, names, (len(names),))
    propagation = propagate_quantity(model, quantity, distribution, samples, seed, callback)
    rates = np.c_[
        propagation.probability(below=0),
        *propagation.confidence("probability", below=0, level=level),
    ]
    failures = pd.DataFrame(rates[1:], [*map(str, specification.limits)], ["rate", "low", "high"])
    value, high, low = (1 - rates[0]).tolist()
    return Yield(value, low, high, failures.rename_axis("limit"), propagation.outside, notes)
