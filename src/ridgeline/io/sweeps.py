"""A directory of Touchstone files, with each run's inputs in a table or in its own header."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
import skrf

from ridgeline.core.errors import InputError, format_items
from ridgeline.io.cells import Selection, Table
from ridgeline.io.input_selection import describe_columns, find_identifiers
from ridgeline.io.numbers import is_number
from ridgeline.io.tables import read_table
from ridgeline.io.touchstone import read_touchstone, touchstone_files
from ridgeline.rational.networks import common_reference
from ridgeline.representations.curves import on_one_grid

_CST = re.compile(r"(?i)parameters\s*=\s*\{(.*?)\}", re.DOTALL)
_HFSS = re.compile(r"(?im)^\W*variables:[^\n]*\n((?:[^\n=]+=[^\n]*(?:\n|$)|[!\s]*\n)+)")
_QUANTITY = r"^([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*([^\W\d]+)$"


@dataclass(frozen=True)
class Sweep:
    """The inputs and S-parameters of `n` runs, from Touchstone files.

    Attributes:
        x: The inputs `(n, D)`, indexed by file name.
        s: The S-parameters `(n, F, P, P)`.
        hz: The frequencies `(F,)`.
        z0: The ports' reference resistances `(P,)`.
        constants: The parameters that never vary, with their values. They are not in `x`.
        repeats: The parameters that duplicate another, with its name. They are not in `x`.
        notes: What the reader selected, converted or excluded.
    """

    x: pd.DataFrame
    s: np.ndarray
    hz: np.ndarray
    z0: np.ndarray
    constants: dict[str, float]
    repeats: dict[str, str]
    notes: list[str]

    def __repr__(self) -> str:
        runs, points, ports, _ = self.s.shape
        head = (
            f"Sweep of {runs} runs in {format_items(self.x.columns)}: {ports} ports, {points} "
            "frequencies."
        )
        return "\n".join([head, *self.notes])


def _parse_header(comments: str) -> dict[str, str]:
    if match := _CST.search(comments):
        pairs = match[1].split(";")
    else:
        pairs = match[1].splitlines() if (match := _HFSS.search(comments)) else []
    named = (pair.partition("=") for pair in pairs if "=" in pair)
    return {name.strip("! \t\n"): value.strip(" \t\n'\"") for name, _, value in named}


def _tabulate_headers(directory: Path, networks: list[skrf.Network], is_optional: bool) -> Table:
    """Tabulate the files' parameters, without those that are the same text in all."""
    texts = pd.DataFrame(
        [_parse_header(each.comments or "") for each in networks], [each.name for each in networks]
    )
    if texts.columns.empty and not is_optional:
        raise InputError(
            f"{directory} has no designs.csv, and its files have no CST or HFSS parameters. Add a "
            "table with a column of file names and one for each input."
        )
    is_fixed_text = [
        texts[n].nunique(dropna=False) == 1 and not is_number(texts[n].iloc[0]) for n in texts
    ]
    texts = texts.loc[:, ~np.array(is_fixed_text, bool)].fillna("")
    # A solver groups no thousands, so a comma is a decimal mark.
    texts, units = texts.map(lambda text: text.replace(",", ".")), {}
    for name in texts:  # one unit throughout needs no conversion, so it need not be a known one
        parts = texts[name].str.extract(_QUANTITY)
        if parts[1].nunique(dropna=False) == 1 and parts[1].notna().all():
            texts[name], units[name] = parts[0], parts[1].iloc[0]
    return Table(f"The headers in {directory}", texts, units=units)


def _label_by_file(table: Table, files: list[Path]) -> tuple[Table, list[Path]]:
    """Index a table of designs by the files that its rows name, and return those files."""
    files_by_name: dict[str, Path] = {}
    for spelling in (lambda f: f.stem.casefold(), lambda f: f.name.casefold(), lambda f: f.name):
        files_by_name |= {spelling(file): file for file in files}

    def find_file(cell: object) -> Path | None:
        name = PureWindowsPath(str(cell).strip()).name
        return files_by_name.get(name, files_by_name.get(name.casefold()))

    matches = table.cells.map(find_file)
    column = matches.notna().sum().idxmax()
    if matches[column].notna().mean() < 0.5:
        raise InputError(
            f"{table.source} needs a column with the runs' file names, such as {files[0].name}."
        )
    if missing := list(table.cells[column][matches[column].isna()]):
        raise InputError(
            f"{table.source} lists runs whose files are missing: {format_items(missing)}."
        )
    if duplicates := [file.name for file in matches[column][matches[column].duplicated()]]:
        raise InputError(f"{table.source} lists {format_items(duplicates)} more than once.")
    table = table.drop_columns([column])
    cells = table.cells.set_axis([file.name for file in matches[column]])
    return replace(table, cells=cells), list(matches[column])


