"""Surrogates for curves and spectra whose leading latents get a scalar surrogate each."""

from collections.abc import Iterator
from dataclasses import replace

from ridgeline.core.errors import InputError, format_items
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.estimators.bayesian import BayesianSubspaceGP
from ridgeline.estimators.deep_kernel import DeepKernelGP
from ridgeline.estimators.functional.base import FitState, FunctionalSurrogate
from ridgeline.estimators.subspace import SubspaceGP
from ridgeline.representations.base import Spline
from ridgeline.representations.bases import FEW_RUNS
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.mixture import rms
from ridgeline.representations.regression import Regression

_MANY_INPUTS, _MAX_LEADING_LATENTS = 8, 4
REGRESSORS: dict[str, type[SubspaceSurrogate]] = {
    "subspace": SubspaceGP,
    "deep_kernel": DeepKernelGP,
    "bayesian": BayesianSubspaceGP,
}


class RegressedSurrogate(FunctionalSurrogate):
    """`regressor` names the scalar surrogate, which is one candidate for the ensemble.

    By default it is "subspace", and is tried only where there are many inputs.
    """

    def __init__(
        self,
        *,
        regressor: str | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(keep_outliers=keep_outliers, seed=seed, device=device)
        self.regressor = regressor

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.regressor not in (None, *REGRESSORS):
            raise InputError(
                f"regressor is {self.regressor!r}; use one of {format_items(REGRESSORS)}."
            )

    def _create_regressor(self, state: FitState) -> SubspaceSurrogate:
        return REGRESSORS[self.regressor or "subspace"](
            keep_outliers=True, seed=self.seed, device=str(state.x.device)
        )

    def _refit_on_subspaces(self, state: FitState) -> Iterator[EnsembleComponent]:
        """The best part of each kind again, with its leading latents on learned subspaces."""
        if (state.x.shape[1] < _MANY_INPUTS and self.regressor is None) or len(state.x) < FEW_RUNS:
            return
        ranked = sorted(
            zip(map(rms, state.misses), state.parts, strict=True), key=lambda pair: -pair[0]
        )
        kinds = {
            isinstance(part.link, Spline): part
            for error, part in ranked
            if error <= 3 * ranked[-1][0]
        }
        for part in kinds.values():
            process = part.regression.rest
            cumulative_errors = (process.held_out()[0] - process.y.mT).square().sum(1).cumsum(0)
            count = min(
                _MAX_LEADING_LATENTS,
                len(cumulative_errors) - 1,
                1 + int((cumulative_errors < 0.98 * cumulative_errors[-1]).sum()),
            )
            if count and process.y[:, :count].std(0).all():
                regression = Regression.on_subspaces(
                    state.x, process.y, count, self._create_regressor(state)
                )
                yield replace(
                    part, name=f"{part.name}, on learned subspaces", regression=regression
                )
