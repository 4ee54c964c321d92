"""Propagating 100,000 samples, beside plain GPyTorch's mean and variance at as many points.

Our time includes drawing the inputs, and an interval for each statistic. The peak memory is the
whole process's, fit and libraries included, before the peer runs. Needs Unix.
"""

import argparse
import time

import gpytorch
import numpy as np
import torch
from likelihood import Model
from memory import peak_bytes
from torch.distributions import Normal

import ridgeline as rl


def ridge(inputs, runs, seed, noise):
    random = np.random.default_rng(seed)
    directions = np.linalg.qr(random.normal(size=(inputs, 2)))[0]
    x = random.normal(size=(runs, inputs))
    first, second = (x @ directions).T
    y = np.sin(first) + 0.5 * second**2 + noise * random.normal(size=runs)
    return x, y, rl.SubspaceGP(device="cpu").fit(x, y)


def accuracy(seeds):
    """For standard normal inputs, that ridge has mean 1/2 and variance (1 − e⁻²)/2 + 1/2."""
    truth = {"mean": 0.5, "std": np.sqrt(1 - np.exp(-2) / 2)}
    for noise in (0, 0.05):
        errors, held = [], []
        for seed in range(seeds):
            model = ridge(30, 400, seed, noise)[2]
            out = rl.propagate(model, Normal(torch.zeros(30), 1), seed=seed)
            errors.append([abs(getattr(out, name) - truth[name]) for name in truth])
            held += [np.searchsorted(out.confidence(name), truth[name]) == 1 for name in truth]
        mean, std = np.max(errors, 0) / truth["std"]
        print(
            f"Noise {noise}: worst of {seeds} errors over the true std: mean {mean:.2%}, "
            f"std {std:.2%}; {sum(held)} of {len(held)} intervals hold the truth"
        )


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def speed(runs, inputs, samples, seed):
    x, y, model = ridge(inputs, runs, seed, 0.05)

    def ours():
        rl.propagate(model, Normal(torch.zeros(inputs), 1), samples).table(above=2)

    ours()
    print(f"{len(model.modules)} members; peak {peak_bytes() / 2**30:.2f} GiB")
    points = torch.randn(samples, inputs, dtype=torch.float64)
    peer = Model(torch.tensor(x), torch.tensor(y), gpytorch.kernels.RBFKernel(inputs)).double()

    @torch.no_grad()
    def theirs(rows):
        with gpytorch.settings.fast_computations(False, False, False):
            for chunk in points.split(rows):
                posterior = peer.eval()(chunk)
                (posterior.mean + posterior.variance).sum().item()

    rows = min((250, 500, 1000, 2000), key=lambda rows: seconds(lambda: theirs(rows)))
    times = np.median([[seconds(ours), seconds(lambda: theirs(rows))] for _ in range(5)], 0)
    print(
        f"ridgeline {times[0]:.2f} s; GPyTorch in its best chunks ({rows}) {times[1]:.2f} s: "
        f"{times[1] / times[0]:.1f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--inputs", type=int, default=100)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=10, help="of the accuracy check")
    options = parser.parse_args()
    speed(options.runs, options.inputs, options.samples, options.seed)
    if options.repeats:
        accuracy(options.repeats)


if __name__ == "__main__":
    main()
