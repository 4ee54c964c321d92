import os
from pathlib import Path

import numpy as np
import pytest
import torch

import ridgeline as rl


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture
def draw(device):
    """Seeded standard normal tensors in float64."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64).to(device)


@pytest.fixture(scope="session")
def ridge():
    """Runs of a noisy two-dimensional ridge in eight inputs."""

    def runs(count, seed=0):
        random = np.random.default_rng(seed)
        x = random.normal(size=(count, 8))
        first, second = x[:, :4].sum(1) / 2, x[:, 2:] @ [1, -1, 1, -1, 1, -1] / 6**0.5
        return x, np.sin(first) + 0.4 * second**2 + 0.03 * random.normal(size=count)

    return runs


@pytest.fixture(scope="session")
def fitted(ridge):
    return rl.SubspaceGP().fit(*ridge(100))


@pytest.fixture(scope="session")
def real_data():
    """The public data sets of docs/benchmarks.md, which are not part of the project."""
    folder = Path(os.environ.get("RIDGELINE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set RIDGELINE_DATA to the folder of public data sets")
    return folder


@pytest.fixture(scope="session")
def two_resonators():
    """S (n, F, 2, 2) of coupled resonators whose tunings cross as x (n, ≥2) moves in [-1, 1]."""

    def spectra(x, hz, delay=0.0):
        detuning = 1j * (np.asarray(hz) / 1e9 - 10)[:, None, None] * np.eye(2)
        a, b, feed = 0.4 * x[:, 0], 0.2 * np.sin(x[:, 1]) - 0.4 * x[:, 0], 0.3 * np.eye(2)
        coupling = np.array([[a, 0.1 + 0.03 * x[:, 1]], [0.1 + 0.03 * x[:, 1], b]])
        matrix = detuning - 1j * coupling.T[:, None] + feed @ feed + 0.01 * np.eye(2)
        turns = np.exp(-2j * np.pi * np.outer(delay * (1 + 0.1 * x[:, 1]), hz - np.mean(hz)))
        return (2 * feed @ np.linalg.inv(matrix) @ feed - np.eye(2)) * turns[..., None, None]

    return spectra


@pytest.fixture(scope="session")
def resonant():
    """Spectra (count, F, *entries) with known poles (count, 2·pairs), from 1 to 10 GHz."""

    def spectra(hz, count=1, pairs=3, entries=(), noise=0.0, seed=0):
        random, s = np.random.default_rng(seed), 2j * np.pi * np.asarray(hz)[:, None]
        centres = (np.arange(pairs) + random.uniform(0.2, 0.8, (count, pairs))) / pairs
        upper = 2e9 * np.pi * (1 + 9 * centres) * (1j - random.uniform(0.02, 0.06, centres.shape))
        turns = np.exp(2j * np.pi * random.random((count, pairs, int(np.prod(entries)))))
        residues = -0.4 * upper.real[..., None] * turns
        poles, residues = np.c_[upper, upper.conj()], np.concatenate([residues, residues.conj()], 1)
        values = 1 / (s - poles[:, None]) @ residues + 0.1
        values += noise * random.normal(size=(*values.shape, 2)).view(complex)[..., 0]
        return values.reshape(count, len(s), *entries), poles

    return spectra
