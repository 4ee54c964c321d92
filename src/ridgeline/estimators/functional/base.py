"""What the surrogates for curves and spectra share: all but the representations that they try."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, ClassVar, Literal, Self, overload

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from ridgeline.core.arrays import (
    Array,
    Columns,
    Data,
    as_grid,
    convert_to_input_type,
    resolve_device,
)
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.model_file import SerializedModel, add_key_prefix, extract_prefixed_tensors
from ridgeline.core.outliers import (
    build_outlier_error,
    detect_invalid_runs,
    reject_invalid_runs,
    validate_keep_outliers,
)
from ridgeline.core.prediction import Prediction
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.protocol import Surrogate
from ridgeline.core.randomness import create_generator, validate_seed
from ridgeline.core.threads import limit_threads
from ridgeline.core.units import convert_value
from ridgeline.estimators.functional.summary import Summary, summarise
from ridgeline.rational.fit import RationalFit
from ridgeline.rational.layer import vector_fit
from ridgeline.rational.networks import common_reference, to_network
from ridgeline.representations import bands
from ridgeline.representations.axes import principal
from ridgeline.representations.base import as_reals, squares
from ridgeline.representations.bases import LEAST_VARIANCE
from ridgeline.representations.component import PAIRS, EnsembleComponent
from ridgeline.representations.curves import Curves, as_index, read_curves
from ridgeline.representations.features import Features, find_features
from ridgeline.representations.mixture import Mixture, blended, held_out, rms
from ridgeline.representations.outliers import detect_outliers
from ridgeline.transforms.input import Scaling

if TYPE_CHECKING:
    from skrf import Network

_CHUNK_ENTRIES, _MAX_JOINT_ENTRIES = 2**19, 2**28


@dataclass
class FitState:
    """A fit in progress: the kept runs, their features, and the components with their residuals."""

    curves: Curves
    features: Features
    parts: list[EnsembleComponent]
    misses: list[Tensor]
    keep_outliers: bool | None
    unfit: list[str] = field(default_factory=list)

    @property
    def x(self) -> Tensor:
        return self.features(self.curves.x)

    @property
    def best(self) -> tuple[float, EnsembleComponent]:
        return min(zip(map(rms, self.misses), self.parts, strict=True), key=lambda pair: pair[0])

    def record_unfit_runs(self, is_unfit: Tensor, is_invalid: Tensor | None = None) -> Tensor:
        """List the runs that a representation cannot express, and remove them if asked to.

        Args:
            is_unfit: A mask of shape `(n,)`.
            is_invalid: A mask of those among them that cannot be a simulator's solution.

        Returns:
            The mask of the removed runs.
        """
        if self.keep_outliers is None and is_invalid is not None and is_invalid.any():
            cause = "which no rational function fits, unlike the other runs"
            raise build_outlier_error("The response", self.curves.take(is_invalid).labels, cause)
        self.unfit += self.curves.take(is_unfit).labels
        is_removed = is_unfit & (self.keep_outliers is not None and not self.keep_outliers)
        self.curves = self.curves.take(~is_removed)
        return is_removed

    def find_jumps(self) -> None:
        latents = principal(as_reals(self.curves.y), least=LEAST_VARIANCE)[1]
        self.features = find_features(self.curves.x, latents)


def _sort_and_deduplicate(curves: Curves) -> Curves:
    """Sorted, so that the order of the runs does not matter, and without exact repeats."""
    values = as_reals(curves.y)
    table = torch.cat([values[:, :: 1 + values.shape[1] // 64], curves.x], 1).cpu().numpy()
    return curves.take(
        torch.as_tensor(np.unique(table, axis=0, return_index=True)[1], device=values.device)
    )


class FunctionalSurrogate(Surrogate):
    """A surrogate whose response is a function of an index, such as time or frequency.

    After `fit`, `index_` is the runs' index, and `summary` says what was selected and excluded.

    Args:
        keep_outliers: How to treat error codes and diverged solves: None raises `InputError`, True
            keeps them, and False removes them and other outliers.
        seed: The random seed.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    _needs_index: ClassVar[bool] = False

    def __init__(
        self, *, keep_outliers: bool | None = None, seed: int = 0, device: str = "auto"
    ) -> None:
        self.keep_outliers = keep_outliers
        self.seed = seed
        self.device = device

    @abstractmethod
    def _generate_candidates(self, state: FitState) -> Iterator[EnsembleComponent]:
        """Yield components. Each is added to `state` before the next is requested."""

    def _check_settings(self) -> None:
        validate_seed(self.seed)
        validate_keep_outliers(self.keep_outliers)

    def fit(
        self,
        x: Data,
        y: Data,
        index: Data = None,
        *,
        z0: Data = 50.0,
        conjugate: bool | None = None,
        index_unit: str | None = None,
        value_columns: Columns | None = None,
        gradients: Data = None,
        callback: Callback | None = None,
    ) -> Self:
        """Fit the model to inputs `x` `(n, D)` and responses `y` `(n, F, ...)` at `index` `(F,)`.

        Args:
            x: The inputs, as an array, tensor or DataFrame.
            y: The responses. Runs on different grids are a list, of responses or of scikit-rf
                Networks. A run that is NaN throughout has failed, and is excluded.
            index: The index values, or a list of them for runs on different grids.
            z0: The ports' reference resistance.
            conjugate: Whether spectra are in exp(−jωt), so that exports must be conjugated. It is
                detected for arrays, and is False for Networks and for the runs of `read_sweep`.
            index_unit: The unit of `index`, by default Hz for spectra. Later tables are converted
                to it.
            value_columns: The table's columns that the entries came from. Later tables are
                converted to their units.
            gradients: Not supported; must be None.
            callback: A function that is called with a `Progress` during the fit.

        Returns:
            This model.

        Raises:
            InputError: If the data or a setting is invalid, or if `keep_outliers` is None and a run
                can only be an error code or a diverged solve.
        """
        if gradients is not None:
            raise InputError(f"{type(self).__name__} takes no gradients.")
        if isinstance(y, list | tuple) and len(y) and hasattr(y[0], "nports"):
            (y, z0), conjugate = common_reference(y), bool(conjugate)
        elif index is None and self._needs_index:
            raise InputError(f"{type(self).__name__} needs the frequencies: give index=hz.")
        self._check_settings()
        if conjugate is None and isinstance(x, pd.DataFrame):
            conjugate = x.attrs.get("conjugate")
        with torch.inference_mode(False), torch.no_grad(), limit_threads(len(as_grid(x, "x"))):
            curves, inputs, failed = read_curves(x, y, index, resolve_device(self.device))
            if self.keep_outliers is None:
                reject_invalid_runs(curves.x, curves.y, curves.labels, "The response")
            curves, outliers = _sort_and_deduplicate(curves), list[str]()
            if self.keep_outliers is not None and not self.keep_outliers:
                for detect in (lambda runs: detect_invalid_runs(runs.x, runs.y), detect_outliers):
                    is_outlier = detect(curves)
                    outliers += curves.take(is_outlier).labels
                    curves = curves.take(~is_outlier)
            state = FitState(curves, find_features(curves.x), [], [], self.keep_outliers)
            for part in self._generate_candidates(state):
                state.parts.append(part)
                state.misses.append(held_out(part, state.curves))
                if callback is not None:
                    callback(Progress(part.name, state.best[0], 1 - 0.7 ** len(state.parts)))
            mixture, weights = blended(state.parts, state.misses, state.curves, state.x)
        summary = summarise(
            state.curves, inputs, state.features, state.parts, state.misses, weights
        )
        summary = replace(summary, failed_runs=failed, unfit_runs=state.unfit, outliers=outliers)
        if conjugate is not None and curves.y.is_complex():
            is_suspect = summary.conjugated and not conjugate
            summary = replace(summary, conjugated=conjugate, appears_conjugated=is_suspect)
        self._set_fitted_state(
            state.curves,
            inputs,
            state.features,
            mixture,
            summary,
            np.asarray(z0, float).tolist(),
            index_unit,
            value_columns,
        )
        self.warn_about_removed_runs()
        return self

    def _set_fitted_state(
        self,
        curves: Curves,
        inputs: Columns,
        features: Features,
        mixture: Mixture,
        summary: Summary,
        z0: float | list[float] | list[list[float]],
        index_unit: str | None,
        value_columns: Columns | None,
    ) -> Self:
        self.index_unit_ = "Hz" * curves.y.is_complex() if index_unit is None else index_unit
        self.value_columns_ = value_columns
        self._curves, self.compute_regression_inputs, self._mixture, self._summary = (
            curves,
            features,
            mixture,
            summary,
        )
        self.inputs_, self.device_, self.z0_ = inputs, curves.x.device, z0
        self.n_features_in_, self.index_ = len(inputs.names), curves.index.cpu().numpy().copy()
        self.outputs_ = Columns(self._format_value_names(self.entries), False)
        self._reset_domain()
        return self

    @property
    def summary(self) -> Summary:
        """Each representation's error and weight, and the excluded and suspect runs."""
        self.require_fit()
        return self._summary

    @property
    def training_inputs(self) -> Tensor:
        """The inputs `(n, D)` of the runs that were kept, sorted and without exact duplicates."""
        self.require_fit()
        return self._curves.x

    @property
    def removed_runs(self) -> list[str]:
        """The labels of the runs that were removed as outliers or as unfit."""
        kept = set(self._curves.labels)
        return [
            *self.summary.outliers,
            *(run for run in self.summary.unfit_runs if run not in kept),
        ]

    @property
    def is_complex(self) -> bool:
        """Whether the responses are complex spectra."""
        return self._curves.y.is_complex()

    @property
    def entries(self) -> list[str]:
        """The names of the values at one index, such as S21."""
        self.require_fit()
        shape = self._curves.shape
        indices = product(*(range(1, size + 1) for size in shape))
        separator = "_" if max(shape, default=0) > 9 else ""
        return [
            ("S" if self.is_complex else "y") + separator.join(map(str, each)) for each in indices
        ]

    def _format_value_names(self, entries: list[str]) -> list[str]:
        return [f"{entry}@{value:.12g}" for value in self.index_ for entry in entries]

    def view(self, name: str | None) -> tuple[Callable[[Tensor], Tensor], list[str]] | None:
        """Look up a view such as "db", "S21" or "S21_db". A spectrum's default is its magnitude.

        Returns:
            A real function of responses `(n, F, ...)` and the names of its values, or None if there
                is no such view.
        """
        if name is None and not self.is_complex:
            return None
        if (parsed := bands.parse_view(self.entries, name or "magnitude")) is None:
            return None
        k, view = parsed
        function = bands.VIEWS[view] if self.is_complex else torch.clone
        if k is None:
            return function, list(self.outputs_.names)
        return lambda y: function(y.reshape(*y.shape[:2], -1)[..., k]), self._format_value_names(
            [self.entries[k]]
        )

    def resolve_index(self, index: Data) -> Tensor:
        """Convert `index` to a tensor `(F,)`; None gives `index_`.

        Raises:
            InputError: If `index` is outside the range of the runs.
        """
        self.require_fit()
        grid = self._curves.index
        if index is None:
            return grid.new_tensor(self.index_)
        index, tolerance = as_index(index).to(grid), 1e-7 * grid.abs().max()
        if index.min() < grid[0] - tolerance or index.max() > grid[-1] + tolerance:
            raise InputError(
                f"The index goes from {index.min():g} to {index.max():g}, and the runs cover only "
                f"{grid[0]:g} to {grid[-1]:g}. Stay within that, in the same units."
            )
        return index

    def _unflatten_entries(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], *self._curves.shape, *values.shape[3:])

    def decode(self, latent: Tensor, index: Data = None) -> Tensor:
        """Decode latent values `(..., P, n)` to responses `(..., n, F, ...)` at `index`."""
        rows = latent.mT.reshape(-1, latent.shape[-2])
        values = self._unflatten_entries(self._mixture.decode(rows, self.resolve_index(index)))
        return values.reshape(*latent.shape[:-2], latent.shape[-1], *values.shape[1:])

    def latent(self, x: Data) -> MultivariateNormal:
        """Compute the noise-free joint Gaussian over the latents at `x` `(n, D)`.

        Returns:
            A distribution with batch shape `(P,)` and event shape `(n,)`.

        Raises:
            InputError: If `x` has too many rows for the covariance to be stored.
        """
        self.require_fit()
        max_points = int((_MAX_JOINT_ENTRIES / sum(self._mixture.sizes)) ** 0.5)
        points, *excess = self._convert_inputs(x, max_points)
        if excess:
            raise InputError(
                f"A joint distribution takes at most {max_points:,} points. Use predict or "
                "sample for more."
            )
        mean, factors = self._mixture.joint(self.compute_regression_inputs(points))
        return MultivariateNormal(mean, scale_tril=factors, validate_args=False)

    @overload
    def predict(
        self, x: Data, index: Data = None, *, return_std: Literal[False] = False
    ) -> Prediction: ...

    @overload
    def predict(
        self, x: Data, index: Data = None, *, return_std: Literal[True]
    ) -> tuple[Array, Array]: ...

    @overload
    def predict(
        self, x: Data, index: Data = None, *, return_std: bool
    ) -> Prediction | tuple[Array, Array]: ...

    def predict(
        self, x: Data, index: Data = None, *, return_std: bool = False
    ) -> Prediction | tuple[Array, Array]:
        """Predict a new run at each row of `x`, with pointwise bands, at `index_` or `index`.

        Args:
            x: Inputs of shape `(n, D)`, or an array or tensor of shape `(*B, n, D)`.
            index: Index values of shape `(F,)` within the range of the runs, or None for `index_`.
            return_std: Whether to return scikit-learn's pair `(mean, std)`.

        Returns:
            A `Prediction` of shape `(*B, n, F, ...)`, which for spectra is a `SpectrumPrediction`,
                or else that pair.
        """
        index_values = self.resolve_index(index)

        def compute_moments(chunk: Tensor) -> list[Tensor]:
            return [
                *map(
                    self._unflatten_entries,
                    self._mixture.described(*self.compute_latent_marginals(chunk), index_values),
                )
            ]

        mean, spread, outside = self._map_batches(
            self._flag_extrapolation(compute_moments),
            x,
            self.count_chunk_rows(len(index_values), 2 * PAIRS),
        )
        prediction = bands.prediction(
            mean, spread, outside, x.new_empty(0) if isinstance(x, Tensor) else None
        )

        return (prediction.mean, prediction.std) if return_std else prediction

    def estimate(self, x: Data, index: Data = None) -> Array:
        """Decode the latent mean, without uncertainty: many times faster than `predict`.

        Args:
            x: Inputs of shape `(n, D)`, or an array or tensor of shape `(*B, n, D)`.
            index: Index values of shape `(F,)` within the range of the runs, or None for `index_`.

        Returns:
            Responses of shape `(*B, n, F, ...)`.
        """
        index_values = self.resolve_index(index)
        results = self._map_batches(
            lambda part: [self.decode(self.compute_latent_mean(part), index_values)],
            x,
            self.count_chunk_rows(len(index_values)),
        )
        return convert_to_input_type(results[0], x)

    def sample(self, n: int, *, seed: int | None = None) -> Callable[..., Array]:
        """Sample `n` noise-free functions, as a callable from `(m, D)` to `(n, m, F, ...)`.

        Args:
            n: The number of functions.
            seed: The random seed, or None for the model's `seed`.

        Returns:
            The callable, whose optional second argument is an index `(F,)`.
        """
        self.require_fit()
        max_samples = _MAX_JOINT_ENTRIES // sum(self._mixture.sizes) // (len(self._curves.x) + 128)
        n, model = (
            validate_integer(n, "The number of samples", maximum=max(max_samples, 200)),
            self.create_snapshot(),
        )
        with limit_threads(len(self._curves.x)):
            functions = self._mixture.functions(
                n, create_generator(self.seed if seed is None else seed)
            )

        def values(x: Data, index: Data = None) -> Array:
            index_values = model.resolve_index(index)

            def compute_responses(chunk: Tensor) -> list[Tensor]:
                return [
                    model.decode(
                        functions(model.compute_regression_inputs(chunk)), index_values
                    ).transpose(0, 1)
                ]

            return convert_to_input_type(
                model.map_chunks(
                    compute_responses, x, model.count_chunk_rows(len(index_values), n)
                )[0].transpose(0, 1),
                x,
            )

        return values

    def parameters(self, x: Data) -> pd.DataFrame:
        """Predict the physical parameters of the highest-weighted representation that has any.

        Args:
            x: Inputs of shape `(n, D)`.

        Returns:
            A table of n rows, with a column for each parameter.

        Raises:
            InputError: If no representation has physical parameters.
        """
        self.require_fit()
        (points,) = self._convert_inputs(x, 10**9)
        for k in self._mixture.weights.argsort(descending=True).tolist():
            part = self._mixture.parts[k]
            if named := part.link.named(
                part.parameters(part.regression.mean(self.compute_regression_inputs(points)).mT)
            ):
                return pd.DataFrame(
                    {name: convert_to_input_type(values, None) for name, values in named.items()}
                )
        raise InputError("This model's representations have no physical parameters.")

    def to_networks(self, x: Data, index: Data = None) -> list["Network"]:
        """Predict the S-parameters at each row of `x`, as scikit-rf Networks in exp(+jωt).

        Args:
            x: Inputs of shape `(n, D)`.
            index: Index values of shape `(F,)` within the range of the runs, or None for `index_`.

        Raises:
            InputError: If the responses are not complex spectra of shape `(F,)` or `(F, P, P)`.
        """
        hz, ports = (
            convert_to_input_type(self.resolve_index(index), None),
            round(len(self.entries) ** 0.5),
        )
        if not self.is_complex or self._curves.shape not in ((), (ports, ports)):
            raise InputError("A Network needs a model of complex spectra, (F,) or (F, P, P).")
        s = convert_to_input_type(torch.as_tensor(self.estimate(x, hz)), None).reshape(
            -1, len(hz), ports, ports
        )
        s, z0 = s.conj() if self.summary.conjugated else s, np.broadcast_to(self.z0_, s.shape[1:3])
        hz = hz * convert_value(1, self.index_unit_, "Hz", "The model's index")
        return [to_network(hz, each, z0, "power") for each in s]

    def to_rational(self, x: Data, tolerance: float | None = None) -> RationalFit:
        """Fit a real, stable model to each row's prediction, for `write_spice`; `error` is its own.

        Args:
            x: Inputs of shape `(n, D)`.
            tolerance: The target error of the fit. The default is a tenth of the surrogate's error.
        """
        networks = self.to_networks(x)
        tolerance = max(self.summary.error / 10, 1e-6) if tolerance is None else tolerance
        return vector_fit(
            networks[0] if len(networks) == 1 else networks, tolerance=tolerance, conjugate=False
        )

    def score(self, x: Data, y: Data, sample_weight: Data = None) -> float:
        """Compute R², pooled over the index.

        Args:
            x: Inputs of shape `(n, D)`.
            y: Observed responses of shape `(n, F, ...)`, at `index_`.
            sample_weight: Weights of shape `(n,)`, or None for equal weights.
        """
        observed = torch.as_tensor(np.asarray(y))
        weights = (
            np.ones(len(observed)) if sample_weight is None else np.array(sample_weight, float)
        )
        mean = torch.as_tensor(np.average(observed.numpy(), 0, weights))
        residual, total = (
            squares(observed - each).numpy() @ weights
            for each in (torch.as_tensor(self.estimate(x)).cpu(), mean)
        )
        return float(1 - residual / total)

    def compute_latent_mean(self, x: Tensor) -> Tensor:
        """Compute the mean `(P, n)` of `latent` at inputs `(n, D)`."""
        return self._mixture.mean(self.compute_regression_inputs(x))

    def compute_latent_marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the latent mean and standard deviation `(P, n)` at inputs `(n, D)`."""
        return self._mixture.marginals(self.compute_regression_inputs(x))

    def compute_latent_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the noise-free latent covariance `(P, n, m)` of `a` `(n, D)` and `b` `(m, D)`."""
        left, mixture = self.compute_regression_inputs(a), self._mixture
        a, b = left, left if b is a else self.compute_regression_inputs(b)
        return mixture.scale**2 * torch.cat([p.regression.covariance(a, b) for p in mixture.parts])

    def get_run_latents(self) -> tuple[Tensor, Tensor]:
        """Return the runs' inputs `(n, D)` and latents `(P, n)`."""
        return self._curves.x, torch.cat([p.regression.targets() for p in self._mixture.parts])

    def count_chunk_rows(self, points: int, draws: int = 1) -> int:
        """Count the input rows per chunk, for `draws` samples at `points` index values."""
        groups = max(len(part.regression.rest.sizes) for part in self._mixture.parts)
        width = max(draws * points * self._curves.y.shape[2], groups * len(self._curves.x) // 4)
        return max(1, _CHUNK_ENTRIES * (1 if self.device_.type == "cpu" else 32) // width)

    def _chunk_rows(self) -> int:
        return self.count_chunk_rows(len(self.index_))

    def _options(self) -> dict[str, object]:
        """The settings that a file can hold."""
        return {
            name: np.asarray(value).tolist()
            for name, value in self.get_params().items()
            if name != "device"
        }

    def serialize(self) -> SerializedModel:
        """Return the settings, the runs and the fitted tensors of each representation."""
        curves, mixture = self._curves, self._mixture
        part_settings, states = zip(*(part.stored() for part in mixture.parts), strict=True)
        settings = {
            "options": self._options(),
            "inputs": vars(self.inputs_),
            "shape": curves.shape,
            "labels": curves.labels,
            "summary": asdict(self._summary),
            "z0": self.z0_,
            "index_unit": self.index_unit_,
            "value_columns": self.value_columns_ and vars(self.value_columns_),
            "parts": part_settings,
        }
        tensors = {
            "x": curves.x,
            "y": curves.y,
            "index": curves.index,
            "jumps": self.compute_regression_inputs.jumps,
        }
        tensors |= {name: getattr(mixture, name) for name in ("weights", "scale", "noise")}
        tensors |= add_key_prefix(vars(self.compute_regression_inputs.scaling), "scaling.")
        for k, state in enumerate(states):
            tensors |= add_key_prefix(state, f"part{k}.")
        return SerializedModel(self.kind, settings, tensors)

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

        Args:
            stored: The contents of the model file.
            device: The device to load the tensors to.
            link: The user's link function, if the model was fitted with one.
        """
        settings = stored.settings
        tensors = {name: each.to(resolve_device(device)) for name, each in stored.tensors.items()}
        curves = Curves(
            tensors["x"],
            tensors["y"],
            tensors["index"],
            tuple(settings["shape"]),
            settings["labels"],
        )
        features = Features(
            Scaling(**extract_prefixed_tensors(tensors, "scaling.")), tensors["jumps"]
        )
        parts = [
            EnsembleComponent.restore(
                features(curves.x), each, extract_prefixed_tensors(tensors, f"part{k}."), link
            )
            for k, each in enumerate(settings["parts"])
        ]
        mixture = Mixture(
            parts, tensors["weights"], tensors["scale"], curves.index, tensors["noise"]
        )
        model = cls(device=device)
        for name, value in settings["options"].items():
            setattr(model, name, value)
        return model._set_fitted_state(
            curves,
            Columns(**settings["inputs"]),
            features,
            mixture,
            Summary(**settings["summary"]),
            settings["z0"],
            settings.get("index_unit"),
            (columns := settings.get("value_columns")) and Columns(**columns),
        )
