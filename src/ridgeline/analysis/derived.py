"""Numbers that are read off a curve or spectrum, by names such as S21_db_max@12e9:14e9."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ridgeline.analysis.index_bands import Band, CurveModel, locate_vertex, select_neighbours
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import convert_value, parse_unit

RESONANCE_STATISTICS = "peak_at", "dip_at", "resonance", "bandwidth"
STATISTICS = "max", "min", "mean", *RESONANCE_STATISTICS, "group_delay"


def _parse_band_end(text: str, name: str, index_unit: str) -> float | None:
    if not text.strip():
        return None
    match = re.fullmatch(r"\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*(\D*?)\s*", text)
    try:
        if match is None or (match[2] and not parse_unit(match[2])):
            raise ValueError(text)
        value = float(match[1])
    except ValueError:
        raise InputError(f"The band of {name!r} must be @LOW:HIGH, or @ one value.") from None
    return convert_value(value, match[2], index_unit, f"The band of {name!r}")


def split_statistic(name: str) -> tuple[str, str]:
    """Split a derived output's name into its view and its statistic; either may be empty."""
    words = name.partition("@")[0]
    words = words.removesuffix("peak") + "max" if words.endswith("peak") else words
    statistic = next((each for each in STATISTICS if f"_{words.lower()}".endswith(f"_{each}")), "")
    return words[: len(words) - len(statistic)].rstrip("_"), statistic


def _compute_width(index: Tensor, values: Tensor, centre: Tensor, level: Tensor) -> Tensor:
    """Compute the length of the stretch about `centre` in which each row stays below `level`."""
    excess, positions = values - level[:, None], torch.arange(len(index), device=index.device)
    is_above, ends = excess > 0, []
    before = torch.where(is_above & (positions < centre[:, None]), positions, 0).amax(1, True)
    after = torch.where(is_above & (positions > centre[:, None]), positions, len(index) - 1).amin(
        1, True
    )
    for outer, inner in ((before, before + 1), (after, after - 1)):
        inner = inner.clamp(0, len(index) - 1)
        a, b = excess.gather(1, outer), excess.gather(1, inner)
        ends.append(index[outer].lerp(index[inner], (a / (a - b).clamp_min(1e-100)).clamp(0, 1)))
    return (ends[1] - ends[0])[:, 0]


def _find_local_minimum(values: Tensor, first: int, last: int) -> Tensor:
    """Find each row's lowest point from `first` to `last`, and descend on from either end."""
    start = first + values[:, first : last + 1].argmin(1, keepdim=True)
    steps, positions = values.diff(), torch.arange(values.shape[1] - 1, device=values.device)
    right = torch.where((steps >= 0) & (positions >= start), positions, len(positions)).amin(
        1, True
    )
    left = torch.where((steps <= 0) & (positions < start), positions + 1, 0).amax(1, True)
    return torch.where(values.gather(1, left) < values.gather(1, right), left, right)[:, 0]


def _estimate_pole(index: Tensor, values: Tensor) -> Tensor:
    """Estimate the real part of the pole of `(a f + b) / (f - pole)` through three points."""
    first, second = values.diff(dim=0) / index.diff(dim=0)
    is_curved = (second - first).abs() > 1e-9 * first.abs()
    shift = (index[2] - index[0]) * second / torch.where(is_curved, second - first, 1)
    return index[0] + shift.real


