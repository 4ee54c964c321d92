"""The default surrogates for curves and for spectra, and the two-stage model within the second."""

from collections.abc import Iterator

from ridgeline.core.errors import InputError, validate_integer
from ridgeline.estimators.functional.base import FitState
from ridgeline.estimators.functional.regressor import RegressedSurrogate
from ridgeline.representations import bases
from ridgeline.representations.circuits import MAX_ELEMENTS, MAX_ORDER, CircuitSearch, RationalRuns
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.mixture import held_out, rms


class CurveSurrogate(RegressedSurrogate):
    """The default for real curves `(n, T)`.

    It is an ensemble of principal components of the curves, of their logarithm where they are
    positive, and of a few of their values that each get a `SubspaceGP`.

    Args:
        regressor: The scalar surrogate for the leading latents: "subspace", "deep_kernel" or
            "bayesian". None tries "subspace" only where there are many inputs.
        keep_outliers, seed, device: As for `FunctionalSurrogate`.
    """

    kind = "curve"

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        y = state.curves.y
        if y.is_complex():
            raise InputError("These responses are complex. Use ResonanceSurrogate.")
        state.find_jumps()
        yield from bases.component_parts(state.curves, state.x)
        error = state.best[0]
        if (
            len(y) >= bases.FEW_RUNS
            and (state.x.shape[1] > 2 or self.regressor is not None)
            and error > 1e-3 * rms(y - y.mean(0)) > 0
        ):
            yield bases.anchors(
                state.curves, state.x, 0.02 * error**2 * y.numel(), self._create_regressor(state)
            )


class ResonanceSurrogate(RegressedSurrogate):
    """The default for complex spectra, `(n, F)` or `(n, F, P, P)`.

    It is an ensemble of the circuits of `TwoStageSurrogate` and principal components, weighted by
    their leave-one-out errors on the response. `summary` gives the weights.

    Args:
        regressor: The scalar surrogate for the leading latents: "subspace", "deep_kernel" or
            "bayesian". None tries "subspace" only where there are many inputs.
        keep_outliers, seed, device: As for `FunctionalSurrogate`.
    """

    kind = "resonance"
    _needs_index = True

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        runs = RationalRuns(state.curves, state.x)
        is_removed = state.record_unfit_runs(runs.unfit, runs.invalid)
        state.find_jumps()
        yield from bases.component_parts(state.curves, state.x)
        yield from CircuitSearch(runs, ~is_removed, state.curves, state.x, state.best[0]).parts()
        yield from self._refit_on_subspaces(state)


class TwoStageSurrogate(RegressedSurrogate):
    """Vector fitting, then Gaussian processes on the elements of a ladder circuit.

    Every prediction and sample is a stable rational function.

    Args:
        order: The number of resonators, each a pair of real poles. None tries several.
        delay: Whether the ports have a delay. None detects it.
        regressor: The scalar surrogate for the leading latents: "subspace", "deep_kernel" or
            "bayesian". None tries "subspace" only where there are many inputs.
        keep_outliers, seed, device: As for `FunctionalSurrogate`.
    """

    kind = "two_stage"
    _needs_index = True

    def __init__(
        self,
        *,
        order: int | None = None,
        delay: bool | None = None,
        regressor: str | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(regressor=regressor, keep_outliers=keep_outliers, seed=seed, device=device)
        self.order = order
        self.delay = delay

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        max_order = min(MAX_ORDER, max(1, len(state.curves.index) // 3))
        order = (
            None if self.order is None else validate_integer(self.order, "order", maximum=max_order)
        )
        runs = RationalRuns(state.curves, state.x, order or 1, self.delay)
        is_removed = state.record_unfit_runs(runs.unfit, runs.invalid)
        state.find_jumps()
        baseline_error = rms(held_out(bases.components(state.curves, state.x), state.curves))
        yield from CircuitSearch(runs, ~is_removed, state.curves, state.x, baseline_error).parts(
            order
        )
        if not state.parts:
            raise InputError(
                f"A circuit for these runs has over {MAX_ELEMENTS} elements. Narrow the band, take "
                "fewer ports, or use ResonanceSurrogate."
            )
        yield from self._refit_on_subspaces(state)
