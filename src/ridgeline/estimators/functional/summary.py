"""The representations that a fit of curves or spectra selected, and its suspect runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch
from torch import Tensor

from ridgeline.core.arrays import Columns, varies
from ridgeline.core.errors import format_items
from ridgeline.inference.summary import POOR_ERROR
from ridgeline.representations.base import squares
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.curves import Curves
from ridgeline.representations.features import Features
from ridgeline.representations.mixture import rms

_SUSPECT_THRESHOLD = 8  # times the median run's error


@dataclass(frozen=True)
class Summary:
    """Errors are leave-one-out RMS, in the response's units; `spread` is that about the mean run.

    They are biased low, since the representations and kernels saw every run: `validate` does
    not. `failed_runs` had no values. `unfit_runs` do not follow the circuit or formula; they are
    removed, as `outliers` are, only with `keep_outliers=False`.
    `suspect_runs` were kept, though the others predict them far worse than usual.
    """

    error: float
    spread: float
    errors: dict[str, float]
    weights: dict[str, float]
    constant_inputs: list[str]
    repeated_inputs: list[str]
    jumps: list[tuple[str, float, float]]
    conjugated: bool
    suspect_runs: list[str]
    failed_runs: list[str] = field(default_factory=list)
    unfit_runs: list[str] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)
    appears_conjugated: bool = False

    @property
    def status(self) -> str:
        return "ok" if self.error <= POOR_ERROR * self.spread else "poor"

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame({"error": self.errors, "weight": self.weights})
        return table.rename_axis("representation").sort_values("error")

    def notes(self) -> Iterator[str]:
        if self.status == "poor":
            yield "The fit is poor: it predicts little better than the mean run. Add runs."
        sentences = {
            "These runs have no values, and were left out": self.failed_runs,
            "These runs do not follow the circuit or formula; check them": self.unfit_runs,
            "These outliers were removed from the fit, but not from its test": self.outliers,
            "These runs disagree with the others; check them": self.suspect_runs,
            "These inputs never vary, so other values are refused": self.constant_inputs,
            "These inputs only repeat others, so they cannot vary alone": self.repeated_inputs,
        }
        yield from (f"{text}: {format_items(items)}." for text, items in sentences.items() if items)
        for name, low, high in self.jumps:
            yield f"The response jumps between {name} = {low:.6g} and {high:.6g}."
        if self.appears_conjugated:
            yield (
                "The runs' phase advances as in exp(-jwt), but they are taken as exp(+jwt) and "
                "exported as they are. To conjugate exports, set conjugate=True (data.conjugate)."
            )
        if self.conjugated:
            yield "The runs are in exp(-jwt), and so are the predictions; exports are in exp(+jwt)."

    def __repr__(self) -> str:
        head = f"Leave-one-out error {self.error:.3g}, against a spread of {self.spread:.3g}:"
        return "\n".join(
            [head, self.table().to_string(float_format="{:.3g}".format), *self.notes()]
        )


def summarise(
    curves: Curves,
    inputs: Columns,
    features: Features,
    parts: Sequence[EnsembleComponent],
    misses: Sequence[Tensor],
    weights: Tensor,
) -> Summary:
    def named(chosen: Tensor) -> list[str]:
        return [inputs.names[k] for k in chosen.nonzero()[:, 0].tolist()]

    blend = torch.stack([w * each for w, each in zip(weights, misses, strict=True) if w]).sum(0)
    errors, centred, names = (
        squares(blend),
        curves.y - curves.y.mean(0),
        [part.name for part in parts],
    )
    suspect = (errors > _SUSPECT_THRESHOLD**2 * errors.median()) & (
        errors > 0.1 * squares(centred).maximum(squares(centred).median())
    )
    return Summary(
        error=rms(blend),
        spread=rms(centred),
        errors=dict(zip(names, map(rms, misses), strict=True)),
        weights=dict(zip(names, weights.tolist(), strict=True)),
        constant_inputs=named(~varies(curves.x)),
        repeated_inputs=named(varies(curves.x) & ~features.scaling.kept),
        jumps=[(inputs.names[int(k)], low, high) for k, low, high in features.jumps.tolist()],
        conjugated=any(part.link.conjugated for part in parts),
        suspect_runs=curves.take(suspect).labels,
    )
