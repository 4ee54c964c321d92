"""Curves in tables: wide, with a row for each run, or long, with a row for each point."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import convert_value, is_frequency_unit, parse_unit, select_common_unit
from ridgeline.io.cells import Selection, Table
from ridgeline.io.input_selection import describe_columns, find_identifiers, is_named_identifier
from ridgeline.io.runs import Runs
from ridgeline.representations.curves import on_one_grid

# A hyphen directly after a letter or digit joins words, as in "y-10", and is no sign.
_AMOUNT = re.compile(
    r"((?:(?<![^\W_])[-−])?(?:\d+(?:[.,]\d+)?|(?<![^\W_])\.\d+)(?:[eE][-+]?\d+)?)"
    r"(?:[\s_]*[\[(]?([^\W\d_]+|%|°[CF]?)(?![^\W_]))?"
)
_COMPLEX_PARTS = {
    "real": r"re|real",
    "imaginary": r"im|imag|imaginary",
    "decibels": r"db",
    "magnitude": r"mag|magnitude|abs|amplitude",
    "phase": r"phase|ang|angle|arg|deg",
}


class CurveRuns(NamedTuple):
    """Inputs, curves `(n, F, ...)` at the index `grid`, and their columns and units."""

    x: pd.DataFrame
    y: np.ndarray
    grid: np.ndarray
    notes: list[str]
    index_unit: str
    value_columns: Columns | None = None


def read_index_from_names(names: Sequence[str], target: str = "") -> tuple[np.ndarray, str] | None:
    """Read the one number that differs among names such as "t=500ms" and "t=1s".

    Returns:
        The numbers and their unit: `target` if one is given, hertz for frequencies, SI for mixed
        units, and otherwise their own. None if the names hold no such number.
    """
    amounts = [
        [
            (float(text.replace(",", ".").replace("−", "-")), unit if parse_unit(unit) else "")
            for text, unit in _AMOUNT.findall(name)
        ]
        for name in names
    ]
    if len({len(each) for each in amounts}) > 1:
        return None
    varying = [column for column in zip(*amounts, strict=True) if len(set(column)) > 1]
    if len(varying) != 1:
        return None
    subject = f"The index in the columns {format_items(names, 3)}"
    unit = select_common_unit([unit for value, unit in varying[0] if value or unit], subject)
    unit = target or ("Hz" if is_frequency_unit(unit) else unit)
    index = np.array([convert_value(value, own, unit, subject) for value, own in varying[0]])
    return (index, unit) if len(set(index)) == len(names) else None


def read_index_column(table: Table, name: str, target: str = "") -> tuple[pd.Series, str]:
    """Read a long table's index in `target`, in hertz if it is a frequency, or else as it is."""
    own = table.numbers([name]).attrs.get("units", {}).get(name, "")
    if re.search(r"(?i)hz", own or name) and not is_frequency_unit(own):
        raise InputError(
            f"{table.source}, column {name!r}: the frequency unit is unknown. Write Hz, kHz, MHz, "
            "GHz or THz, as in 'Freq [GHz]'."
        )
    unit = target or ("Hz" if is_frequency_unit(own) else own)
    index = table.numbers([name], units={name: unit})[name]
    return (index if unit == own else index.map(lambda value: float(f"{value:.15g}"))), unit


def combine_complex_parts(table: Table, names: Sequence[str]) -> np.ndarray:
    """Read pairs of columns as complex values `(n, pairs)`.

    A pair is a real and an imaginary part, or a magnitude and a phase, in the order that their
    names give. Columns whose names give none are a real and then an imaginary part.
    """
    if len(names) % 2:
        raise InputError("With data.complex, name the outputs in pairs: real and imaginary parts.")
    values, entries = table.numbers(names, gaps=True), dict[str, dict[str, str]]()
    for position, name in enumerate(names):
        part, stem = ("real", "imaginary")[position % 2], f"pair {position // 2}"
        for key, words in _COMPLEX_PARTS.items():
            if re.search(pattern := rf"(?i)(?<![a-z])({words})(?![a-z])", name):
                part, stem = (
                    key,
                    re.sub(
                        r"[\W_]",
                        "",
                        re.sub(rf"{pattern}|\[.*\]|\((deg|rad|°)\)|_(deg|rad)", "", name),
                    ),
                )
                break
        entries.setdefault(stem, {})[part] = name
    if len(names) == 2:
        entries = {"": {key: name for parts in entries.values() for key, name in parts.items()}}
    columns = []
    for parts in entries.values():
        if set(parts) == {"real", "imaginary"}:
            columns.append(values[parts["real"]] + 1j * values[parts["imaginary"]])
        elif set(parts) in ({"magnitude", "phase"}, {"decibels", "phase"}):
            unit = table.get_unit(parts["phase"]) or "".join(
                re.findall("deg|rad", parts["phase"].lower())[:1]
            )
            if not unit:
                raise InputError(f"{table.source}: add [deg] or [rad] to {parts['phase']!r}.")
            phase = values[parts["phase"]] * convert_value(1, unit, "rad", parts["phase"])
            size = (
                values[parts["magnitude"]]
                if "magnitude" in parts
                else 10 ** (values[parts["decibels"]] / 20)
            )
            columns.append(size * np.exp(1j * phase))
        else:
            raise InputError(
                f"{table.source}: the columns {format_items(names)} are not pairs of a real and an "
                "imaginary part, or of a magnitude and a phase."
            )
    return np.stack(columns, 1)


