"""Design optimisation on the surrogate's upper confidence bound."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.analysis.inputs import Inputs, source_for
from ridgeline.analysis.quantity import (
    apply_at_run_index,
    build_quantity,
    require_model,
    resample_for,
)
from ridgeline.analysis.space import Space, Steps, sample_bounds
from ridgeline.analysis.specification import Specification, estimate_yield
from ridgeline.core.arrays import Data, convert_to_input_type
from ridgeline.core.errors import InputError, format_items, validate_integer, validate_probability
from ridgeline.core.protocol import Model
from ridgeline.core.randomness import create_generator
from ridgeline.core.threads import limit_threads_by_model
from ridgeline.inference.modes import find_local_minima, with_gradient
from ridgeline.rational.spectra import numbers

Values = Callable[[Tensor], Tensor]
# An output's name, a function of responses, limits to meet, or a target response.
type Objective = str | Values | Specification | ArrayLike | None
_CANDIDATE_COUNT, _START_COUNT, _DRAW_COUNT, _DEVIATION_COUNT, _MIN_SEPARATION, _STD_MULTIPLIER = (
    512,
    12,
    8,
    96,
    0.1,
    2.0,
)


@dataclass(frozen=True)
class Optimum:
    """The `k` designs that `optimize` found, best first.

    Attributes:
        x: The designs `(k, D)`: a tensor for a tensor of bounds, a DataFrame for named inputs, and
            otherwise an array.
        value: The objective's posterior median `(k,)`, or with `tolerances`, the yield.
        low: The lower end `(k,)` of the interval of `value`.
        high: Its upper end `(k,)`.
        status: "ok", or "infeasible" if no design is sure to meet the limits that `message` names.
            The designs are then those with the smallest violations.
        message: Why the problem is infeasible, or "".
        notes: Warnings about removed runs and extrapolation.
    """

    x: Any
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    status: str
    message: str
    notes: list[str]

    def table(self) -> pd.DataFrame:
        """Tabulate each design's inputs, `value`, `low` and `high`, in shape `(k, D + 3)`."""
        x = pd.DataFrame(convert_to_input_type(self.x, None) if torch.is_tensor(self.x) else self.x)
        values = pd.DataFrame({"value": self.value, "low": self.low, "high": self.high})
        return pd.concat([x, values], axis="columns")

    def __repr__(self) -> str:
        text = self.table().to_string(float_format="{:.5g}".format, max_cols=12)
        return "\n".join(
            filter(None, [f"Optimum ({self.status}):", text, self.message, *self.notes])
        )


def build_loss(model: Model, objective: Objective, maximize: bool) -> Values:
    """A function from responses to the values (n,) to minimise."""
    if isinstance(objective, Specification):
        margins = objective.margins(model)
        return lambda responses: -margins(responses).amin(1)
    if objective is None or isinstance(objective, str) or callable(objective):
        quantity = build_quantity(model, objective)
        if len(quantity.names) > 1:
            raise InputError(
                f"The objective must be one number, not {format_items(quantity.names, 4)}."
            )
        return lambda responses: quantity(responses)[:, 0] * (-1 if maximize else 1)
    if maximize:
        raise InputError("maximize is for an output; the distance from a target is minimised.")
    example = model.source_model.estimate(model.training_inputs[:1])[0]
    target = numbers(objective, "The target").to(example.device)
    if target.shape != example.shape or not target.isfinite().any():
        raise InputError(
            f"The target has shape {tuple(target.shape)}, and a response {tuple(example.shape)}."
        )
    is_finite, compare_directly = target.isfinite(), target.is_complex() or not example.is_complex()

    def compute_distance(responses: Tensor) -> Tensor:
        residuals = (
            (responses if compare_directly else responses.abs()) - target.nan_to_num()
        ) * is_finite
        return (
            torch.linalg.vector_norm(residuals.reshape(len(residuals), -1), dim=1)
            / is_finite.sum() ** 0.5
        )

    return apply_at_run_index(model, compute_distance)


