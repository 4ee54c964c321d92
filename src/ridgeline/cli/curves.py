"""`task=fit` and `task=predict` for curves and spectra."""

__lazy_modules__ = [
    "ridgeline.io.inputs_table",
    "ridgeline.io.spice",
    "ridgeline.io.touchstone",
    "ridgeline.reporting.curves",
    "ridgeline.analysis.validation",
    "ridgeline.analysis.curve_validation",
]

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.curve_validation import CurveValidation
from ridgeline.analysis.splits import splits
from ridgeline.analysis.validation import validate
from ridgeline.cli.config import (
    build_grid,
    convert_config_value,
    convert_to_list,
    load_runs,
    read_data_table,
    read_touchstone_sweep,
    require_setting,
)
from ridgeline.core.errors import InputError, format_items, validate_integer
from ridgeline.core.protocol import Model
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.io.curves import CurveRuns, long_curves, wide_curves
from ridgeline.io.inputs_table import inputs_template
from ridgeline.io.spice import describe_passivity_violation, write_spice
from ridgeline.io.touchstone import write_touchstone
from ridgeline.reporting.curves import build_curve_fit_report
from ridgeline.representations.bands import VIEWS

if TYPE_CHECKING:  # task=predict imports this module, and needs no matplotlib
    from ridgeline.cli.context import RunContext

EXPORTS, _MAX_ROWS = {"touchstone": "touchstone", "spice": "netlists"}, 10**7


def load_curves(data: DictConfig) -> tuple[CurveRuns, float | np.ndarray]:
    """Read the curves or spectra at `data.path`, and their ports' reference resistances."""
    index = convert_config_value(data.index)
    if Path(str(data.path)).expanduser().is_dir():
        sweep = read_touchstone_sweep(data)
        return CurveRuns(sweep.x, sweep.s, sweep.hz, sweep.notes, "Hz"), sweep.z0
    if index in (None, "header") or isinstance(index, list):
        if data.complex:
            raise InputError("data.complex is for a long table. Name its column with data.index.")
        return wide_curves(load_runs(data), None if index == "header" else index), 50.0
    require_setting(data.outputs, "data.outputs", "the column of values")
    if data.outputs_path is not None:
        raise InputError("A long table is one file. Leave data.outputs_path out.")
    table, selections = (
        read_data_table(data, "the table of runs"),
        (convert_config_value(data.inputs), convert_config_value(data.outputs)),
    )
    return long_curves(table, str(index), *selections, data.run, is_complex=data.complex), 50.0


def fit_curves(config: DictConfig, context: "RunContext", model: object) -> float:
    """Fit and validate a functional surrogate, and return its test NRMSE."""
    if not isinstance(model, FunctionalSurrogate):
        raise InputError(
            "These runs are curves or spectra. Leave model out, or choose model=curve or "
            "model=resonance."
        )
    (x, y, index, notes, index_unit, value_columns), z0 = load_curves(config.data)
    # Validate these settings before the expensive fit.
    splits(x.to_numpy(), **config.validation, seed=config.seed)
    with context.stage("fit") as progress:
        model.fit(
            x,
            y,
            index,
            index_unit=index_unit,
            value_columns=value_columns,
            z0=z0,
            conjugate=config.data.conjugate,
            callback=progress,
        )
    context.log_model(model)
    with context.stage("validation", log_traces=False) as progress:
        validation = validate(
            model,
            x,
            y,
            index=index,
            **config.validation,
            seed=config.seed,
            callback=progress,
        )
    assert isinstance(validation, CurveValidation)
    report = build_curve_fit_report(
        f"Surrogate of {Path(config.data.path).name}", model, validation, notes
    )
    report.tables["inputs"] = inputs_template(x)
    context.log_report(report, model.caveats)
    return report.metrics["test_nrmse"]


def build_curve_table(
    config: DictConfig,
    model: Any,
    x: pd.DataFrame,
    options: dict[str, str],
) -> tuple[pd.DataFrame, np.ndarray]:
    """Predict a row for each run, index and entry. Unsuffixed columns of spectra are magnitudes.

    Returns:
        The table, and the mask of the runs outside the training range.
    """
    index = build_grid(config.grid, model.index_)
    validate_integer(
        len(x) * len(index) * len(model.entries), "The number of rows to write", maximum=_MAX_ROWS
    )
    prediction, columns = model.predict(x.to_numpy(), index, **options), dict[str, np.ndarray]()
    views = {"": prediction}
    if model.is_complex:
        views = {f"_{name}".removesuffix("_magnitude"): getattr(prediction, name) for name in VIEWS}
    for suffix, view in sorted(views.items()):
        values = view.mean, view.std, *view.interval(config.level)
        columns |= {
            name + suffix: each.ravel()
            for name, each in zip(("mean", "std", "low", "high"), values, strict=True)
        }
    row_index = pd.MultiIndex.from_product(
        [x.index, index, model.entries], names=["row", "index", "entry"]
    )
    return pd.DataFrame(columns, row_index).reset_index(), prediction.outside


def export_predictions(
    config: DictConfig, model: Model, x: pd.DataFrame, directory: Path
) -> Iterator[str]:
    """Write the files that `export` names, and yield a note on each netlist."""
    kinds = convert_to_list(config.export)
    if not set(kinds) <= set(EXPORTS) or not isinstance(model, FunctionalSurrogate):
        raise InputError(f"export takes {format_items(EXPORTS)}, for a surrogate of spectra.")
    networks = model.to_networks(x.to_numpy(), build_grid(config.grid, model.index_))
    for kind in kinds:
        (directory / EXPORTS[kind]).mkdir(exist_ok=True)
    for (row, point), network in zip(x.iterrows(), networks, strict=True):
        if "touchstone" in kinds:
            write_touchstone(network, directory / "touchstone" / f"row{row}")
        if "spice" in kinds:
            enforcement = model.to_rational(point.to_numpy()[None]).enforce_passivity()
            write_spice(enforcement.fit, directory / "netlists" / f"row{row}.cir")
            violation = describe_passivity_violation(enforcement.fit)
            yield (
                f"row{row}.cir: order {enforcement.fit.order}, {enforcement.status}, RMS "
                f"{enforcement.error_after:.3g} from the prediction. {violation or 'Passive'}."
            )
