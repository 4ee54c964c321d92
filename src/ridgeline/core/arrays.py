"""Arrays, tensors and DataFrames in; the same kind out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.names import match_gradient_columns
from ridgeline.core.units import split_heading

Data = Any  # a tensor, a DataFrame or Series, or whatever NumPy makes an array of
Array = Any  # a tensor where a tensor was given, and otherwise a NumPy array
type Grid = Tensor | np.ndarray | pd.DataFrame


def resolve_device(device: str | torch.device) -> torch.device:
    """The device for "auto", "cpu", "cuda" or "cuda:N"."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"device is {device!r}; it must be auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but PyTorch finds no such GPU. Use cpu or auto.")
    return torch.device(device)


class TensorOptions(TypedDict):
    """The keyword arguments that set a new tensor's dtype and device."""

    dtype: torch.dtype
    device: torch.device


def get_tensor_options(like: Tensor) -> TensorOptions:
    """The options that make a new tensor of this one's type, on its device."""
    return {"dtype": like.dtype, "device": like.device}


def reuse_pages() -> None:
    """Call before a loop whose temporaries take a few megabytes, to speed it up on Linux.

    glibc hands freed memory back to the system, to be faulted in again, unless it has seen a
    larger block freed. This one is never touched, so it costs nothing.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


def as_grid(data: Data, what: str) -> Grid:
    """A view of the data with one row for each run; a vector is one column."""
    if data is None:
        raise InputError(
            f"{what} is None; {what} should be a 1d array or a table with a row for each run."
        )
    if hasattr(data, "toarray"):
        raise InputError(
            f"{what} is a sparse matrix, which is not supported. Give {what}.toarray()."
        )
    if isinstance(data, pd.Series):
        data = data.to_numpy() if data.name is None else data.to_frame()
    if not isinstance(data, Tensor | pd.DataFrame):
        try:
            data = (
                np.ma.filled(data.astype(float), np.nan) if np.ma.isMA(data) else np.asarray(data)
            )
        except ValueError as error:
            raise InputError(f"{what} must have the same length in every row.") from error
    if data.ndim not in (1, 2):
        raise InputError(f"{what} has shape {tuple(data.shape)}; it needs one row for each run.")
    return data[:, None] if data.ndim == 1 else data


def take_rows(grid: Grid, rows: slice | np.ndarray) -> Grid:
    return grid.iloc[rows] if isinstance(grid, pd.DataFrame) else grid[rows]


def _convert_to_floats(grid: np.ndarray | pd.DataFrame, what: str, first_row: int) -> np.ndarray:
    dtypes = grid.dtypes if isinstance(grid, pd.DataFrame) else [grid.dtype]
    if all(dtype.kind in "biuf" for dtype in dtypes):
        return np.array(grid, dtype=float, order="C")
    cells = np.asarray(grid, dtype=object)
    values = np.empty(cells.shape)
    for (row, column), cell in np.ndenumerate(cells):
        try:
            values[row, column] = np.nan if pd.isna(cell) else float(cell)
        except (TypeError, ValueError):
            location = _format_cell_location(grid, row, column, first_row)
            raise InputError(f"{what}, {location}: {cell!r} is not a real number.") from None
    return values


def _format_cell_location(grid: Grid, row: int, column: int, first_row: int) -> str:
    if isinstance(grid, pd.DataFrame):
        return f"row {grid.index[row]}, column {str(grid.columns[column])!r}"
    return f"row {first_row + row}, column {column}"


def as_tensor(
    grid: Grid, what: str, device: torch.device, *, gaps: bool | Tensor = False, first_row: int = 0
) -> Tensor:
    """The grid in float64. Every cell must be finite, except where `gaps` is true."""
    values = (
        grid
        if isinstance(grid, Tensor)
        else torch.from_numpy(_convert_to_floats(grid, what, first_row))
    )
    if values.is_complex():
        raise InputError(f"{what} is complex; give its real and imaginary parts as two columns.")
    values = values.to(device, torch.float64)
    if not (allowed := values.isfinite() | gaps).all():
        row, column = (~allowed).nonzero()[0].tolist()
        raise InputError(
            f"{what}, {_format_cell_location(grid, row, column, first_row)} is "
            f"{str(values[row, column].item()).replace('nan', 'NaN')}. "
            "Fill it in, or leave that row out."
        )
    return values


def varies(values: Tensor) -> Tensor:
    """Whether each column differs between rows by more than rounding."""
    low, high = values.aminmax(dim=0)
    return high - low > 1e-15 * high.abs().maximum(low.abs())


def get_row_labels(*grids: Grid) -> Sequence[object]:
    """Return the index of the first DataFrame among `grids`, or else the row positions."""
    frames = [grid for grid in grids if isinstance(grid, pd.DataFrame)]
    return frames[0].index.tolist() if frames else range(len(grids[0]))


def real_parts(values: Tensor) -> Tensor:
    """Complex values as pairs of reals along a last axis, and real ones as they are."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def convert_to_input_type(result: Tensor, given: Data) -> Array:
    """The result as a tensor beside the one that was given, or else as an array."""
    return result.to(given.device) if isinstance(given, Tensor) else result.detach().cpu().numpy()


