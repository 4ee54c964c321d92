"""Finding the table in a sheet: its header, its units and its rows."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ridgeline.core.units import parse_unit, split_heading
from ridgeline.io.numbers import has_unit, is_number, is_text
from ridgeline.io.sheets import SAMPLE_ROW_COUNT, Rows, Sheet, count_filled

_NO_UNIT = re.compile(r"|[-–—]+|1([.,]0*)?(e[-+]?0+)?|n/?a|none|units?:?", re.IGNORECASE)


class Layout(NamedTuple):
    """A table's header, if it has one, each column's unit, and its rows.

    `rows` includes the comments that could be rows. `blank` ones lie among or after them, and
    `skipped` ones are notes and repeated headers.
    """

    header: list[object] | None
    units: list[str]
    rows: Rows
    blank: list[int]
    skipped: list[int]


def read_unit(cell: object) -> str:
    """Return the unit in a cell of a units row, without brackets; "" if it marks none."""
    text = re.sub(r"^[\[(](.*)[\])]$", r"\1", str(cell)).strip()
    return "" if _NO_UNIT.fullmatch(text) else text


def is_units_row(row: Sequence[object], *, allow_unknown: bool = False) -> bool:
    """Whether each cell is a known unit, is in brackets or marks no unit, and some are text.

    With `allow_unknown`, other text may stand beside a known unit.
    """
    cells = [(str(cell), read_unit(cell)) for cell in row if cell != ""]
    is_known = [bool(unit) and (unit != text or bool(parse_unit(unit))) for text, unit in cells]
    others = [text for (text, unit), flag in zip(cells, is_known, strict=True) if unit and not flag]
    if others and not (allow_unknown and any(is_known) and all(map(is_text, others))):
        return False
    return any(not is_number(text) for text, _ in cells)


def _find_header(sheet: Sheet) -> tuple[int | None, int]:
    """Return the numbers of the header's row, if there is one, and of the first row of values."""
    rows, width = sheet.rows, sheet.width
    full = (
        row for n, row in reversed(rows.items()) if len(row) == width and n not in sheet.markers
    )
    sample = list(islice((row for row in full if any(map(is_number, row))), SAMPLE_ROW_COUNT))
    filled_count = max(map(count_filled, sample), default=width)
    numeric = [
        k for k in range(width) if 2 * sum(is_number(row[k]) for row in sample) >= len(sample)
    ]
    # Above plain numbers, "500ms" is a heading.
    is_plain = not any(
        has_unit(row[k]) for row in sample[: max(1, len(sample) - 1)] for k in numeric
    )
    positions = [str(k) for k in range(width)]
    headers: list[int] = []
    for number, row in rows.items():
        cells = [row[k] for k in numeric if k < len(row)]
        heading_count = sum(map(has_unit, cells)) if is_plain and not headers else 0
        text_count = sum(map(is_text, cells)) + heading_count
        number_count = sum(map(is_number, cells)) - heading_count
        if number in sheet.markers and number_count:
            continue
        is_units = (
            len(row) <= width
            and is_units_row(row, allow_unknown=sheet.separator != " ")
            and (text_count or not number_count)
        )
        if headers[-1:] == [number - 1] and is_units and any(map(is_text, row)):
            return headers[-1], number + 1
        is_wide = len(row) >= width - 1 and (
            count_filled(row) >= filled_count - (row[:1] == [""] or filled_count > 2)
        )
        # pandas heads an array with 0, 1, 2…, after an empty cell if it writes the index.
        is_counting = width > 1 and [*map(str, row)] in (positions, ["", *positions[:-1]])
        # Such as "x, y, 0.1, 0.2", but not a title such as "Runs, 200".
        is_mixed = is_wide and text_count and number_count and is_text(row[0]) and width > 2
        if not headers and (is_counting or is_mixed):
            return number, number + 1
        if is_wide and text_count and not number_count:
            headers += [number] * (len(row) <= width or sheet.separator != " ")
        elif number_count and (
            headers or (len(row) == width and 2 * count_filled(row) > filled_count)
        ):
            if not headers and text_count >= number_count:  # fewer are typing errors in a run
                return number, number + 1
            break
    if not headers:
        return None, number if rows else 1
    headers = [header for header in headers if header not in sheet.markers] or headers
    most = max(min(count_filled(rows[header]), filled_count) for header in headers)
    *earlier, last = (header for header in headers if count_filled(rows[header]) >= most)
    # Between spaces, the row above may as well be the words of a title.
    has_units = earlier[-1:] == [last - 1] and width > 1 and sheet.separator != " "
    return earlier[-1] if has_units else last, last + 1


def _find_units(sheet: Sheet, header_row: int, first_row: int) -> list[str]:
    """Read the row of units, or those of a row above the header that describes its names."""
    header = [*map(str, sheet.rows[header_row])]
    if first_row > header_row + 1:
        return [*map(read_unit, sheet.rows[header_row + 1])]
    units = [""] * len(header)
    for number, row in sheet.rows.items():
        if number >= header_row:
            break
        for k, (name, cell) in enumerate(zip(header, map(str, row), strict=False)):
            if name and cell.startswith(f"{name} "):
                units[k] = split_heading(cell)[1]
    return units


def locate_table(sheet: Sheet, header_row: int | None) -> Layout:
    """Tell the rows of values from titles, units, repeated headers and notes.

    Args:
        sheet: The file's rows.
        header_row: The header's number in the file, 0 if there is none, or None to find it.
    """
    if header_row is None:
        header_row, first_row = _find_header(sheet)
    else:
        has_units = bool(header_row) and is_units_row(sheet.rows.get(header_row + 1, []))
        first_row = header_row + 1 + has_units
    header, width = sheet.rows.get(header_row or 0), sheet.width
    units = [] if header is None else _find_units(sheet, header_row or 0, first_row)
    repeated = (header, sheet.rows.get(first_row - 1)) if header else ()
    layout = Layout(header, units, {}, [], [])
    for number, row in sheet.rows.items():
        if number < first_row:
            continue
        has_numbers = any(map(is_number, row))
        if number in sheet.markers:
            is_note = not has_numbers or len(row) != width
        else:
            is_words = width > 1 and not has_numbers and any(map(is_text, row))
            is_note = is_words and (
                count_filled(row) == 1 or sheet.separator == " " or not layout.rows
            )
        if not count_filled(row) and number not in sheet.markers:
            layout.blank.append(number)
        elif is_note or row in repeated:
            layout.skipped.append(number)
        else:
            layout.rows[number] = sheet.get_marked_row(number)
    return layout
