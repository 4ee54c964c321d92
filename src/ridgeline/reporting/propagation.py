"""The report of a propagation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ridgeline.analysis.propagated import Propagation
from ridgeline.core.errors import format_items
from ridgeline.reporting.axes import (
    ACCENT_COLOR,
    DATA_COLOR,
    REFERENCE_COLOR,
    SERIES_COLORS,
    create_axes,
    escape_label,
)
from ridgeline.reporting.report import (
    MAX_PLOTTED_OUTPUTS,
    Report,
    ReportFigure,
    Section,
    format_interval,
    format_interval_values,
)

_MAX_PAIRS = 6


def plot_density(
    name: str,
    results: Mapping[str, Propagation],
    *,
    limits: Sequence[float] = (),
    direct: np.ndarray | None = None,
) -> Figure:
    """Plot the density of output `name` in each result, over a histogram of `direct` runs."""
    figure, axes = create_axes(name, "probability density")
    if direct is not None:
        axes.hist(
            direct, 50, density=True, color=REFERENCE_COLOR, alpha=0.4, label="direct simulation"
        )
    for (label, result), color in zip(results.items(), SERIES_COLORS, strict=False):
        axes.plot(*result.density(name), color=color, label=escape_label(label))
    for limit in limits:
        axes.axvline(limit, color=DATA_COLOR, linestyle="--", linewidth=1, label=f"limit {limit:g}")
    axes.set_ylim(0)
    axes.locator_params("x", nbins=5)
    if len(axes.get_legend_handles_labels()[1]) > 1:
        figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize=9)
    return figure


def plot_joint_density(
    key: str, result: Propagation, names: Sequence[str], direct: np.ndarray | None = None
) -> ReportFigure:
    """Plot the joint density of two outputs, with any `direct` runs of shape (n, 2)."""
    figure, axes = create_axes(*names)
    first, second, density = result.joint_density(names[0], names[1])
    axes.contourf(first, second, density.T, density.max() * np.linspace(0.02, 1, 12), cmap="Blues")
    axes.locator_params("x", nbins=5)
    caption = "Darker is more likely."
    if direct is not None:
        axes.plot(*direct[:500].T, ".", color=ACCENT_COLOR, markersize=2, alpha=0.6)
        caption += " Dots are direct simulations."
    return ReportFigure(key, "Joint density", caption, figure)


def describe_extrapolation(fraction: float, worst: Sequence[str] = ()) -> str:
    """Describe the `fraction` of samples outside the training range, and the `worst` inputs."""
    if not fraction:
        return "Every sample lies within the range of the runs."
    detail = f", most often in {format_items(worst, 5)}" if worst else ""
    return (
        f"{100 * fraction:.3g}% of the samples lie outside the range of the runs{detail}. "
        "The surrogate extrapolates there."
    )


def _describe_output(
    rows: pd.DataFrame, surrogate_std: float, limits: Mapping[str, float]
) -> Iterator[str]:
    std = rows.at["std", "value"]
    yield f"The inputs' scatter gives a standard deviation of {std:.3g}, and the surrogate's own "
    yield f"is {surrogate_std:.3g}."
    if surrogate_std > 0.5 * std:
        yield " That is large beside the scatter, so more runs would sharpen these figures."
    for side, limit in limits.items():
        value, low, high = 100 * rows.loc[f"probability_{side}"]
        yield f" It is {side} {limit:g} in {value:.3g}% of cases ({low:.3g}% to {high:.3g}%)."


def build_propagation_report(
    result: Propagation,
    quantiles: Sequence[float],
    limits: Mapping[str, list[float] | None],
    level: float,
) -> Report:
    """Report scalar outputs. `limits` maps "above" and "below" to a limit for each output."""
    table = result.table(quantiles=quantiles, level=level, **limits)
    names, sections, overview, densities = result.names, [], [], []
    metrics = {"samples": len(result.samples), "outside": result.outside}
    for k, (name, surrogate_std) in enumerate(
        zip(names, np.ravel(result.surrogate_std), strict=True)
    ):
        rows, suffix = table.loc[name], f"/{name}" * (len(names) > 1)
        output_limits = {
            side: each[k] for side, each in limits.items() if each and np.isfinite(each[k])
        }
        display_rows = [
            [statistic, *format_interval_values(*row)] for statistic, row in rows.iterrows()
        ]
        section = Section(name, ["".join(_describe_output(rows, surrogate_std, output_limits))])
        section.table = pd.DataFrame(display_rows, columns=["statistic", "value", "low", "high"])
        if k < MAX_PLOTTED_OUTPUTS:
            figure = plot_density(name, {"surrogate": result}, limits=list(output_limits.values()))
            key = f"density_{k + 1}" if suffix else "density"
            section.figures.append(
                ReportFigure(key, "Density", "Under the inputs' scatter.", figure)
            )
        sections.append(section)
        cells = (format_interval(*rows.loc[key]) for key in ("mean", "std"))
        overview.append([name, *cells, f"{surrogate_std:.3g}"])
        grid, density = result.density(name)
        densities.append(pd.DataFrame({"output": name, "value": grid, "density": density}))
        metrics[f"surrogate_std{suffix}"] = float(surrogate_std)
        for (statistic, column), value in rows.stack().items():
            metrics[f"{statistic}_{column}".removesuffix("_value") + suffix] = value

    if pairs := list(islice(combinations(names, 2), _MAX_PAIRS)):
        joint = [plot_joint_density(f"joint_{k}", result, pair) for k, pair in enumerate(pairs, 1)]
        sections.append(Section("Outputs together", figures=joint))
    outside_fractions = result.outside_by_input.sort_values(ascending=False, kind="stable")
    notes = [
        f"From {len(result.samples):,} samples, without noise. The {100 * level:g}% intervals "
        "allow for the surrogate's own uncertainty and for the sampling.",
        describe_extrapolation(
            result.outside, list(outside_fractions.index[outside_fractions > 0])
        ),
    ]
    summary = pd.DataFrame(overview, columns=["output", "mean", "std", "surrogate's own std"])
    tables = {
        "statistics": table.reset_index(),
        "densities": pd.concat(densities, ignore_index=True),
        "outside": outside_fractions.rename_axis("input").reset_index(name="share"),
    }
    return Report("Propagation", [Section("Summary", notes, summary), *sections], tables, metrics)
