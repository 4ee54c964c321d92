"""Quasi-physical links: Lorentz oscillators, and the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.representations.base import Representation, as_reals

FORMS = ("drude_lorentz", "lorentz")


@dataclass(frozen=True)
class Oscillators(Representation):
    """ε(1 + Σ F·g / (f₀² − f² + jγf)), where g is f² in the Drude-Lorentz form and else f₀².

    The parameters are ε, each F, and the logs of each f₀ and γ in this `unit`. It is negative for
    data in exp(−jωt).
    """

    kind = "oscillators"
    form: str
    unit: float

    @property
    def conjugated(self) -> bool:
        return self.unit < 0

    def _compute_line_shapes(self, logs: Tensor, index: Tensor) -> Tensor:
        resonance, damping = logs.clamp(-30, 30).exp()[:, None].chunk(2, -1)
        f = (index / self.unit)[:, None]
        numerator = f**2 if self.form == "drude_lorentz" else resonance**2
        return numerator / torch.complex(resonance**2 - f**2, damping * f)

    def __call__(self, z: Tensor, index: Tensor) -> Tensor:
        count = z.shape[1] // 3
        terms = self._compute_line_shapes(z[:, 1 + count :], index) * z[:, None, 1 : 1 + count]
        return z[:, :1, None] * (1 + terms.sum(-1, keepdim=True))

    def start(self, resonance: Tensor, damping: Tensor, index: Tensor, y: Tensor) -> Tensor:
        """The best parameters with these frequencies (n, count)."""
        logs = (torch.cat([resonance, damping], 1) / abs(self.unit)).clamp_min(1e-9).log()
        shapes = self._compute_line_shapes(logs, index)
        design = torch.view_as_real(torch.cat([shapes[..., :1] * 0 + 1, shapes], 2))
        coefficients = (torch.linalg.pinv(design.mT.flatten(1, 2)) @ as_reals(y)[..., None])[..., 0]
        return torch.cat(
            [coefficients[:, :1], coefficients[:, 1:] / coefficients[:, :1], logs], 1
        ).nan_to_num(0, 0, 0)

    def named(self, z: Tensor) -> dict[str, Tensor]:
        count = z.shape[1] // 3
        names = [
            f"{name}{k + 1}" for name in ("strength", "resonance", "damping") for k in range(count)
        ]
        values = torch.cat([z[:, : 1 + count], abs(self.unit) * z[:, 1 + count :].exp()], 1)
        return dict(zip(["background", *names], values.mT, strict=True))


@dataclass(frozen=True)
class OwnLink(Representation):
    """`function(index, parameters)` of one run. It works on the parameters over their `scale`."""

    kind = "own"
    function: Callable[[Tensor, Tensor], Tensor]
    scale: Tensor
    names: Sequence[str]

    def __call__(self, z: Tensor, index: Tensor) -> Tensor:
        try:
            values = torch.vmap(self.function, (None, 0))(index, z * self.scale)
            return values.unflatten(1, (len(index), -1)).flatten(2)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The link failed: {error} It must map the index (F,) and one run's parameters to "
                "a response (F, …), with torch operations and no branch on a value."
            ) from error

    def named(self, z: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, (z * self.scale).mT, strict=True))
