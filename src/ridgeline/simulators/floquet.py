"""The spectral-domain method of moments for metal rectangles on a slab, in exp(+jωt).

Lengths are in millimetres, and admittances in units of free space's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.arrays import get_tensor_options


class Currents(NamedTuple):
    """One factor, along x or along y, of each of A basis currents.

    A current is a Chebyshev polynomial that vanishes at the edges which it flows towards, and is
    singular at those which it runs along.
    """

    degree: Tensor  # (A,)
    along: Tensor  # (A,): whether the current flows along this axis
    half_size: Tensor  # (A,)
    centre: Tensor  # (A,)

    def transform(self, wavenumbers: Tensor) -> Tensor:
        """Fourier transforms (…, A, M) at wavenumbers (…, M): Bessel functions, by quadrature."""
        sizes, size_of = self.half_size.unique(return_inverse=True)
        count = 16 + int(0.6 * wavenumbers.abs().max() * sizes.max()) + int(self.degree.max())
        angle = (torch.arange(count, **get_tensor_options(sizes)) + 0.5) * math.pi / count
        degree = self.degree[:, None]
        shapes = torch.where(
            self.along[:, None], ((degree + 1) * angle).sin() * angle.sin(), (degree * angle).cos()
        )
        waves = torch.exp(
            1j * wavenumbers[..., None, None, :] * sizes[:, None, None] * angle.cos()[:, None]
        )
        own = torch.nn.functional.one_hot(size_of)[:, :, None] * shapes[:, None] / count
        values = own.flatten(1).to(waves) @ waves.flatten(-3, -2)
        return values * torch.exp(1j * self.centre[:, None] * wavenumbers[..., None, :])


class Slab(NamedTuple):
    permittivity: complex
    thickness: float

    def normal_wavenumbers(self, k: Tensor, transverse_squared: Tensor) -> tuple[Tensor, Tensor]:
        """In air and in the slab, on the branch that travels or decays away."""
        air, inside = (
            torch.sqrt(e * k**2 - transverse_squared + 0j) for e in (1, self.permittivity)
        )
        return tuple(torch.where(root.imag > 0, -root, root) for root in (air, inside))  # type: ignore[return-value]

    def impedances(self, k: Tensor, transverse_squared: Tensor) -> tuple[Tensor, Tensor]:
        """What a current sheet on the front face sees, for TE and TM waves."""
        air, inside = self.normal_wavenumbers(k, transverse_squared)
        echo = torch.exp(-2j * inside * self.thickness)

        def seen(outer: Tensor, inner: Tensor) -> Tensor:
            back = echo * (inner - outer) / (inner + outer)
            return 1 / (outer + inner * (1 - back) / (1 + back))

        return seen(air / k, inside / k), seen(k / air, self.permittivity * k / inside)

    def with_sheet(self, k: Tensor, sine: float, admittance: Tensor) -> Tensor:
        """S (F, 2, 2) of the TE wave at both faces, with this sheet on the front one."""
        air, inside = self.normal_wavenumbers(k, (k * sine) ** 2)
        ratio, phase, sheet = inside / air, inside * self.thickness, admittance * k / air
        a, b = phase.cos(), 1j * phase.sin() / ratio
        c, d = sheet * a + 1j * phase.sin() * ratio, sheet * b + a
        entries = a + b - c - d, 2 + 0 * a, 2 + 0 * a, b + d - a - c
        return torch.stack(entries, -1).unflatten(-1, (2, 2)) / (a + b + c + d)[:, None, None]


def moment_matrix(
    factors: tuple[Currents, Currents],
    slab: Slab,
    k: Tensor,
    wavenumbers: tuple[Tensor, Tensor],
    weights: Tensor,
    resistance: float,
) -> Tensor:
    """Σ weights · Jᴴ(G + R)J, shape (F, A, A), over the harmonics kx (M,) × ky (F, N)."""
    kx, ky = wavenumbers[0][:, None], wavenumbers[1][:, None]
    squared = kx**2 + ky**2
    te, tm = slab.impedances(k[:, None, None], squared)
    mixed = (tm - te) / squared.clamp_min(1e-30)
    green = te + resistance + mixed * kx**2, mixed * kx * ky, te + resistance + mixed * ky**2
    across, up = (f.transform(w) for f, w in zip(factors, wavenumbers, strict=True))
    kind = (~factors[0].along).long()
    kind, size = (kind[:, None] + kind).flatten(), len(kind)
    across, up = (
        (v.conj()[..., :, None, :] * v[..., None, :, :]).flatten(-3, -2) for v in (across, up)
    )
    matrix = up.new_zeros(len(k), size**2)
    for index, component in enumerate(green):
        pairs = kind == index
        matrix[:, pairs] = (across[pairs] @ (component * weights) * up[:, pairs]).sum(-1)
    return matrix.view(-1, size, size)
