"""The report of a calibration."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.figure import Figure

from ridgeline.analysis.densities import smoothed_histogram
from ridgeline.calibration.result import Calibration
from ridgeline.reporting.axes import (
    ACCENT_COLOR,
    DATA_COLOR,
    MODEL_COLOR,
    REFERENCE_COLOR,
    create_axes,
    escape_label,
)
from ridgeline.reporting.curves import create_index_axes
from ridgeline.reporting.rational import convert_to_decibels
from ridgeline.reporting.report import Report, ReportFigure, Section, format_interval_values

_MAX_FIGURES, _MAX_PAIRED_PARAMETERS, _MAX_CURVES, _PRIOR_DRAWS = 12, 6, 4, 200


def plot_densities(
    calibration: Calibration, truth: dict[str, float] | None = None
) -> Iterator[ReportFigure]:
    """Plot each unknown's prior and posterior density, and its `truth` if given."""
    prior = calibration.prior(50_000)
    for k, name in enumerate(prior.columns[prior.nunique() > 1][:_MAX_FIGURES], 1):
        figure, axes = create_axes(name, "density")
        for label, draws, color in (
            ("prior", prior, REFERENCE_COLOR),
            ("posterior", calibration.draws, MODEL_COLOR),
        ):
            grid, density = smoothed_histogram(draws[[name]].to_numpy(), 256)
            axes.fill_between(grid, density, color=color, alpha=0.25, linewidth=0)
            axes.plot(grid, density, color=color, label=label)
        if name in (truth or {}):
            axes.axvline(
                (truth or {})[name], color=ACCENT_COLOR, linestyle="--", linewidth=1, label="truth"
            )
        axes.legend(frameon=False)
        yield ReportFigure(f"posterior_{k}", name, "Before and after the measurements.", figure)


