"""Making a fit of S-parameters passive, at little cost in error.

New residues alone are costly where the fit relies on a large gain outside its band. So the poles
are also refitted, with that gain penalised by extra samples of small weight.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ridgeline.rational.model import Rational
from ridgeline.rational.passivity import gain, probes
from ridgeline.rational.planes import Target, passive_residues
from ridgeline.rational.scaling import Axis
from ridgeline.rational.search import Search, exchanged

_ACTIVE_GAIN, _BROADBAND_ACTIVE_GAIN, _NONRECIPROCITY_THRESHOLD = 10 ** (1 / 20), 1.02, 0.1
_EXCESSIVE_GAIN = 10.0  # a gain from which new residues alone are not worth trying
_ACCEPTABLE_ERROR_RATIO, _NEGLIGIBLE_ERROR, _MAX_ROUNDS = 1.1, 1e-4, 6


def is_active(model: Rational, hz: Tensor, error: float) -> bool:
    """Whether the gain in the band is beyond a solver's or a calibration's error.

    That is 1 dB anywhere, or 2% if it spans most of the band or the device is not reciprocal.
    """
    omega = 2 * math.pi * hz
    gains, values = gain(model, omega) - 3 * error, model.undelayed(omega)
    is_nonreciprocal = (values - values.mT).abs().max() > _NONRECIPROCITY_THRESHOLD
    return bool(
        gains.max() > _ACTIVE_GAIN
        or (gains.max() if is_nonreciprocal else gains.median()) > _BROADBAND_ACTIVE_GAIN
    )


def _sample_out_of_band(band: Tensor) -> Tensor:
    """Frequencies beyond the band, densest near its edges."""
    low, high = band.aminmax()
    steps = torch.logspace(-2, 0, 24, dtype=band.dtype, device=band.device)
    near = (high - low) * steps
    far = (high + near[-1]) * steps[1::2].flip(0).reciprocal() ** 1.1 * 1.2
    below = torch.cat([low - near, low * (1 - steps)])
    return torch.cat([below[(below >= 0) & (below < low)], high + near, far])


def _refit_with_penalty(
    model: Rational, target: Target, penalty_weights: list[float], target_scale: float
) -> Iterator[Rational]:
    """Fits whose response outside the band is drawn to `target_scale` times the model's.

    A deviation of 1 there costs as much as an error of `penalty_weights` in the band.
    """
    extra_omega, count, ports = (
        _sample_out_of_band(target.omega),
        len(penalty_weights),
        target.s.shape[-1],
    )
    axis = Axis.of(torch.cat([target.omega, extra_omega]) / (2 * math.pi), real=True)
    s = torch.cat([target.s, target_scale * model.undelayed(extra_omega)[0]]).expand(
        count, -1, -1, -1
    )
    in_band_weights = target.weights
    in_band_weights = (
        in_band_weights[:, :1, :1]
        if (in_band_weights == in_band_weights[:, :1, :1]).all()
        else in_band_weights
    )
    out_of_band_weights = (
        extra_omega.new_tensor(penalty_weights)
        * target.weights.norm()
        / (ports * len(extra_omega) ** 0.5)
    )
    out_of_band_weights = out_of_band_weights[:, None, None, None].expand(
        -1, len(extra_omega), *in_band_weights.shape[1:]
    )
    weights = torch.cat([in_band_weights.expand(count, -1, -1, -1), out_of_band_weights], 1)
    problem, scale = axis.problem(s, weights, (0,) * target.constant)
    search = Search(problem, torch.zeros_like(scale), find_delay=False, find_sign=False)
    start = search.start(axis.sections.of_poles(model.poles / axis.unit).expand(count, -1))
    trial = exchanged(search, search.polished(search.relocated(start, 4)), 2)
    fits = axis.rational(problem, trial, scale)
    return (fits.at(slice(k, k + 1))._replace(port_delay=model.port_delay) for k in range(count))


def enforce(model: Rational, target: Target) -> Rational:
    """A passive model of the same order and delays, for a real batch of one on the CPU."""
    best, best_error, initial_error = model, math.inf, max(target.error(model), 1e-9)

    def update_best(candidate: Rational) -> None:
        nonlocal best, best_error
        if target.error(candidate) < best_error:
            passive_model = passive_residues(candidate, target, best_error)
            if passive_model is not None and (error := target.error(passive_model)) < best_error:
                best, best_error = passive_model, error

    if gain(model, probes(model)).max() < _EXCESSIVE_GAIN:
        update_best(model)
    if best_error > _ACCEPTABLE_ERROR_RATIO * initial_error:
        penalty_weights = [
            initial_error * 6**k
            for k in range(-1, 7)
            if initial_error * 6**k < min(3 * best_error, 0.5)
        ]
        for candidate in list(_refit_with_penalty(model, target, penalty_weights or [0.5], 0))[
            ::-1
        ]:
            update_best(candidate)
    if best_error == math.inf:
        update_best(model)
    for _ in range(_MAX_ROUNDS):
        if (previous_error := best_error) <= max(
            _ACCEPTABLE_ERROR_RATIO * initial_error, min(2 * initial_error, _NEGLIGIBLE_ERROR)
        ):
            break
        for candidate in _refit_with_penalty(
            best, target, [20 * best_error, 4 * best_error, best_error], 1
        ):
            update_best(candidate)
        if best_error > 0.95 * previous_error:
            break
    return best
