"""The statistics of propagated samples, each with an interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ridgeline.analysis.densities import smoothed_histogram
from ridgeline.core.errors import InputError, format_items, validate_integer, validate_probability

QUANTILES = (0.01, 0.05, 0.5, 0.95, 0.99)

type Statistic = np.ndarray | np.float64  # of the shape of one response; a scalar for one output


class Subset(NamedTuple):
    """m of the samples (m, P), their values (draws, m, P) under the posterior, and weights (m,)."""

    estimates: np.ndarray
    draws: np.ndarray
    weights: np.ndarray

    def shifts(self, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """How far (draws, P) each posterior function moves a statistic of values (…, m, P)."""
        return statistic(self.draws) - statistic(self.estimates)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ values

    def variance(self, values: np.ndarray) -> np.ndarray:
        return self.mean((values - self.mean(values)[..., None, :]) ** 2)

    def quantile(self, values: np.ndarray, probability: float) -> np.ndarray:
        """Averaged over nearby levels, so that the gaps between m values add little noise."""
        order = values.argsort(-2)
        half_width = 0.2 * min(probability, 1 - probability)
        cumulative_weights = (
            (self.weights[order].cumsum(-2) - probability) / (2 * half_width) + 0.5
        ).clip(0, 1)
        return (
            np.diff(cumulative_weights, axis=-2, prepend=0) * np.take_along_axis(values, order, -2)
        ).sum(-2)


class _Estimate(NamedTuple):
    value: np.ndarray  # (P,)
    replicates: np.ndarray  # (draws, P): what it may truly be


@dataclass(frozen=True, eq=False)
class Propagation:
    """The distribution of the response under the inputs' scatter.

    Statistics have the shape of one response. `samples` and their statistics are of the surrogate's
    best estimate, without noise. `confidence` bounds each statistic, allowing for the surrogate's
    uncertainty and for the finite number of samples.

    Attributes:
        samples: The responses, of shape `(n, ...)`.
        names: The names of the `P` values of one flattened response.
        outside: The fraction of samples with an input outside the runs' range.
        outside_by_input: That fraction for each input, of shape `(D,)`.
        subset: The weighted samples at which posterior functions were drawn.
        seed: The seed of the samples and of the intervals.
        notes: The model's caveats.
    """

    samples: np.ndarray
    names: list[str]
    outside: float
    outside_by_input: pd.Series
    subset: Subset
    seed: int
    notes: list[str]

    @property
    def mean(self) -> Statistic:
        """The mean of the samples."""
        return self._reshape_as_response(self._flat_samples.mean(0))

    @property
    def variance(self) -> Statistic:
        """The unbiased variance of the samples."""
        return self._reshape_as_response(self._variances)

    @property
    def std(self) -> Statistic:
        """The standard deviation that the inputs' scatter causes."""
        return self.variance**0.5

    @property
    def surrogate_std(self) -> Statistic:
        """The surrogate's own standard deviation, as a root mean square over the samples."""
        return self._reshape_as_response(self.subset.mean(self.subset.draws.var(0)) ** 0.5)

    @property
    def total_std(self) -> Statistic:
        """The root sum of squares of `std` and `surrogate_std`."""
        return np.hypot(self.std, self.surrogate_std)

    @overload
    def quantile(self, probability: float) -> Statistic: ...

    @overload
    def quantile(self, probability: Sequence[float] | np.ndarray) -> np.ndarray: ...

    def quantile(self, probability: float | Sequence[float] | np.ndarray) -> Statistic:
        """Compute the quantile of the samples at `probability`; several give a leading axis.

        Raises:
            InputError: If a probability is not in (0, 1).
        """
        levels = np.vectorize(validate_probability, otypes=[float])(probability, "The probability")
        quantiles = self._map_columns(
            lambda column: np.quantile(column, levels.ravel()), levels.size
        )
        return quantiles.reshape(levels.shape + self.samples.shape[1:])[()]

    def interval(self, level: float = 0.95) -> tuple[Statistic, Statistic]:
        """Compute the central range `(low, high)` with the fraction `level` of the samples."""
        low, high = self.quantile([0.5 - validate_probability(level, "level") / 2, 0.5 + level / 2])
        return low, high

    def probability(
        self, *, above: ArrayLike | None = None, below: ArrayLike | None = None
    ) -> Statistic:
        """Compute the fraction of samples above one limit, below another, or between both.

        Args:
            above: The lower limit, as one number or one for each output.
            below: The upper limit, likewise.

        Raises:
            InputError: If there is no limit, or `above` is not less than `below`.
        """
        return self._reshape_as_response(
            self._build_indicator(above, below)(self._flat_samples).mean(0)
        )

    def confidence(
        self, statistic: str, *arguments: float, level: float = 0.95, **limits: ArrayLike | None
    ) -> tuple[Statistic, Statistic]:
        """Compute `(low, high)` for "mean", "variance", "std", "quantile" or "probability".

        Args:
            statistic: The statistic's name.
            *arguments: The probability of a quantile, as in `confidence("quantile", 0.99)`.
            level: The interval's probability, in (0, 1).
            **limits: The `above` and `below` of a probability.

        Raises:
            InputError: If `statistic` is unknown.
        """
        _, low, high = self._compute_bounds(statistic, level, *arguments, **limits)
        return self._reshape_as_response(low), self._reshape_as_response(high)

    def density(self, output: str | None = None, points: int = 256) -> tuple[np.ndarray, ...]:
        """Estimate one output's probability density, as a grid and the values on it.

        Args:
            output: One of `names`, or None if there is only one.
            points: The length of the grid and of the values.
        """
        return smoothed_histogram(
            self._select_columns(output), validate_integer(points, "points", maximum=10**6)
        )

    def joint_density(self, first: str, second: str, points: int = 128) -> tuple[np.ndarray, ...]:
        """Estimate two outputs' density, as a grid for each and values indexed [first, second].

        Returns:
            Arrays of shapes `(points,)`, `(points,)` and `(points, points)`.
        """
        return smoothed_histogram(
            self._select_columns(first, second), validate_integer(points, "points", maximum=2048)
        )

    def table(
        self,
        *,
        quantiles: Sequence[float] = QUANTILES,
        above: ArrayLike | None = None,
        below: ArrayLike | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Tabulate each output and statistic in a row, with its `value`, `low` and `high`.

        Args:
            quantiles: The probabilities of the quantiles to include.
            above: A limit whose exceedance probability to include: one number, or one for each
                output, where NaN means none.
            below: Likewise, for the probability of lying below it.
            level: The interval's probability, in (0, 1).
        """
        rows = {name: self._compute_bounds(name, level) for name in ("mean", "variance", "std")}
        rows |= {f"quantile_{p}": self._compute_bounds("quantile", level, p) for p in quantiles}
        for side, limit in (("above", above), ("below", below)):
            if limit is not None:
                bounds = self._compute_bounds("probability", level, **{side: limit})
                rows[f"probability_{side}"] = np.where(
                    np.isnan(self._broadcast_limit(limit)), np.nan, bounds
                )
        index = pd.MultiIndex.from_product([self.names, rows], names=["output", "statistic"])
        values = np.stack(list(rows.values())).transpose(2, 0, 1).reshape(-1, 3)
        return pd.DataFrame(values, index, ["value", "low", "high"]).dropna()

    def __repr__(self) -> str:
        columns = {name: np.ravel(getattr(self, name)) for name in ("mean", "std", "surrogate_std")}
        table = pd.DataFrame(columns, self.names).to_string(
            float_format="{:.5g}".format, max_rows=12
        )
        head = (
            f"Propagation of {len(self.samples):,} samples, {self.outside:.1%} of them outside the "
            "runs' range:"
        )
        return "\n".join([head, table, *self.notes])

    @property
    def _flat_samples(self) -> np.ndarray:
        return self.samples.reshape(len(self.samples), -1)

    @cached_property
    def _variances(self) -> np.ndarray:
        return np.array([column.var(ddof=1) for column in self._flat_samples.T])

    def _map_columns(self, function: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
        """(size, P), copied into place, since small results would pin the heap."""
        return np.fromiter(map(function, self._flat_samples.T), (float, (size,)), len(self.names)).T

    def _reshape_as_response(self, values: np.ndarray) -> Statistic:
        return values.reshape(self.samples.shape[1:]).copy()[()]

    def _select_columns(self, *outputs: str | None) -> np.ndarray:
        if outputs == (None,) and len(self.names) == 1:
            return self._flat_samples
        if not all(output in self.names for output in outputs):
            raise InputError(
                f"Choose among {format_items(self.names)}, not {format_items(outputs)}."
            )
        return self._flat_samples[:, [self.names.index(str(output)) for output in outputs]]

    def _broadcast_limit(self, limit: ArrayLike) -> np.ndarray:
        try:
            return np.broadcast_to(np.asarray(limit, float), self.samples.shape[1:] or 1).ravel()
        except (TypeError, ValueError) as error:
            raise InputError(f"The limit is {limit!r}; give a number, or one each.") from error

    def _build_indicator(
        self, above: ArrayLike | None, below: ArrayLike | None
    ) -> Callable[[np.ndarray], np.ndarray]:
        if above is None and below is None:
            raise InputError("Give a limit, with above= or below=.")
        low = self._broadcast_limit(-math.inf if above is None else above)
        high = self._broadcast_limit(math.inf if below is None else below)
        if (low >= high).any():
            raise InputError("With both limits, `above` must be the lower: it is a share between.")
        return lambda values: (values > low) & (values < high)

    def _compute_bounds(
        self, statistic: str, level: float, *arguments: float, **limits: ArrayLike | None
    ) -> np.ndarray:
        """The value, low and high (3, P)."""
        if statistic == "std":
            return self._compute_bounds("variance", level) ** 0.5
        estimators: dict[str, Callable[..., _Estimate]] = {
            "mean": self._estimate_mean,
            "variance": self._estimate_variance,
            "quantile": self._estimate_quantile,
            "probability": self._estimate_probability,
        }
        if statistic not in estimators:
            raise InputError(
                f"The statistic is {statistic!r}; use {format_items([*estimators, 'std'])}."
            )
        tail, generator = (
            (1 - validate_probability(level, "level")) / 2,
            np.random.default_rng(self.seed),
        )
        value, replicates = estimators[statistic](generator, *arguments, **limits)
        low, high = np.quantile(replicates, [tail, 1 - tail], axis=0)
        # Posterior functions are rougher than their mean, so their spreads may all exceed its.
        return np.stack([value, np.minimum(low, value), np.maximum(high, value)])

    def _sample_monte_carlo_errors(
        self, generator: np.random.Generator, variance: np.ndarray
    ) -> np.ndarray:
        """Monte Carlo errors (draws, P) of the mean of terms with this variance."""
        scores = generator.standard_normal((len(self.subset.draws), 1))
        return scores * np.sqrt(variance / len(self.samples))

    def _estimate_mean(self, generator: np.random.Generator) -> _Estimate:
        value, shifts = self._flat_samples.mean(0), self.subset.shifts(self.subset.mean)
        return _Estimate(
            value, value + shifts + self._sample_monte_carlo_errors(generator, self._variances)
        )

    def _estimate_variance(self, generator: np.random.Generator) -> _Estimate:
        value, shifts = self._variances, self.subset.shifts(self.subset.variance)
        scales = np.where(value > 0, value, 1)  # fourth powers of 1e-100 would vanish
        pairs = zip(self._flat_samples.T, scales, strict=True)
        term_variances = np.array(
            [((column - column.mean()) ** 2 / scale).var() for column, scale in pairs]
        )
        return _Estimate(
            value,
            (
                value + shifts + scales * self._sample_monte_carlo_errors(generator, term_variances)
            ).clip(0),
        )

    def _estimate_quantile(self, generator: np.random.Generator, probability: float) -> _Estimate:
        probability, count = validate_probability(probability, "The probability"), len(self.samples)
        levels = generator.beta(
            count * probability, count * (1 - probability), len(self.subset.draws)
        )
        positions, ranks = (count - 1) * np.r_[probability, levels], np.arange(count)
        quantiles = self._map_columns(
            lambda c: np.interp(positions, ranks, np.sort(c)), len(positions)
        )
        shifts = self.subset.shifts(lambda values: self.subset.quantile(values, probability))
        return _Estimate(quantiles[0], quantiles[1:] + shifts)

    def _estimate_probability(
        self,
        generator: np.random.Generator,
        above: ArrayLike | None = None,
        below: ArrayLike | None = None,
    ) -> _Estimate:
        event, count = self._build_indicator(above, below), len(self.samples)
        value = event(self._flat_samples).mean(0)
        shifted = (value + self.subset.shifts(lambda v: self.subset.mean(event(v)))).clip(0, 1)
        return _Estimate(value, generator.beta(count * shifted + 0.5, count * (1 - shifted) + 0.5))
