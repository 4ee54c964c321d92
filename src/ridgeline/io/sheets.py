"""A file's rows of cells, before any of them has a meaning."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ridgeline.io.numbers import is_number, is_text

Rows = dict[int, list[object]]  # cells, by the row's number in the file

SAMPLE_ROW_COUNT = 60
_SEPARATORS = ("\t", ";", ",", "|", " ")
_COMMENT = re.compile(r"\s*(#(?!N/A|DIV/0!|VALUE!|NUM!|NULL!)|%|//)+ *", re.IGNORECASE)
_NUMBERED_LABEL, _LEADING_NUMBER = re.compile(r"#\d+[\t;,| ]"), re.compile(r'[\s"]*[-+.]*\d')
# Aligned columns whose headings hold spaces: split at wide gaps, or keep a unit with its name.
_HEADING_GAPS = (r"\s{2,}|\t", r"\s{2,}|\t|(?<=[)\]])\s", r"\s+(?![(\[\s])")


@dataclass(frozen=True)
class Sheet:
    """`separator` is None for a workbook. `markers` has what was cut from each comment's start."""

    rows: Rows
    separator: str | None = None
    markers: Mapping[int, str] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The usual number of cells in a row of numbers."""
        widths: Counter[int] = Counter()
        rows = (row for number, row in self.rows.items() if number not in self.markers)
        for row in islice(rows, 4 * SAMPLE_ROW_COUNT):
            widths[len(row)] += sum(map(is_number, row))
        return max(widths, key=widths.__getitem__, default=0)

    def get_marked_row(self, number: int) -> list[object]:
        """Return a row with its comment marker, if it had one."""
        row = self.rows[number]
        if number not in self.markers:
            return row
        return [f"{self.markers[number]}{row[0] if row else ''}".strip(), *row[1:]]


def count_filled(row: Sequence[object]) -> int:
    return sum(cell != "" for cell in row)


def _split_at(lines: Sequence[str], separator: str) -> Rows:
    if separator == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return {reader.line_num: [cell.strip() for cell in row] for row in reader}  # noqa: B035


def _rejoin_headings(sheet: Sheet, lines: Sequence[str]) -> None:
    """Split each line of words above the numbers into one heading for each column, if it can be."""
    width = sheet.width
    for number, row in sheet.rows.items():
        if len(row) == width and number not in sheet.markers and any(map(is_number, row)):
            break
        if len(row) > width > 1 and '"' not in (line := lines[number - 1].strip()):
            splits = (re.split(gap, line) for gap in _HEADING_GAPS)
            row[:] = next((cells for cells in splits if len(cells) == width), row)


def split_text(lines: Sequence[str], is_known: Callable[[object], bool] | None = None) -> Sheet:
    """Split lines at the separator under which most of the text is recognised.

    Args:
        lines: The file's lines.
        is_known: Whether a cell is one of the words that this kind of table has. A row of those
            counts for more than any rows of numbers.
    """
    has_leading_numbers = any(map(_LEADING_NUMBER.match, lines))
    markers = {
        number: match[0]
        for number, line in enumerate(lines, 1)
        if (match := _COMMENT.match(line))
        and (has_leading_numbers or not _NUMBERED_LABEL.match(line))
    }
    lines = [line[len(markers.get(number, "")) :] for number, line in enumerate(lines, 1)]
    every = range(len(lines))
    positions = [*every[:SAMPLE_ROW_COUNT], *every[SAMPLE_ROW_COUNT:][-SAMPLE_ROW_COUNT:]]
    sample_markers = {k: "" for k, position in enumerate(positions, 1) if position + 1 in markers}

    def score_separator(separator: str) -> tuple[int, int, bool, int]:
        sample = Sheet(_split_at([lines[k] for k in positions], separator), None, sample_markers)
        known_counts = (sum(map(is_known, row)) for row in sample.rows.values()) if is_known else ()
        if known_count := next((count for count in known_counts if count > 1), 0):
            return known_count, 0, False, 0
        width = sample.width
        full = [row for row in sample.rows.values() if len(row) == width]
        numbers = [str(cell) for row in full for cell in row if is_number(cell)]
        # Ties go to the reading that has a header, and then to the one with more numbers.
        has_header = bool(full) and any(map(is_text, full[0]))
        return 0, sum(len(text) + 1 for text in numbers), has_header, len(numbers)

    separator = max(_SEPARATORS, key=score_separator)
    sheet = Sheet(_split_at(lines, separator), separator, markers)
    if separator == " ":
        _rejoin_headings(sheet, lines)
    return sheet


def transpose_sheet(sheet: Sheet) -> tuple[Sheet, bool]:
    """Turn a column for each run into a row for each.

    Returns:
        The sheet, and whether its first row is known to be a header.
    """
    width = sheet.width
    rows = [
        row for n, row in sheet.rows.items() if n not in sheet.markers and count_filled(row) > 1
    ]
    rows = [row for row in rows if len(row) >= width - 1]
    if rows and len(rows[0]) == width - 1:  # the runs' names have no corner cell
        rows[0] = ["", *rows[0]]
    columns = zip(*((row + [""] * width)[:width] for row in rows), strict=True)
    # Beside the runs' names, a heading unlike theirs marks a column of names or index values.
    stems = [re.sub(r"\d+", "", str(cell)) for cell in rows[0][:2]] if rows else []
    has_header = len(set(stems)) > 1 and not any(map(is_number, rows[0]))
    separator = "\t" if sheet.separator == " " else sheet.separator  # no cell is missing now
    return Sheet(dict(enumerate(map(list, columns), 1)), separator), has_header
