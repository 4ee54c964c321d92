"""The default's ensemble on non-linear features of the inputs."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from ridgeline.core.errors import InputError, ModelFileError
from ridgeline.core.model_file import extract_prefixed_tensors
from ridgeline.models.ensemble import EnsembleEvaluation, StackedEnsemble
from ridgeline.models.refinement import Refinement


class PolynomialRBFFeatureMap(torch.nn.Module):
    """A few functions of each of x @ `axes`: its square and cube, and Gaussian bumps."""

    bumps: Tensor

    def __init__(self, axes: Tensor, bumps: Tensor) -> None:
        super().__init__()
        self.axes = torch.nn.Parameter(axes.clone())
        self.register_buffer("bumps", bumps)

    def forward(self, x: Tensor) -> Tensor:
        u = x @ self.axes
        bumps = [(-((u - centre) ** 2)).exp() for centre in self.bumps]
        return torch.cat([u * u - 1, u * (u * u - 3), *bumps], 1)


def frozen(network: torch.nn.Module, like: Tensor) -> torch.nn.Module:
    return copy.deepcopy(network).to(like).eval().requires_grad_(False)


def compute_features(network: torch.nn.Module, x: Tensor) -> Tensor:
    values = network(x)
    if not torch.is_tensor(values) or values.ndim != 2 or len(values) != len(x):
        raise InputError(f"The network must map inputs {tuple(x.shape)} to a tensor (n, k).")
    return torch.cat([x, values], 1)


class FeatureMapPosterior(Refinement[EnsembleEvaluation]):
    kind = "lifted"

    def __init__(
        self, base: StackedEnsemble, state: Mapping[str, Tensor], own: torch.nn.Module | None = None
    ) -> None:
        super().__init__(base, state)
        weights = extract_prefixed_tensors(state, "network.")
        if not state["own"]:
            own = PolynomialRBFFeatureMap(**weights)
        elif own is None or {k: v.shape for k, v in own.state_dict().items()} != {
            k: v.shape for k, v in weights.items()
        }:
            raise ModelFileError(
                "This model was fitted with your own network, and files hold no code. Give one "
                "like it: ridgeline.load(path, network=...), or the fit's model settings."
            )
        self.network = frozen(own, base.x)
        self.network.load_state_dict(weights)
        self.inner = StackedEnsemble(
            self.features(base.x), base.y, extract_prefixed_tensors(state, "blend."), base.link
        )
        self.warp, self.noise_variance = self.inner.warp, self.inner.noise_variance
        if not torch.allclose(self.features(base.x[:3]), state["example"], 1e-5, 1e-5):
            raise ModelFileError("This network is not the one that the model was fitted with.")

    def features(self, points: Tensor) -> Tensor:
        return (compute_features(self.network, points) - self.state["centre"]) * self.state["scale"]

    def latents(self, points: Tensor) -> Tensor:
        """The active variables of the feature-mapped inputs."""
        return self.features(points) @ self.state["projection"]

    def mean(self, points: Tensor) -> Tensor:
        return self.inner.mean(self.features(points))

    def at(self, points: Tensor) -> EnsembleEvaluation:
        return self.inner.at(self.features(points))

    def variance(self, a: EnsembleEvaluation) -> Tensor:
        return self.inner.variance(a)

    def covariance(self, a: EnsembleEvaluation, b: EnsembleEvaluation) -> Tensor:
        return self.inner.covariance(a, b)
