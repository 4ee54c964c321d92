"""A plain function behind the `Surrogate` interface, as a model without uncertainty."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NoReturn, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ridgeline.analysis.design import design
from ridgeline.analysis.wrapped import WrappedModel, build_columns
from ridgeline.core.arrays import Array, Columns, Data, as_grid, as_tensor, convert_to_input_type
from ridgeline.core.domain import InputDomain
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.protocol import NotFittedError
from ridgeline.numerics.autograd import first_order_only

_CPU, _EXAMPLE_COUNT, _CHUNK_ROW_COUNT, _RELATIVE_STEP = torch.device("cpu"), 128, 4096, 1e-6


class _DifferenceContext(Protocol):
    """The autograd context of `_CentralDifferences`."""

    function: Callable[[Tensor], Tensor]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _CentralDifferences(torch.autograd.Function):
    """Values `(n, P)` of a function that autograd cannot follow, differenced by steps `(n, D)`."""

    @staticmethod
    def forward(
        ctx: _DifferenceContext, inputs: Tensor, function: Callable[[Tensor], Tensor], steps: Tensor
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(inputs, steps)
        return function(inputs)

    @staticmethod
    @first_order_only
    def backward(ctx: _DifferenceContext, upstream: Tensor) -> tuple[Tensor, None, None]:
        inputs, steps = ctx.saved_tensors
        shifts = torch.diag_embed(steps).movedim(1, 0)
        changes = [ctx.function(inputs + shift) - ctx.function(inputs - shift) for shift in shifts]
        return (torch.stack(changes) * upstream).sum(2).mT / (2 * steps), None, None


class FunctionAdapter(WrappedModel):
    """See `wrap_model`. Example points stand for a surrogate's runs."""

    is_deterministic = True

    def __init__(
        self,
        function: Callable[..., object],
        inputs: Sequence[str] | Mapping[str, tuple[float, float]],
    ) -> None:
        self._function, self._examples = function, None
        self.inputs_, self.device_ = build_columns(list(inputs), len(inputs), "x"), _CPU
        bounds = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64, device=_CPU).repeat(
            1, len(inputs)
        )
        if isinstance(inputs, Mapping):
            if any(np.shape(pair) != (2,) for pair in inputs.values()):
                raise InputError("inputs must map each name to its bounds (low, high).")
            bounds = bounds.new_tensor(np.array([*inputs.values()], float).T)
            points = design({name: tuple(pair) for name, pair in inputs.items()}, _EXAMPLE_COUNT)
            self._examples = torch.cat([as_tensor(points, "inputs", _CPU), bounds])
        self.domain = InputDomain(self.inputs_.names, bounds[0], bounds[1], [])

    @property
    def training_inputs(self) -> Tensor:
        if self._examples is None:
            raise NotFittedError(
                "This needs the range of the function's inputs. Wrap it with "
                "inputs={name: (low, high), ...}."
            )
        return self._examples

    @cached_property
    def outputs_(self) -> Columns:  # type: ignore[override]
        return replace(self._probe(self.training_inputs[:2])[1], units={})

    def with_examples(self, draw_examples: Callable[[int], Tensor]) -> Self:
        if self._examples is not None:
            return self
        other = copy.copy(self)
        other._examples = draw_examples(_EXAMPLE_COUNT).to(self.domain.low)  # noqa: SLF001
        return other

    def _probe(self, inputs: Tensor) -> tuple[bool, Columns]:
        """Return whether the function takes tensors and not arrays, and its outputs' columns."""
        try:
            values, takes_tensors = self._function(inputs.detach().numpy().copy()), False
        except (TypeError, AttributeError):
            values, takes_tensors = self._function(inputs.detach().clone()), True
        return takes_tensors, Columns.of(as_grid(values, "The function's result"), "y")

    def _evaluate(self, inputs: Tensor, takes_tensors: bool) -> Tensor:
        values = self._function(inputs.clone() if takes_tensors else inputs.detach().numpy().copy())
        grid = as_grid(values, "The function's result")
        if len(grid) != len(inputs):
            raise InputError(
                f"The function gave {len(grid)} rows for {len(inputs)} points; it must give one "
                "for each."
            )
        return as_tensor(grid, "The function's result", _CPU, gaps=True)

    def compute_latent_mean(self, x: Tensor) -> Tensor:
        if "_takes_tensors" not in vars(self):
            self._takes_tensors = self._probe(x[:2])[0]
        if self._takes_tensors or not x.requires_grad:
            return self._evaluate(x, self._takes_tensors).mT
        scale = x.detach().abs() + (0 if self._examples is None else self._examples.std(0))
        steps = _RELATIVE_STEP * torch.where(scale > 0, scale, 1)
        return _CentralDifferences.apply(x, lambda points: self._evaluate(points, False), steps).mT

    def latent(self, x: Data) -> NoReturn:
        raise InputError("A function has no uncertainty, and so no Gaussian latent variables.")

    def sample(self, n: int, *, seed: int | None = None) -> Callable[[Data], Array]:
        n = validate_integer(n, "The number of samples")

        def evaluate(x: Data) -> Array:
            values = torch.as_tensor(self.estimate(x))
            return convert_to_input_type(values.expand(n, *values.shape), x)

        return evaluate

    def sample_joint(self, x: Tensor, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        yield self.sample(count)(x)

    def compute_latent_marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (mean := self.compute_latent_mean(x)), torch.zeros_like(mean)

    def compute_latent_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return a.new_zeros(len(self.outputs_.names), len(a), len(b))

    def get_run_latents(self) -> tuple[Tensor, Tensor]:
        return self.training_inputs, self.compute_latent_mean(self.training_inputs)

    def _chunk_rows(self) -> int:
        return _CHUNK_ROW_COUNT
