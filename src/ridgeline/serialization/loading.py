"""Opening a saved model of any kind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import gpytorch
import torch
from torch import Tensor

from ridgeline.calibration.result import Calibration
from ridgeline.core import model_file
from ridgeline.core.errors import ModelFileError
from ridgeline.core.protocol import USER_CLASSES, Model, Surrogate
from ridgeline.core.threads import limit_threads
from ridgeline.estimators.active_subspace import ActiveSubspace
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.estimators.baselines import ARDGP, LinearModel
from ridgeline.estimators.bayesian import BayesianSubspaceGP
from ridgeline.estimators.deep_kernel import DeepKernelGP
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.estimators.functional.classical import (
    FunctionalLinearModel,
    QuasiPhysicalSurrogate,
    SpatialTemporalGP,
)
from ridgeline.estimators.functional.defaults import (
    CurveSurrogate,
    ResonanceSurrogate,
    TwoStageSurrogate,
)
from ridgeline.estimators.maximum_likelihood import MaximumLikelihoodGP
from ridgeline.estimators.subspace import SubspaceGP
from ridgeline.rational.fit import RationalFit

# A file names its kind in this table, and nothing is ever imported on its word.
_MODELS: list[type[SubspaceSurrogate | FunctionalSurrogate | RationalFit]] = [
    SubspaceGP,
    MaximumLikelihoodGP,
    ActiveSubspace,
    DeepKernelGP,
    BayesianSubspaceGP,
    ARDGP,
    LinearModel,
    RationalFit,
    CurveSurrogate,
    ResonanceSurrogate,
    TwoStageSurrogate,
    FunctionalLinearModel,
    SpatialTemporalGP,
    QuasiPhysicalSurrogate,
]
_KINDS = {model.kind: model for model in _MODELS}


def load(
    path: str | Path,
    *,
    device: str = "auto",
    kernel: gpytorch.kernels.Kernel | None = None,
    link: Callable[[Tensor, Tensor], Tensor] | None = None,
    network: torch.nn.Module | None = None,
) -> Any:
    """Load a model file, or the one in a run's directory.

    A model fitted with your own `kernel`, `link` or `network` needs it again: files hold no code.

    Args:
        path: The file, or a directory that contains `model.safetensors`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        kernel: The GPyTorch kernel that the model was fitted with.
        link: The link function of a `QuasiPhysicalSurrogate`.
        network: The feature network of a `DeepKernelGP`.

    Returns:
        The saved object: a surrogate, a `Calibration` or a `RationalFit`.

    Raises:
        ModelFileError: If the file is missing, corrupt or of a newer format, if its class is
            unknown, or if `kernel` or `network` does not match it.
        InputError: If `link` does not match it.
    """

    def restore_model(stored: model_file.SerializedModel) -> Model | RationalFit:
        if stored.kind == Calibration.kind:
            surrogate = cast(Surrogate, restore_model(Calibration.stored_model(stored)))
            return Calibration.restore(stored, surrogate)
        kinds: dict[str, Any] = {**USER_CLASSES, **_KINDS}
        if stored.kind not in kinds and ":" in stored.kind:
            module, _, name = stored.kind.partition(":")
            raise ModelFileError(
                f"{path} holds a {name} of the module {module!r}, and files hold no code. Import "
                "that module before loading it."
            )
        if stored.kind not in kinds:
            raise ModelFileError(f"{path} holds a {stored.kind!r} model. Upgrade ridgeline.")
        if not hasattr(kinds[stored.kind], "restore"):
            raise ModelFileError(f"{path} holds a {stored.kind}, which has no classmethod restore.")
        return kinds[stored.kind].restore(
            stored, device=device, kernel=kernel, link=link, network=network
        )

    stored = model_file.read(path)
    runs = stored.tensors.get("x", stored.tensors.get("model.x", ()))
    with limit_threads(len(runs)):
        return restore_model(stored)
