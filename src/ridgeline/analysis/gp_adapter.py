"""A fitted GPyTorch or BoTorch model behind the `Surrogate` interface."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from ridgeline.analysis.wrapped import WrappedModel, build_columns
from ridgeline.core.arrays import Array, Data, convert_to_input_type
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.randomness import create_generator
from ridgeline.models.function_samples import FunctionSamples
from ridgeline.numerics.gaussian import definite_cholesky
from ridgeline.transforms.input import Scaling

_CHUNK_ROW_COUNT, _MAX_JOINT_POINTS = 256, 10_000


class _Evaluation(NamedTuple):
    inputs: Tensor
    mean: Tensor
    variance: Tensor


class _Output:
    """The posterior of one output: that of a BoTorch or GPyTorch model of one output.

    `x`, `at`, `variance` and `covariance` take standardised points, as `FunctionSamples` does.
    """

    def __init__(self, model: gpytorch.models.GP, runs: Tensor) -> None:
        self._model, self._example = model, runs[:1]
        self.scaling = Scaling.of(runs)
        self.x = self.scaling(runs)

    def compute_posterior(
        self, inputs: Tensor, *, observation_noise: bool = False
    ) -> gpytorch.distributions.MultivariateNormal:
        """Compute the exact Gaussian at `inputs`, of shape `(n, D)`."""
        settings = gpytorch.settings
        with settings.fast_computations(False, False, False), settings.debug(False):
            if not hasattr(self._model, "posterior"):
                posterior, likelihood = self._model(inputs), self._model.likelihood
                if not observation_noise:
                    return posterior
                # A new run of a model with fixed noise for each run has their mean.
                is_fixed = isinstance(likelihood, gpytorch.likelihoods.FixedNoiseGaussianLikelihood)
                options = (
                    {"noise": likelihood.noise_covar.noise.mean().expand(len(inputs))}
                    if is_fixed
                    else {}
                )
                return likelihood(posterior, **options)
            posterior = self._model.posterior(inputs, observation_noise=observation_noise)
            return getattr(posterior, "distribution", posterior)

    def compute_covariance(self, left: Tensor, right: Tensor) -> Tensor:
        inputs = left if right is left else torch.cat([left, right])
        with gpytorch.settings.fast_computations(False, False, False):
            matrix = self.compute_posterior(inputs).covariance_matrix
        return matrix if right is left else matrix[: len(left), len(left) :]

    def compute_moments(self, inputs: Tensor, *, observation_noise: bool) -> tuple[Tensor, Tensor]:
        with gpytorch.settings.fast_computations(False, False, False):
            posterior = self.compute_posterior(inputs, observation_noise=observation_noise)
            # Not `variance`, which GPyTorch floors at 1e-10 whatever the output's unit.
            return posterior.mean, posterior.lazy_covariance_matrix.diagonal().clamp_min(1e-300)

    def at(self, points: Tensor) -> _Evaluation:
        inputs = self._example.repeat(len(points), 1)
        inputs[:, self.scaling.kept] = points * self.scaling.spread + self.scaling.centre
        return _Evaluation(inputs, *self.compute_moments(inputs, observation_noise=False))

    def variance(self, evaluation: _Evaluation) -> Tensor:
        return evaluation.variance

    def covariance(self, left: _Evaluation, right: _Evaluation) -> Tensor:
        return self.compute_covariance(left.inputs, right.inputs)


def _read_runs(model: gpytorch.models.GP) -> tuple[Tensor, Tensor]:
    """Read the inputs `(n, D)` and outputs `(n, P)` of a model in training mode, untransformed."""
    if not getattr(model, "train_inputs", None) or len(model.train_inputs) != 1:
        raise InputError(
            f"{type(model).__name__} is not an exact GP with one tensor of training inputs."
        )
    inputs, targets = model.train_inputs[0], model.train_targets
    output_count = getattr(model, "num_outputs", 1)
    if targets.shape[:-1] != ((output_count,) if output_count > 1 else ()):
        raise InputError(
            f"{type(model).__name__} has training targets of shape {tuple(targets.shape)}; a "
            "wrapped model must have independent outputs and no other batch dimension."
        )
    targets = targets.reshape(output_count, -1).mT
    if hasattr(model, "outcome_transform"):
        targets = model.outcome_transform.untransform(targets)[0]
    return inputs[0] if output_count > 1 else inputs, targets


class GPAdapter(WrappedModel):
    """See `wrap_model`."""

    def __init__(self, model: gpytorch.models.GP, inputs: Sequence[str] | None) -> None:
        # In training mode a model drops its caches, and BoTorch restores its raw inputs.
        was_training = model.training
        copied = copy.deepcopy(model.train()).double().requires_grad_(False)
        model.train(was_training)
        self._outputs, self._runs = list[_Output](), list[tuple[Tensor, Tensor]]()
        for member in getattr(copied, "models", [copied]):
            runs, targets = (each.detach().double() for each in _read_runs(member))
            for column, values in enumerate(targets.mT):
                single = member.subset_output([column]) if targets.shape[1] > 1 else member
                self._outputs.append(_Output(single.eval().requires_grad_(False), runs))
                self._runs.append((runs, values))
        runs = self.training_inputs
        for output in self._outputs:
            posterior = output.compute_posterior(runs[:2])
            if (
                type(posterior) is not gpytorch.distributions.MultivariateNormal
                or posterior.batch_shape
            ):
                raise InputError(
                    f"The posterior of {type(model).__name__} is a {type(posterior).__name__}; a "
                    "wrapped model needs one Gaussian for each output, as Standardize gives."
                )
        self.inputs_, self.device_ = build_columns(inputs, runs.shape[1], "x"), runs.device
        self.outputs_ = build_columns(None, len(self._outputs), "y")

    @property
    def training_inputs(self) -> Tensor:
        first = self._runs[0][0]
        return torch.cat([first, *(runs for runs, _ in self._runs if not runs.equal(first))])

    def latent(self, x: Data) -> MultivariateNormal:
        points, *more = self._convert_inputs(x, _MAX_JOINT_POINTS)
        if more:
            raise InputError(f"A joint distribution takes at most {_MAX_JOINT_POINTS:,} points.")
        factors = [*map(definite_cholesky, self.compute_latent_covariance(points, points))]
        return MultivariateNormal(self.compute_latent_mean(points), scale_tril=torch.stack(factors))

    def sample(self, n: int, *, seed: int | None = None) -> Callable[[Data], Array]:
        n, generator = validate_integer(n, "The number of samples"), create_generator(seed or 0)
        samples = [(each.scaling, FunctionSamples(each, n, generator)) for each in self._outputs]

        def evaluate(chunk: Tensor) -> list[Tensor]:
            latent = torch.stack([draw(scaling(chunk)).mT for scaling, draw in samples], 1)
            return [self.decode(latent).transpose(0, 1)]

        return lambda x: convert_to_input_type(
            self.map_chunks(evaluate, x, 4 * _CHUNK_ROW_COUNT)[0].transpose(0, 1), x
        )

    def compute_latent_mean(self, x: Tensor) -> Tensor:
        with gpytorch.settings.skip_posterior_variances():
            return torch.stack([output.compute_posterior(x).mean for output in self._outputs])

    def compute_latent_marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        moments = [output.compute_moments(x, observation_noise=True) for output in self._outputs]
        means, variances = map(torch.stack, zip(*moments, strict=True))
        return means, variances.sqrt()

    def compute_latent_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([output.compute_covariance(a, b) for output in self._outputs])

    def get_run_latents(self) -> tuple[Tensor, Tensor]:
        if len(self.training_inputs) != len(self._runs[0][0]):
            raise InputError("This needs a model whose outputs share their runs.")
        return self.training_inputs, torch.stack([values for _, values in self._runs])

    def _chunk_rows(self) -> int:
        return _CHUNK_ROW_COUNT
