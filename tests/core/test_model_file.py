import os
import subprocess
import sys
from pathlib import Path

import gpytorch
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ridgeline as rl
from ridgeline.core import model_file


def test_predictions_are_equal_in_a_new_process(fitted, ridge, tmp_path):
    x, _ = ridge(20, seed=1)
    np.save(tmp_path / "x.npy", x)
    fitted.save(tmp_path / "model é.rl")
    script = (
        "import sys, numpy as np, ridgeline as rl;"
        "p = rl.load(sys.argv[1]).predict(np.load('x.npy'));"
        "np.save('p.npy', [p.mean, p.std]); assert not {'hydra', 'wandb'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-W", "error", "-c", script, "model é.rl"], cwd=tmp_path, check=True
    )
    prediction = fitted.predict(x)
    assert_allclose(np.load(tmp_path / "p.npy"), [prediction.mean, prediction.std], rtol=1e-9)


def test_resaving_preserves_file_contents(fitted, tmp_path):
    loaded = rl.load(fitted.save(tmp_path))
    first, second = model_file.read(tmp_path), model_file.read(loaded.save(tmp_path / "again"))
    assert first.settings == second.settings and repr(loaded.summary) == repr(fitted.summary)
    assert all(value.equal(second.tensors[name]) for name, value in first.tensors.items())


def test_format_1_file_loads():
    model = rl.load(Path(__file__).parents[1] / "data" / "subspace_gp_format_1.safetensors")
    x = np.array([[0.3, 0.6, 0.5], [0.8, 0.2, 0.4]])
    expected = np.c_[np.sin(2 * x[:, 0] + x[:, 1]), np.exp(3 * x[:, 2])]  # what it was fitted to
    assert_allclose(model.predict(x).mean, expected, rtol=2e-3)
    assert list(model.inputs_.names) == ["a", "b", "c"] and model.active_dim == [1, 1]


def test_builtin_kernel_is_restored_and_custom_kernel_is_required(ridge, tmp_path):
    x, y = ridge(25)
    stock = gpytorch.kernels.MaternKernel(nu=1.5)
    own = gpytorch.kernels.RBFKernel() + gpytorch.kernels.LinearKernel()
    for kernel, given in ((stock, None), (own, own)):
        model = rl.SubspaceGP(kernel=kernel, active_dim=1).fit(x, y)
        loaded = rl.load(model.save(tmp_path), kernel=given)
        assert_array_equal(loaded.predict(x + 0.1).std, model.predict(x + 0.1).std)
    for wrong in (None, stock):
        with pytest.raises(rl.ModelFileError, match="AdditiveKernel"):
            rl.load(tmp_path, kernel=wrong)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\x80\x04cos\nsystem\n.", "not a ridgeline model"),
        (lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:], "altered"),
        (lambda data: data.replace(b'seed\\": 0', b'seed\\": 1'), "altered"),
        (lambda data: data.replace(b'format\\": 1', b'format\\": 9'), "Upgrade"),
    ],
)
def test_corrupt_file_raises_model_file_error(fitted, tmp_path, damage, message):
    path = fitted.save(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(rl.ModelFileError, match=message):
        rl.load(path)


def test_failed_save_preserves_the_existing_file(fitted, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(tmp_path / "model")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
