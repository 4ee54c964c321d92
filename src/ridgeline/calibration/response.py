"""The measured response as a function of Z extended latent variables.

They are the surrogate's latents, each port's delay and loss, and the coefficients of a few cosines
over the index, for a discrepancy that the surrogate's latents cannot express.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ridgeline.calibration.measurements import Measurements
from ridgeline.calibration.priors import Priors
from ridgeline.core.arrays import Columns, get_tensor_options, real_parts
from ridgeline.core.protocol import Surrogate
from ridgeline.estimators.functional.base import FunctionalSurrogate


@dataclass(frozen=True)
class ObservationConfig:
    """The size of the extended latent space, and how it is differentiated.

    Attributes:
        max_free_latents: The limit of surrogate latents that may deviate from their mean.
        cosine_coefficient_count: The target number of cosine coefficients over all entries.
        max_cosine_count: The limit of cosines for one entry.
        jacobian_step: The forward-difference step, in the latents' units.
        chunk_element_count: The number of response values decoded at once, which bounds memory.
    """

    max_free_latents: int = 96
    cosine_coefficient_count: int = 64
    max_cosine_count: int = 12
    jacobian_step: float = 1e-4
    chunk_element_count: int = 2**20


OBSERVATION = ObservationConfig()


def get_design_columns(model: Surrogate, priors: Priors) -> Columns:
    """Return the model's inputs that have no prior."""
    names = [name for k, name in enumerate(model.inputs_.names) if k not in priors.places]
    return model.inputs_.select(names)


