"""Detection of outputs that can only be an error code or a diverged solve.

The tests need no model, so they run before a fit. They are deliberately narrow: a failure region,
a sharp peak and a long tail are results, and must pass.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.core.arrays import real_parts
from ridgeline.core.errors import InputError, format_items


@dataclass(frozen=True)
class InvalidRunConfig:
    """Thresholds of `detect_invalid_runs`.

    Attributes:
        gap_ratio: How many times further from the median a diverged run is than every other run,
            per unit of the others' own tail ratio. A Gaussian's tail ratio is about 3.
        region_gap_ratio: The same for runs that lie together in the input space, as those of a
            failure region do.
        regime_range: The largest ratio among the values of such a region that makes it a second
            regime, however wide the gap.
        max_fraction: The largest fraction of the runs that can have diverged.
        region_p_value: The significance level at which runs are taken to lie together.
        magnitude_ratio: How many times larger than every other run a diverged run is.
    """

    gap_ratio: float = 300.0
    region_gap_ratio: float = 1e6
    regime_range: float = 1e4
    max_fraction: float = 0.2
    region_p_value: float = 0.05
    magnitude_ratio: float = 10.0


_CONFIG = InvalidRunConfig()
_ERROR_CODE = re.compile(r"9\.9+0*e\+(?!00)\d+")  # 99, 999.9, 9999, 9.99e37


def _detect_error_codes(values: Tensor) -> Tensor:
    """Find runs with a value of all nines that is separated from the rest by their whole range."""
    is_code = torch.zeros_like(values, dtype=torch.bool)
    for extreme in values.aminmax():
        if _ERROR_CODE.fullmatch(f"{abs(float(extreme)):.6e}"):
            is_code |= values == extreme
    if not is_code.any() or is_code.all():
        return torch.zeros_like(is_code[:, 0])
    low, high = values[~is_code].aminmax()
    return (is_code & ((values - values.clamp(low, high)).abs() > high - low)).any(1)


def _is_region(inputs: Tensor, is_member: Tensor) -> bool:
    """Test whether the members' centroid is further from the design's than chance allows."""
    scale, centre = torch.std_mean(inputs, 0)
    scores = ((inputs - centre) / scale)[:, scale > 0]
    member_count = int(is_member.sum())
    statistic = member_count * scores[is_member].mean(0).square().sum()
    p_value = torch.special.gammaincc(statistic.new_tensor(scores.shape[1] / 2), statistic / 2)
    return member_count > 1 and bool(p_value < _CONFIG.region_p_value)


def _detect_diverged_runs(inputs: Tensor, values: Tensor) -> Tensor:
    """Find the runs beyond the first wide gap in the sorted distances from the median run."""
    distances = (values - values.median(0).values).abs().amax(1)
    magnitudes = values.abs().amax(1)
    upper_half = distances[distances > 0].sort().values
    upper_half = upper_half[(len(upper_half) - 1) // 2 :]
    # A long tail has wide gaps of its own, so each gap is divided by the tail's extent below it.
    gaps = upper_half[1:] / upper_half[:-1] / (upper_half[:-1] / upper_half[:1])
    for index in (gaps > _CONFIG.gap_ratio).nonzero()[:, 0].tolist():
        is_beyond = distances > upper_half[index]
        sizes = magnitudes[is_beyond]
        is_large = sizes.min() > _CONFIG.magnitude_ratio * magnitudes[~is_beyond].max()
        if not is_large or len(sizes) > max(1, _CONFIG.max_fraction * len(values)):
            continue
        # A second regime's values vary, as results do. Diverged ones saturate, or span decades.
        is_regime = sizes.min() < sizes.max() < _CONFIG.regime_range * sizes.min()
        is_plausible = is_regime or gaps[index] < _CONFIG.region_gap_ratio
        if not (is_plausible and _is_region(inputs, is_beyond)):
            return is_beyond
    return torch.zeros_like(distances, dtype=torch.bool)


def detect_invalid_runs(inputs: Tensor, responses: Tensor) -> Tensor:
    """Find the runs whose response can only be an error code or a diverged solve.

    Args:
        inputs: Shape `(n, D)`.
        responses: Shape `(n, ...)`, real or complex. A run that is not finite is ignored.

    Returns:
        A mask of shape `(n,)`.
    """
    values = real_parts(responses).reshape(len(responses), -1)
    is_finite = values.isfinite().all(1)
    is_invalid = torch.zeros_like(is_finite)
    if is_finite.any():
        is_invalid[is_finite] = _detect_error_codes(values[is_finite])
    if (is_remaining := is_finite & ~is_invalid).any():
        is_invalid[is_remaining] = _detect_diverged_runs(inputs[is_remaining], values[is_remaining])
    return is_invalid


def build_outlier_error(subject: str, rows: Sequence[object], cause: str) -> InputError:
    """Build the error for invalid runs, which names their rows and both remedies."""
    return InputError(
        f"{subject} has outliers at rows [{format_items(rows, 20)}], {cause}. If these runs "
        "failed, "
        "replace their values with NaN or set keep_outliers=False; if they are valid, set "
        "keep_outliers=True (model.keep_outliers at the command)."
    )


def reject_invalid_runs(
    inputs: Tensor, responses: Tensor, row_labels: Sequence[object], subject: str
) -> None:
    """Raise `InputError` if `detect_invalid_runs` finds any.

    Args:
        inputs: Shape `(n, D)`.
        responses: Shape `(n, ...)`.
        row_labels: The label of each run, for the message.
        subject: What the responses are, such as "Output 'y'".
    """
    if indices := detect_invalid_runs(inputs, responses).nonzero()[:, 0].tolist():
        values = real_parts(responses[indices]).reshape(len(indices), -1)
        extremes = values.gather(1, values.abs().argmax(1, keepdim=True))[:, 0].tolist()
        raise build_outlier_error(
            subject,
            [row_labels[index] for index in indices],
            f"with values [{format_items(extremes)}] that indicate an error code or a diverged "
            "solve",
        )


def validate_keep_outliers(value: object) -> None:
    """Raise `InputError` unless `value` is None or a boolean."""
    if value not in (None, True, False):
        raise InputError(f"keep_outliers must be True, False or None; got {value!r}.")
