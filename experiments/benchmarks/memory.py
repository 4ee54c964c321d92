"""Peak memory and time of a large fit and many predictions, beside plain GPyTorch's rate.

The peak is the whole process's, libraries included, less the array of inputs. Needs Unix.
"""

import argparse
import resource
import sys
import time

import gpytorch
import numpy as np
import torch
from likelihood import Model

import ridgeline as rl


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def gpytorch_rate(x, y, points):
    """Means and exact variances a second, from one ARD GP with its caches warm."""
    model = Model(torch.tensor(x), torch.tensor(y), gpytorch.kernels.RBFKernel(x.shape[1]))
    model, chunks = model.double().eval(), torch.tensor(points).split(1000)
    with torch.no_grad(), gpytorch.settings.fast_computations(False, False, False):
        model(chunks[0])
        start = time.perf_counter()
        for chunk in chunks:
            model(chunk).variance.sum().item()
    return len(points) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--inputs", type=int, default=100)
    parser.add_argument("--points", type=int, default=1_000_000)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    directions = np.linalg.qr(random.normal(size=(options.inputs, 2)))[0]

    def simulator(x):
        z = x @ directions
        return np.sin(z[:, 0]) + 0.5 * z[:, 1] ** 2

    x = random.normal(size=(options.runs, options.inputs))
    y = simulator(x) + 0.05 * random.normal(size=len(x))
    start = time.perf_counter()
    model = rl.SubspaceGP(device="cpu").fit(x, y)
    print(f"Fit: {time.perf_counter() - start:.1f} s, peak {peak_bytes() / 2**30:.2f} GiB")
    print(model.summary["y"], "Members:", len(model.modules))

    fitting = peak_bytes()
    points = random.normal(size=(options.points, options.inputs))
    start = time.perf_counter()
    prediction = model.predict(points)
    seconds, truth = time.perf_counter() - start, simulator(points)
    peak = max(fitting, peak_bytes() - points.nbytes)
    print(
        f"{len(points):,} predictions: {seconds:.1f} s, error "
        f"{np.sqrt(np.mean((prediction.mean - truth) ** 2)) / truth.std():.3f}; peak "
        f"{peak / 2**30:.2f} GiB beyond the inputs, {peak_bytes() / 2**30:.2f} GiB with them"
    )
    rate = gpytorch_rate(x, y, points[:10_000])
    print(f"Points a second: {len(points) / seconds:,.0f}; GPyTorch {rate:,.0f}")


if __name__ == "__main__":
    main()
