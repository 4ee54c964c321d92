"""A table's cells as they were found, and the columns of numbers in them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import pandas as pd

from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.names import match_columns
from ridgeline.core.units import get_conversion, select_common_unit, split_heading
from ridgeline.io.numbers import ParsedColumn, is_number, is_text, parse_column

_QUANTITY = re.compile(r"[-+]?\d*[.,]\d+\s*[^\d\s.,:/-]")
Selection = str | int | Sequence[str | int]


def match_column_name(names: Sequence[str], name: str) -> list[str]:
    """Return the one of `names` that is `name`, apart from letter case or a unit, or none."""
    return [name] if name in names else list(match_columns(names, [name]).values())


def match_column_pattern(names: Sequence[str], pattern: str) -> list[str]:
    """Return the names that fit a shell-style pattern, in its letter case if any do."""
    return [name for name in names if fnmatchcase(name, pattern)] or [
        name for name in names if fnmatchcase(name.casefold(), pattern.casefold())
    ]


def _match_column_range(names: list[str], text: str) -> list[str]:
    """Return the names in the inclusive range "first:last", of which either may be empty."""
    for position in (k for k, character in enumerate(text) if character == ":"):
        first, last = text[:position].strip(), text[position + 1 :].strip()
        ends = (match_column_name(names, first) if first else names[:1]) + (
            match_column_name(names, last) if last else names[-1:]
        )
        if len(ends) == 2:
            return names[names.index(ends[0]) : names.index(ends[1]) + 1]
    return []


def _convert_to_list(selection: Selection) -> list[str]:
    return [*map(str, [selection] if isinstance(selection, str | int) else selection)]


@dataclass(frozen=True)
class Table:
    """A file's cells, indexed by their row number in it.

    Attributes:
        source: The file's name, for messages.
        cells: The runs. Columns without a name are named by their position.
        decimal: The decimal mark.
        index_column: The column that the file's writer added to number the rows.
        blank: The numbers of the blank rows.
        skipped: Those of notes and repeated headers.
        ragged: Those that had too few cells to tell which was missing, and are left empty.
        arrays: The columns of each array of an .npz file.
        units: The units that the file states apart from the headings, by column.
        other_rows: The rows that are commented out, or are statistics of the runs.
    """

    source: str
    cells: pd.DataFrame
    decimal: str = "."
    index_column: str | None = None
    blank: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    ragged: list[int] = field(default_factory=list)
    arrays: dict[str, list[str]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    other_rows: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def notes(self) -> list[str]:
        """Sentences that list the rows that are not among `cells`."""
        omitted = sorted([*self.skipped, *self.other_rows.index.tolist()])
        return [
            f"{self.source}: rows that {reason} were left out: {format_items(rows, 20)}."
            for rows, reason in ((omitted, "are not runs"), (self.ragged, "have too few cells"))
            if rows
        ]

    def select(self, selection: Selection | None) -> list[str]:
        """Select columns by name, shell-style pattern or range; for None, all but a row index."""
        names = list(self.cells.columns)
        if selection is None:
            return [name for name in names if name != self.index_column]
        selected: list[str] = []
        for text in _convert_to_list(selection):
            matches = (
                match_column_name(names, text)
                or self.arrays.get(text)
                or match_column_pattern(names, text)
                or _match_column_range(names, text)
            )
            if not matches:
                raise InputError(
                    f"{self.source} has no column {text!r}. Its columns are "
                    f"{format_items(names, 12)}."
                )
            selected += matches
        return list(dict.fromkeys(selected))

    def drop_columns(self, names: Sequence[str]) -> "Table":
        index_column = None if self.index_column in names else self.index_column
        arrays = {key: [n for n in each if n not in names] for key, each in self.arrays.items()}
        cells, other_rows = (
            each.drop(columns=names, errors="ignore") for each in (self.cells, self.other_rows)
        )
        return replace(
            self, cells=cells, other_rows=other_rows, index_column=index_column, arrays=arrays
        )

    def restore_rows(self, names: Sequence[str]) -> "Table":
        """Put back the `other_rows` that have a number in each of the columns `names`."""
        if self.other_rows.empty:
            return self
        is_readable = self.other_rows[list(names)].map(is_number).all(axis="columns")
        cells = pd.concat([self.cells, self.other_rows[is_readable]]).sort_index()
        return replace(self, cells=cells, other_rows=self.other_rows[~is_readable])

    @cached_property
    def _parsed_columns(self) -> dict[str, ParsedColumn]:
        return {}

    def parse(self, name: str, rows: pd.Index | None = None) -> ParsedColumn:
        """Parse a column, or its `rows`. The result is shared, and must not be modified."""
        if name not in self._parsed_columns:
            self._parsed_columns[name] = parse_column(self.cells[name], self.decimal)
        values, is_unreadable, units = parsed = self._parsed_columns[name]
        if rows is None or len(rows) == len(self.cells):
            return parsed
        kept = self.cells.index.get_indexer(rows)
        return ParsedColumn(
            values[kept], is_unreadable[kept], None if units is None else units[kept]
        )

    def is_numeric(self, name: str) -> bool:
        """Whether the column holds numbers, even if a minority of its cells are typing errors."""
        if not self.parse(name).is_unreadable.any():
            return True
        sample = self.cells[name].iloc[:: 1 + len(self.cells) // 50].dropna().tolist()
        # A decimal with an unknown unit is a number that cannot be read, and not a label.
        texts = [cell for cell in sample if is_text(cell) and not _QUANTITY.match(str(cell))]
        return len(texts) <= sum(is_number(cell) or is_text(cell) for cell in sample) / 2

    def matching(self, expected: Columns, selection: Selection | None) -> list[str]:
        """Return the column for each of a model's inputs or outputs.

        They are matched by name. Failing that they are taken in order, but only where one side
        has no names or `selection` lists them one by one.
        """
        offered, names = self.select(selection), list(expected.names)
        if len(matches := match_columns(offered, names)) == len(names):
            return list(matches.values())
        if selection is None and len(offered) != len(names):
            offered = [name for name in offered if self.is_numeric(name)]
        is_listed = len(_convert_to_list([] if selection is None else selection)) == len(names)
        is_numbered = any(all(name.isdigit() for name in each) for each in (offered, names))
        is_crossed = any(
            offered[k : k + 1] != [matches[n]] for k, n in enumerate(names) if n in matches
        )
        if expected.named and not is_numbered and (not is_listed or is_crossed):
            missing = [name for name in names if name not in matches]
            raise InputError(
                f"{self.source} lacks the model's columns {format_items(missing)}. If it has them "
                "under "
                f"other names, list all in the model's order ({format_items(names)}) with "
                "data.inputs "
                "or data.outputs."
            )
        if len(offered) != len(names):
            raise InputError(
                f"{self.source} offers {len(offered)} columns for the model's {len(names)} "
                f"({format_items(names)}). List them in that order with data.inputs or "
                "data.outputs."
            )
        return offered

    def read_columns(
        self, expected: Columns, selection: Selection | None = None, *, gaps: bool = False
    ) -> pd.DataFrame:
        """Read a model's columns, under its names and in its units."""
        names = dict(zip(self.matching(expected, selection), expected.names, strict=True))
        aside = match_columns([n for n in self.cells if n not in names], list(expected.set_aside))
        names |= {column: name for name, column in aside.items()}
        units = {column: expected.get_unit(name) for column, name in names.items()}
        values = self.numbers(list(names), gaps=gaps, units=units).rename(columns=names)
        expected.validate_set_aside(values)
        return values[list(expected.names)]

    def get_unit(self, name: str) -> str:
        """Return the unit that the row of units or the heading gives a column, or ""."""
        return self.units.get(name) or split_heading(name)[1]

    def numbers(
        self,
        names: Sequence[str],
        *,
        rows: pd.Index | None = None,
        gaps: bool = False,
        units: Mapping[str, str] | None = None,
    ) -> pd.DataFrame:
        """Read columns as floats, with their units in the result's `attrs["units"]`.

        Args:
            names: The columns.
            rows: The rows' numbers; by default all.
            gaps: Whether a cell that holds no finite value is NaN, and not an error.
            units: The unit to convert each column to, "" if it is not known. By default a column
                keeps its own, or is converted to SI if it has several.
        """
        rows = self.cells.index if rows is None else rows
        values, result_units = {}, {}
        for name in names:
            parsed = self.parse(name, rows)
            is_finite = np.isfinite(parsed.values)
            if len(invalid := np.flatnonzero(parsed.is_unreadable if gaps else ~is_finite)):
                raise self._build_cell_error(rows[invalid[0]], name)
            parsed = parsed._replace(values=np.where(is_finite, parsed.values, np.nan))
            values[name], unit = self._convert_units(name, parsed, (units or {}).get(name))
            if unit:
                result_units[name] = unit
        frame = pd.DataFrame(values, index=rows)
        if result_units:
            frame.attrs["units"] = result_units
        return frame

    def _convert_units(
        self, name: str, parsed: ParsedColumn, target: str | None
    ) -> tuple[np.ndarray, str]:
        subject, column_unit, values = (
            f"{self.source}, column {name!r}",
            self.get_unit(name),
            parsed.values,
        )
        if parsed.units is None:
            scale, offset = get_conversion(column_unit, target or "", subject)
            return values * scale + offset, target or column_unit
        units = np.where(parsed.units == "", column_unit, parsed.units)
        if "%" not in (column_unit, target):  # a percentage is a fraction, as in a workbook
            values, units = (
                np.where(units == "%", values / 100, values),
                np.where(units == "%", "", units),
            )
        # Zero and an empty cell are the same in any unit.
        stated = list(dict.fromkeys(units[(units != "") | (abs(values) > 0)])) or [""]
        unit = select_common_unit(stated, subject)
        if target == "" and unit not in (column_unit, *stated[:1]):
            raise InputError(
                f"{subject} mixes {format_items(stated)}, and the model's unit is not known. "
                "Use one unit."
            )
        unit = target or column_unit or unit
        for source in stated:
            scale, offset = get_conversion(source, unit, subject)
            if (scale, offset) != (1, 0):  # rounded, so that 900um and 0.9mm are the same number
                converted = values[units == source] * scale + offset
                values[units == source] = [float(f"{value:.15g}") for value in converted]
        return values, unit

    def _build_cell_error(self, row: int, name: str) -> InputError:
        cell = str(self.cells.at[row, name])
        if row in self.ragged:
            return InputError(f"{self.source}, row {row} has too few cells. Complete or delete it.")
        problem = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
        return InputError(
            f"{self.source}, row {row}, column {name!r}: {problem}. Correct the cell, or omit the "
            "column with data.exclude."
        )