def _find_redundant_inputs(x: pd.DataFrame) -> tuple[dict[str, float], dict[str, str]]:
    constants = {name: float(x[name].iloc[0]) for name in x if x[name].nunique() == 1}
    first: dict[bytes, str] = {}
    origins = {
        name: first.setdefault(x[name].to_numpy().tobytes(), name)
        for name in x
        if name not in constants
    }
    return constants, {name: origin for name, origin in origins.items() if name != origin}


def read_networks(
    path: Path, designs: str | Path | Table | None, *, is_optional: bool = False
) -> tuple[Table, list[skrf.Network], list[str]]:
    """Read a directory or a file.

    Returns:
        The table of inputs, which may be empty if `is_optional`; the Networks; and notes.
    """
    files, notes, table = touchstone_files(path), [], None
    neighbours = sorted(path.iterdir()) if path.is_dir() else []
    designs = designs or next((f for f in neighbours if f.stem.casefold() == "designs"), None)
    if designs is not None:
        table, listed = _label_by_file(
            designs if isinstance(designs, Table) else read_table(designs), files
        )
        if unlisted := [file.name for file in files if file not in listed]:
            notes.append(
                f"These files are not in the table, and were left out: {format_items(unlisted)}."
            )
        files, notes = listed, notes + table.notes
    networks = [read_touchstone(file) for file in files]
    for network, file in zip(networks, files, strict=True):
        network.name = file.name
    return table or _tabulate_headers(path, networks, is_optional), networks, notes


def read_sweep(
    folder: str | Path,
    designs: str | Path | Table | None = None,
    *,
    inputs: Selection | None = None,
    exclude: Selection | None = None,
    band: tuple[float, float] | None = None,
) -> Sweep:
    """Read a directory of Touchstone files, with each run's inputs.

    A parameter that comes in several units is converted to SI; `x.attrs["units"]` has each one's.

    Args:
        folder: The directory.
        designs: A table with the file names and inputs of the runs to read; by default the
            directory's designs.csv. Without one, all files are read, with the CST or HFSS
            parameters in their headers.
        inputs: Names or patterns of the inputs to keep.
        exclude: Names or patterns of the parameters to drop.
        band: The range `(low, high)` to keep, in hertz.

    Returns:
        The runs, on one frequency grid and at one reference resistance for each port.

    Raises:
        InputError: If a file is missing or unreadable, port counts differ, or no parameter varies.
    """
    if not (folder := Path(folder).expanduser()).is_dir():
        raise InputError(f"{folder} is not a folder.")
    table, networks, notes = read_networks(folder, designs)
    table = table if exclude is None else table.drop_columns(table.select(exclude))
    renormalized, z0 = common_reference(networks)
    if any(a is not b for a, b in zip(renormalized, networks, strict=True)):
        notes.append(
            f"The runs were renormalised to {format_items(f'{each:.6g}' for each in z0)} ohms."
        )
    if band is not None and (np.shape(band) != (2,) or not band[0] < band[1]):
        raise InputError(f"band is {band!r}; give its two ends, in hertz.")
    low, high = band or (-np.inf, np.inf)
    masked_networks = [(each, (each.f >= low) & (each.f <= high)) for each in renormalized]
    labels = table.cells.index
    hz, s = on_one_grid(
        [each.f[k] for each, k in masked_networks],
        [each.s[k] for each, k in masked_networks],
        labels,
    )
    names = table.select(inputs)
    if inputs is None:
        levels = s.abs().mean(1).flatten(1).numpy()
        identifiers = find_identifiers(table, names, labels, levels)
        names = [name for name in names if name not in identifiers]
        notes += [f"Identifiers and labels, not inputs: {format_items(identifiers)}."] * bool(
            identifiers
        )
    x = table.numbers(names)
    if len({each.f[k].tobytes() for each, k in masked_networks}) > 1:
        notes.append(
            f"The runs' frequencies differ, so all were interpolated to {len(hz)} of them."
        )
    constants, repeats = _find_redundant_inputs(x)
    if constants:
        notes.append(f"These parameters never vary, and were set aside: {format_items(constants)}.")
    if repeats:
        notes.append(
            "These repeat others, and were set aside: "
            f"{format_items(f'{a} = {b}' for a, b in repeats.items())}."
        )
    if (x := x.drop(columns=[*constants, *repeats])).columns.empty:
        raise InputError(f"No parameter varies among the runs in {folder}.")
    x.attrs |= {"set_aside": constants | repeats, "conjugate": False}
    notes = [describe_columns("Inputs", x), *notes]
    return Sweep(x, s.numpy(), hz.numpy(), z0, constants, repeats, notes)
