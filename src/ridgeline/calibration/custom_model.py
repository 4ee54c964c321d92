"""Sampling a user's Pyro model with the batched sampler.

The user's function describes one draw. It is run with a likelihood that only records its
arguments, which gives a `State` and the prior's potential. The real likelihood is then evaluated
once for all chains, exactly as for the default priors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to

from ridgeline.calibration.likelihood import State, Unknowns
from ridgeline.calibration.priors import validate_prior_mass
from ridgeline.calibration.pyro_models import CalibrationProblem, PyroModel, make_unique_name
from ridgeline.core.domain import detect_out_of_range
from ridgeline.core.errors import InputError
from ridgeline.inference.mcmc import disable_validation


@dataclass(frozen=True)
class CustomModelConfig:
    """Settings for a user's Pyro model.

    Attributes:
        prior_draw_count: Forward draws, which scale the sampler's coordinates, give the starts of
            the mode search, and stand for the prior in the result.
        max_looped_chains: The default chain count of a function that `torch.vmap` cannot batch,
            whose cost grows with each chain.
        max_jump_dimension: Above this dimension importance resampling seldom accepts a proposal.
    """

    prior_draw_count: int = 1000
    max_looped_chains: int = 8
    max_jump_dimension: int = 40


CUSTOM_MODEL = CustomModelConfig()


class _SiteRecorder(Messenger):
    """Records one execution: forward sampling, or with latent sites set from `coordinates`.

    `coordinates` has the unconstrained value of each latent site, and `log_density` is the density
    of those, so it includes the Jacobians.
    """

    def __init__(self, likelihood_site: str, coordinates: Mapping[str, Tensor] | None) -> None:
        super().__init__()
        self._likelihood_site, self._is_forward = likelihood_site, coordinates is None
        self._site_names: set[str] = set()
        self.coordinates, self.values = dict(coordinates or {}), dict[str, Tensor]()
        self.log_density = torch.zeros((), dtype=torch.float64, device="cpu")
        self.has_likelihood = False

    def _pyro_param(self, site: Message) -> None:
        raise InputError(
            f"pyro_model calls pyro.param({site['name']!r}), which MCMC cannot fit. "
            "Use pyro.sample with a prior, or a constant."
        )

    def _pyro_sample(self, site: Message) -> None:
        name = str(site["name"])
        if site_is_subsample(site):
            return
        if name in self._site_names:
            raise InputError(f"pyro_model has more than one site named {name!r}.")
        self._site_names.add(name)
        if any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"]):
            raise InputError(f"Site {name!r} is in a subsampled plate, which MCMC cannot use.")
        if name == self._likelihood_site:
            self.has_likelihood = True
            is_scaled = isinstance(site["scale"], Tensor) or site["scale"] != 1
            if is_scaled or site["mask"] is not None or site["cond_indep_stack"]:
                raise InputError("Call observe outside any plate, poutine.scale or poutine.mask.")
        elif not site["is_observed"] and not self._is_forward:
            if name not in self.coordinates:
                raise InputError(f"pyro_model must sample site {name!r} in every execution.")
            transform, coordinate = _get_bijection(site), self.coordinates[name]
            site["value"] = value = transform(coordinate)
            log_jacobian = transform.log_abs_det_jacobian(coordinate, value).sum()
            self.log_density = self.log_density + log_jacobian

    def _pyro_post_sample(self, site: Message) -> None:
        name, value = str(site["name"]), cast(Tensor, site["value"])
        if site_is_subsample(site) or name == self._likelihood_site:
            return
        if isinstance(value, Tensor) and value.device.type != "cpu":
            raise InputError(f"Site {name!r} is on {value.device}; pyro_model must use the CPU.")
        if (site["infer"] or {}).get("_deterministic"):
            self.values[name] = value
            return
        if not site["is_observed"]:
            self.values[name] = value
            if self._is_forward:
                self.coordinates[name] = _get_bijection(site).inv(value.double())
        if not self._is_forward:
            log_density = site["fn"].log_prob(value)  # type: ignore[attr-defined]
            log_density = scale_and_mask(log_density, site["scale"], site["mask"])
            self.log_density = self.log_density + log_density.sum()


def _get_bijection(site: Message) -> Transform:
    """Return the map from unconstrained coordinates onto the support of a latent site."""
    try:
        return biject_to(site["fn"].support)  # type: ignore[attr-defined]
    except NotImplementedError:
        raise InputError(
            f"Site {site['name']!r} is discrete, or its support has no bijection from the real "
            "numbers. NUTS needs continuous sites."
        ) from None


class CompiledModel:
    """A user's Pyro model as a batched function of the sampler's positions.

    A position concatenates the unconstrained values of the latent sites, standardised by their
    median and interquartile range under the prior, because the mode search assumes a unit scale.

    Attributes:
        function: The user's function.
        prior_positions: Forward draws `(m, d)` of the position.
        prior_theta: The same draws `(m, q)` of the unknown inputs.
        is_vectorised: Whether `torch.vmap` can batch the function. Otherwise it runs in a loop.
    """

    def __init__(self, function: PyroModel, unknowns: Unknowns, seed: int) -> None:
        self.function, self._states = function, list[State]()
        self._problem = CalibrationProblem(unknowns, self._record_state)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            draws = [self._execute(None)]  # with the caller's validation, for Pyro's own messages
            with disable_validation():
                draws += [self._execute(None) for _ in range(CUSTOM_MODEL.prior_draw_count - 1)]
                states, recorders = zip(*draws, strict=True)
                prior = State(*map(torch.cat, zip(*states, strict=True))).to(self._problem.device)
                _validate_prior_draws(prior, unknowns)
                self.prior_theta = prior.theta
                self.prior_positions = self._fit_standardisation(recorders).to(prior.theta)
                self.is_vectorised = self._detect_vectorisation()

    def _record_state(self, state: State) -> Tensor:
        self._states.append(state)
        return state.prior

    def _execute(self, coordinates: Mapping[str, Tensor] | None) -> tuple[State, _SiteRecorder]:
        recorder = _SiteRecorder(self._problem.get_site_name("measurements"), coordinates)
        self._states.clear()
        with recorder:
            self.function(self._problem)
        if len(self._states) != 1 or not recorder.has_likelihood:
            raise InputError("pyro_model must call problem.observe exactly once, and not block it.")
        if missing := recorder.coordinates.keys() - recorder.values.keys():
            raise InputError(f"pyro_model must sample site {min(missing)!r} in every execution.")
        return self._states.pop()._replace(prior=-recorder.log_density[None]), recorder

    def _fit_standardisation(self, recorders: tuple[_SiteRecorder, ...]) -> Tensor:
        """Set the layout and scale of a position, and return the forward draws as positions."""
        layouts = [{name: x.shape for name, x in each.values.items()} for each in recorders]
        if any(layout != layouts[0] for layout in layouts):
            raise InputError("pyro_model must have the same sites and shapes in every execution.")
        self._shapes = {name: value.shape for name, value in recorders[0].coordinates.items()}
        if not self._shapes:
            raise InputError("pyro_model has no latent site. Call pyro.sample at least once.")
        rows = torch.stack(
            [
                torch.cat([each.coordinates[name].flatten() for name in self._shapes])
                for each in recorders
            ]
        )
        rows = rows[rows.isfinite().all(1)]  # a draw may round to the boundary of its support
        low, self._centre, high = rows.quantile(rows.new_tensor([0.25, 0.5, 0.75]), dim=0)
        self._scale = (high - low) / 1.349  # the interquartile range of a standard normal
        if not (self._scale > 0).all():
            raise InputError("A latent site of pyro_model is constant. Use pyro.deterministic.")
        return (rows - self._centre) / self._scale

    def _detect_vectorisation(self) -> bool:
        positions = self.prior_positions[:2].cpu()
        first, second = (torch.cat(self._evaluate(positions[0])[0], -1) for _ in range(2))
        if not torch.allclose(first, second, rtol=1e-12, atol=0, equal_nan=True):
            raise InputError("pyro_model draws random numbers outside pyro.sample.")
        try:
            torch.vmap(self._evaluate)(positions)
        except RuntimeError:  # control flow on a sampled value, or an operation without a rule
            return False
        return True

    def _evaluate(self, position: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the fields of the `State`, each as a vector, and the value of each site."""
        sizes = [shape.numel() for shape in self._shapes.values()]
        parts = (self._centre + self._scale * position).split(sizes)
        state, recorder = self._execute(
            {
                name: part.reshape(shape)
                for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
            }
        )
        return [value.flatten() for value in state], recorder.values

    def evaluate(self, positions: Tensor) -> tuple[State, dict[str, Tensor]]:
        """Run the model at `positions` `(C, d)`.

        Returns:
            The state, on the device of `positions`, and each latent or deterministic site's values
            `(C, *site_shape)`, on the CPU.
        """
        with disable_validation():
            if self.is_vectorised:
                columns, sites = torch.vmap(self._evaluate)(positions.cpu())
            else:
                rows, values = zip(*map(self._evaluate, positions.cpu()), strict=True)
                columns = [torch.stack(column) for column in zip(*rows, strict=True)]
                sites = {name: torch.stack([each[name] for each in values]) for name in values[0]}
        theta, discrepancy, noise, prior = columns
        return State(theta, discrepancy, noise, prior[:, 0]).to(positions.device), sites


