"""What every surrogate offers, and what follows from it."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self, overload
from weakref import WeakValueDictionary

import numpy as np
import sklearn.exceptions
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from torch import Tensor
from torch.distributions import MultivariateNormal

from ridgeline.core import model_file
from ridgeline.core.arrays import Array, Columns, Data, as_grid, convert_to_input_type, reuse_pages
from ridgeline.core.domain import InputDomain
from ridgeline.core.errors import InputError, OutlierWarning, format_items
from ridgeline.core.prediction import Prediction, moments
from ridgeline.core.progress import Callback
from ridgeline.core.randomness import sample_standard_normal
from ridgeline.core.threads import limit_threads_by_model

if TYPE_CHECKING:
    from botorch.models.ensemble import EnsembleModel

    from ridgeline.analysis.quantity import Output

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


USER_CLASSES: MutableMapping[str, type["Model"]] = WeakValueDictionary()  # by `kind`


class NotFittedError(InputError, sklearn.exceptions.NotFittedError):
    """A result was asked of an estimator before `fit`."""


class Model(ABC):
    """The interface that the analyses need. Surrogates and calibrated surrogates implement it."""

    kind: ClassVar[str]  # its name in a model file
    is_deterministic: ClassVar[bool] = False
    inputs_: Columns
    outputs_: Columns
    device_: torch.device
    index_: np.ndarray
    index_unit_: str
    _source_model: "Model | None" = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # A user's class has a name of its own in files, so that it never reloads as its base class.
        if cls.__module__.partition(".")[0] != "ridgeline":
            cls.kind = f"{cls.__module__}:{cls.__qualname__}"
            USER_CLASSES[cls.kind] = cls

    @property
    @abstractmethod
    def training_inputs(self) -> Tensor:
        """The inputs `(n, D)` of the training runs."""

    @abstractmethod
    def predict(self, x: Data) -> Prediction:
        """Predict the distribution of the response at each row of `x`, of shape `(n, D)`."""

    @abstractmethod
    def estimate(self, x: Data) -> Array:
        """Compute the point estimate, without uncertainty: many times faster than `predict`.

        Args:
            x: Inputs of shape `(n, D)`.

        Returns:
            Responses of shape `(n, ...)`: a tensor if `x` is one, and otherwise a NumPy array.
        """

    @abstractmethod
    def sample(self, n: int, *, seed: int | None = None) -> Callable[[Data], Array]:
        """Sample `n` posterior functions as one callable, whose values are independent of chunking.

        Args:
            n: The number of functions.
            seed: The random seed, or None for the model's default.

        Returns:
            A function from inputs `(m, D)` to responses `(n, m, ...)`.
        """

    @abstractmethod
    def sample_joint(self, x: Tensor, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Draw `count` joint samples of the responses at `x`, in antithetic pairs.

        Args:
            x: Inputs of shape `(n, D)`.
            count: The number of samples, which must be even.
            generator: The random number generator.

        Returns:
            An iterator over batches of samples, each of shape `(batch_size, n, ...)`.
        """

    @abstractmethod
    def sample_marginals(
        self, count: int, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        """Draw cheap samples, smooth in `x`, with correct marginals but not correlations.

        Args:
            count: The number of samples, which must be even.
            generator: The random number generator.

        Returns:
            A function from inputs `(n, D)` to responses `(count, n, ...)`.
        """

    @abstractmethod
    def count_latents(self) -> int:
        """Count the latent values that describe the response at one point."""

    @abstractmethod
    def serialize(self) -> model_file.SerializedModel:
        """Return the settings and tensors that are needed to restore the fitted model."""

    @property
    def has_index(self) -> bool:
        """Whether it predicts curves or spectra, and has `index_`, `entries` and `is_complex`."""
        return hasattr(self, "index_")

    def view(self, name: str | None) -> tuple[Callable[[Tensor], Tensor], list[str]] | None:
        """Look up the real function of responses called `name`, with the names of its values.

        Returns:
            The function and the names, or None if the model has no such view.
        """
        return None

    @property
    def failed_inputs(self) -> Tensor:
        """The inputs `(n, D)` of the runs that gave no output, if the model keeps them."""
        return self.training_inputs[:0]

    @property
    def domain(self) -> InputDomain:
        """The range of the runs' inputs, and those inputs that are constant or tied in them."""
        cache = vars(self).setdefault("_domain_cache", [])
        if not cache:
            cache.append(InputDomain.from_runs(self.training_inputs, self.inputs_.names))
        return cache[0]

    @domain.setter
    def domain(self, domain: InputDomain) -> None:
        self._domain_cache = [domain]

    @property
    def removed_runs(self) -> list[str]:
        """The finite runs that the fit removed: positions for scalars, and labels for curves."""
        return []

    @property
    def caveats(self) -> list[str]:
        """The sentences that every analysis of this model repeats in its `notes`."""
        if not (removed := self.removed_runs):
            return []
        return [
            f"The model was fitted without {len(removed)} outlier run{'s' * (len(removed) > 1)} "
            f"({format_items(removed)}), because keep_outliers is False. If they "
            "are valid, results omit the behaviour that they show."
        ]

    def warn_about_removed_runs(self) -> list[str]:
        """Issue an `OutlierWarning` for each of `caveats`, and return them."""
        for caveat in (caveats := self.caveats):
            warnings.warn(caveat, OutlierWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        return caveats

    @property
    def source_model(self) -> "Model":
        """The model that `resample_index` made this one from, or else this one."""
        return self._source_model or self

    def resample_index(self, index: np.ndarray) -> Self:
        """Return a shallow copy whose curves are by default at the rising values `index`."""
        other = copy.copy(self)
        other.index_, other._source_model = index, self.source_model  # noqa: SLF001
        return other

    def with_examples(self, draw_examples: Callable[[int], Tensor]) -> Self:
        """Return this model, or if it has no runs, a copy with `draw_examples(count)` as them."""
        return self

    def without_ties(self) -> Self:
        """Return a shallow copy that accepts changes of constant and tied inputs.

        A validation fold needs it: the held-out runs may be the only ones that vary an input.
        """
        other = copy.copy(self)
        other.domain = replace(self.domain, ties=[])
        return other

    def to_botorch(
        self, output: "Output" = None, *, samples: int = 256, seed: int = 0
    ) -> "EnsembleModel":
        """Convert to a BoTorch model of `output`, as in `propagate`. It needs the botorch extra.

        Args:
            output: Output names, or a function from responses `(n, ...)` to values `(n,)`.
            samples: The number of posterior functions in the ensemble.
            seed: The random seed of those functions.
        """
        return import_module("ridgeline.analysis.botorch").Ensemble(self, output, samples, seed)

    def save(self, path: str | Path) -> Path:
        """Write the model, with its runs, to one file for `ridgeline.load`.

        Args:
            path: The file, or an existing directory in which to write `model.safetensors`.

        Returns:
            The path of the file.

        Raises:
            NotFittedError: If the model is not fitted.
        """
        self.require_fit()
        return model_file.write(path, self.serialize())

    def _reset_domain(self) -> None:
        self._domain_cache = []

    def _convert_inputs(self, x: Data, row_count: int) -> Iterator[Tensor]:
        """Yield `x` in chunks of shape `(row_count, D)`, checked against the runs' ties."""
        for chunk in self.inputs_.chunks(x, row_count, self.device_):
            self.domain.validate_inputs(chunk)
            yield chunk

    def _flag_extrapolation(
        self, function: Callable[[Tensor], Sequence[Tensor]]
    ) -> Callable[[Tensor], list[Tensor]]:
        """Append to a function's results the mask of the rows outside the runs' range."""
        return lambda chunk: [*function(chunk), self.domain.detect_extrapolation(chunk).any(1)]

    @limit_threads_by_model
    def map_chunks(
        self, function: Callable[[Tensor], Sequence[Tensor]], x: Data, rows: int
    ) -> list[Tensor]:
        """Apply a function whose results have one row for each point, in bounded memory.

        Args:
            function: A function from inputs `(m, D)` to tensors of shape `(m, ...)`.
            x: Inputs of shape `(n, D)`.
            rows: The maximum chunk size `m`.

        Returns:
            The concatenated results, each of shape `(n, ...)`.
        """
        chunks = self._convert_inputs(x, rows)
        if isinstance(x, Tensor) and x.requires_grad:
            return [torch.cat(parts) for parts in zip(*map(function, chunks), strict=True)]
        # Results are copied into place: small ones left between large temporaries pin the heap.
        reuse_pages()
        count, results = len(as_grid(x, "x")), list[Tensor]()
        for index, chunk in enumerate(chunks):
            parts = function(chunk)
            results = results or [part.new_empty(count, *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[index * rows : (index + 1) * rows] = part
        return results

    def _map_batches(
        self, function: Callable[[Tensor], Sequence[Tensor]], x: Data, rows: int
    ) -> list[Tensor]:
        """Apply `map_chunks` to inputs `(*B, n, D)`, for results `(*B, n, ...)`."""
        if getattr(x, "ndim", 0) < 3:
            return self.map_chunks(function, x, rows)
        results = self.map_chunks(function, x.reshape(-1, x.shape[-1]), rows)
        return [result.unflatten(0, x.shape[:-1]) for result in results]

    def require_fit(self) -> None:
        """Raise `NotFittedError`, an `InputError`, if the model is not fitted."""
        if not hasattr(self, "inputs_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit(x, y).")


class Surrogate(Model, RegressorMixin, BaseEstimator):
    """A Gaussian process over P latent parameters, and a decoder from them to the response.

    Latent values have shape `(..., P, n)` for n points.
    """

    uses_gradients: ClassVar[bool | None] = False  # None: where there are some

    @abstractmethod
    def fit(
        self, x: Data, y: Data, *, gradients: Data = None, callback: Callback | None = None
    ) -> Self:
        """Fit the model to runs with inputs `x` `(n, D)` and outputs `y`.

        Args:
            x: Inputs of shape `(n, D)`.
            y: Outputs of shape `(n, ...)`.
            gradients: Derivatives of the outputs by the inputs, for models that use them.
            callback: A function that is called with a `Progress` during the fit.

        Returns:
            This model.
        """

    @abstractmethod
    def latent(self, x: Data) -> MultivariateNormal:
        """Compute the noise-free joint Gaussian over the latents at `x`, differentiable in `x`.

        Args:
            x: Inputs of shape `(n, D)`.

        Returns:
            A distribution with batch shape `(P,)` and event shape `(n,)`.
        """

    @abstractmethod
    def decode(self, latent: Tensor) -> Tensor:
        """Decode latent values `(..., P, n)` to responses `(..., n, ...)` in the user's units."""

    @abstractmethod
    def compute_latent_mean(self, x: Tensor) -> Tensor:
        """Compute the mean `(P, n)` of `latent` at inputs `(n, D)`."""

    @abstractmethod
    def compute_latent_marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the latent mean and standard deviation `(P, n)` of new runs, noise included."""

    @abstractmethod
    def compute_latent_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the noise-free latent covariance `(P, n, m)` of `a` `(n, D)` and `b` `(m, D)`."""

    @abstractmethod
    def get_run_latents(self) -> tuple[Tensor, Tensor]:
        """Return the runs' inputs `(n, D)` and latents `(P, n)`, with NaN where a run has none."""

    @abstractmethod
    def _chunk_rows(self) -> int:
        """Return the number of points to process at once."""

    @overload
    def predict(self, x: Data, *, return_std: Literal[False] = False) -> Prediction: ...

    @overload
    def predict(self, x: Data, *, return_std: Literal[True]) -> tuple[Array, Array]: ...

    @overload
    def predict(self, x: Data, *, return_std: bool) -> Prediction | tuple[Array, Array]: ...

    def predict(self, x: Data, *, return_std: bool = False) -> Prediction | tuple[Array, Array]:
        """Predict a new run, noise included, at each row of `x`.

        Args:
            x: Inputs of shape `(n, D)`, or an array or tensor of shape `(*B, n, D)`.
            return_std: Whether to return scikit-learn's pair `(mean, std)`.

        Returns:
            A `Prediction` of shape `(*B, n)` or `(*B, n, P)`, or else that pair.
        """

        def compute_moments(chunk: Tensor) -> list[Tensor]:
            mean, std = self.compute_latent_marginals(chunk)
            return [mean.mT, std.mT, *moments(self.decode, mean, std)]

        self.require_fit()
        centre, width, mean, std, outside = self._map_batches(
            self._flag_extrapolation(compute_moments), x, self._chunk_rows()
        )
        template = x.new_empty(0) if isinstance(x, Tensor) else None
        at_score = partial(self.create_snapshot().compute_at_score, centre.mT, width.mT, template)
        prediction = Prediction(
            convert_to_input_type(mean, x),
            convert_to_input_type(std, x),
            at_score,
            outside=convert_to_input_type(outside, x),
        )

        return (prediction.mean, prediction.std) if return_std else prediction

    def estimate(self, x: Data) -> Array:
        """Decode the latent mean, without uncertainty: many times faster than `predict`.

        Args:
            x: Inputs of shape `(n, D)`, or an array or tensor of shape `(*B, n, D)`.

        Returns:
            Responses of shape `(*B, n)` or `(*B, n, P)`: a tensor if `x` is one, and otherwise a
                NumPy array.
        """

        def compute_response(chunk: Tensor) -> list[Tensor]:
            return [self.decode(self.compute_latent_mean(chunk))]

        self.require_fit()
        return convert_to_input_type(
            self._map_batches(compute_response, x, self._chunk_rows())[0], x
        )

    def sample_joint(self, x: Tensor, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Draw `count` antithetic samples from `latent(x)`, and decode them in batches."""
        joint = self.latent(x)
        mean = joint.mean
        shifts = (
            joint.scale_tril @ sample_standard_normal(generator, mean, *mean.shape, count // 2)
        ).movedim(-1, 0)
        parts = shifts.split(max(1, 256 // len(x)))
        return (self.decode(mean + sign * part) for sign in (1, -1) for part in parts)

    def sample_marginals(
        self, count: int, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        """Draw `count` antithetic normal scores for each latent, shared by all points."""
        scores = sample_standard_normal(
            generator, self.training_inputs, count // 2, self.count_latents(), 1
        )
        scores = torch.cat([scores, -scores]) / scores.square().mean(0).sqrt()

        def compute_samples(x: Tensor) -> Tensor:
            mean, std = self.compute_latent_marginals(x)
            return self.decode(mean + scores * std)

        return compute_samples

    def count_latents(self) -> int:
        """Return P, the number of latents."""
        return len(self.compute_latent_mean(self.training_inputs[:1]))

    def create_snapshot(self) -> Self:
        """Return a shallow copy, for results that must not change if this model is fitted again."""
        return copy.copy(self)

    def compute_at_score(self, centre: Tensor, width: Tensor, given: Data, score: float) -> Array:
        """Decode `centre + score * width`, as a tensor if `given` is one."""
        return convert_to_input_type(self.decode(centre + score * width), given)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "inputs_")
