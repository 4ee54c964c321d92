import json

import numpy as np
import pandas as pd
import pytest
import skrf
from numpy.testing import assert_allclose

import ridgeline as rl

HZ, X = np.linspace(9e9, 11e9, 41), np.random.default_rng(0).uniform(-1, 1, (20, 2)).round(3)
HEADERS = {
    "cst": lambda k, a, b: f"! Parameters = {{a={a}; b={b}; twin={a}; fixed=2; metal=Copper}}",
    "hfss": lambda k, a, b: (
        f"! Variables:\n!   a = {f'{a * 1000}um' if k else f'{a}mm'}\n!   b = {b}kel\n!\n! "
        "Terminal data"
    ),
    "table": lambda k, a, b: "",
}


@pytest.fixture
def directory(tmp_path, two_resonators):
    def written(style):
        (path := tmp_path / style).mkdir()
        for k, s in enumerate(two_resonators(X, HZ)):
            rows = np.c_[HZ, s.transpose(0, 2, 1).reshape(-1, 4).copy().view(float)]
            np.savetxt(
                path / f"run{k}.s2p",
                rows,
                header=HEADERS[style](k, *X[k]) + "\n# Hz S RI R 75",
                comments="",
            )
        if style == "table":
            table = pd.DataFrame(
                {"File": [f"RUN{k}" for k in range(20)], "a": X[:, 0], "b": X[:, 1]}
            )
            table.to_csv(path / "Designs.csv", index=False, sep=";", decimal=",")
        return path

    return written


@pytest.mark.parametrize("style", HEADERS)
def test_read_sweep_takes_inputs_from_headers_or_table(directory, style, two_resonators):
    sweep = rl.read_sweep(directory(style))
    assert list(sweep.x) == ["a", "b"] and list(sweep.z0) == [75, 75]
    is_mixed = style == "hfss"  # in millimetres and micrometres
    assert_allclose(sweep.x, X * [1e-3 if is_mixed else 1, 1])
    assert sweep.x.attrs.get("units") == ({"a": "m", "b": "kel"} if is_mixed else None)
    assert_allclose(sweep.s, two_resonators(X, HZ))
    assert (sweep.constants, sweep.repeats) == (
        ({"fixed": 2}, {"twin": "a"}) if style == "cst" else ({}, {})
    )


def test_parameter_that_was_set_aside_cannot_change(directory, tmp_path):
    sweep = rl.read_sweep(directory("cst"))
    model = rl.load(rl.SpatialTemporalGP().fit(sweep.x, sweep.s, sweep.hz).save(tmp_path))
    new = pd.DataFrame({"a": [0.1], "b": 0.2, "twin": 0.1, "fixed": 2})
    assert model.estimate(new).shape == (1, 41, 2, 2)
    for name in ("twin", "fixed"):
        with pytest.raises(rl.InputError, match=f"'{name}' is .* in every run"):
            model.estimate(new.assign(**{name: 3}))


def test_missing_or_inconsistent_run_raises_input_error(directory):
    path = directory("table")
    (path / "run3.s2p").write_text("".join((path / "run3.s2p").read_text().splitlines(True)[:30]))
    with pytest.raises(rl.InputError, match=r"run3\.s2p is cut short"):
        rl.read_sweep(path)
    (path / "run3.s2p").unlink()
    with pytest.raises(rl.InputError, match="missing: 'RUN3'"):
        rl.read_sweep(path)
    (path / "run3.s1p").write_text("# GHz S RI R 75\n9 0 0\n11 0 0\n")
    with pytest.raises(rl.InputError, match=r"run3\.s1p has 1 ports"):
        rl.read_sweep(path)


def test_touchstone_directory_supports_predict_export_and_analyses(
    launch, directory, tmp_path, two_resonators
):
    launch("task=fit", f"data.path={directory('cst')}", "validation.test_fraction=0.2", "out=fit")
    assert json.loads((tmp_path / "fit/metrics.json").read_text())["test_nrmse"] < 0.02
    (tmp_path / "new.csv").write_text("b,a\n0.2,0.1\n")
    launch(
        "task=predict",
        "model_path=fit",
        "data.path=new.csv",
        "grid.points=7",
        "export=[touchstone,spice]",
        "out=new",
    )
    truth = two_resonators(np.array([[0.1, 0.2]]), np.linspace(9e9, 11e9, 7))[0]
    assert_allclose(
        pd.read_csv(tmp_path / "new/predictions.csv")["mean"], abs(truth).ravel(), atol=2e-3
    )
    network = skrf.Network(tmp_path / "new/touchstone/row2.s2p")
    assert_allclose(network.s, truth, atol=2e-3)
    assert (network.z0 == 75).all() and ".subckt" in (
        tmp_path / "new/netlists/row2.cir"
    ).read_text().lower()
    launch(
        "task=propagate",
        "model_path=fit",
        "inputs=fit/tables/inputs.csv",
        "samples=2000",
        "output=S21_db",
        "out=bands",
    )
    bands = pd.read_csv(tmp_path / "bands/tables/bands.csv")
    assert len(bands) == 41 and (bands["low"] < bands["high"]).all() and (bands["high"] < 0).all()
    launch("task=sensitivity", "model_path=fit", "samples=128", "out=ranks")
    assert pd.read_csv(tmp_path / "ranks/tables/sensitivity.csv")["input"][0] == "a"


def test_wide_and_long_tables_give_the_same_model(launch, tmp_path):
    t = np.array([0, 0.5, 1.5, 2, 4])
    wide = pd.DataFrame(
        np.c_[X, np.exp(-t * (2 + X[:, :1])) + X[:, 1:]],
        columns=["a", "b", *(f"T at {v} s" for v in t)],
    )
    wide.to_csv(tmp_path / "wide.csv", index=False)
    long = wide.set_axis(["a", "b", *t], axis=1).melt(["a", "b"], var_name="t", value_name="T")
    long.sample(frac=1, random_state=0).to_csv(tmp_path / "long.csv", index=False)
    launch(
        "task=fit",
        "data.path=wide.csv",
        "data.outputs=T*",
        "model=curve",
        "validation.folds=2",
        "out=wide",
    )
    launch(
        "task=fit",
        "data.path=long.csv",
        "data.outputs=T",
        "data.index=t",
        "validation.folds=2",
        "out=long",
    )
    first, second = (rl.load(tmp_path / name) for name in ("wide", "long"))
    assert_allclose(first.index_, t)
    assert_allclose(first.estimate(X / 2), second.estimate(X / 2), atol=1e-4)


def test_functional_models_study_compares_every_model(launch, tmp_path):
    launch(
        "experiment=functional_models",
        "study.n_train=24",
        "study.n_test=8",
        "simulator.points=41",
        "+simulator.harmonics=40",
        "out=study",
    )
    table = pd.read_csv(tmp_path / "study/tables/comparison.csv").set_index(["response", "model"])[
        "test_nrmse"
    ]
    assert (
        len(table) == 9
        and table["s", "two_stage"]
        < table["s", "spatial_temporal"]
        < table["s", "functional_linear"]
    )
