"""The Pyro models against the fused potentials, and custom models against quadrature."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.mcmc.util import initialize_model
from torch.distributions import Distribution

import ridgeline as rl
from ridgeline.calibration.priors import read_priors
from ridgeline.calibration.pyro_models import modular_model
from ridgeline.calibration.tabulated_prior import TabulatedPrior

X = np.linspace(0.1, 0.9, 8)
PRIORS = {"k": dist.Normal(1.0, 0.25), "offset": 0.0}


def simulate(x, k, offset=0.0):
    return np.sin(3 * x * k) + k * x + offset


Y = simulate(X, 1.1) + 0.05 * np.random.default_rng(0).normal(size=len(X))


@pytest.fixture(scope="module")
def runs():
    return rl.design({"x": (0, 1), "k": (0.5, 1.5), "offset": (-0.3, 0.3)}, 40)


@pytest.fixture(scope="module")
def surrogate(runs):
    return rl.SubspaceGP().fit(runs, simulate(*runs.to_numpy().T))


@pytest.fixture(scope="module")
def two_output_surrogate(runs):
    y = simulate(*runs.to_numpy().T)
    return rl.SubspaceGP().fit(runs, np.c_[y, 1e-3 * y**2])


def calibrate_briefly(*arguments, **options):
    """Build the model with too few draws to converge."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains did not converge")
        return rl.calibrate(*arguments, chains=2, warmup=4, draws=4, **options)


def decode_sites(post, position):
    """Map a position of the fused potential to the values of the Pyro model's latent sites."""
    unknowns, joint = post._likelihood.unknowns, post._joint
    response, (input_count, scale_count, _) = unknowns.response, unknowns.sizes
    state = unknowns.decode_positions(position[None, : sum(unknowns.sizes)])
    sites = dict(zip(response.priors.names, state.theta[0], strict=True))
    sites["noise"] = state.noise[0].sqrt() * response.block_std
    sites["discrepancy"] = state.discrepancy[0] * response.block_std
    if scale_count:
        sites["relative_discrepancy"] = 0.05 * position[input_count].exp()
    if joint is not None:
        hyper, _ = joint._decode_hyperparameters(position[None])
        sites["simulator_variance"] = hyper.simulator[0].exp()
        sites["discrepancy_variance"] = hyper.discrepancy[0].exp()
        sites["nugget"] = hyper.nugget[0] - 1e-10 * sites["simulator_variance"]
        count = len(response.design)
        for name, factor in {
            "simulator_design": hyper.simulator_shape[0, :, :count, :count],
            "simulator_theta": hyper.simulator_shape[0, :, count:, count:],
            "discrepancy_design": hyper.discrepancy_shape[0],
        }.items():
            size = factor.shape[-1]
            factor = factor / joint.get_wishart_scale(size) ** 0.5
            sites[f"{name}_diagonal"] = factor.diagonal(0, 1, 2).square()
            sites[f"{name}_lower"] = factor[:, *torch.tril_indices(size, size, -1)]
    return {name: value.cpu() for name, value in sites.items()}


def assert_log_joint_matches_potential(post, tolerance):
    names = poutine.trace(post.pyro_model).get_trace().stochastic_nodes
    potential = (post._joint or post._likelihood).potential
    centre, generator = post._positions[-1], torch.Generator().manual_seed(0)
    steps = 0.3 * torch.randn(6, len(centre), generator=generator, dtype=torch.float64).to(centre)

    def flatten_sites(position):
        sites = decode_sites(post, position)
        return torch.cat([sites[name].flatten() for name in names])

    # The fused potential also has coordinates that no site depends on, which stay at the centre.
    is_used = torch.autograd.functional.jacobian(flatten_sites, centre).abs().amax(0) > 0
    positions, log_joints = centre + steps * is_used, []
    for position in positions:
        sites = decode_sites(post, position)
        conditioned = poutine.condition(post.pyro_model, {name: sites[name] for name in names})
        jacobian = torch.autograd.functional.jacobian(flatten_sites, position)[:, is_used]
        log_joint = poutine.trace(conditioned).get_trace().log_prob_sum()
        log_joints.append(float(log_joint) + float(jacobian.slogdet()[1]))
    potentials = potential(positions).cpu().numpy()
    assert np.ptp(potentials) > 1
    assert np.ptp(potentials + log_joints) < tolerance
    return names


NORMAL_PRIORS = rl.Inputs(
    {"k": dist.Normal(1.0, 0.25), "offset": scipy.stats.norm(0, 0.1)}, {("k", "offset"): 0.6}
)


