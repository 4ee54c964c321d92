"""`task=optimize` and `task=suggest`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.design import design
from ridgeline.analysis.optimization import Objective, optimize
from ridgeline.analysis.suggestion import suggest
from ridgeline.cli.config import (
    convert_config_value,
    get_table_format,
    load_saved_model,
    load_table,
    read_touchstone_sweep,
)
from ridgeline.cli.context import RunContext
from ridgeline.cli.distributions import load_specification
from ridgeline.cli.jobs import open_job_directory
from ridgeline.core.errors import FitError, InputError
from ridgeline.core.protocol import Model
from ridgeline.io.inputs_table import InputRow, read_inputs
from ridgeline.io.tables import write_table
from ridgeline.io.touchstone import read_touchstone
from ridgeline.rational.networks import common_reference
from ridgeline.reporting.decisions import build_optimum_report


def _read_input_rows(config: DictConfig, key: str, model: Model) -> dict[str, InputRow]:
    if config[key] is None:
        return {}
    return read_inputs(str(config[key]), model.inputs_, get_table_format(config.data))


def _load_bounds(config: DictConfig, model: Model) -> Mapping[str, object]:
    bounds = {
        name: row.bounds or row.marginal()
        for name, row in _read_input_rows(config, "inputs", model).items()
    }
    for name, each in bounds.items():
        if not isinstance(each, tuple | float):
            raise InputError(f"{config.inputs}: {name!r} needs low and high, or a fixed value.")
    return bounds


def _load_target(path: str, model: Model) -> np.ndarray:
    """Interpolate a Touchstone file to the model's frequencies, with NaN outside its band."""
    if not getattr(model, "is_complex", False):
        raise InputError("target is a Touchstone file, for a model of spectra.")
    surrogate: Any = getattr(model, "model", model)
    (network,), _ = common_reference([read_touchstone(path)], surrogate.z0_)
    columns = network.s.reshape(len(network.f), -1).T
    s = np.stack([np.interp(model.index_, network.f, each, np.nan, np.nan) for each in columns], 1)
    shape = model.estimate(model.training_inputs[:1]).shape[1:]
    s = s.reshape(shape) if s.size == shape.numel() else s
    return s.conj() if surrogate.summary.conjugated else s


def _build_search_options(config: DictConfig, model: Model) -> tuple[dict[str, Any], str]:
    """Return the arguments that both tasks share, and a description of the objective."""
    objective_keys = [
        key
        for key in ("minimize", "maximize", "target", "specification")
        if config[key] is not None
    ]
    if len(objective_keys) > 1:
        raise InputError(f"Give one of {' and '.join(objective_keys)}.")
    objective: Objective = None
    description = ""
    if config.target is not None:
        objective, description = (
            _load_target(str(config.target), model),
            "the RMS distance from the target",
        )
    elif config.specification is not None:
        objective, description = (
            load_specification(config, "specification", model),
            "the least margin",
        )
    elif objective_keys:
        objective = description = str(config[objective_keys[0]])
    return {
        "objective": objective,
        "maximize": config.maximize is not None,
        "constraints": config.constraints and load_specification(config, "constraints", model),
        "steps": convert_config_value(config.steps),
        "count": config.count,
        "seed": config.seed,
    }, description


def optimize_design(config: DictConfig, context: RunContext) -> float | None:
    """Run `task=optimize`, and return the best design's predicted value.

    Raises:
        FitError: If the optimisation failed. The results are published first.
    """
    model = load_saved_model(config)
    (options, description), bounds = (
        _build_search_options(config, model),
        _load_bounds(config, model),
    )
    if not description:
        raise InputError("Give minimize=NAME, maximize=NAME, target=FILE or specification=TABLE.")
    if rows := _read_input_rows(config, "tolerances", model):
        deviations = design(
            {name: row.marginal() for name, row in rows.items()}, 4000, seed=config.seed
        )
        deviations = (deviations - [row.nominal for row in rows.values()]).sample(
            frac=1, random_state=0
        )
        options["tolerances"] = deviations.reindex(
            columns=model.inputs_.names, fill_value=0.0
        ).to_numpy()
        description = "the yield"
    with context.stage("optimisation"):
        best = optimize(model, bounds, **options, level=config.level)
    context.log_report(
        build_optimum_report(best, list(model.inputs_.names), description), best.notes
    )
    if best.status != "ok":
        context.publish()
        raise FitError(best.message)
    return float(best.value[0])


def suggest_runs(config: DictConfig) -> None:
    """Run `task=suggest`, which writes `suggestions.csv`."""
    model = load_saved_model(config)
    options, _ = _build_search_options(config, model)
    for key in ("pending", "failed"):
        if config[key] is not None:
            table = load_table(str(config[key]), config.data)
            options[key] = table.read_columns(model.inputs_).to_numpy()
    options["limit"] = config.limit and load_specification(config, "limit", model)
    with open_job_directory(config, ["suggestions.csv"]) as directory:
        points = np.asarray(suggest(model, _load_bounds(config, model), **options))
        runs, set_aside = (
            pd.DataFrame(points, columns=list(model.inputs_.names)),
            model.inputs_.set_aside,
        )
        if config.data.path is not None and Path(str(config.data.path)).expanduser().is_dir():
            set_aside = read_touchstone_sweep(config.data).x.attrs["set_aside"]
        dependent_columns = {
            n: runs[origin] if isinstance(origin, str) else origin
            for n, origin in set_aside.items()
            if origin in runs or not isinstance(origin, str)
        }
        write_table(runs.assign(**dependent_columns), directory.staging / "suggestions.csv")
        notes = [*model.caveats, *directory.publish()]
    print(*notes, f"Wrote {len(runs):,} runs to {directory.path / 'suggestions.csv'}", sep="\n")
