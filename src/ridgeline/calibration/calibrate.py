"""`calibrate`: from a surrogate, measurements and priors to a posterior."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.calibration.custom_model import (
    CUSTOM_MODEL,
    CompiledModel,
    CustomDraws,
    CustomUnknowns,
    SampledUnknowns,
)
from ridgeline.calibration.joint import Joint, validate_joint_size
from ridgeline.calibration.likelihood import Likelihood, Unknowns
from ridgeline.calibration.measurements import read_measurements
from ridgeline.calibration.priors import Priors, PriorSpecification, read_priors
from ridgeline.calibration.pyro_models import PyroModel
from ridgeline.calibration.response import build_observation_model, get_design_columns
from ridgeline.calibration.result import Calibration
from ridgeline.calibration.search import build_likelihood_at_mode, rebuild_likelihood_at_mode
from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, validate_integer, validate_positive
from ridgeline.core.progress import Callback
from ridgeline.core.protocol import Surrogate
from ridgeline.core.randomness import create_generator, sample_standard_normal, validate_seed
from ridgeline.core.threads import limit_threads_by_model
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.inference.mcmc import Chains, sample_chains
from ridgeline.inference.modes import find_modes


@dataclass(frozen=True)
class CalibrateConfig:
    """Defaults of `calibrate` that have no argument.

    Attributes:
        port_loss_std: The prior standard deviation of a port's loss, in dB.
        batch_operation_count: The arithmetic of one batched evaluation, above which more chains
            cost more than they save in call overhead.
    """

    port_loss_std: float = 0.5
    batch_operation_count: int = 2**18


CALIBRATE = CalibrateConfig()


def _add_port_priors(priors: Priors, model: Surrogate, ports: bool | float) -> Priors:
    """Append normal priors for each port's delay and loss."""
    count = math.isqrt(len(model.entries)) if isinstance(model, FunctionalSurrogate) else 0
    if (
        not isinstance(model, FunctionalSurrogate)
        or not model.is_complex
        or count**2 != len(model.entries)
    ):
        raise InputError("ports is for models of S-parameters.")
    delay = (
        1 / (2 * math.pi * abs(model.index_).max())
        if ports is True
        else validate_positive(ports, "ports")
    )
    prior_stds = {"delay": delay, "loss": CALIBRATE.port_loss_std}
    return priors.append_normal_priors(
        {f"port{k + 1}_{name}": std for name, std in prior_stds.items() for k in range(count)}
    )


