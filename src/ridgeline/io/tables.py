"""Reading and writing tables in text, Excel, Parquet and NumPy files."""

from collections import Counter
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from ridgeline.core.errors import InputError, format_items
from ridgeline.io.cells import Table
from ridgeline.io.files import ARRAYS, PARQUET, WORKBOOKS, read_sheet, reading
from ridgeline.io.layout import locate_table
from ridgeline.io.numbers import detect_decimal_mark, is_number
from ridgeline.io.sheets import Sheet, split_text, transpose_sheet
from ridgeline.io.statistics_rows import find_statistics_rows

# Text that starts so is written behind an apostrophe, and a name is read back without it.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_name(cell: object) -> str:
    """The name that a cell holds, with plain spaces and without the guard of `write_table`."""
    name = " ".join(str(cell).split())
    return name[1:] if name[:1] == "'" and name[1:].startswith(_FORMULA_PREFIXES) else name


def _named(cells: pd.DataFrame, source: str) -> pd.DataFrame:
    names = [read_name(name) or str(k) for k, name in enumerate(cells.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{source} has several columns named {format_items(repeated)}. Rename them."
        )
    return cells.set_axis(names, axis="columns")


def _build_table(source: str, sheet: Sheet, decimal: str | None, header_row: int | None) -> Table:
    header, units, rows, blank, skipped = locate_table(sheet, header_row)
    if not any(
        is_number(cell) for n, row in rows.items() if n not in sheet.markers for cell in row
    ):
        raise InputError(f"{source} has no rows of numbers.")
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    if (
        header is not None
        and len(header) == width - 1
        and any(row[-1] != "" for row in rows.values())
    ):
        labels = [str(row[0]) for row in rows.values()]
        if all(label.isdigit() or not is_number(label) for label in labels):
            header, units = ["", *header], ["", *units]  # R leaves the row names without a heading
    if header is not None:
        width = len(header)
    ragged = []
    for number, row in rows.items():
        if any(cell != "" for cell in row[width:]):
            raise InputError(
                f"{source}, row {number} has {len(row)} cells where {width} were expected. Look "
                "for a stray separator or an unquoted name, or set data.header_row."
            )
        if len(row) < width and sheet.separator == " ":
            ragged.append(number)
            row.clear()
        row[:] = row[:width] + [""] * (width - len(row))
    names = header or [""] * width
    cells = pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)
    is_used = (cells != "").any().to_numpy() | (cells.columns != "")
    cells, units = cells.loc[:, is_used], list(compress(units + [""] * width, is_used))
    index_column = None
    if header is not None and cells.columns[0] in ("", "Unnamed: 0"):
        index_column = "index" if "index" not in header else "row index"
        cells.columns = pd.Index([index_column, *cells.columns[1:]])
    cells = _named(cells, source)
    runs = cells[~cells.index.isin(list(sheet.markers))]
    mark = detect_decimal_mark(runs.to_numpy().T, sheet.separator, source, decimal)
    runs = runs.drop(index=find_statistics_rows(runs, mark))
    stated = {name: unit for name, unit in zip(cells.columns, units, strict=True) if unit}
    other_rows = cells.drop(index=runs.index)
    return Table(
        source,
        runs,
        mark,
        index_column,
        blank,
        skipped,
        ragged,
        units=stated,
        other_rows=other_rows,
    )


def _split_array_columns(name: str, array: np.ndarray, source: str) -> dict[str, np.ndarray]:
    if array.ndim > 2:
        raise InputError(f"{source} holds an array of shape {array.shape}; a table has two axes.")
    if array.ndim == 1:
        return {name or "0": array}
    return {f"{name}{k}": column for k, column in enumerate(array.T)}


def _build_table_from_frame(path: Path, cells: pd.DataFrame) -> Table:
    return Table(str(path), _named(cells, str(path)).set_axis(range(1, len(cells) + 1)))


def _read_arrays(path: Path, transpose: bool) -> Table:
    with path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    if "" in arrays and arrays[""].dtype.names:
        return _build_table_from_frame(path, pd.DataFrame(arrays[""]))
    arrays = {name: array.T if transpose else array for name, array in arrays.items() if array.ndim}
    if len({len(array) for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"{path}: every array needs one row for each run, but it holds {shapes}.")
    parts = {name: _split_array_columns(name, array, str(path)) for name, array in arrays.items()}
    table = _build_table_from_frame(
        path, pd.concat(map(pd.DataFrame, parts.values()), axis="columns")
    )
    return replace(table, arrays={name: list(columns) for name, columns in parts.items()})


def read_table(
    path: str | Path,
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    encoding: str = "utf-8-sig",
    transpose: bool = False,
) -> Table:
    """Read .xlsx, .parquet, .npy or .npz by the file's ending, and anything else as text.

    `decimal` ("point" or "comma") and `header_row` (0 for none) are found when they are None.
    `transpose` reads a file that has a column for each run; its rows are then counted by column.
    """
    with reading(path, encoding) as file:
        source, ending = str(file), file.suffix.lower()
        if ending in ARRAYS:
            return _read_arrays(file, transpose)
        if ending in PARQUET:
            frame = pd.read_parquet(file)
            if not transpose:
                return _build_table_from_frame(file, frame)
            content = Sheet(
                dict(enumerate([list(frame.columns), *frame.to_numpy(object).tolist()]))
            )
        elif ending in WORKBOOKS:
            content = Sheet(
                read_sheet(file, sheet, lambda rows: any(map(is_number, chain(*rows.values()))))
            )
        else:
            with file.open(encoding=encoding) as text:
                content = split_text(list(text))
        if transpose:
            content, has_header = transpose_sheet(content)
            header_row = 1 if has_header and header_row is None else header_row
        return _build_table(source, content, decimal, header_row)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file in which no text can run as a spreadsheet formula."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES)
        return f"'{cell}" if risky else cell

    cells = table.set_axis([*map(str, range(table.shape[1]))], axis="columns")
    texts = cells.select_dtypes(exclude="number").columns
    cells = cells.assign(**{name: cells[name].map(inert).astype("string") for name in texts})
    header = table.head(0).rename(columns=inert).to_csv(index=False, lineterminator="\n")
    with path.open("wb") as file:  # Arrow writes numbers far faster than pandas
        file.write(header.encode())
        rows = pyarrow.Table.from_pandas(cells, preserve_index=False)
        pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False))
