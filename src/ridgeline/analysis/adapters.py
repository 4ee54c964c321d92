"""`wrap_model`: a GPyTorch model, a BoTorch model or a plain function, for the analyses."""

from collections.abc import Callable, Mapping, Sequence

import gpytorch
import torch

from ridgeline.analysis.function_adapter import FunctionAdapter
from ridgeline.analysis.gp_adapter import GPAdapter
from ridgeline.core.errors import InputError
from ridgeline.core.protocol import Model


def wrap_model(
    model_or_function: gpytorch.models.ExactGP | torch.nn.Module | Callable[..., object] | Model,
    inputs: Sequence[str] | Mapping[str, tuple[float, float]] | None = None,
) -> Model:
    """Adapt a model that was fitted elsewhere, or a plain function, for the analyses.

    The result predicts, samples, propagates, ranks, optimises and calibrates. It cannot be refitted
    or saved. A function has no uncertainty, so it cannot suggest runs.

    Args:
        model_or_function: A fitted GPyTorch `ExactGP` or BoTorch model with a Gaussian posterior
            and independent outputs, which is copied. Or a NumPy or torch function from inputs
            `(n, D)` to outputs `(n,)` or `(n, P)`; a NumPy one gets finite-difference gradients.
        inputs: The inputs' names. A function needs them, and they may map to bounds `(low, high)`,
            which then stand for the range of a surrogate's runs. `calibrate` needs those.

    Returns:
        A `Model`. A ridgeline model is returned unchanged.

    Raises:
        InputError: If the model is of none of these kinds, or `inputs` does not suit it.
    """
    if isinstance(model_or_function, Model):
        if inputs is not None:
            raise InputError("A ridgeline model has its own inputs; inputs must be None.")
        return model_or_function
    if isinstance(model_or_function, gpytorch.models.GP) or hasattr(model_or_function, "posterior"):
        if isinstance(inputs, Mapping):
            raise InputError("A fitted model's range is that of its runs; give inputs as names.")
        return GPAdapter(model_or_function, inputs)
    if not callable(model_or_function):
        raise InputError(
            f"Cannot wrap {type(model_or_function).__name__}; expected a GPyTorch ExactGP, a "
            "BoTorch model or a function. For a scikit-learn regressor, give its predict method."
        )
    if inputs is None or isinstance(inputs, str):
        raise InputError("A function needs inputs: a list of names, or {name: (low, high)}.")
    return FunctionAdapter(model_or_function, inputs)
