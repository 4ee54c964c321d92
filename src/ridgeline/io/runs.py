"""Simulation runs: inputs and outputs from one table or from two."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.names import match_columns, match_gradient_columns
from ridgeline.io.cells import Selection, Table
from ridgeline.io.input_selection import (
    describe_columns,
    find_identifiers,
    is_named_identifier,
    reject_other_outputs,
)
from ridgeline.io.numbers import parse_cell


@dataclass(frozen=True)
class Runs:
    """Inputs and outputs, indexed by their row in the outputs' file, and what was left out.

    `failed` lists the rows without a value, by output. A row that has a value for some outputs
    is kept for those, with NaN for the others. Joined files are indexed by the inputs' rows.
    """

    x: pd.DataFrame
    y: pd.DataFrame
    failed: dict[str, list[int]]
    notes: list[str]
    gradients: np.ndarray | None = None  # (n, P, D)


def _read_keys(table: Table, name: str) -> pd.Index:
    """Read run identifiers so that 7, 7.0 and 007 are one, as are two letter cases."""
    texts = table.cells[name].astype(str).str.strip().str.casefold()
    amounts = [None if text.isdigit() else parse_cell(text, table.decimal) for text in texts]
    return pd.Index(
        [
            f"{amount.value:.15g}" if amount and not amount.unit else text.lstrip("0") or text[:1]
            for text, amount in zip(texts, amounts, strict=True)
        ]
    )


def _find_join_columns(
    inputs: Table, other: Table, join: Selection | None
) -> tuple[str, str] | None:
    """Return each table's identifier column: those that `join` names, or one that both have."""
    if join is not None:
        first, *rest = [join] if isinstance(join, str | int) else join
        return inputs.select(first)[0], other.select(rest[-1] if rest else first)[0]
    for name, other_name in match_columns(list(other.cells), list(inputs.cells)).items():
        if is_named_identifier(inputs, name) or not inputs.is_numeric(name):
            keys, other_keys = _read_keys(inputs, name), _read_keys(other, other_name)
            # Row indices that differ were only each writer's own count.
            is_row_index = name == inputs.index_column and not set(other_keys) <= set(keys)
            if keys.is_unique and not is_row_index:
                return name, other_name
    return None


def _align_rows(inputs: Table, other: Table, join: Selection | None) -> tuple[Table, list[str]]:
    """Give `other` one row for each row of `inputs`.

    Returns:
        That table without its identifier, and the identifier's name in `inputs`, if it has one.
    """
    if columns := _find_join_columns(inputs, other, join):
        keys, other_keys = (
            _read_keys(*pair) for pair in zip((inputs, other), columns, strict=True)
        )
        if repeated := [key for each in (keys, other_keys) for key in each[each.duplicated()]]:
            raise InputError(
                f"{inputs.source} and {other.source} are joined on {columns[0]!r}, and the runs "
                f"{format_items(repeated)} appear twice in one of them."
            )
        if len(unknown := other_keys.difference(keys)):
            raise InputError(
                f"{other.source} has runs that {inputs.source} lacks: {format_items(unknown)}."
            )
        other = other.drop_columns([columns[1]])
        cells = other.cells.astype(object).set_axis(other_keys).reindex(keys, fill_value="")
        source = (
            other.source
            if keys.equals(other_keys)
            else f"{other.source} (in the rows of {inputs.source})"
        )
        rows = other.cells.index if keys.equals(other_keys) else inputs.cells.index
        return replace(other, source=source, cells=cells.set_axis(rows)), [columns[0]]
    expected, actual = len(inputs.cells), len(other.cells)
    if actual < expected == actual + len(other.blank):  # a failed run left its row empty
        rows = sorted([*other.cells.index, *other.blank])
        return replace(other, cells=other.cells.reindex(rows, fill_value="")), []
    if actual != expected:
        raise InputError(
            f"{inputs.source} has {expected} runs but {other.source} has {actual}. Both need one "
            "row for each run, in the same order, with NaN for a failed run. Or name their run "
            "identifier with data.join, or a file with a column for each run with data.transpose."
        )
    return other, []


def _select_values(table: Table, selection: Selection | None, inputs: Table) -> list[str]:
    """Select a second file's columns; by default all but its labels and copies of the inputs."""
    if selection is not None:
        return table.select(selection)
    names = [
        name
        for name in table.select(None)
        if table.is_numeric(name) and not is_named_identifier(table, name)
    ]
    copies = {
        column
        for name, column in match_columns(names, list(inputs.cells)).items()
        if list(inputs.cells[name]) == list(table.cells[column])
    }
    return [name for name in names if name not in copies] or table.select(None)


def select_runs(
    table: Table,
    *,
    inputs: Selection | None,
    outputs: Selection | None,
    outputs_table: Table | None = None,
    gradients: Selection | None = None,
    gradients_table: Table | None = None,
    join: Selection | None = None,
) -> Runs:
    """Select the runs' columns by name, pattern or range.

    By default the inputs are the columns that are not outputs, gradients or identifiers. `join`
    names the run identifier of a second file, or is a pair of its names in the two files.
    """
    if outputs_table is None and outputs is None:
        raise InputError(
            f"Name the output with data.outputs, or its file with data.outputs_path. The columns "
            f"of {table.source} are {format_items(table.cells.columns, 12)}."
        )
    if join is not None and outputs_table is None and gradients_table is None:
        raise InputError("data.join needs a second file: data.outputs_path or data.gradients_path.")
    results, taken = (
        (table, []) if outputs_table is None else _align_rows(table, outputs_table, join)
    )
    output_names = _select_values(results, outputs, table)
    taken += output_names if results is table else []
    gradient_table, gradient_names = (
        table,
        [] if gradients is None or gradients_table else table.select(gradients),
    )
    taken += gradient_names
    if gradients_table is not None:
        gradient_table, keys = _align_rows(table, gradients_table, join)
        gradient_names, taken = _select_values(gradient_table, gradients, table), taken + keys
    input_names = [name for name in table.select(inputs) if name not in taken]

    y = results.numbers(output_names, gaps=True)
    failed = {name: y.index[y[name].isna()].tolist() for name in y if y[name].isna().any()}
    is_finished = y.notna().any(axis="columns").to_numpy()
    rows, notes = table.cells.index[is_finished], []
    if inputs is None or inputs == "*":
        identifiers = find_identifiers(table, input_names, rows, y[is_finished].to_numpy())
        input_names = [name for name in input_names if name not in identifiers]
        notes += [f"Identifiers and labels, not inputs: {format_items(identifiers)}."] * bool(
            identifiers
        )
        if results is table and inputs is None:
            reject_other_outputs(table, input_names, y)
    if not input_names:
        raise InputError(f"{table.source} has no input columns besides the outputs.")
    x = table.numbers(input_names, rows=rows)
    notes = [describe_columns("Inputs", x), *notes, *table.notes]
    notes += [describe_columns("Outputs", y)] * bool(y.attrs)
    notes += [] if outputs_table is None else outputs_table.notes
    values = None
    if gradient_names:
        ordered = match_gradient_columns(gradient_names, input_names, output_names)
        values = gradient_table.numbers(ordered, gaps=True).to_numpy()[is_finished]
        values = values.reshape(len(values), len(output_names), -1)
    return Runs(x.set_axis(y.index[is_finished]), y[is_finished], failed, notes, values)
