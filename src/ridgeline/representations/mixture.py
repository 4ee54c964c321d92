"""A weighted ensemble of representations, calibrated on leave-one-out responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ridgeline.core.errors import FitError
from ridgeline.inference.stacking import blend_weights
from ridgeline.representations import bands
from ridgeline.representations.base import Spline, as_reals, squares
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.curves import Curves

_CALIBRATION_RUNS, _CALIBRATION_POINTS = 128, 64


def held_out(part: EnsembleComponent, curves: Curves) -> Tensor:
    """Compute the leave-one-out residuals (n, F, E) of the responses."""
    return curves.y - part.decode(part.regression.held_out()[0].mT, curves.index)


def rms(misses: Tensor) -> float:
    return float((squares(misses).sum() / misses.numel()).sqrt().nan_to_num(torch.inf))


@dataclass(frozen=True)
class Mixture:
    """The parts' latents side by side, with their standard deviations times `scale`.

    `noise` (F, E) is the variance, at the `grid`, of what no part's link can represent.
    """

    parts: Sequence[EnsembleComponent]
    weights: Tensor
    scale: Tensor
    grid: Tensor
    noise: Tensor

    @property
    def sizes(self) -> list[int]:
        return [len(part.regression) for part in self.parts]

    def decode(self, latents: Tensor, index: Tensor) -> Tensor:
        """Responses (B, F, E) for latents (B, U)."""
        first, *rest = (
            part.decode(part_latents, index)
            for part, part_latents in zip(self.parts, latents.split(self.sizes, 1), strict=True)
        )
        return (
            sum(
                (w * values for w, values in zip(self.weights[1:], rest, strict=True)),
                self.weights[0] * first,
            )
            if rest
            else first
        )

    def mean(self, x: Tensor) -> Tensor:
        return torch.cat([part.regression.mean(x) for part in self.parts])

    def join(self, pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        means, others = zip(*pairs, strict=True)
        return torch.cat(means), torch.cat(others)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.join([part.regression.marginals(x) for part in self.parts])
        return mean, self.scale * variance.clamp_min(1e-300).sqrt()

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, factors = self.join([part.regression.joint(x) for part in self.parts])
        return mean, self.scale * factors

    def functions(self, count: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        samples = [part.regression.deviations(count, generator) for part in self.parts]
        return lambda x: self.mean(x) + self.scale * torch.cat([sample(x) for sample in samples], 1)

    @cached_property
    def _scores(self) -> Tensor:
        return torch.cat(
            [part.scores(2 * self.noise.shape[1], k) for k, part in enumerate(self.parts)], 1
        )

    def described(self, mean: Tensor, std: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """The response at latents of this mean (U, n), and its `bands.scatter`."""
        centre, draws = self.decode(mean.mT, index), mean.mT + self._scores[:, None] * std.mT
        responses = self.decode(draws.flatten(0, 1), index).unflatten(0, draws.shape[:2])
        noise = Spline.straight(self.grid, False)(self.noise.view(1, -1), index)[0]
        return centre, bands.scatter(responses - centre, noise)


def _calibrate_scale(mixture: Mixture, curves: Curves) -> Mixture:
    """Set the scale so that the bands cover 95% of the leave-one-out residuals, with a margin."""
    runs, points, entries = curves.y.shape
    rows = slice(None, None, 1 + runs // _CALIBRATION_RUNS)
    indices = slice(None, None, 1 + points // max(8, _CALIBRATION_POINTS // entries))
    mean, variance = (
        part[:, rows] for part in mixture.join([p.regression.held_out() for p in mixture.parts])
    )
    margin = 1.15 * (1 + 3 / runs + (6 / runs) ** 2)
    for _ in range(3):
        centre, spread = mixture.described(
            mean, mixture.scale * variance.sqrt(), curves.index[indices]
        )
        scale_factor = (
            margin * bands.scores(curves.y[rows, indices] - centre, spread).quantile(0.95) / 1.96
        )
        mixture = replace(
            mixture, scale=(mixture.scale * scale_factor.nan_to_num(1)).clamp(0.7, 100)
        )
        if 0.8 < scale_factor < 1.25:
            break
    return mixture


def blended(
    parts: Sequence[EnsembleComponent], misses: Sequence[Tensor], curves: Curves, x: Tensor
) -> tuple[Mixture, Tensor]:
    """Stack `parts` by their leave-one-out residuals; return the ensemble and all weights."""
    rows = torch.stack([as_reals(each).flatten() for each in misses])
    is_valid = rows.norm(dim=1) <= 1e3 * rows.norm(dim=1).nan_to_num(torch.inf).min()
    if not (is_valid & rows.isfinite().all(1)).any():
        raise FitError("No representation could be fitted. Look for extreme values among the runs.")
    weights = x.new_zeros(len(parts))
    weights[is_valid] = blend_weights(rows[is_valid])
    kept = [part for part, weight in zip(parts, weights, strict=True) if weight]
    mixture = Mixture(kept, weights[weights > 0], x.new_ones(()), curves.index, curves.y[0].real)
    part_latents = torch.cat([part.regression.targets() for part in kept])
    noise = (curves.y - mixture.decode(part_latents.mT, curves.index)).abs().square().mean(0)
    return _calibrate_scale(replace(mixture, noise=noise), curves), weights
