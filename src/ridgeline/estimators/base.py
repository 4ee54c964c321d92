"""What the surrogates on a linear subspace share. Each may search for it in its own way."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self, TypedDict, Unpack

import gpytorch
import numpy as np
import torch
from sklearn.utils import Tags, TransformerTags
from torch import Tensor
from torch.distributions import MultivariateNormal

from ridgeline.core.arrays import (
    Array,
    Columns,
    Data,
    as_gradients,
    as_tensor,
    convert_to_input_type,
    get_row_labels,
    paired,
    resolve_device,
    varies,
)
from ridgeline.core.errors import InputError, format_items, validate_integer
from ridgeline.core.model_file import SerializedModel, add_key_prefix, extract_prefixed_tensors
from ridgeline.core.outliers import detect_invalid_runs, reject_invalid_runs, validate_keep_outliers
from ridgeline.core.progress import Callback
from ridgeline.core.protocol import Surrogate
from ridgeline.core.randomness import create_generator, validate_seed
from ridgeline.core.threads import limit_threads
from ridgeline.inference.model_selection import ModelSelectionResult, Output, fit_outputs
from ridgeline.inference.outliers import remove_outliers_and_refit
from ridgeline.inference.search import search
from ridgeline.inference.summary import OutputSummary
from ridgeline.kernels.base_kernels import Link, link_for
from ridgeline.kernels.description import describe_kernel, restore_kernel
from ridgeline.models.batched_means import BatchedMeans
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.models.function_samples import FunctionSamples
from ridgeline.numerics.gaussian import definite_cholesky

MIN_RUNS, MAX_RUNS, MAX_INPUTS, MAX_OUTPUTS, MAX_JOINT_POINTS = 3, 8_000, 2_000, 1_000, 10_000
_UNSTORED_SETTINGS = "device", "kernel", "network", "checkpoints"
MAX_VALUES, _CHUNK_ENTRIES = 10**8, 2**19


class _FitOptions(TypedDict, total=False):
    """The keyword arguments of `SubspaceSurrogate.fit`."""

    gradients: Data
    callback: Callback | None


class SubspaceSurrogate(Surrogate):
    """Gaussian processes on linear subspaces of the inputs, one for each output.

    After `fit`, `active_dim` and `projection` describe the fitted subspace, as lists if there are
    several outputs, and `summary` has an `OutputSummary` for each output by name.

    Args:
        active_dim: The dimension d of the subspace, or None to select it for each output.
        kernel: A GPyTorch kernel on the active variables, or None for the model's default.
        keep_outliers: How to treat error codes and diverged solves: None raises `InputError`, True
            keeps them, and False removes them and other outliers.
        seed: The random seed.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    default_link: ClassVar[Callable[[], Link]]
    _max_runs: ClassVar[int] = MAX_RUNS
    _max_inputs: ClassVar[int] = MAX_INPUTS
    _max_runs_with_gradients: ClassVar[int] = MAX_RUNS

    def __init__(
        self,
        *,
        active_dim: int | None = None,
        kernel: gpytorch.kernels.Kernel | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        self.active_dim = active_dim
        self.kernel = kernel
        self.keep_outliers = keep_outliers
        self.seed = seed
        self.device = device

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        """Fit outputs (n, P), none constant, to standardised inputs; gradients are (n, P, D)."""
        stacks = search(x, list(y.mT.contiguous()), link, self._get_requested_dim(), callback)
        return [ModelSelectionResult(stack) for stack in stacks]

    def fit(
        self, x: Data, y: Data, *, gradients: Data = None, callback: Callback | None = None
    ) -> Self:
        """Fit the model to inputs `x` `(n, D)` and outputs `y` `(n,)` or `(n, P)`.

        A run whose output is NaN or infinite has failed, and is excluded for that output. Every
        other run is kept.

        Args:
            x: The inputs, as an array, tensor or DataFrame.
            y: The outputs, likewise.
            gradients: Derivatives of shape `(n, D)` or `(n, P, D)`, for models that use them.
            callback: A function that is called with a `Progress` during the fit.

        Returns:
            This model.

        Raises:
            InputError: If the data or a setting is invalid, or if `keep_outliers` is None and a
                value can only be an error code or a diverged solve. True keeps such a value, and
                False removes it.
            FitError: If no usable model can be fitted.
        """
        validate_keep_outliers(self.keep_outliers)
        if self.uses_gradients not in (None, gradients is not None):
            raise InputError(
                f"{type(self).__name__} needs the runs' gradients (data.gradients). Without them, "
                "use SubspaceGP."
                if self.uses_gradients
                else f"{type(self).__name__} takes no gradients; SubspaceGP does."
            )
        y = np.asarray(y) if hasattr(y, "__array__") and not hasattr(y, "ndim") else y
        layout = {"vector": np.ndim(y) == 1, "tensors": isinstance(x, Tensor)}
        x, y = paired(x, y)
        _check_size(len(x), x.shape[1], y.shape[1], self._max_runs, self._max_inputs)
        inputs, outputs, device = (
            Columns.of(x, "x"),
            Columns.of(y, "y"),
            resolve_device(self.device),
        )
        row_labels = get_row_labels(y, x)
        y = as_tensor(y, "y", device, gaps=True).detach()
        x = as_tensor(x, "x", device, gaps=~y.isfinite().any(1, keepdim=True)).detach()
        if gradients is not None:
            if len(x) > (max_runs := self._max_runs_with_gradients):
                raise InputError(
                    f"Gradients are used for at most {max_runs:,} runs. Leave them out."
                )
            gradients = as_gradients(gradients, inputs, outputs, len(y), device)
        # A fit needs autograd even where the caller has turned it off.
        with torch.inference_mode(False), torch.no_grad(), limit_threads(len(x)):
            x, y, link = x.clone(), y.clone(), link_for(self.kernel, x, type(self).default_link)
            for name, column in zip(outputs.names, y.mT, strict=True):
                self._check_runs(x[column.isfinite()], name)
                if self.keep_outliers is None:
                    reject_invalid_runs(x, column, row_labels, f"Output {name!r}")
            fitted = self._fit_outputs(x, y, gradients, link, callback)
        self._set_fitted_state(x, y, inputs, outputs, layout, fitted)
        self.warn_about_removed_runs()
        return self

    def _fit_outputs(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[Output]:
        dim, seed = self._get_requested_dim(), validate_seed(self.seed)
        fit = partial(
            fit_outputs, x, link=link, search=self._search, dim=dim, seed=seed, most=MAX_RUNS
        )

        is_invalid = torch.zeros_like(y, dtype=torch.bool)
        if remove_outliers := self.keep_outliers is not None and not self.keep_outliers:
            is_invalid = torch.stack([detect_invalid_runs(x, column) for column in y.mT], 1)
            y = y.masked_fill(is_invalid, torch.nan)

        def finalize_output(k: int, output: Output) -> Output:
            output_gradients = None if gradients is None else gradients[:, k]

            def refit(values: Tensor) -> Output:
                return fit(
                    values[:, None],
                    None if output_gradients is None else output_gradients[:, None],
                    callback=None,
                )[0]

            if remove_outliers:
                if output.blend.posteriors:
                    output = remove_outliers_and_refit(output, x, y[:, k], refit)
                removed = torch.cat([output.outliers, is_invalid[:, k].nonzero()[:, 0]]).unique()
                output = output._replace(selection=output.selection | {"outliers": removed})
            if not output.blend.posteriors:
                return output
            values = y[:, k].index_fill(0, output.outliers, torch.nan)
            return self._refine_output(output, x, values, output_gradients, callback)

        return [finalize_output(*each) for each in enumerate(fit(y, gradients, callback=callback))]

    def _refine_output(
        self,
        output: Output,
        x: Tensor,
        y: Tensor,
        gradients: Tensor | None,
        callback: Callback | None,
    ) -> Output:
        """Add a posterior that replaces the ensemble. `x` and `y` are all the runs, unscaled."""
        return output

    def _get_predicting_parts(self, output: Output) -> tuple[StackedEnsemble, int]:
        """Return the ensemble behind an output's predictions, and its active dimension."""
        return output.blend, output.directions.projection.shape[1]

    @property
    def active_dim(self) -> int | list[int] | None:
        """The setting before `fit`, then the fitted dimension; a list for several outputs."""
        if not self.__sklearn_is_fitted__():
            return self._active_dim
        return self._unwrap_single_output(
            [self._get_predicting_parts(each)[1] for each in self._fitted]
        )

    @active_dim.setter
    def active_dim(self, value: int | None) -> None:
        self._active_dim = value

    @property
    def projection(self) -> Any:
        """The orthonormal basis `(D, d)`, for standardised inputs, most active direction first.

        It is a tensor if `fit` was given one, otherwise an array, and a list for several outputs.
        """
        self.require_fit()
        projections = [out.scaling.restored(out.directions.projection) for out in self._fitted]
        return self._unwrap_single_output(
            [
                convert_to_input_type(each, each if self._layout["tensors"] else None)
                for each in projections
            ]
        )

    @property
    def summary(self) -> dict[str, OutputSummary]:
        """The `OutputSummary` of each output, by name."""
        self.require_fit()
        triples = zip(self._fitted, self.outputs_.names, self._y.mT, strict=True)
        return {name: output.summary(name, y) for output, name, y in triples}

    @property
    def training_inputs(self) -> Tensor:
        """The inputs `(n, D)` of the runs that have at least one finite output."""
        self.require_fit()
        return self._x[self._y.isfinite().any(1)]

    @property
    def removed_runs(self) -> list[str]:
        """The row indices, as strings, of the runs that were removed as outliers of any output."""
        removed = {index for output in self._fitted for index in output.outliers.tolist()}
        return [str(index) for index in sorted(removed)]

    @property
    def failed_inputs(self) -> Tensor:
        """The finite inputs `(n, D)` of the runs that have no finite output."""
        return self._x[~self._y.isfinite().any(1) & self._x.isfinite().all(1)]

    @property
    def modules(self) -> list[torch.nn.Module] | list[list[torch.nn.Module]]:
        """The ensemble's members, as GPyTorch models of the standardised, transformed runs."""
        self.require_fit()
        members = [list(self._get_predicting_parts(each)[0].members) for each in self._fitted]
        return self._unwrap_single_output(members)

    def output(self, name: str) -> Self:
        """Return the model of the output `name` alone, which shares its fit with this one.

        Raises:
            InputError: If there is no such output.
        """
        self.require_fit()
        if name not in self.outputs_.names:
            raise InputError(
                f"There is no output {name!r} among {format_items(self.outputs_.names)}."
            )
        k, outputs = self.outputs_.names.index(name), self.outputs_.select([name])
        layout = self._layout | {"vector": True}
        y, fitted = self._y[:, k : k + 1], self._fitted[k : k + 1]
        return self.create_snapshot()._set_fitted_state(  # noqa: SLF001
            self._x, y, self.inputs_, outputs, layout, fitted
        )

    def transform(self, x: Data) -> Array | list[Array]:
        """Compute the active variables `(n, d)` of each row of `x`.

        Args:
            x: Inputs of shape `(n, D)`.

        Returns:
            A tensor if `x` is one, otherwise an array, and a list of them for several outputs.
        """

        def compute_active_variables(chunk: Tensor) -> list[Tensor]:
            return [out.scaling(chunk) @ out.directions.projection for out in self._fitted]

        self.require_fit()
        return self._unwrap_single_output(
            [
                convert_to_input_type(z, x)
                for z in self.map_chunks(compute_active_variables, x, self._chunk_rows())
            ]
        )

    def fit_transform(
        self, x: Data, y: Data, **options: Unpack[_FitOptions]
    ) -> Array | list[Array]:
        """Call `fit`, and return the runs' active variables, for scikit-learn pipelines."""
        return self.fit(x, y, **options).transform(x)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        return tags

    def latent(self, x: Data) -> MultivariateNormal:
        """Compute the noise-free joint Gaussian of the transformed outputs at `x` `(n, D)`.

        Returns:
            A distribution with batch shape `(P,)` and event shape `(n,)`.

        Raises:
            InputError: If `x` has more than 10,000 rows.
        """
        self.require_fit()
        points, *excess = self._convert_inputs(x, MAX_JOINT_POINTS)
        if excess:
            raise InputError(
                f"A joint distribution takes at most {MAX_JOINT_POINTS:,} points. Use predict or "
                "sample for more."
            )
        means, factors = [], []
        for output in self._fitted:
            process = output.process
            evaluation = process.at(output.scaling(points))
            means.append(evaluation.mean)
            factors.append(definite_cholesky(process.covariance(evaluation, evaluation)))
        return MultivariateNormal(torch.stack(means), scale_tril=torch.stack(factors))

    def decode(self, latent: Tensor) -> Tensor:
        """Decode latent values `(..., P, n)` to outputs `(..., n)` or `(..., n, P)`."""
        self.require_fit()
        pairs = zip(self._fitted, latent.unbind(-2), strict=True)
        values = [output.process.warp.decode(value) for output, value in pairs]
        return values[0] if self._layout["vector"] else torch.stack(values, -1)

    def sample(self, n: int, *, seed: int | None = None) -> Callable[[Data], Array]:
        """Sample `n` noise-free functions, as a callable from `(m, D)` to `(n, m)` or `(n, m, P)`.

        Args:
            n: The number of functions.
            seed: The random seed, or None for the model's `seed`.
        """
        self.require_fit()
        n, model = validate_integer(n, "The number of samples"), self.create_snapshot()
        generator = create_generator(self.seed if seed is None else seed)
        with limit_threads(len(self._x)):
            samples = [
                (out.scaling, FunctionSamples(out.process, n, generator)) for out in self._fitted
            ]
        rows = max(1, min(self._chunk_rows(), 512, 8 * _CHUNK_ENTRIES // (n * len(samples))))

        def values(chunk: Tensor) -> list[Tensor]:
            latent = torch.stack([sample(scaling(chunk)).mT for scaling, sample in samples], 1)
            return [model.decode(latent).transpose(0, 1)]

        return lambda x: convert_to_input_type(
            model.map_chunks(values, x, rows)[0].transpose(0, 1), x
        )

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Return the settings, with the requested `active_dim` and not the fitted one."""
        return {**super().get_params(deep=False), "active_dim": self._active_dim}

    @classmethod
    def restore(
        cls,
        stored: SerializedModel,
        *,
        device: str,
        kernel: gpytorch.kernels.Kernel | None,
        network: torch.nn.Module | None = None,
        **_: object,
    ) -> Self:
        """Restore the model that `save` stored.

        Args:
            stored: The contents of the model file.
            device: The device to load the tensors to.
            kernel: The user's kernel, if the model was fitted with one.
            network: The user's feature network, if the model was fitted with one.

        Raises:
            ModelFileError: If `kernel` or `network` differs from the one that was fitted.
        """
        settings = stored.settings
        kernel = restore_kernel(
            settings["kernel"], extract_prefixed_tensors(stored.tensors, "kernel."), kernel
        )
        options = {name: settings[name] for name in cls._get_param_names() if name in settings}
        model = cls().set_params(**options | {"kernel": kernel, "device": device})
        if network is not None and "network" in cls._get_param_names():
            model.set_params(network=network)
        tensors = {name: t.to(resolve_device(device)) for name, t in stored.tensors.items()}
        x, y = tensors["x"], tensors["y"]
        link = link_for(kernel, x, cls.default_link)
        fitted = [
            Output.restore(
                x, column, extract_prefixed_tensors(tensors, f"output{k}."), link, network
            )
            for k, column in enumerate(y.mT)
        ]
        inputs, outputs = Columns(**settings["inputs"]), Columns(**settings["outputs"])
        return model._set_fitted_state(x, y, inputs, outputs, settings["layout"], fitted)  # noqa: SLF001

    def serialize(self) -> SerializedModel:
        """Return the settings, the runs and the fitted tensors of each output."""
        kernel, kernel_state = describe_kernel(self._fitted_kernel)
        options = {
            k: v
            for k, v in self.get_params().items()
            if k not in _UNSTORED_SETTINGS and not callable(v)
        }
        settings = {name: np.asarray(value).tolist() for name, value in options.items()} | {
            "active_dim": self._get_requested_dim(),
            "seed": validate_seed(self.seed),
            "kernel": kernel,
            "inputs": vars(self.inputs_),
            "outputs": vars(self.outputs_),
            "layout": self._layout,
        }
        tensors = {"x": self._x, "y": self._y} | add_key_prefix(kernel_state, "kernel.")
        for k, output in enumerate(self._fitted):
            tensors |= add_key_prefix(output.state(), f"output{k}.")
        return SerializedModel(self.kind, settings, tensors)

    def _set_fitted_state(
        self,
        x: Tensor,
        y: Tensor,
        inputs: Columns,
        outputs: Columns,
        layout: dict[str, bool],
        fitted: list[Output],
    ) -> Self:
        self._x, self._y, self._layout, self._fitted = x, y, layout, fitted
        self._fitted_kernel, self._means = self.kernel, BatchedMeans(fitted, x)
        self.inputs_, self.outputs_, self.device_ = inputs, outputs, x.device
        self.n_features_in_ = len(inputs.names)
        self._reset_domain()
        return self

    def compute_latent_marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the latent mean and standard deviation `(P, n)`, noise included."""
        means, variances = [], []
        for output in self._fitted:
            evaluation = output.process.at(output.scaling(x))
            means.append(evaluation.mean)
            variances.append(output.process.variance(evaluation) + output.process.noise_variance)
        return torch.stack(means), torch.stack(variances).clamp_min(1e-300).sqrt()

    def compute_latent_mean(self, x: Tensor) -> Tensor:
        """Compute the mean `(P, n)` of the transformed outputs at inputs `(n, D)`."""
        return self._means(x)

    def compute_latent_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the noise-free covariance `(P, n, m)` between `a` `(n, D)` and `b` `(m, D)`."""
        return torch.stack([output.covariance(a, b) for output in self._fitted])

    def get_run_latents(self) -> tuple[Tensor, Tensor]:
        """Return the runs' inputs `(n, D)` and transformed outputs `(P, n)`, NaN where unused."""
        blank = torch.full_like(self._y[:, 0], torch.nan)
        rows = [blank.index_copy(0, out.rows, out.process.warp.targets) for out in self._fitted]
        return self._x, torch.stack(rows)

    def _get_selections(self, *names: str) -> list[dict[str, np.ndarray]]:
        """Return each output's selection arrays of these names; empty for a constant output."""
        self.require_fit()
        selections = [
            {n: out.selection.get(n, self._x[:0, 0]) for n in names} for out in self._fitted
        ]
        return [
            {name: convert_to_input_type(part.clone(), None) for name, part in each.items()}
            for each in selections
        ]

    def _chunk_rows(self) -> int:
        runs = max(len(output.rows) for output in self._fitted)
        return max(256, _CHUNK_ENTRIES // max(runs, self._x.shape[1], 20 * self._y.shape[1]))

    def _unwrap_single_output[T](self, values: list[T]) -> T | list[T]:
        return values[0] if len(values) == 1 else values

    def _get_requested_dim(self) -> int | None:
        """The setting, or the dimension that the kernel's length scales imply."""
        parts = [] if self.kernel is None else list(self.kernel.modules())
        dims = [*(getattr(part, "ard_num_dims", None) for part in parts), self._active_dim]
        expected = {dim for dim in dims if dim is not None}
        if len(expected) > 1:
            raise InputError(
                f"active_dim and the kernel's ard_num_dims differ: {format_items(expected)}."
            )
        if not all(isinstance(dim, Integral) and int(dim) >= 1 for dim in expected):
            raise InputError(
                f"active_dim is {format_items(expected)}; give a whole number from 1, or None."
            )
        return int(expected.pop()) if expected else None

    def _check_runs(self, x: Tensor, output: str) -> None:
        runs = len(x[:: 1 + len(x) // MAX_RUNS].unique(dim=0)) if len(x) else 0
        if runs < MIN_RUNS:
            raise InputError(
                f"The output {output!r} has a value at {runs} distinct inputs, and a fit needs at "
                f"least {MIN_RUNS}. Add runs."
            )
        max_dim = min(int(varies(x).sum()), runs - 1)
        if (self._get_requested_dim() or 1) > max_dim:
            raise InputError(
                f"active_dim is {self._get_requested_dim() or 1}, but the runs and their varying "
                "inputs "
                f"allow at most {max_dim}."
            )


def _check_size(runs: int, inputs: int, outputs: int, max_runs: int, max_inputs: int) -> None:
    limits = {
        "runs": (runs, max_runs),
        "input values": (runs * inputs, MAX_VALUES),
        "inputs": (inputs, max_inputs),
        "outputs": (outputs, MAX_OUTPUTS),
    }
    for quantity, (count, limit) in limits.items():
        if count > limit:
            raise InputError(
                f"There are {count:,} {quantity}, and the limit is {limit:,}. Use fewer."
            )
