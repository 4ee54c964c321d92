"""The unknown parameters, as functions of standard normal scores."""

__lazy_modules__ = ["scipy.interpolate"]

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.analysis.design import within
from ridgeline.analysis.inputs import Inputs, copula_for, find_position
from ridgeline.core.arrays import Columns, get_tensor_options
from ridgeline.core.domain import detect_out_of_range
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Surrogate

# For each input, by name or position: a torch, Pyro or SciPy distribution, bounds, or a number.
type PriorSpecification = (
    Inputs | Mapping[str, object] | Mapping[int, object] | Mapping[str | int, object]
)


@dataclass(frozen=True)
class QuantileTableConfig:
    """How a prior is tabulated against its normal score.

    Attributes:
        max_score: The table spans ±`max_score`, which omits a probability of 2e-9.
        knot_count: The number of equally spaced scores. It is odd, so the median is a knot.
        min_position_slope: The lower bound of d(position)/d(score), reached at a prior's bound.
    """

    max_score: float = 6.0
    knot_count: int = 2401
    min_position_slope: float = 0.25

    @property
    def spacing(self) -> float:
        return 2 * self.max_score / (self.knot_count - 1)


QUANTILE_TABLE = QuantileTableConfig()


def _create_knots() -> Tensor:
    limit, count = QUANTILE_TABLE.max_score, QUANTILE_TABLE.knot_count
    return torch.linspace(-limit, limit, count, dtype=torch.float64, device="cpu")


def interpolate_rows(table: Tensor, coordinates: Tensor) -> Tensor:
    """Interpolate each row of `table` linearly, and extrapolate beyond its ends.

    Args:
        table: Values `(q, knot_count)` at equally spaced coordinates from -1 to 1.
        coordinates: Where to evaluate each row, `(C, q)`.

    Returns:
        The values `(C, q)`.
    """
    offsets = (coordinates + 1) * ((table.shape[1] - 1) / 2)
    left = offsets.detach().nan_to_num().clamp(0, table.shape[1] - 2).long()
    return table.mT.gather(0, left).lerp(table.mT.gather(0, left + 1), offsets - left)