def _select_chain_count(likelihood: Likelihood) -> int:
    """Return how many chains fit in a batch before arithmetic outweighs call overhead."""
    response = likelihood.response
    model, count = response.model, len(response.data.x)
    operation_count = (
        count * len(model.training_inputs) * (8 if response.has_curves else 10 * len(response.free))
    )
    if response.has_curves and likelihood.stage.directions is not None:
        operation_count += 30 * count * response.data.y.shape[1] * len(response.curve_model.entries)
    max_count = 256 if likelihood.map.numel() < 10**4 else 24
    return min(max_count, max(8, CALIBRATE.batch_operation_count // operation_count))


def _evaluate_custom_draws(model: CompiledModel, chains: Chains) -> tuple[Chains, CustomDraws]:
    """Convert the chains to the positions of `SampledUnknowns`, and evaluate the model's sites."""
    state, sites = model.evaluate(chains.positions.flatten(0, 1))
    positions = torch.cat([state.theta, state.discrepancy, state.noise], 1)
    sites = {
        name: values.to(positions.device, copy=True).contiguous() for name, values in sites.items()
    }
    return (
        chains._replace(positions=positions.unflatten(0, chains.positions.shape[:2])),
        CustomDraws(sites, model.prior_theta, model.function),
    )


@limit_threads_by_model
def calibrate(
    model: Surrogate,
    x_obs: Data,
    y_obs: Data,
    priors: PriorSpecification,
    *,
    index: Data = None,
    view: str | None = None,
    noise: Data = None,
    discrepancy: bool | str = True,
    ports: bool | float = False,
    method: str = "modular",
    pyro_model: PyroModel | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Calibration:
    """Infer the inputs that `priors` names from measurements at the other inputs.

    Args:
        model: A fitted surrogate.
        x_obs: The inputs `(n, D)` that have no prior, or None if every input has one.
        y_obs: The measurements `(n, *response_shape)`, with NaN at gaps. Spectra may be scikit-rf
            Networks.
        priors: For each unknown input, by name or position, a distribution, bounds `(low, high)`
            or a fixed number. `Inputs` correlates them.
        index: The measured frequencies or times, or a list with those of each observation.
        view: The real function of a spectrum that was measured, such as "S21_db".
        noise: The standard deviation of each value. It is inferred if None.
        discrepancy: True, False, or "regression" for the chapter's unshrunk linear mean.
        ports: Whether to infer each port's delay and loss. A number is the delay's prior standard
            deviation in seconds.
        method: "modular", or "joint" to sample the simulator's hyperparameters too.
        pyro_model: A Pyro function of a `CalibrationProblem`, which replaces the modular model.
            `priors` then names the unknown inputs, starts the search for the mode, and defines
            `problem.sample_inputs`.
        chains: The number of chains. The default depends on the problem's size.
        draws: The draws of each chain. If None, sampling is extended until the chains agree.
        warmup: The adaptation steps of each chain.
        seed: The seed of the search and the sampler.
        callback: Receives a `Progress` at each step, with the sampler's `traces`.

    Returns:
        The posterior, which also predicts the real process. Check its `status`.

    Raises:
        InputError: If an argument is invalid, or conflicts with another.
        FitError: If the posterior density is not finite at any start.
    """
    if not isinstance(model, Surrogate):
        raise InputError(f"The model is {type(model).__name__}; give a fitted ridgeline surrogate.")
    if discrepancy not in (True, False, "regression"):
        raise InputError(f"discrepancy is {discrepancy!r}; it must be true, false or regression.")
    if method not in ("modular", "joint") or (method == "joint" and ports):
        raise InputError(f"method is {method!r}; it must be modular, or without ports joint.")
    if pyro_model is not None and not callable(pyro_model):
        raise InputError(f"pyro_model must be a function of one argument; got {pyro_model!r}.")
    if pyro_model is not None and method == "joint":
        raise InputError("pyro_model replaces the modular model, so method cannot be 'joint'.")
    model.require_fit()
    model.warn_about_removed_runs()
    model, seed, extend = model.create_snapshot(), validate_seed(seed), draws is None
    draws = validate_integer(
        (150 if method == "joint" else 100) if draws is None else draws,
        "draws",
        minimum=4,
        maximum=100_000,
    )
    warmup = validate_integer(
        (200 if method == "joint" else 50) if warmup is None else warmup, "warmup", minimum=4
    )
    chains = None if chains is None else validate_integer(chains, "chains", minimum=2, maximum=1024)
    with torch.inference_mode(False), torch.no_grad():
        input_priors = read_priors(priors, model)
        data = read_measurements(
            model, get_design_columns(model, input_priors), x_obs, y_obs, index, view, noise
        )
        if method == "joint":
            validate_joint_size(
                len(model.training_inputs) + len(data.x), len(model.inputs_.names), 1
            )
        response = build_observation_model(
            model, _add_port_priors(input_priors, model, ports) if ports else input_priors, data
        )
        # The sampler calls the model's latents directly, so the runs' ties are checked here.
        theta = input_priors(
            sample_standard_normal(create_generator(seed), data.x, 64, len(input_priors.names))
        )
        model.domain.validate_inputs(response.inputs(data.x, theta))
        unknowns = Unknowns(response, discrepancy)
        compiled = None if pyro_model is None else CompiledModel(pyro_model, unknowns, seed)
        likelihood, modes = build_likelihood_at_mode(unknowns, seed, callback)
        default_chains, jumps = _select_chain_count(likelihood), True
        if compiled is not None:
            reference, positions = likelihood.reference, compiled.prior_positions
            del likelihood  # frees it before the next is built
            unknowns = CustomUnknowns(response, discrepancy, compiled)
            likelihood, modes = rebuild_likelihood_at_mode(
                unknowns, reference, positions, seed, callback
            )
            jumps = positions.shape[1] <= CUSTOM_MODEL.max_jump_dimension
            if not compiled.is_vectorised:
                default_chains = CUSTOM_MODEL.max_looped_chains
        potential, joint, custom = likelihood.potential, None, None
        if method == "joint":
            joint, default_chains, jumps = Joint(likelihood), 4, False
            starts = pad(modes.sample(4, create_generator(seed)), (0, joint.size))
            potential, modes = joint.potential, find_modes(joint.potential, starts, 300)
        sampled_chains = sample_chains(
            potential,
            modes,
            chains=chains or default_chains,
            warmup=warmup,
            draws=draws,
            extend=extend,
            jumps=jumps,
            seed=seed,
            callback=callback,
        )
        if compiled is not None:
            sampled_chains, custom = _evaluate_custom_draws(compiled, sampled_chains)
            likelihood.unknowns = SampledUnknowns(response, discrepancy)
        result = Calibration(
            likelihood, joint, sampled_chains, isinstance(y_obs, Tensor), seed, custom
        )
    if result.status != "ok":
        warnings.warn(result.notes[0], RuntimeWarning, stacklevel=2)
    return result
