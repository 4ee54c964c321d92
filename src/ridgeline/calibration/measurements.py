"""Validation of measurements, and their alignment on one index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.core.arrays import Columns, Data, as_grid, as_tensor
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.names import match_columns, match_noise_columns
from ridgeline.core.protocol import Surrogate
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.rational.networks import common_reference, is_network
from ridgeline.rational.spectra import numbers
from ridgeline.representations.curves import as_index, one_each

if TYPE_CHECKING:
    from skrf import Network


@dataclass(frozen=True)
class MeasurementLimits:
    """The largest set of measurements.

    Attributes:
        max_observations: Rows of scalar outputs.
        max_curves: Curves or spectra.
        max_values: Values in all, gaps included.
    """

    max_observations: int = 2_000
    max_curves: int = 300
    max_values: int = 10**7


LIMITS = MeasurementLimits()


@dataclass(frozen=True)
class Measurements:
    """Validated measurements.

    Attributes:
        x: The design inputs `(n, D)`.
        y: The values `(n, …)`, in the shape of the response or of its view, with NaN at gaps.
        noise: The standard deviation of each value, or of each part of a complex one, if it is
            known.
        index: The frequencies or times `(F,)`, or None for scalar outputs.
        view: The name of the function of the response that was measured, if any.
        notes: Descriptions of the changes made to the data.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None
    index: Tensor | None
    view: str | None
    notes: list[str]

    def subsample(self, count: int, points: int) -> "Measurements":
        """Keep at most `count` observations, and about `points` values of the index."""
        rows = slice(None, None, -(-len(self.x) // count))
        y, noise, index = self.y[rows], self.noise, self.index
        indices: slice | Tensor = slice(None)
        if index is not None:
            indices = y.isfinite().reshape(*y.shape[:2], -1).any(2).any(0).nonzero()[:, 0]
            indices = indices[:: 1 + len(indices) // points]
            index = index[indices]
        noise = None if noise is None else noise[rows][:, indices]
        return replace(self, x=self.x[rows], y=y[:, indices], noise=noise, index=index)


def _merge_index_grids(indices: Sequence[Data], runs: Sequence[Data]) -> tuple[Tensor, Tensor]:
    """Return the union `(F,)` of the indices, and the values `(n, F, …)` with NaN at gaps."""
    grids, values = [as_index(each) for each in indices], [numbers(y, "y_obs").cpu() for y in runs]
    if [len(each) for each in grids] != [len(each) for each in values] or (
        len({each.shape[1:] for each in values}) > 1
    ):
        raise InputError(
            "Each observation in y_obs must have the length of its index, and the same entries."
        )
    index, inverse = torch.cat(grids).unique(return_inverse=True)
    if len(grids) * len(index) * values[0][0].numel() > LIMITS.max_values:
        raise InputError(
            f"The union of the observations' indices has {len(index):,} points, which exceeds the "
            f"limit of {LIMITS.max_values:,} values. Interpolate them to a common index."
        )
    values = [each.to(torch.promote_types(each.dtype, torch.float64)) for each in values]
    y = values[0].new_full((len(grids), len(index), *values[0].shape[1:]), torch.nan)
    for row, row_indices, each in zip(
        y, inverse.split([len(each) for each in grids]), values, strict=True
    ):
        if len(row_indices.unique()) < len(row_indices):
            raise InputError("An observation has a duplicate in its index. Pass it as a replicate.")
        row[row_indices] = each.to(row)
    return index, y


def _read_networks(
    model: FunctionalSurrogate, given: "Network | Sequence[Network]"
) -> tuple[list[np.ndarray], list[np.ndarray], list[str]]:
    """Return the Networks' frequencies and S-parameters in the runs' convention, and notes."""
    networks, ports = (
        [cast("Network", given)] if hasattr(given, "nports") else list(given),
        len(model.entries) ** 0.5,
    )
    for network in networks:
        if network.nports != ports or not model.is_complex:
            raise InputError(
                f"{network.name or 'A measurement'} has {network.nports} ports, and the model has "
                f"the entries {format_items(model.entries)}."
            )
    renormalized, _ = common_reference(networks, model.z0_)
    changed = any(a is not b for a, b in zip(renormalized, networks, strict=True))
    shape = model.estimate(model.training_inputs[:1]).shape[2:]
    s = [each.s.reshape(-1, *shape) for each in renormalized]
    s = [each.conj() for each in s] if model.summary.conjugated else s
    notes = ["The measurements were renormalised to the runs' reference."] * changed
    return [each.f for each in renormalized], s, notes


def _read_curves(
    model: FunctionalSurrogate, y: Data, index: Data, view: str | None, allow_single: bool
) -> tuple[Tensor, Tensor, list[str]]:
    view_function = model.view(view) if view is not None else (torch.clone, None)
    if view_function is None:
        raise InputError(f"view is {view!r}; give one such as magnitude, db, phase or S21_db.")
    notes: list[str] = []
    if is_network(y):
        index, y, notes = _read_networks(model, y)
        y = [view_function[0](torch.as_tensor(each)[None])[0] for each in y]
    if one_each(index):
        index, y = _merge_index_grids(index, y)
    example = view_function[0](model.estimate(model.training_inputs[:1]))
    index, y = as_index(model.index_ if index is None else index), numbers(y, "y_obs").detach()
    y = y[None] if allow_single and y.ndim == example.ndim - 1 else y
    if y.shape[1:] != (expected := (len(index), *example.shape[2:])):
        raise InputError(
            f"y_obs has shape {tuple(y.shape)}; each observation must have shape {expected}. For "
            "other frequencies give index=, and for part of a spectrum view=."
        )
    if y.is_complex() != example.is_complex():
        raise InputError(
            "y_obs is complex, and the response is real."
            if y.is_complex()
            else "y_obs is real, and the spectra are complex. Say what it is with a view: "
            "'magnitude', 'db' or such as 'S21_db'."
        )
    return index, y, notes


def _read_outputs(model: Surrogate, y: Data, allow_single: bool) -> Tensor:
    """Return the scalar outputs `(n, P)`. Those that a DataFrame omits are NaN."""
    names = list(model.outputs_.names)
    if allow_single and len(names) > 1 and np.ndim(y) == 1:
        y = y.to_frame().T if isinstance(y, pd.Series) else numbers(y, "y_obs")[None]
    grid = as_grid(y if np.ndim(y) else [y], "y_obs")
    if isinstance(grid, pd.DataFrame):
        if matches := match_columns(Columns.of(grid, "y_obs").names, names):
            grid = grid.rename(columns=str)[list(matches.values())].set_axis(list(matches), axis=1)
            grid = grid.reindex(columns=names)
        elif len(names) > 1 and model.outputs_.named:
            raise InputError(f"y_obs has none of the outputs {format_items(names)}.")
    if grid.shape[1] != len(names):
        raise InputError(
            f"y_obs has shape {tuple(np.shape(y))}; it needs a row for each observation, and a "
            f"column for each of the outputs {format_items(names)}."
        )
    return as_tensor(grid, "y_obs", model.device_, gaps=True).detach()


def _read_design(design: Columns, x: Data, count: int, device: torch.device) -> Tensor:
    if not design.names:
        if x is not None and np.size(x) and not isinstance(x, pd.DataFrame):
            raise InputError("Every input has a prior, so x_obs must be None.")
        return torch.zeros(count, 0, dtype=torch.float64, device=device)
    if x is None or (
        not isinstance(x, pd.DataFrame) and as_grid(x, "x_obs").shape[1] != len(design.names)
    ):
        raise InputError(
            f"x_obs needs a column for each input that has no prior: {format_items(design.names)}."
        )
    (points,) = design.chunks(x, 10**9, device)
    if len(points) != count:
        raise InputError(f"x_obs has {len(points)} rows, but y_obs has {count} observations.")
    return points.detach()


def _order_noise(noise: Data, y_obs: Data, names: Sequence[str]) -> Data:
    """Put the noise of scalar outputs in the model's order: by name, or else as `y_obs` is."""
    labels = y_obs.columns if isinstance(y_obs, pd.DataFrame) else getattr(y_obs, "index", ())
    columns = [*map(str, labels)] if isinstance(labels, pd.Index) else []
    matches = match_columns(columns, names)
    measured = sorted(matches, key=lambda name: columns.index(matches[name])) or list(names)
    if isinstance(noise, pd.Series) and len(names) == 1 and len(noise) > 1:
        return noise  # one value for each observation
    if isinstance(noise, Mapping | pd.Series):
        noise = pd.DataFrame({key: np.atleast_1d(value) for key, value in noise.items()})
    if isinstance(noise, pd.DataFrame):
        noise = noise.rename(columns=str)
        noise = noise[match_noise_columns(list(noise.columns), measured, names)]
    elif len(names) == 1 or np.shape(noise)[-1:] != (len(measured),):
        return noise
    values = numbers(noise, "noise", real=True).detach().cpu()
    ordered = values.new_full((*values.shape[:-1], len(names)), torch.nan)
    ordered[..., [names.index(name) for name in measured]] = values
    return ordered


def _read_noise(noise: Data, y: Tensor, curves: bool) -> Tensor:
    noise_std = numbers(noise, "noise", real=True).detach().to(y.device)
    if noise_std.ndim == 1 and (len(noise_std) == y.shape[1] if curves else y.shape[1] == 1):
        noise_std = noise_std.view(-1, *[1] * (y.ndim - 2 if curves else 1))
    try:
        noise_std = noise_std.expand(y.shape)
    except RuntimeError:
        raise InputError(
            f"noise has shape {tuple(noise_std.shape)}; give one number, or one for each of the "
            f"values {tuple(y.shape)}."
        ) from None
    if not (((noise_std > 0) & noise_std.isfinite()) | ~y.isfinite()).all():
        raise InputError("noise must be a standard deviation above 0, or None to infer it.")
    return noise_std.nan_to_num(1).contiguous()


def read_measurements(
    model: Surrogate, design: Columns, x: Data, y: Data, index: Data, view: str | None, noise: Data
) -> Measurements:
    """Validate the measurements, and drop observations without a finite value.

    Args:
        model: The fitted surrogate.
        design: Its inputs that have no prior.
        x: Their values `(n, D)`, or None if there are none.
        y: The measured values `(n, …)`, or scikit-rf Networks.
        index: The measured frequencies or times, shared or for each observation.
        view: The function of a spectrum that was measured.
        noise: The standard deviations, broadcastable to `y` or by output name.

    Returns:
        The measurements in float64 or complex128, on the model's device.

    Raises:
        InputError: If a shape, name or range disagrees with the model, or `LIMITS` is exceeded.
    """
    allow_single, notes, max_count = not design.names, list[str](), LIMITS.max_observations
    allow_single = allow_single and not isinstance(x, pd.DataFrame)
    if isinstance(model, FunctionalSurrogate):
        (index, y, notes), max_count = (
            _read_curves(model, y, index, view, allow_single),
            LIMITS.max_curves,
        )
    elif index is not None or view is not None:
        raise InputError("index and view are for models of curves or spectra.")
    else:
        noise = None if noise is None else _order_noise(noise, y, model.outputs_.names)
        y = _read_outputs(model, y, allow_single)
    if len(y) > max_count or y.numel() > LIMITS.max_values:
        raise InputError(
            f"There are {len(y):,} observations with {y.numel():,} values, and the limits are "
            f"{max_count:,} and {LIMITS.max_values:,}. Average replicates, or use fewer."
        )
    y = y.to(model.device_, torch.promote_types(y.dtype, torch.float64))
    x = _read_design(design, x, len(y), model.device_)
    noise = None if noise is None else _read_noise(noise, y, index is not None)
    if isinstance(model, FunctionalSurrogate):
        (low, high), (index, order) = model.index_[[0, -1]], index.to(y.device).sort()
        inside = (index - index.clamp(low, high)).abs() <= 1e-7 * max(abs(low), abs(high))
        if not inside.any():
            raise InputError(
                f"The measurements go from {index[0]:g} to {index[-1]:g}, and the runs from "
                f"{low:g} to {high:g}. Use the same units."
            )
        if excluded_count := int((~inside).sum()):
            notes.append(
                f"{excluded_count} of the measured points lie beyond the runs', and were left out."
            )
        index, y = index[inside], y[:, order[inside]]
        noise = None if noise is None else noise[:, order[inside]]
    if not (kept := y.isfinite().flatten(1).any(1)).any():
        raise InputError("y_obs has no values.")
    noise = None if noise is None else noise[kept]
    return Measurements(
        x[kept], y[kept].where(y[kept].isfinite(), torch.nan), noise, index, view, notes
    )
