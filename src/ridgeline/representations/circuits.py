"""The search for the circuit whose elements are best predicted from the inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.rational.fit import RationalFit
from ridgeline.rational.layer import vector_fit
from ridgeline.rational.model import Rational
from ridgeline.representations.axes import principal
from ridgeline.representations.base import squares
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.curves import Curves
from ridgeline.representations.ladders import Coupled, Ladder, Tapped
from ridgeline.representations.reduction import Balanced
from ridgeline.representations.regression import Regression
from ridgeline.representations.smoothing import (
    Problem,
    robust_trend,
    select_subsample_indices,
    smoothed,
)

MAX_ORDER, MAX_ELEMENTS = 40, 800
_PROBE_COUNT, _MAX_FREQUENCY_COUNT, _MAX_ORDER_TRIALS, _CHEAP_ORDER = 4, 256, 5, 6
_TOLERANCE = 1e-3  # of the runs' spread
_SHIFT = 3.0  # vector fitting takes frequencies, which are positive


class _OrderSearchOptions(TypedDict, total=False):
    """The keyword arguments with which `vector_fit` selects an order."""

    tolerance: float
    max_order: int


class _FitOptions(_OrderSearchOptions, total=False):
    delay: bool | None
    conjugate: bool


class RationalRuns:
    """Every run as poles and residues on the band-centred axis, and the runs that are `unfit`.

    The `invalid` ones among those have a residual that is comparable to the runs' whole spread.
    """

    def __init__(
        self, curves: Curves, x: Tensor, least_order: int = 1, delay: bool | None = None
    ) -> None:
        self.ports = math.isqrt(curves.y.shape[2])
        if not curves.y.is_complex() or curves.shape not in ((), (self.ports, self.ports)):
            raise InputError(
                "This model needs complex spectra, (n, F) or (n, F, P, P). CurveSurrogate takes "
                "real curves."
            )
        self._delay: Tensor | None = None
        indices, hz = select_subsample_indices(curves.y, _MAX_FREQUENCY_COUNT), curves.index
        self.hz, self._s = hz[indices], curves.y[:, indices].unflatten(2, (self.ports, self.ports))
        self.centre, self.half = float(hz[0] + hz[-1]) / 2, float(hz[-1] - hz[0]) / 2
        self.spread = float(
            self._s.std(0).square().mean().sqrt().clamp_min(1e-6 * self._s.abs().max() + 1e-100)
        )
        run_order = principal(x)[1][:, 0].argsort()
        probes = run_order[torch.linspace(0, len(x) - 1, _PROBE_COUNT, device=x.device).long()]
        max_order = max(1, min(MAX_ORDER, len(indices) // 3))
        search: _OrderSearchOptions = {
            "tolerance": _TOLERANCE * self.spread,
            "max_order": max_order,
        }
        probe = self._fit(probes, None, delay=False if delay is False else None, **search)
        self.half *= -1 if probe.outcome.conjugated.double().mean() > 0.5 else 1
        phase_shift = probe.model.delay.amax() * 4 * math.pi  # over the band
        self.delayed = bool(phase_shift > (0 if delay else math.pi))
        if probe.model.port_delay.any() and not self.delayed:
            probe = self._fit(probes, None, delay=False, conjugate=False, **search)
        self.order = min(
            max_order, max(least_order, int(probe.outcome.order.double().quantile(0.7).ceil()))
        )
        all_rows = slice(None)
        if self.delayed:
            initial_delay = self._fit(all_rows, self.order, conjugate=False).model.port_delay
            self._delay = robust_trend(x, initial_delay).clamp_min(0)
        fit = self._fit(all_rows, self.order, delay=False, conjugate=False)
        self.modes, errors = (
            self._convert_to_centred_axis(fit),
            fit.outcome.error.nan_to_num(math.inf),
        )
        limit = max(10 * float(errors.median()), 0.02 * self.spread)
        self.unfit = errors > limit
        if self.unfit.any():  # it may only hold a resonance more
            refitted = self._fit(
                self.unfit,
                None,
                delay=False,
                conjugate=False,
                tolerance=limit / 2,
                max_order=max_order,
            )
            errors = errors.masked_scatter(self.unfit, refitted.outcome.error.nan_to_num(math.inf))
            self.unfit = errors >= limit
        self.invalid = self.unfit & (errors > self.spread / 2)

    def _fit(
        self, rows: Tensor | slice, order: int | None, **options: Unpack[_FitOptions]
    ) -> RationalFit:
        axis, s = (self.hz - self.centre) / self.half, self._s[rows]
        if (delay := self._delay) is not None:
            s = s * torch.exp(
                2j
                * math.pi
                * (delay[:, :, None] + delay[:, None])[rows, None]
                * axis[:, None, None]
            )
        return vector_fit(axis + _SHIFT, s, order, real=False, proportional=True, **options)

    def _convert_to_centred_axis(self, fit: RationalFit) -> Rational:
        poles, residues, constant, slope, delay = (
            part.nan_to_num(-1, -1, -1) for part in fit.model
        )
        two_pi, delay = 2 * math.pi, delay if self._delay is None else self._delay
        slope = slope * two_pi
        return Rational(
            poles / two_pi - 1j * _SHIFT,
            residues / two_pi,
            constant + 1j * _SHIFT * slope,
            slope,
            delay * two_pi,
        )

    def at_order(self, order: int) -> Rational:
        if order == self.order:
            return self.modes
        return self._convert_to_centred_axis(
            self._fit(slice(None), order, delay=False, conjugate=False)
        )


class CircuitSearch:
    """Of the runs in the mask `is_kept`, whose features are `x`.

    `baseline` is the RMS error without a circuit.
    """

    def __init__(
        self, runs: RationalRuns, is_kept: Tensor, curves: Curves, x: Tensor, baseline: float
    ) -> None:
        self._runs, self._curves, self._x, self._baseline = runs, curves, x, baseline
        self._is_kept, self._best = is_kept, math.inf
        axis = (runs.hz - runs.centre) / runs.half
        self._balanced = Balanced(runs.modes.at(is_kept), axis)
        s = curves.y.unflatten(2, (runs.ports, runs.ports))
        self._reciprocal = bool(squares(s - s.mT).sum() < 1e-3 * squares(s - s.mean(0)).sum())

    def _fit_ladder(self, ladder: Ladder, name: str) -> EnsembleComponent:
        indices = select_subsample_indices(self._curves.y, 48 + 6 * ladder.order)
        problem = Problem(ladder, self._curves.index[indices], self._curves.y[:, indices])
        if isinstance(ladder, Coupled):
            modal = replace(ladder, banded=False)
            z = modal.realised(self._balanced.truncated(ladder.order))
            modes = modal.modes(problem._replace(link=modal).fitted(z, z, 0 * z[0], 5)[0])
        else:
            modes = self._runs.at_order(ladder.order).at(self._is_kept)
        result = smoothed(problem, self._x, ladder.realised(modes))
        self._best = min(self._best, float(result.errors.mean() / problem.y[0].numel()) ** 0.5)
        return EnsembleComponent(
            f"{name} of order {ladder.order}", ladder, result.axes, Regression(result.process)
        )

    def _fit_order(self, order: int) -> Iterator[EnsembleComponent]:
        runs = self._runs
        fields = runs.centre, runs.half, order, runs.ports, runs.delayed
        coupled = self._reciprocal and runs.ports <= order <= self._balanced.strengths.shape[1]
        if (
            coupled := coupled
            and 2 * (order * (runs.ports + 1) + 2 * runs.ports**2) <= MAX_ELEMENTS
        ):
            yield self._fit_ladder(Coupled(*fields), "coupled resonators")
        is_sufficient = coupled and order > _CHEAP_ORDER and self._best < self._baseline / 3
        if not is_sufficient and 2 * (order + 2) * (runs.ports**2 + 1) <= MAX_ELEMENTS:
            yield self._fit_ladder(Tapped(*fields), "tapped ladder")

    def parts(self, order: int | None = None) -> Iterator[EnsembleComponent]:
        """From the order that holds the strong states, upwards while the next could matter."""
        if order is not None:
            yield from self._fit_order(order)
            return
        strengths = [*self._balanced.strengths.median(0).values.tolist(), 0.0]

        def count_states(level: float) -> int:
            return min(MAX_ORDER, max(1, sum(strength > level for strength in strengths)))

        first = level = 0.1 * min(strengths[0], 2 * self._runs.spread)
        failures = 0
        for _ in range(_MAX_ORDER_TRIALS):
            order, previous_error = count_states(level), self._best
            yield from self._fit_order(order)
            failures = 0 if self._best < 0.9 * previous_error else failures + 1
            # A missing state also biases the others' parameters, which few runs cannot follow.
            threshold = (0.4 if order > _CHEAP_ORDER else 0.1) * min(self._best, self._baseline)
            if strengths[order] < threshold or failures == 2 or order == MAX_ORDER:
                break
            level = strengths[order] / 2
        if self._best > self._baseline and count_states(4 * first) < count_states(first):
            yield from self._fit_order(
                count_states(4 * first)
            )  # the weaker states may have been noise
