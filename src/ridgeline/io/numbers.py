"""Numbers as people and their programs spell them, with or without a unit."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from ridgeline.core.errors import InputError
from ridgeline.core.units import parse_unit

# What simulators and spreadsheets write where a run gave no value.
_NO_VALUE = re.compile(
    r"|[-–—]+|[+-]?(nan|inf|infinity)(\(ind\))?|n/?a|null|none|fail(ed)?|error"
    r"|#(n/a|div/0!|value!|num!|null!)|\*+",
    re.IGNORECASE,
)
_MARKS = {"point": ".", "comma": ","}
_EXPONENT = r"(?:[eEdD]([+-]?\d+)|(?<=\d)([+-]\d{3}))?"  # Fortran drops the letter past 99
_NUMBER = {
    mark: re.compile(
        rf"([+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’\xa0\u202f]\d{{3}})+(?!\d)|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)){_EXPONENT}\s*([^\d\s.,+-]\S*)?"
    )
    for mark, group in (".,", ",.")
}


class Amount(NamedTuple):
    """A cell's number, and its unit if it has one."""

    value: float
    unit: str = ""


class Percentage(float):
    """A workbook cell's number, which it shows as `shown` per cent."""

    shown: float


def _match(text: str, decimal: str) -> re.Match[str] | None:
    match = _NUMBER[decimal].fullmatch(text.replace("−", "-"))
    return match if match and (match[4] is None or parse_unit(match[4])) else None


def is_number(cell: object) -> bool:
    """Whether the cell holds a number, with either decimal mark and with or without a unit."""
    if isinstance(cell, str):
        return bool(_match(cell, ".") or _match(cell, ","))
    return isinstance(cell, Real)


def has_unit(cell: object) -> bool:
    match = isinstance(cell, str) and (_match(cell, ".") or _match(cell, ","))
    return bool(match and match[4])


def is_text(cell: object) -> bool:
    """Whether the cell holds something other than a number or a mark for no value."""
    return not is_number(cell) and not _NO_VALUE.fullmatch(str(cell))


def parse_cell(cell: object, decimal: str) -> Amount | None:
    """Parse a cell. Its value is NaN if it is empty or marks a failure; None is unreadable."""
    if isinstance(cell, Percentage):
        return Amount(float(f"{cell.shown:.15g}"), "%")
    if not isinstance(cell, str):
        return Amount(float(cell)) if isinstance(cell, Real) else None
    if (match := _match(cell, decimal)) is None:
        return Amount(math.nan) if _NO_VALUE.fullmatch(cell) else None
    digits = re.sub(rf"[^\d+\-{decimal}]", "", match[1]).replace(",", ".")
    return Amount(float(f"{digits}e{match[2] or match[3] or 0}"), match[4] or "")


def compute_resolution(cell: object, decimal: str) -> float:
    """Return the value of the last digit that a text cell shows, and 0 for any other cell."""
    if not isinstance(cell, str) or (match := _match(cell, decimal)) is None:
        return 0.0
    exponent = int(match[2] or match[3] or 0) - len(match[1].partition(decimal)[2])
    return 10.0 ** min(exponent, 300)


class ParsedColumn(NamedTuple):
    """`values` are NaN where a cell has none. `units` has each cell's, or is None if none has."""

    values: np.ndarray
    is_unreadable: np.ndarray
    units: np.ndarray | None = None


def parse_column(column: pd.Series, decimal: str) -> ParsedColumn:
    is_unreadable = np.zeros(len(column), bool)
    if pd.api.types.is_any_real_numeric_dtype(column):
        return ParsedColumn(column.to_numpy(float, na_value=np.nan), is_unreadable)
    cells = column.astype(object).fillna("").to_numpy()
    if decimal == "." and Percentage not in set(map(type, cells)):
        with suppress(TypeError, ValueError):  # most columns are plain, and convert at once
            return ParsedColumn(cells.astype(float), is_unreadable)
    amounts = [parse_cell(cell, decimal) for cell in cells]
    values = np.array([each.value if each else np.nan for each in amounts], float)
    units = np.array([each.unit if each else "" for each in amounts], object)
    is_unreadable = np.array([each is None for each in amounts], bool)
    return ParsedColumn(values, is_unreadable, units if units.any() else None)


def _suggests_grouping(ambiguous: list[str], integers: list[str], separator: str | None) -> bool:
    """Whether points as in "12.000" may group thousands, given the column's plain integers.

    A program writes 950.000 beside 12.000, or 12 beside 950, but not 12.000 beside 950.
    """
    has_padding = bool(integers) and any(text.endswith("0") for text in ambiguous)
    has_hundreds = any(len(text) == 3 for text in integers)
    if separator == ",":
        return has_padding and has_hundreds
    return separator == ";" or has_padding or has_hundreds


def detect_decimal_mark(
    columns: Iterable[Iterable[object]], separator: str | None, source: str, setting: str | None
) -> str:
    """Return the mark that `setting` names, or else that of the first cell with one reading.

    Raises:
        InputError: If the cells can be read with either mark, as different numbers.
    """
    if setting not in (None, *_MARKS):
        raise InputError(f"data.decimal is {setting!r}; it must be point or comma.")
    if setting is not None:
        return _MARKS[setting]
    examples: dict[str, str] = {}
    for column in columns:
        with_points, integers = [], []
        for cell in column:
            if not isinstance(cell, str):
                continue
            if "," not in cell and "." not in cell:
                integers.append(cell)
                continue
            matches = {mark: match for mark in ".," if (match := _match(cell, mark))}
            if len(matches) == 1:
                return next(iter(matches))
            if matches and "," in cell:
                examples["comma"] = cell
            elif matches:
                with_points.append(matches["."][1])
        if with_points:
            digits = [m[1].lstrip("+-") for cell in integers if (m := _match(cell, "."))]
            if _suggests_grouping(with_points, [each for each in digits if each != "0"], separator):
                examples.setdefault("point", with_points[0])
    if not examples:
        return "."
    if "comma" in examples and separator == ";":
        return ","
    mark, example = min(examples.items())
    raise InputError(
        f"{source}: the {mark} in {example!r} may mark decimals or thousands. "
        "Say which is the decimal mark, with data.decimal=comma or data.decimal=point."
    )
