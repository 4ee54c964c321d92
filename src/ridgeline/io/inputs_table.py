"""The inputs table: each input's nominal value, scatter and bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import scipy.stats
import torch
from torch.distributions import LogNormal, Normal, Uniform

from ridgeline.core.arrays import Columns
from ridgeline.core.domain import InputDomain
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import convert_value, get_conversion, split_heading
from ridgeline.io.cells import match_column_name, match_column_pattern
from ridgeline.io.layout import read_unit
from ridgeline.io.parsing import Format, Line, read_form

if TYPE_CHECKING:
    from ridgeline.analysis.marginals import FrozenDistribution, MarginalLike

_HEADINGS = {
    "name": ("input", "parameter", "variable", "column", "pattern"),
    "nominal": ("nominal value", "mean", "value"),
    "distribution": ("dist", "type"),
    "tolerance": ("tol",),
    "std": ("sd", "sigma", "standard deviation", "std dev", "stdev"),
    "low": ("min", "minimum", "lower", "lower bound"),
    "high": ("max", "maximum", "upper", "upper bound"),
    "fixed": ("fixed value",),
}
_FLAGS = dict.fromkeys(("yes", "y", "true", "x"), True) | dict.fromkeys(("no", "n", "false"), False)
_SYNONYMS = {"gaussian": "normal", "gauss": "normal", "constant": "fixed", "rectangular": "uniform"}


def _create_tensor(*values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class InputRow:
    """One row in `unit`, with its tolerance and standard deviation made absolute."""

    line: Line
    name: str
    kind: str
    nominal: float | None
    tolerance: float | None
    std: float | None
    low: float | None
    high: float | None
    unit: str

    @classmethod
    def from_line(cls, line: Line, model_unit: str = "") -> "InputRow":
        """Read a row in `model_unit`, or if that is not known, in its first value's unit."""
        row_unit = read_unit(line.get_text("unit"))
        is_flag = line.get_text("fixed").casefold() in _FLAGS
        amounts = {
            key: line.read_amount(key)
            for key in ("nominal", "low", "high", *["fixed"] * (not is_flag))
        }
        has_scatter = any(map(line.read_amount, ("tolerance", "std")))
        # Beside a tolerance, "%" is the tolerance's unit, unless the input itself is in per cent.
        value_unit = "" if row_unit == "%" != model_unit and has_scatter else row_unit
        stated = [amount.unit for amount in amounts.values() if amount and amount.unit]
        unit = model_unit or value_unit or "".join(stated[:1])

        def read_value(heading: str) -> float | None:
            if (amount := amounts.get(heading)) is None:
                return None
            if amount.unit == "%" and "%" not in (model_unit, row_unit, line.units.get(heading)):
                raise line.build_error(f"{heading} is a percentage. Give it as a plain number.")
            source = amount.unit or value_unit or "".join(stated[:1])
            return convert_value(amount.value, source, unit, f"{line.location}: {heading}")

        nominal, low, high, fixed = map(read_value, ("nominal", "low", "high", "fixed"))
        kind = "".join(filter(str.isalpha, line.get_text("distribution").casefold()))
        is_fixed = fixed is not None or (is_flag and _FLAGS[line.get_text("fixed").casefold()])
        kind = "fixed" if is_fixed else _SYNONYMS.get(kind, kind)
        if kind not in ("", *_KINDS):
            raise line.build_error(
                f"{line.get_text('distribution')!r} is not one of {format_items(_KINDS)}."
            )
        if low is not None and high is not None:
            if low > high:
                raise line.build_error(f"low is {low:g}, which is above high, {high:g}.")
            nominal = (low + high) / 2 if nominal is None else nominal
        is_in_bounds = (
            fixed is not None and low is not None and high is not None and low <= fixed <= high
        )
        if (
            fixed in (0, 1)
            and nominal not in (None, fixed)
            and not is_in_bounds
            and not line.units.get("fixed")
        ):
            raise line.build_error(
                f"fixed is {fixed:g} and nominal is {nominal:g}, so it may be a value or a flag. "
                "Write yes or no for a flag, or give the value as nominal with distribution fixed."
            )
        nominal = nominal if fixed is None else fixed

        def read_absolute_amount(heading: str) -> float | None:
            amount = line.read_amount(heading)
            if amount is None or kind == "fixed":
                return None
            if nominal is None or amount.value < 0:
                raise line.build_error(
                    f"a {heading} needs a nominal value, and cannot be negative."
                )
            source = amount.unit or row_unit or "".join(stated[:1])
            if source == "%" and (amount.unit == "%" or unit != "%"):
                if amount.value and not nominal:
                    raise line.build_error("a percentage of a nominal value of 0 is no scatter.")
                return amount.value * abs(nominal) / 100
            if source and not unit:
                raise line.build_error(
                    f"{heading} is in {source}, and the nominal value has no unit. Give both one."
                )
            return amount.value * get_conversion(source, unit, f"{line.location}: {heading}")[0]

        tolerance, std = read_absolute_amount("tolerance"), read_absolute_amount("std")
        if tolerance is not None and std is not None:
            raise line.build_error("give a tolerance or a std, and not both.")
        return cls(line, line.get_text("name"), kind, nominal, tolerance, std, low, high, unit)

    @property
    def bounds(self) -> tuple[float, float] | None:
        """Where a design may put the input, if the row says."""
        if self.kind == "fixed" or self.low is None or self.high is None:
            return None
        return self.low, self.high

    def marginal(self) -> "MarginalLike":
        """The distribution, or the number that the input is fixed at."""
        kind = self.kind
        if 0 in (self.tolerance, self.std):
            kind = "fixed"
        elif not kind and self.tolerance is not None:
            raise self.line.build_error(
                "say whether its tolerance is of a normal or a uniform scatter."
            )
        elif not kind:
            bounded = (self.low, self.high) != (None, None)
            kind = "normal" if self.std else "uniform" if bounded else "fixed"
        return _KINDS[kind](self)

    def build_fixed(self) -> float:
        if self.nominal is None:
            raise self.line.build_error("it needs a nominal value, or low and high.")
        return self.nominal

    def _get_moments(self) -> tuple[float, float]:
        if (std := self.std or self.tolerance) is None:
            raise self.line.build_error("it needs a tolerance, which is one standard deviation.")
        return self.build_fixed(), std

    def _compute_support(self, per_std: float) -> tuple[float, float]:
        if half_width := per_std * self.std if self.std else self.tolerance:
            return self.build_fixed() - half_width, self.build_fixed() + half_width
        if self.bounds is None:
            raise self.line.build_error("it needs a tolerance, or both low and high.")
        return self.bounds

    def build_uniform(self) -> Uniform | float:
        low, high = self._compute_support(3**0.5)
        return Uniform(*_create_tensor(low, high)) if low < high else low

    def build_log_uniform(self) -> "FrozenDistribution":
        low, high = self._compute_support(3**0.5)
        if not 0 < low < high or self.std:
            raise self.line.build_error("it needs low and high, with 0 < low < high.")
        return scipy.stats.loguniform(low, high)

    def build_triangular(self) -> "FrozenDistribution":
        (low, high), peak = self._compute_support(6**0.5), self.build_fixed()
        if not low <= peak <= high or low == high:
            raise self.line.build_error("its nominal value must lie between low and high.")
        return scipy.stats.triang((peak - low) / (high - low), low, high - low)

    def build_normal(self) -> Normal:
        return Normal(*_create_tensor(*self._get_moments()))

    def build_truncated_normal(self) -> "FrozenDistribution":
        mean, std = self._get_moments()
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        if low == high or (self.low, self.high) == (None, None):
            raise self.line.build_error("it needs low or high to be truncated at, with low < high.")
        ends = (low - mean) / std, (high - mean) / std
        return scipy.stats.truncnorm(*ends, mean, std)

    def build_log_normal(self) -> LogNormal:
        mean, std = self._get_moments()
        if mean <= 0:
            raise self.line.build_error("a lognormal input needs a nominal value above 0.")
        variance = math.log1p((std / mean) ** 2)
        return LogNormal(*_create_tensor(math.log(mean) - variance / 2, variance**0.5))


