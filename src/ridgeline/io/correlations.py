"""Correlations between inputs, as a list of pairs or as a matrix."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ridgeline.core.errors import InputError
from ridgeline.io.cells import match_column_name
from ridgeline.io.numbers import is_number
from ridgeline.io.parsing import Format, Line, read_rows
from ridgeline.io.sheets import Rows
from ridgeline.io.tables import read_name

_Entry = tuple[int, object, object, object]  # the row's number, two names and their correlation


def _parse_pairs(rows: Rows, is_value: Callable[[object], bool]) -> Iterator[_Entry]:
    for number, row in rows.items():
        first, second, *_ = *(cell for cell in row if cell != "" and not is_value(cell)), "", ""
        values = [cell for cell in row if is_value(cell)]
        # A second number may be the rest of one that a decimal comma cut in two.
        yield number, first, second, values[0] if len(values) == 1 else str(values)


def _parse_matrix(rows: Rows) -> Iterator[_Entry]:
    (_, header), *others = rows.items()
    shift = int(
        read_name(header[0]) in {read_name(row[0]) for _, row in others} - {""}
    )  # no corner
    for number, row in others:
        (_, first), *cells = ((k, cell) for k, cell in enumerate(row) if cell != "")
        for k, cell in cells:
            yield number, first, header[k - shift] if k - shift < len(header) else "", cell


def read_correlations(
    path: str | Path, names: Sequence[str], options: Format
) -> dict[tuple[str, str], float]:
    """Rows of two names and a number, or a matrix, whole or half, with names on both sides."""
    expected = "rows of two inputs' names and their correlation, or a matrix with names"

    def known(cell: str) -> bool:
        return bool(match_column_name(names, cell)) or is_number(cell)

    rows, _, decimal = read_rows(path, known, options, expected)

    def is_value(cell: object) -> bool:
        return is_number(cell) and not match_column_name(names, read_name(cell))

    entries = (
        _parse_pairs(rows, is_value) if any(map(is_value, rows[min(rows)])) else _parse_matrix(rows)
    )
    found: dict[tuple[str, str], float] = {}
    for number, first, second, cell in entries:
        line = Line(f"{path}, row {number}", {"the correlation": cell}, decimal)
        pair = []
        for name in map(read_name, (first, second)):
            if not match_column_name(names, name):
                raise line.build_error(f"{name!r} is not one of the inputs.")
            pair += match_column_name(names, name)
        if (amount := line.read_amount("the correlation")) is None:
            continue
        if amount.unit not in ("", "%"):
            raise line.build_error(f"a correlation has no unit; got {amount.unit!r}.")
        value = amount.value / (100 if amount.unit else 1)
        if pair[0] == pair[1] and value != 1:
            raise line.build_error(f"{pair[0]!r} needs another input to be correlated with.")
        if abs(value) > 1 or found.setdefault((pair[0], pair[1]), value) != value:
            raise line.build_error("give each correlation once, as a number from -1 to 1.")
    if not found:
        raise InputError(f"{path} needs {expected}.")
    return found
