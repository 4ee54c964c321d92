"""Calibration on two outside cases, beside surmise: effective draws a second, and held-out error.

Each fold leaves measurements out and predicts them. Times exclude fitting the surrogates.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import surmise
import torch
from scipy.interpolate import CubicSpline
from surmise.calibration import calibrator
from surmise.emulation import emulator

import ridgeline as rl
from ridgeline.inference.mcmc import diagnose

STEPS = 6000


class Box:
    """A uniform prior, as surmise takes one."""

    def __init__(self, low, high):
        self.low, self.high, self.random = low, high, np.random.default_rng(0)

    def lpdf(self, theta):
        inside = ((theta >= self.low) & (theta <= self.high)).all(1, keepdims=True)
        return np.where(inside, 0.0, -np.inf)

    def rnd(self, count):
        return self.random.uniform(self.low, self.high, (count, len(self.low)))


def effective(draws):
    """The least bulk effective sample size among the parameters (chains, draws, q)."""
    return diagnose(torch.tensor(draws))["ess_bulk"].min()


def with_surmise(model, x, y, variance, prior, new):
    """Its Metropolis sampler, with steps from a pilot run that is not timed."""

    def run(steps, start, scale):
        spec = {"nSamples": steps, "nBurnSamples": steps // 10, "theta0": start}
        spec |= {"sampler": "metropolis_hastings", "stepType": "normal", "verbose": False}
        found = calibrator(
            emu=model,
            y=y,
            x=x,
            thetaprior=prior,
            yvar=variance,
            method="directbayes",
            args=spec | {"stepParam": scale},
        )
        return found.info["thetarnd"]

    pilot = run(1000, prior.rnd(1), (prior.high - prior.low) / 20)
    scale, start = pilot.std(0) * 2.38 / len(prior.low) ** 0.5, time.perf_counter()
    scale = scale if len(scale) == 1 else scale / 2  # its steps ignore correlations
    theta = run(STEPS, pilot[-1:], scale)
    seconds = time.perf_counter() - start
    return model.predict(new, theta[::20]).mean().mean(1), effective(theta[None]), seconds


def with_ridgeline(model, *arguments, **options):
    start = time.perf_counter()
    post = rl.calibrate(model, *arguments, **options)
    seconds, chains = time.perf_counter() - start, len(post.draws.index.levels[0])
    return post, effective(post.theta.reshape(chains, -1, len(post.names))), seconds


def flyer_plate(folder, folds):
    """Four velocities from each of three shots. A fold leaves one of the four out of every shot."""
    design = pd.read_csv(folder / "Al.trial5.design.txt", sep=" ")
    runs, y = (
        np.hstack(
            [pd.read_csv(folder / f"{stem}{shot}S.csv").iloc[:, 3::2] for shot in (104, 105, 106)]
        )
        for stem in ("features_cdf", "features_cdf_obs")
    )
    runs, y, x = runs * 1e4, y[0], np.arange(12.0)[:, None]
    ours = rl.SubspaceGP().fit(design, runs)
    theirs = emulator(x, design.to_numpy(), runs.T, method="PCGP")
    prior = Box(design.min().to_numpy(), design.max().to_numpy())
    bounds = dict(zip(design, zip(prior.low, prior.high, strict=True), strict=True))
    for fold in folds:
        out, noise = np.arange(12) % 4 == fold, (0.01 * y) ** 0.5
        post, *speed = with_ridgeline(ours, None, np.where(out, np.nan, y), bounds, noise=noise)
        mean = post.predict().mean[0, out] if post.status == "ok" else np.nan
        yield "ridgeline", mean - y[out], *speed
        mean, *speed = with_surmise(theirs, x[~out], y[~out], 0.01 * y[~out], prior, x[out])
        yield "surmise", mean - y[out], *speed


def ball_drop(folder, folds):
    """Fall times of three balls, known to 0.01 s. A fold leaves one ball out."""
    names = "sim.design", "sim.dat", "sim.height", "field.dat", "field.height", "field.radii"
    design, runs, heights, y, at, radii = (np.loadtxt(folder / name) for name in names)
    ours = rl.CurveSurrogate().fit(design, runs.T, heights)
    # surmise has no design inputs that differ among the runs, so its emulator takes the radius too.
    inner = emulator(at[:, None], design, CubicSpline(heights, runs)(at), method="PCGP")

    def times(x, theta):
        balls = np.unique(x[:, 0])
        points = np.column_stack([np.repeat(balls, len(theta)), np.tile(theta[:, 0], len(balls))])
        found = inner.predict(at[:, None], points).mean().reshape(len(at), len(balls), -1)
        return found.transpose(1, 0, 2).reshape(len(x), -1)

    theirs, prior = emulator(passthroughfunc=times), Box(design.min(0)[1:], design.max(0)[1:])
    x = np.array([[(radius, height) for height in at] for radius in radii])
    for fold in sorted({*folds} & {0, 1, 2}):
        out, bounds = np.arange(3) == fold, {1: (prior.low[0], prior.high[0])}
        post, *speed = with_ridgeline(ours, radii[~out], y[~out], bounds, index=at, noise=0.01)
        yield "ridgeline", post.predict(radii[out], at).mean[0] - y[fold], *speed
        seen = x[~out].reshape(-1, 2), y[~out].ravel(), np.full(8, 1e-4)
        mean, *speed = with_surmise(theirs, *seen, prior, x[fold])
        yield "surmise", mean - y[fold], *speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("cases", nargs="*", default=["ball_drop", "flyer_plate"])
    parser.add_argument("--folds", type=int, nargs="+", default=range(4))
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    surmise.set_RNG(np.random.default_rng(0))
    import pyro.infer  # noqa: F401  (loaded before any timing)

    effective(np.random.default_rng(0).normal(size=(2, 50, 1)))
    for case in (each for each in (ball_drop, flyer_plate) if each.__name__ in options.cases):
        rows = [
            {"tool": tool, "error": np.mean(misses**2), "effective": count, "seconds": seconds}
            for tool, misses, count, seconds in case(options.data / case.__name__, options.folds)
        ]
        print(pd.DataFrame(rows))  # an error of NaN is a fold whose chains did not converge
        table = pd.DataFrame(rows).groupby("tool").mean(skipna=False)
        table["error"] **= 0.5
        table["per_second"] = table["effective"] / table["seconds"]
        print(case.__name__, table.to_string(float_format="{:.4g}".format), sep="\n")
        print(f"Speed-up: {table['per_second'].iloc[0] / table['per_second'].iloc[1]:.2f}")


if __name__ == "__main__":
    main()
