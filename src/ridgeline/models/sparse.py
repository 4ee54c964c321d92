"""Many runs: the best member of a subset's ensemble, on inducing points, trained by minibatches.

The model is linear in four groups of features: the link's and the remainder's inducing points, the
inputs, and the link's linearisation in the directions. A pass over the runs sums their products.
That gives a Gauss-Newton step, the groups' variances by evidence, and the posterior covariance.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.core import model_file
from ridgeline.core.progress import Callback, Progress
from ridgeline.kernels.base_kernels import LinkCovariance
from ridgeline.kernels.stationary import inverse_multiquadric
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.models.refinement import Refinement

PASSES, _BATCH_SIZE, _INDUCING, _MAX_PROJECTION_ENTRIES = 5, 2048, 400, 2000


class _SparseEvaluation(NamedTuple):
    mean: Tensor
    half: Tensor
    points: Tensor
    features: list[Tensor]


class Features:
    """Each group's, of unit prior variance, for one member at these `directions`.

    `link` has the weights of the link's features, about which it is linearised.
    """

    def __init__(self, base: StackedEnsemble, state: Mapping[str, Tensor]) -> None:
        self._member = base.posteriors[int(state["member"])]
        hyper = self._hyper = self._member.hyper
        self._directions, self._link = state["directions"], state["link"]
        self._scale = (0.5 * hyper.log_relevance[0]).exp()
        self._rows = (0.5 * hyper.log_row_variance[0]).exp()
        self._columns = (0.5 * hyper.log_column_variance[0]).exp()
        inducing_inputs = base.x[
            torch.linspace(0, len(base.x) - 1, _INDUCING, device=base.x.device).long()
        ]
        self._inducing = inducing_inputs * self._scale, inducing_inputs @ hyper.directions[0]
        self._whitening = []
        for group, points in enumerate(self._inducing[: 1 + bool(hyper.dim)]):
            values, vectors = torch.linalg.eigh(self._compute_kernel(group, points, points))
            kept = values > 1e-9 * values[-1]
            self._whitening.append((vectors / values.abs().sqrt())[:, kept])

    def _compute_link_covariance(self, a: Tensor, b: Tensor) -> LinkCovariance:
        hyper = self._hyper
        return self._member.link.covariance(a[None], b[None], hyper.link, hyper.log_link_variance)

    def _compute_kernel(self, group: int, a: Tensor, b: Tensor) -> Tensor:
        if group:
            return self._compute_link_covariance(a, b).matrix[0]
        return inverse_multiquadric(a, b, self._hyper.log_rest_variance[0])

    def kernels(self, a: Tensor, b: Tensor) -> list[Tensor]:
        """Those that the first groups stand for."""
        matrices = [self._compute_kernel(0, a * self._scale, b * self._scale)]
        if self._hyper.dim:
            matrices.append(self._compute_kernel(1, a @ self._directions, b @ self._directions))
        return matrices

    def __call__(self, x: Tensor) -> list[Tensor]:
        residual_features = (
            self._compute_kernel(0, x * self._scale, self._inducing[0]) @ self._whitening[0]
        )
        linear = pad(
            x * self._rows * (0.5 * self._hyper.log_linear_variance).exp(), (1, 0), value=1.0
        )
        if not self._hyper.dim:
            return [residual_features, linear]
        link = self._compute_link_covariance(x @ self._directions, self._inducing[1])
        slopes = link.gradient(self._link[None])[0] * self._columns
        direction_features = ((x * self._rows)[:, :, None] * slopes[:, None]).flatten(1)
        return [residual_features, link.matrix[0] @ self._whitening[1], linear, direction_features]

    def stepped(self, weights: list[Tensor]) -> dict[str, Tensor]:
        if not self._hyper.dim:
            return {}
        step = weights[3].view_as(self._directions) * self._rows[:, None] * self._columns
        return {"directions": self._directions + step, "link": self._whitening[1] @ weights[1]}


class SparsePosterior(Refinement[_SparseEvaluation]):
    kind = "sparse"

    def __init__(
        self, base: StackedEnsemble, state: Mapping[str, Tensor], own: torch.nn.Module | None = None
    ) -> None:
        super().__init__(base, state)
        self.warp, self.noise_variance, self._features = (
            base.warp,
            state["noise"],
            Features(base, state),
        )
        self._before = torch.stack(
            [k[0, 0] for k in self._features.kernels(base.x[:1], base.x[:1])]
        )
        features = self._features(base.x)
        self._usual = torch.stack(
            [
                self._compute_unexplained_variance(k, features).mean()
                for k in range(len(self._before))
            ]
        )

    def _compute_unexplained_variance(self, group: int, features: list[Tensor]) -> Tensor:
        return (self._before[group] - features[group].square().sum(1)).clamp_min(1e-12)

    def mean(self, points: Tensor) -> Tensor:
        return torch.cat(self._features(points), 1) @ self.state["weights"]

    def at(self, points: Tensor) -> _SparseEvaluation:
        features = self._features(points)
        stacked = torch.cat(features, 1)
        return _SparseEvaluation(
            stacked @ self.state["weights"], stacked @ self.state["root"], points, features
        )

    def _compute_excess_fractions(self, a: _SparseEvaluation) -> list[Tensor]:
        """The unexplained variance is part of the noise among the runs, but grows beyond them."""
        unexplained = [
            self._compute_unexplained_variance(k, a.features) for k in range(len(self._before))
        ]
        pairs = zip(unexplained, self._usual, self.state["variances"], strict=False)
        return [
            (scale * (1 - mean_variance / variance).clamp_min(1e-12))
            for variance, mean_variance, scale in pairs
        ]

    def variance(self, a: _SparseEvaluation) -> Tensor:
        extra = [
            fraction * self._compute_unexplained_variance(k, a.features)
            for k, fraction in enumerate(self._compute_excess_fractions(a))
        ]
        return sum(extra, a.half.square().sum(1))

    def covariance(self, a: _SparseEvaluation, b: _SparseEvaluation) -> Tensor:
        total, kernels = a.half @ b.half.mT, self._features.kernels(a.points, b.points)
        for k, (left, right) in enumerate(
            zip(self._compute_excess_fractions(a), self._compute_excess_fractions(b), strict=True)
        ):
            unexplained = kernels[k] - a.features[k] @ b.features[k].mT
            total = total + (left[:, None] * right).sqrt() * unexplained
        return total


def _one_pass(
    base: StackedEnsemble, state: dict[str, Tensor], x: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    features, products = Features(base, state), x.new_zeros(())
    for rows, values in zip(x.split(_BATCH_SIZE), targets.split(_BATCH_SIZE), strict=True):
        groups = features(rows)
        stacked = torch.cat([*groups, values[:, None]], 1)
        products = products + stacked.mT @ stacked
    sizes, gram, target_products = (
        [each.shape[1] for each in groups],
        products[:-1, :-1],
        products[:-1, -1],
    )
    variances, noise = state["variances"][: len(sizes)].clone(), state["noise"]
    for _ in range(4):  # MacKay's updates; the step in the directions keeps its prior
        prior = variances.repeat_interleave(torch.tensor(sizes, device=x.device)).sqrt()
        values, vectors = torch.linalg.eigh(gram * prior * prior[:, None])
        root = prior[:, None] * vectors / (1 + values.clamp_min(0) / noise).sqrt()
        weights = root @ (root.mT @ target_products) / noise
        effective_counts = 1 - root.square().sum(1) / prior**2
        squares = products[-1, -1] - weights @ (2 * target_products - gram @ weights)
        noise = (squares / (len(x) - effective_counts.sum())).clamp_min(1e-9)
        for k, (group_weights, count) in enumerate(
            zip(weights.split(sizes)[:3], effective_counts.split(sizes), strict=False)
        ):
            variances[k] = (
                (group_weights.square().sum() + variances[k]) / (count.sum() + 1)
            ).clamp(1e-6, 1e6)
    posterior = {"weights": weights, "root": root, "variances": variances, "noise": noise}
    stepped = features.stepped(list(weights.split(sizes)))
    return state | posterior | {f"next.{name}": each for name, each in stepped.items()}


def _create_initial_state(base: StackedEnsemble) -> dict[str, Tensor]:
    hypers = [each.hyper for each in base.posteriors]
    usable = base.weights.new_tensor(
        [0 < h.directions.numel() <= _MAX_PROJECTION_ENTRIES for h in hypers]
    )
    member = (base.weights + usable).argmax()
    hyper = hypers[member]
    state = {
        "member": member,
        "directions": hyper.directions[0],
        "noise": hyper.noise_variance[0, 0],
    }
    return state | {"link": base.y.new_zeros(_INDUCING), "variances": base.y.new_ones(4)}


def sparse(
    base: StackedEnsemble, x: Tensor, y: Tensor, folder: Path | None, callback: Callback | None
) -> SparsePosterior:
    """Train on all standardised runs. Each pass is kept in `folder`, and not made again."""
    state, targets, file, completed_passes = (
        _create_initial_state(base),
        base.warp.encode(y),
        None,
        0,
    )
    if folder is not None:
        digest = hashlib.sha256()
        for each in (x, y, *state.values()):
            digest.update(each.detach().cpu().contiguous().numpy())
        if (file := folder / f"{digest.hexdigest()[:16]}.safetensors").exists():
            _, settings, tensors = model_file.read(file)
            state, completed_passes = (
                {k: v.to(x.device) for k, v in tensors.items()},
                settings["passes"],
            )
    for count in range(completed_passes + 1, PASSES + 1):
        state = _one_pass(
            base, state | model_file.extract_prefixed_tensors(state, "next."), x, targets
        )
        if file is not None:
            model_file.write(
                file, model_file.SerializedModel("checkpoint", {"passes": count}, state)
            )
        if callback is not None:
            callback(Progress("inducing points", float(state["noise"].log()) / 2, count / PASSES))
    return SparsePosterior(
        base,
        {k: v for k, v in state.items() if not k.startswith("next.")}
        | {"runs": x.new_tensor(len(x))},
    )
