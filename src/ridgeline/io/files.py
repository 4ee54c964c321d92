"""Opening a user's file, with its failures put in the user's terms."""

__lazy_modules__ = ["openpyxl"]

import csv
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import openpyxl

from ridgeline.core.errors import InputError, format_items
from ridgeline.io.numbers import Percentage
from ridgeline.io.sheets import Rows

if TYPE_CHECKING:
    from openpyxl.cell.read_only import EmptyCell, ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_FILE_BYTES, MAX_TEXT_BYTES = 2**32, 2**29
WORKBOOKS, PARQUET, ARRAYS = (".xlsx", ".xlsm"), (".parquet", ".pq"), (".npy", ".npz")
_READ_ERROR_TYPES = (
    OSError,
    ValueError,
    LookupError,
    EOFError,
    ImportError,
    csv.Error,
    zipfile.BadZipFile,
)


@contextmanager
def reading(path: str | Path, encoding: str) -> Iterator[Path]:
    """A file that exists and is not too large. Errors in reading it become `InputError`s."""
    file = Path(path).expanduser()
    ending = file.suffix.lower()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    limit = MAX_FILE_BYTES if ending in PARQUET + ARRAYS else MAX_TEXT_BYTES
    if file.stat().st_size > limit:
        raise InputError(f"{file} is over the limit of {limit >> 20} MiB for its kind. Split it.")
    if ending in (".xls", ".ods"):
        raise InputError(f"{file} is in a format that cannot be read. Save it as .xlsx.")
    try:
        yield file
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
            "encoding, such as data.encoding=cp1252 or data.encoding=utf-16."
        ) from error
    except _READ_ERROR_TYPES as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def _read_cell_value(cell: "ReadOnlyCell | EmptyCell") -> object:
    value = cell.value
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int | float) and "%" in cell.number_format:
        # A quoted or escaped sign is only a label, and does not scale the number.
        labelled = '%"' in cell.number_format or "\\%" in cell.number_format
        value = Percentage(value)
        value.shown = float(value) if labelled else 100 * value
    return "" if value is None else value


def _read_rows(sheet: "ReadOnlyWorksheet") -> Rows:
    sheet.reset_dimensions()  # other programs often state them wrongly
    rows = [[_read_cell_value(cell) for cell in row] for row in sheet.rows]
    while rows and all(cell == "" for cell in rows[-1]):
        rows.pop()
    width = max((k for row in rows for k, cell in enumerate(row, 1) if cell != ""), default=0)
    return {number: (row + [""] * width)[:width] for number, row in enumerate(rows, 1)}


def read_sheet(file: Path, sheet: str | None, usable: Callable[[Rows], bool]) -> Rows:
    """The named sheet of a workbook, or else its only `usable` one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and drop-down lists
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheets = {each.title: _read_rows(each) for each in book.worksheets}
    if sheet is None:
        usable_names = [name for name, rows in sheets.items() if usable(rows)]
        if len(usable_names) > 1:
            raise InputError(
                f"{file} has data in sheets {format_items(usable_names)}. Choose with data.sheet."
            )
        sheet = (usable_names or list(sheets))[0]
    if str(sheet) not in sheets:
        raise InputError(f"{file} has no sheet {sheet!r}. Its sheets are {format_items(sheets)}.")
    return sheets[str(sheet)]