def _plot_pairs(calibration: Calibration) -> Iterator[ReportFigure]:
    draws = calibration.draws[calibration.diagnostics.index[:_MAX_PAIRED_PARAMETERS]]
    draws, size = draws.iloc[:: 1 + len(draws) // 1500], draws.shape[1] - 1
    if size < 1:
        return
    figure = Figure(figsize=(3 + 1.4 * size, 2.6 + 1.3 * size), layout="constrained")
    grid = figure.subplots(size, size, sharex="col", sharey="row", squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        x_name, y_name = draws.columns[column], draws.columns[row + 1]
        axes.plot(draws[x_name], draws[y_name], ".", color=MODEL_COLOR, markersize=2, alpha=0.4)
        axes.set(xlabel=escape_label(x_name), ylabel=escape_label(y_name), visible=column <= row)
        axes.locator_params(nbins=3)
        axes.label_outer()
    caption = "A narrow diagonal cloud means that the data fix only a combination of the two."
    yield ReportFigure("pairs", "Pairs", caption, figure, wide=size > 2)


def _plot_traces(calibration: Calibration) -> Iterator[ReportFigure]:
    for k, (name, row) in enumerate(calibration.diagnostics[:_MAX_FIGURES].iterrows(), 1):
        figure, axes = create_axes("draw", str(name))
        axes.plot(calibration.draws[name].unstack(0).iloc[:, :6], linewidth=0.6)
        caption = (
            f"The first chains. R-hat {row['r_hat']:.3f}, {row['ess_bulk']:.0f} effective draws."
        )
        yield ReportFigure(f"trace_{k}", str(name), caption, figure)


def _compare_with_measurements(
    calibration: Calibration,
) -> tuple[list[ReportFigure], dict[str, float]]:
    """The measurements beside the simulator under the prior, and beside the calibrated model."""
    data, prior = calibration.measurements, calibration.prior(_PRIOR_DRAWS)
    observed, posterior_prediction = data.y.cpu().numpy(), calibration.measured()
    prior_prediction = calibration.measured(prior.median().to_numpy()[None])[0]
    misfits = {
        f"misfit_{key}": float(np.nanmean(abs(values - observed) ** 2) ** 0.5)
        for key, values in (("before", prior_prediction), ("after", posterior_prediction))
    }
    if data.index is None:
        return list(
            islice(
                _plot_scalar_outputs(calibration, observed, prior_prediction, posterior_prediction),
                _MAX_FIGURES,
            )
        ), misfits
    is_complex = np.iscomplexobj(observed)

    def convert_for_display(values: np.ndarray) -> np.ndarray:
        return convert_to_decibels(values) if is_complex else np.asarray(values)

    entries = calibration.entries if observed[0, 0].size == len(calibration.entries) else [""]
    label, index = "dB" if np.iscomplexobj(observed) else data.view or "", data.index.cpu().numpy()
    step, report_figures = (
        round(len(entries) ** 0.5) if calibration.is_complex else 1,
        list[ReportFigure](),
    )
    for row in range(0, len(observed), -(-len(observed) // _MAX_CURVES)):
        band = np.quantile(
            convert_for_display(calibration.measured(prior, row)), [0.025, 0.975], axis=0
        )
        curves = np.stack(
            [
                *band[:, 0],
                convert_for_display(posterior_prediction[row]),
                convert_for_display(observed[row]),
            ]
        )
        for k in range(0, min(len(entries), 2 * step), step):
            low, high, calibrated, measured = curves.reshape(4, len(index), -1)[..., k]
            figure, axes = create_index_axes(calibration, f"{entries[k]} {label}".strip())
            axes.fill_between(
                index, low, high, color=REFERENCE_COLOR, alpha=0.25, linewidth=0, label="prior, 95%"
            )
            axes.plot(index, measured, ".", color=DATA_COLOR, markersize=3, label="measured")
            axes.plot(index, calibrated, color=MODEL_COLOR, label="calibrated")
            axes.legend(frameon=False)
            title = f"Observation {row + 1} {entries[k]}".strip()
            report_figures.append(ReportFigure(f"fit_{len(report_figures) + 1}", title, "", figure))
    return report_figures, misfits


def _plot_scalar_outputs(
    calibration: Calibration,
    observed: np.ndarray,
    prior_prediction: np.ndarray,
    posterior_prediction: np.ndarray,
) -> Iterator[ReportFigure]:
    for k, name in enumerate(calibration.outputs_.names):
        figure, axes = create_axes(f"measured {name}", "predicted")
        axes.axline(
            (np.nanmean(posterior_prediction[:, k]),) * 2,
            slope=1,
            color=REFERENCE_COLOR,
            linewidth=1,
        )
        axes.plot(
            observed[:, k],
            prior_prediction[:, k],
            "x",
            color=ACCENT_COLOR,
            label="at the prior's median",
        )
        axes.plot(
            observed[:, k],
            posterior_prediction[:, k],
            "o",
            color=MODEL_COLOR,
            markersize=4,
            label="calibrated",
        )
        axes.legend(frameon=False)
        yield ReportFigure(f"fit_{k + 1}", name, "", figure)


def build_calibration_report(
    title: str, calibration: Calibration, level: float = 0.95, truth: dict[str, float] | None = None
) -> Report:
    """Report the posterior, with intervals at `level`, and the sampler's diagnostics."""
    table = calibration.table(level)
    shown = table.map("{:.4g}".format).assign(r_hat=table["r_hat"].map("{:.3f}".format))
    shown[["mean", "low", "high"]] = [
        format_interval_values(*row) for row in table[["mean", "low", "high"]].to_numpy()
    ]
    unknown = table.loc[calibration.names]
    metrics = {
        "theta_mean": unknown["mean"].iloc[0],
        "theta_std": unknown["std"].iloc[0],
        "r_hat_max": min(table["r_hat"].max(), 1e6),
        "ess_bulk_min": table["ess_bulk"].min(),
        "divergences": calibration.divergences,
        "converged": calibration.status == "ok",
    }
    metrics |= {
        f"theta_{key}/{name}": unknown.at[name, key]
        for name in calibration.names
        for key in ("mean", "std")
    }
    sections = [
        Section(
            "Summary",
            [calibration.summary.splitlines()[0], *calibration.notes],
            shown.drop(columns="ess_tail").reset_index(),
        ),
        Section(
            "Prior and posterior",
            figures=[*plot_densities(calibration, truth), *_plot_pairs(calibration)],
        ),
    ]
    if calibration.status == "ok":
        report_figures, misfits = _compare_with_measurements(calibration)
        text = "The RMS misfit falls from {:.3g} at the prior's median to {:.3g}."
        sections.append(
            Section("Measurements", [text.format(*misfits.values())], figures=report_figures)
        )
        metrics |= misfits
    sections.append(Section("Traces", figures=list(_plot_traces(calibration)), columns=3))
    tables = {"posterior": table.reset_index(), "draws": calibration.draws.reset_index()}
    return Report(title, sections, tables, {key: float(value) for key, value in metrics.items()})
