"""Stage II: Gaussian processes from the inputs to one representation's latent variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ridgeline.core.model_file import add_key_prefix, extract_prefixed_tensors
from ridgeline.inference.model_selection import Output
from ridgeline.kernels.base_kernels import DefaultLink
from ridgeline.models.batched_means import BatchedMeans
from ridgeline.models.function_samples import FunctionSamples
from ridgeline.models.grouped_gp import GroupedGP
from ridgeline.numerics.gaussian import definite_cholesky
from ridgeline.representations.axes import group_sizes

if TYPE_CHECKING:
    from ridgeline.estimators.base import SubspaceSurrogate

_ACTIVE_WEIGHT = 3.0


def _append_active_variables(outputs: Sequence[Output], x: Tensor) -> Tensor:
    active = [out.scaling(x) @ out.directions.projection[:, :2] for out in outputs]
    return torch.cat([x, *(_ACTIVE_WEIGHT * each for each in active)], 1)


class Regression:
    """The `leading` latents each learn a subspace, and the `rest` get their active variables too.

    Values are (U, m), and a leading one is on its own warped scale until `unwarped`.
    """

    def __init__(
        self, rest: GroupedGP, leading: Sequence[Output] = (), misses: Tensor | None = None
    ) -> None:
        self.rest, self.leading = rest, list(leading)
        self._means = BatchedMeans(
            leading, rest.x[:, : len(leading[0].scaling.kept) if leading else 0]
        )
        self._misses = rest.y.mT[:0] if misses is None else misses

    @classmethod
    def on_subspaces(
        cls, x: Tensor, latents: Tensor, count: int, regressor: SubspaceSurrogate
    ) -> Regression:
        y, rest = latents[:, :count], latents[:, count:]
        leading, loo_residuals = regressor.fit(x, y)._fitted, torch.zeros_like(y.mT)  # noqa: SLF001
        for row, output in zip(loo_residuals, leading, strict=True):
            assert output.misses is not None
            row[output.rows] = output.misses
        process = GroupedGP.fit(
            _append_active_variables(leading, x), rest, group_sizes(rest.shape[1], 2)
        )
        return cls(process, leading, loo_residuals)

    def __len__(self) -> int:
        return len(self.leading) + self.rest.y.shape[1]

    def unwarped(self, latents: Tensor) -> Tensor:
        """For latents (B, U)."""
        values = [out.process.warp.decode(latents[:, [k]]) for k, out in enumerate(self.leading)]
        return torch.cat([*values, latents[:, len(values) :]], 1)

    def mean(self, x: Tensor) -> Tensor:
        rest = self.rest.mean(_append_active_variables(self.leading, x))
        return torch.cat([self._means(x), rest]) if self.leading else rest

    def _stack_moments(
        self, leading_parts: list[tuple[Tensor, Tensor]], rest: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        first, second = (
            torch.cat([*(pair[k][None] for pair in leading_parts), rest[k]]) for k in (0, 1)
        )
        return first, second

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [(out.process, out.process.at(out.scaling(x))) for out in self.leading]
        leading_parts = [
            (evaluation.mean, process.variance(evaluation) + process.noise_variance)
            for process, evaluation in pairs
        ]
        return self._stack_moments(
            leading_parts, self.rest.marginals(_append_active_variables(self.leading, x))
        )

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [(out.process, out.process.at(out.scaling(x))) for out in self.leading]
        leading_parts = [
            (evaluation.mean, definite_cholesky(process.covariance(evaluation, evaluation)))
            for process, evaluation in pairs
        ]
        return self._stack_moments(
            leading_parts, self.rest.joint(_append_active_variables(self.leading, x))
        )

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        left = _append_active_variables(self.leading, a)
        rest = self.rest.covariance(
            left, left if b is a else _append_active_variables(self.leading, b)
        )
        return torch.cat([*(out.covariance(a, b)[None] for out in self.leading), rest])

    def targets(self) -> Tensor:
        """The runs' own latents."""
        blank = self.rest.y.new_zeros(len(self.rest.y))
        leading_parts = [
            blank.index_copy(0, out.rows, out.process.warp.targets)[None] for out in self.leading
        ]
        return torch.cat([*leading_parts, self.rest.y.mT])

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of each run, from the others."""
        pairs = zip(self.targets(), self._misses, strict=False)
        leading_parts = [
            (values - residuals, residuals.square().mean().expand_as(residuals))
            for values, residuals in pairs
        ]
        return self._stack_moments(leading_parts, self.rest.held_out())

    def deviations(self, count: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """As `GroupedGP.deviations`."""
        samples = [(out, FunctionSamples(out.process, count, generator)) for out in self.leading]
        rest = self.rest.deviations(count, generator)

        def evaluate(x: Tensor) -> Tensor:
            leading_parts = [
                (sample(out.scaling(x)).mT - out.process.mean(out.scaling(x)))[:, None]
                for out, sample in samples
            ]
            return torch.cat([*leading_parts, rest(_append_active_variables(self.leading, x))], 1)

        return evaluate

    def state(self) -> dict[str, Tensor]:
        sizes = torch.tensor(self.rest.sizes, device="cpu")
        state = {
            "latents": self.rest.y,
            "sizes": sizes,
            "logs": self.rest.logs,
            "misses": self._misses,
        }
        for k, output in enumerate(self.leading):
            y = self._misses.new_zeros(len(self.rest.y)).index_copy(0, output.rows, output.blend.y)
            state |= add_key_prefix(output.state() | {"y": y}, f"leading{k}.")
        return state

    @classmethod
    def restore(cls, x: Tensor, state: Mapping[str, Tensor]) -> Regression:
        parts = [
            extract_prefixed_tensors(state, f"leading{k}.") for k in range(len(state["misses"]))
        ]
        leading = [Output.restore(x, part["y"], part, DefaultLink()) for part in parts]
        rest = GroupedGP(
            _append_active_variables(leading, x),
            state["latents"],
            state["sizes"].tolist(),
            state["logs"],
        )
        return cls(rest, leading, state["misses"])
