"""One output's runs, ensemble and directions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ridgeline.core.arrays import varies
from ridgeline.core.model_file import add_key_prefix, extract_prefixed_tensors
from ridgeline.core.progress import Callback, part_of
from ridgeline.core.randomness import create_generator
from ridgeline.inference.directions import Directions, find_directions, no_directions
from ridgeline.inference.stacking import StackingResult
from ridgeline.inference.summary import POOR_ERROR, OutputSummary
from ridgeline.kernels.base_kernels import Link
from ridgeline.models.derivative_gp import DerivativeGPPosterior
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.models.feature_map import FeatureMapPosterior
from ridgeline.models.refinement import LatentProcess
from ridgeline.models.sparse import SparsePosterior
from ridgeline.transforms.input import Scaling

_SUBSET = 1000
_REFINEMENTS = DerivativeGPPosterior, FeatureMapPosterior, SparsePosterior


@dataclass(frozen=True)
class ModelSelectionResult:
    """What a search made of one output, for standardised inputs.

    The directions are derived from the ensemble, unless the search fixes their `subspace` (D, d)
    or has `gradients` (n, D) to rank them by. `selection` has the tensors that explain its choice.
    """

    stack: StackingResult
    subspace: Tensor | None = None
    gradients: Tensor | None = None
    selection: dict[str, Tensor] = field(default_factory=dict)


Search = Callable[
    [Tensor, Tensor, Tensor | None, Link, Callback | None], list[ModelSelectionResult]
]


class Output(NamedTuple):
    """`rows` are the runs that the ensemble was fitted on, in its order.

    `misses` are their leave-one-out residuals on the warped scale, which a file does not keep.
    """

    rows: Tensor
    scaling: Scaling
    blend: StackedEnsemble
    directions: Directions
    selection: dict[str, Tensor]
    refined: DerivativeGPPosterior | FeatureMapPosterior | SparsePosterior | None = None
    misses: Tensor | None = None

    @property
    def process(self) -> LatentProcess[Any]:
        """The posterior that predicts: the refinement, or else the ensemble."""
        return self.refined or self.blend

    @property
    def outliers(self) -> Tensor:
        """The runs that were removed as outliers."""
        return self.selection.get("outliers", self.rows[:0])

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Between points in the user's units."""
        evaluation = self.process.at(self.scaling(a))
        return self.process.covariance(
            evaluation, evaluation if b is a else self.process.at(self.scaling(b))
        )

    def state(self) -> dict[str, Tensor]:
        return (
            {"rows": self.rows}
            | add_key_prefix(vars(self.scaling), "scaling.")
            | add_key_prefix(self.blend.state(), "blend.")
            | add_key_prefix(self.directions._asdict(), "directions.")
            | add_key_prefix(self.selection, "selection.")
            | (add_key_prefix(self.refined.state, f"{self.refined.kind}.") if self.refined else {})
        )

    @classmethod
    def restore(
        cls,
        x: Tensor,
        y: Tensor,
        state: Mapping[str, Tensor],
        link: Link,
        network: torch.nn.Module | None = None,
    ) -> "Output":
        rows, scaling = state["rows"], Scaling(**extract_prefixed_tensors(state, "scaling."))
        ensemble = StackedEnsemble(
            scaling(x[rows]), y[rows], extract_prefixed_tensors(state, "blend."), link
        )
        directions = Directions(**extract_prefixed_tensors(state, "directions."))
        parts = {kind: extract_prefixed_tensors(state, f"{kind.kind}.") for kind in _REFINEMENTS}
        refined = [kind(ensemble, part, network) for kind, part in parts.items() if part]
        return cls(
            rows,
            scaling,
            ensemble,
            directions,
            extract_prefixed_tensors(state, "selection."),
            refined[0] if refined else None,
        )

    def summary(self, name: str, y: Tensor) -> OutputSummary:
        def convert_to_array(values: Tensor) -> np.ndarray:
            return values.cpu().numpy().copy()

        directions, ensemble = self.directions, self.blend
        inputs, dim = directions.projection.shape
        refined_state = self.refined.state if self.refined else {}
        error = (
            refined_state["error"] / ensemble.y.std(correction=0)
            if "error" in refined_state
            else directions.full_error
        )
        status: Literal["ok", "poor", "constant"] = "ok" if error < POOR_ERROR else "poor"
        if not ensemble.posteriors:
            status = "constant"
        is_sufficient = (directions.errors <= directions.error_limit) & (
            directions.dims <= max(1, 2 * inputs // 3)
        )
        dims = [posterior.hyper.dim for posterior in ensemble.posteriors]
        return OutputSummary(
            name=name,
            status=status,
            runs=int(refined_state.get("runs", len(self.rows))),
            failed_runs=(~y.isfinite()).nonzero()[:, 0].tolist(),
            outliers=self.outliers.tolist(),
            active_dim=dim,
            low_dimensional=status == "ok" and bool(is_sufficient.any()),
            bend=float(ensemble.bend) if dims else 0.0,
            members=list(zip(dims, ensemble.weights.tolist(), strict=True)),
            error=float(error),
            error_limit=float(directions.error_limit),
            error_by_dim=dict(
                zip(directions.dims.tolist(), directions.errors.tolist(), strict=True)
            ),
            directions=convert_to_array(self.scaling.restored(directions.leading)),
            activity=convert_to_array(directions.activity),
        )


def _group_outputs(x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
    """Outputs that share their failed runs, with the rows of the others.

    The rows are sorted, so that their order in the table does not matter, and exact repeats count
    once, since they would count as perfect predictions of each other.
    """
    patterns, pattern_of = y.isfinite().unique(dim=1, return_inverse=True)
    for index, is_finite in enumerate(patterns.mT):
        columns, rows = (pattern_of == index).nonzero()[:, 0].tolist(), is_finite.nonzero()[:, 0]
        table = torch.cat([y[rows][:, columns], x[rows]], 1).cpu().numpy()
        yield rows[np.unique(table, axis=0, return_index=True)[1]], columns


def _select_subset(rows: Tensor, y: Tensor, seed: int) -> Tensor:
    """At random, and with each output's extremes so that its warp holds for all the runs."""
    sampled = torch.randperm(len(rows), generator=create_generator(seed), device="cpu")[
        :_SUBSET
    ].to(rows)
    return rows[torch.cat([sampled, y.argmin(0), y.argmax(0)]).unique()]


def _build_output(
    rows: Tensor,
    scaling: Scaling,
    x: Tensor,
    y: Tensor,
    result: ModelSelectionResult | None,
    link: Link,
    dim: int | None,
    seed: int,
) -> Output:
    ensemble = StackedEnsemble.of(scaling(x), y, result.stack if result else None, link)
    if result is None:
        return Output(rows, scaling, ensemble, no_directions(ensemble.x), {}, misses=0 * y)
    directions = find_directions(
        ensemble, result.stack, dim, seed, result.subspace, result.gradients
    )
    return Output(
        rows, scaling, ensemble, directions, result.selection, misses=result.stack.residuals
    )


def fit_outputs(
    x: Tensor,
    y: Tensor,
    gradients: Tensor | None,
    link: Link,
    search: Search,
    *,
    dim: int | None,
    seed: int,
    callback: Callback | None,
    most: int | None = None,
) -> list[Output]:
    """Fit each column of `y` (n, P) on the runs where it is finite, or on a subset of them."""
    groups, outputs = list(_group_outputs(x, y)), {}
    for index, (rows, columns) in enumerate(groups):
        scaling = Scaling.of(x[rows])
        if most is not None and len(rows) > most:
            rows = _select_subset(rows, y[rows][:, columns], seed)
        inputs, values = x[rows], y[rows]
        varying = [k for k in columns if varies(values[:, k])]
        scaled_gradients, results_by_column = None, {}
        if gradients is not None:
            scaled_gradients = gradients[rows][:, varying][..., scaling.kept] * scaling.spread
        if varying:
            progress = part_of(callback, index, len(groups))
            results = search(scaling(inputs), values[:, varying], scaled_gradients, link, progress)
            results_by_column = dict(zip(varying, results, strict=True))
        for k in columns:
            outputs[k] = _build_output(
                rows, scaling, inputs, y[rows, k], results_by_column.get(k), link, dim, seed
            )
    return [outputs[k] for k in sorted(outputs)]
