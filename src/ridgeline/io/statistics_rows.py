"""Rows that hold a spreadsheet's statistics of the runs, such as their totals or means.

A label alone does not decide, since "mean" and "max" also name scenarios. The values do.
"""

import re
import warnings
from functools import cache

import numpy as np
import pandas as pd

from ridgeline.io.numbers import compute_resolution, is_number, is_text, parse_column

_LABEL = re.compile(
    r"((grand |sub-?)?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|range|count"
    r"|var(iance)?|sd|std?\.? ?(dev(iation)?)?(\.?[ps])?|standard deviation|(25|50|75)%)\.?:?",
    re.IGNORECASE,
)
_MAX_TRAILING_ROWS, _MIN_RUN_COUNT = 12, 3
_SUM, _MEAN, _UNLIKE_A_RUN = 0, 1, 6  # among those of `_compute_statistics`


def _compute_statistics(values: np.ndarray) -> np.ndarray:
    if len(values := values[np.isfinite(values)]) < 2:
        return np.full(13, np.nan)
    with warnings.catch_warnings(action="ignore"):  # a square may overflow
        variances = np.array([values.var(), values.var(ddof=1)])
    quantiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    return np.r_[
        values.sum(),
        values.mean(),
        variances,
        variances**0.5,
        quantiles,
        np.ptp(values),
        len(values),
    ]


class _Columns:
    """A table's columns of numbers, parsed only as far as a test needs them."""

    def __init__(self, cells: pd.DataFrame, decimal: str) -> None:
        self._cells, self._decimal = cells, decimal
        self._get_values = cache(lambda k: parse_column(cells.iloc[:, k], decimal).values)

    def is_statistic(self, row: int, is_run: np.ndarray, *, is_marked: bool) -> bool:
        """Test whether `row` is one statistic of the rows `is_run` in each of its numbers.

        A row that nothing marks as different must be one that no run would be: not a centre point,
        a corner, or a row of small integers that rounds to the mean.
        """
        is_possible, match_count = np.arange(13) < (13 if is_marked else _UNLIKE_A_RUN), 0
        is_centre = False
        for k, cell in enumerate(self._cells.iloc[row]):
            if not is_number(cell) or (k == 0 and _LABEL.fullmatch(str(cell))):
                continue
            value, runs = self._get_values(k)[row], self._get_values(k)[is_run]
            statistics = _compute_statistics(runs)
            tolerance = 0.501 * compute_resolution(cell, self._decimal)
            if not is_marked:
                tolerance = min(tolerance, 0.02 * statistics[4])
            is_possible &= abs(statistics - value) <= tolerance + 1e-9 * abs(value)
            if not is_possible.any():
                return False
            match_count += 1
            if match_count == 1:
                is_centre = abs(np.mean(statistics[[6, 10]]) - value) <= tolerance + 1e-9 * abs(
                    value
                )
            if not is_marked and value in runs and statistics[4]:  # a level of the design
                return False
        is_possible[_MEAN] &= is_marked or not is_centre
        # One value may equal some quantile by chance, and then only a label or a blank supports it.
        if match_count == 1 and not _LABEL.fullmatch(str(self._cells.iat[row, 0])):
            return is_marked and bool(is_possible[[_SUM, _MEAN]].any())
        return match_count > 0 and bool(is_possible.any())


def _get_pattern(label: object) -> str:
    return "0" if is_number(label) else re.sub(r"\d+", "0", str(label))


def find_statistics_rows(cells: pd.DataFrame, decimal: str) -> list[int]:
    """Return the numbers of the rows of `cells` that are statistics of the others.

    Args:
        cells: The rows, indexed by their number in the file.
        decimal: The decimal mark.
    """
    if cells.shape[1] < 2 or len(cells) < 2:
        return []
    columns, count = _Columns(cells, decimal), len(cells)
    labels = cells.iloc[:, 0].astype(str)
    trailing = range(max(count - _MAX_TRAILING_ROWS, 0), count)
    is_labelled = labels.str.fullmatch(_LABEL).to_numpy(bool, copy=True)
    # A statistic's word among numbers, or among labels such as "DP 7", is not a run's label.
    others = labels[~is_labelled]
    has_free_labels = len({*map(_get_pattern, others[: 4 * _MAX_TRAILING_ROWS])} - {""}) > 1
    has_free_labels = has_free_labels and 2 * sum(map(is_number, others[:50])) < len(others[:50])
    is_statistic = is_labelled.copy()
    if has_free_labels or len(others) < _MIN_RUN_COUNT - 1:
        for row in np.flatnonzero(is_labelled).tolist():
            is_statistic[row] = len(others) >= _MIN_RUN_COUNT and columns.is_statistic(
                row, ~is_labelled, is_marked=True
            )

    gap = np.median(np.diff(cells.index))  # a wider one is a blank row before the statistics
    for first in trailing:
        is_run = ~is_statistic & (np.arange(count) < first)
        if is_statistic[first] or is_run.sum() < _MIN_RUN_COUNT:
            continue
        number, label, previous = cells.index[first], labels.iloc[first], labels[is_run].iloc[-1]
        is_marked = (
            number - cells.index[first - 1] > gap
            or (label == "" != previous)
            or (is_text(label) and is_number(previous))
        )
        rows = [row for row in range(first, count) if not is_statistic[row]]
        if all(
            columns.is_statistic(row, is_run, is_marked=is_marked or row > first) for row in rows
        ):
            is_statistic[first:] = True
            break
    return cells.index[is_statistic].tolist()
