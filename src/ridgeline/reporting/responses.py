"""Figures of one output's surrogate, which the fit's report and the studies share."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from ridgeline.analysis.splits import Validation
from ridgeline.estimators.active_subspace import ActiveSubspace
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.estimators.maximum_likelihood import MaximumLikelihoodGP
from ridgeline.reporting import figures
from ridgeline.reporting.report import ReportFigure


def _compute_response_profile(
    model: SubspaceSurrogate, x: np.ndarray, active: np.ndarray, steps: int, draws: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid over the active variables (n, k), and the mean and spread of a new run there.

    The other directions are averaged over, by moving some runs onto each point of the grid along
    the inputs' regression on the active variables.
    """
    axes = [np.linspace(column.min(), column.max(), steps) for column in active.T]
    grid = np.stack(np.meshgrid(*axes), -1)
    regression = np.linalg.lstsq(active, x - x.mean(0), rcond=None)[0]
    rows = np.random.default_rng(0).permutation(len(x))[:draws]
    points = x[rows] + (grid[..., None, :] - active[rows]) @ regression
    prediction = model.without_ties().predict(points.reshape(-1, x.shape[1]))
    mean, std = (part.reshape(points.shape[:-1]) for part in (prediction.mean, prediction.std))
    return grid, mean.mean(-1), np.sqrt(mean.var(-1) + (std**2).mean(-1))


def plot_responses(
    model: SubspaceSurrogate, inputs: pd.DataFrame, output: pd.Series, dims: Collection[int]
) -> Iterator[ReportFigure]:
    """Plot the response over one or two active variables, as `dims` selects."""
    (summary,) = model.summary.values()
    x, y = inputs[output.notna()].to_numpy(), output.dropna().to_numpy()
    input_std = x.std(0)
    active = (x - x.mean(0)) / np.where(input_std > 0, input_std, 1) @ summary.directions
    if 1 in dims:
        grid, mean, std = _compute_response_profile(model, x, active[:, :1], 80, 48)
        yield ReportFigure(
            "response_1d",
            "Response over one active variable",
            "The line averages over the other directions. The band holds what they add, and the "
            "surrogate's own uncertainty.",
            figures.plot_response_curve(summary.name, grid[:, 0], mean, std, active[:, 0], y),
        )
    if 2 in dims and active.shape[1] > 1 and active[:, 1].std() > 1e-6:
        grid, mean, _ = _compute_response_profile(model, x, active[:, :2], 25, 10)
        yield ReportFigure(
            "response_2d",
            "Response over two active variables",
            "Dots are runs, on the same colour scale. Straight, upright contours mean that the "
            "second variable adds little.",
            figures.plot_response_surface(summary.name, grid, mean, active[:, :2], y),
        )


def plot_validation(name: str, validation: Validation) -> ReportFigure:
    """Plot predicted against observed values of the output `name`."""
    runs = validation.runs[validation.runs["output"] == name]
    return ReportFigure(
        "predicted_observed",
        "Predicted against observed",
        "Each run is predicted by a model that never saw it. Bars are 95% intervals.",
        figures.plot_predicted_against_observed(name, runs),
    )


def plot_dimension_selection(model: SubspaceSurrogate) -> ReportFigure:
    """Plot the criterion by which the model selected its active dimension."""
    (summary,) = model.summary.values()
    if isinstance(model, MaximumLikelihoodGP):
        caption = "The dimension with the highest BIC is kept."
        figure = figures.plot_lines(model.bic[["bic"]], "active dimension", "BIC")
    elif isinstance(model, ActiveSubspace):
        caption = "Eigenvalues of the gradients' mean outer product, with 95% bootstrap intervals."
        figure = figures.plot_eigenvalues(model.spectrum())
    else:
        caption = (
            "The active dimension is the first whose error reaches the grey band. These errors are "
            "estimated inside the fit; quote the validated one."
        )
        figure = figures.plot_dimension(summary)
    return ReportFigure("dimension", "Choice of dimension", caption, figure)