def _validate_prior_draws(prior: State, unknowns: Unknowns) -> None:
    """Apply the checks of `priors` to a model's forward draws."""
    response = unknowns.response
    if prior.noise.isnan().any() or prior.discrepancy.isnan().any() or not prior.noise.any(0).all():
        raise InputError(
            "pyro_model must pass noise > 0 and discrepancy >= 0 to observe. "
            "Use priors with positive support."
        )
    runs = response.model.training_inputs[:, response.priors.places]
    is_outside = detect_out_of_range(prior.theta[:, : runs.shape[1]], *runs.aminmax(dim=0))
    names = response.priors.names[: runs.shape[1]]
    validate_prior_mass(names, 1 - is_outside.double().mean(0), runs)
    response.model.domain.validate_inputs(response.inputs(response.data.x, prior.theta[:64]))


@dataclass(frozen=True)
class CustomUnknowns(Unknowns):
    """Unknowns whose positions and prior are those of a user's model."""

    model: CompiledModel = field(repr=False)

    def decode_positions(self, positions: Tensor) -> State:
        return self.model.evaluate(positions)[0]


@dataclass(frozen=True)
class SampledUnknowns(Unknowns):
    """Unknowns whose position is θ, σ and λ themselves, so predicting needs no user code."""

    def decode_positions(self, positions: Tensor) -> State:
        block_count = len(self.response.free)
        sizes = [len(self.response.priors.names), block_count, block_count]
        theta, discrepancy, noise = positions.split(sizes, 1)
        return State(theta, discrepancy, noise, torch.full_like(theta[:, 0], torch.nan))