class DerivedOutput:
    """The function from responses `(n, F, ...)` to the values `(n,)` that go by `name`."""

    def __init__(self, model: CurveModel, name: str) -> None:
        view, self.statistic = split_statistic(name)
        if self.statistic not in ("", "max", "min", "mean"):
            prefix = view.lower().split("_")[0]
            entry = next((each for each in model.entries if each.lower() == prefix), view)
            view = entry if self.statistic != "group_delay" else f"{entry}_phase".lstrip("_")
        texts = name.partition("@")[2].split(":", 1)
        ends = [_parse_band_end(text, name, model.index_unit_) for text in texts]
        self._model, self._band = model, Band(model, view, ends[0], ends[-1])
        self._full_band = Band(model, view, None, None)
        is_point = len(self._band.index) == 1
        if self.statistic not in ("max", "min", "mean") and (
            self._band.entry_count > 1 or is_point == bool(self.statistic)
        ):
            raise InputError(
                f"{name!r} is not one number. Name one of {format_items(model.entries)}, and a "
                f"statistic ({format_items(STATISTICS)}) over a band, or one value after @."
            )

    def refine_index(self) -> np.ndarray:
        """Return the values of the index at which the model must be evaluated."""
        if self.statistic in RESONANCE_STATISTICS:  # it may lie outside the band
            return np.r_[self._band.index[[0, -1]], self._full_band.refine_index()]
        is_whole_range = np.array_equal(self._band.index, self._full_band.index)
        if self.statistic == "mean" and is_whole_range:
            return self._band.index
        return self._band.refine_index()

    def build_function(self) -> Callable[[Tensor], Tensor]:
        band, statistic = self._band, self.statistic
        if statistic in ("max", "min"):
            return partial(band.compute_extreme, largest=statistic == "max")
        if statistic in RESONANCE_STATISTICS:
            return partial(self._measure_resonance, is_peak=self._detect_peak())
        weights = band.compute_weights()
        if statistic == "group_delay":  # the least-squares slope of the phase in degrees
            offsets = torch.from_numpy(band.index) - weights @ torch.from_numpy(band.index)
            weights = weights * offsets / (weights @ offsets.square()) / -360
        return lambda y: band.compute_values(y).mean(2) @ weights.to(y.device)

    def _detect_peak(self) -> bool:
        """Decide between a peak and a dip, by which stands out more from the band's ends."""
        if self.statistic in ("peak_at", "dip_at"):
            return self.statistic == "peak_at"
        responses = self._model.estimate(self._model.training_inputs[:50])
        for band in (self._band, self._full_band):
            values = band.compute_values(responses)[..., 0]
            peaks = values.amax(1) - values[:, [0, -1]].amax(1)
            dips = values[:, [0, -1]].amin(1) - values.amin(1)
            if (peaks - dips).sum().abs() > 1e-3 * (values.max() - values.min()):
                break
        return bool((peaks - dips).sum() > 0)

    def _measure_resonance(self, responses: Tensor, *, is_peak: bool) -> Tensor:
        curve, is_complex = (
            self._full_band.compute_values(responses)[..., 0],
            self._model.is_complex,
        )
        index = curve.new_tensor(self._full_band.index)
        if len(index) < 3:
            raise InputError(f"{self.statistic} needs an index of three points or more.")
        # Near a resonance the power, or its inverse, is a parabola.
        valley = curve.square() if is_complex else curve
        if is_peak:
            valley = 1 / valley.clamp_min(1e-100) if is_complex else -valley
        ends = abs(self._full_band.index[:, None] - self._band.index[[0, -1]]).argmin(0).tolist()
        centre = _find_local_minimum(valley.detach(), *ends)
        position, lowest = locate_vertex(*select_neighbours(index, valley, centre))
        if self.statistic == "bandwidth":
            level = 2 * lowest if is_peak and is_complex else (lowest + valley.amax(1)) / 2
            return _compute_width(index, valley, centre, level)

        # At an end of the runs' index the resonance lies beyond it; a spectrum's pole says how far.
        span, pole = index[-1] - index[0], position
        if is_complex:
            values = self._full_band.select_responses(responses)[..., 0]
            pole = _estimate_pole(*select_neighbours(index, values, centre))
        below = pole.clamp(index[0] - span, index[0] - 1e-9 * span)
        above = pole.clamp(index[-1] + 1e-9 * span, index[-1] + span)
        position = torch.where(position <= index[0], below, position)
        return torch.where(position >= index[-1], above, position)
