"""`task=predict`: a saved surrogate at the rows of a table."""

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.calibration.result import Calibration
from ridgeline.cli.config import convert_config_value, load_saved_model, read_data_table
from ridgeline.cli.curves import EXPORTS, build_curve_table, export_predictions
from ridgeline.cli.jobs import open_job_directory
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Model
from ridgeline.io.cells import Table
from ridgeline.io.tables import write_table


def _build_scalar_table(
    model: Model, x: pd.DataFrame, level: float, options: dict[str, str]
) -> tuple[pd.DataFrame, np.ndarray]:
    prediction = model.predict(x.to_numpy(), **options)
    low, high = prediction.interval(level)
    statistics = {"mean": prediction.mean, "std": prediction.std, "low": low, "high": high}
    outputs = model.outputs_.names
    results = {
        statistic if len(outputs) == 1 else f"{statistic}_{name}": values.reshape(len(x), -1)[:, k]
        for k, name in enumerate(outputs)
        for statistic, values in statistics.items()
    }
    return pd.DataFrame(results, index=x.index), prediction.outside


def _copy_column(table: Table, name: str) -> pd.Series:
    """Copy a column that is not an input: as numbers if it is plainly numbers, or else as text."""
    column = table.cells[name]
    if column.dtype != object:
        return column
    parsed, texts = table.parse(name), column.astype(str)
    is_text = parsed.is_unreadable.any() or parsed.units is not None or texts.str.isdigit().all()
    return texts if is_text else pd.Series(parsed.values, column.index)


def _read_rows(config: DictConfig, model: Model) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Read the model's inputs, the columns to copy to the predictions, and notes."""
    if not model.inputs_.names:
        return pd.DataFrame(index=[1]), pd.DataFrame(index=[1]), []
    table, selection = (
        read_data_table(config.data, "the table of inputs"),
        convert_config_value(config.data.inputs),
    )
    names = table.matching(model.inputs_, selection)
    table = table.restore_rows(names)
    x = table.read_columns(model.inputs_, selection)
    columns = list(table.cells.columns)
    first_input_index = min(map(columns.index, names))
    copied = {name: _copy_column(table, name) for name in columns[:first_input_index]}
    if not model.has_index:  # a curve's rows are too many to repeat its inputs in
        for name, model_name in zip(names, model.inputs_.names, strict=True):
            is_converted = table.get_unit(name) not in ("", model.inputs_.get_unit(model_name))
            copied[model_name if is_converted else name] = x[model_name]
    copied |= {
        name: _copy_column(table, name) for name in columns[first_input_index:] if name not in names
    }
    return x, pd.DataFrame(copied, x.index), table.notes


def predict_table(config: DictConfig) -> None:
    """Run `task=predict`, which writes `predictions.csv` and any exports."""
    model, options = load_saved_model(config), {} if config.part is None else {"part": config.part}
    if options and not isinstance(model, Calibration):
        raise InputError("part is for a calibrated model.")
    x, copied, notes = _read_rows(config, model)
    products = ["predictions.csv", *(EXPORTS.values() if config.export else ())]
    with open_job_directory(config, products) as directory:
        if model.has_index:
            results, is_outside = build_curve_table(config, model, x, options)
        else:
            results, is_outside = _build_scalar_table(model, x, config.level, options)
        rows = np.arange(len(x)).repeat(len(results) // len(x))
        results = results.assign(outside=is_outside[rows].astype(int)).reset_index(drop=True)
        copied = copied.rename(columns=lambda name: f"input_{name}" if name in results else name)
        parts = [copied.iloc[rows].reset_index(drop=True), results]
        table = pd.concat(parts[::-1] if model.has_index else parts, axis="columns")
        write_table(table, directory.staging / "predictions.csv")
        if config.export is not None:
            notes += export_predictions(config, model, x, directory.staging)
        notes += [*model.caveats, *directory.publish()]
    if is_outside.any():
        notes.append(
            f"Rows {format_items(x.index[is_outside])} have an input outside the range of the "
            "runs, so "
            "the model extrapolates there; the column outside marks them."
        )
    path = directory.path / "predictions.csv"
    print(
        *notes,
        f"Wrote {len(x):,} predictions with {100 * config.level:g}% intervals to {path}",
        sep="\n",
    )