@dataclass(frozen=True)
class Columns:
    """The columns that a model was fitted on. If they came without names, `named` is False.

    `units` maps names to units. A DataFrame gives them in `attrs["units"]` or in its headings.
    `set_aside` maps other parameters of the runs to their one value, or to the column they repeat.
    """

    names: Sequence[str]
    named: bool
    units: Mapping[str, str] = field(default_factory=dict)
    set_aside: Mapping[str, float | str] = field(default_factory=dict)

    def validate_set_aside(self, frame: pd.DataFrame) -> None:
        """Raise `InputError` if `frame` changes a parameter that was set aside."""
        for name, origin in self.set_aside.items():
            if name not in frame or (isinstance(origin, str) and origin not in frame):
                continue
            expected = frame[origin] if isinstance(origin, str) else origin
            if not np.allclose(frame[name].to_numpy(float), expected, 1e-6, 0):
                relation = f"is tied to {origin!r}" if isinstance(origin, str) else f"is {origin:g}"
                raise InputError(
                    f"Parameter {name!r} {relation} in every run, so its own effect is unknown, "
                    "and here it has another value. Add runs that vary it."
                )

    def get_unit(self, name: str) -> str:
        """Return the unit of column `name`, or "" if it is not known."""
        return self.units[name] if name in self.units else split_heading(name)[1]

    def select(self, names: Sequence[str]) -> "Columns":
        return replace(self, names=list(names))

    @classmethod
    def of(cls, grid: Grid, prefix: str) -> "Columns":
        if not isinstance(grid, pd.DataFrame):
            count = grid.shape[1]
            return cls([prefix] if count == 1 else [f"{prefix}{k}" for k in range(count)], False)
        names = [str(name) for name in grid.columns]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{prefix} has several columns named {format_items(repeated)}.")
        return cls(
            names, True, dict(grid.attrs.get("units", {})), dict(grid.attrs.get("set_aside", {}))
        )

    def chunks(
        self, x: Data, rows: int, device: torch.device, owner: str = "model"
    ) -> Iterator[Tensor]:
        """New inputs with these columns in this order, converted `rows` at a time."""
        grid = as_grid(x, "x")
        if self.named and isinstance(grid, pd.DataFrame):
            given = {name: k for k, name in enumerate(Columns.of(grid, "x").names)}
            if missing := [name for name in self.names if name not in given]:
                raise InputError(f"x lacks the {owner}'s input columns {format_items(missing)}.")
            self.validate_set_aside(grid)
            grid = grid.iloc[:, [given[name] for name in self.names]]
        if grid.shape[1] != len(self.names):
            raise InputError(
                f"x has {grid.shape[1]} columns, but the {owner} has {len(self.names)} inputs. "
                f"Give an array of shape (n, {len(self.names)})."
            )
        for first in range(0, max(len(grid), 1), rows):
            part = take_rows(grid, slice(first, first + rows))
            yield as_tensor(part, "x", device, first_row=first)


def paired(x: Data, y: Data) -> tuple[Grid, Grid]:
    """Inputs and outputs as grids with the same runs."""
    x, y = as_grid(x, "x"), as_grid(y, "y")
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows but y has {len(y)}; both need one for each run.")
    if 0 in (x.shape[1], y.shape[1]):
        raise InputError("x and y each need at least one column.")
    return x, y


def as_gradients(
    data: Data, inputs: Columns, outputs: Columns, count: int, device: torch.device
) -> Tensor:
    """The gradients (n, P, D) of `count` runs. They may have gaps.

    A DataFrame's columns are matched by the inputs and outputs that they name.
    """
    shape = count, len(outputs.names)
    expected_shape = (*shape, len(inputs.names))
    if isinstance(data, pd.DataFrame) and data.shape == (
        count,
        expected_shape[1] * expected_shape[2],
    ):
        columns = Columns.of(data, "gradients").names
        if inputs.named or set(columns) == set(inputs.names):
            data = data.rename(columns=str)[
                match_gradient_columns(columns, inputs.names, outputs.names)
            ]
        data = as_tensor(data, "gradients", device, gaps=True).reshape(expected_shape)
    if np.ndim(data) == 3 and tuple(np.shape(data)) == expected_shape:
        data = (data if isinstance(data, Tensor) else np.asarray(data)).reshape(
            -1, expected_shape[-1]
        )
    elif (
        shape[1] > 1 or np.ndim(data) > 2 or as_grid(data, "gradients").shape != expected_shape[::2]
    ):
        raise InputError(
            f"gradients has shape {tuple(np.shape(data))}; these runs need "
            f"{expected_shape if shape[1] > 1 else expected_shape[::2]}."
        )
    return (
        as_tensor(as_grid(data, "gradients"), "gradients", device, gaps=True)
        .detach()
        .reshape(expected_shape)
    )
