"""A metamaterial's unit cell: cut wires on a lossy slab, under a plane wave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Uniform

from ridgeline.core.arrays import Array, Data, convert_to_input_type, get_tensor_options
from ridgeline.core.errors import InputError, validate_integer, validate_positive
from ridgeline.rational.spectra import frequencies, numbers
from ridgeline.simulators.base import Simulator
from ridgeline.simulators.floquet import Currents, Slab, moment_matrix

_SPEED_OF_LIGHT, _FREE_SPACE_IMPEDANCE = 299_792_458e3, 376.730313  # mm/s and ohms
_RANGES = {"width": (0.4, 1.6), "angle": (0.0, 30.0), "permittivity": (2.0, 4.0)}
# Harmonics up to this are summed at every frequency, and the rest at a few nodes.
_MAX_EXACT_HARMONIC, _NODE_COUNT = (2, 6)


@dataclass(frozen=True)
class MetamaterialCell(Simulator):
    """Parallel wires on a slab, evenly spaced in a square cell. Sizes are in millimetres.

    The inputs `(n, 3)` are the wires' width, the angle of incidence in degrees and the slab's
    permittivity. The electric field lies along the wires. The output is S `(n, F, 2, 2)` at `hz`,
    referred to the slab's faces, with port 1 on the wires' side.

    Args:
        lengths: The length of each wire.
        period: The side of the cell.
        thickness: The slab's thickness.
        loss_tangent: The slab's loss tangent.
        resistance: The metal's sheet resistance, in ohms per square.
        start: The first frequency, in hertz.
        stop: The last frequency, in hertz.
        points: The number `F` of frequencies.
        harmonics: The highest order of Floquet harmonic in the sum.
        degree: The number of current basis functions along each axis of a wire.
    """

    lengths: Sequence[float] = (7.0, 5.5)
    period: float = 8.0
    thickness: float = 1.5
    loss_tangent: float = 0.02
    resistance: float = 0.0
    start: float = 8e9
    stop: float = 20e9
    points: int = 201
    harmonics: int = 80
    degree: int = 3

    batch_size: ClassVar[int] = 20

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "lengths", tuple(validate_positive(each, "A length") for each in self.lengths)
        )
        validate_integer(self.points, "points", minimum=2, maximum=100_000)
        validate_integer(self.harmonics, "harmonics", minimum=4 * _MAX_EXACT_HARMONIC, maximum=400)
        validate_integer(self.degree, "degree", maximum=8)
        if max(self.lengths, default=0) >= validate_positive(self.period, "period"):
            raise InputError("The wires must be shorter than the period.")
        if (
            not 0 < self.start < self.stop
            or min(self.thickness, self.loss_tangent, self.resistance) < 0
        ):
            raise InputError("The cell needs 0 < start < stop, and no negative thickness or loss.")

    @property
    def input_names(self) -> list[str]:
        """`width`, `angle` and `permittivity`."""
        return list(_RANGES)

    @property
    def distribution(self) -> Distribution:
        """Independent uniform distributions over the study's ranges."""
        return Uniform(*torch.tensor([*_RANGES.values()], dtype=torch.float64, device="cpu").mT)

    @property
    def hz(self) -> np.ndarray:
        """The evenly spaced frequencies `(F,)`."""
        return np.linspace(self.start, self.stop, self.points)

    @property
    def output_names(self) -> list[str]:
        """The `8 * F` column names, such as `S11_real@8000000000`."""
        names = product(self.hz, ("S11", "S12", "S21", "S22"), ("real", "imag"))
        return [f"{entry}_{part}@{hz:.12g}" for hz, entry, part in names]

    def tabulated(self, outputs: Array) -> Array:
        """Convert S-parameters `(n, F, 2, 2)` to real columns `(n, 8 * F)`."""
        return np.ascontiguousarray(outputs).view(float).reshape(len(outputs), -1)

    def spectra(self, table: Data) -> np.ndarray:
        """Convert the table `(n, 8 * F)` that `simulate` gives to S-parameters `(n, F, 2, 2)`."""
        return np.array(table, float, order="C").view(complex).reshape(len(table), -1, 2, 2)

    def _build_currents(self, width: float, like: Tensor) -> tuple[Currents, Currents]:
        """Those with the symmetry of the incident field, which is even along the wires."""
        rows, pitch = [], self.period / len(self.lengths)
        for k, length in enumerate(self.lengths):
            for m, n in product(range(self.degree), repeat=2):
                rows.append((2 * m, 1, length / 2, 0, n, 0, width / 2, k * pitch))
                rows.append((2 * m + 1, 0, length / 2, 0, n, 1, width / 2, k * pitch))
        across, up = like.new_tensor(rows).mT.split(4)
        return tuple(Currents(a, b > 0, c, d) for a, b, c, d in (across, up))  # type: ignore[return-value]

    def _compute_sheet_admittance(self, slab: Slab, k: Tensor, width: float, sine: float) -> Tensor:
        """The admittance (F,) that the wires put across the incident wave."""
        factors, step = self._build_currents(width, k), 2 * math.pi / self.period

        def sum_harmonics(k: Tensor, max_harmonic: int, weight: Tensor) -> Tensor:
            order = torch.arange(-max_harmonic, max_harmonic + 1, **get_tensor_options(k))
            ring = order.abs()[:, None].maximum(order.abs()).long()
            wavenumbers = step * order, step * order + sine * k[:, None]
            return moment_matrix(
                factors, slab, k, wavenumbers, weight[ring], self.resistance / _FREE_SPACE_IMPEDANCE
            )

        # The sum's tail falls as 1/M, so the outer half of the harmonics counts twice (Richardson).
        ring = torch.arange(self.harmonics + 1, **get_tensor_options(k))
        far = (ring > _MAX_EXACT_HARMONIC).to(k) + (ring > self.harmonics / 2)
        matrix = sum_harmonics(k, _MAX_EXACT_HARMONIC, (ring > 0).to(k))
        degrees = torch.arange(_NODE_COUNT, **get_tensor_options(k))
        nodes, middle, half = (
            ((degrees + 0.5) * math.pi / _NODE_COUNT).cos(),
            k.mean(),
            (k[-1] - k[0]) / 2,
        )
        at_nodes, at_frequencies = (t[:, None] ** degrees for t in (nodes, (k - middle) / half))
        node_wavenumbers = middle + half * nodes  # k times the far part is nearly a polynomial
        interpolation_weights = (
            torch.linalg.solve(at_nodes, at_frequencies, left=False) * node_wavenumbers / k[:, None]
        )
        matrix += torch.tensordot(
            interpolation_weights + 0j, sum_harmonics(node_wavenumbers, self.harmonics, far), 1
        )
        excitation = factors[0].transform(0 * k[:1]) * factors[1].transform(sine * k[:, None])
        excitation = excitation * factors[0].along[:, None]
        admittance = (excitation.mT @ torch.linalg.solve(matrix, excitation.conj()))[:, 0, 0]
        return admittance / (1 + admittance * self.resistance / _FREE_SPACE_IMPEDANCE)

    def _compute_spectrum(
        self, k: Tensor, width: float, angle: float, permittivity: float
    ) -> Tensor:
        sine, pitch = math.sin(math.radians(angle)), self.period / max(len(self.lengths), 1)
        if not (0 < width < pitch and abs(angle) < 90 and permittivity >= 1):
            raise InputError(
                f"The cell needs 0 < width < {pitch:g}, an angle below 90 and a permittivity from "
                f"1, not {width:g}, {angle:g} and {permittivity:g}."
            )
        if self.stop >= (lobe := _SPEED_OF_LIGHT / (self.period * (1 + abs(sine)))):
            raise InputError(
                f"At {angle:g} degrees a grating lobe starts at {lobe:.4g} Hz; stop below it."
            )
        slab = Slab(permittivity * (1 - 1j * self.loss_tangent), self.thickness)
        return slab.with_sheet(
            k, sine, self._compute_sheet_admittance(slab, k, width, sine) if self.lengths else 0 * k
        )

    def _outputs(self, x: Tensor) -> Tensor:
        k = x.new_tensor(2 * np.pi * self.hz / _SPEED_OF_LIGHT)
        return torch.stack([self._compute_spectrum(k, *row) for row in x.tolist()])


def effective_permittivity(hz: Data, s: Data, thickness: float) -> Array:
    """Retrieve the effective permittivity of a thin layer from its S-parameters.

    It is the layer's shunt admittance over jkd: the Nicolson-Ross-Weir retrieval in its thin limit,
    which has no branch to choose, and keeps a resonance in the Lorentz form.

    Args:
        hz: Frequencies of shape `(F,)`.
        s: S-parameters of shape `(..., F, 2, 2)`.
        thickness: The layer's thickness, in millimetres.

    Returns:
        The complex relative permittivity, of shape `(..., F)`.

    Raises:
        InputError: If `s` has another shape, or `thickness` is not positive.
    """
    values = numbers(s, "s")
    k = (2 * math.pi / _SPEED_OF_LIGHT * frequencies(hz)).to(values.device)
    if values.shape[-3:] != (len(k), 2, 2):
        raise InputError(f"s has shape {tuple(values.shape)}; it must end in ({len(k)}, 2, 2).")
    s11, s12, s21, s22 = values.flatten(-2).unbind(-1)
    shunt = ((1 - s11) * (1 - s22) - s12 * s21) / (2 * s21)
    return convert_to_input_type(shunt / (1j * k * validate_positive(thickness, "thickness")), s)
