"""`task=propagate`: from a saved surrogate and an inputs table to the outputs' distribution."""

import math
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.inputs import Inputs
from ridgeline.analysis.propagation import propagate
from ridgeline.analysis.quantity import build_quantity
from ridgeline.analysis.specification import estimate_yield
from ridgeline.cli.config import (
    convert_config_value,
    convert_to_list,
    load_saved_model,
    read_data_table,
)
from ridgeline.cli.context import RunContext
from ridgeline.cli.distributions import load_distribution, load_specification
from ridgeline.core.errors import InputError, format_items, validate_probability
from ridgeline.io.tables import write_table
from ridgeline.reporting.curves import build_band_report
from ridgeline.reporting.decisions import build_yield_report
from ridgeline.reporting.propagation import build_propagation_report

_MAX_SAVED_CURVES = 1000


def _parse_limits(config: DictConfig, side: str, names: list[str]) -> list[float] | None:
    """Return the limit of each output, or NaN where it has none."""
    setting = convert_config_value(config[side])
    if setting is None:
        return None
    limits = {str(k): v for k, v in setting.items()} if isinstance(setting, dict) else None
    limits = dict.fromkeys(names, setting) if limits is None else limits
    if not set(limits) <= set(names) or not all(isinstance(v, Real) for v in limits.values()):
        raise InputError(
            f"{side} is {setting!r}. Give a number, or {{NAME: number}} for {format_items(names)}."
        )
    return [limits.get(name, math.nan) for name in names]


def propagate_inputs(config: DictConfig, context: RunContext) -> float | None:
    """Run `task=propagate`, and return the yield if there is a `specification`."""
    model: Any = load_saved_model(config)
    distribution: Inputs | np.ndarray
    notes = model.caveats
    if config.inputs is None and config.data.path is not None:
        if config.correlation is not None:
            raise InputError("Your own samples carry their correlation. Leave correlation out.")
        table = read_data_table(config.data, "the samples")
        distribution = table.read_columns(
            model.inputs_, convert_config_value(config.data.inputs)
        ).to_numpy()
        notes += table.notes
    else:
        distribution = load_distribution(config, model.inputs_, model.domain.dependent_names)
    if config.specification is not None:
        specification = load_specification(config, "specification", model)
        with context.stage("yield") as progress:
            options = {"level": config.level, "seed": config.seed, "callback": progress}
            estimate = estimate_yield(model, distribution, specification, config.samples, **options)
        context.log_report(build_yield_report(model, distribution, specification, estimate), notes)
        return estimate.value
    functional = model.has_index
    output = convert_to_list(config.output) or (None if functional else list(model.outputs_.names))
    names = build_quantity(model, output).names
    limits = {side: _parse_limits(config, side, names) for side in ("above", "below")}
    quantiles = [
        validate_probability(each, "A quantile") for each in convert_to_list(config.quantiles)
    ]
    level = validate_probability(config.level, "level")
    with context.stage("propagation") as progress:
        result = propagate(
            model,
            distribution,
            config.samples,
            output=output,
            seed=config.seed,
            callback=progress,
        )
    rows = result.samples.reshape(len(result.samples), -1)
    if functional and len(names) >= len(model.index_) and len(output or ()) < 2:
        view = output[0] if output else "magnitude" * model.is_complex
        sides = {side: each[0] if each else None for side, each in limits.items()}
        rows, report = (
            rows[:_MAX_SAVED_CURVES],
            build_band_report(model, result, view, quantiles, sides, level),
        )
    else:
        report = build_propagation_report(result, quantiles, limits, level)
    write_table(pd.DataFrame(rows, columns=names), context.staging_directory / "samples.csv")
    context.log_report(report, notes)
    return None
