"""The report of a sensitivity analysis."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ridgeline.analysis.sensitivity import MEASURES, Sensitivity
from ridgeline.reporting.axes import DATA_COLOR, SERIES_COLORS, escape_label
from ridgeline.reporting.propagation import describe_extrapolation
from ridgeline.reporting.report import MAX_PLOTTED_OUTPUTS, Report, ReportFigure, Section

_MAX_BARS, _MAX_LISTED_INPUTS = 30, 10
_TITLES = dict(zip(MEASURES, ("first order", "total", "activity"), strict=True))


def _plot_indices(rows: pd.DataFrame) -> Figure:
    figure, positions = (
        Figure((10.4, 1.2 + 0.2 * len(rows)), layout="constrained"),
        range(len(rows)),
    )
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    panels[1].sharex(panels[0])
    for axes, (measure, title), color in zip(panels, _TITLES.items(), SERIES_COLORS, strict=False):
        axes.barh(positions, rows[measure], color=color)
        axes.hlines(
            positions, rows[f"{measure}_low"], rows[f"{measure}_high"], DATA_COLOR, linewidth=1
        )
        axes.set_xlabel(title)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(positions, [escape_label(name) for name in rows.index], fontsize=9)
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure


def _describe_indices(rows: pd.DataFrame) -> str:
    total = rows["total"].to_numpy()
    if not rows["activity"].any() and not total.any():
        return "It does not vary."
    count = int(np.searchsorted(total.cumsum(), 0.9 * total.sum())) + 1
    return (
        f"{rows.index[0]} matters most. Nine tenths of the summed total indices come from {count} "
        f"of the {len(rows)} inputs, and the first-order ones add up to "
        f"{rows['first_order'].sum():.2f}."
    )


def build_sensitivity_report(result: Sensitivity, level: float, note: str) -> Report:
    """Report Sobol indices and activity scores. `note` describes the input distribution."""
    table, has_multiple_outputs = result.table(level=level), len(result.names) > 1
    metrics = {"samples": result.samples, "outside": result.outside}
    sections, listed = [], []
    for k, name in enumerate(result.names):
        rows = table.loc[name]
        sections.append(section := Section(name, [_describe_indices(rows)]))
        if k < MAX_PLOTTED_OUTPUTS:
            caption = f"The largest totals first, with {100 * level:g}% intervals."
            key, figure = (
                "indices" + f"_{k + 1}" * has_multiple_outputs,
                _plot_indices(rows.head(_MAX_BARS)),
            )
            section.figures.append(ReportFigure(key, "Indices", caption, figure, wide=True))
        for label, row in rows.head(max(3, _MAX_LISTED_INPUTS // len(result.names))).iterrows():
            cells = [row[[key, f"{key}_low", f"{key}_high"]] for key in MEASURES[:2]]
            listed.append([name, label, *("{:.3f} ({:.3f} to {:.3f})".format(*c) for c in cells)])
        for (label, measure), value in rows[list(MEASURES)].stack().items():
            metrics[f"{measure}/{label}" + f"/{name}" * has_multiple_outputs] = value
    notes = [
        "A first-order index is the share of the variance that knowing the input would remove, and "
        "a total index the share left if all others were known. Activity is the mean squared "
        "derivative, for an input and output of unit variance.",
        note,
        describe_extrapolation(result.outside),
    ]
    summary = pd.DataFrame(listed, columns=["output", "input", "first order", "total"])
    tables = {"sensitivity": table.reset_index()}
    return Report("Sensitivity", [Section("Summary", notes, summary), *sections], tables, metrics)
