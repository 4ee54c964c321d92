"""`DeepKernelGP`: a non-linear map to a few latent variables, where it beats the linear one."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from ridgeline.core.arrays import Array, Data, convert_to_input_type
from ridgeline.core.errors import FitError, InputError
from ridgeline.core.model_file import add_key_prefix
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.inference.directions import find_directions, slopes_of
from ridgeline.inference.feature_training import (
    OptimizerFactory,
    TrainedNetwork,
    TrainingConfig,
    train_features,
)
from ridgeline.inference.initialization import screening
from ridgeline.inference.model_selection import Output
from ridgeline.inference.search import search
from ridgeline.kernels.base_kernels import DefaultLink
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.models.feature_map import (
    FeatureMapPosterior,
    PolynomialRBFFeatureMap,
    compute_features,
    frozen,
)
from ridgeline.models.refinement import Evaluation, LatentProcess, compute_rms_error

_MAX_ERROR_RATIO, _MIN_RUNS, _MAX_MAPPED_INPUTS, _MAX_AXES, _MAX_TRAINING_RUNS = (
    0.7,
    40,
    24,
    10,
    600,
)


class _NetworkEvaluation(NamedTuple):
    lifted: FeatureMapPosterior
    error: Tensor
    misses: Tensor


def _evaluate_network(
    base: StackedEnsemble,
    network: torch.nn.Module,
    dim: int | None,
    seed: int,
    is_held_out: Tensor | None = None,
) -> _NetworkEvaluation:
    """A network that was trained is judged only on the runs that `is_held_out` marks."""
    network = frozen(network, base.x)
    values = compute_features(network, base.x)
    if not values.isfinite().all():
        raise FitError("The network's outputs are not finite.")
    std, centre = torch.std_mean(values, 0)
    scale = torch.where(std > 1e-12 * centre.abs(), 1 / std, 0)
    x = (values - centre) * scale
    (stack,) = search(x, [base.y], base.link, dim, None)
    error, loo_residuals = compute_rms_error(stack.warp, stack.residuals), stack.residuals
    if is_held_out is not None:
        held_out_error = (
            compute_rms_error(stack.warp, stack.residuals * is_held_out)
            / is_held_out.double().mean().sqrt()
        )
        stack = stack._replace(
            variance_scale=stack.variance_scale * (held_out_error / error).clamp_min(1) ** 2
        )
        error, loo_residuals = held_out_error, loo_residuals * (held_out_error / error).clamp_min(1)
    ensemble = StackedEnsemble.of(x, base.y, stack, base.link)
    state = add_key_prefix(network.state_dict(), "network.") | add_key_prefix(
        ensemble.state(), "blend."
    )
    state |= {"centre": centre, "scale": scale, "example": x[:3], "error": error}
    state["own"] = torch.tensor(not isinstance(network, PolynomialRBFFeatureMap), device=x.device)
    state["projection"] = find_directions(ensemble, stack, dim, seed).projection
    return _NetworkEvaluation(FeatureMapPosterior(base, state, network), error, loo_residuals)


def _compute_gradient_outer_product[E: Evaluation](process: LatentProcess[E]) -> Tensor:
    """The mean outer product of the surrogate's gradients."""
    gradients = slopes_of(process)
    return gradients.mT @ gradients / gradients.square().sum().clamp_min(1e-300)


