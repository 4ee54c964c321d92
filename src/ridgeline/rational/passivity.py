"""The exact passivity check of S-parameters.

A singular value of S(jω) equals γ just where jω is an eigenvalue of a Hamiltonian matrix. So the
gain is on one side of γ all the way between neighbouring eigenvalues, and one sample there decides.
The ports' delays are lossless, and play no part.
"""

__lazy_modules__ = ["scipy.optimize"]

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import InputError
from ridgeline.rational.model import Rational, packed

MAX_STATES = 3000  # poles times ports
_GAIN_LIMIT = 1 + 1e-9  # a lossless fit rounds to either side of 1
_INFINITE_FREQUENCY_RATIO = 1e9  # times the largest pole, which stands for infinity


@dataclass(frozen=True)
class Passivity:
    """The frequency bands in which a fit of S-parameters has gain.

    Attributes:
        bands: The ends `(k, 2)` of each band, in hertz.
        gains: The largest singular value `(k,)` in each.
    """

    bands: np.ndarray
    gains: np.ndarray

    @property
    def passive(self) -> bool:
        """Whether no band has gain."""
        return not len(self.bands)

    def __repr__(self) -> str:
        if self.passive:
            return "Passive at all frequencies"
        order = np.argsort(-self.gains)[:6]
        bands = [
            f"{self.bands[k, 0]:.5g} to {self.bands[k, 1]:.5g} Hz ({describe_gain(self.gains[k])})"
            for k in order
        ]
        more = f" and {len(self.gains) - 6} more" * (len(self.gains) > 6)
        return f"Not passive: gain at {', '.join(bands)}{more}"


def describe_gain(singular_value: float) -> str:
    """Give the size of a violation, with digits enough for one that barely exceeds 1."""
    return f"{20 * math.log10(singular_value):.3g} dB, |S| = 1 + {singular_value - 1:.3g}"


def gain(model: Rational, omega: Tensor) -> Tensor:
    """The largest singular value (F,) of a batch of one."""
    return torch.cat([torch.linalg.svdvals(model.undelayed(w)[0])[:, 0] for w in omega.split(4096)])


def _build_state_space(model: Rational, unit: float) -> tuple[Tensor, Tensor, Tensor]:
    """Real A, B and C, with each pole's input and output of one size."""
    poles, residues = model.poles[0] / unit, model.residues / unit
    size = residues[0].abs().amax((1, 2)).sqrt().clamp_min(1e-8)
    upper = poles.imag.clamp_min(0)[:-1]
    dynamics = torch.diag(poles.real) + torch.diag(upper, 1) - torch.diag(upper, -1)
    drive = (1 + poles.imag.sign()) * size
    outputs = packed(residues, model.poles)[0] / size[:, None, None]
    one = torch.eye(outputs.shape[-1], dtype=size.dtype, device=size.device)
    return (
        torch.kron(dynamics, one),
        torch.kron(drive[:, None], one),
        outputs.movedim(0, 1).flatten(1),
    )


def _find_crossings(model: Rational, unit: float) -> Tensor:
    """Frequencies in rad/s, among which are all those where a singular value passes the limit."""
    a, b, c = _build_state_space(model, unit)
    d, e = model.constant[0].real / _GAIN_LIMIT, model.proportional[0].real * unit / _GAIN_LIMIT
    one, c = torch.eye(len(d), dtype=d.dtype, device=d.device), c / _GAIN_LIMIT
    # The system and its adjoint, closed on each other through their inputs and outputs.
    dynamics, drive = torch.block_diag(a, -a.mT), torch.block_diag(b, -c.mT)
    output = torch.block_diag(c, b.mT)
    loop = torch.cat([torch.cat([d, -one], 1), torch.cat([-one, d.mT], 1)])
    if not e.any() and torch.linalg.svdvals(loop)[-1] > 1e-6:
        values = torch.linalg.eigvals(dynamics - drive @ torch.linalg.solve(loop, output))
    else:
        pencil = torch.cat([torch.cat([dynamics, drive], 1), torch.cat([output, loop], 1)])
        mass = torch.block_diag(torch.diag(torch.ones_like(dynamics[0])), -e, e.mT)
        values = torch.from_numpy(scipy.linalg.eigvals(pencil.numpy(), mass.numpy()))
    return unit * values[values.abs() < _INFINITE_FREQUENCY_RATIO].imag.abs()


def probes(model: Rational) -> Tensor:
    """Rising frequencies in rad/s, from 0 to far beyond the poles, that resolve every resonance."""
    poles = model.poles[0][model.poles[0].imag >= 0]
    sizes, like = poles.abs(), get_tensor_options(poles.real)
    offsets = torch.linspace(-3.5, 3.5, 25, **like).sinh()
    near = (poles.imag[:, None] + poles.real[:, None] * offsets).abs().flatten()
    ends = math.log10(sizes.min()) - 2, math.log10(sizes.max()) + 3
    spread = torch.logspace(*ends, 300, **like)
    return torch.cat(
        [near, spread, sizes.max() * sizes.new_tensor([0, _INFINITE_FREQUENCY_RATIO])]
    ).unique()


def samples_between_crossings(model: Rational) -> Tensor:
    """`probes`, and more, so that each band with gain holds some."""
    if (states := model.residues[0, :, 0].numel()) > MAX_STATES:
        raise InputError(
            f"Poles times ports come to {states:,}, and a passivity check takes {MAX_STATES:,}."
        )
    edges = _find_crossings(model, float(model.poles.abs().log().mean().exp()))
    edges = torch.cat([edges, edges.new_zeros(1)]).unique()
    inside = edges[:-1, None] + edges.diff()[:, None] * edges.new_tensor([0.25, 0.5, 0.75])
    return torch.cat([inside.flatten(), 2 * edges[-1:], probes(model)]).unique()


def check(model: Rational) -> Passivity:
    """For a real batch of one, on the CPU."""
    omega = samples_between_crossings(model)
    gains, points = gain(model, omega).numpy(), omega.numpy()

    def excess(value: float) -> float:
        return float(gain(model, omega.new_tensor([value]))) - _GAIN_LIMIT

    def edge(k: int) -> float:
        if k in (0, len(points)):
            return math.inf if k else 0.0
        if excess(points[k - 1]) * excess(points[k]) >= 0:  # it grazes the limit
            return points[k]
        return scipy.optimize.brentq(excess, points[k - 1], points[k], rtol=1e-10, disp=False)

    def peak(first: int, last: int) -> float:
        k = first + int(gains[first:last].argmax())
        around = np.linspace(points[max(k - 1, 0)], points[min(k + 1, len(points) - 1)], 65)
        return max(gains[k], float(gain(model, torch.from_numpy(around)).max()))

    runs = np.flatnonzero(np.diff(gains > _GAIN_LIMIT, prepend=False, append=False)).reshape(-1, 2)
    bands = np.array([edge(int(k)) for k in runs.ravel()]).reshape(-1, 2) / (2 * math.pi)
    return Passivity(bands, np.array([peak(*run) for run in runs]))
