"""One representation of the response with its regression: a member of an ensemble."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TypedDict

import torch
from torch import Tensor

from ridgeline.core.model_file import add_key_prefix, extract_prefixed_tensors
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.representations.axes import Axes
from ridgeline.representations.base import Representation, Spline
from ridgeline.representations.ladders import Coupled, Tapped
from ridgeline.representations.oscillators import Oscillators, OwnLink
from ridgeline.representations.regression import Regression

_REPRESENTATIONS: dict[str, Callable[..., Representation]] = {
    link.kind: link for link in (Spline, Tapped, Coupled, Oscillators, OwnLink)
}
PAIRS = 32


class ComponentSettings(TypedDict):
    """The part of an `EnsembleComponent` that a model file stores as JSON."""

    name: str
    kind: str
    link: dict[str, object]  # the representation's fields that are not tensors


@dataclass(frozen=True)
class EnsembleComponent:
    name: str
    link: Representation
    axes: Axes
    regression: Regression

    def parameters(self, latents: Tensor) -> Tensor:
        return self.axes.parameters(self.regression.unwarped(latents))

    def decode(self, latents: Tensor, index: Tensor) -> Tensor:
        """Responses (B, F, E) for latents (B, U)."""
        return self.link.expanded(self.axes, self.regression.unwarped(latents), index)

    def scores(self, entries: int, place: int) -> Tensor:
        """Fixed standard normal draws (2·PAIRS, U), in antithetic pairs and of exact variance.

        Values on a grid get the same ones at every index, so that no band pinches between two.
        """
        size = len(self.regression)
        independent_count = min(size, entries) if self.axes.forward is None else size
        draws = sample_standard_normal(
            create_generator(place), self.axes.origin, PAIRS, independent_count
        )
        draws[:, :PAIRS] = torch.linalg.qr(draws[:, :PAIRS]).Q
        draws = (draws * PAIRS**0.5 / draws.norm(dim=0)).repeat(1, -(-size // independent_count))[
            :, :size
        ]
        return torch.cat([draws, -draws])

    def stored(self) -> tuple[ComponentSettings, dict[str, Tensor]]:
        values = {
            f.name: getattr(self.link, f.name) for f in fields(self.link) if f.name != "function"
        }
        tensors = {name: values.pop(name) for name in list(values) if torch.is_tensor(values[name])}
        axes = {name: each for name, each in self.axes._asdict().items() if each is not None}
        state = add_key_prefix(tensors, "link.") | add_key_prefix(axes, "axes.")
        return {"name": self.name, "kind": self.link.kind, "link": values}, state | add_key_prefix(
            self.regression.state(), "regression."
        )

    @classmethod
    def restore(
        cls,
        x: Tensor,
        settings: ComponentSettings,
        state: Mapping[str, Tensor],
        function: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> "EnsembleComponent":
        extra_fields = {"function": function} if settings["kind"] == OwnLink.kind else {}
        link = _REPRESENTATIONS[settings["kind"]](
            **settings["link"], **extract_prefixed_tensors(state, "link."), **extra_fields
        )
        regression = Regression.restore(x, extract_prefixed_tensors(state, "regression."))
        return cls(
            settings["name"], link, Axes(**extract_prefixed_tensors(state, "axes.")), regression
        )