@dataclass(frozen=True)
class ObservationModel:
    """The map from latents to measurements, in B independent blocks of M real values.

    A block is one scalar output, or a whole curve.

    Attributes:
        model: The fitted surrogate, which is a `FunctionalSurrogate` if `has_curves`.
        priors: The priors of θ and of the ports.
        data: The measurements.
        spread: The response's standard deviation over the runs.
        free: The indices `(B, K)` of the latents that may deviate from the surrogate's mean.
        unit: The change `(B, K)` of each that changes the response by about `spread`.
        amplitude: Each one's standard deviation `(B, K)`, in `unit`, under a discrepancy of size
            `spread`.
    """

    model: Surrogate
    priors: Priors
    data: Measurements
    spread: Tensor
    free: Tensor
    unit: Tensor
    amplitude: Tensor

    @cached_property
    def design(self) -> list[int]:
        """The column indices of the design inputs."""
        return [k for k in range(len(self.model.inputs_.names)) if k not in self.priors.places]

    @cached_property
    def latent_count(self) -> int:
        """The number of the surrogate's latents."""
        return self.model.count_latents()

    @property
    def port_count(self) -> int:
        return (len(self.priors.names) - len(self.priors.places)) // 2

    @property
    def has_curves(self) -> bool:
        return self.data.index is not None

    @property
    def curve_model(self) -> FunctionalSurrogate:
        """The surrogate, where `has_curves` is true."""
        return cast(FunctionalSurrogate, self.model)

    @property
    def block_std(self) -> Tensor:
        """The standard deviation `(B,)` of each block over the runs."""
        return self.spread.mean()[None] if self.has_curves else self.spread

    @cached_property
    def values_per_index(self) -> int:
        """How many real numbers a curve has at one index."""
        model = self.curve_model
        return len(model.entries) * (1 + model.is_complex) if self.has_curves else 0

    @property
    def cosine_count(self) -> int:
        if not self.has_curves:
            return 0
        count = OBSERVATION.cosine_coefficient_count // self.values_per_index
        return min(OBSERVATION.max_cosine_count, max(1, count))

    @cached_property
    def _order(self) -> Tensor:
        return torch.tensor(self.design + self.priors.places, device=self.free.device).argsort()

    def inputs(self, x: Tensor, theta: Tensor) -> Tensor:
        """The model's inputs (C·m, D) for each of θ (C, q) at design inputs (m, ·)."""
        theta = theta[:, None, : len(self.priors.places)].expand(-1, len(x), -1)
        return torch.cat([x.expand(len(theta), -1, -1), theta], 2).flatten(0, 1)[:, self._order]

    def mean(self, x: Tensor, theta: Tensor) -> Tensor:
        """The extended latents (C, m, Z) without any discrepancy."""
        latents = self.model.compute_latent_mean(self.inputs(x, theta))
        latents = latents.mT.unflatten(0, (len(theta), len(x)))
        if not self.has_curves:
            return latents
        ports = theta[:, None, len(self.priors.places) :].expand(-1, len(x), -1)
        cosines = latents.new_zeros(*latents.shape[:2], self.cosine_count * self.values_per_index)
        return torch.cat([latents, ports, cosines], 2)

    def scale_free_latents(self, z: Tensor) -> Tensor:
        """The free latents (…, B, m, K) of z (…, m, Z), in their units."""
        return (z[..., self.free] / self.unit).transpose(-2, -3)

    def add_scaled_steps(self, z: Tensor, steps: Tensor) -> Tensor:
        """Add `steps` `(…, B, m, K)`, in units, to the free latents of `z` `(…, m, Z)`."""
        steps = (steps.transpose(-2, -3) * self.unit).flatten(-2)
        return z.expand(*steps.shape[:-1], -1).index_add(-1, self.free.flatten(), steps)

    def decode(self, z: Tensor, index: Tensor | None) -> Tensor:
        """The real process (…, m, …), without the ports."""
        if index is None:
            return self.model.decode(z.mT)
        values = self.curve_model.decode(z[..., : self.latent_count].mT, index)
        grid = self.model.index_
        orders = math.pi * torch.arange(self.cosine_count, **get_tensor_options(index))
        cosines = ((index[:, None] - grid[0]) / (grid[-1] - grid[0]) * orders).cos()
        coefficients = z[..., self.latent_count + 2 * self.port_count :]
        extra = cosines @ coefficients.unflatten(-1, (self.cosine_count, -1))
        if values.is_complex():
            extra = torch.view_as_complex(extra.unflatten(-1, (-1, 2)))
        return values + extra.view(values.shape)

    def measured(self, z: Tensor) -> Tensor:
        """For z (C, n, Z), what would be measured (C, n, …), in the shape of the data."""
        data, values = self.data, self.decode(z, self.data.index)
        if data.index is None:
            return values.view(*z.shape[:2], -1)
        if self.port_count:
            ports = z[..., None, self.latent_count : self.latent_count + 2 * self.port_count]
            delay, loss = ports.chunk(2, -1)
            sign = 2j if self.curve_model.summary.conjugated else -2j
            phase_rate = sign * math.pi * data.index[:, None]
            transmission = (phase_rate * delay - loss * (math.log(10) / 20)).exp()
            two_way = transmission[..., None] * transmission[..., None, :]
            values = values * two_way.view(values.shape)
        if data.view is None:
            return values
        return _apply_view(self.model, data.view, values.flatten(0, 1)).unflatten(0, z.shape[:2])

    def split_blocks(self, values: Tensor) -> Tensor:
        """Values (C, n, …) as real numbers (C, B, n, M)."""
        return real_parts(values).flatten(2)[:, None] if self.has_curves else values.mT[..., None]

    @cached_property
    def weights(self) -> Tensor:
        """The inverse `(B, n, M)` of the noise, or else of `spread`; zero at gaps."""
        y, noise = self.data.y, self.data.noise
        weights = y.isfinite() / (self.spread if noise is None else noise)
        return self.split_blocks(
            (torch.complex(weights, weights) if y.is_complex() else weights)[None]
        )[0]

    def compute_residuals(self, z: Tensor) -> Tensor:
        """Return the weighted residuals `(C, B, n, M)` at latents `z` `(C, n, Z)`."""
        residuals = self.data.y.nan_to_num() - self.measured(z)
        if (self.data.view or "").lower().endswith("phase"):
            residuals = (residuals + 180).remainder(360) - 180
        return self.weights * self.split_blocks(residuals)

    def select_observations(self, rows: slice) -> "ObservationModel":
        """Return a copy with only these `rows` of the measurements."""
        data, noise = self.data, self.data.noise
        noise = None if noise is None else noise[rows]
        return self.with_data(replace(data, x=data.x[rows], y=data.y[rows], noise=noise))

    def with_data(self, data: Measurements) -> "ObservationModel":
        """Return a copy with other measurements."""
        other = replace(self, data=data)
        vars(other)["latent_count"] = self.latent_count
        return other

    def compute_shifted_residuals(self, z: Tensor, sizes: Tensor) -> Tensor:
        """Return residuals `(K, B, n, M)` with each free latent shifted by `sizes` `(B, K)`."""
        steps = torch.diag_embed(sizes).movedim(2, 0)[:, :, None].expand(-1, -1, len(z), -1)
        size = self.weights.numel() * (self.values_per_index if self.data.view else 1)
        count = max(1, OBSERVATION.chunk_element_count // size)
        return torch.cat(
            [self.compute_residuals(self.add_scaled_steps(z, part)) for part in steps.split(count)]
        )

    def linearize(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residuals `(B, n, M)` and the Jacobian `(B, n, M, K)` at `z` `(n, Z)`."""
        residuals = self.compute_residuals(z[None])[0]
        step = OBSERVATION.jacobian_step
        shifted = self.compute_shifted_residuals(z, torch.full_like(self.unit, step))
        return residuals, shifted.sub_(residuals).div_(-step).movedim(0, -1).nan_to_num_(0, 0, 0)


def _apply_view(model: Surrogate, name: str, values: Tensor) -> Tensor:
    view = model.view(name)
    assert view is not None  # `read_measurements` has validated the name
    return view[0](values)


def _compute_response_std(model: Surrogate, data: Measurements) -> Tensor:
    """Return each output's standard deviation over the runs; a spectrum's entries share one."""
    runs = model.training_inputs[:: 1 + len(model.training_inputs) // 100]
    if data.index is None:
        values = model.estimate(runs).reshape(len(runs), 1, -1)
    else:
        index = data.index[:: 1 + len(data.index) // 200]
        values = cast(FunctionalSurrogate, model).estimate(runs, index)
        values = values if data.view is None else _apply_view(model, data.view, values)
    std, size = real_parts(values).var(0).mean(0), values.abs().amax((0, 1))
    std = (std.mean() if values.is_complex() else std).sqrt()
    return torch.where(std > 1e-13 * size, std, size + (size == 0))


def _select_free_latents(
    response: ObservationModel, z: Tensor, latent_std: Tensor
) -> ObservationModel:
    """Select and scale the latents whose variation over the runs changes the response most."""
    latent_count, ports = response.latent_count, 2 * response.port_count
    sizes = torch.cat([latent_std, z.new_ones(z.shape[1] - latent_count)]).clamp_min(1e-150)[None]
    sizes[0, latent_count : latent_count + ports] = (
        response.priors.quantiles[len(response.priors.places) :, -1] / 6
    )
    sizes[0, latent_count + ports :] = (
        response.spread.mean() if response.data.view is None else 1e-2
    )
    indices = torch.arange(z.shape[1], device=z.device)
    trial = replace(response, free=indices[None], unit=sizes)

    def size(values: Tensor) -> Tensor:
        return values.square().sum((1, 2, 3)).div(trial.weights.count_nonzero()).sqrt()

    effect = size(trial.linearize(z)[1].movedim(-1, 0))
    kept = effect[:latent_count].argsort(descending=True)[: OBSERVATION.max_free_latents]
    kept = kept[effect[kept] > 1e-8 * effect[kept[0]]] if effect[kept[0]] else kept[:1]
    free = torch.cat([kept, indices[latent_count:]])
    rank = 1 / (1 + indices[: len(kept)]).to(z)
    cosine = (1 / (1 + indices[: response.cosine_count]).to(z) ** 2).repeat_interleave(
        response.values_per_index
    )
    variance_fractions = (
        torch.cat([rank / rank.sum(), z.new_zeros(ports), cosine / cosine.sum()]) / 2
    )
    # An entry that was not measured has no effect, and keeps the size of the others.
    is_observed = effect[free] > 1e-8 * effect[free].max()
    unit = sizes[:, free] / effect[free].where(
        is_observed, effect[free][len(kept) :].max().clamp_min(1e-30)
    )
    trial = replace(trial, free=free[None], unit=unit)
    # A latent with a small effect has a large unit, so shrink it to where the response is linear.
    above, below = (
        trial.compute_shifted_residuals(z, sign * 0.1 * variance_fractions.sqrt()[None])
        for sign in (1, -1)
    )
    nonlinearity = (
        size(above + below - 2 * trial.compute_residuals(z[None])) / size(above - below)
    ).nan_to_num(0)
    shrink = (nonlinearity / 0.1).clamp(1, 1e3)
    return replace(trial, unit=unit / shrink, amplitude=variance_fractions.sqrt()[None])


def build_observation_model(
    model: Surrogate, priors: Priors, data: Measurements
) -> ObservationModel:
    """Build the observation model, and for curves select the free latents and their units."""
    latents = model.compute_latent_mean(model.training_inputs)
    indices = torch.arange(len(latents), device=latents.device)[:, None]
    one = latents[:, :1] * 0 + 1
    response = ObservationModel(
        model, priors, data, _compute_response_std(model, data), indices, one, one
    )
    if data.index is None:
        return response  # each latent is its output, standardised
    subset = replace(data.subsample(4, 128), noise=None)
    z = response.mean(subset.x, priors(latents.new_zeros(1, len(priors.names))))[0]
    return replace(_select_free_latents(response.with_data(subset), z, latents.std(1)), data=data)
