"""The report of vector fits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter

from ridgeline.rational.fit import RationalFit
from ridgeline.reporting.axes import (
    ACCENT_COLOR,
    MODEL_COLOR,
    REFERENCE_COLOR,
    SERIES_COLORS,
    create_axes,
)
from ridgeline.reporting.report import Report, ReportFigure, Section

_MAX_PLOTTED_FILES, _MAX_MARKERS, _DENSE_GRID_SIZE = 12, 150, 2000


class FileFit(NamedTuple):
    """The rational fit of one Touchstone file, with notes for the report."""

    name: str
    fit: RationalFit
    notes: list[str]


def create_frequency_axes(hz: np.ndarray, ylabel: str) -> tuple[Figure, Axes]:
    """Create axes over frequency, which are logarithmic if `hz` is logarithmically spaced."""
    figure, axes = create_axes("frequency", ylabel)
    if np.median(hz) - hz.min() < 0.1 * np.ptp(hz) and hz.min() >= 0:
        axes.set_xscale("log")
    else:
        axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter("Hz"))
    return figure, axes


def convert_to_decibels(values: np.ndarray) -> np.ndarray:
    """Return 20 log10 |values|, with a floor at -300 dB."""
    return 20 * np.log10(np.abs(values).clip(1e-15))


def _create_smith_axes() -> tuple[Figure, Axes]:
    figure, axes = create_axes("real part", "imaginary part")
    axes.add_patch(unit_circle := Circle((0, 0), 1, fill=False, color=REFERENCE_COLOR))
    for k in (0.2, 0.5, 1, 2, 5):
        for centre, radius in (
            ((k / (1 + k), 0), 1 / (1 + k)),
            ((1, 1 / k), 1 / k),
            ((1, -1 / k), 1 / k),
        ):
            circle = Circle(centre, radius, fill=False, color=REFERENCE_COLOR, linewidth=0.4)
            axes.add_artist(circle).set_clip_path(unit_circle)
    axes.set_aspect("equal")
    axes.update_datalim([(-1, -1), (1, 1)])
    return figure, axes


def _plot_poles(fit: RationalFit, top: float) -> Figure:
    figure, axes = create_axes("damping, −Re p / 2π (Hz)", "frequency, Im p / 2π (Hz)")
    poles = fit.poles[fit.poles.imag >= 0] / (2 * np.pi)
    axes.axhspan(fit.hz.min(), top, color=REFERENCE_COLOR, alpha=0.2, linewidth=0)
    axes.semilogx(-poles.real, poles.imag, "x", color=MODEL_COLOR)
    if poles.imag.max() > 3 * top:
        axes.set_yscale("symlog", linthresh=top, linscale=3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _plot_fit(fit: RationalFit, suffix: str) -> Iterator[ReportFigure]:
    order = fit.hz.argsort()
    hz, data = fit.hz[order], fit.samples.s[0].cpu().numpy()[order]
    # Between the samples too, where a spike would hide.
    dense = np.interp(
        np.linspace(0, len(hz) - 1, max(_DENSE_GRID_SIZE, len(hz))), range(len(hz)), hz
    )
    curve, marker_indices, ports = (
        fit.evaluate(dense),
        slice(None, None, 1 + len(hz) // _MAX_MARKERS),
        data.shape[1],
    )
    entries = sorted(np.ndindex(ports, ports), key=lambda each: each[::-1])[: 4 + 2 * (ports > 4)]
    views = {
        "magnitude": ("dB", convert_to_decibels),
        "phase": ("degrees", lambda v: np.angle(v, deg=True)),
    }
    for title, (unit, view) in views.items():
        figure, axes = create_frequency_axes(hz, f"{title} ({unit})")
        for (i, j), color in zip(entries, SERIES_COLORS, strict=False):
            axes.plot(dense, view(curve[:, i, j]), color=color, lw=1, label=f"S{i + 1},{j + 1}")
            axes.plot(
                hz[marker_indices], view(data[marker_indices, i, j]), ".", color=color, markersize=3
            )
        figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize=9)
        yield ReportFigure(
            title + suffix, title.capitalize(), "Lines are the fit, dots the data.", figure
        )
    figure, axes = _create_smith_axes()
    for k, color in zip(range(ports), SERIES_COLORS, strict=False):
        axes.plot(curve[:, k, k].real, curve[:, k, k].imag, color=color, linewidth=1)
        axes.plot(
            data[marker_indices, k, k].real,
            data[marker_indices, k, k].imag,
            ".",
            color=color,
            markersize=3,
        )
    yield ReportFigure("smith" + suffix, "Smith chart", "The ports' reflections.", figure)
    caption = "The grey band was fitted. Conjugates are not drawn."
    yield ReportFigure("poles" + suffix, "Poles", caption, _plot_poles(fit, hz[-1]))
    figure, axes = create_frequency_axes(hz, "error (dB)")
    misfit = np.nan_to_num(np.abs(fit.evaluate(hz) - data), posinf=0)
    axes.plot(hz, convert_to_decibels(misfit.max((1, 2))), color=ACCENT_COLOR, linewidth=1)
    yield ReportFigure("error" + suffix, "Error", "The largest among the entries.", figure)


def _describe_fit(fit: RationalFit) -> Iterator[str]:
    yield f"{fit.order} poles fit it with an RMS error of {fit.error:.3g}."
    if fit.status != "ok":
        yield f"The fit is {fit.status}: try a higher order, or a narrower band."
        if not fit.conjugated:
            yield "If the solver wrote it in exp(-jwt), set conjugate=true."
    if fit.port_delay.any():
        yield f"The ports' delays are {', '.join(f'{each:.4g}' for each in fit.port_delay)} s."
    if fit.conjugated:
        yield "The data is in exp(-jwt); the netlist and the Touchstone file are in exp(+jwt)."
    if missing := int((~fit.samples.s.isfinite()).sum()):
        yield f"{missing} samples are not finite, and were left out."


def build_rational_report(title: str, fitted: Sequence[FileFit], errors: Sequence[str]) -> Report:
    """Report each file's fit, and the `errors` of the files that failed."""
    rows, sections, poles, elements = [], [], [], []
    for k, (name, fit, notes) in enumerate(fitted):
        rows.append([name, len(fit.port_delay), fit.order, fit.error, fit.status])
        sections.append(section := Section(name, [" ".join([*_describe_fit(fit), *notes])]))
        if k < _MAX_PLOTTED_FILES:
            section.figures += _plot_fit(fit, f"_{k + 1}" * (len(fitted) > 1))
        poles.append(pd.DataFrame({"file": name, "real": fit.poles.real, "imag": fit.poles.imag}))
        elements.append(fit.circuit().elements)
        elements[-1].insert(0, "file", name)
    fits = pd.DataFrame(rows, columns=["file", "ports", "order", "error", "status"])
    display_table = fits.assign(error=fits["error"].map("{:.3g}".format)).astype(str)
    overview = Section("Summary", [f"Not fitted: {message}" for message in errors], display_table)
    metrics = {
        "rms_error": float(fits["error"].max()),
        "order": int(fits["order"].max()),
        "files": len(fits),
        "poor_fits": int((fits["status"] != "ok").sum()),
        "failed_files": len(errors),
    }
    tables = {"fits": fits, "poles": pd.concat(poles), "elements": pd.concat(elements)}
    return Report(title, [overview, *sections], tables, metrics)
