"""The next runs: to cut the surrogate's error, to optimise, or to settle a limit."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.analysis.candidates import Candidates
from ridgeline.analysis.improvement import improving_runs
from ridgeline.analysis.information import informative_runs
from ridgeline.analysis.optimization import Objective, build_loss
from ridgeline.analysis.quantity import require_model, resample_for
from ridgeline.analysis.space import Space, Steps
from ridgeline.analysis.specification import Specification
from ridgeline.core.arrays import Data, Grid
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.protocol import Model
from ridgeline.core.randomness import create_generator
from ridgeline.core.threads import limit_threads_by_model

MAX_COUNT = 200


@torch.no_grad()
@limit_threads_by_model
def suggest(
    model: Model,
    bounds: Data,
    count: int = 1,
    *,
    objective: Objective = None,
    maximize: bool = False,
    limit: Specification | None = None,
    constraints: Specification | None = None,
    allowed: Callable[[Tensor], ArrayLike] | None = None,
    pending: Data = None,
    failed: Data = None,
    steps: Steps = None,
    seed: int = 0,
) -> Grid:
    """Suggest the next `count` runs within `bounds`, by default to reduce the surrogate's error.

    Args:
        model: A fitted surrogate with `D` inputs.
        bounds: As for `optimize`.
        count: The number of runs, at most 200.
        objective: As for `optimize`. With it, the runs seek its optimum.
        maximize: Whether to maximise `objective`.
        limit: With it, the runs locate the boundary of the region where it is met.
        constraints: Limits on the outputs.
        allowed: A function from inputs `(n, D)` to booleans `(n,)`: which can be run.
        pending: The inputs `(m, D)` of runs in progress.
        failed: The inputs `(k, D)` of failed runs. Their neighbourhood is avoided, as is that of
            the model's own failed runs.
        steps: The step to round inputs to, as one number or by name.
        seed: The seed of the random draws.

    Returns:
        The runs `(count, D)`: a tensor for a tensor of bounds, a DataFrame for named inputs, and
        otherwise an array.

    Raises:
        InputError: If the model has no uncertainty, the bounds are invalid, or both `objective` and
            `limit` are given.
    """
    if require_model(model).is_deterministic:
        raise InputError("A function has no uncertainty for runs to reduce. Use optimize.")
    if maximize and objective is None:
        raise InputError("maximize needs an objective.")
    space, count = (
        Space(model, bounds, steps, allowed),
        validate_integer(count, "count", maximum=MAX_COUNT),
    )
    if objective is not None and limit is not None:
        raise InputError("Give an objective or a limit, and not both.")
    specifications = [each for each in (limit, constraints) if each is not None]
    model = resample_for(model, *specifications, *[objective] * (limit is None))
    model.warn_about_removed_runs()
    empty = model.training_inputs[:0]
    pending_inputs, failed_inputs = (
        empty if each is None else next(model.inputs_.chunks(each, 10**9, model.device_))
        for each in (pending, failed)
    )
    validate_integer(
        len(pending_inputs), "The number of pending runs", minimum=0, maximum=2 * MAX_COUNT
    )
    failed_inputs, draws = (
        torch.cat([model.failed_inputs, failed_inputs]),
        model.sample_marginals(16, create_generator(seed)),
    )
    candidates = Candidates(model, space, pending_inputs, failed_inputs, constraints, draws)
    if objective is not None:
        loss = build_loss(model, objective, maximize)
        return space.result(improving_runs(candidates, loss, count, seed))
    margin = None if limit is None else build_loss(model, limit, False)
    return space.result(informative_runs(candidates, margin, count, seed))
