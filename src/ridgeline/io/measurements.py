"""Measurements in tables. Unlike runs, they may have gaps, replicates and no inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.names import match_columns, match_noise_columns
from ridgeline.core.protocol import Model
from ridgeline.core.units import get_conversion
from ridgeline.io.cells import Selection, Table
from ridgeline.io.curves import combine_complex_parts, read_index_column, read_index_from_names

if TYPE_CHECKING:
    from ridgeline.estimators.functional.base import FunctionalSurrogate


def read_scalar_measurements(
    table: Table, model: Model, outputs: Selection | None
) -> tuple[pd.DataFrame, list[str]]:
    """Read the outputs that were measured, under the model's names and in its units.

    Returns:
        The values, in the file's order of columns, and those columns' own names.
    """
    expected, available = model.outputs_, table.select(outputs)
    matches = match_columns(available, expected.names) if expected.named else {}
    if outputs is not None and len(matches) < len(available):
        matches = dict(zip(expected.names, table.matching(expected, outputs), strict=True))
    if not matches:
        raise InputError(
            f"{table.source} has none of the outputs {format_items(expected.names)}. Name its "
            "measured "
            "columns with data.outputs."
        )
    names = {
        column: name for column in available for name, match in matches.items() if match == column
    }
    units = {column: expected.get_unit(name) for column, name in names.items()}
    return table.numbers(list(names), gaps=True, units=units).rename(columns=names), list(names)


def read_noise(
    table: Table, selection: Selection, model: Model, y: pd.DataFrame, columns: Sequence[str]
) -> pd.DataFrame:
    """Read the standard deviations of the measurements `y`, which came from `columns`.

    A noise column without a unit is in its measurement's, and one in per cent is relative.
    """
    others = [name for name in model.outputs_.names if name not in y]
    noise = {}
    matched = match_noise_columns(table.select(selection), columns, [*columns, *others])
    for name, column, noise_column in zip(y.columns, columns, matched, strict=True):
        values, unit = table.numbers([noise_column], gaps=True), model.outputs_.get_unit(name)
        noise_unit = values.attrs.get("units", {}).get(noise_column, "")
        cell_units = table.parse(noise_column).units
        if unit != "%" and (noise_unit == "%" or (cell_units is not None and "%" in cell_units)):
            noise[name] = values[noise_column] * y[name].abs() / (100 if noise_unit == "%" else 1)
            continue
        noise_unit = noise_unit or table.numbers([column], gaps=True).attrs.get("units", {}).get(
            column, ""
        )
        noise[name] = (
            values[noise_column] * get_conversion(noise_unit, unit, f"Column {noise_column!r}")[0]
        )
    return pd.DataFrame(noise)


def read_wide_measurements(
    table: Table,
    model: "FunctionalSurrogate",
    outputs: Sequence[str],
    index: Sequence[float] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Read the index and the values `(n, F)`. It is given, in the columns' names, or the runs'."""
    parsed = (
        read_index_from_names(outputs, model.index_unit_)
        if index is None
        else (np.array(index, float), "")
    )
    if len(index_values := model.index_ if parsed is None else parsed[0]) != len(outputs):
        raise InputError(
            f"{table.source} has {len(outputs)} columns of values, for an index of "
            f"{len(index_values)}. Name them with data.outputs, and give data.index."
        )
    value_columns = model.value_columns_
    unit = value_columns.get_unit(value_columns.names[0]) if value_columns else ""
    return index_values, table.numbers(
        outputs, gaps=True, units=dict.fromkeys(outputs, unit)
    ).to_numpy()


def read_long_measurements(
    table: Table,
    model: "FunctionalSurrogate",
    x: pd.DataFrame,
    index: str,
    outputs: Sequence[str],
    run: str | None,
    *,
    is_complex: bool,
) -> tuple[pd.DataFrame, list[np.ndarray], list[np.ndarray]]:
    """Read each observation's inputs, index and values. A repeated point starts a replicate."""
    index_values, value_columns = (
        read_index_column(table, index, model.index_unit_)[0],
        model.value_columns_,
    )
    if is_complex:
        y = pd.DataFrame(combine_complex_parts(table, outputs), index_values.index)
    elif value_columns and len(value_columns.names) <= len(outputs):
        is_named = len(match_columns(outputs, value_columns.names)) == len(value_columns.names)
        y = table.read_columns(value_columns, outputs if not is_named else None, gaps=True)
    else:
        y = table.numbers(outputs, gaps=True)
    keys = [
        *(table.cells[name] for name in (table.select(run) if run else [])),
        *(x[name] for name in x),
    ]
    repeat = index_values.groupby([*keys, index_values], sort=False).cumcount()
    rows = [part.index for _, part in index_values.groupby([*keys, repeat], sort=False)]
    observation_inputs = x.loc[[each[0] for each in rows]]
    return (
        observation_inputs,
        [index_values[each].to_numpy() for each in rows],
        [y.loc[each].to_numpy() for each in rows],
    )
