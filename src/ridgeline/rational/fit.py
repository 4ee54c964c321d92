"""The result of vector fitting."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ridgeline.core import model_file
from ridgeline.core.arrays import Array, Data, resolve_device
from ridgeline.core.errors import InputError, validate_positive
from ridgeline.core.model_file import SerializedModel, add_key_prefix, extract_prefixed_tensors
from ridgeline.core.threads import limit_threads
from ridgeline.rational import covariance, enforcement, passivity
from ridgeline.rational.circuit import Circuit
from ridgeline.rational.model import Rational
from ridgeline.rational.networks import Reference, to_network
from ridgeline.rational.passivity import Passivity
from ridgeline.rational.planes import Target
from ridgeline.rational.spectra import Layout, frequencies

if TYPE_CHECKING:
    import skrf

STATUSES = ("ok", "unconverged", "poor", "failed")
OK, UNCONVERGED, POOR, FAILED = range(4)


class Outcome(NamedTuple):
    """How each member's fit went, (B,) each."""

    status: Tensor
    error: Tensor
    order: Tensor
    conjugated: Tensor


class Samples(NamedTuple):
    """What was fitted: hz (F,), s (B, F, P, P), and weights that broadcast to s."""

    hz: Tensor
    s: Tensor
    weights: Tensor | None = None

    def usable(self) -> Tensor:
        """The weights in full, with 0 for each sample that was left out."""
        return self.s.isfinite() * (self.hz.new_ones(()) if self.weights is None else self.weights)

    def at(self, rows: slice) -> "Samples":
        shared = self.weights is None or len(self.weights) == 1
        return Samples(self.hz, self.s[rows], self.weights if shared else self.weights[rows])  # type: ignore[index]


