"""Bands of a curve's index, and the points at which a model is evaluated to resolve them."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor

from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Model
from ridgeline.representations.bands import VIEWS, parse_view

# Straight lines between the refined points stay within this fraction of the response's amplitude.
_INTERPOLATION_TOLERANCE, _MAX_SUBDIVISIONS, _MIN_INTERVALS, _PROBE_RUN_COUNT = 5e-3, 16, 8, 128


class CurveModel(Protocol):
    """The members of a `Model` whose `has_index` is true, as a surrogate or a calibration."""

    index_: np.ndarray
    index_unit_: str
    value_columns_: Columns | None
    entries: list[str]
    is_complex: bool
    source_model: Model
    training_inputs: Tensor

    def estimate(self, x: Tensor, index: np.ndarray | None = None) -> Tensor:
        """Estimate the responses `(n, F, ...)` at inputs `(n, D)` and `index` `(F,)`."""


def as_curve_model(model: Model) -> CurveModel:
    """Narrow the static type of `model`. The caller has checked `model.has_index`."""
    return cast(CurveModel, model)


def locate_vertex(index: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the position and value of the minimum of each parabola through three points.

    Args:
        index: The points' rising positions, of shape `(3, ...)`. The result stays within them.
        values: Their values, of the same shape.
    """
    (a, b, c), (p, q, r) = index, values
    slope = (q - p) / (b - a)
    curvature = (((r - q) / (c - b) - slope) / (c - a)).clamp_min(1e-100)
    position = ((a + b) / 2 - slope / (2 * curvature)).clamp(a, c)
    return position, evaluate_parabola(index, values, position)


def evaluate_parabola(index: Tensor, values: Tensor, position: Tensor) -> Tensor:
    """Evaluate the parabola through three real or complex points, in Newton's form."""
    (a, b, c), (p, q, r) = index, values
    slope = (q - p) / (b - a)
    return p + (position - a) * (slope + ((r - q) / (c - b) - slope) / (c - a) * (position - b))


