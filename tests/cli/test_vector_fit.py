import json
from pathlib import Path

import numpy as np
import pytest
import skrf

import ridgeline as rl

HZ = np.linspace(1e9, 10e9, 61)


def write(name, s, z0=50):
    Path("parts").mkdir(exist_ok=True)
    network = skrf.Network(f=HZ, f_unit="hz", s=s, z0=z0)
    network.write_touchstone(f"parts/{name}", write_z0=np.ndim(z0) > 0)


def test_one_file_on_another_grid(launch, resonant):
    write("a", resonant(HZ, entries=(2, 2))[0][0].conj())
    launch(
        "task=vector_fit",
        "data.path=parts/a.s2p",
        "grid.points=17",
        "grid.log=true",
        "conjugate=true",
        "out=out",
    )
    written = rl.read_touchstone("out/touchstone/a.s2p")
    expected = resonant(np.geomspace(1e9, 10e9, 17), entries=(2, 2))[0][0]
    np.testing.assert_allclose(written.s, expected, atol=1e-7)
    assert (
        rl.load("out").conjugated and Path("out/report.html").read_text("utf-8").count("<img") == 5
    )
    with pytest.raises(SystemExit, match="holds a vector fit"):
        launch("task=predict", "model_path=out", "data.path=none.csv")


def test_directory_fit_continues_after_invalid_file(launch, resonant, capsys):
    s = resonant(HZ, 2)[0]
    write("gain & loss", 1.03 * s[0] / np.abs(s[0]).max())
    write("guide", s[1], np.linspace(49, 51, 61))
    Path("parts/cut.s2p").write_text("# GHz S RI R 50\n1 0 0")
    write("evanescent", s[1], 1j * np.linspace(29, 31, 61))
    launch("task=vector_fit", "data.path=parts", "order=6", "out=out")
    printed = capsys.readouterr().out
    assert "cut.s2p cannot be read" in printed and "evanescent is below cutoff" in printed
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (metrics["files"], metrics["failed_files"]) == (2, 2)
    assert rl.load("out/fits/gain & loss.safetensors").passivity().passive
    assert ".SUBCKT guide p1" in Path("out/netlists/guide.cir").read_text()
    with pytest.raises(SystemExit, match="truncated"):
        launch("task=vector_fit", "data.path=parts/cut.s2p")
