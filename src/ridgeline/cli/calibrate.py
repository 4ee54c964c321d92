"""`task=calibrate`: from a saved surrogate, priors and measurements to a calibrated model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.inputs import Inputs
from ridgeline.calibration.calibrate import calibrate
from ridgeline.calibration.result import Calibration
from ridgeline.cli.config import (
    convert_config_value,
    convert_to_list,
    exclude_columns,
    get_table_format,
    load_saved_model,
    load_table,
    require_setting,
)
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import FitError, InputError, format_items, validate_probability
from ridgeline.core.names import match_columns
from ridgeline.core.protocol import Surrogate
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.io.cells import Table, match_column_name
from ridgeline.io.correlations import read_correlations
from ridgeline.io.input_selection import is_named_identifier
from ridgeline.io.inputs_table import read_inputs
from ridgeline.io.measurements import (
    read_long_measurements,
    read_noise,
    read_scalar_measurements,
    read_wide_measurements,
)
from ridgeline.io.sweeps import read_networks
from ridgeline.io.touchstone import is_touchstone
from ridgeline.reporting.calibration import build_calibration_report
from ridgeline.reporting.report import Report

type _Curves = np.ndarray | list[np.ndarray]  # a list if the curves have different indices

_CALIBRATION_SETTINGS = (
    "view",
    "noise",
    "discrepancy",
    "ports",
    "method",
    "chains",
    "draws",
    "warmup",
)


def _load_priors(config: DictConfig, model: Surrogate, table: Table) -> Inputs:
    """Load the priors of `unknown`.

    It defaults to the rows of `inputs`, or to the unmeasured inputs if every input has a row.
    """
    names, options = list(model.inputs_.names), get_table_format(config.data)
    path = require_setting(config.inputs, "inputs", "the table of priors")
    rows, domain = read_inputs(path, model.inputs_, options), model.domain
    constant_inputs = {
        names[tie.index]: float(domain.low[tie.index]) for tie in domain.ties if not tie.sources
    }
    unmeasured_names = [
        name for name in names if not match_column_name(list(table.cells.columns), name)
    ]
    unknown = [*map(str, convert_to_list(config.unknown))] or (
        list(rows)
        if set(rows) | set(constant_inputs) != set(names)
        else [n for n in unmeasured_names if n in rows]
    )
    if missing := [name for name in unknown if name not in rows]:
        raise InputError(f"{path} has no prior for {format_items(missing)}.")
    if not unknown:
        raise InputError("The measurements have every input. Name those to infer with unknown=.")
    marginals = {name: rows[name].marginal() for name in unknown}
    marginals |= {
        name: constant_inputs[name]
        for name in unmeasured_names
        if name in constant_inputs and name not in marginals
    }
    pairs = config.correlation and read_correlations(str(config.correlation), unknown, options)
    return Inputs(marginals, pairs)


def _read_curves(
    config: DictConfig, model: FunctionalSurrogate, table: Table, x: pd.DataFrame, design: list[str]
) -> tuple[pd.DataFrame, _Curves, _Curves]:
    """Read the measured curves' inputs, values and index. `design` are the columns of `x`."""
    data, index = config.data, convert_config_value(config.data.index)
    is_wide = index in (None, "header") or isinstance(index, list)
    used_columns = [
        *match_columns(list(table.cells.columns), model.inputs_.names).values(),
        *design,
    ]
    used_columns += table.select([each for each in (data.run, None if is_wide else index) if each])
    outputs = [
        name
        for name in table.select(convert_config_value(data.outputs))
        if name not in used_columns
    ]
    if data.outputs is None:
        outputs = [n for n in outputs if table.is_numeric(n) and not is_named_identifier(table, n)]
    if is_wide:
        index_values, y = read_wide_measurements(
            table, model, outputs, None if index == "header" else index
        )
        return x, y, index_values
    x, indices, values = read_long_measurements(
        table, model, x, table.select(index)[0], outputs, data.run, is_complex=data.complex
    )
    if values[0].shape[1] == len(model.entries):
        shape = model.estimate(model.training_inputs[:1]).shape[2:]
        return x, [y.reshape(len(y), *shape) for y in values], indices
    return x, [y[:, 0] if y.shape[1] == 1 else y for y in values], indices


def run_calibration(context: RunContext, *arguments: Any, **options: Any) -> Calibration:
    """Call `calibrate` with these arguments in a stage, and log the calibrated model."""
    with context.stage("calibration") as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains did not converge")  # reported as an error
        calibration = calibrate(*arguments, **options, callback=progress)
    context.log_model(calibration)
    return calibration


def log_calibration_report(
    context: RunContext, calibration: Calibration, report: Report, notes: Sequence[str] = ()
) -> None:
    """Log the report.

    Raises:
        FitError: If the chains did not converge. The results are published first.
    """
    context.log_report(report, notes)
    if calibration.status != "ok":
        context.publish()
        raise FitError(calibration.notes[0])


def calibrate_model(config: DictConfig, context: RunContext) -> float | None:
    """Run `task=calibrate`, and return the RMS misfit of the calibrated model."""
    model, data, level = (
        load_saved_model(config),
        config.data,
        validate_probability(config.level, "level"),
    )
    if not isinstance(model, Surrogate):
        raise InputError("This model is calibrated already. Give the task=fit directory.")
    path, networks = (
        Path(require_setting(data.path, "data.path", "the measurements")).expanduser(),
        None,
    )
    if path.is_dir() or is_touchstone(path):
        designs = None if data.designs is None else load_table(str(data.designs), data)
        table, networks, notes = read_networks(path, designs, is_optional=True)
    else:
        notes = (table := load_table(str(path), data)).notes
    (table,), selection = exclude_columns([table], data), convert_config_value(data.inputs)
    priors = _load_priors(config, model, table)
    design = model.inputs_.select([n for n in model.inputs_.names if n not in priors.marginals])
    y: object
    x, y, index = table.read_columns(design, selection if design.names else None), networks, None
    options = {key: convert_config_value(config[key]) for key in _CALIBRATION_SETTINGS}
    has_noise_columns = any(isinstance(each, str) for each in convert_to_list(options["noise"]))
    if model.has_index and has_noise_columns:
        raise InputError("For curves, noise is a number or a list, and not a column.")
    if networks is None and model.has_index:
        columns = table.matching(design, selection) if design.names else []
        x, y, index = _read_curves(config, cast(FunctionalSurrogate, model), table, x, columns)
    elif networks is None:
        y, columns = read_scalar_measurements(table, model, convert_config_value(data.outputs))
        if has_noise_columns:
            options["noise"] = read_noise(table, options["noise"], model, y, columns)
    calibration = run_calibration(
        context, model, x, y, priors, index=index, seed=config.seed, **options
    )
    report = build_calibration_report(f"Calibration against {path.name}", calibration, level)
    log_calibration_report(context, calibration, report, notes)
    return report.metrics["misfit_after"]