@dataclass(frozen=True)
class Priors:
    """The priors of q parameters, as differentiable quantile tables with a Gaussian copula.

    Attributes:
        names: The unknown inputs, followed by any port parameters.
        places: The column indices of the unknown inputs among the model's inputs.
        quantiles: Each parameter's values `(q, knots)` at equally spaced normal scores.
        factor: The lower Cholesky factor `(q, q)` of the scores' correlation.
    """

    names: list[str]
    places: list[int]
    quantiles: Tensor
    factor: Tensor

    def __call__(self, scores: Tensor) -> Tensor:
        """Map independent normal `scores` `(C, q)` to values. Unbounded tails are extrapolated."""
        scores = scores @ self.factor.mT
        return interpolate_rows(
            self.quantiles, scores.clamp(*self.score_limits) / QUANTILE_TABLE.max_score
        )

    @cached_property
    def _slopes(self) -> Tensor:
        """The quantiles' derivatives `(q, knots)`, relative to those at the median."""
        (slopes,) = torch.gradient(self.quantiles, dim=1)
        return (slopes / slopes[:, QUANTILE_TABLE.knot_count // 2, None]).nan_to_num(1, 1)

    @cached_property
    def log_slopes(self) -> Tensor:
        """The log derivative `(q, knots)` of each quantile with respect to its score."""
        (slopes,) = torch.gradient(self.quantiles, spacing=QUANTILE_TABLE.spacing, dim=1)
        return slopes.clamp_min(1e-300).log()

    @cached_property
    def is_fixed(self) -> list[bool]:
        """Whether each prior is a single number."""
        return (self.quantiles[:, 0] >= self.quantiles[:, -1]).tolist()

    def to(self, device: torch.device) -> "Priors":
        """Return a copy on `device`."""
        return replace(self, quantiles=self.quantiles.to(device), factor=self.factor.to(device))

    @cached_property
    def score_limits(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest scores `(q,)`, infinite where a tail is unbounded."""
        low, high = (
            torch.where(self._slopes[:, [0, -1]] > 0.5, torch.inf, QUANTILE_TABLE.max_score)
            .to(self.factor)
            .mT
        )
        return -low, high

    @cached_property
    def _position_tables(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The knots' positions and their limits, and scores and log slopes by position."""
        is_independent = ((self.factor @ self.factor.mT) != 0).sum(1, keepdim=True) == 1
        floor = QUANTILE_TABLE.min_position_slope
        slopes = torch.where(
            is_independent, floor + (1 - floor) * self._slopes.clamp(0, 1), 1
        ).cpu()
        knot_positions = pad(torch.cumulative_trapezoid(slopes, _create_knots()), (1, 0))
        knot_positions = knot_positions - knot_positions[:, QUANTILE_TABLE.knot_count // 2, None]
        position_limits = knot_positions.abs().amax(1)
        tables = [
            make_interp_spline(row, torch.stack([_create_knots(), row_slopes.log()], 1), 1)(
                limit * _create_knots() / QUANTILE_TABLE.max_score
            )
            for row, row_slopes, limit in zip(knot_positions, slopes, position_limits, strict=True)
        ]
        scores, log_slopes = self.factor.new_tensor(np.stack(tables)).movedim(2, 0)
        return knot_positions.to(scores), position_limits.to(scores), scores, log_slopes

    def scores(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the sampler's `positions` `(C, q)` to independent normal scores.

        A position is linear in a bounded parameter except near a bound. In the scores themselves,
        the posterior's narrow ridges would be curved.

        Returns:
            The scores `(C, q)`, and the prior's potential `(C,)` with the Jacobian.
        """
        _, position_limits, scores, log_slope_table = self._position_tables
        scores = interpolate_rows(scores, positions / position_limits)
        log_slopes = interpolate_rows(log_slope_table, (positions / position_limits).clamp(-1, 1))
        return scores, (scores.square() / 2 + log_slopes).sum(1)

    def positions(self, scores: Tensor) -> Tensor:
        """Convert independent normal `scores` `(C, q)` to the sampler's positions."""
        return interpolate_rows(self._position_tables[0], scores / QUANTILE_TABLE.max_score)

    def append_normal_priors(self, stds: Mapping[str, float]) -> "Priors":
        """Append independent zero-mean normal parameters, with these standard deviations."""
        rows = self.factor.new_tensor([*stds.values()])[:, None] * _create_knots().to(self.factor)
        return replace(
            self,
            names=[*self.names, *stds],
            quantiles=torch.cat([self.quantiles, rows]),
            factor=torch.block_diag(self.factor, torch.eye(len(rows), **get_tensor_options(rows))),
        )


def validate_prior_mass(names: list[str], masses: Tensor, runs: Tensor) -> None:
    """Require half of each prior's mass to lie in the simulated range.

    Args:
        names: The unknown inputs.
        masses: Each prior's probability `(q,)` of that range.
        runs: The runs' values `(n, q)` of those inputs.

    Raises:
        InputError: If a mass is below 0.5.
    """
    for name, mass, column in zip(names, masses.tolist(), runs.mT, strict=True):
        if mass < 0.5:
            raise InputError(
                f"Only {mass:.0%} of the prior of {name!r} lies in the simulated range, "
                f"{column.min():g} to {column.max():g}. Check its units, narrow it, or add runs."
            )


def read_priors(priors: PriorSpecification, model: Surrogate) -> Priors:
    """Tabulate the user's priors on the model's device.

    Args:
        priors: The prior of each unknown input.
        model: The fitted surrogate.

    Raises:
        InputError: If a prior names no input, is duplicated or discrete, or has less than half of
            its mass in the simulated range.
    """
    inputs = priors if isinstance(priors, Inputs) else Inputs(priors)
    if not isinstance(inputs.marginals, Mapping) or not inputs.marginals:
        raise InputError("priors must name the unknown inputs, as in {'eps': Normal(3.0, 0.7)}.")
    input_names = list(model.inputs_.names)
    column_indices = [find_position(key, input_names, "A prior") for key in inputs.marginals]
    names = [input_names[k] for k in column_indices]
    if len(set(names)) < len(names):
        raise InputError(f"An input has two priors among {format_items(names)}.")
    marginals = {
        n: within(each, n) for n, each in zip(names, inputs.marginals.values(), strict=True)
    }
    for name, each in marginals.items():
        if getattr(getattr(each, "support", None), "is_discrete", False) or hasattr(each, "pmf"):
            raise InputError(f"The prior of {name!r} is discrete; calibration needs a density.")
    copula = copula_for(Inputs(marginals, inputs.correlation), Columns(names, True), "A prior")
    quantiles = copula.values(_create_knots()[:, None].expand(-1, len(names))).to(model.device_)
    runs, mass = model.training_inputs[:, column_indices], (-0.5 * _create_knots() ** 2).softmax(0)
    masses = mass @ (~detect_out_of_range(quantiles, *runs.aminmax(dim=0))).to(mass)
    validate_prior_mass(names, masses, runs)
    factor = torch.linalg.cholesky(copula.correlation).to(quantiles)
    return Priors(names, column_indices, quantiles.mT.contiguous(), factor)
