"""The made-up runs that speed.py times. No default was tuned on them."""

import numpy as np
import skrf


def scalar(x):
    """Values and gradients of a function of two directions."""
    weights = np.random.default_rng(5).normal(size=(x.shape[1], 2)) * (2 / x.shape[1]) ** 0.5
    a, b = (x @ weights).T
    slopes = np.c_[1 / np.cosh(a) ** 2 + 0.3 * b, 0.3 * a - 0.5 * np.sin(b)]
    return np.tanh(a) + 0.3 * a * b + 0.5 * np.cos(b), slopes @ weights.T


def runs(count, inputs, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (count, inputs))
    return x, scalar(x)[0] + 0.01 * random.normal(size=count)


def curves(x, times):
    return np.exp(-np.outer(2 + x[:, 0], times)) * np.cos(np.outer(6 + x[:, 1:].mean(1), times))


def spectra(x, hz):
    """S (n, F, 2, 2) of three resonators in a row."""
    coupling = np.zeros((len(x), 3, 3))
    coupling[:, range(3), range(3)] = 0.15 * x[:, :3] + 0.03 * x[:, -3:] ** 2
    coupling[:, [0, 1], [1, 2]] = coupling[:, [1, 2], [0, 1]] = 0.25 + 0.03 * x[:, -2:]
    feeds, detuning = 0.4 * np.eye(3)[:, [0, 2]], 1j * (hz / 1e9 - 10)[:, None, None] + 0.01
    matrix = detuning * np.eye(3) + 1j * coupling[:, None] + feeds @ feeds.T
    return 2 * feeds.T @ np.linalg.inv(matrix) @ feeds - np.eye(2)


def write_sweep(folder, x, hz):
    folder.mkdir()
    for k, s in enumerate(spectra(x, hz)):
        skrf.Network(f=hz, f_unit="hz", s=s).write_touchstone(folder / f"run{k}")
    rows = [f"run{k}.s2p," + ",".join(map(str, row)) for k, row in enumerate(x)]
    header = "file," + ",".join(f"x{k}" for k in range(x.shape[1]))
    (folder / "designs.csv").write_text("\n".join([header, *rows]))
