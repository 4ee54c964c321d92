"""The part of the input space that the runs say anything about.

An input that is constant in the runs, or is a function of other inputs there, has no effect that
the runs could separate. A prediction that changes it would be arbitrary, however narrow its
interval, so it is refused.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from ridgeline.core.arrays import varies
from ridgeline.core.errors import InputError, format_items


@dataclass(frozen=True)
class DomainConfig:
    """Thresholds of `InputDomain`. Residuals are relative to the input's median deviation.

    Attributes:
        pair_residual: The largest residual of a linear tie between two inputs. It admits a column
            that was rounded to three digits.
        relation_residual: The same for a tie to several inputs, which admits five digits.
        false_tie_probability: The accepted probability of a chance tie among independent inputs.
        rounding: The relative change that is not a change; float32 rounds by a tenth of this.
        sample_size: The number of runs in which ties are searched for. All runs must confirm one.
    """

    pair_residual: float = 2e-2
    relation_residual: float = 1e-3
    false_tie_probability: float = 1e-6
    rounding: float = 1e-6
    sample_size: int = 4096


_CONFIG = DomainConfig()


@dataclass(frozen=True)
class LinearTie:
    """`x[index] = x[sources] @ weights + offset`, within `tolerance`. A constant has no sources."""

    index: int
    sources: list[int]
    weights: Tensor
    offset: float
    tolerance: float

    def evaluate(self, inputs: Tensor) -> Tensor:
        return inputs[:, self.sources] @ self.weights.to(inputs) + self.offset

    def detect_violations(self, inputs: Tensor) -> Tensor:
        return (inputs[:, self.index] - self.evaluate(inputs)).abs() > self.tolerance


@dataclass(frozen=True)
class MonotoneTie:
    """`x[index]` rises or falls with its one source, through `values` at the rising `knots`."""

    index: int
    sources: list[int]
    knots: Tensor
    values: Tensor

    def _locate(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        source = inputs[:, self.sources[0]].contiguous()
        knots, values = self.knots.to(inputs), self.values.to(inputs)
        right = torch.searchsorted(knots, source.detach()).clamp(1, len(knots) - 1)
        fraction = (source - knots[right - 1]) / (knots[right] - knots[right - 1])
        return values[right - 1], values[right], fraction

    def evaluate(self, inputs: Tensor) -> Tensor:
        left, right, fraction = self._locate(inputs)
        return left.lerp(right, fraction)

    def detect_violations(self, inputs: Tensor) -> Tensor:
        """A value must lie between those of the neighbouring runs, or beyond the last run's."""
        left, right, fraction = self._locate(inputs)
        position = (inputs[:, self.index] - left) / (right - left)
        is_before, is_after = fraction < 0, fraction > 1
        lowest = torch.where(is_before, -torch.inf, is_after.to(position))
        highest = torch.where(is_after, torch.inf, (~is_before).to(position))
        return (position < lowest - 0.01) | (position > highest + 0.01)


type Tie = LinearTie | MonotoneTie


def _fit_linear_tie(
    runs: Tensor, index: int, sources: list[int], max_residual: float
) -> LinearTie | None:
    """Fit input `index` to the inputs `sources`, or return None if the residual is too large."""
    columns = runs[:, [index, *sources]]
    scale, centre = torch.std_mean(columns, 0)
    scores = (columns - centre) / scale
    weights = torch.linalg.lstsq(scores[:, 1:], scores[:, :1], driver="gelsd").solution[:, 0]
    is_used = (weights.abs() > _CONFIG.relation_residual).tolist()
    if not all(is_used):
        used = list(compress(sources, is_used))
        return _fit_linear_tie(runs, index, used, max_residual) if used else None
    weights = weights * scale[0] / scale[1:]
    offsets = columns[:, 0] - columns[:, 1:] @ weights
    residual = float((offsets - offsets.mean()).abs().max())
    # Not the standard deviation: two long tails that share their largest run would resemble a tie.
    deviations = (columns[:, 0] - columns[:, 0].median()).abs()
    deviation = float(deviations[deviations > 0].median())
    if residual > max_residual * deviation:
        return None
    tolerance = max(4 * residual, _CONFIG.relation_residual * deviation)
    return LinearTie(index, sources, weights, float(offsets.mean()), tolerance)


def _fit_monotone_tie(runs: Tensor, index: int, source: int) -> MonotoneTie | None:
    knots, values = runs[:, [source, index]].unique(dim=0).mT.contiguous()
    is_monotone = (knots.diff() > 0).all() and (
        (values.diff() > 0).all() or (values.diff() < 0).all()
    )
    return MonotoneTie(index, [source], knots, values) if is_monotone else None


def _standardize(values: Tensor) -> Tensor:
    """Centre the columns, and scale them to unit norm."""
    centred = values - values.mean(0)
    centred = centred / centred.abs().amax(0).clamp_min(1e-300)
    return torch.nn.functional.normalize(centred, dim=0)


