"""The inputs as the regressions see them: standardised, with a column for each jump.

A response jumps where a part of the geometry meets another, or the mesh changes its kind. A smooth
kernel can only oscillate near a discontinuity, which degrades the fit far from it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.models.grouped_gp import GroupedGP
from ridgeline.representations.axes import group_sizes
from ridgeline.transforms.input import Scaling

_MAX_JUMPS, _MIN_RUNS_PER_SIDE, _MAX_LATENTS, _MAX_ERROR_RATIO = 2, 3, 8, 0.6


@dataclass(frozen=True)
class Features:
    """Each row of `jumps` is an input's index, and the two runs' values between which it lies."""

    scaling: Scaling
    jumps: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        column, low, high = self.jumps.mT
        ramps = ((x[:, column.long()] - low) / (high - low)).clamp(0, 1)
        return torch.cat([self.scaling(x), 2 * ramps], 1)


def _scale_distinct_columns(x: Tensor) -> Scaling:
    """Without the columns that only repeat an earlier one, in whatever units."""
    scaling = Scaling.of(x)
    scores, kept = scaling(x), scaling.kept.clone()
    kept[scaling.kept] = ~((scores.mT @ scores / len(x)).abs() > 1 - 1e-12).triu(1).any(0)
    return Scaling(kept, scaling.centre[kept[scaling.kept]], scaling.spread[kept[scaling.kept]])


def _find_likeliest_jump(x: Tensor, kept: Tensor, process: GroupedGP) -> Tensor:
    precision, y = process.precisions(), process.y.mT
    weights = (precision @ y[..., None])[..., 0]
    gains, rows = [], []
    for column in kept.nonzero()[:, 0].tolist():
        values, order = x[:, column].sort()
        cumulative_weights = weights[:, order].cumsum(1)[:, :-1]
        step_precision = (
            precision[:, order][:, :, order].cumsum(1).cumsum(2).diagonal(0, 1, 2)[:, :-1]
        )
        explained = cumulative_weights.square() / (
            step_precision * (weights * y).sum(1, keepdim=True)
        )
        gain = -torch.log1p(-explained.nan_to_num().clamp(0, 1 - 1e-12)).sum(0) * (
            values.diff() > 0
        )
        k = _MIN_RUNS_PER_SIDE - 1 + gain[_MIN_RUNS_PER_SIDE - 1 : 1 - _MIN_RUNS_PER_SIDE].argmax()
        gains.append(gain[k])
        rows.append(torch.stack([x.new_tensor(column), values[k], values[k + 1]]))
    return rows[int(torch.stack(gains).argmax())]


def find_features(x: Tensor, latents: Tensor | None = None) -> Features:
    """Find features, with the jumps that greatly reduce the leave-one-out error of `latents`."""
    features = Features(_scale_distinct_columns(x), x.new_zeros(0, 3))
    if latents is None or len(x) < 5 * _MIN_RUNS_PER_SIDE or not latents.any():
        return features
    y = latents[:, :_MAX_LATENTS]

    def fit_regression(features: Features) -> tuple[GroupedGP, Tensor]:
        process = GroupedGP.fit(features(x), y, group_sizes(y.shape[1], 2))
        return process, (process.held_out()[0] - y.mT).square().sum(0)

    process, errors = fit_regression(features)
    for _ in range(_MAX_JUMPS):
        jump = _find_likeliest_jump(x, features.scaling.kept, process)
        if jump[1] == jump[2]:
            break
        extended = Features(features.scaling, torch.cat([features.jumps, jump[None]]))
        process, extended_errors = fit_regression(extended)
        # A jump that is real helps most runs, and not only those beside it.
        if (
            extended_errors.sum() > _MAX_ERROR_RATIO * errors.sum()
            or extended_errors.median() > errors.median()
        ):
            break
        features, errors = extended, extended_errors
    return features
