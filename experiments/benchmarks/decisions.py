"""Yield, inverse design and the next runs, judged by the simulators and beside BoTorch."""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from speed_tasks import measured
from torch.distributions import Normal

import ridgeline as rl

CELL = rl.MetamaterialCell()
BOUNDS = np.c_[CELL.distribution.low, CELL.distribution.high]
ALONE = """import torch, ridgeline as rl
scatter = torch.distributions.Normal(*torch.tensor([[1, 10, 3], [0.03, 2, 0.06]]))
rl.estimate_yield(rl.load("."), scatter, rl.Specification([{}]))"""


def spectra(x):
    return CELL.spectra(rl.simulate(CELL, np.asarray(x)).y)


def cell_model(x):
    return rl.ResonanceSurrogate().fit(x, spectra(x), CELL.hz)


def rms(values):
    return np.mean(abs(values) ** 2) ** 0.5


def cell(_):
    model, scatter = (
        cell_model(rl.design(BOUNDS, 92)),
        Normal(*torch.tensor([[1, 10, 3], [0.03, 2, 0.06]])),
    )
    notch = {"quantity": "S21_db", "start": 13.28e9, "stop": 13.34e9, "maximum": -12}
    mask, start = rl.Specification([notch]), time.perf_counter()
    found, seconds = rl.estimate_yield(model, scatter, mask), time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        _, peak = measured(Path(folder), [sys.executable, "-c", ALONE.format(notch)])
    band = rl.MetamaterialCell(start=notch["start"], stop=notch["stop"], points=2)
    parts = band(rl.design(scatter, 2048, method="sobol"))
    truth = (20 * np.log10(abs(parts[..., 1, 0])) <= notch["maximum"]).all(1).mean()
    print(f"{found}\n{seconds:.0f} s, peak {peak:.2f} GiB; simulated {truth:.2%}")
    for target in spectra(rl.design(BOUNDS, 4, seed=7)):
        start, best = time.perf_counter(), rl.optimize(model, BOUNDS, target)
        print(f"RMS {rms(spectra(best.x[:1]) - target):.4f}, {time.perf_counter() - start:.1f} s")


def _runs_needed(fit, bounds, truth, first, step, total, seed):
    """The share of `total` Latin-hypercube runs with which suggested ones reach their error."""
    test = rl.design(bounds, 100 if len(bounds) < 10 else 1000, seed=99)
    seen, counts, errors = truth(test), [], []
    goal = rms(fit(rl.design(bounds, total, seed=seed)).estimate(test) - seen)
    x = rl.design(bounds, first, seed=seed)
    while True:
        counts.append(len(x))
        errors.append(rms((model := fit(x)).estimate(test) - seen))
        if errors[-1] <= goal or len(x) >= total:
            break
        x = np.r_[x, rl.suggest(model, bounds, step, seed=seed + len(x))]
    if errors[-1] > goal:
        return np.inf
    return np.interp(-np.log(goal), -np.log(errors[-2:]), counts[-2:]) / total


def sampling(seeds, names=("pde", "cell")):
    pde = rl.EllipticPDE(cells=30)
    cases = {
        "pde": (
            lambda x: rl.SubspaceGP().fit(x, pde(x)),
            np.tile([-2.0, 2.0], (100, 1)),
            pde,
            40,
            20,
            200,
        ),
        "cell": (cell_model, BOUNDS, spectra, 16, 8, 64),
    }
    for name in names:
        shares = [_runs_needed(*cases[name], seed) for seed in seeds]
        print(
            f"{name}: median share of the runs {np.median(shares):.2f}",
            np.round(shares, 2),
            flush=True,
        )


def _botorch_batch(x, y, count):
    from botorch.acquisition import qLogNoisyExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    unit, box = torch.tensor(x + 1) / 2, torch.tensor([[0.0], [1.0]]).double().repeat(1, x.shape[1])
    model = SingleTaskGP(unit, -torch.tensor(y)[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    found, _ = optimize_acqf(qLogNoisyExpectedImprovement(model, unit), box, count, 10, 512)
    return 2 * found.numpy() - 1


def _our_batch(x, y, count):
    model = rl.SubspaceGP().fit(x, y)
    return rl.suggest(
        model, np.tile([-1.0, 1.0], (x.shape[1], 1)), count, objective="y", seed=len(x)
    )


def _ridge(seed):
    """A bowl with ripples on two of 50 directions, whose least value is 0."""
    random = np.random.default_rng(seed)
    directions, centre = np.linalg.qr(random.normal(size=(50, 2))).Q, random.uniform(-1, 1, 2)

    def function(x):
        away = x @ directions - centre
        return (away**2 + 0.3 * (1 - np.cos(3 * away))).sum(1)

    return function


def regret(seeds):
    found = []
    for seed in seeds:
        function, row = _ridge(seed), []
        for batch in (_our_batch, _botorch_batch):
            torch.manual_seed(seed)
            x = rl.design([(-1, 1)] * 50, 40, seed=seed)
            while len(x) < 100:
                x = np.r_[x, batch(x, function(x), 10)]
            row.append(function(x).min())
            print(seed, batch.__name__, f"{row[-1]:.3g}", flush=True)
        found.append(row)
    print("Mean regret {:.3g}, and BoTorch's {:.3g}".format(*np.mean(found, 0)))


def speed(_):
    x, seconds = rl.design([(-1, 1)] * 50, 300), []
    _botorch_batch(x[:10], _ridge(0)(x[:10]), 1)  # loads its code
    for batch in (_our_batch, _botorch_batch):
        start = time.perf_counter()
        batch(x, _ridge(0)(x), 20)
        seconds.append(time.perf_counter() - start)
    print("A fit and 20 suggestions: {:.1f} s, and BoTorch's {:.1f} s".format(*seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["cell", "speed", "sampling", "regret"])
    warnings.simplefilter("ignore")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for job in options.jobs:
        globals()[job](range(options.seeds))


if __name__ == "__main__":
    main()
