"""What an analysis looks at: a model's outputs, some of them, or a function of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ridgeline.analysis.derived import DerivedOutput
from ridgeline.analysis.index_bands import as_curve_model
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Model

Output = Callable[[Tensor], Tensor] | str | Sequence[str] | None


@dataclass(frozen=True)
class Quantity:
    """A map from responses (n, …) to values (n, P), with their `names` and the `shape` of one."""

    function: Callable[[Tensor], Tensor]
    names: list[str]
    shape: tuple[int, ...]

    def __call__(self, responses: Tensor) -> Tensor:
        values = _apply_output_function(self.function, responses).reshape(
            len(responses), len(self.names)
        )
        if not values.isfinite().all():
            name = self.names[int((~values.isfinite()).any(0).int().argmax())]
            raise InputError(
                f"{name!r} is not finite at some of the inputs. Look at the tails of their "
                "distributions, and at the domain of the output function."
            )
        return values

    def thinned(self, count: int) -> "Quantity":
        """About `count` of its values, evenly spaced along their first axis."""
        if len(self.names) <= count:
            return self
        step = min(len(self.names) // count, max(1, self.shape[0] // 16))
        indices = (
            torch.arange(len(self.names), device="cpu").view(self.shape)[::step].flatten().tolist()
        )
        return Quantity(
            lambda each: self(each)[:, indices], [self.names[k] for k in indices], (len(indices),)
        )

    def of_draws(self, responses: Tensor) -> Tensor:
        """The same for responses (draws, n, …)."""
        return self(responses.flatten(0, 1)).unflatten(0, responses.shape[:2])


def _apply_output_function(function: Callable[[Tensor], Tensor], responses: Tensor) -> Tensor:
    values = torch.as_tensor(function(responses))
    if values.shape[:1] != responses.shape[:1]:
        raise InputError(
            f"The output function turned responses {tuple(responses.shape)} into shape "
            f"{tuple(values.shape)}. It must give a value for each row."
        )
    if values.is_complex():
        raise InputError("The output is complex. Choose a real one, such as output=torch.abs.")
    return values.to(responses.device, torch.float64)


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise InputError(
            f"The model is {type(model).__name__}; give a fitted ridgeline surrogate, or wrap it "
            "with wrap_model."
        )
    return model


def _find_derived_names(model: Model, output: object) -> list[str]:
    """Return the names in `output` if they are derived outputs, and otherwise none."""
    items = list(output) if isinstance(output, list | tuple) else [output]
    names = [item for item in items if isinstance(item, str)]
    if not model.has_index or len(names) < len(items):
        return []
    is_view = len(names) == 1 and model.source_model.view(names[0])
    return [] if is_view or set(names) <= set(model.outputs_.names) else names


def find_required_index(model: Model, output: object) -> np.ndarray:
    """Return the values of the index that `output` reads; the runs' own, unless it is derived."""
    if hasattr(output, "find_required_index"):
        return output.find_required_index(model)
    names = _find_derived_names(model, output)
    return np.concatenate(
        [DerivedOutput(as_curve_model(model), name).refine_index() for name in names]
        or [model.index_]
    )


def resample_for(model: Model, *outputs: object) -> Model:
    """Return `model` with its curves at just the values of the index that `outputs` read.

    Args:
        model: A fitted model. One with scalar outputs is returned as it is.
        outputs: Each a `Specification`, or an output or objective as the analyses take them.
    """
    require_model(model)
    if not (model := model.source_model).has_index:
        return model
    index = np.unique(np.concatenate([find_required_index(model, each) for each in outputs]))
    index = index[np.diff(index, prepend=-np.inf) > 1e-7 * np.ptp(model.index_)]
    return model if np.array_equal(index, model.index_) else model.resample_index(index)


def apply_at_run_index(
    model: Model, function: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Adapt a function of responses at the runs' index to those of a resampled `model`."""
    if model.source_model is model:
        return function
    positions = np.searchsorted(model.index_, model.source_model.index_, "right") - 1
    return lambda responses: function(responses[:, positions])


def build_quantity(model: Model, output: Output) -> Quantity:
    require_model(model)
    if names := _find_derived_names(model, output):
        functions = [DerivedOutput(as_curve_model(model), name).build_function() for name in names]
        size = (len(names),) if isinstance(output, list | tuple) else ()
        return Quantity(lambda y: torch.stack([f(y) for f in functions], 1), names, size)
    if model.source_model is not model:
        quantity = build_quantity(model.source_model, output)
        return replace(quantity, function=apply_at_run_index(model, quantity.function))
    example, output_names = model.estimate(model.training_inputs[:3]), list(model.outputs_.names)
    single = output[0] if isinstance(output, list | tuple) and len(output) == 1 else output
    if isinstance(single, str | None) and (view := model.view(single)):
        return Quantity(*view, tuple(view[0](example).shape[1:]))
    if output is None:
        return Quantity(lambda responses: responses, output_names, tuple(example.shape[1:]))
    if callable(output):
        shape = _apply_output_function(output, example).shape[1:]
        names = [f"output{k}" for k in range(shape.numel())] if shape else ["output"]
        return Quantity(output, names, tuple(shape))
    names = [*map(str, output)] if isinstance(output, list | tuple) else [str(output)]
    unknown = [name for name in names if name not in output_names]
    if unknown or not names:
        raise InputError(
            f"There is no output {format_items(unknown)} among {format_items(output_names)}."
        )
    columns = [output_names.index(name) for name in names]
    output_shape = (len(names),) if isinstance(output, list | tuple) else ()
    return Quantity(lambda each: each.reshape(len(each), -1)[:, columns], names, output_shape)
