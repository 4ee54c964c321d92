import numpy as np
import pytest
import torch

import ridgeline as rl

HZ = np.linspace(1e9, 10e9, 24)


@pytest.mark.parametrize(
    ("order", "options", "delay"),
    [(4, {}, 0), (5, {"proportional": True}, 0), (2, {"real": False}, 0), (4, {}, 4e-10)],
)
def test_gradients_pass_gradcheck(resonant, order, options, delay, device):
    s = resonant(HZ, 2, pairs=2, noise=1e-3)[0] + (order == 5) * 1e10 / (2j * np.pi * HZ + 2e10)
    s = torch.tensor(s * np.exp(-2j * np.pi * HZ * delay), device=device, requires_grad=True)
    layer = rl.VectorFit(HZ, order, **options, delay=None if delay else 0)

    def results(s):
        fit = layer(s)
        return fit.poles / 1e10, fit.residues / 1e10, fit.delay * 1e10, fit.evaluate(HZ[:3] + 1e8)

    assert torch.autograd.gradcheck(results, s, fast_mode=True)


def test_network_trains_through_the_layer(draw):
    """It sees only the poles that the layer finds in its spectra."""
    x, hz = draw(16, 1).clamp(-2, 2), torch.tensor(HZ / 1e9).to(draw(1))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer, layer = torch.optim.Adam(network.to(x).parameters(), 0.05), rl.VectorFit(hz, 2)
    losses = []
    for _ in range(50):
        centre = 5 + network(x)
        poles = layer(1 / (1 + 0.2j * hz / centre - (hz / centre) ** 2)).poles
        loss = (poles[:, 0].abs() / (2 * np.pi) - (6 + 0.5 * x[:, 0])).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.02 * losses[0]


@pytest.mark.parametrize(("order", "real"), [(5, True), (2, False)])
def test_covariance_matches_empirical_covariance(resonant, order, real):
    hz = np.linspace(1e9, 10e9, 80)
    s = (
        resonant(hz, pairs=2, entries=(2, 2))[0][0]
        + (1e10 / (2j * np.pi * hz + 2e10))[:, None, None]
    )
    s = rl.vector_fit(hz, s, order, real=real, delay=0).evaluate(hz)
    noise = np.random.default_rng(0).normal(0, 1e-4, (400, *s.shape, 2)).view(complex)[..., 0]
    fit = rl.vector_fit(hz, s + noise, order, real=real)
    found, scatter = fit.covariance().mean(0)[:-2, :-2], np.cov(fit.parameters[:, :-2].T)
    scale = np.outer(*[np.sqrt(np.diag(found))] * 2)
    assert np.abs((found - scatter) / scale).max() < 0.25
    assert np.abs((fit[0].covariance(1e-4)[:-2, :-2] - found) / scale).max() < 0.05
