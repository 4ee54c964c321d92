import numpy as np
import pytest
import torch

import ridgeline as rl
from ridgeline.simulators.soliton import Soliton, fit_soliton


def random_chains(chain, count):
    box = chain.distribution
    return np.random.default_rng(0).uniform(box.low, box.high, (count, len(box.low)))


def test_energy_and_momentum_are_conserved(device):
    chain = rl.GranularChain(probes=[3], beads=12, steps_per_contact=100)
    chains = chain.chains(torch.tensor(random_chains(chain, 3), device=device))
    step, states = chains.contact_time / 100, chain.motion(chains, 2000)
    forces, moves = map(torch.stack, zip(*((f.clone(), m.clone()) for f, m in states), strict=True))
    speeds, contacts = (moves[1:] + moves[:-1]) / (2 * step), forces[1:, 1:-1]
    speeds, contacts = speeds[1:], contacts[:-1]  # the forces are those after the move
    stored = 0.4 * contacts * (contacts / chains.stiffness) ** (2 / 3)
    energy = (0.5 * chains.mass * speeds**2).sum(1) + stored.sum(1)
    momentum = chains.mass[-1] * chains.striker_speed
    assert (energy / (0.5 * momentum * chains.striker_speed) - 1).abs().max() < 1e-3
    assert ((chains.mass * speeds).sum(1) / momentum + 1).abs().max() < 1e-12


def test_uniform_chain_matches_nesterenko_wave():
    chain = rl.GranularChain(probes=[20])
    x = chain.distribution.mean.repeat(4, 1).numpy()
    x[:, -1] = [0.01, 0.1, 1, 3]
    amplitude, _, _, speed = chain(x).T
    assert np.polyfit(np.log(amplitude), np.log(speed), 1)[0] == pytest.approx(1 / 6, abs=1e-4)
    # Daraio and others' closed form, in the peak contact force; the mean of two peaks lower.
    diameter, modulus = 2 * x[0, 0], x[0, 47] / (1 - 0.3**2)
    closed = 0.6802 * (2 * modulus / (diameter * 7900**1.5)) ** (1 / 3) * amplitude ** (1 / 6)
    assert (speed / closed > 1).all() and (speed / closed < 1.12).all()


def test_soliton_is_recovered_between_samples(draw):
    true = Soliton(3 + draw(5).abs(), 50 + draw(5), 20 + draw(5))
    times = 0.5 * torch.arange(200).to(true.width)
    found = fit_soliton(true.force(times), times[1], 80)
    torch.testing.assert_close(tuple(found), tuple(true), rtol=1e-4, atol=0)


def test_chain_is_independent_of_its_batch(device):
    chain = rl.GranularChain()
    x = torch.tensor(random_chains(chain, 4), device=device)
    torch.testing.assert_close(chain(x)[2:3], chain(x[2:3]))
    torch.testing.assert_close(chain.wave(x).speed[:, 19], chain(x)[:, 7])


def test_amplitudes_match_published_runs(real_data):
    chain = rl.GranularChain(probes=[11])
    low, high = chain.distribution.low.numpy(), chain.distribution.high.numpy()
    x, y = (np.load(real_data / "granular" / f"{name}.npy") for name in "XY")
    ours = chain(low + (high - low) * x)[:, 0]
    assert np.corrcoef(ours, y.reshape(len(x), -1)[:, 0])[0, 1] > 0.98
