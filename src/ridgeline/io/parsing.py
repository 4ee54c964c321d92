"""Small tables that people type, whose headings are known words."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import split_heading
from ridgeline.io.files import WORKBOOKS, read_sheet, reading
from ridgeline.io.layout import is_units_row, read_unit
from ridgeline.io.numbers import Amount, detect_decimal_mark, is_number, parse_cell
from ridgeline.io.sheets import Rows, Sheet, count_filled, split_text
from ridgeline.io.tables import read_name

_REMARKS = "note", "notes", "comment", "comments", "description", "remark", "remarks"
_PLUS_MINUS = re.compile(r"^(±|\+/?-)\s*")


@dataclass(frozen=True)
class Format:
    """What may have to be said of a file, where it cannot be found."""

    sheet: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class Line:
    """One row's cells, and the `units` of their columns, by heading."""

    location: str
    cells: Mapping[str, object]
    decimal: str
    units: Mapping[str, str] = field(default_factory=dict)

    def build_error(self, message: str) -> InputError:
        return InputError(f"{self.location}: {message}")

    def get_text(self, heading: str) -> str:
        return read_name(self.cells.get(heading, ""))

    def read_amount(self, heading: str) -> Amount | None:
        """Read a number that may have ± before it, in its own unit or its column's, or None."""
        cell, text = self.cells.get(heading, ""), self.get_text(heading)
        if text.lower() in ("", "-", "–", "—", "n/a", "na", "none"):
            return None
        amount = parse_cell(
            _PLUS_MINUS.sub("", text) if isinstance(cell, str) else cell, self.decimal
        )
        if amount is None or not math.isfinite(amount.value):
            raise self.build_error(f"{heading} is {text!r}, which is not a finite number.")
        return amount._replace(unit=amount.unit or self.units.get(heading, ""))


def read_rows(
    path: str | Path, is_known: Callable[[str], bool], options: Format, expected: str
) -> tuple[Rows, list[str], str]:
    """Read the filled rows from the first with two known cells on.

    Returns:
        Those rows, the units in a row under the first, and the decimal mark.
    """

    def is_known_cell(cell: object) -> bool:
        return is_known(read_name(cell))

    def find_first_row(rows: Rows) -> int:
        return next((n for n, row in rows.items() if sum(map(is_known_cell, row)) > 1), 0)

    with reading(path, options.encoding) as file:
        if file.suffix.lower() in WORKBOOKS:
            sheet = Sheet(read_sheet(file, options.sheet, lambda rows: bool(find_first_row(rows))))
        else:
            with file.open(encoding=options.encoding) as text:
                sheet = split_text(list(text), is_known_cell)
    rows = {
        number: sheet.get_marked_row(number)
        for number, row in sheet.rows.items()
        if count_filled(row)
        and (number not in sheet.markers or (sheet.separator != " " and count_filled(row) > 1))
    }
    if not (first := find_first_row(rows)):
        raise InputError(f"{file} needs {expected}.")
    rows, units = {number: row for number, row in rows.items() if number >= first}, []
    second = [*rows.values(), [], []][1]
    if (
        is_units_row(second)
        and not read_unit(second[0])
        and not all(map(is_number, filter(None, second)))
    ):
        units = [*map(read_unit, rows.pop([*rows][1]))]
    widths = [len(row) for row in rows.values()]
    if sheet.separator == " " and any(width < max(widths) for width in widths[1:]):
        raise InputError(f"{file} is separated by spaces, so write - in its empty cells.")
    texts = [_PLUS_MINUS.sub("", c) for row in rows.values() for c in row if isinstance(c, str)]
    return rows, units, detect_decimal_mark([texts], sheet.separator, str(file), options.decimal)


def _split_heading(cell: object) -> tuple[str, str]:
    """Return a heading's words, in lower case with single spaces, and its unit."""
    text = re.sub(r"(?i)[\s_]*(?:in )?(?:%|percent|pct)$", " [%]", read_name(cell))
    words, unit = split_heading(text)
    return re.sub(r"[\s_.-]+", " ", words.casefold()).strip(), unit


def read_form(
    path: str | Path, headings: Mapping[str, Sequence[str]], options: Format
) -> Iterator[Line]:
    """Read the rows under these `headings`, each of which has other spellings too.

    A column "unit" is read too, and columns of notes are skipped. An unknown column is an error,
    since a misspelt heading would otherwise be read as an empty column.
    """
    spellings = {word: key for key, others in headings.items() for word in (key, *others)}
    spellings |= {"unit": "unit", "units": "unit"}
    expected = f"a row of headings, among them {format_items(headings)}"
    rows, row_units, decimal = read_rows(
        path, lambda cell: _split_heading(cell)[0] in spellings, options, expected
    )
    header = rows.pop(min(rows))
    words, heading_units = zip(*map(_split_heading, header), strict=True)
    if unknown := [
        c for c, word in zip(header, words, strict=True) if word not in ("", *spellings, *_REMARKS)
    ]:
        raise InputError(
            f"{path} has the heading {format_items(unknown)}. Use {format_items(headings)} or "
            "'note'."
        )
    columns = {k: spellings[word] for k, word in enumerate(words) if word in spellings}
    if len(set(columns.values())) < len(columns):
        raise InputError(f"{path} has two columns that mean the same: {format_items(header)}.")
    units = {key: heading_units[k] or "".join(row_units[k : k + 1]) for k, key in columns.items()}
    width = max(k for k, cell in enumerate(header, 1) if cell != "")
    for number, row in rows.items():
        cells = {key: row[k] for k, key in columns.items() if k < len(row) and row[k] != ""}
        line = Line(f"{path}, row {number}", cells, decimal, units)
        if any(cell != "" for cell in row[width:]):
            raise line.build_error("it has more cells than headings. Look for a stray separator.")
        if cells and row != header:
            yield line
