"""Deep kernels, the Bayesian subspace, gradients and large data."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
from real_data import data_sets

import ridgeline as rl
from ridgeline.simulators.curved import FORMS, Curved


def scored(model, x, y, count, **options):
    """The error, coverage and seconds of a fit on the first runs, tested on the others."""
    start = time.perf_counter()
    model.fit(x[:count], y[:count], **options)
    seconds, prediction = time.perf_counter() - start, model.predict(x[count:])
    low, high = prediction.interval(0.95)
    error = np.mean((prediction.mean - y[count:]) ** 2) ** 0.5 / y[count:].std()
    return error, np.mean((low <= y[count:]) & (y[count:] <= high)), seconds


def deep_against_linear(cases):
    ratios = []
    for name, x, y, count in cases:
        deep, linear = (scored(kind(), x, y, count) for kind in (rl.DeepKernelGP, rl.SubspaceGP))
        ratios.append(deep[0] / linear[0])
        print(
            name,
            "error {:.4f}, coverage {:.2f}, {:.0f} s;".format(*deep),
            f"ratio {ratios[-1]:.3f}",
        )
    print(f"Geometric mean {np.exp(np.log(ratios).mean()):.3f}, worst {max(ratios):.3f}")


def curved(_, forms=FORMS):
    x = np.random.default_rng(0).normal(size=(1400, 20))
    deep_against_linear((form, x, Curved(form)(x), 400) for form in forms)


def real(folder, part=slice(None)):
    def shuffled(name, x, y, count):
        order = np.random.default_rng(0).permutation(len(x))
        return name, x[order], y[order], count

    deep_against_linear(shuffled(*each) for each in list(data_sets(folder))[part])


def bayesian(_, seeds=range(4)):
    for seed in seeds:
        random, simulator = np.random.default_rng(seed), rl.Quadratic(20, 1 + seed % 2, seed)
        y = simulator(x := random.normal(size=(1100, 20)))
        y = y + 0.1 * y.std() * random.normal(size=len(y))
        found = scored(model := rl.BayesianSubspaceGP(), x, y, 100)
        print(
            "error {:.3f}, coverage {:.3f}, {:.0f} s;".format(*found),
            f"R-hat {model.diagnostics['r_hat'].max():.3f}, dimension {model.active_dim};",
            "the default's {:.3f}, {:.3f}, {:.0f} s".format(*scored(rl.SubspaceGP(), x, y, 100)),
        )


def with_gradients(folder):
    for name in ("elliptic_long", "elliptic_short"):
        x, y, g = (np.load(folder / name / f"{part}.npy") for part in "XYG")
        yield name, x, y.ravel(), g.reshape(x.shape)
    for name in ("ONERA-M6", "NACA0012"):
        table = pd.read_csv(folder / "aerofoils" / f"{name}.txt", skipinitialspace=True).to_numpy()
        size = (table.shape[1] - 3) // 3
        x, y, g = np.split(table[:, 1:], [size, size + 2], 1)
        for k, output in enumerate(("lift", "drag")):
            yield f"{name} {output}", x, y[:, k], g[:, k * size : (k + 1) * size]


def gekpls(x, y, g, count):
    from smt.surrogate_models import GEKPLS

    limits = np.c_[x.min(0), x.max(0)]
    model = GEKPLS(n_comp=2, theta0=[0.01] * 2, xlimits=limits, extra_points=1, print_global=False)
    model.set_training_values(x[:count], y[:count])
    for k in range(x.shape[1]):
        model.set_training_derivatives(x[:count], g[:count, k], k)
    model.train()
    return (
        np.mean((model.predict_values(x[count:])[:, 0] - y[count:]) ** 2) ** 0.5 / y[count:].std()
    )


def gradients(folder):
    ratios = []
    for name, *runs in with_gradients(folder):
        order = np.random.default_rng(0).permutation(len(runs[0]))[:550]
        x, y, g = (each[order] for each in runs)
        ours, classic = (
            scored(kind(), x, y, 50, gradients=g[:50])
            for kind in (rl.SubspaceGP, rl.ActiveSubspace)
        )
        peers = classic[0], gekpls(x, y, g, 50)
        ratios.append(ours[0] / min(peers))
        print(
            name,
            "error {:.3f}, coverage {:.2f}, {:.1f} s;".format(*ours),
            np.round([*peers, ratios[-1]], 3),
        )
    print(f"Geometric mean {np.exp(np.log(ratios).mean()):.3f}")


def large(_):
    random = np.random.default_rng(0)
    x, directions = random.normal(size=(102_000, 100)), np.linalg.qr(random.normal(size=(100, 2))).Q
    first, second = (x @ directions).T
    truth = np.sin(1.5 * first) + 0.5 * first * second + 0.3 * second**2
    y = truth + 0.08 * truth.std() * random.normal(size=len(x))
    _, coverage, seconds = scored(model := rl.SubspaceGP(), x, y, 100_000)
    error = np.mean((model.estimate(x[100_000:]) - truth[100_000:]) ** 2) ** 0.5 / truth.std()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"error {error:.4f}, coverage {coverage:.3f}, {seconds:.0f} s, peak {peak:.2f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument(
        "jobs", nargs="*", default=["large", "curved", "real", "bayesian", "gradients"]
    )
    options = parser.parse_args()
    for job in options.jobs:
        globals()[job](options.data)


if __name__ == "__main__":
    main()
