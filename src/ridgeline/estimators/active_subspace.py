"""`ActiveSubspace`: the classic method, which needs the simulator's gradients."""

import gpytorch
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.core.errors import InputError, validate_integer, validate_probability
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.randomness import create_generator
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.inference.directions import principal_directions
from ridgeline.inference.exact_gp import PlainFit, PlainModel
from ridgeline.inference.model_selection import ModelSelectionResult
from ridgeline.inference.stacking import StackingResult
from ridgeline.kernels.base_kernels import Link, SmoothLink

# The bootstrap works among this many leading directions, and reports on half of them.
_BOOTSTRAP_DIM = 100
_RANK_TOLERANCE = 1e-13  # of the largest eigenvalue


def _bootstrap(gradients: Tensor, basis: Tensor, count: int, seed: int) -> dict[str, Tensor]:
    """Each replicate's eigenvalues, and its leading subspaces' distances from the sample's."""
    reduced, generator = gradients @ basis[:, :_BOOTSTRAP_DIM], create_generator(seed)
    eigenvalues, distances = [], []
    for _ in range(count):
        rows = torch.randint(len(reduced), (len(reduced),), generator=generator, device="cpu")
        values, vectors = principal_directions(reduced[rows.to(reduced.device)])
        eigenvalues.append(values)
        dims = range(1, min(len(values), 12) + 1)
        distances.append([torch.linalg.svdvals(vectors[:d, :d])[-1] for d in dims])
    cosines = torch.stack([torch.stack(each) for each in distances])
    return {
        "replicates": torch.stack(eigenvalues)[:, : _BOOTSTRAP_DIM // 2],
        "distances": (1 - cosines.square()).clamp_min(0).sqrt().mean(0),
    }


def _fit_link_gp(model: PlainModel, projection: Tensor) -> StackingResult:
    """The GP on these active variables, from a smooth and from a rough start."""
    starts = model.start(projection[None]), model.start(projection[None], length=0.5, noise=0.01)
    fits = [model.fit_scales(start, 40) for start in starts]
    return model.stack(PlainFit(*map(torch.cat, zip(*fits, strict=True))), projection_known=True)


class ActiveSubspace(SubspaceSurrogate):
    """A GP on the leading eigenvectors of the gradients' mean outer product.

    `fit` needs `gradients` `(n, D)`, or `(n, P, D)` for several outputs, in the user's units. A run
    whose gradient is NaN still informs the GP.

    Args:
        active_dim: The dimension of the subspace. None selects the smallest whose leave-one-out
            error is within one standard error of the best.
        max_dim: The largest dimension to select.
        bootstrap: The number of bootstrap replicates.
        kernel: A GPyTorch kernel on the active variables. The default is the squared exponential.
        keep_outliers, seed, device: As for `SubspaceSurrogate`.
    """

    kind = "active_subspace"
    uses_gradients = True
    default_link = SmoothLink

    def __init__(
        self,
        *,
        active_dim: int | None = None,
        max_dim: int = 6,
        bootstrap: int = 200,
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
        self.max_dim = max_dim
        self.bootstrap = bootstrap

    @property
    def eigenvalues(self) -> np.ndarray | list[np.ndarray]:
        """The eigenvalues `(D,)`, largest first, for gradients by the standardised inputs."""
        return self._unwrap_single_output(
            [table["eigenvalues"] for table in self._get_selections("eigenvalues")]
        )

    def spectrum(self, level: float = 0.95) -> pd.DataFrame | list[pd.DataFrame]:
        """Tabulate the leading eigenvalues with their bootstrap intervals, by dimension.

        Args:
            level: The probability of the intervals, in (0, 1).

        Returns:
            A DataFrame, or a list of them for several outputs, with columns "eigenvalue", "low",
                "high" and "subspace_distance": the replicates' mean distance from the subspace of
                that dimension.
        """
        tail, frames = (1 - validate_probability(level, "level")) / 2, []
        for table in self._get_selections("eigenvalues", "replicates", "distances"):
            draws = np.atleast_2d(table["replicates"])
            low, high = np.quantile(draws, [tail, 1 - tail], axis=0)
            columns = table["eigenvalues"][: len(low)], low, high, table["distances"]
            names = "eigenvalue", "low", "high", "subspace_distance"
            frame = pd.DataFrame(dict(zip(names, map(pd.Series, columns), strict=True)))
            frames.append(frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="dimension")))
        return self._unwrap_single_output(frames)

    def _search_output(self, model: PlainModel, gradients: Tensor) -> ModelSelectionResult:
        gradients = gradients[gradients.isfinite().all(1)]
        if len(gradients) < 2 or not gradients.any():
            raise InputError("The classic method needs two runs with a finite, non-zero gradient.")
        values, basis = principal_directions(gradients)
        rank, expected = (
            int((values > _RANK_TOLERANCE * values[0]).sum()),
            self._get_requested_dim(),
        )
        max_dim = min(validate_integer(self.max_dim, "max_dim"), rank, len(model.x) - 1)
        dims = [expected] if expected else list(range(1, max_dim + 1))
        stacks = [_fit_link_gp(model, basis[:, :dim]) for dim in dims]
        squares = torch.stack([stack.residuals.square() for stack in stacks])
        errors = squares.mean(1).nan_to_num(torch.inf)
        limit = errors.min() + squares[errors.argmin()].std() / len(model.x) ** 0.5
        selected = int((errors <= limit).int().argmax())
        replicates = _bootstrap(
            gradients, basis, validate_integer(self.bootstrap, "bootstrap"), self.seed
        )
        return ModelSelectionResult(
            stacks[selected],
            subspace=basis[:, : dims[selected]],
            gradients=gradients,
            selection={"eigenvalues": values} | replicates,
        )

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        assert gradients is not None  # `fit` requires them, because `uses_gradients` is True
        results = []
        for k, column in enumerate(y.mT):
            results.append(self._search_output(PlainModel.of(x, column, link), gradients[:, k]))
            if callback is not None:
                loss = results[-1].stack.members[0].loss / len(x)
                callback(Progress("active variables", loss, (k + 1) / y.shape[1]))
        return results
