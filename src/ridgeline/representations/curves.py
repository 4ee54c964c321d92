"""Runs whose outputs are curves or spectra, checked and on one grid."""

__lazy_modules__ = ["scipy.interpolate"]

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from ridgeline.core.arrays import Columns, Data, as_grid, as_tensor, varies
from ridgeline.core.errors import InputError, format_items
from ridgeline.rational.spectra import numbers

MIN_RUNS, MAX_RUNS, MAX_INPUTS, MAX_VALUES = 4, 3_000, 2_000, 5 * 10**7
_MIN_INDEX_COVERAGE = 0.98  # of the usual range of the index


@dataclass(frozen=True)
class Curves:
    """Inputs (n, D), and responses (n, F, E) at a rising `index`, with entries of this `shape`."""

    x: Tensor
    y: Tensor
    index: Tensor
    shape: tuple[int, ...]
    labels: list[str]

    def take(self, rows: Tensor) -> "Curves":
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        labels = [self.labels[row] for row in rows.tolist()]
        return replace(self, x=self.x[rows], y=self.y[rows], labels=labels)


def as_index(index: Data, what: str = "index") -> Tensor:
    values = numbers(getattr(index, "f", index), what, real=True).detach().cpu()
    if values.ndim > 1 or not values.numel() or not values.isfinite().all():
        raise InputError(f"{what} must be one list of finite numbers.")
    return values.reshape(-1)


def _sort_by_index(
    index: Tensor, values: Tensor, axis: int, description: str
) -> tuple[Tensor, Tensor]:
    if values.ndim <= axis or values.shape[axis] != len(index):
        raise InputError(
            f"{description} has shape {tuple(values.shape)}, for an index of {len(index)}."
        )
    index, order = index.sort()
    if len(index) < 2 or not index.diff().all():
        raise InputError(f"The index of {description} needs at least two values, and none twice.")
    return index, values.index_select(axis, order.to(values.device))


def on_one_grid(
    indices: Sequence[Data], runs: Sequence[Data], labels: Sequence[object]
) -> tuple[Tensor, Tensor]:
    """The finest run's index, within the range that all cover, and every run's spline on it."""
    if not len(indices) == len(runs) == len(labels):
        raise InputError(
            f"There are {len(labels)} inputs, {len(runs)} runs and {len(indices)} indices."
        )
    pairs = [
        _sort_by_index(
            as_index(index, f"The index of run {label}"),
            numbers(run, f"Run {label}").detach().cpu(),
            0,
            f"run {label}",
        )
        for index, run, label in zip(indices, runs, labels, strict=True)
    ]
    shapes = [tuple(values.shape[1:]) for _, values in pairs]
    common_shape = max(shapes, key=shapes.count)
    ends = torch.stack([index[[0, -1]] for index, _ in pairs])
    low, high = ends[:, 0].median(), -(-ends[:, 1]).median()
    for label, shape, (first, last), (_, values) in zip(labels, shapes, ends, pairs, strict=True):
        if shape != common_shape:
            raise InputError(
                f"Run {label} has entries {shape}, and the others {common_shape}: it has another "
                "number of ports."
            )
        if last.minimum(high) - first.maximum(low) < _MIN_INDEX_COVERAGE * (high - low):
            raise InputError(
                f"Run {label} is cut short: it covers {first:g} to {last:g}, and the "
                f"others {low:g} "
                f"to {high:g}. Repeat it, leave it out, or narrow the band."
            )
        _check_gaps(values[None], [label])
    inside = [
        index[(index >= ends[:, 0].max()) & (index <= ends[:, 1].min())] for index, _ in pairs
    ]
    grid = max(inside, key=len)
    interpolated = [
        CubicSpline(index, values.nan_to_num(0, 0, 0).numpy())(grid)
        * (1 if values.isfinite().all() else np.nan)
        for index, values in pairs
    ]
    return grid, torch.from_numpy(np.stack(interpolated))


def _check_gaps(values: Tensor, labels: Sequence[object]) -> None:
    finite = values.isfinite().flatten(1)
    if partial := [labels[k] for k in (finite.any(1) & ~finite.all(1)).nonzero()[:, 0].tolist()]:
        raise InputError(
            f"The runs {format_items(partial)} are cut short or have gaps. Complete them, leave "
            "them "
            "out, or give each run an index of its own."
        )


def _check_size(count: int) -> None:
    if count > MAX_VALUES:
        raise InputError(
            f"y has {count:,} values, and the limit is {MAX_VALUES:,}. Use fewer points."
        )


def read_curves(
    x: Data, y: Data, index: Data, device: torch.device
) -> tuple[Curves, Columns, list[str]]:
    """The finished runs, the inputs' columns, and the labels of the runs that have no value."""
    grid = as_grid(x, "x")
    labels = [
        str(each) for each in (grid.index if isinstance(grid, pd.DataFrame) else range(len(grid)))
    ]
    if len(grid) > MAX_RUNS or not 0 < grid.shape[1] <= MAX_INPUTS:
        raise InputError(
            f"x has shape {tuple(grid.shape)}; the limits are {MAX_RUNS:,} runs and "
            f"{MAX_INPUTS:,} inputs."
        )
    listed = isinstance(y, list | tuple) and len(y) > 0
    if listed and hasattr(y[0], "nports"):
        index, y = [network.f for network in y], [network.s for network in y]
    if one_each(index):
        index, values = on_one_grid(index, y, labels)
    elif listed and len({np.shape(run) for run in y}) > 1:
        shapes = [tuple(np.shape(run)) for run in y]
        odd = next(k for k, shape in enumerate(shapes) if shape != max(shapes, key=shapes.count))
        raise InputError(
            f"Run {odd} has shape {shapes[odd]}, unlike the others. Give a list of each "
            "run's index."
        )
    else:
        _check_size(0 if listed else math.prod(np.shape(y)))  # before it is copied
        values = numbers(y, "y").detach()
    if values.ndim < 2 or len(values) != len(grid):
        raise InputError(
            f"y has shape {tuple(values.shape)}; it needs a curve for each of the {len(grid)} runs."
        )
    _check_size(values.numel())
    index, values = _sort_by_index(
        as_index(range(values.shape[1]) if index is None else index), values, 1, "y"
    )
    values = values.to(device, torch.complex128 if values.is_complex() else torch.float64)
    _check_gaps(values, labels)
    is_complete = values.isfinite().flatten(1).all(1)
    inputs = as_tensor(grid, "x", device, gaps=~is_complete[:, None]).detach()
    flat = values.reshape(len(values), len(index), -1)
    curves = Curves(inputs, flat, index.to(device), tuple(values.shape[2:]), labels).take(
        is_complete
    )
    distinct = len(curves.x.unique(dim=0)) if is_complete.any() else 0
    if distinct < MIN_RUNS or not varies(curves.x).any():
        raise InputError(
            f"There are {distinct} finished runs at distinct inputs, and a fit needs {MIN_RUNS}."
        )
    return (
        curves,
        Columns.of(grid, "x"),
        [label for label, done in zip(labels, is_complete, strict=True) if not done],
    )


def one_each(index: Data) -> bool:
    if isinstance(index, list | tuple):
        return len(index) > 0 and np.ndim(index[0]) > 0
    return getattr(index, "ndim", 1) == 2