def moments(draws: Values, function: Values, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a function of the response, under the posterior."""
    responses = draws(x)
    values = function(responses.flatten(0, 1)).unflatten(0, responses.shape[:2])
    return values.mean(0), (values.var(0, correction=0) + 1e-200).sqrt()


def minima(space: Space, potential: Values, starts: Tensor, evaluations: int) -> Tensor:
    """From points u, the local minima of a function of the inputs whose spread is about 1."""
    angles = (0.98 * starts.clamp(-1, 1)).asin()
    return find_local_minima(lambda a: 1e3 * potential(space.inputs(a.sin())), angles, evaluations)[
        0
    ].sin()


def _select_distinct_rows(u: Tensor, count: int) -> Tensor:
    """Return the indices of the first `count` rows that differ from all selected before."""
    indices: list[int] = []
    for k in range(len(u)):
        if len(indices) < count and ((u[indices] - u[k]).abs().amax(1) > 2 * _MIN_SEPARATION).all():
            indices.append(k)
    return torch.tensor(indices, device=u.device)


def _restore_feasibility(space: Space, compute_violations: Values, u: Tensor) -> Tensor:
    """Take Newton steps towards the limits while the rounded designs violate them."""

    def compute_weighted_violation(weights: Tensor, u: Tensor) -> Tensor:
        return (compute_violations(space.inputs(u)) * weights).sum(1)

    for _ in range(40):
        violations = compute_violations(space.rounded(space.inputs(u)))
        if not (violations := (violations + 1e-4) * (violations > 0)).any():
            break
        _, gradient = with_gradient(partial(compute_weighted_violation, violations), u)
        gradient = gradient * ((u.abs() < 1 - 1e-9) | (gradient * u > 0))
        step = gradient * (violations.square().sum(1) / gradient.square().sum(1))[:, None]
        u = (u - step.nan_to_num(0, 0, 0).clamp(-0.2, 0.2)).clamp(-1, 1)
    return u


def in_parts(function: Values, x: Tensor) -> Tensor:
    return torch.cat([function(part) for part in x.split(64)])


class _Search:
    """Minimises the upper confidence bound of a loss, subject to those of constraints."""

    def __init__(
        self, model: Model, space: Space, loss: Values, constraints: Specification | None, seed: int
    ) -> None:
        self.model, self.space, self.loss, self.seed = model, space, loss, seed
        self.limits = [
            *space.constraint_names,
            *([] if constraints is None else constraints.limits),
        ]
        self.margins = None if constraints is None else constraints.margins(model)
        self.draws, runs = (
            model.sample_marginals(_DRAW_COUNT, create_generator(seed)),
            model.training_inputs,
        )
        runs = space.unit(runs[:: 1 + len(runs) // _CANDIDATE_COUNT]).clamp(-1, 1)
        self.candidates = torch.cat([space.spread(_CANDIDATE_COUNT, seed), runs])
        values = in_parts(lambda x: loss(model.estimate(x)), space.inputs(self.candidates))
        self.scale = values.std().clamp_min(1e-100)

    def compute_constraint_violations(self, x: Tensor) -> Tensor:
        if self.margins is None:
            return self.space.compute_violations(x)
        mean, std = moments(self.draws, self.margins, x)
        return torch.cat([self.space.compute_violations(x), _STD_MULTIPLIER * std - mean], 1)

    def compute_upper_confidence_bound(self, x: Tensor) -> Tensor:
        mean, std = moments(self.draws, self.loss, x)
        return (mean + _STD_MULTIPLIER * std) / self.scale

    def add_penalty(self, function: Values, weight: float) -> Values:
        return lambda x: (
            function(x)
            + weight * (self.compute_constraint_violations(x) + 1e-3).relu().square().sum(1)
        )

    def designs(self, count: int, tolerances: Data) -> tuple[Tensor, str]:
        """Return distinct designs `(k, D)`, best first, and the limits that the first violates."""
        space, coarse_objective = (
            self.space,
            self.add_penalty(self.compute_upper_confidence_bound, 10),
        )
        u = self.candidates[in_parts(coarse_objective, space.inputs(self.candidates)).argsort()]
        u = minima(
            space, coarse_objective, u[_select_distinct_rows(u, max(_START_COUNT, 2 * count))], 60
        )
        objective: Values = self.compute_upper_confidence_bound
        if tolerances is not None:
            deviations = _sample_deviations(self.model, tolerances, _DEVIATION_COUNT, self.seed)
            objective = _build_yield_objective(self.model, self.draws, self.loss, deviations)
            u = u[_select_distinct_rows(u, count + 1)]
        if self.limits or tolerances is not None:
            u = minima(space, self.add_penalty(objective, 200), u, 30)
        x = space.rounded(
            space.inputs(_restore_feasibility(space, self.compute_constraint_violations, u))
        )
        x = x[objective(x).argsort()]
        total, order = (
            (violations := self.compute_constraint_violations(x).relu()).sum(1).sort(stable=True)
        )
        names = [
            str(each)
            for each, violation in zip(self.limits, violations[order[0]], strict=True)
            if violation
        ]
        x = x[order] if names else x[order[total == 0]]
        return x[_select_distinct_rows(space.unit(x), count)], format_items(names)


@torch.no_grad()
@limit_threads_by_model
def optimize(
    model: Model,
    bounds: Data,
    objective: Objective = None,
    *,
    maximize: bool = False,
    constraints: Specification | None = None,
    tolerances: Data = None,
    count: int = 3,
    steps: Steps = None,
    level: float = 0.95,
    seed: int = 0,
) -> Optimum:
    """Find up to `count` distinct designs that minimise `objective` within `bounds`.

    The objective and `constraints` are taken two posterior standard deviations on the pessimistic
    side, which keeps the search out of regions of high uncertainty.

    Args:
        model: A fitted model with `D` inputs.
        bounds: An array `(D, 2)`, or a dict in which a missing input keeps the runs' range.
        objective: An output's name, a function from responses `(n, ...)` to values `(n,)`, a target
            response, or a `Specification` to meet by the widest margin.
        maximize: Whether to maximise the output or function instead.
        constraints: Limits that the designs must meet.
        tolerances: The distribution of a part's deviations from its design. With it, the objective
            is the yield of the `Specification` in `objective`.
        count: The maximum number of designs, at most 100.
        steps: The step to round inputs to, as one number or by name.
        level: The probability of the objective's interval.
        seed: The seed of the random draws.

    Returns:
        The designs, with the objective's values and intervals.

    Raises:
        InputError: If the bounds are invalid, the objective is not one number, or `tolerances` is
            given without a `Specification`.
    """
    model = require_model(model).with_examples(partial(sample_bounds, bounds, model.inputs_.names))
    space, count = Space(model, bounds, steps), validate_integer(count, "count", maximum=100)
    level, is_specification = (
        validate_probability(level, "level"),
        isinstance(objective, Specification),
    )
    if tolerances is not None and not is_specification:
        raise InputError("tolerances are for the yield of a Specification, as the objective.")
    model = resample_for(model, objective, *[constraints] * (constraints is not None))
    notes, loss = model.warn_about_removed_runs(), build_loss(model, objective, maximize)
    x, violated_limits = _Search(model, space, loss, constraints, seed).designs(count, tolerances)
    if tolerances is None:
        values = torch.cat(
            [
                loss(each.flatten(0, 1))
                for each in model.sample_joint(x, 400, create_generator(seed))
            ]
        )
        values = values.view(-1, len(x)) * (-1 if maximize or is_specification else 1)
        statistics = convert_to_input_type(
            values.quantile(x.new_tensor([0.5, 0.5 - level / 2, 0.5 + level / 2]), 0), None
        )
    else:
        assert isinstance(objective, Specification)
        deviations = _sample_deviations(model, tolerances, 4000, seed + 1)
        yields = [
            estimate_yield(
                model, model.domain.apply_ties(row + deviations), objective, level=level, seed=seed
            )
            for row in x
        ]
        statistics = np.array([[each.value, each.low, each.high] for each in yields]).T
        order = np.argsort(-statistics[0], kind="stable")
        x, statistics = x[order.tolist()], statistics[:, order]
    message = violated_limits and f"No design within the bounds is sure to meet {violated_limits}."
    if is_specification and not message and statistics[0, 0] <= 0:
        message = "No design within the bounds meets the specification."
    value, low, high = statistics
    if outside := [*compress(space.names, model.domain.detect_extrapolation(x).any(0).tolist())]:
        notes.append(f"The designs lie outside the runs' range in {format_items(outside)}.")
    status = "infeasible" if message else "ok"
    return Optimum(space.result(x), value, low, high, status, message, notes)


def _sample_deviations(model: Model, tolerances: Data, count: int, seed: int) -> Tensor:
    if isinstance(tolerances, dict):
        tolerances = Inputs(tolerances)
    if isinstance(tolerances, Inputs) and isinstance(given := tolerances.marginals, dict):
        names = model.inputs_.names
        defaults = {
            name: 0.0 for k, name in enumerate(names) if name not in given and k not in given
        }
        tolerances = Inputs(given | defaults, tolerances.correlation)
    chunks = source_for(tolerances, model.inputs_).chunks(count, count, seed)
    deviations, domain = next(chunks).to(model.device_), model.domain
    # A dependent input without a tolerance follows its sources; one with its own breaks its tie.
    is_unperturbed = (deviations == 0).all(0).tolist()
    centre = model.training_inputs.median(0).values
    domain.validate_inputs(
        domain.apply_ties(
            domain.apply_ties(centre[None]) + deviations, [*compress(domain.names, is_unperturbed)]
        )
    )
    return deviations


def _build_yield_objective(model: Model, draws: Values, loss: Values, deviations: Tensor) -> Values:
    """Build the negative log odds of a smoothed yield, with margins reduced by their std."""

    def compute_objective(x: Tensor) -> Tensor:
        perturbed_inputs = model.domain.apply_ties((x[:, None] + deviations).flatten(0, 1))
        losses = (
            loss(model.estimate(perturbed_inputs)).view(len(x), -1)
            + moments(draws, loss, x)[1][:, None]
        )
        scores = losses / (0.2 * losses.std(1, keepdim=True) + 1e-9)
        failing, passing = (
            torch.nn.functional.logsigmoid(each).logsumexp(1) for each in (scores, -scores)
        )
        return (failing - passing) / 10

    return compute_objective
