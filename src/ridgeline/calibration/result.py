"""A calibrated model: the posterior, and predictions of the real process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.calibration.custom_model import CustomDraws, SampledUnknowns
from ridgeline.calibration.findings import generate_findings
from ridgeline.calibration.joint import Joint
from ridgeline.calibration.likelihood import Likelihood, Reference, Unknowns
from ridgeline.calibration.measurements import Measurements
from ridgeline.calibration.members import PosteriorMembers
from ridgeline.calibration.priors import Priors
from ridgeline.calibration.pyro_models import (
    CalibrationProblem,
    joint_model,
    make_unique_name,
    modular_model,
)
from ridgeline.calibration.response import ObservationModel, get_design_columns
from ridgeline.calibration.search import build_likelihood
from ridgeline.core.arrays import Array, Data, convert_to_input_type
from ridgeline.core.errors import (
    FitError,
    InputError,
    format_items,
    validate_integer,
    validate_probability,
)
from ridgeline.core.model_file import SerializedModel, add_key_prefix, extract_prefixed_tensors
from ridgeline.core.prediction import Prediction
from ridgeline.core.protocol import Model, Surrogate
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.inference.mcmc import Chains, diagnose, failure
from ridgeline.representations import bands

if TYPE_CHECKING:
    from xarray import DataTree

PARTS = ("real", "simulator", "discrepancy")


@dataclass(frozen=True)
class PredictionConfig:
    """The ensemble sizes of a calibrated model's predictions.

    Attributes:
        mean_member_count: The draws of θ over which `estimate` averages.
        scalar_member_count: The function samples of `predict`, for scalar outputs.
        curve_member_count: The same for curves and for the joint model, whose samples cost more.
        chunk_element_count: The size of the largest intermediate tensor, which bounds memory.
    """

    mean_member_count: int = 32
    scalar_member_count: int = 600
    curve_member_count: int = 200
    chunk_element_count: int = 2**20


PREDICTION = PredictionConfig()


class Calibration(Model):
    """The posterior of the unknown inputs, and a model of the real process at the other inputs.

    Attributes:
        model: The surrogate.
        measurements: The validated measurements.
        names: The unknown inputs, which are the columns of `theta`.
        route: Whether curves were compared by their "elements" or their decoded "response".
        seed: The default seed of its samples.
    """

    kind = "calibration"

    def __init__(
        self,
        likelihood: Likelihood,
        joint: Joint | None,
        chains: Chains,
        tensors: bool,
        seed: int,
        custom: CustomDraws | None = None,
    ) -> None:
        self._likelihood, self._joint, self._chains = likelihood, joint, chains
        self._returns_tensors, self.seed, self._custom = tensors, seed, custom
        response = self._response = likelihood.response
        self.model, self.measurements = response.model, response.data
        self.inputs_ = get_design_columns(self.model, response.priors)
        self.outputs_, self.device_ = self.model.outputs_, self.model.device_
        self.names = response.priors.names[: len(response.priors.places)]
        self.route = "elements" if likelihood.stage.directions is None else "response"
        self._positions = chains.positions.flatten(0, 1)
        self._state = likelihood.unknowns.decode_positions(
            self._positions[:, : None if joint is None else joint.shared]
        )
        if response.has_curves:
            model = response.curve_model
            self.index_, self.entries = model.index_, model.entries
            self.is_complex, self.index_unit_ = model.is_complex, model.index_unit_

    @property
    def pyro_model(self) -> Callable[[], object]:
        """The model that was sampled, as a Pyro function without arguments.

        Raises:
            InputError: If it was the user's own function and this result was loaded from a file.
        """
        likelihood, device = self._likelihood, self.device_
        problem = CalibrationProblem(
            likelihood.unknowns, lambda state: likelihood.compute_log_likelihood(state.to(device))
        )
        if self._joint is not None:
            return partial(joint_model, problem, self._joint)
        if self._custom is None:
            return partial(modular_model, problem)
        if self._custom.function is None:
            raise InputError(
                "This calibration used a custom pyro_model, and a model file holds no code. Its "
                "draws and predictions are available; to trace the model, call calibrate again."
            )
        return partial(self._custom.function, problem)

    @property
    def theta(self) -> Array:
        """The draws `(chains · draws, len(names))` of the unknown inputs, chain after chain."""
        values = self._state.theta[:, : len(self.names)].clone()
        return convert_to_input_type(values, values if self._returns_tensors else None)

    @cached_property
    def draws(self) -> pd.DataFrame:
        """The draws of θ, the ports, the noise, the discrepancy and a custom model's sites."""
        response, state = self._response, self._state
        columns = dict(zip(response.priors.names, state.theta.mT, strict=True))
        scale = (
            state.discrepancy
            if self._joint is None
            else self._joint.compute_discrepancy_std(self._positions)
        )
        std = response.block_std
        suffixes = (
            [""] if len(response.free) == 1 else [f"[{name}]" for name in self.outputs_.names]
        )
        for name, values, is_present in (
            ("noise", state.noise.sqrt(), response.data.noise is None),
            ("discrepancy", scale, self._likelihood.unknowns.discrepancy),
        ):
            name = make_unique_name(name, columns)
            if is_present:
                columns |= {
                    name + suffix: each
                    for suffix, each in zip(suffixes, (values * std).mT, strict=True)
                }
        if self._custom is not None:
            columns = self._custom.add_site_columns(columns)
        index = pd.MultiIndex.from_product(
            [*map(range, self._chains.positions.shape[:2])], names=["chain", "draw"]
        )
        return pd.DataFrame(
            {name: convert_to_input_type(each, None) for name, each in columns.items()}, index
        )

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """R-hat and the effective sample sizes of each column of `draws` that is not fixed."""
        draws = self.draws.loc[:, self.draws.nunique() > 1]
        draws = draws if len(draws.columns) else self.draws
        values = torch.tensor(draws.to_numpy(), device="cpu")
        return diagnose(values.unflatten(0, self._chains.positions.shape[:2])).set_axis(
            draws.columns
        )

    @property
    def divergences(self) -> int:
        """The number of divergent trajectories after warm-up."""
        return int(self._chains.diverged.sum())

    @property
    def status(self) -> str:
        """Either "ok", or "failed" if the chains did not converge; predicting then raises."""
        return "failed" if failure(self.diagnostics, self._chains.diverged) else "ok"

    @cached_property
    def notes(self) -> list[str]:
        """Warnings about the posterior and the data. A convergence failure comes first."""
        response, failure_message = self._response, failure(self.diagnostics, self._chains.diverged)
        notes = [failure_message] if failure_message else []
        priors, theta = response.priors, self._state.theta
        if self._custom is None:
            scores = priors.scores(self._positions[:, : len(priors.names)])[0] @ priors.factor.mT
            is_fixed = priors.is_fixed
        else:
            scores = self._custom.compute_prior_scores(theta)
            is_fixed = torch.eq(*self._custom.prior_theta.aminmax(dim=0)).tolist()
        notes += generate_findings(response, scores, theta, is_fixed)
        if (excess := self._likelihood.compute_excess_noise_ratio()) > 2:
            notes.append(f"The measurements scatter {excess:.2g} times more than the given noise.")
        if (size := float(self._state.discrepancy.median(0).values.max())) > 0.5:
            notes.append(
                f"The discrepancy is {size:.2g} of the runs' spread, so the simulator explains "
                "little. Check the units, and the ports' reference planes."
            )
        return notes + self.measurements.notes + self.caveats

    def prior(self, count: int, *, seed: int | None = None) -> pd.DataFrame:
        """Draw from the priors of θ and the ports.

        Args:
            count: The number of draws. Under a custom `pyro_model` they are resampled from 1,000
                forward draws, which do not reflect its own observed sites or factors.
            seed: The default is the calibration's seed.

        Returns:
            A table with `count` rows and a column for each parameter.
        """
        priors, generator = self._response.priors, self._create_generator(seed)
        count = validate_integer(count, "count")
        if self._custom is None:
            scores = sample_standard_normal(generator, priors.factor, count, len(priors.names))
            values = priors(scores)
        else:
            pool = self._custom.prior_theta
            values = pool[torch.randint(len(pool), (count,), generator=generator, device="cpu")]
        return pd.DataFrame(convert_to_input_type(values, None), columns=priors.names)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Summarise each column of `draws`.

        Args:
            level: The probability of the central interval.

        Returns:
            Each quantity's mean, standard deviation, interval and diagnostics, as a row.
        """
        draws, tail = self.draws, (1 - validate_probability(level, "level")) / 2
        columns = {
            "mean": draws.mean(),
            "std": draws.std(),
            "low": draws.quantile(tail),
            "high": draws.quantile(1 - tail),
        }
        return pd.DataFrame(columns).join(self.diagnostics).rename_axis("parameter")

    @property
    def summary(self) -> str:
        """The status, the table and the notes, as text."""
        chains, draws, _ = self._chains.positions.shape
        heading = f"{self.status}: {chains} chains of {draws} draws, {self.divergences} divergent."
        return "\n".join(
            [
                f"Calibration {heading}",
                self.table().to_string(float_format="{:.5g}".format, max_rows=30),
                *self.notes,
            ]
        )

    def __repr__(self) -> str:
        return self.summary

    def to_arviz(self) -> "DataTree":
        """The draws as the `xarray.DataTree` that ArviZ takes."""
        from arviz_base import from_dict

        shape = self._chains.positions.shape[:2]
        posterior = {
            name.replace("/", "_"): each.to_numpy().reshape(shape)
            for name, each in self.draws.items()
        }
        diverging = np.tile(self._chains.diverged.cpu().numpy(), (shape[0], 1))
        return from_dict({"posterior": posterior, "sample_stats": {"diverging": diverging}})

    @property
    def training_inputs(self) -> Tensor:
        return self.model.training_inputs[:, self._response.design]

    @property
    def removed_runs(self) -> list[str]:
        return self.model.removed_runs

    def view(self, name: str | None) -> tuple[Callable[[Tensor], Tensor], list[str]] | None:
        return self.model.view(name)

    def predict(self, x: Data = None, index: Data = None, *, part: str = "real") -> Prediction:
        """Predict the real process, without measurement noise or ports.

        Args:
            x: The design inputs `(m, D)`, or None if there are none.
            index: The frequencies or times of a curve. The default is the runs'.
            part: "real", or its "simulator" or "discrepancy" part.

        Returns:
            The mean and standard deviation, each `(m, *response_shape)`.

        Raises:
            FitError: If `status` is "failed".
        """
        members, index_values = self._sampled_members, self._index(index)

        def describe(chunk: Tensor) -> list[Tensor]:
            values = self._compute_part(members, chunk, index_values, part)
            mean = values.mean(0)
            return [mean, bands.scatter(values - mean, mean.new_zeros(()).real)]

        mean, std, outside = self.map_chunks(
            self._flag_extrapolation(describe),
            self._validate_design(x),
            self._get_chunk_size(index_values, self._member_count),
        )
        return bands.prediction(
            mean, std, outside, x.new_empty(0) if isinstance(x, Tensor) else None
        )

    def estimate(self, x: Data = None, index: Data = None) -> Array:
        """Estimate the real process `(m, *response_shape)` at `x` `(m, D)`, without intervals."""
        index_values = self._index(index)

        def response(chunk: Tensor) -> list[Tensor]:
            return [self._response.decode(self._mean_members(chunk, True).mean(0), index_values)]

        chunk_size = self._get_chunk_size(index_values, 4)
        values = self.map_chunks(response, self._validate_design(x), chunk_size)[0]
        return convert_to_input_type(values, x)

    def sample(self, n: int, *, seed: int | None = None) -> Callable[..., Array]:
        """Sample functions of the real process, each with its own θ.

        Args:
            n: The number of functions.
            seed: The default is the calibration's seed.

        Returns:
            A function of `x` `(m, D)` and an optional `index`, with values `(n, m,
            *response_shape)`.
        """
        n = validate_integer(n, "The number of samples", maximum=10_000)
        members = self._build_members(n + n % 2, self._create_generator(seed))

        def values(x: Data = None, index: Data = None) -> Array:
            index_values = self._index(index)

            def responses(chunk: Tensor) -> list[Tensor]:
                return [
                    self._compute_part(members, chunk, index_values, "real")[:n].transpose(0, 1)
                ]

            chunk_size = self._get_chunk_size(index_values, n)
            samples = self.map_chunks(responses, self._validate_design(x), chunk_size)[0]
            return convert_to_input_type(samples.transpose(0, 1), x)

        return values

    def measured(self, theta: Data = None, row: int | None = None) -> Array:
        """Predict the measurements, with the ports and the view but without noise.

        Args:
            theta: Parameter values `(k, q)`, such as draws from `prior`, at which to evaluate the
                simulator. The default is the calibrated real process.
            row: The index of one observation. The default is all n.

        Returns:
            The values `(n, …)`, or `(k, n, …)` if `theta` is given.
        """
        response = self._response.select_observations(
            slice(None) if row is None else slice(row, row + 1)
        )
        x = response.data.x
        if theta is None:
            z = self._mean_members(x, True).mean(0, keepdim=True)
        else:
            z = response.mean(x, x.new_tensor(np.array(theta)))
        values = torch.cat([response.measured(part) for part in z.split(4)])
        return convert_to_input_type(values[0] if theta is None else values, None)

    def sample_joint(self, x: Tensor, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        members, index_values = self._build_members(count, generator), self._index(None)
        z = torch.cat(
            [members(part, True) for part in x.split(self._get_chunk_size(None, count))], 1
        )
        return (
            self._response.decode(part, index_values) for part in z.split(max(1, 512 // len(x)))
        )

    def sample_marginals(
        self, count: int, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        members = self._build_members(count, generator)
        return lambda x: self._compute_part(members, x, self._index(None), "real")

    def count_latents(self) -> int:
        return self._response.latent_count

    def _create_generator(self, seed: int | None) -> torch.Generator:
        return create_generator(self.seed if seed is None else seed)

    def _build_members(self, count: int, generator: torch.Generator | None) -> PosteriorMembers:
        """Build members at draws that are evenly spaced along the posterior's principal axis."""
        if self.status != "ok":
            raise FitError(self.notes[0])
        scores = self._positions[:, : len(self._response.priors.names)]
        if self._custom is not None:  # these positions are in the user's units
            scores = self._custom.compute_prior_scores(scores)
        scores = scores - scores.mean(0)
        order = (scores @ torch.linalg.eigh(scores.mT @ scores)[1][:, -1]).argsort()
        distinct = count if generator is None else count // 2
        ranks = (torch.arange(distinct, device=order.device) + 0.5) * len(order) / distinct
        positions = self._positions[order[ranks.long()]].repeat(count // distinct, 1)
        if self._joint is not None:
            return self._joint.build_members(positions, generator)
        return PosteriorMembers(self._likelihood, positions, generator)

    @property
    def _member_count(self) -> int:
        return (
            PREDICTION.curve_member_count
            if self._response.has_curves or self._joint is not None
            else PREDICTION.scalar_member_count
        )

    @cached_property
    def _sampled_members(self) -> PosteriorMembers:
        with torch.no_grad():
            return self._build_members(self._member_count, self._create_generator(None))

    @cached_property
    def _mean_members(self) -> PosteriorMembers:
        with torch.no_grad():
            return self._build_members(PREDICTION.mean_member_count, None)

    def _compute_part(
        self, members: PosteriorMembers, x: Tensor, index_values: Tensor | None, part: str
    ) -> Tensor:
        if part not in PARTS:
            raise InputError(f"part is {part!r}; it must be one of {format_items(PARTS)}.")
        values = self._response.decode(members(x, part != "simulator"), index_values)
        return (
            values - self._compute_part(members, x, index_values, "simulator")
            if part == "discrepancy"
            else values
        )

    def _index(self, index: Data) -> Tensor | None:
        if not self._response.has_curves and index is not None:
            raise InputError("index is for models of curves or spectra.")
        if not self._response.has_curves:
            return None
        return self._response.curve_model.resolve_index(self.index_ if index is None else index)

    def _validate_design(self, x: Data) -> Data:
        if x is None and self.inputs_.names:
            raise InputError(f"Give x, with the design inputs {format_items(self.inputs_.names)}.")
        return np.empty((1, 0)) if x is None else x

    def _get_chunk_size(self, index_values: Tensor | None, count: int) -> int:
        values = 0 if index_values is None else len(index_values) * len(self.entries)
        width = max(
            count * values,
            max(count, PREDICTION.mean_member_count) * len(self.model.training_inputs),
        )
        return max(1, PREDICTION.chunk_element_count // width)

    def serialize(self) -> SerializedModel:
        inner, response, likelihood = self.model.serialize(), self._response, self._likelihood
        settings: dict[str, Any] = {
            "model": {"kind": inner.kind, "settings": inner.settings},
            "discrepancy": likelihood.unknowns.discrepancy,
            "joint": self._joint is not None,
            "route": self.route,
            "tensors": self._returns_tensors,
            "seed": self.seed,
        }
        # Under another prefix, a release without custom models fails instead of misreading them.
        prefix = "chains." if self._custom is None else "states."
        tensors = add_key_prefix(inner.tensors, "model.")
        tensors |= add_key_prefix(self._chains._asdict(), prefix)
        if self._custom is not None:
            settings["site_names"] = list(self._custom.sites)
            tensors["custom.prior_theta"] = self._custom.prior_theta
            for index, draws in enumerate(self._custom.sites.values()):
                tensors[f"custom.site_{index}"] = draws
        parts: dict[str, Any] = {
            "priors": response.priors,
            "data": response.data,
            "response": response,
            "reference": likelihood.reference,
        }
        for key, part in parts.items():
            values = {
                f.name: getattr(part, f.name)
                for f in fields(part)
                if f.name not in ("model", *parts)
            }
            tensors |= add_key_prefix(
                {k: v for k, v in values.items() if torch.is_tensor(v)}, f"{key}."
            )
            settings[key] = {k: v for k, v in values.items() if not torch.is_tensor(v)}
        return SerializedModel(self.kind, settings, tensors)

    @staticmethod
    def stored_model(stored: SerializedModel) -> SerializedModel:
        """The surrogate within what `save` stored."""
        return SerializedModel(
            **stored.settings["model"], tensors=extract_prefixed_tensors(stored.tensors, "model.")
        )

    @classmethod
    @torch.no_grad()
    def restore(cls, stored: SerializedModel, model: Surrogate) -> "Calibration":
        """Rebuild a calibration from a model file's contents and its restored surrogate."""
        settings = stored.settings

        def part(key: str) -> dict[str, Any]:
            tensors = extract_prefixed_tensors(stored.tensors, f"{key}.")
            return settings.get(key, {}) | {k: v.to(model.device_) for k, v in tensors.items()}

        response = ObservationModel(
            model, Priors(**part("priors")), Measurements(**part("data")), **part("response")
        )
        custom, unknowns_type, chains_key = None, Unknowns, "chains"
        if "site_names" in settings:
            values, unknowns_type, chains_key = part("custom"), SampledUnknowns, "states"
            sites = {name: values[f"site_{k}"] for k, name in enumerate(settings["site_names"])}
            custom = CustomDraws(sites, values["prior_theta"], None)
        likelihood = build_likelihood(
            unknowns_type(response, settings["discrepancy"]),
            Reference(**part("reference")),
            settings["route"] == "response",
        )
        joint, chains = Joint(likelihood) if settings["joint"] else None, Chains(**part(chains_key))
        return cls(likelihood, joint, chains, settings["tensors"], settings["seed"], custom)