_KINDS: dict[str, Callable[[InputRow], "MarginalLike"]] = {
    "normal": InputRow.build_normal,
    "uniform": InputRow.build_uniform,
    "triangular": InputRow.build_triangular,
    "lognormal": InputRow.build_log_normal,
    "loguniform": InputRow.build_log_uniform,
    "truncatednormal": InputRow.build_truncated_normal,
    "fixed": InputRow.build_fixed,
}


def _resolve_flags(lines: list[Line]) -> list[Line]:
    """Read a column "fixed" of ones and zeros as flags, if it has both and fills every row."""
    if {line.get_text("fixed") for line in lines} != {"0", "1"} or not all(
        line.get_text("nominal") for line in lines
    ):
        return lines
    words = {"0": "no", "1": "yes"}
    return [
        replace(line, cells={**line.cells, "fixed": words[line.get_text("fixed")]})
        for line in lines
    ]


def read_inputs(path: str | Path, inputs: Columns | None, options: Format) -> dict[str, InputRow]:
    """Read the row of each of a model's `inputs` that has one, or for None every row.

    A row that names an input wins over a pattern that fits it.
    """
    names = [] if inputs is None else list(inputs.names)
    lines = [
        line
        for line in read_form(path, _HEADINGS, options)
        if not line.get_text("name").startswith("#") or line.get_text("name") in names
    ]
    if not lines:
        raise InputError(f"{path} has no inputs under its headings.")
    if unnamed := [line for line in lines if not line.get_text("name")]:
        raise unnamed[0].build_error("it has no name.")
    if inputs is None:
        if patterns := [line for line in lines if "*" in line.get_text("name")]:
            raise patterns[0].build_error("a pattern needs a model whose inputs it can match.")
        names = list(dict.fromkeys(line.get_text("name") for line in lines))
        inputs = Columns(names, True)
    exact_matches: dict[str, list[Line]] = {}
    pattern_matches: dict[str, list[Line]] = {}
    for line in _resolve_flags(lines):
        named = match_column_name(names, text := line.get_text("name"))
        if not (matches := named or match_column_pattern(names, text)):
            raise line.build_error(f"{text!r} is not among the inputs {format_items(names)}.")
        if named and (unit := split_heading(text)[1]) and not line.get_text("unit"):
            line = replace(line, cells={**line.cells, "unit": unit})
        for name in matches:
            (exact_matches if named else pattern_matches).setdefault(name, []).append(line)
    rows = {}
    for name, (first, *others) in (pattern_matches | exact_matches).items():
        if others:
            raise others[0].build_error(f"{name!r} is described twice; see also {first.location}.")
        rows[name] = InputRow.from_line(first, inputs.get_unit(name))
    return {name: rows[name] for name in names if name in rows}


def inputs_template(x: pd.DataFrame) -> pd.DataFrame:
    """Describe the runs: uniform over each column's range, or fixed if it is constant.

    An input that is tied to others has no row, so that it follows them.
    """
    columns = Columns.of(x, "x")
    ties = InputDomain.from_runs(torch.from_numpy(x.to_numpy(float, copy=True)), columns.names).ties
    x = x.drop(columns=[x.columns[tie.index] for tie in ties if tie.sources])
    low, high = x.min().to_numpy(), x.max().to_numpy()
    table = pd.DataFrame(
        {
            "name": x.columns,
            "nominal": x.median().to_numpy(),
            "distribution": ["uniform" if is_varying else "fixed" for is_varying in high > low],
            "tolerance": "",
            "low": low,
            "high": high,
        }
    )
    units = [columns.get_unit(str(name)) for name in x.columns]
    return table.assign(unit=units) if any(units) else table