def _find_ties(runs: Tensor, varying: list[int]) -> Iterator[Tie]:
    """Tie each of the `varying` inputs to earlier ones, where the runs show a relation."""
    sample = runs[:: 1 + len(runs) // _CONFIG.sample_size, varying].unique(dim=0)
    run_count, input_count = sample.shape
    if run_count < 3:
        return
    chance = _CONFIG.false_tie_probability / input_count**2
    pair_residual = min(_CONFIG.pair_residual, chance ** (1 / (run_count - 2)))
    columns = sample.mT.contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    scores, ranks = _standardize(sample), _standardize(ranks.mT.to(sample))
    is_linear = (scores.mT @ scores).abs() > 1 - max(pair_residual**2, 1e-12)
    is_monotone = (ranks.mT @ ranks).abs() > 1 - 1e-12
    has_chance_orders = math.lgamma(run_count + 1) < -math.log(chance)
    tied: set[int] = set()
    for later, earlier in (is_linear | is_monotone).tril(-1).nonzero().tolist():
        if later in tied or earlier in tied:
            continue
        index, source = varying[later], varying[earlier]
        tie: Tie | None = _fit_linear_tie(runs, index, [source], pair_residual)
        if tie is None and not has_chance_orders:
            tie = _fit_monotone_tie(runs, index, source)
        if tie is not None:
            tied.add(later)
            yield tie

    # With too few runs every input is a combination of the others, which is no relation.
    free = [position for position in range(input_count) if position not in tied]
    if len(free) < 3 or run_count < len(free) + 3:
        return
    residuals = torch.linalg.qr(scores[:, free], mode="r").R.diagonal().abs().tolist()
    sources: list[int] = []
    for position, residual in zip(free, residuals, strict=True):
        tie = None
        if sources and residual < _CONFIG.relation_residual:
            tie = _fit_linear_tie(runs, varying[position], sources[:], _CONFIG.relation_residual)
        if tie is None:
            sources.append(varying[position])
        else:
            yield tie


@dataclass(frozen=True)
class InputDomain:
    """The range of each input in the runs, and the `ties` that hold in all of them."""

    names: Sequence[str]
    low: Tensor
    high: Tensor
    ties: Sequence[Tie]

    @classmethod
    def from_runs(cls, runs: Tensor, names: Sequence[str]) -> "InputDomain":
        """Find the domain of the inputs `runs`, of shape `(n, D)`."""
        runs = runs.detach().cpu()
        low, high = runs.aminmax(dim=0)
        is_varying = varies(runs)
        ties: list[Tie] = [
            LinearTie(index, [], low[:0], value, _CONFIG.rounding * abs(value))
            for index, value in enumerate(low.tolist())
            if not is_varying[index]
        ]
        if is_varying.sum() > 1:
            ties += _find_ties(runs, is_varying.nonzero()[:, 0].tolist())
        # A source precedes its dependent input, so this order resolves chains of ties.
        return cls(names, low, high, sorted(ties, key=lambda tie: tie.index))

    @property
    def dependent_names(self) -> list[str]:
        """The inputs that are constant or tied."""
        return [self.names[tie.index] for tie in self.ties]

    def describe_tie(self, tie: Tie) -> str:
        """Describe a tie in a clause, such as "'b' is tied to 'a'"."""
        if not tie.sources:
            return f"{self.names[tie.index]!r} is {float(self.low[tie.index]):.10g}"
        sources = format_items(self.names[source] for source in tie.sources)
        return f"{self.names[tie.index]!r} is tied to {sources}"

    def apply_ties(self, inputs: Tensor, names: Collection[str] | None = None) -> Tensor:
        """Set the dependent inputs `names`, by default all, in `inputs` of shape `(n, D)`."""
        for tie in self.ties:
            if names is None or self.names[tie.index] in names:
                column = torch.tensor([tie.index], device=inputs.device)
                inputs = inputs.index_copy(1, column, tie.evaluate(inputs)[:, None])
        return inputs

    def validate_inputs(self, inputs: Tensor) -> None:
        """Raise `InputError` if a row of `inputs`, of shape `(n, D)`, breaks a tie."""
        inputs = inputs.detach()
        for tie in self.ties:
            if (is_violation := tie.detect_violations(inputs)).any():
                row, name = inputs[is_violation][:1], self.names[tie.index]
                raise InputError(
                    f"Input {self.describe_tie(tie)} in every run, so its own effect is unknown: "
                    f"expected {name} = {float(tie.evaluate(row)):.7g}, got "
                    f"{float(row[0, tie.index]):.7g}. Add runs that vary it, or exclude it from "
                    "the inputs."
                )

    def detect_extrapolation(self, inputs: Tensor) -> Tensor:
        """Find the entries of `inputs`, of shape `(n, D)`, outside the range of the runs."""
        return detect_out_of_range(inputs, self.low, self.high)


def detect_out_of_range(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Find the `values` outside `[low, high]` by more than float32 rounds."""
    low, high = low.to(values.device), high.to(values.device)
    margin = torch.where(high > low, high - low, high.abs()) * _CONFIG.rounding
    return (values < low - margin) | (values > high + margin)