def select_neighbours(index: Tensor, values: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Select three points of `values` `(n, F, ...)` about `centre` `(n, ...)`, as `(3, n, ...)`."""
    middle = centre.clamp(1, len(index) - 2)
    indices = torch.stack([middle - 1, middle, middle + 1], 1)
    return index[indices].movedim(1, 0), values.gather(1, indices).movedim(1, 0)


class Band:
    """A real view of a model's responses between two values of the index, both included.

    Attributes:
        index: The ends, and the values of the model's `index_` between them.
    """

    def __init__(self, model: CurveModel, view: str, low: float | None, high: float | None) -> None:
        if (parsed := parse_view(model.entries, view or "magnitude")) is None:
            raise InputError(
                f"There is no output {view!r}. Name one of {format_items(model.entries)}, a view "
                "such "
                f"as db, and optionally a statistic, as in {model.entries[0]}_db_max."
            )
        self._model, (entry, view_name) = model, parsed
        self._entries = slice(None) if entry is None else slice(entry, entry + 1)
        self._view: Callable[[Tensor], Tensor] = (
            VIEWS[view_name] if model.is_complex else torch.clone
        )
        self._is_magnitude = model.is_complex and view_name in ("magnitude", "db")
        self.entry_count = len(model.entries[self._entries])
        first, last = model.source_model.index_[[0, -1]].tolist()
        self._has_ends, self._margin = (low is not None, high is not None), 1e-7 * (last - first)
        low, high = first if low is None else low, last if high is None else high
        if not first - self._margin <= low <= high <= last + self._margin:
            raise InputError(
                f"The band of {view!r} goes from {low:g} to {high:g}, and the runs cover "
                f"{first:g} to {last:g}. Give its ends in that order and in the same units."
            )
        grid = model.index_
        inside = grid[(grid > low + self._margin) & (grid < high - self._margin)]
        self.index = np.unique(np.r_[np.clip([low, high], first, last), inside])

    def refine_index(self) -> np.ndarray:
        """Subdivide `index` where the model's responses at the runs are far from straight."""
        index, model = self.index, self._model
        if len(index) == 1:
            return index
        runs = model.training_inputs
        runs = runs[:: 1 + len(runs) // _PROBE_RUN_COUNT]
        if not model.is_complex and not _is_smooth(model.estimate(runs)):
            return index
        nodes, midpoints = (
            model.estimate(runs, points).reshape(len(runs), len(points), -1)[..., self._entries]
            for points in (index, (index[1:] + index[:-1]) / 2)
        )
        amplitude = (nodes - nodes.mean(1, keepdim=True)).abs().amax((0, 1)).clamp_min(1e-300) * 2
        errors = ((midpoints - (nodes[:, 1:] + nodes[:, :-1]) / 2).abs() / amplitude).amax((0, 2))
        # A resonance lies between those of the runs too, so neighbours share their subdivision.
        errors = scipy.ndimage.maximum_filter1d(errors.cpu().numpy(), 7)
        counts = np.sqrt(errors / _INTERPOLATION_TOLERANCE).clip(
            _MIN_INTERVALS / len(errors), _MAX_SUBDIVISIONS
        )
        steps = map(np.linspace, index[:-1], index[1:], np.ceil(counts).astype(int) + 1)
        return np.unique(np.concatenate(list(steps)))

    def compute_weights(self) -> Tensor:
        """Weigh each point of `index` by the fraction of the runs' samples that it stands for."""
        samples = self._model.source_model.index_
        positions = np.interp(self.index, samples, np.arange(len(samples)))
        low, high = positions[[0, -1]] + np.where(self._has_ends, 0, [-0.5, 0.5])
        widths = np.diff(np.r_[low, (positions[1:] + positions[:-1]) / 2, high]) + 1e-300
        return torch.from_numpy(widths / widths.sum())

    def select_responses(self, responses: Tensor) -> Tensor:
        """Select the band's points and entries `(n, K, E)` from responses at the model's index."""
        values = responses.reshape(*responses.shape[:2], -1)[..., self._entries]
        grid = self._model.index_
        first = int(np.searchsorted(grid, self.index[0] - self._margin))
        points = grid[first : first + len(self.index)]
        if len(points) == len(self.index) and (abs(points - self.index) <= self._margin).all():
            return values[:, first : first + len(points)]
        # The caller's responses lack the band's ends; an analysis resamples its model instead.
        left = (np.searchsorted(grid, self.index) - 1).clip(0, len(grid) - 2)
        fraction = values.real.new_tensor((self.index - grid[left]) / np.diff(grid)[left])[:, None]
        return values[:, left] + (values[:, left + 1] - values[:, left]) * fraction

    def compute_values(self, responses: Tensor) -> Tensor:
        """Compute the view `(n, K, E)` of responses at the model's index."""
        return self._view(self.select_responses(responses))

    def compute_extreme(self, responses: Tensor, *, largest: bool) -> Tensor:
        """Compute the view's minimum or maximum `(n,)` over the band and its entries."""
        reduce = torch.amax if largest else torch.amin
        if not self._is_magnitude or len(self.index) < 3:
            return reduce(self.compute_values(responses), (1, 2))
        # A null is far narrower in decibels than any grid. Near one the power is a parabola, and
        # near a peak its inverse is.
        values = self.select_responses(responses)
        power = torch.view_as_real(values.detach().resolve_conj()).square().sum(-1)
        centre = power.argmax(1) if largest else power.argmin(1)
        index, nearest = select_neighbours(power.new_tensor(self.index), values, centre)
        nearest_power = nearest.detach().abs().square().clamp_min(1e-100)
        position, _ = locate_vertex(index, 1 / nearest_power if largest else nearest_power)
        if not largest:  # a Gauss-Newton step towards the origin, along the complex parabola
            step = (index[2] - index[0]) / 2
            offsets = torch.stack([position - step, position, position + step])
            before, value, after = evaluate_parabola(index, nearest.detach(), offsets)
            shift = (2 * step * value / (after - before)).real.nan_to_num(0, 0, 0)
            position = (position - shift).clamp(index[0], index[2])
        candidates = torch.cat([nearest, evaluate_parabola(index, nearest, position)[None]])
        return reduce(self._view(candidates), (0, 2))


def _is_smooth(curves: Tensor) -> bool:
    """Test that real curves `(n, F, ...)` have no step or kink, at which a spline overshoots.

    The largest fourth difference is 3 times the largest second at a step, and 2 times at a kink.
    """
    if curves.shape[1] < 5:
        return False
    return bool(curves.diff(4, 1).abs().max() < 1.5 * curves.diff(2, 1).abs().max())
