"""The figures of a fit."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ridgeline.inference.summary import OutputSummary
from ridgeline.reporting.axes import (
    ACCENT_COLOR,
    DATA_COLOR,
    MODEL_COLOR,
    REFERENCE_COLOR,
    SERIES_COLORS,
    create_axes,
    escape_label,
)

_MAX_BARS, _MAX_DIRECTIONS = 30, 4


def plot_response_curve(
    name: str,
    grid: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    active: np.ndarray,
    y: np.ndarray,
) -> Figure:
    """Plot the mean ± 2 std over one active variable, with the training runs."""
    figure, axes = create_axes("first active variable", name)
    axes.plot(active, y, ".", color=DATA_COLOR, markersize=4, alpha=0.6, label="runs")
    low, high = mean - 2 * std, mean + 2 * std
    axes.fill_between(grid, low, high, color=MODEL_COLOR, alpha=0.25, linewidth=0, label="± 2 sd")
    axes.plot(grid, mean, color=MODEL_COLOR, label="surrogate")
    axes.legend(frameon=False)
    return figure


def plot_response_surface(
    name: str, grid: np.ndarray, mean: np.ndarray, active: np.ndarray, y: np.ndarray
) -> Figure:
    """Plot contours of `mean` (m, m) over `grid` (m, m, 2), with the runs at `active` (n, 2)."""
    figure, axes = create_axes("first active variable", "second active variable")
    levels = MaxNLocator(20).tick_values(y.min(), y.max())
    filled = axes.contourf(grid[..., 0], grid[..., 1], mean, levels, extend="both")
    first, second = active.T
    scale = Normalize(levels[0], levels[-1])
    axes.scatter(first, second, 16, y, norm=scale, edgecolors="white", linewidths=0.5)
    figure.colorbar(filled, label=escape_label(name))
    return figure


def plot_weights(names: Sequence[str], summary: OutputSummary) -> Figure:
    """Plot the largest input weights of the leading directions."""
    count = min(summary.active_dim, _MAX_DIRECTIONS, summary.directions.shape[1])
    directions, activity = summary.directions[:, :count], summary.activity[:count]
    displayed = np.argsort(-(directions**2 @ activity), kind="stable")[:_MAX_BARS]
    figure = Figure(figsize=(10.4, 1.2 + 0.2 * len(displayed)), layout="constrained")
    panels = figure.subplots(1, count, sharex=True, sharey=True, squeeze=False)[0]
    for k, axes in enumerate(panels):
        values = directions[displayed, k]
        axes.barh(
            range(len(displayed)),
            values,
            color=[MODEL_COLOR if v > 0 else ACCENT_COLOR for v in values],
        )
        axes.axvline(0, color=REFERENCE_COLOR, linewidth=0.8)
        axes.set_title(f"direction {k + 1}: {100 * activity[k]:.3g}% of activity", fontsize=10)
        axes.set_xlabel("weight")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(
        range(len(displayed)), [escape_label(names[k]) for k in displayed], fontsize=9
    )
    panels[0].set_ylim(len(displayed) - 0.4, -0.6)
    return figure


def plot_predicted_against_observed(name: str, runs: pd.DataFrame) -> Figure:
    """Plot each test run's prediction interval against its observed value."""
    figure, axes = create_axes(f"observed {name}", f"predicted {name}")
    is_covered = runs["observed"].between(runs["low"], runs["high"])
    for part, color, label in (
        (runs[is_covered], MODEL_COLOR, "inside"),
        (runs[~is_covered], ACCENT_COLOR, "outside"),
    ):
        axes.vlines(part["observed"], part["low"], part["high"], color, alpha=0.4, linewidth=1)
        label = f"{label} the 95% interval ({len(part)})"
        axes.plot(part["observed"], part["mean"], ".", color=color, markersize=4, label=label)
    limits = [runs["observed"].min(), runs["observed"].max()]
    axes.plot(limits, limits, color=REFERENCE_COLOR, linewidth=0.8)
    axes.legend(frameon=False, loc="upper left")
    return figure


def plot_coverage(coverage: pd.Series, count: int) -> Figure:
    """Plot empirical against nominal coverage, with the binomial band for `count` runs."""
    figure, axes = create_axes("level of the interval", "share of unseen runs inside")
    level = np.linspace(0, 1, 101)
    half_width = 1.96 * np.sqrt(level * (1 - level) / count)
    low, high = (level - half_width).clip(0), (level + half_width).clip(max=1)
    axes.fill_between(
        level, low, high, color=REFERENCE_COLOR, alpha=0.25, linewidth=0, label="ideal ± chance"
    )
    axes.plot(
        coverage.index.astype(float),
        coverage.to_numpy(),
        "o-",
        color=MODEL_COLOR,
        label="surrogate",
    )
    axes.legend(frameon=False, loc="upper left")
    return figure


def plot_dimension(summary: OutputSummary) -> Figure:
    """Plot the estimated error against the active dimension."""
    figure, axes = create_axes("active variables known", "estimated error over the spread")
    errors, chosen = summary.error_by_dim, summary.active_dim
    axes.axhspan(
        summary.error,
        summary.error_limit,
        color=REFERENCE_COLOR,
        alpha=0.3,
        linewidth=0,
        label="all inputs, to one standard error",
    )
    axes.plot(list(errors), list(errors.values()), "o-", color=MODEL_COLOR)
    if chosen in errors:
        label = f"kept: {chosen}"
        axes.plot(chosen, errors[chosen], "o", ms=13, mfc="none", color=ACCENT_COLOR, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(0, 1.35 * max(*errors.values(), summary.error_limit))
    axes.legend(frameon=False, loc="upper right")
    return figure


def plot_eigenvalues(spectrum: pd.DataFrame) -> Figure:
    """Plot the leading eigenvalues with their bootstrap intervals."""
    figure, axes = create_axes("direction", "eigenvalue")
    displayed = spectrum.head(12).clip(lower=1e-16 * spectrum["eigenvalue"].max())
    axes.fill_between(
        displayed.index, displayed["low"], displayed["high"], color=MODEL_COLOR, alpha=0.25, lw=0
    )
    axes.semilogy(displayed.index, displayed["eigenvalue"], "o-", color=MODEL_COLOR)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_lines(table: pd.DataFrame, xlabel: str, ylabel: str, *, log: bool = False) -> Figure:
    """Plot each column against the index."""
    figure, axes = create_axes(xlabel, ylabel)
    size = 5 if len(table) < 25 else 2.5
    for (name, column), color in zip(table.items(), cycle(SERIES_COLORS)):
        axes.plot(column.dropna(), "o-", color=color, ms=size, lw=1, label=escape_label(str(name)))
    axes.set_yscale("log" if log else "linear")
    if pd.api.types.is_integer_dtype(table.index):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if table.shape[1] > 1:
        figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize=9)
    return figure