@pytest.mark.parametrize(
    ("priors", "options", "expected_sites", "tolerance"),
    [
        (NORMAL_PRIORS, {}, ["k", "offset", "noise", "discrepancy"], 1e-6),
        (PRIORS, {"noise": 0.05, "discrepancy": False}, ["k"], 1e-6),
        # The Jacobian of a non-normal prior's table is piecewise constant.
        (
            {"k": dist.LogNormal(0.0, 0.2), "offset": (-0.2, 0.2)},
            {"discrepancy": "regression", "noise": 0.05},
            ["k", "offset", "discrepancy"],
            0.02,
        ),
    ],
)
def test_modular_log_joint_equals_fused_potential(
    surrogate, priors, options, expected_sites, tolerance
):
    post = calibrate_briefly(surrogate, X, Y, priors, **options)
    assert assert_log_joint_matches_potential(post, tolerance) == expected_sites


@pytest.mark.parametrize("count", [4, 8])
def test_log_joint_of_two_outputs_equals_fused_potential(two_output_surrogate, count):
    y = np.c_[Y, 1e-3 * Y**2][:count]
    post = calibrate_briefly(two_output_surrogate, X[:count], y, PRIORS)
    names = assert_log_joint_matches_potential(post, 1e-6)
    assert "relative_discrepancy" in names and ("discrepancy" in names) == (count == 8)


def test_joint_log_joint_equals_fused_potential_after_loading(two_output_surrogate, tmp_path):
    y = np.c_[Y, 1e-3 * Y**2]
    post = calibrate_briefly(two_output_surrogate, X, y, NORMAL_PRIORS, method="joint")
    loaded = rl.load(post.save(tmp_path / "post.safetensors"))
    names = assert_log_joint_matches_potential(loaded, 1e-5)
    assert {"k", "noise", "discrepancy_variance", "nugget", "simulator_theta_lower"} < set(names)


@pytest.mark.parametrize("options", [{"ports": True}, {"method": "joint"}])
def test_log_joint_of_spectra_equals_fused_potential(two_resonators, options):
    hz, runs = np.linspace(9e9, 11e9, 31), rl.design([(-1, 1), (-1, 1)], 16)
    model = rl.TwoStageSurrogate(order=2).fit(runs, two_resonators(runs, hz), hz)
    y = two_resonators(np.array([[-0.5, 0.3], [0.4, 0.3]]), hz)
    y += 0.01 * np.random.default_rng(0).normal(size=(*y.shape, 2)) @ [1, 1j]
    post = calibrate_briefly(model, [-0.5, 0.4], y, {1: dist.Normal(0.0, 0.5)}, **options)
    names = assert_log_joint_matches_potential(post, 1e-4)
    assert ("port2_delay" in names) == ("ports" in options)


