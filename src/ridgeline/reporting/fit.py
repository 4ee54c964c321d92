"""The report of a fitted subspace surrogate and its validation."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ridgeline.analysis.splits import Validation
from ridgeline.core.errors import format_items
from ridgeline.core.protocol import Model
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.estimators.bayesian import BayesianSubspaceGP
from ridgeline.estimators.deep_kernel import DeepKernelGP
from ridgeline.estimators.subspace import SubspaceGP
from ridgeline.inference.summary import POOR_ERROR, OutputSummary
from ridgeline.reporting import figures
from ridgeline.reporting.report import MAX_PLOTTED_OUTPUTS, Report, ReportFigure, Section
from ridgeline.reporting.responses import plot_dimension_selection, plot_responses, plot_validation


def _plot_output(
    model: SubspaceSurrogate,
    summary: OutputSummary,
    x: pd.DataFrame,
    y: pd.Series,
    validation: Validation,
) -> Iterator[ReportFigure]:
    yield from plot_responses(model, x, y, (1, 2))
    yield ReportFigure(
        "weights",
        "Weights of the inputs",
        "The projection, for standardised inputs, most influential first; all of it is in "
        "tables/projection.csv. Activity is the share of the mean squared gradient.",
        figures.plot_weights(model.inputs_.names, summary),
        wide=True,
    )
    runs = validation.runs[validation.runs["output"] == summary.name]
    if len(runs):
        yield plot_validation(summary.name, validation)
        yield ReportFigure(
            "coverage",
            "Coverage",
            "Calibrated intervals stay in the grey band. Above it they are too wide; below it, too "
            "narrow.",
            figures.plot_coverage(validation.coverage.loc[summary.name], len(runs)),
        )
    yield plot_dimension_selection(model)


def _generate_warnings(summary: OutputSummary, score: pd.Series) -> Iterator[str]:
    if summary.status == "ok" and score["nrmse"] >= POOR_ERROR:
        yield "On unseen runs it does little better than their mean. Add runs before relying on it."
    if score["coverage_95"] < 0.95 - 3 * np.sqrt(0.95 * 0.05 / score["runs"]):
        yield "Its intervals are too narrow on unseen runs."


def describe_ties(model: Model) -> list[str]:
    """Describe the inputs that are tied to others in the runs."""
    domain = model.domain
    return [
        f"Input {domain.describe_tie(tie)} in every run, so the model cannot vary it alone."
        for tie in domain.ties
        if tie.sources
    ]


def describe_outputs(model: SubspaceSurrogate, validation: Validation) -> dict[str, str]:
    """Return a short description of each output's fit, with any warnings."""
    return {
        name: " ".join([summary.finding, *_generate_warnings(summary, validation.scores.loc[name])])
        for name, summary in model.summary.items()
    }


def format_scores(model: SubspaceSurrogate, validation: Validation) -> pd.DataFrame:
    """Format the main scores as text, with a row for each output."""
    summaries, scores = model.summary.values(), validation.scores
    return pd.DataFrame(
        {
            "output": [summary.name for summary in summaries],
            "runs": [str(summary.runs) for summary in summaries],
            "active dimension": [str(summary.active_dim) for summary in summaries],
            "error": [f"{value:.3g}" for value in scores["nrmse"]],
            "linear model's error": [f"{value:.3g}" for value in scores["linear_nrmse"]],
            "inside 95% interval": [f"{value:.1%}" for value in scores["coverage_95"]],
        }
    )


def _collect_metrics(model: SubspaceSurrogate, validation: Validation) -> dict[str, float]:
    scores = validation.scores.drop(columns="runs").rename(columns={"nrmse": "test_nrmse"})
    summaries = model.summary.values()
    metrics = scores.mean().to_dict() | {
        "active_dim": max(summary.active_dim for summary in summaries),
        "runs": max(summary.runs for summary in summaries),
        "inputs": len(model.inputs_.names),
    }
    if len(summaries) > 1:
        for name, summary in model.summary.items():
            output_scores = scores.loc[name].to_dict() | {"active_dim": summary.active_dim}
            metrics |= {f"{key}/{name}": value for key, value in output_scores.items()}
    return {key: value for key, value in metrics.items() if np.isfinite(value)}


def _build_projection_table(model: SubspaceSurrogate) -> pd.DataFrame:
    parts = []
    for name in model.outputs_.names:
        projection = np.asarray(model.output(name).projection)
        part = pd.DataFrame(projection).rename(columns=lambda k: f"direction_{k + 1}")
        part.insert(0, "input", list(model.inputs_.names))
        part.insert(0, "output", name)
        parts.append(part)
    return pd.concat(parts, ignore_index=True)


def build_fit_report(
    title: str,
    model: SubspaceSurrogate,
    x: pd.DataFrame,
    y: pd.DataFrame,
    validation: Validation,
    notes: Sequence[str] = (),
) -> Report:
    """Report a model that was fitted on `x` and `y`, and its validation."""
    method = (
        f"Error is RMSE over the output's spread, so predicting the mean scores 1. It was measured "
        f"by {validation.method}, and no part of a fit saw the runs that tested it."
    )
    overview = Section("Summary", [method, *notes], format_scores(model, validation))
    sections, descriptions = [overview], describe_outputs(model, validation)
    for index, (name, summary) in enumerate(model.summary.items()):
        section = Section(name, [descriptions[name]])
        sections.append(section)
        if summary.status == "constant":
            continue
        outliers = y.index[summary.outliers]
        if len(outliers):
            overview.paragraphs.append(
                f"{name} has outliers at rows [{format_items(outliers, 20)}], which the fit "
                "removed "
                "because model.keep_outliers is false. They still count in the error."
            )
        members = ", ".join(f"{dim} ({weight:.0%})" for dim, weight in summary.members)
        if isinstance(model, SubspaceGP):
            section.paragraphs.append(
                f"Output transform: {summary.transform}. The surrogate is an ensemble of Gaussian "
                f"processes on all inputs with this many learned directions each: {members}."
            )
        if isinstance(output_model := model.output(name), DeepKernelGP):
            section.paragraphs.append(
                "Non-linear features of the inputs predict better, and are used. The directions "
                "below are those of the linear fit."
                if output_model.nonlinear
                else "Non-linear features did not predict better, so the fit is the linear one."
            )
        elif isinstance(output_model, BayesianSubspaceGP):
            section.paragraphs.append(
                f"The chains' worst R-hat is {output_model.diagnostics['r_hat'].max():.3f}. "
                "With 95% probability the subspace is within "
                f"{output_model.angles(0.9)['high'].max():.2g}° of this."
            )
            section.table = output_model.weights().map("{:.3f}".format).reset_index().astype(str)
        if index < MAX_PLOTTED_OUTPUTS:
            section.figures += _plot_output(
                model.output(name), summary, x.drop(outliers), y[name].drop(outliers), validation
            )
        for figure in section.figures if len(descriptions) > 1 else []:
            figure.key += f"_{index + 1}"
    if len(descriptions) > MAX_PLOTTED_OUTPUTS:
        overview.paragraphs.append(
            f"Figures are drawn for the first {MAX_PLOTTED_OUTPUTS} outputs."
        )
    tables = {"projection": _build_projection_table(model), "validation": validation.runs}
    return Report(title, sections, tables, _collect_metrics(model, validation))