@dataclass(frozen=True, eq=False)
class RationalFit:
    """H(s) = exp(−s·delay) (Σₖ residuesₖ / (s − polesₖ) + constant + s·proportional), at s = 2πjf.

    Values are in SI units, and laid out like the data, with the poles in place of the frequencies.
    The shapes below are for data `(B, F, P, P)`; axes that the data lacks are omitted. Data in
    exp(−jωt) is `conjugated`: it is the conjugate of H. `fit[k]` is one member of a batch.
    """

    kind: ClassVar[str] = "rational_fit"

    model: Rational
    outcome: Outcome
    samples: Samples
    layout: Layout
    real: bool
    _powers: tuple[int, ...]
    reference: Reference | None = None

    @property
    def hz(self) -> Array:
        """The frequencies `(F,)` that were fitted."""
        return replace(self.layout, batched=True).members(self.samples.hz)

    @property
    def poles(self) -> Array:
        """The complex poles `(B, order)`, in radians per second."""
        return self.layout.members(self.model.poles)

    @property
    def residues(self) -> Array:
        """The complex residues `(B, order, P, P)`."""
        return self.layout.entries(self.model.residues)

    @property
    def constant(self) -> Array:
        """The constant term `(B, P, P)`."""
        return self.layout.entries(self.model.constant.real if self.real else self.model.constant)

    @property
    def proportional(self) -> Array:
        """The coefficient `(B, P, P)` of s."""
        slope = self.model.proportional
        return self.layout.entries(slope.real if self.real else slope)

    @property
    def delay(self) -> Array:
        """Each entry's delay `(B, P, P)`: the sum of its two ports' delays."""
        return self.layout.entries(self.model.delay)

    @property
    def port_delay(self) -> Array:
        """Each port's delay `(B, P)`, in seconds."""
        return self.layout.members(self.model.port_delay)

    @property
    def order(self) -> int:
        """The number of poles. Members that need fewer end in poles without a residue."""
        return self.model.poles.shape[1]

    @property
    def orders(self) -> Array:
        """The number of poles `(B,)` that each member uses."""
        return self.layout.members(self.outcome.order)

    @property
    def error(self) -> Array:
        """The RMS error `(B,)` over all samples and entries, weighted if the fit was."""
        return self.layout.members(self.outcome.error)

    @property
    def conjugated(self) -> Array:
        """Whether each member's data `(B,)` is in exp(−jωt)."""
        return self.layout.members(self.outcome.conjugated)

    @property
    def status(self) -> str | np.ndarray:
        """One of "ok", "unconverged", "poor" and "failed", or an array `(B,)` of them."""
        names = np.array(STATUSES)[self.outcome.status.cpu().numpy()]
        return names if self.layout.batched else str(names[0])

    def evaluate(self, hz: Data) -> Array:
        """Evaluate the response at any frequencies, in the data's layout and sign convention.

        Returns:
            For `hz` of shape `(K,)`, complex values `(B, K, P, P)`.
        """
        values = self.model.response(frequencies(hz).to(self.samples.hz.device))
        if self.outcome.conjugated.any():
            values = torch.where(
                self.outcome.conjugated[:, None, None, None], values.conj(), values
            )
        return self.layout.entries(values)

    @property
    def parameters(self) -> Array:
        """One real vector `(B, N)`: poles, residues, constant and proportional terms, port delays.

        A conjugate pair's two elements hold the first one's real and imaginary parts. With
        `real=False`, every complex value takes two elements.
        """
        return self.layout.members(covariance.parameters(self.model, self.real, self._powers))

    @torch.no_grad()
    def covariance(self, noise: float | None = None) -> Array:
        """Compute the covariance `(B, N, N)` of `parameters`, for independent noise on the samples'
        real and imaginary parts.

        Args:
            noise: Its standard deviation at weight 1; by default estimated from the residuals.
        """
        weights, omega = self.samples.usable(), 2 * math.pi * self.samples.hz
        inverse, degrees_of_freedom = covariance.covariance(
            self.model, omega, weights, self.real, self._powers
        )
        variance = self.outcome.error**2 * weights.square().sum((1, 2, 3)) / degrees_of_freedom
        if noise is not None:
            variance = 0 * self.outcome.error + validate_positive(noise, "noise") ** 2
        return self.layout.members(inverse * variance[:, None, None])

    def __getitem__(self, member: int | slice) -> "RationalFit":
        if not self.layout.batched:
            raise InputError("This fit is of one spectrum, and has no members.")
        rows = member
        if not isinstance(rows, slice):
            rows = slice(first := range(len(self.model.poles))[rows], first + 1)
        model, outcome = self.model.at(rows), Outcome(*(part[rows] for part in self.outcome))
        order = max(1, int(outcome.order.max()))
        reference = self.reference
        return replace(
            self,
            model=model._replace(poles=model.poles[:, :order], residues=model.residues[:, :order]),
            outcome=outcome,
            samples=self.samples.at(rows),
            layout=replace(self.layout, batched=isinstance(member, slice)),
            reference=reference and reference._replace(impedances=reference.impedances[rows]),
        )

    def single(self, purpose: str, *, real: bool = True) -> Rational:
        """Return the model as a batch of one on the CPU.

        Args:
            purpose: The subject of the error message, such as "A netlist".
            real: Whether to require a real impulse response.

        Raises:
            InputError: If the fit has several members, failed, or is not real as required.
        """
        if len(self.model.poles) > 1:
            raise InputError(f"{purpose} is of one member. Choose it with fit[k].")
        if self.outcome.status[0] == FAILED:
            raise InputError(f"{purpose} needs a fit, and this one failed.")
        if real and not self.real:
            raise InputError(f"{purpose} needs a real impulse response. Fit with real=True.")
        return Rational(*(part.detach().cpu() for part in self.model))

    def impedances(self, hz: np.ndarray, z0: ArrayLike | None = None) -> np.ndarray:
        """Return the ports' reference impedances `(F, P)`: the Network's, or `z0`, or 50 ohms.

        Args:
            hz: Frequencies of shape `(F,)`.
            z0: Ohms, as one number or `(P,)`.

        Raises:
            InputError: If `z0` is invalid, or is given for a fit of a Network.
        """
        if self.reference is None:
            shape = len(hz), self.model.port_delay.shape[1]
            given = np.asarray(50.0 if z0 is None else z0, complex)
            if given.shape not in ((), shape[1:]) or not (given.real > 0).all():
                raise InputError(f"z0 is {z0!r}; give ohms above 0, for all ports or for each.")
            return np.broadcast_to(given, shape).copy()
        if z0 is not None:
            raise InputError("This fit has its Network's reference impedances. Leave z0 out.")
        return self.reference.at(0, self.samples.hz.cpu().numpy(), hz)

    def to_network(self, hz: Data = None, *, z0: ArrayLike | None = None) -> "skrf.Network":
        """Convert one member to a scikit-rf Network in exp(+jωt).

        Args:
            hz: Increasing frequencies `(F,)`; by default the fitted ones.
            z0: As for `impedances`.
        """
        model = self.single("A Network", real=False)
        grid = (self.samples.hz.unique() if hz is None else frequencies(hz)).detach().cpu()
        definition = self.reference.definition if self.reference else "power"
        impedances = self.impedances(grid.numpy(), z0)
        impedances = (
            impedances.conj() if self.outcome.conjugated[0] and self.reference else impedances
        )
        return to_network(grid.numpy(), model.response(grid)[0].numpy(), impedances, definition)

    def passivity(self) -> Passivity:
        """Find the bands, from 0 Hz to infinity, in which the fit as S-parameters has gain.

        Raises:
            InputError: If the fit has several members, failed, or is not real.
        """
        return self._passivity

    @cached_property
    def _passivity(self) -> Passivity:
        model = self.single("A passivity check")
        with limit_threads(model.residues[0, :, 0].numel()):
            return passivity.check(model)

    def enforce_passivity(self, *, force: bool = False) -> "Enforcement":
        """Find a passive fit of the same order, as near the data as possible.

        Args:
            force: Whether to also change a device whose data shows real gain.

        Returns:
            The resulting fit, with the errors before and after.
        """
        model = self.single("Passivity enforcement")
        hz, s, weights = self.samples.hz.cpu(), self.samples.s.cpu(), self.samples.usable().cpu()
        before, error = self.passivity(), float(self.outcome.error)
        if before.passive or (enforcement.is_active(model, hz, error) and not force):
            return Enforcement(
                self, "passive" if before.passive else "active", before, error, error
            )
        s = torch.where(weights > 0, s.conj() if self.outcome.conjugated else s, 0)
        omega, output_device = 2 * math.pi * hz, self.samples.hz.device
        target = Target(omega, (s / model.turns(omega))[0], weights[0], 0 in self._powers)
        with limit_threads(model.residues[0, :, 0].numel()):
            model = enforcement.enforce(model, target)
        error_after = target.error(model)
        fit = replace(
            self,
            model=Rational(*(part.to(output_device) for part in model)),
            outcome=self.outcome._replace(error=torch.full_like(self.outcome.error, error_after)),
        )
        return Enforcement(fit, "enforced", before, error, error_after)

    def circuit(self) -> Circuit:
        """Build R, L and C branches whose admittance in siemens is each entry's rational part."""
        return Circuit.of(self.single("A circuit"), self.layout.matrix)

    def save(self, path: str | Path) -> Path:
        """Write the fit to one file for `ridgeline.load`."""
        tensors = add_key_prefix(self.model._asdict(), "model.") | add_key_prefix(
            self.outcome._asdict(), "outcome."
        )
        tensors |= {f"samples.{k}": v for k, v in self.samples._asdict().items() if v is not None}
        settings: dict[str, object] = {
            "layout": vars(self.layout),
            "real": self.real,
            "powers": self._powers,
        }
        if self.reference is not None:
            tensors["impedances"] = torch.from_numpy(self.reference.impedances.astype(complex))
            settings["definition"] = self.reference.definition
        return model_file.write(path, SerializedModel(self.kind, settings, tensors))

    @classmethod
    def restore(cls, stored: SerializedModel, *, device: str, **_: object) -> "RationalFit":
        """Rebuild the fit that `save` stored, on `device`."""
        settings, tensors = stored.settings, stored.tensors
        layout, reference = Layout(**settings["layout"]), None
        if "impedances" in tensors:
            reference = Reference(tensors["impedances"].numpy(), settings["definition"])
        tensors = {name: each.to(resolve_device(device)) for name, each in tensors.items()}
        model, outcome = (
            extract_prefixed_tensors(tensors, "model."),
            extract_prefixed_tensors(tensors, "outcome."),
        )
        given = Samples(**extract_prefixed_tensors(tensors, "samples.")), layout, settings["real"]
        return cls(
            Rational(**model), Outcome(**outcome), *given, tuple(settings["powers"]), reference
        )

    def __repr__(self) -> str:
        (count, ports), outcome = self.model.port_delay.shape, self.outcome
        parts = [f"{ports} ports"] * (ports > 1) + [f"order {self.order}"]
        if self.layout.batched:
            statuses = ", ".join(f"{n:,} {name}" for name, n in Counter(self.status).items())
            parts = [
                f"{count:,} spectra: {statuses}",
                *parts,
                f"median error {outcome.error.nanmedian():.3g}",
            ]
        else:
            parts = [str(self.status), *parts, f"error {outcome.error[0]:.3g}"]
        if (longest := self.model.delay.detach().nan_to_num().max()) > 0:
            parts.append(f"delay up to {longest:.3g} s")
        if outcome.conjugated.any():
            parts.append("data in exp(-jwt)" + f" in {outcome.conjugated.sum()}" * (count > 1))
        if missing := int((~self.samples.s.isfinite()).sum()):
            parts.append(f"{missing:,} samples not finite and left out")
        return f"RationalFit({', '.join(parts)})"


@dataclass(frozen=True)
class Enforcement:
    """The result of `RationalFit.enforce_passivity`.

    Attributes:
        fit: The resulting fit.
        status: "enforced", or "passive" or "active" where `fit` is unchanged.
        before: The original fit's passivity.
        error_before: The original fit's RMS error.
        error_after: The RMS error of `fit`.
    """

    fit: RationalFit
    status: str
    before: Passivity
    error_before: float
    error_after: float

    def describe(self) -> str:
        """Describe the outcome, with the size of any passivity violation."""
        if self.status == "enforced":
            return (
                f"It was made passive, which took the error from {self.error_before:.3g} to "
                f"{self.error_after:.3g}. Before: {self.before}."
            )
        prefix = "The device has gain, and is left active. " * (self.status == "active")
        return f"{prefix}{self.before}."
