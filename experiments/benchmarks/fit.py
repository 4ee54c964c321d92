"""Error, coverage and time of the default fit, beside BoTorch's and a linear model's."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from real_data import data_sets
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ridgeline as rl


def fit_botorch(x, y, device):
    x, y = torch.tensor(x, device=device), torch.tensor(y, device=device)
    model = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def compare(x, y, x_test, y_test, device):
    def error(mean):
        return np.sqrt(np.mean((mean - y_test) ** 2)) / y_test.std()

    start = time.perf_counter()
    ours = rl.SubspaceGP(device=device).fit(x, y)
    middle = time.perf_counter()
    peer = fit_botorch(x, y, device)
    end = time.perf_counter()

    prediction = ours.predict(x_test)
    low, high = prediction.interval(0.95)
    peer_mean = peer.posterior(torch.tensor(x_test, device=device)).mean[:, 0]
    linear = make_pipeline(StandardScaler(), BayesianRidge()).fit(x, y / y.std())
    return {
        "error": error(prediction.mean),
        "botorch_error": error(peer_mean.detach().cpu().numpy()),
        "linear_error": error(linear.predict(x_test) * y.std()),
        "coverage": np.mean((low <= y_test) & (y_test <= high)),
        "seconds": middle - start,
        "botorch_seconds": end - middle,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of the splits")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    warm = np.random.default_rng(0).random((60, 4))  # both libraries load code on first use
    compare(warm[:50, 1:], warm[:50, 0], warm[50:, 1:], warm[50:, 0], options.device)
    rows = []
    for name, x, y, count in data_sets(options.data):
        for seed in options.seeds:
            train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [count])
            scores = compare(x[train], y[train], x[test], y[test], options.device)
            rows.append({"set": name, **scores})
    table = pd.DataFrame(rows).groupby("set", sort=False).mean()
    table["error_ratio"] = table["error"] / table[["botorch_error", "linear_error"]].min(axis=1)
    table["speed_up"] = table["botorch_seconds"] / table["seconds"]
    print(table.to_string(float_format="{:.3g}".format))
    means = np.exp(np.log(table).mean())
    print(
        f"Geometric means: error ratio {means['error_ratio']:.2f}, speed-up "
        f"{means['speed_up']:.2f}. Mean coverage {table['coverage'].mean():.3f}."
    )


if __name__ == "__main__":
    main()
