"""Figures of a wave in a chain of beads."""

from collections.abc import Sequence

from ridgeline.reporting.axes import SERIES_COLORS, create_axes
from ridgeline.reporting.report import ReportFigure, Section
from ridgeline.simulators.granular import Wave


def build_wave_section(wave: Wave, probes: Sequence[int]) -> Section:
    """Plot the first chain's contact forces, and the soliton fits at the `probes`."""
    times, force = 1e6 * wave.times[0].numpy(), wave.force[0].numpy()
    fitted = wave.soliton.force(wave.times[:, None])[0].numpy()
    wave_figure, axes = create_axes("time (µs)", "bead")
    mesh = axes.pcolormesh(times, range(1, len(force) + 1), force, cmap="Blues")
    wave_figure.colorbar(mesh, label="force (N)")

    pulse_figure, axes = create_axes("time (µs)", "force (N)")
    beads = [probe - 1 for probe in probes]
    for bead, color in zip(beads, SERIES_COLORS, strict=False):
        axes.plot(times, force[bead], color=color, label=f"bead {bead + 1}")
        axes.plot(times, fitted[bead], "--", color="black", linewidth=1)
    pulse_times = times[(fitted[beads] > 0).any(0)]
    axes.set_xlim(pulse_times[0] - 20, pulse_times[-1] + 60)
    pulse_figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize=9)
    report_figures = [
        ReportFigure("wave", "The wave", "One random chain, struck by its last bead.", wave_figure),
        ReportFigure(
            "soliton", "The soliton fit", "Dashed lines are A cos⁶(k (t − t₀)).", pulse_figure
        ),
    ]
    return Section("The wave", figures=report_figures)
