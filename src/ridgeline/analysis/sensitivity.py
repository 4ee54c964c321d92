"""Which inputs matter: Sobol indices and activity scores.

Indices are by pick-freeze on two samples A and B: Saltelli's estimator (2010) for the first order
and Jansen's for the total. Correlated inputs are redrawn from their conditional distributions, as
Kucherenko, Tarantola and Annoni (2012) define it. Activity is Constantine and Diaz's (2017).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.analysis.design import sobol_scores
from ridgeline.analysis.inputs import Copula, complete_marginals, copula_for, sample_inputs
from ridgeline.analysis.marginals import empirical
from ridgeline.analysis.quantity import Output, build_quantity, resample_for
from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, format_items, validate_integer, validate_probability
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.protocol import Model
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.core.threads import limit_threads_by_model

MEASURES = ("first_order", "total", "activity")
MAX_VALUES = 10**8
_EVALUATION_COUNT, _DRAW_EVALUATION_COUNT, _DRAW_COUNT = 2**20, 2**14, 200
_DIFFERENCE_STEP = 1e-3  # of the differences, in standard deviations
_CHUNK_ENTRIES, _POOLED_VALUES = 2**21, 64

type Measure = pd.Series | pd.DataFrame  # (D,) for one output, and otherwise (D, P)


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Sobol indices and activity scores.

    Each measure is a Series `(D,)` by input, or a DataFrame `(D, P)` with a column for each output.
    For a linear function of independent inputs the three measures agree.

    Attributes:
        inputs: The inputs' names.
        names: The outputs' names, or `["pooled"]`.
        outside: The fraction of samples with an input outside the runs' range.
        samples: The number of base samples.
        notes: Warnings about removed runs and tied inputs.
    """

    inputs: list[str]
    names: list[str]
    outside: float
    samples: int
    notes: list[str]
    _values: np.ndarray  # (3, D, P)
    _replicates: np.ndarray  # (draws, 3, D, P)

    @property
    def first_order(self) -> Measure:
        """The fraction of the variance that knowing the input would remove."""
        return self._label_values(self._values[0])

    @property
    def total(self) -> Measure:
        """The fraction of the variance that would remain if all other inputs were known."""
        return self._label_values(self._values[1])

    @property
    def activity(self) -> Measure:
        """The mean squared derivative, for an input and output of unit variance."""
        return self._label_values(self._values[2])

    def confidence(self, measure: str, *, level: float = 0.95) -> tuple[Measure, Measure]:
        """Compute `(low, high)`, allowing for the surrogate's uncertainty and the sampling error.

        Args:
            measure: "first_order", "total" or "activity".
            level: The interval's probability, in (0, 1).

        Raises:
            InputError: If `measure` is unknown.
        """
        if measure not in MEASURES:
            raise InputError(f"The measure is {measure!r}; use one of {format_items(MEASURES)}.")
        _, low, high = self._compute_bounds(level)[:, MEASURES.index(measure)]
        return self._label_values(low), self._label_values(high)

    def table(self, *, level: float = 0.95) -> pd.DataFrame:
        """Tabulate every measure and its interval, by output and input, the largest total first.

        Returns:
            A DataFrame of shape `(P * D, 9)`.
        """
        values = self._compute_bounds(level).transpose(3, 2, 1, 0).reshape(len(self.names), -1, 9)
        columns = [measure + end for measure in MEASURES for end in ("", "_low", "_high")]
        parts = [pd.DataFrame(each, self.inputs, columns) for each in values]
        parts = [part.sort_values("total", ascending=False, kind="stable") for part in parts]
        return pd.concat(parts, keys=self.names, names=["output", "input"])

    def __repr__(self) -> str:
        leading = self.table()[list(MEASURES)].groupby("output", sort=False).head(8)
        text = leading.to_string(float_format="{:.3f}".format, max_rows=32)
        return "\n".join(
            [f"Sensitivity to {len(self.inputs)} inputs; the largest:", text, *self.notes]
        )

    def _compute_bounds(self, level: float) -> np.ndarray:
        tail, value = (1 - validate_probability(level, "level")) / 2, self._values
        low, high = np.quantile(self._replicates, [tail, 1 - tail], axis=0)
        return np.stack([value, np.minimum(low, value), np.maximum(high, value)])

    def _label_values(self, values: np.ndarray) -> Measure:
        return pd.DataFrame(values, self.inputs, self.names, copy=True).squeeze("columns")