class DeepKernelGP(SubspaceSurrogate):
    """`SubspaceGP` on non-linear features of the inputs, if they cut its held-out error by 30%.

    The default features are smooth functions of single inputs, or of learned combinations of them.
    `nonlinear` says whether features are used. `transform`, `active_dim`, `modules` and
    `feature_map` describe the model that predicts; `projection` describes the linear fit.

    Args:
        network: Your own `torch.nn.Module`, from the standardised inputs that vary `(n, D)` to
            features `(n, k)`. It is always used, and trains jointly with a kernel's
            hyperparameters.
        optimizer: "adam", "adamw", "rmsprop" or a torch optimiser class.
        learning_rate: The initial learning rate.
        steps: The number of optimiser steps.
        active_dim, kernel, keep_outliers, seed, device: As for `SubspaceSurrogate`.
    """

    kind = "deep_kernel_gp"
    default_link = DefaultLink

    def __init__(
        self,
        *,
        network: torch.nn.Module | None = None,
        optimizer: str | OptimizerFactory = "adam",
        learning_rate: float = 0.03,
        steps: int = 400,
        active_dim: int | None = None,
        kernel: gpytorch.kernels.Kernel | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(
            active_dim=active_dim,
            kernel=kernel,
            keep_outliers=keep_outliers,
            seed=seed,
            device=device,
        )
        self.network = network
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.steps = steps

    @property
    def feature_map(self) -> Callable[[Data], Tensor] | list[Callable[[Data], Tensor]]:
        """The function from inputs `(n, D)` to the features `(n, k)` that `modules` take."""

        def compute(output: Output, x: Data) -> Tensor:
            (inputs,) = self._convert_inputs(x, len(x) or 1)
            if isinstance(output.refined, FeatureMapPosterior):
                return output.refined.features(output.scaling(inputs))
            return output.scaling(inputs)

        self.require_fit()
        return self._unwrap_single_output([partial(compute, output) for output in self._fitted])

    def _get_predicting_parts(self, output: Output) -> tuple[StackedEnsemble, int]:
        if isinstance(output.refined, FeatureMapPosterior):
            return output.refined.inner, output.refined.state["projection"].shape[1]
        return super()._get_predicting_parts(output)

    def _get_requested_dim(self) -> int | None:
        TrainingConfig(self.optimizer, self.learning_rate, self.steps)  # refuses invalid settings
        if not isinstance(self.network, torch.nn.Module | None):
            raise InputError(f"network must be a torch.nn.Module; got {self.network!r}.")
        return super()._get_requested_dim()

    @property
    def nonlinear(self) -> bool | list[bool]:
        """Whether the model uses non-linear features; a list for several outputs."""
        self.require_fit()
        return self._unwrap_single_output([output.refined is not None for output in self._fitted])

    def transform(self, x: Data) -> Array | list[Array]:
        """Compute the active variables `(n, d)` of `x` `(n, D)`, or of its features if used."""

        def compute_latents(chunk: Tensor) -> list[Tensor]:
            return [
                out.refined.latents(out.scaling(chunk))
                if isinstance(out.refined, FeatureMapPosterior)
                else out.scaling(chunk) @ out.directions.projection
                for out in self._fitted
            ]

        self.require_fit()
        return self._unwrap_single_output(
            [
                convert_to_input_type(z, x)
                for z in self.map_chunks(compute_latents, x, self._chunk_rows())
            ]
        )

    def _refine_output(
        self,
        output: Output,
        x: Tensor,
        y: Tensor,
        gradients: Tensor | None,
        callback: Callback | None,
    ) -> Output:
        base = output.blend
        x, generator = base.x, create_generator(self.seed)
        if len(x) < _MIN_RUNS and self.network is None:
            return output
        error = output.directions.full_error * base.y.std(correction=0)
        floor = 0.003 * base.y.std()
        is_held_out = torch.arange(len(x), device=x.device) % 5 == 2
        rows = (~is_held_out).nonzero()[:: 1 + len(x) // _MAX_TRAINING_RUNS, 0]

        config, step_counter = (
            TrainingConfig(self.optimizer, self.learning_rate, self.steps),
            count(1),
        )

        def observe(loss: float, traces: dict[str, float]) -> None:
            assert callback is not None
            callback(
                Progress("feature network", loss, min(1, next(step_counter) / config.steps), traces)
            )

        def train(network: torch.nn.Module, head: Tensor) -> TrainedNetwork:
            targets = base.warp.targets[rows]
            return train_features(network, x[rows], targets, head, config, callback and observe)

        def try_network(network: torch.nn.Module, trained: bool = False) -> None:
            nonlocal error, output
            evaluation = _evaluate_network(
                base,
                network,
                self._get_requested_dim(),
                self.seed,
                is_held_out if trained else None,
            )
            if callback is not None:
                callback(
                    Progress("non-linear features", float(evaluation.error / base.y.std()), 0.9)
                )
            if evaluation.error < _MAX_ERROR_RATIO * error or self.network is not None:
                error = evaluation.error
                output = output._replace(refined=evaluation.lifted, misses=evaluation.misses)

        if self.network is not None:
            width = compute_features(frozen(self.network, x), x[:2]).shape[1]
            head = sample_standard_normal(generator, x, width, 2) / (width - x.shape[1]) ** 0.5
            head[: x.shape[1]] *= 0.1
            linear_error = error
            try_network(train(self.network, head).network, True)
            if _MAX_ERROR_RATIO * error > max(linear_error, floor):
                warnings.warn(
                    f"The held-out error with network is {error:.3g}, and without it "
                    f"{linear_error:.3g}. The network is used; omit it for the better model.",
                    stacklevel=2,
                )
            return output

        identity, no_centres = x.new_ones(x.shape[1]).diag(), x.new_zeros(0)
        scores = _compute_gradient_outer_product(base).diagonal() + screening(
            x, base.warp.targets
        ).softmax(0)
        if error > floor:
            try_network(
                PolynomialRBFFeatureMap(
                    identity[:, scores.argsort(descending=True)[:_MAX_MAPPED_INPUTS]], no_centres
                )
            )
        if error > floor:
            fractions = _compute_gradient_outer_product(output.process).diagonal()
            is_selected = (fractions > 0.01 * fractions.max()) & (
                fractions >= fractions.topk(min(12, len(fractions))).values[-1]
            )
            try_network(
                PolynomialRBFFeatureMap(identity[:, is_selected], x.new_tensor([-2, -1, 0, 1, 2]))
            )
        if error > 10 * floor and len(x) >= 3 * _MIN_RUNS and x.shape[1] > 2:
            eigenvalues, axes = torch.linalg.eigh(_compute_gradient_outer_product(output.process))
            axis_count = min(_MAX_AXES, x.shape[1])
            feature_map, fits = PolynomialRBFFeatureMap(axes[:, -axis_count:], no_centres), []
            for even in (True, False):
                head = 0.02 * sample_standard_normal(generator, x, x.shape[1] + 2 * axis_count, 1)
                fractions = (eigenvalues[-axis_count:] / eigenvalues[-1]).sqrt()
                if even:
                    head[x.shape[1] : -axis_count, 0] = 0.3 * fractions
                else:
                    head[: x.shape[1], 0] += axes[:, -1]
                fits.append(train(feature_map, head))
            try_network(min(fits, key=lambda fit: fit.loss).network, True)
        return output
