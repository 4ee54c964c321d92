"""The reports of a yield and of an optimisation."""

from collections.abc import Iterator

import numpy as np

from ridgeline.analysis.inputs import Inputs
from ridgeline.analysis.optimization import Optimum
from ridgeline.analysis.propagation import propagate
from ridgeline.analysis.specification import Specification, Yield
from ridgeline.core.protocol import Model
from ridgeline.reporting.axes import ACCENT_COLOR, MODEL_COLOR
from ridgeline.reporting.curves import create_index_axes
from ridgeline.reporting.propagation import describe_extrapolation
from ridgeline.reporting.report import Report, ReportFigure, Section, format_interval_values

_MAX_INPUTS = 40


def plot_masks(
    model: Model, distribution: Inputs | np.ndarray, specification: Specification
) -> Iterator[ReportFigure]:
    """Plot each constrained curve's 95% band under `distribution`, with its limits."""
    views = dict.fromkeys(
        each.quantity for each in specification.limits if isinstance(each.quantity, str)
    )
    for k, view in enumerate(filter(model.view, views), 1):
        points = distribution[:2000] if isinstance(distribution, np.ndarray) else distribution
        estimate = propagate(model, points, 2000, output=view).quantile([0.025, 0.5, 0.975])
        figure, axes = create_index_axes(model, view)
        for low, middle, high in estimate.reshape(3, len(model.index_), -1).transpose(2, 0, 1):
            axes.fill_between(model.index_, low, high, color=MODEL_COLOR, alpha=0.2, linewidth=0)
            axes.plot(model.index_, middle, color=MODEL_COLOR)
        for limit in (each for each in specification.limits if each.quantity == view):
            index_range = [
                model.index_[k] if bound is None else bound
                for k, bound in ((0, limit.start), (-1, limit.stop))
            ]
            for bound, marker in ((limit.minimum, "^"), (limit.maximum, "v")):
                if bound is not None:
                    axes.plot(
                        index_range, [bound, bound], color=ACCENT_COLOR, marker=marker, markersize=5
                    )
        caption = "The central 95% of parts. Arrows point to the side that passes."
        yield ReportFigure(f"mask_{k}", view, caption, figure)


def build_yield_report(
    model: Model, distribution: Inputs | np.ndarray, specification: Specification, estimate: Yield
) -> Report:
    """Report the yield and the failure rate of each limit."""
    percentages = format_interval_values(
        100 * estimate.value, 100 * estimate.low, 100 * estimate.high
    )
    notes = [
        "Yield: {}% ({}% to {}%).".format(*percentages),
        describe_extrapolation(estimate.outside),
    ]
    display_table = (
        estimate.failures.map("{:.2%}".format).rename(columns={"rate": "failing"}).reset_index()
    )
    sections = [Section("Summary", notes, display_table)]
    if report_figures := list(plot_masks(model, distribution, specification)):
        sections.append(Section("Masks", figures=report_figures))
    metrics = {
        "yield": estimate.value,
        "yield_low": estimate.low,
        "yield_high": estimate.high,
        "outside": estimate.outside,
    }
    return Report("Yield", sections, {"failures": estimate.failures.reset_index()}, metrics)


def build_optimum_report(best: Optimum, names: list[str], description: str) -> Report:
    """Report the best designs. `names` are the inputs, and `description` is the objective's."""
    results = [f"objective_{each}" if each in names else each for each in ("value", "low", "high")]
    table = best.table().set_axis([*names, *results], axis="columns")
    display_table = table[results + names[:_MAX_INPUTS]].map("{:.5g}".format).T
    display_table = display_table.rename(columns=lambda k: f"design {k + 1}").reset_index(names="")
    notes = [
        f"The value is {description}, with its interval. All the digits are in tables/designs.csv."
    ]
    section = Section(
        "Summary", notes + [best.message] * bool(best.message), display_table.iloc[:, :7]
    )
    metrics = {
        "best": best.value[0],
        "best_low": best.low[0],
        "best_high": best.high[0],
        "feasible": best.status == "ok",
    }
    return Report(
        "Best designs", [section], {"designs": table}, {k: float(v) for k, v in metrics.items()}
    )