class _PickFreeze:
    """For each row: A, B, A with each input redrawn, A with each perturbed, then linked inputs."""

    def __init__(self, copula: Copula, count: int, seed: int) -> None:
        scores = sobol_scores(count, 2 * len(copula.correlation), seed)
        self._copula = copula
        self._a, self._b = (copula.correlated(scores[:, k::2]) for k in (0, 1))
        self.base = copula.values(self._a)
        # Given the others, a score keeps its conditional mean and takes B's deviation from it.
        precision = torch.linalg.inv(copula.correlation)
        redrawn = self._a + (self._b - self._a) @ precision / precision.diagonal()
        self._others, self._redrawn = copula.values(self._b), copula.values(redrawn)
        self.size = self.base.shape[1]
        self.width = 2 + 2 * self.size + len(copula.linked)
        self._steps = _DIFFERENCE_STEP * (self.base - self.base[0]).std(0)

    def points(self, rows: slice) -> Tensor:
        """(rows × width, D)."""
        points = self.base[rows, None].repeat(1, self.width, 1)
        second, redrawn, perturbed, linked = points[:, 1:].split(self._block_sizes[1:], 1)
        second[:, 0] = self._others[rows]
        redrawn.diagonal(dim1=1, dim2=2).copy_(self._redrawn[rows])
        perturbed.diagonal(dim1=1, dim2=2).add_(self._steps)
        # B's input, with the others following it as A's would.
        if linked_indices := self._copula.linked:
            change = (self._b - self._a)[rows][:, linked_indices, None] * self._copula.correlation[
                linked_indices
            ]
            scores = (self._a[rows, None] + change).flatten(0, 1)
            linked.copy_(self._copula.values(scores).reshape(linked.shape))
        return points.flatten(0, 1)

    @property
    def _block_sizes(self) -> list[int]:
        return [1, 1, self.size, self.size, self.width - 2 - 2 * self.size]

    def evaluate(
        self, function: Callable[[Tensor], Tensor], count: int, callback: Callback | None = None
    ) -> Tensor:
        """A function's values (n, …) at the first `count` rows, as (count, width, …)."""
        step, parts = max(1, _CHUNK_ENTRIES // (self.width * self.size)), []
        for first in range(0, count, step):
            values = function(self.points(slice(first, min(first + step, count)))).cpu()
            parts.append(values.unflatten(0, (-1, self.width)))
            if callback is not None:
                callback(Progress("sensitivity", math.nan, min(1, (first + step) / count)))
        return torch.cat(parts)

    def measures(self, values: Tensor, active_dim: int | None) -> tuple[Tensor, Tensor]:
        """Each measure (3, D, P) and its standard error, from values (rows, width, P)."""
        centred = values - values[0, 0]
        centred = centred - centred[:, :2].mean((0, 1))
        std = centred[:, :2].square().mean((0, 1)).sqrt()
        a, b, redrawn, perturbed, linked = (centred / std).nan_to_num(0).split(self._block_sizes, 1)
        shared = redrawn.clone()
        shared[:, self._copula.linked] = linked
        gradients = (perturbed - a) / _DIFFERENCE_STEP
        if active_dim is not None:
            by_output = gradients.movedim(-1, 0)
            leading = torch.linalg.svd(by_output, full_matrices=False).Vh[:, :active_dim]
            gradients = (by_output @ leading.mT @ leading).movedim(0, -1)
        terms = torch.stack([b * (shared - a), 0.5 * (redrawn - a) ** 2, gradients**2], 1)
        estimates = terms.mean(0)
        # Each is a ratio to the variance, which the same rows estimate.
        influence = terms - estimates * (0.5 * (a**2 + b**2))[:, None]
        return estimates, influence.std(0) / len(values) ** 0.5


@torch.no_grad()
@limit_threads_by_model
def sensitivity(
    model: Model,
    distribution: Data = None,
    samples: int | None = None,
    *,
    output: Output = None,
    active_dim: int | None = None,
    pooled: bool | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Sensitivity:
    """Rank the inputs by their effect on the noise-free response.

    Args:
        model: A fitted model with `D` inputs.
        distribution: As in `propagate`, but not samples. By default the inputs are independent, and
            each is distributed as in the runs.
        samples: The number of base samples. Each costs 2·D + 2 evaluations; the default comes to
            about a million in all.
        output: As in `propagate`.
        active_dim: The number of leading directions that activity counts; by default all.
        pooled: Whether to give one set of indices, the values' own weighted by their variances. It
            is the default for whole curves and spectra, of which it takes about 64 values.
        seed: The seed of the random draws.
        callback: Called with a `Progress` as the work advances.

    Returns:
        The first-order and total Sobol indices and the activity scores, with intervals.

    Raises:
        InputError: If `distribution` does not give each input's marginal, or `output` is unknown.
    """
    model = resample_for(model, output)
    if distribution is not None:
        model = model.with_examples(partial(sample_inputs, distribution, model.inputs_))
    quantity, runs, domain = build_quantity(model, output), model.training_inputs, model.domain
    notes = model.warn_about_removed_runs()
    points = len(getattr(model.source_model, "index_", ()))
    if pooled := (points > 0 and quantity.shape[:1] == (points,)) if pooled is None else pooled:
        quantity = quantity.thinned(_POOLED_VALUES)
    size, outputs = runs.shape[1], len(quantity.names)
    distribution, omitted = complete_marginals(distribution, domain)
    if distribution is None:
        omitted = domain.dependent_names
        copula = Copula(empirical(runs.cpu()), torch.eye(size, dtype=runs.dtype, device="cpu"))
    else:
        copula = copula_for(distribution, model.inputs_, "Sensitivity")
    width = 2 + 2 * size + len(copula.linked)
    max_samples = MAX_VALUES // (width * max(outputs, 2))
    if samples is None:
        samples = 2 ** int(
            math.log2(
                max(
                    16,
                    min(
                        max(512, _EVALUATION_COUNT // width // (16 if points else 1)),
                        2**15,
                        max_samples // 8,
                    ),
                )
            )
        )
    samples = validate_integer(samples, "The number of samples", minimum=16, maximum=max_samples)
    active_dim = (
        None if active_dim is None else validate_integer(active_dim, "active_dim", maximum=size)
    )
    responses = model.estimate(runs[:1]).numel()
    pick_freeze, device = _PickFreeze(copula, samples, seed), model.device_
    base = domain.apply_ties(pick_freeze.base, omitted)
    domain.validate_inputs(base)
    notes += [
        f"Input {domain.describe_tie(tie)} in every run, so its effect is counted there."
        for tie in domain.ties
        if tie.sources
    ]

    def compute_estimates(x: Tensor) -> Tensor:
        parts = domain.apply_ties(x).to(device).split(max(1, _CHUNK_ENTRIES // responses))
        return torch.cat([quantity(model.estimate(part)) for part in parts])

    def compute_draws(x: Tensor) -> Tensor:
        parts = (
            domain.apply_ties(x)
            .to(device)
            .split(max(1, _CHUNK_ENTRIES // responses // _DRAW_COUNT))
        )
        return torch.cat([quantity.of_draws(functions(part)).movedim(0, 1) for part in parts])

    values = pick_freeze.evaluate(compute_estimates, samples, callback)
    estimates, errors = pick_freeze.measures(values, active_dim)

    draw_sample_count = min(
        samples, max(16, _DRAW_EVALUATION_COUNT // width // max(1, outputs // 8, points // 4))
    )
    functions = model.sample(_DRAW_COUNT, seed=seed)
    draws = pick_freeze.evaluate(compute_draws, draw_sample_count)
    shifts = torch.stack([pick_freeze.measures(draw, active_dim)[0] for draw in draws.unbind(2)])
    shifts -= pick_freeze.measures(values[:draw_sample_count], active_dim)[0]
    replicates = (
        estimates
        + shifts
        + errors * sample_standard_normal(create_generator(seed), estimates, _DRAW_COUNT, 1, 1, 1)
    )

    if pooled:
        variance_fractions = torch.nn.functional.normalize(
            values[:, :2].var((0, 1)), p=1, dim=0, eps=1e-300
        )
        estimates, replicates = (
            estimates @ variance_fractions[:, None],
            replicates @ variance_fractions[:, None],
        )
    upper_bounds = estimates.new_tensor([1, 1, math.inf])[:, None, None]
    return Sensitivity(
        list(model.inputs_.names),
        ["pooled"] if pooled else quantity.names,
        float(domain.detect_extrapolation(base).any(1).double().mean()),
        samples,
        notes,
        *(part.clamp_min(0).minimum(upper_bounds).numpy() for part in (estimates, replicates)),
    )
