"""Fitting a solitary wave to force pulses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# cos⁶ is above half its peak over this range of its argument.
_HALF_MAXIMUM_RANGE = 2 * math.acos(0.5 ** (1 / 6))
_ITERATIONS = 6


class Soliton(NamedTuple):
    """F(t) = A cos⁶(k (t − t₀)) within a quarter period of t₀, and zero beyond.

    That is the force in Nesterenko's long-wave solution for a chain of Hertzian beads. `width` is
    the time for which it stays above half its amplitude.
    """

    amplitude: Tensor
    arrival_time: Tensor
    width: Tensor

    def phase(self, times: Tensor) -> Tensor:
        phase = _HALF_MAXIMUM_RANGE * (times - self.arrival_time[..., None]) / self.width[..., None]
        return phase.clamp(-math.pi / 2, math.pi / 2)

    def force(self, times: Tensor) -> Tensor:
        """At `times` (..., T)."""
        return self.amplitude[..., None] * self.phase(times).cos() ** 6


def fit_soliton(force: Tensor, step: Tensor, reach: int) -> Soliton:
    """The soliton as high as each signal's (..., T) peak that best fits the pulse round it.

    Samples are `step` (...) apart from time zero. The peak is interpolated by a parabola, and the
    time and width are fitted by Gauss-Newton within `reach` samples of it. A signal that has not
    fallen to half its peak when it ends gives NaN.
    """
    top = force.argmax(-1)
    samples = top[..., None] + torch.arange(-reach, reach + 1, device=force.device)
    pulse = force.gather(-1, samples.clamp(0, force.shape[-1] - 1))
    before, highest, after = pulse[..., reach - 1 : reach + 2].unbind(-1)
    peak = highest + (after - before) ** 2 / (8 * (2 * highest - before - after))
    pulse, times = pulse / peak[..., None], samples.to(force)
    fit = Soliton(peak, top.to(force), (pulse > 0.5).sum(-1).to(force))
    for _ in range(_ITERATIONS):
        phase = fit.phase(times)
        cosine = phase.cos()
        fifth = cosine.square().square() * cosine
        fall = 6 * fifth * phase.sin()
        jacobian = torch.stack([fall, fall * phase], -2)
        slope = jacobian @ (pulse - fifth * cosine)[..., None]
        change = torch.linalg.solve_ex(jacobian @ jacobian.mT, slope).result[..., 0]
        shift, stretch = (change.clamp(-0.5, 0.5) * fit.width[..., None]).unbind(-1)
        fit = Soliton(peak, fit.arrival_time + shift / _HALF_MAXIMUM_RANGE, fit.width + stretch)
    passed = force[..., -1] < 0.5 * peak
    parts = peak, fit.arrival_time * step, fit.width * step
    return Soliton(*(torch.where(passed, part, math.nan) for part in parts))