def _describe_index(index: np.ndarray, unit: str) -> str:
    extent = f"{index.min():g} to {index.max():g} {unit}".strip()
    return f"Index: {len(index)} values from {extent}."


def wide_curves(runs: Runs, index: list[float] | None) -> CurveRuns:
    """Without an `index`, it is read from the outputs' names, or else counts them from 0."""
    notes, y = [note for note in runs.notes if not note.startswith("Outputs:")], runs.y
    parsed = read_index_from_names(list(y.columns)) if index is None else (np.array(index), "")
    if parsed is None:
        parsed = np.arange(y.shape[1], dtype=float), ""
        notes.append("The outputs' names hold no index, so it counts them from 0.")
    if failed := sorted(set().union(*runs.failed.values()) - set(y.index)):
        notes.append(f"These rows have no values, and were left out: {format_items(failed)}.")
    # The unit in a heading such as "y 2 [s]" is the index's.
    units = {n: u for n, u in y.attrs.get("units", {}).items() if not (parsed[1] and u in n)}
    unit = select_common_unit(units.values(), "The curve") if units else ""
    scales = [convert_value(1, units.get(name, ""), unit, name) for name in y.columns]
    values = Columns(["y"], False, {"y": unit})
    notes += [_describe_index(*parsed), *[f"The curves are in {unit}."] * bool(unit)]
    return CurveRuns(runs.x, y.to_numpy() * scales, parsed[0], notes, parsed[1], values)


def long_curves(
    table: Table,
    index: str,
    inputs: Selection | None,
    outputs: Selection,
    run: str | None,
    *,
    is_complex: bool = False,
) -> CurveRuns:
    """A run is the rows that share their inputs, and their identifier if the table has one."""
    index_name, value_names = table.select(index)[0], table.select(outputs)
    keys = table.select(run) if run else []
    names = [name for name in table.select(inputs) if name not in (index_name, *value_names, *keys)]
    (at, unit), y = read_index_column(table, index_name), table.numbers(value_names, gaps=True)
    notes = [*table.notes]
    if inputs is None:
        is_label = {n: is_named_identifier(table, n) or not table.is_numeric(n) for n in names}
        names = [name for name in names if not (is_label[name] and table.cells[name].is_unique)]
        firsts = table.cells[keys + names].drop_duplicates().index
        curves = (
            y.groupby([table.cells[name] for name in keys + names]).transform("mean")
            if names
            else y
        )
        identifiers = find_identifiers(table, names, firsts, curves.loc[firsts].to_numpy())
        names = [name for name in names if name not in identifiers]
        keys += [name for name in identifiers if table.cells.loc[firsts, name].is_unique]
        notes += [f"Identifiers and labels, not inputs: {format_items(identifiers)}."] * bool(
            identifiers
        )
    if not names:
        raise InputError(f"{table.source} has no input columns besides the index and the outputs.")
    x = table.numbers(names)
    by = [*(table.cells[key] for key in keys), *(x[name] for name in names)]
    rows = [part.index for _, part in x.groupby(by, sort=False)]
    if len(rows) > len(x) / 2:
        raise InputError(
            f"In {table.source} the inputs change from row to row. Name those of a run with "
            "data.inputs, or omit other outputs with data.exclude."
        )
    labels = [
        str(table.cells.at[each[0], keys[0]]) if keys else f"at row {each[0]}" for each in rows
    ]
    columns: Columns | None = Columns.of(y, "y")
    if is_complex:
        y, columns = pd.DataFrame(combine_complex_parts(table, value_names), y.index), None
        if y.shape[1] > 1:
            raise InputError("With data.complex, name two outputs: the real and imaginary parts.")
    grid, values = on_one_grid([at[each] for each in rows], [y.loc[each] for each in rows], labels)
    x = x.loc[[each[0] for each in rows]].set_axis(labels)
    notes = [describe_columns("Inputs", x), _describe_index(grid.numpy(), unit), *notes]
    return CurveRuns(
        x, values.squeeze(2).numpy(), grid.numpy(), notes, unit or "Hz" * is_complex, columns
    )