class CustomDraws(NamedTuple):
    """What a `Calibration` keeps of a user's model.

    Attributes:
        sites: The posterior draws `(n, *site_shape)` of each latent or deterministic site.
        prior_theta: Forward draws `(m, q)` of the unknown inputs.
        function: The user's function, or None in a loaded model, because files hold no code.
    """

    sites: dict[str, Tensor]
    prior_theta: Tensor
    function: PyroModel | None

    def compute_prior_scores(self, theta: Tensor) -> Tensor:
        """Return the normal scores `(n, q)` of the ranks of `theta` among the prior's draws."""
        ordered = self.prior_theta.mT.sort().values.contiguous()
        ranks = torch.searchsorted(ordered, theta.mT.contiguous()).mT.to(theta)
        return torch.special.ndtri((ranks + 0.5) / (len(self.prior_theta) + 1))

    def add_site_columns(self, columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Extend `columns` of draws `(n,)` by each element of each site, named as "site[0,1]".

        A site that has the name and the values of existing columns is omitted. One that has only
        their name gets a trailing underscore.
        """
        extended = dict(columns)
        for name, values in self.sites.items():
            values = values.double()
            namesakes = [each for key, each in columns.items() if name in (key, key.split("[")[0])]
            elements = {index: values[:, *index] for index in np.ndindex(values.shape[1:])}
            if all(
                any(torch.allclose(element, each, rtol=1e-9, atol=0) for each in namesakes)
                for element in elements.values()
            ):
                continue
            name = make_unique_name(name, {key.split("[")[0] for key in extended} | {*extended})
            for index, element in elements.items():
                extended[f"{name}[{','.join(map(str, index))}]" if index else name] = element
        return extended
