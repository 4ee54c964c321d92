"""A chain of elastic beads, struck at one end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Uniform

from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, validate_integer, validate_positive
from ridgeline.simulators.base import Simulator
from ridgeline.simulators.soliton import Soliton, fit_soliton

QUANTITIES = ("amplitude", "arrival_time", "width", "speed")
_RANGES = {"radius": (8.57e-3, 10.47e-3), "modulus": (180e9, 220e9), "striker": (1.125, 1.375)}
# A run lasts this many contact times for each bead to be passed, and then the pulse's window.
_CONTACT_TIMES_PER_BEAD, _PULSE_WINDOW = 1.4, 5


class Chains(NamedTuple):
    """n chains, with the beads first so that neighbours are contiguous slices."""

    radius: Tensor  # (beads, n)
    mass: Tensor  # (beads, n)
    stiffness: Tensor  # (beads − 1, n): a contact's force is this times its overlap^(3/2)
    striker_speed: Tensor  # (n,)

    @property
    def contact_time(self) -> Tensor:
        """(m / (k √v))^(2/5), averaged over the contacts: the dynamics' only time scale."""
        mass = (self.mass[1:] * self.mass[:-1]).sqrt()
        return ((mass / (self.stiffness * self.striker_speed.sqrt())) ** 0.4).mean(0)


class Wave(NamedTuple):
    """The force (n, beads, T) at `times` (n, T), its fits (n, beads), and the wave's speed."""

    times: Tensor
    force: Tensor
    soliton: Soliton
    speed: Tensor


