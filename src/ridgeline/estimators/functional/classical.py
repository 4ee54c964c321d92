"""The chapter's general models: functional linear, spatial-temporal and quasi-physical."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, format_items, validate_integer, validate_positive
from ridgeline.core.model_file import SerializedModel
from ridgeline.estimators.functional.base import FitState, FunctionalSurrogate
from ridgeline.estimators.functional.regressor import RegressedSurrogate
from ridgeline.rational.layer import vector_fit
from ridgeline.rational.spectra import numbers
from ridgeline.representations import bases
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.oscillators import FORMS, Oscillators, OwnLink
from ridgeline.representations.regression import Regression
from ridgeline.representations.smoothing import Problem, select_subsample_indices, smoothed


class FunctionalLinearModel(FunctionalSurrogate):
    """β₀(f) + xᵀβ(f), with penalised cubic splines for the coefficients.

    Args:
        knots: The number of knots. The default is one to every four points, up to 40.
        penalty: The roughness penalty, for standardised inputs and an index from 0 to 1. None
            selects it by GCV.
        keep_outliers, seed, device: As for `FunctionalSurrogate`.

    Attributes:
        penalty_: The penalty that the fit used.
    """

    kind = "functional_linear"

    def __init__(
        self,
        *,
        knots: int | None = None,
        penalty: float | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(keep_outliers=keep_outliers, seed=seed, device=device)
        self.knots = knots
        self.penalty = penalty

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        knots = (
            None
            if self.knots is None
            else validate_integer(self.knots, "knots", minimum=0, maximum=200)
        )
        penalty = None if self.penalty is None else validate_positive(self.penalty, "penalty")
        part, self.penalty_ = bases.penalised_splines(state.curves, state.x, knots, penalty)
        yield part

    def _options(self) -> dict[str, object]:
        return super()._options() | {"penalty_": self.penalty_}


class SpatialTemporalGP(FunctionalSurrogate):
    """A Gaussian process with its own regression mean and kernel at each index, joined linearly."""

    kind = "spatial_temporal"

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        yield bases.pointwise(state.curves, state.x)


class QuasiPhysicalSurrogate(RegressedSurrogate):
    """A physical formula for the response, with Gaussian processes on its parameters.

    `parameters(x)` gives the parameters at any input.

    Args:
        link: "drude_lorentz", "lorentz", or your own torch function of the index `(F,)` and one
            run's parameters.
        oscillators: The number of oscillators of a built-in `link`.
        start: Approximate parameter values for your own `link`, in a list or by name.
        regressor: The scalar surrogate for the leading latents: "subspace", "deep_kernel" or
            "bayesian". None tries "subspace" only where there are many inputs.
        keep_outliers, seed, device: As for `FunctionalSurrogate`.
    """

    kind = "quasi_physical"
    _needs_index = True

    def __init__(
        self,
        *,
        link: str | Callable[[Tensor, Tensor], Tensor] = "drude_lorentz",
        oscillators: int = 1,
        start: Data = None,
        regressor: str | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(regressor=regressor, keep_outliers=keep_outliers, seed=seed, device=device)
        self.link = link
        self.oscillators = oscillators
        self.start = start

    def _initialize_oscillators(self, hz: Tensor, y: Tensor) -> tuple[Problem, Tensor]:
        if self.start is not None:
            raise InputError(f"start is for your own link; {self.link!r} finds its own.")
        if self.link not in FORMS:
            raise InputError(f"link is {self.link!r}; use {format_items(FORMS)}, or a function.")
        if not y.is_complex() or y.shape[2] > 1:
            raise InputError(
                "Oscillators need one complex value at each frequency, such as a permittivity."
            )
        count = validate_integer(
            self.oscillators, "oscillators", maximum=max(1, min(20, len(hz) // 3))
        )
        fit = vector_fit(hz, y[..., 0], count, real=False, proportional=True, delay=False)
        sign = -1 if fit.outcome.conjugated.double().mean() > 0.5 else 1
        link, poles = (
            Oscillators(str(self.link), sign * float(hz[-1])),
            fit.model.poles / (2 * math.pi),
        )
        resonance, order = poles.abs().nan_to_num(float(hz[-1])).sort(1)
        return Problem(link, hz, y), link.start(
            resonance, -2 * poles.real.gather(1, order).nan_to_num(), hz, y
        )

    def _initialize_custom_link(
        self, function: Callable[[Tensor, Tensor], Tensor], index: Tensor, y: Tensor
    ) -> tuple[Problem, Tensor]:
        if self.oscillators != 1:
            raise InputError("oscillators is for the built-in links, and not for your own.")
        is_named = isinstance(self.start, Mapping)
        values = list(self.start.values()) if is_named else self.start
        if values is None or np.ndim(values) != 1 or not np.isfinite(values).all():
            raise InputError("Your own link needs start: a rough value for each of its parameters.")
        start = numbers(np.asarray(values, float), "start", real=True).to(index)
        names = (
            [str(name) for name in self.start] if is_named else [f"p{k}" for k in range(len(start))]
        )
        link = OwnLink(function, torch.where(start == 0, 1, start.abs()), names)
        z = (start / link.scale).repeat(len(y), 1)
        example = link(z[:1], index)
        if (
            example.shape[1:] != y.shape[1:]
            or example.is_complex() != y.is_complex()
            or not example.isfinite().all()
        ):
            raise InputError(
                "At start, the link must give finite values of the runs' shape, complex "
                "if they are."
            )
        return Problem(link, index, y), z

    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        indices = select_subsample_indices(state.curves.y, 400)
        subsample = state.curves.index[indices], state.curves.y[:, indices]
        problem, z = (
            self._initialize_custom_link(self.link, *subsample)
            if callable(self.link)
            else self._initialize_oscillators(*subsample)
        )
        z, loss = _fit_from_neighbours(problem, state.x, z)
        spread = (problem.y - problem.y.mean(0)).abs().square().sum((1, 2)).mean()
        unfit = ~(loss <= (100 * loss.median()).maximum(0.04 * spread))
        is_kept = ~state.record_unfit_runs(unfit)
        result = smoothed(problem._replace(y=problem.y[is_kept]), state.x, z[is_kept])
        name = "your link" if callable(self.link) else f"{self.oscillators} × {self.link}"
        yield EnsembleComponent(name, problem.link, result.axes, Regression(result.process))
        yield from self._refit_on_subspaces(state)

    def _options(self) -> dict[str, object]:
        options = super()._options() | {"link": None if callable(self.link) else self.link}
        if isinstance(self.start, Mapping):
            options["start"] = {str(name): float(value) for name, value in self.start.items()}
        return options

    def serialize(self) -> SerializedModel:
        """Serialise the model, with one prediction against which `restore` checks the `link`."""
        stored = super().serialize()
        stored.tensors["example"] = self.estimate(self.training_inputs[:1])
        return stored

    @classmethod
    def restore(
        cls,
        stored: SerializedModel,
        *,
        device: str,
        link: Callable[[Tensor, Tensor], Tensor] | None = None,
        **_: object,
    ) -> Self:
        """Restore the model that `save` stored.

        Raises:
            InputError: If it was fitted with your own `link`, and that is missing or differs.
        """
        if stored.settings["options"]["link"] is not None:
            return super().restore(stored, device=device)
        if not callable(link):
            raise InputError(
                "This model has your own link, and files hold no code. Give load(path, link=...)."
            )
        model, example = (
            super().restore(stored, device=device, link=link),
            stored.tensors["example"],
        )
        actual = model.estimate(model.training_inputs[:1]).cpu()
        if actual.shape != example.shape or not (actual - example).norm() <= 1e-5 * example.norm():
            raise InputError("This link is not the one that the model was fitted with.")
        return model.set_params(link=link)


def _fit_from_neighbours(problem: Problem, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Fit each run, and again from its neighbours' fits for as long as that helps any."""
    no_penalty = torch.zeros_like(z[0])
    z, loss = problem.fitted(z, z, no_penalty, 60)
    nearest = torch.cdist(x, x).topk(min(5, len(x)), largest=False).indices
    for _ in range(20):
        best = nearest.gather(1, loss[nearest].argmin(1, keepdim=True))[:, 0]
        if not (rows := loss > 2 * loss[best]).any():
            break
        refitted, refitted_loss = problem._replace(y=problem.y[rows]).fitted(
            z[best[rows]], z[rows], no_penalty, 30
        )
        if not (is_better := refitted_loss < 0.8 * loss[rows]).any():
            break
        rows = rows.nonzero()[is_better, 0]
        z[rows], loss[rows] = refitted[is_better], refitted_loss[is_better]
    return z, loss
