"""The distribution of a new curve or spectrum, point by point, and real views of a spectrum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ridgeline.core.arrays import Array, Data, convert_to_input_type
from ridgeline.core.prediction import Prediction


def _convert_to_decibels(magnitude: Tensor) -> Tensor:
    return 20 * magnitude.clamp_min(1e-15).log10()


def _compute_phase_degrees(values: Tensor) -> Tensor:
    """Unwrapped along the index, which is axis 1."""
    steps = (values[:, 1:] * values[:, :-1].conj()).angle()
    return torch.cat([values[:, :1].angle(), steps], 1).cumsum(1).rad2deg()


VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "real": torch.real,
    "imag": torch.imag,
    "magnitude": torch.abs,
    "db": lambda values: _convert_to_decibels(values.abs()),
    "phase": _compute_phase_degrees,
}


def parse_view(entries: Sequence[str], name: str) -> tuple[int | None, str] | None:
    """Parse "db", "S21" or "S21_db" into an entry's position (None for all) and a view."""
    lowercase_name, entries = name.lower(), [each.lower() for each in entries]
    entry, _, view = (
        lowercase_name.rpartition("_")
        if lowercase_name not in entries
        else (lowercase_name, "", "magnitude")
    )
    if view not in VIEWS or entry not in ("", *entries):
        return None
    return (entries.index(entry) if entry else None), view


def scatter(deviations: Tensor, noise: Tensor) -> Tensor:
    """From draws (S, …) about the estimate, and the variance of the noise.

    Real ones give (…, 2), the variances below and above, and complex ones (…, 3), the variances of
    the two parts and their covariance.
    """
    if not deviations.is_complex():
        sides = deviations.clamp_max(0), deviations.clamp_min(0)
        return torch.stack([2 * side.square().mean(0) + noise for side in sides], -1)
    a, b = deviations.real, deviations.imag
    return torch.stack(
        [(a * a).mean(0) + noise / 2, (b * b).mean(0) + noise / 2, (a * b).mean(0)], -1
    )


def scores(misses: Tensor, spread: Tensor) -> Tensor:
    """Compute the magnitude of each residual, in standard deviations."""
    if misses.is_complex():
        return torch.view_as_real(misses).abs() / _compute_std(spread[..., :2])
    return misses.abs() / _compute_std(torch.where(misses < 0, spread[..., 0], spread[..., 1]))


def _compute_std(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-300).sqrt()


def _build_prediction(
    mean: Tensor,
    std: Tensor,
    compute_at_score: Callable[[float], Tensor],
    template: Data,
    outside: Array,
) -> Prediction:
    return Prediction(
        convert_to_input_type(mean, template),
        convert_to_input_type(std, template),
        lambda score: convert_to_input_type(compute_at_score(score), template),
        outside=outside,
    )


@dataclass(frozen=True, repr=False, eq=False)
class SpectrumPrediction(Prediction):
    """The prediction of a complex spectrum: `mean` is complex, and `std` the RMS distance from it.

    `real`, `imag`, `magnitude`, `db` and `phase` are each a `Prediction` in the shape of `mean`,
    `(n, F, ...)`. The spectrum's own quantiles are complex numbers made of those of its two parts.
    """

    _centre: Tensor = field(repr=False)
    _spread: Tensor = field(repr=False)
    _given: Data = field(repr=False)

    def _build_gaussian_view(self, mean: Tensor, variance: Tensor) -> Prediction:
        std = _compute_std(variance)
        return _build_prediction(
            mean, std, lambda score: mean + score * std, self._given, self.outside
        )

    @property
    def real(self) -> Prediction:
        """The prediction of the real part."""
        return self._build_gaussian_view(self._centre.real, self._spread[..., 0])

    @property
    def imag(self) -> Prediction:
        """The prediction of the imaginary part."""
        return self._build_gaussian_view(self._centre.imag, self._spread[..., 1])

    def _compute_directional_variance(self, direction: Tensor) -> Tensor:
        a, b = direction.real, direction.imag
        return (torch.stack([a * a, b * b, 2 * a * b], -1) * self._spread).sum(-1)

    def _compute_magnitude_quantile(self, score: float) -> Tensor:
        """|S|² is taken as the gamma variable of its mean and variance (Wilson and Hilferty)."""
        a, b, c = self._spread.unbind(-1)
        mean = (self._centre.abs().square() + a + b).clamp_min(1e-300)
        quadratic_term = (a / mean) ** 2 + (b / mean) ** 2 + 2 * (c / mean) ** 2
        ninth = (
            4 * self._compute_directional_variance(self._centre / mean) + 2 * quadratic_term
        ) / 9
        return _compute_std(mean * (1 - ninth + score * _compute_std(ninth)).clamp_min(0) ** 3)

    def _build_view(self, mean: Tensor, compute_at_score: Callable[[float], Tensor]) -> Prediction:
        return _build_prediction(
            mean,
            (compute_at_score(1.0) - compute_at_score(-1.0)) / 2,
            compute_at_score,
            self._given,
            self.outside,
        )

    @property
    def magnitude(self) -> Prediction:
        """The prediction of the magnitude."""
        return self._build_view(self._centre.abs(), self._compute_magnitude_quantile)

    @property
    def db(self) -> Prediction:
        """The prediction of the magnitude in decibels."""
        return self._build_view(
            VIEWS["db"](self._centre),
            lambda score: _convert_to_decibels(self._compute_magnitude_quantile(score)),
        )

    @property
    def phase(self) -> Prediction:
        """The unwrapped phase in degrees. A band that contains the origin spans 360°."""
        points = self._centre.flatten(0, self.outside.ndim - 1)
        mean, size = (
            _compute_phase_degrees(points).view(self._centre.shape),
            self._centre.abs().clamp_min(1e-150),
        )
        sine = _compute_std(self._compute_directional_variance(1j * self._centre / size)) / size

        def compute_at_score(score: float) -> Tensor:
            displacement = abs(score) * sine
            angle = torch.where(displacement < 1, displacement.clamp_max(1 - 1e-12).asin(), math.pi)
            return mean + math.copysign(1, score) * angle.rad2deg()

        return self._build_view(mean, compute_at_score)


def prediction(mean: Tensor, spread: Tensor, is_outside: Tensor, given: Data) -> Prediction:
    """`spread` is from `scatter`, and `is_outside` marks the points beyond the runs' range."""
    first, second = _compute_std(spread[..., 0]), _compute_std(spread[..., 1])
    outside = convert_to_input_type(is_outside, given)
    if not mean.is_complex():
        return _build_prediction(
            mean,
            _compute_std(spread.mean(-1)),
            lambda z: mean + z * (first if z < 0 else second),
            given,
            outside,
        )
    base = _build_prediction(
        mean, first.hypot(second), lambda z: mean + z * torch.complex(first, second), given, outside
    )
    return SpectrumPrediction(
        base.mean, base.std, base.compute_at_score, mean, spread, given, outside=outside
    )
