"""The default surrogates for spectra and curves, beside principal components with a GP each."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fit import fit_botorch
from torch.distributions import Normal

import ridgeline as rl


def cases(folder):
    """Name, index, inputs, responses, and how many of the first runs are for training."""
    sweep = rl.read_sweep(folder / "filter")
    yield "filter", sweep.hz, sweep.x.to_numpy(), sweep.s, 120
    a, b = (rl.read_sweep(folder / "antenna" / part) for part in ("train", "test"))
    yield "antenna", a.hz, np.r_[a.x, b.x], np.r_[a.s, b.s], 64
    cell = rl.MetamaterialCell()
    x = np.r_[rl.design(cell.distribution, 92, seed=0), rl.design(cell.distribution, 100, seed=1)]
    yield "cell", cell.hz, x, cell.spectra(rl.simulate(cell, x).y), 92
    for name, files, options in (
        ("hiv", ("inputs.csv", "outputs.csv"), {"index_col": 0}),
        ("stomata", ("inputs.txt", "monthly_resistance.txt"), {"sep": " "}),
    ):
        x, y = (pd.read_csv(folder / name / file, **options).to_numpy() for file in files)
        for seed in range(3):
            order = np.random.default_rng(seed).permutation(len(x))
            yield name, None, x[order], y[order], 200


def peer(x, y, new, device):
    """99.99% of the variance in at most 30 components. Returns predictions and fitting time."""
    start, rows = time.perf_counter(), np.ascontiguousarray(y).reshape(len(y), -1).view(float)
    left, sizes, axes = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    count = min(30, 1 + np.searchsorted(np.cumsum(sizes**2), 0.9999 * np.sum(sizes**2)))
    models = [fit_botorch(x, left[:, k] * sizes[k], device) for k in range(count)]
    seconds, new = time.perf_counter() - start, torch.tensor(new, device=device)
    scores = np.hstack([each.posterior(new).mean.detach().cpu().numpy() for each in models])
    return (rows.mean(0) + scores @ axes[:count]).view(y.dtype).reshape(-1, *y.shape[1:]), seconds


def compare(kind, index, x, y, count, device):
    def error(mean):  # of spectra, the waves that port 1 drives
        misses = mean - y[count:]
        return np.mean(abs(misses[..., 0] if y.ndim == 4 else misses) ** 2) ** 0.5

    start = time.perf_counter()
    model = kind(device=device).fit(x[:count], y[:count], index)
    seconds, prediction = time.perf_counter() - start, model.predict(x[count:])
    low, seen, high = (
        np.ascontiguousarray(each).view(float)
        for each in (prediction.quantile(0.025), y[count:], prediction.quantile(0.975))
    )
    mean, peer_seconds = peer(x[:count], y[:count], x[count:], device)
    return {
        "error": error(prediction.mean),
        "peer_error": error(mean),
        "coverage": np.mean((low <= seen) & (seen <= high)),
        "seconds": seconds,
        "peer_seconds": peer_seconds,
    }


def propagation(device):
    cell = rl.MetamaterialCell()
    x = rl.design(cell.distribution, 92, seed=0)
    model = rl.ResonanceSurrogate(device=device).fit(
        x, cell.spectra(rl.simulate(cell, x).y), cell.hz
    )
    start = time.perf_counter()
    scatter = Normal(torch.tensor([1.0, 15, 3]), torch.tensor([0.05, 2, 0.1]))
    low, _ = rl.propagate(model, scatter, 100_000, output="db").interval(0.95)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"100,000 spectra {low.shape} to bands: {time.perf_counter() - start:.1f} s, peak "
        f"{peak:.2f} GiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    propagation(options.device)
    fit_botorch(np.arange(20.0)[:, None], np.sin(np.arange(20.0)), options.device)  # loads its code
    rows = []
    for name, index, x, y, count in cases(options.data):
        kinds = [rl.CurveSurrogate if index is None else rl.ResonanceSurrogate]
        for kind in kinds + [rl.TwoStageSurrogate] * (name == "cell"):
            rows.append(
                {
                    "set": name,
                    "model": kind.kind,
                    **compare(kind, index, x, y, count, options.device),
                }
            )
    table = pd.DataFrame(rows).groupby(["set", "model"], sort=False).mean()
    table["error_ratio"] = table["error"] / table["peer_error"]
    table["speed_up"] = table["peer_seconds"] / table["seconds"]
    print(table.to_string(float_format="{:.3g}".format))
    defaults = table["speed_up"].drop("two_stage", level="model")
    print(f"Geometric mean of the defaults' speed-ups: {np.exp(np.log(defaults).mean()):.2f}")


if __name__ == "__main__":
    main()
