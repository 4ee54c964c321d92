"""Checks of a posterior, which become a calibration's `notes`."""

__lazy_modules__ = ["scipy.signal"]

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.signal import find_peaks
from torch import Tensor

from ridgeline.analysis.densities import smoothed_histogram
from ridgeline.calibration.response import ObservationModel
from ridgeline.core.domain import detect_out_of_range
from ridgeline.core.errors import format_items


@dataclass(frozen=True)
class FindingsConfig:
    """The thresholds of a calibration's notes.

    Attributes:
        uninformed_std_ratio: Above this ratio of posterior to prior standard deviation, in normal
            scores, the data did not inform a parameter.
        edge_width: The fraction of the simulated range that counts as its edge.
        max_edge_mass: The posterior mass at or beyond the edge above which there is a note.
    """

    uninformed_std_ratio: float = 0.8
    edge_width: float = 0.02
    max_edge_mass: float = 0.25


FINDINGS = FindingsConfig()


def find_density_peaks(draws: np.ndarray) -> list[float]:
    """Return the locations of the prominent peaks in the density of `draws` `(n,)`."""
    grid, density = smoothed_histogram(draws[:, None], 256)
    peak_indices, properties = find_peaks(np.pad(density, 1), prominence=0.05 * density.max())
    is_prominent = properties["prominences"] > 0.6 * density[peak_indices - 1]
    return grid[peak_indices[is_prominent] - 1].tolist()


def generate_findings(
    response: ObservationModel, scores: Tensor, theta: Tensor, is_fixed: list[bool]
) -> Iterator[str]:
    """Yield a sentence for each reason to distrust or qualify the posterior.

    Args:
        response: The observation model.
        scores: The draws `(n, q)` as normal scores of their marginal priors.
        theta: The same draws `(n, q)` in the user's units.
        is_fixed: Whether each prior is a single number.
    """
    priors, runs = response.priors, response.model.training_inputs
    is_free = [not fixed for fixed in is_fixed]
    is_uninformed = (
        (scores.std(0) > FINDINGS.uninformed_std_ratio) & (scores.mean(0).abs() < 0.5)
    ).tolist()
    if names := [
        n
        for n, is_variable, is_unchanged in zip(priors.names, is_free, is_uninformed, strict=True)
        if is_variable and is_unchanged
    ]:
        yield (
            f"The data did not inform {format_items(names)}: the posterior is much like the prior."
        )
    for k, name in enumerate(priors.names):
        if is_free[k] and len(modes := find_density_peaks(theta[:, k].cpu().numpy())) > 1:
            locations = ", ".join(f"{each:.4g}" for each in modes)
            yield (
                f"The posterior of {name!r} has several modes, near {locations}; its mean misleads."
            )
        if is_free[k] and abs(distance := float(scores[:, k].mean())) > 3:
            yield (
                f"The posterior of {name!r} lies far in its prior's "
                f"{'upper' if distance > 0 else 'lower'} tail. Check the prior and the units."
            )
    for k, column_index in enumerate(priors.places):
        low, high = runs[:, column_index].aminmax()
        margin = FINDINGS.edge_width * (high - low)
        at_edge = (theta[:, k] < low + margin) | (theta[:, k] > high - margin)
        if is_free[k] and at_edge.double().mean() > FINDINGS.max_edge_mass:
            yield (
                f"The posterior of {priors.names[k]!r} lies at the edge of the simulated range, "
                f"{low:.4g} to {high:.4g}. Add runs beyond it."
            )
    if response.design:
        design = runs[:, response.design]
        low, high = design.aminmax(dim=0)
        extended_range = low.lerp(high, -0.05), low.lerp(high, 1.05)
        if count := int(detect_out_of_range(response.data.x, *extended_range).any(1).sum()):
            yield f"{count} of the observations lie outside the runs' range of design inputs."