def test_pyro_inference_can_differentiate_exposed_model(surrogate):
    post = calibrate_briefly(surrogate, X, Y, {"k": (0.5, 1.5), "offset": 0.0})
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        parameters, potential, _, _ = initialize_model(post.pyro_model)

    def compute_potential(k, noise):
        return potential(parameters | {"k": k, "noise": noise})

    point = [parameters[name].detach().requires_grad_() for name in ("k", "noise")]
    options = {"eps": 1e-4, "atol": 1e-2, "rtol": 1e-2, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(compute_potential, point, **options)


@pytest.mark.parametrize(
    "prior", [scipy.stats.norm(1, 0.2), scipy.stats.lognorm(0.3), scipy.stats.beta(5, 1.5)]
)
def test_tabulated_prior_matches_scipy(surrogate, prior):
    priors = read_priors({"k": prior}, surrogate).to(torch.device("cpu"))
    tabulated = TabulatedPrior(priors, 0, *priors.factor.new_tensor([0.0, 1.0]))
    values = prior.ppf(np.linspace(0.001, 0.999, 50))
    assert_allclose(tabulated.log_prob(torch.tensor(values)), prior.logpdf(values), atol=1e-3)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        assert scipy.stats.kstest(tabulated.sample((4000,)), prior.cdf).pvalue > 0.01


def hierarchical_model(problem):
    """k is Normal(1, 0.05) marginally, and the noise is larger than the residuals suggest."""
    batch_mean = pyro.sample("batch_mean", dist.Normal(1.0, 0.04))
    k = pyro.sample("k", dist.Normal(batch_mean, 0.03))
    noise = pyro.sample("noise", dist.Uniform(0.1, 0.3))
    pyro.deterministic("powers", torch.stack([k, k**2]))
    problem.observe({"k": k, **problem.sample_inputs(["offset"])}, noise=noise)


def get_global_state():
    return (
        torch.random.get_rng_state().tolist(),
        list(pyro.get_param_store().keys()),
        Distribution._validate_args,
        dist.is_validation_enabled(),
        poutine.is_validation_enabled(),
    )


@pytest.fixture(scope="module")
def custom(surrogate):
    options = {"discrepancy": False, "chains": 64, "warmup": 25}
    return rl.calibrate(surrogate, X, Y, PRIORS, pyro_model=hierarchical_model, **options)


def test_custom_posterior_and_prediction_match_quadrature(custom):
    # The reference uses the simulator itself, since the surrogate's error is far below the noise.
    k, noise = np.meshgrid(np.linspace(0.8, 1.3, 501), np.linspace(0.1005, 0.2995, 200))
    log_likelihood = scipy.stats.norm.logpdf(Y, simulate(X, k[..., None]), noise[..., None]).sum(2)
    weights = np.exp(log_likelihood) * scipy.stats.norm.pdf(k, 1.0, 0.05)
    weights /= weights.sum()

    def compute_moments(values):
        mean = (weights * values).sum()
        return mean, np.sqrt((weights * (values - mean) ** 2).sum())

    gain = 0.04**2 / 0.05**2  # batch_mean given k is normal
    k_mean, k_std = compute_moments(k)
    batch_moments = 1 + gain * (k_mean - 1), math.hypot(gain * k_std, 0.03 * gain**0.5)
    expected = {"k": (k_mean, k_std), "noise": compute_moments(noise), "batch_mean": batch_moments}
    assert custom.status == "ok"
    for name, (mean, std) in expected.items():
        assert custom.draws[name].mean() == pytest.approx(mean, abs=0.1 * std)
        assert custom.draws[name].std() == pytest.approx(std, rel=0.08)
    prediction, (mean, std) = custom.predict([0.8]), compute_moments(simulate(0.8, k))
    assert prediction.mean.item() == pytest.approx(mean, abs=0.15 * std)
    assert prediction.std.item() == pytest.approx(std, rel=0.1)


def test_custom_result_reports_its_own_sites_and_prior(custom):
    assert list(custom.draws) == ["k", "offset", "noise", "batch_mean", "powers[0]", "powers[1]"]
    assert_allclose(custom.draws["powers[1]"], custom.theta[:, 0] ** 2)
    assert custom.prior(4000)["k"].std() == pytest.approx(0.05, rel=0.1)
    trace = poutine.trace(custom.pyro_model).get_trace()
    assert trace.stochastic_nodes == ["batch_mean", "k", "noise"]
    # The likelihood is rebuilt at this model's noise, and not at the default prior's.
    reference_noise = custom._likelihood.reference.noise.sqrt() * custom._response.block_std
    assert 0.1 < reference_noise.item() < 0.15


def test_loaded_custom_result_predicts_but_has_no_pyro_model(custom, tmp_path):
    loaded = rl.load(custom.save(tmp_path / "post.safetensors"))
    assert loaded.draws.equals(custom.draws) and loaded.prior(9).equals(custom.prior(9))
    assert loaded.summary == custom.summary
    assert_allclose(loaded.predict(X).mean, custom.predict(X).mean, rtol=1e-6)
    assert_allclose(loaded.predict(X).std, custom.predict(X).std, rtol=1e-6)
    with pytest.raises(rl.InputError, match="holds no code"):
        _ = loaded.pyro_model


def test_modular_model_as_custom_model_gives_default_posterior(surrogate):
    priors = rl.Inputs({"k": (0.8, 1.4), "offset": dist.Normal(0.0, 0.05)}, {("k", "offset"): 0.5})
    options = {"noise": 0.05, "chains": 64, "warmup": 25}
    expected, actual = (
        rl.calibrate(surrogate, X, Y, priors, pyro_model=function, **options).table()
        for function in (None, modular_model)
    )
    assert list(actual.index) == list(expected.index)
    assert (abs(actual["mean"] - expected["mean"]) < 0.15 * expected["std"]).all()
    assert_allclose(actual["std"][:2], expected["std"][:2], rtol=0.15)


def test_model_with_control_flow_runs_in_loop_and_restores_global_state(surrogate):
    def branching_model(problem):
        with pyro.plate("parts", 2):
            parts = pyro.sample("part", dist.Normal(0.5, 0.1))
        pyro.sample("gauge", dist.Normal(parts[0], 0.001), obs=torch.tensor(0.7))
        problem.observe({"k": parts.sum() if parts.sum() > 0.6 else 0.6, "offset": 0.0})

    Distribution.set_default_validate_args(False)
    try:
        expected_state = get_global_state()
        options = {"noise": 0.05, "discrepancy": False, "pyro_model": branching_model}
        post = calibrate_briefly(surrogate, X, Y, PRIORS, **options)
        assert get_global_state() == expected_state
    finally:
        Distribution.set_default_validate_args(True)
    assert_allclose(post.draws["part[0]"], 0.7, atol=0.01)
    assert_allclose(post.draws["k"], post.draws["part[0]"] + post.draws["part[1]"])
    assert_allclose(post.draws["k"], 1.1, atol=0.15)


def test_multivariate_sites_and_reserved_names_become_columns(two_output_surrogate):
    def multivariate_model(problem):
        ones = torch.ones(2, dtype=torch.float64)
        factor = pyro.sample("correlation", dist.LKJCholesky(2, 3 * ones[0]))
        scores = pyro.sample("scores", dist.MultivariateNormal(0 * ones, scale_tril=factor))
        fractions = pyro.sample("noise", dist.Dirichlet(5 * ones))
        inputs = {"k": 1 + 0.2 * scores[0], "offset": 0.05 * scores[1]}
        noise = 0.2 * fractions * problem.output_std
        problem.observe(inputs, noise=noise, discrepancy=problem.sample_discrepancy())

    y = np.c_[Y, 1e-3 * Y**2]
    post = calibrate_briefly(two_output_surrogate, X, y, PRIORS, pyro_model=multivariate_model)
    draws, output_std = post.draws, post._response.block_std.cpu().numpy()
    assert_allclose(draws["k"], 1 + 0.2 * draws["scores[0]"])
    assert_allclose(draws["correlation[1,0]"] ** 2 + draws["correlation[1,1]"] ** 2, 1)
    noise = draws[[f"noise[{name}]" for name in post.outputs_.names]]
    assert_allclose(noise, 0.2 * draws[["noise_[0]", "noise_[1]"]] * output_std)
    assert len(draws.filter(regex="^discrepancy").columns) == 2


def observe_with(k=None, **changes):
    """Return a model that differs from a valid one by these arguments of `observe`."""

    def model(problem):
        inputs = problem.sample_inputs() if k is None else {"k": k(), "offset": 0.0}
        arguments = {"inputs": inputs, "noise": 0.05, "discrepancy": 0.01}
        problem.observe(**arguments | changes)

    return model


def sample_k(name="k"):
    return pyro.sample(name, dist.Normal(1.0, 0.1))


def subsampled_model(problem):
    with pyro.plate("rows", 10, subsample_size=2):
        sample_k("row")
    modular_model(problem)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("modular", {}, "must be a function"),
        (modular_model, {"method": "joint"}, "cannot be 'joint'"),
        (lambda problem: problem.sample_inputs(), {}, "exactly once"),
        (lambda problem: problem.sample_inputs(["x"]), {}, "names must be a list"),
        (lambda problem: [modular_model(problem) for _ in "ab"], {}, "more than one site"),
        (poutine.scale(modular_model, 0.5), {}, "outside any plate"),
        (poutine.block(modular_model, hide=["measurements"]), {}, "exactly once"),
        (subsampled_model, {}, "subsampled"),
        (observe_with(), {"noise": 0.05}, "cannot use noise"),
        (observe_with(), {"discrepancy": False}, "cannot use discrepancy"),
        (observe_with(noise=None), {}, "needs noise"),
        (observe_with(noise=-0.1), {}, "noise > 0"),
        (observe_with(noise=torch.ones(8)), {}, r"got \(8,\)"),
        (observe_with(inputs={"k": 1.0}), {}, "keys 'k', 'offset'"),
        (observe_with(lambda: 1.0), {}, "no latent site"),
        (observe_with(lambda: 10 * sample_k()), {}, "0% of the prior of 'k'"),
        (observe_with(lambda: pyro.sample("k", dist.Poisson(1.0))), {}, "discrete"),
        (observe_with(lambda: pyro.param("k", torch.tensor(1.0))), {}, "pyro.param"),
        (observe_with(lambda: sample_k() + 0.01 * torch.randn(())), {}, "random numbers"),
        (observe_with(lambda: sample_k("a") if sample_k() > 1 else 1.0), {}, "same sites"),
    ],
)
def test_invalid_custom_model_raises_input_error(surrogate, function, options, message):
    expected_state = get_global_state()
    with pytest.raises(rl.InputError, match=message):
        rl.calibrate(surrogate, X, Y, PRIORS, pyro_model=function, **options)
    assert get_global_state() == expected_state
