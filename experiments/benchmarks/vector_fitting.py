"""Vector fitting beside scikit-rf's: a batch, single files, passivity, and many spectra."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import skrf
import torch
from memory import peak_bytes
from skrf.vectorFitting import VectorFitting

import ridgeline as rl

FILES = (
    "ring slot measured.s1p",
    "hfss_oneport.s1p",
    "ring slot.s2p",
    "hfss_twoport.s2p",
    "190ghz_tx_measured.S2P",
    "hfss_threeport_DB.s3p",
    "Agilent_E5071B.s4p",
    "cst_example_4ports.s4p",
)
HZ = np.linspace(1e9, 10e9, 201)


def resonant(count, pairs, noise, entries=(), seed=0):
    """Random resonances with Q from 10 to 50, as (count, F, *entries)."""
    random, s = np.random.default_rng(seed), 2j * np.pi * HZ[:, None]
    omega = 2 * np.pi * random.uniform(1.5e9, 9.5e9, (count, 1, pairs))
    poles = omega * (1j - random.uniform(0.01, 0.05, omega.shape))

    def normal(*shape):
        return random.normal(size=(*shape, 2)).view(complex)[..., 0]

    residues = -0.5 * poles.real[:, 0, :, None] * normal(count, pairs, int(np.prod(entries)))
    values = 1 / (s - poles) @ residues + 1 / (s - poles.conj()) @ residues.conj() + 0.1
    return (values + noise * normal(*values.shape)).reshape(count, len(HZ), *entries)


def timed(function, *arguments, repeats=1, **options):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds), result


def peer(network, order=None):
    fit = VectorFitting(network)
    fit.auto_fit() if order is None else fit.vector_fit(order % 2, order // 2)
    return fit


def compute_rms_error(fit):
    return fit.get_rms_error() / fit.network.nports


def batch(count):
    for noise in (0, 1e-3, 1e-2):
        s = resonant(count, 4, noise)
        networks = [skrf.Network(f=HZ, f_unit="hz", s=each) for each in s]
        theirs, fits = timed(lambda networks=networks: [peer(each, 8) for each in networks])
        ours, fit = timed(rl.vector_fit, HZ, s, 8, repeats=3)
        errors = np.array([compute_rms_error(each) for each in fits])
        print(
            f"{count} spectra, noise {noise}: {ours:.2f} s against {theirs:.1f} s, "
            f"{theirs / ours:.1f}x; RMS error {np.sqrt(np.mean(fit.error**2)):.3g} against "
            f"{np.sqrt(np.mean(errors**2)):.3g}; worst ratio {np.max(fit.error / errors):.3f}",
            flush=True,
        )


def single(name, network, order):
    theirs, other = timed(peer, network, order, repeats=3)
    error = compute_rms_error(other)
    level, same = timed(rl.vector_fit, network, order=order, tolerance=error, repeats=5)
    full, best = timed(rl.vector_fit, network, order=order, repeats=3)
    print(
        f"{name:24} order {order:2}: scikit-rf {1e3 * theirs:6.0f} ms; to its error "
        f"{theirs / level:5.1f}x ({same.error / error:.2f}); by default {theirs / full:4.1f}x "
        f"({best.error / error:.3f})",
        flush=True,
    )
    return best


def files(folder):
    for name in FILES:
        network = rl.read_touchstone(folder / "touchstone" / name)
        seconds, auto = timed(peer, network)
        order, error = auto.get_model_order(auto.poles), compute_rms_error(auto)
        fit = single(name, network, order)
        ours, lowest = timed(rl.vector_fit, network, tolerance=error)
        print(f"    auto: order {lowest.order} ({lowest.status}), {seconds / ours:.2f}x")
        done = fit.enforce_passivity()
        if done.status != "active":
            auto.passivity_enforce()
            print(
                f"    passive: {done.fit.passivity().passive}, error {done.error_after:.3g}; "
                f"scikit-rf {auto.is_passive()}, {compute_rms_error(auto):.3g}"
            )


def many(count):
    s = np.empty((count, len(HZ)), complex)
    for first in range(0, count, 1000):
        s[first : first + 1000] = resonant(1000, 4, 1e-3, seed=first)
    for part in (count // 10, count):
        seconds, fit = timed(rl.vector_fit, HZ, s[:part], 8, device="cpu")
        peak = (peak_bytes() - s.nbytes) / 2**30
        print(f"{fit}: {1e3 * seconds / part:.2f} ms each, peak {peak:.2f} GiB beyond the data")
    if torch.cuda.is_available():
        theirs, other = timed(rl.vector_fit, HZ, s, 8, device="cuda", repeats=3)
        ratio = np.sqrt(np.mean(other.error**2) / np.mean(fit.error**2))
        print(f"CUDA: {theirs:.2f} s, {seconds / theirs:.1f}x the CPU, at {ratio:.4f} of its error")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--batch", type=int, default=1000)
    parser.add_argument("--many", type=int, default=100_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rl.vector_fit(HZ, resonant(2, 4, 1e-3), 8)
    if options.many:
        many(options.many)
    if options.batch:
        batch(options.batch)
    for ports in (1, 2, 4, 8, 16):
        s = resonant(1, 10, 1e-3, (ports, ports))[0]
        single(f"{ports} synthetic ports", skrf.Network(f=HZ, f_unit="hz", s=s), 20)
    if options.data:
        files(options.data)


if __name__ == "__main__":
    main()
