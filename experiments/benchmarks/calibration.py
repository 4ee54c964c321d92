"""Calibrating the metamaterial cell: coverage, speed beside dense Pyro, and ten times the data."""

import argparse
import resource
import time
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from scipy.interpolate import CubicSpline

import ridgeline as rl
from ridgeline.calibration.likelihood import DISCREPANCY_PRIOR, NOISE_PRIOR
from ridgeline.inference.mcmc import diagnose
from ridgeline.studies.cell import simulate_design
from ridgeline.studies.metamaterial import simulate_observations, simulate_true_cells

CELL, PRIORS = rl.MetamaterialCell(), {"permittivity": dist.Normal(3.0, 0.5**0.5)}
STUDY = {"n_observed": 20, "permittivity": 3.17, "resistance": 0.2, "effect_over_noise": 3}


def coverage(model, seeds=range(20)):
    scores, covered = [], 0
    for seed in seeds:
        random = np.random.default_rng(seed)
        truth, resistance = random.uniform(2.2, 3.8), random.uniform(0.1, 0.5)
        study = SimpleNamespace(**STUDY | {"permittivity": truth, "resistance": resistance})
        post = rl.calibrate(
            model, *simulate_observations(CELL, study, 100 + seed), PRIORS, seed=seed
        )
        row = post.table().iloc[0]
        covered += post.status == "ok" and row["low"] < truth < row["high"]
        scores.append((row["mean"] - truth) / row["std"])
    print(f"{covered} of {len(seeds)} intervals cover the truth; z-scores {np.round(scores, 1)}")


def dense(model):
    """The same values and covariance, with sample sites and a factorisation at each step."""
    data, start = simulate_observations(CELL, SimpleNamespace(**STUDY), 1), time.perf_counter()
    post = rl.calibrate(model, *data, PRIORS)
    ours = post.table()["ess_bulk"].iloc[0] / (time.perf_counter() - start)
    own = post._likelihood
    back = torch.linalg.inv(own.basis[0]).mT
    identity = torch.eye(len(back)).to(back)
    fixed = back @ back.mT - own.reference.noise * identity
    scaled = back * own._by_discrepancy @ back.mT

    def log_normal(name, median, width):
        return pyro.sample(name, dist.LogNormal(back.new_tensor(median).log(), width))

    def plain():
        theta = pyro.sample("theta", dist.Normal(back.new_tensor(3.0), 0.5**0.5))
        sigma, noise = log_normal("sigma", *DISCREPANCY_PRIOR), log_normal("noise", *NOISE_PRIOR)
        values, rest = own.residuals(theta.view(1, 1))
        covariance = noise**2 * identity + fixed + sigma**2 * scaled
        normal = dist.MultivariateNormal(0 * back[0], scale_tril=torch.linalg.cholesky(covariance))
        pyro.sample("values", normal, obs=back @ values[0, 0])
        pyro.factor("rest", -(rest / noise**2 / 2 + own._left * noise.log()).sum())

    first = {"theta": own.reference.theta[0], "noise": own.reference.noise[0].sqrt()}
    first["sigma"] = post._state.discrepancy.mean()
    pyro.set_rng_seed(0)
    kernel = NUTS(plain, init_strategy=pyro.infer.autoguide.init_to_value(values=first))
    sampler, start = MCMC(kernel, 150, 100, disable_progbar=True), time.perf_counter()
    sampler.run()
    theta, seconds = sampler.get_samples()["theta"], time.perf_counter() - start
    theirs = diagnose(theta.view(2, -1, 1))["ess_bulk"].iloc[0] / seconds
    print(
        f"θ: {post.theta.mean():.4f} ± {post.theta.std():.4f}; "
        f"dense {theta.mean():.4f} ± {theta.std():.4f}"
    )
    print(f"Effective draws a second: {ours:.1f} against {theirs:.2f}, {ours / theirs:.0f}x")


def large(model):
    x, s = simulate_true_cells(CELL, SimpleNamespace(**STUDY), 200, 1)
    s = CubicSpline(CELL.hz, s, axis=1)(hz := np.linspace(CELL.start, CELL.stop, 2010))
    data = x, s + 0.005 * np.random.default_rng(0).normal(size=(*s.shape, 2)) @ [1, 1j]
    start = time.perf_counter()
    post = rl.calibrate(model, *data, PRIORS, index=hz)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{post}\n200 × 2,010: {time.perf_counter() - start:.0f} s, peak {peak:.2f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["large", "dense", "coverage"])
    jobs = parser.parse_args().jobs
    model = rl.ResonanceSurrogate(device="cpu").fit(*simulate_design(CELL, 92, 0, None), CELL.hz)
    for job in (each for each in (large, dense, coverage) if each.__name__ in jobs):
        job(model)


if __name__ == "__main__":
    main()
