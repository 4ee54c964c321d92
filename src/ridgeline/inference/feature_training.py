"""Joint training of a feature network and the kernel on its features."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.errors import InputError, format_items, validate_integer, validate_positive
from ridgeline.kernels.stationary import inverse_multiquadric
from ridgeline.models.feature_map import compute_features
from ridgeline.numerics.gaussian import gaussian_density

type OptimizerFactory = Callable[..., torch.optim.Optimizer]

OPTIMIZERS: dict[str, OptimizerFactory] = {
    "adam": partial(torch.optim.Adam, betas=(0.9, 0.99)),
    "adamw": partial(torch.optim.AdamW, betas=(0.9, 0.99)),
    "rmsprop": torch.optim.RMSprop,
}


@dataclass(frozen=True)
class TrainingConfig:
    """Settings of `train_features`.

    Attributes:
        optimizer: A key of `OPTIMIZERS`, or a function of the parameters and `lr`.
        learning_rate: The first step's; it falls to 0 along a cosine.
        steps: The number of steps.
        group_penalty: The weight of the group lasso on each feature's row of the projection.
        min_noise_variance: The floor that keeps the covariance positive definite.
    """

    optimizer: str | OptimizerFactory
    learning_rate: float
    steps: int
    group_penalty: float = 10.0
    min_noise_variance: float = 1e-6

    def __post_init__(self) -> None:
        if not callable(self.optimizer) and self.optimizer not in OPTIMIZERS:
            raise InputError(
                f"optimizer must be one of {format_items(OPTIMIZERS)} or a torch optimiser's "
                f"class; got {self.optimizer!r}."
            )
        validate_positive(self.learning_rate, "learning_rate")
        validate_integer(self.steps, "steps", minimum=0)


class TrainedNetwork(NamedTuple):
    network: torch.nn.Module
    loss: float


def train_features(
    network: torch.nn.Module,
    inputs: Tensor,
    targets: Tensor,
    projection: Tensor,
    config: TrainingConfig,
    observe: Callable[[float, dict[str, float]], None] | None = None,
) -> TrainedNetwork:
    """Train a copy of `network` by the marginal likelihood of a GP on its projected features.

    The projection, which holds the length scales, and the signal and noise variances train with it.

    Args:
        network: A map from `(n, D)` to `(n, k)`. A penalty draws it towards its starting weights.
        inputs: Standardised, of shape `(n, D)`.
        targets: Standardised, of shape `(n,)`.
        projection: Its start, of shape `(D + k, d)`, for the inputs beside the features.
        config: The optimiser's settings.
        observe: Called at every step with the loss per run and the kernel's hyperparameters.
    """
    network = copy.deepcopy(network).to(inputs).eval()
    projection = projection.clone().requires_grad_()
    log_scales = inputs.new_tensor([0.0, -1.0]).requires_grad_()  # a noisy start has fewer minima
    initial_weights = [each.detach().clone() for each in network.parameters()]
    factory = config.optimizer if callable(config.optimizer) else OPTIMIZERS[config.optimizer]
    optimizer = factory([projection, log_scales, *network.parameters()], lr=config.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(1, config.steps))

    def compute_loss() -> Tensor:
        latents = compute_features(network, inputs) @ projection
        latents = latents - latents.mean(0)
        covariance = inverse_multiquadric(latents, latents, log_scales[0]) + 1
        noise = (2 * log_scales[1:]).exp() + config.min_noise_variance
        loss = -gaussian_density(covariance, noise, targets).log_density
        pairs = zip(network.parameters(), initial_weights, strict=True)
        drift = sum((weights - initial).square().sum() for weights, initial in pairs)
        return loss + config.group_penalty * projection.norm(dim=1).sum() + drift

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := compute_loss()).backward()
        return loss.detach()

    for _ in range(int(config.steps)):
        loss = optimizer.step(compute_gradients)  # type: ignore[arg-type]
        schedule.step()
        if observe is not None:
            signal, noise = log_scales.tolist()
            observe(
                float(loss) / len(inputs),
                {"log_signal_variance": signal, "log_noise_variance": 2 * noise},
            )
    return TrainedNetwork(network, float(compute_loss().detach().nan_to_num(torch.inf)))
