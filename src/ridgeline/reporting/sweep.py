"""The report of a multirun."""

from collections.abc import Sequence
from itertools import cycle

import pandas as pd

from ridgeline.core.errors import format_items
from ridgeline.reporting.axes import SERIES_COLORS, create_axes, escape_label
from ridgeline.reporting.report import Report, ReportFigure, Section

_PLOTTED_METRICS = "test_nrmse", "log_density", "crps", "coverage_95", "fit_seconds"


def build_sweep_report(
    jobs: Sequence[str], settings: pd.DataFrame, metrics: pd.DataFrame, missing: Sequence[str]
) -> Report:
    """Report the mean metrics over seeds.

    Args:
        jobs: The finished jobs' directory names.
        settings: The varying settings, with a row for each job.
        metrics: The metrics, with a row for each job.
        missing: The jobs that did not finish.
    """
    table = pd.concat([pd.Series(jobs, name="job"), settings, metrics], axis="columns")
    keys = [name for name in settings if name != "seed"]
    metric_names = [name for name in _PLOTTED_METRICS if name in metrics] or list(
        metrics.columns[: len(_PLOTTED_METRICS)]
    )
    means = table.groupby(keys, dropna=False)[metric_names].mean().reset_index()
    x_key = next((key for key in keys if pd.api.types.is_numeric_dtype(means[key])), None)
    report_figures = []
    for k, name in enumerate(metric_names, 1):
        figure, axes = create_axes(x_key or "", name)
        groups = means.groupby([key for key in keys if key != x_key], dropna=False)
        for (label, rows), color in zip(groups, cycle(SERIES_COLORS)):
            text = escape_label(", ".join(map(str, label)))
            axes.plot(rows[x_key] if x_key else [text], rows[name], "o-", color=color, label=text)
        axes.legend(frameon=False)
        report_figures.append(ReportFigure(f"metric_{k}", name, "The mean over seeds.", figure))
    notes = [
        f"These jobs did not finish: {format_items(missing)}. Launch the sweep again to run them."
    ]
    text = means.map(lambda cell: f"{cell:.3g}" if isinstance(cell, float) else str(cell))
    sections = [
        Section("Summary", notes * bool(missing), text),
        Section("Metrics", figures=report_figures),
    ]
    counts = {"jobs": float(len(jobs)), "unfinished_jobs": float(len(missing))}
    return Report("Sweep", sections, {"jobs": table, "means": means}, counts)
