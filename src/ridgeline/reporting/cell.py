"""Figures of the metamaterial cell and its surrogates."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ridgeline.calibration.result import Calibration
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.rational.fit import RationalFit
from ridgeline.reporting.axes import (
    ACCENT_COLOR,
    DATA_COLOR,
    MODEL_COLOR,
    SERIES_COLORS,
    create_axes,
)
from ridgeline.reporting.rational import convert_to_decibels, create_frequency_axes
from ridgeline.reporting.report import ReportFigure
from ridgeline.simulators.metamaterial import MetamaterialCell


def plot_phase_against_width(cell: MetamaterialCell) -> ReportFigure:
    """Plot the phase of S21 for four widths."""
    figure, axes = create_frequency_axes(cell.hz, "phase of S21 (degrees)")
    for width, color in zip((0.4, 0.8, 1.2, 1.6), SERIES_COLORS, strict=False):
        phase = np.unwrap(np.angle(cell([[width, 0, 3]])[0, :, 1, 0]))
        axes.plot(cell.hz, np.degrees(phase), color=color, label=f"{width} mm")
    figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize=9)
    return ReportFigure(
        "phase", "Phase against width", "At normal incidence and a permittivity of 3.", figure
    )


def plot_parameter_surface(key: str, model: FunctionalSurrogate, name: str) -> ReportFigure:
    """Plot the representation's parameter `name` over width and permittivity."""
    runs = model.training_inputs.cpu().numpy()
    first, last = np.meshgrid(
        *(np.linspace(runs[:, k].min(), runs[:, k].max(), 30) for k in (0, 2))
    )
    table = model.parameters(
        np.c_[first.ravel(), np.full(first.size, runs[:, 1].mean()), last.ravel()]
    )
    name = name if name in table else table.columns[0]
    figure, axes = create_axes("width (mm)", "permittivity")
    filled = axes.contourf(first, last, table[name].to_numpy().reshape(first.shape), 14)
    figure.colorbar(filled, label=f"{name} (Hz)", format=EngFormatter(sep=""))
    axes.plot(runs[:, 0], runs[:, 2], ".", color="white", markersize=3)
    return ReportFigure(
        key, "A parameter's surface", "At the mean angle. Dots are the runs.", figure
    )


def plot_permittivity(model: FunctionalSurrogate, x: pd.DataFrame, y: np.ndarray) -> ReportFigure:
    """Plot the predicted and simulated effective permittivity of the first run."""
    figure, axes = create_frequency_axes(model.index_, "effective permittivity")
    predicted = model.estimate(x[:1])[0]
    for part, label, color in (
        (np.real, "real", MODEL_COLOR),
        (np.imag, "imaginary", ACCENT_COLOR),
    ):
        axes.plot(model.index_, part(predicted), color=color, label=label)
        axes.plot(model.index_, part(y[0]), "--", color=DATA_COLOR, linewidth=1)
    figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize=9)
    return ReportFigure("permittivity", "An unseen run", "Dashed lines are simulated.", figure)


def plot_fitted_run(fit: RationalFit, s: np.ndarray) -> ReportFigure:
    """Plot a rational fit against the simulated `s`, of shape (F, 2, 2)."""
    figure, axes = create_frequency_axes(fit.hz, "magnitude (dB)")
    for k, color in enumerate((MODEL_COLOR, ACCENT_COLOR)):
        axes.plot(
            fit.hz,
            convert_to_decibels(fit.evaluate(fit.hz)[:, k, 0]),
            color=color,
            label=f"S{k + 1}1",
        )
        axes.plot(fit.hz[::4], convert_to_decibels(s[::4, k, 0]), ".", color=color, markersize=3)
    figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize=9)
    return ReportFigure("rational_fit", "The predicted circuit", "Dots are an unseen run.", figure)


def plot_circuit(fit: RationalFit) -> ReportFigure:
    """Draw the parallel branches of the equivalent circuit of S11."""
    elements = fit.circuit().elements
    rows = elements[(elements["to_port"] == 1) & (elements["from_port"] == 1)]
    figure = Figure(figsize=(5.2, 3.9))
    axes, units = (
        figure.add_axes((0.02, 0.05, 0.94, 0.9)),
        {"R": "Ω", "L": "H", "C": "F", "R_parallel": "Ω"},
    )
    axes.hlines([0, 1], -0.7, len(rows) - 1, DATA_COLOR)
    for k, (_, row) in enumerate(rows.iterrows()):
        values = [(name, row[name]) for name in units if np.isfinite(row[name]) and row[name]]
        axes.vlines(k, 0, 1, DATA_COLOR)
        for height, (name, value) in zip(
            np.linspace(1, 0, len(values) + 2)[1:], values, strict=False
        ):
            text = f"{name.removesuffix('arallel')}\n{EngFormatter(units[name], places=1)(value)}"
            axes.text(
                k,
                height,
                text,
                ha="center",
                va="center",
                size=6,
                bbox={"fc": "white", "ec": MODEL_COLOR},
            )
    axes.set_axis_off()
    return ReportFigure(
        "circuit",
        "Its branches for S11",
        "Their admittance in siemens is S11. Each R_p is across its C.",
        figure,
    )


def plot_prior_and_posterior(
    calibration: Calibration, x: pd.DataFrame, truth: np.ndarray
) -> ReportFigure:
    """Plot S21 before and after calibration, for one design and its true S (F, 2, 2)."""
    prior = calibration.prior(400).assign(**x.iloc[0])
    before = np.quantile(
        convert_to_decibels(calibration.model.estimate(prior)[..., 1, 0]), [0.025, 0.975], axis=0
    )
    figure, axes = create_frequency_axes(calibration.index_, "S21 (dB)")
    for values, label, color in zip(before, ("2.5%", "97.5%"), SERIES_COLORS[2:0:-1], strict=True):
        axes.plot(calibration.index_, values, color=color, linewidth=1, label=f"prior, {label}")
    after = convert_to_decibels(calibration.estimate(x)[0, :, 1, 0])
    axes.plot(calibration.index_, after, color=MODEL_COLOR, linewidth=2, label="calibrated")
    axes.plot(
        calibration.index_,
        convert_to_decibels(truth[:, 1, 0]),
        "--",
        color=DATA_COLOR,
        linewidth=1,
        label="real",
    )
    axes.legend(frameon=False)
    return ReportFigure("before_and_after", "At a design that was not measured", "", figure)
