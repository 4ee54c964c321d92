"""Reports on curves and spectra: a fit, and its bands under the inputs' scatter."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ridgeline.analysis.curve_validation import CurveValidation
from ridgeline.analysis.propagated import Propagation
from ridgeline.core.protocol import Model
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.reporting import figures
from ridgeline.reporting.axes import ACCENT_COLOR, DATA_COLOR, MODEL_COLOR, create_axes
from ridgeline.reporting.propagation import describe_extrapolation
from ridgeline.reporting.rational import convert_to_decibels, create_frequency_axes
from ridgeline.reporting.report import Report, ReportFigure, Section

_MAX_ENTRIES = 4


def create_index_axes(model: Model, ylabel: str) -> tuple[Figure, Axes]:
    """Create axes over the model's index, which for spectra is a frequency."""
    if getattr(model, "is_complex", False):
        return create_frequency_axes(model.index_, ylabel)
    return create_axes("index", ylabel)


def select_plotted_entries(model: FunctionalSurrogate) -> list[tuple[int, str]]:
    """Return the indices and names of the first entries; for spectra, those driven by port 1."""
    step = round(len(model.entries) ** 0.5) if model.is_complex else 1
    return list(enumerate(model.entries))[::step][:_MAX_ENTRIES]


def plot_test_curves(
    model: FunctionalSurrogate, validation: CurveValidation, key: str = ""
) -> Iterator[ReportFigure]:
    """Plot the test runs with the median and largest error. `key` prefixes the file names."""
    order = validation.runs["error"].to_numpy().argsort()
    for title, run in (("median", order[len(order) // 2]), ("worst", order[-1])):
        for k, entry in select_plotted_entries(model):
            figure, axes = create_index_axes(model, entry + " (dB)" * model.is_complex)
            curves = validation.curves[:, run, :, k]
            observed, mean, low, high = convert_to_decibels(curves) if model.is_complex else curves
            axes.plot(model.index_, mean, color=MODEL_COLOR, label="predicted")
            axes.plot(
                model.index_, observed, "--", color=DATA_COLOR, linewidth=1, label="simulated"
            )
            limits = axes.get_ylim()
            axes.fill_between(model.index_, low, high, color=MODEL_COLOR, alpha=0.2, linewidth=0)
            axes.set_ylim(limits if model.is_complex else None)
            figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize=9)
            caption = (
                f"Run {validation.runs['row'].iloc[run]}, which the fit did not see, with "
                "its 95% band."
            )
            yield ReportFigure(
                f"{key}{title}_{k + 1}", f"{entry}: the {title} run", caption, figure
            )


def get_curve_metrics(validation: CurveValidation) -> dict[str, float]:
    """Return the validation's scores under their names in `metrics.json`."""
    return {
        "test_nrmse": validation.nrmse,
        "test_rms": validation.error,
        "linear_nrmse": validation.linear_nrmse,
        "coverage_95": validation.coverage_95,
    }


def build_curve_fit_report(
    title: str, model: FunctionalSurrogate, validation: CurveValidation, notes: Sequence[str]
) -> Report:
    """Report a functional surrogate's representations and validation."""
    summary, scores = model.summary, validation.scores.rename_axis("entry").reset_index()
    display_table = scores[["entry", "error", "nrmse", "linear_nrmse", "coverage_95"]].head(16)
    display_table = display_table.map(lambda v: v if isinstance(v, str) else f"{v:.3g}")
    display_table.columns = pd.Index(
        ["entry", "RMS error", "over the spread", "linear model", "95% coverage"]
    )
    overview = Section(
        "Summary", [f"Tested by {validation.method}.", *notes, *summary.notes()], display_table
    )
    table = summary.table().reset_index()
    chosen = ", ".join(
        f"{name} ({weight:.0%})" for name, weight in summary.weights.items() if weight
    )
    choice = Section(
        "Representation", [f"It uses {chosen}.", "These errors are leave-one-out RMS."]
    )
    choice.table = table.map(lambda v: v if isinstance(v, str) else f"{v:.3g}")
    report_figures = list(plot_test_curves(model, validation))
    figure = figures.plot_coverage(validation.coverage.mean(), len(validation.runs))
    report_figures.append(
        ReportFigure("coverage", "Coverage", "The share of unseen values inside each band.", figure)
    )
    metrics = get_curve_metrics(validation) | {
        "runs": len(model.training_inputs),
        "inputs": model.n_features_in_,
        "failed_runs": len(summary.failed_runs) + len(summary.unfit_runs),
    }
    tables = {"scores": scores, "representations": table, "validation": validation.runs}
    return Report(
        title, [overview, choice, Section("Unseen runs", figures=report_figures)], tables, metrics
    )


def build_band_report(
    model: Model,
    result: Propagation,
    view: str,
    quantiles: Sequence[float],
    limits: Mapping[str, float | None],
    level: float,
) -> Report:
    """Report a propagation with a value at each index. `limits` is keyed by side."""
    entries = list(dict.fromkeys(name.partition("@")[0] for name in result.names))
    low, high, *quantile_values = result.quantile([0.5 - level / 2, 0.5 + level / 2, *quantiles])
    columns = {
        "mean": result.mean,
        "std": result.std,
        "surrogate_std": result.surrogate_std,
        "low": low,
        "high": high,
    }
    columns |= {
        f"quantile_{p}": values for p, values in zip(quantiles, quantile_values, strict=True)
    }
    columns |= {
        f"probability_{side}": result.probability(**{side: limit})
        for side, limit in limits.items()
        if limit is not None
    }
    row_index = pd.MultiIndex.from_product([model.index_, entries], names=["index", "entry"])
    table, report_figures = (
        pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, row_index),
        [],
    )
    for k, entry in enumerate(entries[:_MAX_ENTRIES], 1):
        rows, (figure, axes) = (
            table.xs(entry, level="entry"),
            create_index_axes(model, view if entry in view else f"{entry} {view}"),
        )
        axes.fill_between(
            model.index_, rows["low"], rows["high"], color=MODEL_COLOR, alpha=0.2, linewidth=0
        )
        axes.plot(model.index_, rows["mean"], color=MODEL_COLOR)
        for limit in (each for each in limits.values() if each is not None):
            axes.axhline(limit, color=ACCENT_COLOR, linestyle="--", linewidth=1)
        report_figures.append(
            ReportFigure(
                f"band_{k}",
                entry,
                f"The mean, and the central {100 * level:g}% of samples.",
                figure,
            )
        )
    rms_std = {name: float((table[name] ** 2).mean() ** 0.5) for name in ("std", "surrogate_std")}
    notes = [
        f"Over {len(result.samples):,} samples the inputs' scatter gives an RMS standard "
        "deviation of "
        f"{rms_std['std']:.3g}, and the surrogate's is "
        f"{rms_std['surrogate_std']:.3g}.",
        describe_extrapolation(result.outside),
    ]
    metrics = {"samples": len(result.samples), "outside": result.outside, **rms_std}
    return Report(
        "Propagation",
        [Section("Summary", notes), Section("Bands", figures=report_figures)],
        {"bands": table.reset_index()},
        metrics,
    )
