"""A ridgeline model as one of BoTorch's."""

import torch
from botorch.models.ensemble import EnsembleModel
from torch import Tensor

from ridgeline.analysis.quantity import Output, build_quantity, resample_for
from ridgeline.core.protocol import Model


class Ensemble(EnsembleModel):
    """Its posterior is a set of the model's noise-free functions: joint, and differentiable."""

    def __init__(self, model: Model, output: Output, samples: int, seed: int) -> None:
        super().__init__()
        model = resample_for(model, output)
        model.warn_about_removed_runs()
        self._quantity, self._functions = (
            build_quantity(model, output),
            model.sample(samples, seed=seed),
        )
        self._num_outputs = len(self._quantity.names)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def forward(self, X: Tensor) -> Tensor:
        """Values (…, samples, q, outputs) at points (…, q, D)."""
        rows = X.reshape(-1, X.shape[-1])
        places = torch.arange(len(rows), device=X.device)
        if not (X.requires_grad and torch.is_grad_enabled()):  # the baseline is in every batch
            rows, places = rows.unique(dim=0, return_inverse=True)
        values = self._quantity.of_draws(self._functions(rows))[:, places]
        return values.unflatten(1, X.shape[:-1]).movedim(0, -3).to(X)
