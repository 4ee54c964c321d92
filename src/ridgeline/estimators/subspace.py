"""`SubspaceGP`: the default surrogate for scalar outputs."""

from pathlib import Path

import gpytorch
from torch import Tensor

from ridgeline.core.progress import Callback
from ridgeline.estimators.base import MAX_RUNS, SubspaceSurrogate
from ridgeline.inference.directions import redirected
from ridgeline.inference.model_selection import Output
from ridgeline.kernels.base_kernels import DefaultLink
from ridgeline.models import derivative_gp
from ridgeline.models.sparse import SparsePosterior, sparse


class SubspaceGP(SubspaceSurrogate):
    """An ensemble of Gaussian processes on learned linear subspaces of the inputs.

    `fit` takes `gradients` for all runs or, with NaN for the others, for some. Above 8,000 runs it
    uses inducing points.

    Args:
        active_dim: The dimension of the subspace, or None to select it for each output.
        kernel: A GPyTorch kernel on the active variables. The default is
            `kernels.base_kernels.DefaultLink`.
        checkpoints: A directory in which a fit on inducing points saves each pass, to resume from.
        keep_outliers: How to treat error codes and diverged solves: None raises `InputError`, True
            keeps them, and False removes them and other outliers.
        seed: The seed of the points at which dimensions are compared, and of the samples. The
            predictions do not depend on it.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    kind = "subspace_gp"
    default_link = DefaultLink
    uses_gradients = None
    _max_runs, _max_runs_with_gradients = 10**6, derivative_gp.MAX_RUNS

    def __init__(
        self,
        *,
        active_dim: int | None = None,
        kernel: gpytorch.kernels.Kernel | None = None,
        checkpoints: str | Path | None = None,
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
        self.checkpoints = checkpoints

    def _refine_output(
        self,
        output: Output,
        x: Tensor,
        y: Tensor,
        gradients: Tensor | None,
        callback: Callback | None,
    ) -> Output:
        ensemble, scaling, is_finite = output.blend, output.scaling, y.isfinite()
        refined: SparsePosterior | derivative_gp.DerivativeGPPosterior | None = None
        if is_finite.sum() > MAX_RUNS:
            checkpoint_directory = (
                None if self.checkpoints is None else Path(self.checkpoints).expanduser()
            )
            refined = sparse(
                ensemble, scaling(x[is_finite]), y[is_finite], checkpoint_directory, callback
            )
        elif gradients is not None and len(ensemble.x) >= derivative_gp.MIN_RUNS:
            scaled_gradients = gradients[output.rows][:, scaling.kept] * scaling.spread
            error = output.directions.full_error * ensemble.y.std(correction=0)
            refined = derivative_gp.guided(ensemble, scaled_gradients, error)
        if refined is None:
            return output
        output = output._replace(refined=refined)
        return output._replace(directions=redirected(output.directions, output.process))