@dataclass(frozen=True)
class GranularChain(Simulator):
    """Touching beads with Hertz contact, free ends and no loss. The last bead is the striker.

    The inputs `(n, 2 * beads + 1)` are the radii (m), the Young's moduli (Pa) and the striker's
    speed (m/s). The force on a bead is the mean of its two contact forces. The outputs `(n, 4 *
    len(probes))` are the amplitude (N), arrival time (s) and width (s) of the soliton fitted to it,
    and the wave's speed (m/s) between its two neighbours' centres.

    Args:
        probes: The beads to report, counted from 1.
        beads: The number of beads.
        density: The beads' density, in kg/m³.
        poisson_ratio: The beads' Poisson ratio.
        steps_per_contact: The number of time steps in one contact time.
    """

    probes: Sequence[int] = (10, 20)
    beads: int = 47
    density: float = 7900.0
    poisson_ratio: float = 0.3
    steps_per_contact: int = 24

    def __post_init__(self) -> None:
        validate_integer(self.beads, "beads", minimum=4, maximum=500)
        validate_integer(self.steps_per_contact, "steps_per_contact", minimum=4, maximum=1000)
        validate_positive(self.density, "density")
        if not -1 < self.poisson_ratio <= 0.5:
            raise InputError(f"poisson_ratio is {self.poisson_ratio}; it must lie in (-1, 0.5].")
        if not isinstance(self.probes, Sequence) or not self.probes:
            raise InputError(f"probes is {self.probes!r}; give a list of beads, such as [10, 20].")
        probes = tuple(
            validate_integer(probe, "A probe's bead", maximum=self.beads) for probe in self.probes
        )
        object.__setattr__(self, "probes", probes)

    @property
    def input_names(self) -> list[str]:
        """`radius_k` and `modulus_k` for each bead, then `striker_speed`."""
        beads = range(1, self.beads + 1)
        return [f"{what}_{k}" for what in ("radius", "modulus") for k in beads] + ["striker_speed"]

    @property
    def output_names(self) -> list[str]:
        """`amplitude_k`, `arrival_time_k`, `width_k` and `speed_k` for each probe."""
        return [f"{quantity}_{probe}" for probe in self.probes for quantity in QUANTITIES]

    @property
    def distribution(self) -> Distribution:
        """Independent uniform distributions over the study's ranges."""
        ranges = [_RANGES[name.split("_")[0]] for name in self.input_names]
        return Uniform(*torch.tensor(ranges, dtype=torch.float64, device="cpu").mT)

    def chains(self, x: Tensor) -> Chains:
        """Compute the masses and contact stiffnesses for inputs `(n, D)`.

        Raises:
            InputError: If an input is not positive.
        """
        if (x <= 0).any():
            row, column = (x <= 0).nonzero()[0].tolist()
            raise InputError(f"{self.input_names[column]} is {x[row, column]:g}; it must be > 0.")
        radius, modulus, speed = x.detach().mT.contiguous().split(self.beads)
        compliance, curvature = (1 - self.poisson_ratio**2) / modulus, 1 / radius
        stiffness = (curvature[1:] + curvature[:-1]).rsqrt() / (compliance[1:] + compliance[:-1])
        mass = 4 / 3 * math.pi * self.density * radius**3
        return Chains(radius, mass, 4 / 3 * stiffness, speed[0])

    def motion(self, chains: Chains, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Integrate from the strike by leapfrog, in steps of `contact_time / steps_per_contact`.

        Yields:
            At each step, the forces `(beads + 1, n)` at the contacts and the two free ends, and the
            distance `(beads, n)` that each bead has just moved. The next step overwrites both.
        """
        step = chains.contact_time / self.steps_per_contact
        mobility = step**2 / chains.mass
        displacement, overlap = torch.zeros_like(mobility), torch.zeros_like(chains.stiffness)
        displacement[-1] = -step * chains.striker_speed
        forces, compression = (
            displacement.new_zeros(self.beads + 1, displacement.shape[1]),
            torch.empty_like(overlap),
        )
        contacts, behind, ahead = forces[1:-1], forces[:-1], forces[1:]
        left, right = displacement[:-1], displacement[1:]
        for _ in range(steps):
            yield forces, displacement
            displacement.addcmul_(mobility, behind).addcmul_(mobility, ahead, value=-1)
            overlap.add_(left).sub_(right)
            torch.clamp_min(overlap, 0, out=compression)
            torch.sqrt(compression, out=contacts).mul_(compression).mul_(chains.stiffness)

    def _simulate_wave(self, x: Tensor, probes: Sequence[int]) -> Wave:
        chains, last = self.chains(x), self.beads - 1
        triples = [(max(k - 2, 0), k - 1, min(k, last)) for k in probes]
        recorded_beads = sorted({bead for triple in triples for bead in triple})
        window_steps = _PULSE_WINDOW * self.steps_per_contact
        steps = (
            round(_CONTACT_TIMES_PER_BEAD * (last - recorded_beads[0]) * self.steps_per_contact)
            + window_steps
        )
        beads = torch.tensor(recorded_beads, device=x.device)
        force, next_contacts = x.new_empty(steps, len(recorded_beads), len(x)), beads + 1
        for slot, (forces, _) in zip(force, self.motion(chains, steps), strict=True):
            torch.lerp(
                forces.index_select(0, beads), forces.index_select(0, next_contacts), 0.5, out=slot
            )
        force, step = force.permute(2, 1, 0), chains.contact_time[:, None] / self.steps_per_contact
        fit = fit_soliton(force, step, window_steps)
        later, probe_indices, earlier = (
            [recorded_beads.index(bead) for bead in part] for part in zip(*triples, strict=True)
        )
        centres = 2 * chains.radius.cumsum(0) - chains.radius
        centres[0] += chains.radius[0]  # an end bead feels the wave at its one contact
        centres[-1] -= chains.radius[-1]
        centres = centres.mT[:, beads]
        delay = fit.arrival_time[:, later] - fit.arrival_time[:, earlier]
        return Wave(
            step * torch.arange(steps, device=x.device),
            force[:, probe_indices],
            Soliton(*(part[:, probe_indices] for part in fit)),
            (centres[:, earlier] - centres[:, later]) / delay,
        )

    def wave(self, x: Data) -> Wave:
        """Compute the force `(n, beads, T)` on every bead, and its soliton, for inputs `(n, D)`."""
        return self._simulate_wave(torch.cat(self._batches(x)), range(1, self.beads + 1))

    def _outputs(self, x: Tensor) -> Tensor:
        wave = self._simulate_wave(x, self.probes)
        return torch.stack([*wave.soliton, wave.speed], -1).flatten(1)
