"""Vector fitting as a layer, and `vector_fit`, which calls it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.core.arrays import Data, resolve_device
from ridgeline.core.errors import FitError, InputError, validate_integer, validate_positive
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.threads import limit_threads
from ridgeline.rational.fit import FAILED, OK, POOR, UNCONVERGED, Outcome, RationalFit, Samples
from ridgeline.rational.implicit import differentiable
from ridgeline.rational.model import Rational, rms_error
from ridgeline.rational.networks import from_networks, is_network
from ridgeline.rational.order import lowest_orders
from ridgeline.rational.problem import Problem
from ridgeline.rational.scaling import Axis
from ridgeline.rational.search import Search, Trial, exchanged, finished, first_fit, which
from ridgeline.rational.spectra import MAX_FREQUENCIES, Layout, frequencies, numbers

MAX_ORDER, MAX_ENTRIES = 500, 2**27  # the latter of one member's samples times its order
_VALUES_PER_RUN = 128  # the samples that cost as much as one run of a surrogate's fit
_CHUNK_ENTRIES = {True: 2**19, False: 2**24}  # on the CPU, and on a GPU
# Relative errors: treated as zero, too small for more poles, and poor unless it is noise.
_EXACT_ERROR, _NEGLIGIBLE_ERROR, _POOR_ERROR = 1e-9, 1e-6, 0.1


class VectorFit(torch.nn.Module):
    """A differentiable map from spectra at `hz` to their `RationalFit`. It has no parameters.

    Args:
        hz: Frequencies of shape `(F,)`, in hertz.
        order: The number of poles. None finds each member's lowest order that reaches the noise or
            `tolerance`.
        tolerance: The RMS error at which to stop, also for a given `order`.
        constant: Whether to fit a constant term.
        proportional: Whether to fit a term proportional to s.
        real: Whether the impulse response is real. False fits unpaired complex poles on an axis
            centred on the band.
        delay: Seconds, as one number or one for each port. None estimates it.
        conjugate: Whether the data is in exp(−jωt). None detects it.
        max_order: The highest order that `order=None` tries.

    Raises:
        InputError: If there are fewer than three distinct frequencies, or a setting is out of
            range.
    """

    def __init__(
        self,
        hz: Data,
        order: int | None = None,
        *,
        tolerance: float | None = None,
        constant: bool = True,
        proportional: bool = False,
        real: bool = True,
        delay: ArrayLike | None = None,
        conjugate: bool | None = None,
        max_order: int = 200,
    ) -> None:
        super().__init__()
        self.hz = frequencies(hz).detach().clone()  # not a buffer, which .float() would round
        if not 3 <= (count := len(self.hz.unique())) <= MAX_FREQUENCIES:
            raise InputError(
                f"There {'is' if count == 1 else 'are'} {count:,} distinct "
                f"frequenc{'y' if count == 1 else 'ies'}, and a fit takes 3 to {MAX_FREQUENCIES:,}."
            )
        if real and self.hz.min() < 0:
            raise InputError("hz has negative frequencies. For a baseband signal, give real=False.")
        self.order = None if order is None else validate_integer(order, "order", maximum=MAX_ORDER)
        self.tolerance = None if tolerance is None else validate_positive(tolerance, "tolerance")
        self.max_order = validate_integer(max_order, "max_order", maximum=MAX_ORDER)
        self.powers = (0,) * bool(constant) + (1,) * bool(proportional)
        self.real, self.conjugate = bool(real), conjugate
        self.delay = None if delay is None or delay is True else numbers(delay, "delay", real=True)

    def forward(
        self,
        s: Data,
        weights: Data = None,
        *,
        device: str | torch.device | None = None,
        callback: Callback | None = None,
    ) -> RationalFit:
        """Fit `s`. A sample that is not finite is excluded.

        Args:
            s: Responses of shape `(F,)`, `(B, F)`, `(F, P, P)` or `(B, F, P, P)`.
            weights: Non-negative multipliers of the errors, of shape `(F,)` or that of `s`.
            device: Where to compute; by default the device of `s`.
            callback: Called with a `Progress` as the work advances.

        Raises:
            InputError: If a shape is invalid, or the samples are too few for the order.
            FitError: If the fit of a single spectrum fails. In a batch, `status` reports it.
        """
        values = numbers(s, "s")
        layout = Layout.of(values.shape, len(self.hz), isinstance(s, Tensor))
        weights, values = layout.weights(weights, values.shape), layout.full(values)
        output_device, count = values.device, len(values)
        hz = self.hz.to(output_device if device is None else resolve_device(device))
        axis, known_delay = (
            Axis.of(hz, real=self.real),
            self._broadcast_delay(layout, values).to(hz.device),
        )
        self._check_order(axis, values[0])
        step = max(1, _CHUNK_ENTRIES[hz.is_cpu] // values[0].numel())
        parts: list[tuple[Tensor, Rational, Outcome]] = []
        for first in range(0, count, step):
            block = slice(first, first + step)
            chunk_weights = (
                None if weights is None else weights.expand(count, -1, -1, -1)[block].to(hz)
            )
            chunk = values[block].to(hz.device, torch.complex128).resolve_conj()
            with limit_threads(chunk.numel() // _VALUES_PER_RUN):
                parts += self._fit_chunk(axis, hz, chunk, chunk_weights, known_delay[block], first)
            if callback is not None:
                callback(Progress("vector fitting", math.nan, min(1, (first + step) / count)))
        members, models, outcomes = zip(*parts, strict=True)
        order, inverse_permutation = (
            max(model.poles.shape[1] for model in models),
            torch.cat(members).argsort(),
        )
        joined = (
            zip(*group, strict=True) for group in ([m.padded(order) for m in models], outcomes)
        )
        model, outcome = (
            [torch.cat(each)[inverse_permutation].to(output_device) for each in group]
            for group in joined
        )
        weights = None if weights is None else weights.to(output_device, copy=True)
        fit = RationalFit(
            Rational(*model),
            Outcome(*outcome),
            Samples(self.hz.to(output_device), values.detach().clone(), weights),
            layout,
            self.real,
            self.powers,
        )
        if not layout.batched and fit.status == "failed":
            usable = int(values.isfinite().all(-1).all(-1).sum())
            if fit.orders:
                raise FitError("The fit failed. Look for extreme values in s.")
            raise InputError(
                f"Too few samples are usable for this order: s is finite at {usable} of "
                f"{len(hz)} frequencies, and those with a weight of 0 do not count."
            )
        return fit

    def _broadcast_delay(self, layout: Layout, values: Tensor) -> Tensor:
        """Of each port, (B, P)."""
        shape = len(values), values.shape[-1]
        if self.delay is None:
            return self.hz.new_zeros(shape)
        delay = self.delay if layout.matrix else self.delay[..., None] / 2
        if delay.shape not in ((), (1,), shape[1:], shape) or not (delay >= 0).all():
            raise InputError("delay must be seconds from 0: one number, or one for each port.")
        return delay.detach().expand(shape)

    def _compute_max_order(self, axis: Axis, samples: Tensor, fraction: float = 1.0) -> Tensor:
        """The highest order (…) at which `samples` (…, K) determine a fit, using `fraction`."""
        polynomial_count = len(axis.sections.polynomial(axis.omega[:1], self.powers))
        degrees_of_freedom = (
            fraction * (2 * samples - (self.real & (axis.omega[0] == 0)).long()) - polynomial_count
        )
        size = (degrees_of_freedom.sum(-1) / (samples.shape[-1] + 1)).minimum(
            degrees_of_freedom.amin(-1)
        )
        return (size * axis.sections.poles_each / 2).floor().long()

    def _check_order(self, axis: Axis, member: Tensor) -> None:
        count, order = len(axis.omega), self.order or 1
        max_order = int(
            self._compute_max_order(axis, axis.places.new_full((member[0].numel(),), count))
        )
        if order > max_order:
            raise InputError(
                f"order is {order}, but {count} distinct frequencies determine {max_order} poles "
                "at most. Lower the order, or add frequencies."
            )
        if member.numel() * 8 > MAX_ENTRIES or count * order * 8 > MAX_ENTRIES:
            raise InputError(f"{count:,} frequencies are too many for this fit. Keep fewer.")

    def _fit_chunk(
        self,
        axis: Axis,
        hz: Tensor,
        s: Tensor,
        weights: Tensor | None,
        known_delay: Tensor,
        first: int,
    ) -> Iterator[tuple[Tensor, Rational, Outcome]]:
        weights = hz.new_ones(len(s), len(hz), 1, 1) if weights is None else weights
        if not (finite := s.isfinite()).all():
            s, has_shared_gaps = torch.where(finite, s, 0), (finite == finite[..., :1, :1]).all()
            weights = weights * (finite[..., :1, :1] if has_shared_gaps else finite)
        weights = weights / weights.amax((1, 2, 3), keepdim=True).clamp_min(1e-300)
        undelayed = s.conj().resolve_conj() if self.conjugate else s
        if known_delay.any():
            delays = (known_delay[:, :, None] + known_delay[:, None])[:, None]
            undelayed = undelayed * torch.exp(2j * math.pi * hz[:, None, None] * delays)
        problem, scale = axis.problem(undelayed, weights, self.powers)
        samples = (problem.weights > 0).sum(-1).expand(problem.data.shape[:-1]).flatten(1)
        usable = self._compute_max_order(axis, samples) >= (self.order or 1)
        norm = weights.square().mean((1, 2, 3)).sqrt()
        unit = scale / norm * math.sqrt(len(axis.omega) / len(hz))  # the data's weighted RMS

        if len(members := which(~usable)):
            yield first + members, *_build_failed_fit(len(members), self.order or 1, s)
        if not len(usable_members := which(usable)):
            return
        max_order = int(
            self._compute_max_order(axis, samples[usable_members], 0.75)
            .median()
            .clamp(1, self.max_order)
        )
        for indices, trial in self._search(
            problem[usable_members], unit[usable_members], max_order
        ):
            members = usable_members[indices]
            model = axis.rational(problem[members], trial, scale[members])
            model = model._replace(port_delay=model.port_delay + known_delay[members])
            conjugated = trial.conjugated | bool(self.conjugate)
            with torch.no_grad():
                error = rms_error(model, conjugated, hz, s[members], weights[members])
            is_poor = ~trial.settled & (error > _POOR_ERROR * unit[members])
            if self.tolerance is not None:
                is_poor = error > self.tolerance
            status = torch.where(is_poor, POOR, torch.where(trial.converged, OK, UNCONVERGED))
            status = torch.where(error.isfinite(), status, FAILED)
            orders = torch.full_like(members, model.poles.shape[1])
            yield first + members, model, Outcome(status, error, orders, conjugated)

    def _search(
        self, problem: Problem, unit: Tensor, max_order: int
    ) -> Iterator[tuple[Tensor, Trial]]:
        exact = torch.full_like(unit, _EXACT_ERROR**2 * problem.energy)
        loss_threshold = exact if self.order else exact * (_NEGLIGIBLE_ERROR / _EXACT_ERROR) ** 2
        if self.tolerance is not None:
            loss_threshold = (0.9999 * self.tolerance / unit) ** 2 * problem.energy
        with torch.inference_mode():
            constant = replace(problem, data=problem.data.detach())
            search = Search(constant, loss_threshold, self.delay is None, self.conjugate is None)
            if self.order is None:
                groups = lowest_orders(search, max_order, has_tolerance=self.tolerance is not None)
            else:
                trial = exchanged(search, first_fit(search, self.order), 6)
                groups = [(torch.arange(len(unit), device=unit.device), trial)]
            if problem.data.requires_grad:  # the gradient is that of the optimum itself
                search = replace(search, enough=exact)
                groups = [(k, search.at(k).polished(trial, 100, 1e-11)) for k, trial in groups]
            elif self.order is None:  # its polishes stopped as soon as the order sufficed
                search = replace(search, enough=exact)
                groups = [(k, search.at(k).polished(trial)) for k, trial in groups]
            groups = [(k, finished(search.at(k), trial)) for k, trial in groups]
        for members, result in groups:
            members, trial = members.clone(), Trial(*(part.clone() for part in result))
            if problem.data.requires_grad:
                trial = differentiable(problem[members], trial)
            yield members, trial


def _build_failed_fit(count: int, order: int, like: Tensor) -> tuple[Rational, Outcome]:
    ports = like.shape[-1]
    shapes = (order,), (order, ports, ports), (ports, ports), (ports, ports)
    parts = [like.new_full((count, *shape), math.nan) for shape in shapes]
    zeros = torch.zeros(count, dtype=torch.long, device=like.device)
    outcome = Outcome(zeros + FAILED, parts[0].real[:, 0], zeros, zeros.bool())
    return Rational._make([*parts, parts[2].real[:, 0]]), outcome


def vector_fit(
    hz: Data,
    s: Data = None,
    order: int | None = None,
    *,
    weights: Data = None,
    tolerance: float | None = None,
    constant: bool = True,
    proportional: bool = False,
    real: bool = True,
    delay: ArrayLike | None = None,
    conjugate: bool | None = None,
    max_order: int = 200,
    device: str | torch.device = "auto",
    callback: Callback | None = None,
) -> RationalFit:
    """Fit stable poles and residues to spectra. A member's entries share their poles.

    The settings that are not listed here are those of `VectorFit`.

    Args:
        hz: Frequencies `(F,)`; or in place of `hz` and `s`, a scikit-rf Network or a list of them
            on one grid. A Network is in exp(+jωt) unless `conjugate` is True.
        s: Responses of shape `(F,)`, `(B, F)`, `(F, P, P)` or `(B, F, P, P)`.
        weights: Non-negative multipliers of the errors, of shape `(F,)` or that of `s`.
        device: Where to compute. With "auto", a tensor stays on its own device.
        callback: Called with a `Progress` as the work advances.

    Returns:
        The fit, whose values are tensors if `s` is one, and otherwise arrays.

    Raises:
        InputError: If a shape or setting is invalid, or the samples are too few for the order.
        FitError: If the fit of a single spectrum fails. In a batch, `status` reports it.
    """
    reference = None
    if is_network(hz):
        if s is not None:
            raise InputError("With a Network, give the order by name: order=...")
        hz, s, reference = from_networks(hz)
        conjugate = bool(conjugate)
    elif s is None:
        raise InputError("Give the frequencies and the responses, or a scikit-rf Network.")
    layer = VectorFit(
        hz,
        order,
        tolerance=tolerance,
        constant=constant,
        proportional=proportional,
        real=real,
        delay=delay,
        conjugate=conjugate,
        max_order=max_order,
    )
    keeps_device = device == "auto" and isinstance(s, Tensor)
    fit = layer(s, weights, device=None if keeps_device else device, callback=callback)
    return replace(fit, reference=reference)
