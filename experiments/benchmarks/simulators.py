"""The PDE and the chain, beside SciPy's general solvers and the paper's stored runs."""

import argparse
import time
from pathlib import Path

import numpy as np
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg
import torch

import ridgeline as rl
from ridgeline.simulators.soliton import fit_soliton


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def matrix(pde, x):
    across, up = pde.conductances(x)
    diagonal = (across[1:] + across[:-1] + up[:, 1:] + up[:, :-1]).ravel()
    near, far = -np.c_[up[:, 1:-1], np.zeros(pde.cells)].ravel()[:-1], -across[1:-1].ravel()
    offsets = [0, 1, -1, pde.cells, -pde.cells]
    return scipy.sparse.diags([diagonal, near, near, far, far], offsets, format="csc")


def elliptic(cells):
    """The peer's time is one solve alone: no assembly, no adjoint and no gradient."""
    pde, x = rl.EllipticPDE(cells=cells), np.random.default_rng(0).normal(size=(50, 100))
    matrices, load = [matrix(pde, row) for row in x], np.full(cells**2, cells**-2.0)

    def peer():
        return [scipy.sparse.linalg.spsolve(each, load)[-cells:].mean() for each in matrices]

    np.testing.assert_allclose(pde(x), peer(), rtol=1e-9)
    pairs = [[timed(pde.value_and_gradient, x)[0], timed(peer)[0]] for _ in range(5)]
    ours, theirs = 1e3 * np.median(pairs, 0) / len(x)
    print(
        f"PDE, {cells}²: {ours:.1f} ms with gradient; spsolve {theirs:.1f} ms: {theirs / ours:.1f}x"
    )


def by_scipy(chain, x, method, tolerance):
    """The probes' amplitudes for one chain, over the same time and with the same soliton fit."""
    constants, probes = chain.chains(torch.tensor(x[None])), np.array(chain.probes)
    mass, stiffness = constants.mass[:, 0].numpy(), constants.stiffness[:, 0].numpy()
    unit, speed, count = float(constants.contact_time), x[-1], chain.beads
    forces = np.zeros(count + 1)

    def slope(_, state):  # in units of the contact time and the striker's speed
        overlap = np.maximum(state[: count - 1] - state[1:count], 0)
        forces[1:-1] = stiffness * (overlap * speed * unit) ** 1.5
        return np.concatenate([state[count:], (forces[:-1] - forces[1:]) / mass * (unit / speed)])

    times = np.arange(0, 1.4 * (count + 1 - probes.min()) + 5, 1 / 48)
    start = np.r_[np.zeros(2 * count - 1), -1.0]
    options = {"t_eval": times, "rtol": tolerance, "atol": tolerance}
    path = scipy.integrate.solve_ivp(slope, times[[0, -1]], start, method, **options).y[:count]
    contacts = stiffness[:, None] * (np.maximum(path[:-1] - path[1:], 0) * speed * unit) ** 1.5
    force = torch.tensor(contacts[probes - 2] + contacts[probes - 1]) / 2
    return fit_soliton(force, force.new_ones(()), 240).amplitude.numpy()


def granular(count, checked):
    """The peer is timed on `checked` chains, at its fastest setting that is as accurate as ours."""
    chain, random = rl.GranularChain(), np.random.default_rng(0)
    x = random.uniform(chain.distribution.low, chain.distribution.high, (count, 95))

    def peer(*setting):
        return np.array([by_scipy(chain, row, *setting) for row in x[:checked]])

    def error(amplitudes):
        return np.sqrt(np.mean((amplitudes / exact - 1) ** 2))

    exact, ours = peer("DOP853", 1e-10), np.median([timed(chain, x)[0] for _ in range(5)])
    needed, settings = error(chain(x[:checked])[:, ::4]), []
    for method in ("RK23", "RK45", "DOP853"):
        for tolerance in 10 ** -np.arange(2, 9, 0.5):
            seconds, found = timed(peer, method, tolerance)
            if error(found) <= needed:
                settings.append((seconds * count / checked, method, tolerance))
                break
    theirs, method, tolerance = min(settings)
    print(
        f"{count} chains, error {needed:.1e}: {ours:.2f} s; solve_ivp ({method}, {tolerance:.0e}) "
        f"{theirs:.1f} s: {theirs / ours:.0f}x"
    )


def stored_amplitudes(folder):
    chain = rl.GranularChain(probes=[11])
    low, high = chain.distribution.low.numpy(), chain.distribution.high.numpy()
    x, y = (np.load(folder / "granular" / f"{name}.npy") for name in "XY")
    ours, theirs = chain(low + (high - low) * x)[:, 0], y.reshape(len(x), -1)[:, 0]
    print(f"Stored amplitudes: correlation {np.corrcoef(ours, theirs)[0, 1]:.4f}", end="; ")
    print(f"they are {np.median(theirs / ours):.3f} of ours")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--cells", type=int, default=100)
    parser.add_argument("--chains", type=int, default=1000)
    options = parser.parse_args()
    elliptic(options.cells)
    granular(options.chains, 20)
    if options.data:
        stored_amplitudes(options.data)


if __name__ == "__main__":
    main()
