"""Which rows are runs, which columns are inputs, and what their units are."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ridgeline as rl
from ridgeline.core.arrays import Columns
from ridgeline.io.curves import combine_complex_parts, long_curves, read_index_from_names
from ridgeline.io.runs import select_runs
from ridgeline.io.tables import read_table

RUNS = pd.DataFrame(
    {
        "a": [4.2, 1.5, 6.1, 3.7, 7.9, 5.4],
        "b": [2.6, 3.3, 2.1, 3.8, 2.9, 2.2],
        "y": [12.5, 9.25, 14.0, 21.5, 30.75, 11.0],
    }
)
LARGE = rl.design({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, 40)


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="runs.txt", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_table(tmp_path / name, **options)

    return read_text


def format_rows(template):
    return "".join(template.format(k, *row) + "\n" for k, row in enumerate(RUNS.to_numpy(), 1))


def select(table, outputs="y", inputs=None, **options):
    return select_runs(table, inputs=inputs, outputs=outputs, **options)


@pytest.mark.parametrize(
    ("head", "template", "units"),
    [
        (
            "% Model: a.mph\n% Table: Table 1\n% a (m)    b (kg)    y at tip (mm)",
            "{1}    {2}    {3}",
            ["m", "kg"],
        ),
        ("% a (m) b (kg) y (mm)", "{1} {2} {3}", ["m", "kg"]),
        ("%eval_id interface a b y", "{0} NO_ID {1} {2} {3}", []),
        (
            "# \n#,a - Length [mm],b - Mass [g],y - Stress [MPa]\n# A note.\nName,a,b,y",
            "DP {0},{1},{2},{3}",
            ["mm", "g"],
        ),
        ("*,a,b,y", "{0},{1}mm,{2} GHz,{3}", ["mm", "GHz"]),
        ('"3D Run ID"\t"a"\t"b"\t"y"', "{0}7\t{1}\t{2}\t{3}", []),
        ("#,a,b,y", "{0},{1},{2},{3}", []),
        ("case,a,b,y", "#{0},{1},{2},{3}", []),
        ("Versuch,a,b,y,status,date", "{0},{1},{2},{3},ok,2026-01-0{0}", []),
        ("a b y\nmm kg/m^3 N", "{1} {2} {3}", ["mm", "kg/m^3"]),
        ("a,b,y\nmm,1.0,pieces", "{1},{2},{3}", ["mm"]),
        ("a,b,y\nmm,1,N", "{1},{2},{3}", ["mm"]),
        ("run;a;b;y\n-;[mm];[widgets];[-]", "{0};{1};{2};{3}", ["mm", "widgets"]),
    ],
)
def test_solver_tables_load_as_they_are(read, head, template, units):
    runs = select(read(f"{head}\n{format_rows(template)}"), "y*")
    assert_array_equal(runs.x.join(runs.y), RUNS)
    assert list(runs.x.attrs.get("units", {}).values()) == units
    assert runs.notes[0].startswith("Inputs: a")


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        ("900um 1mm 0", [9e-4, 1e-3, 0], "m"),
        ("500ms 1s 2min", [0.5, 1, 120], "s"),
        ("2.5mm 3mm 4MM", [2.5, 3, 4], "mm"),
        ("2.5% 3% 0.04", [0.025, 0.03, 0.04], None),
        ("20degC 300K 32degF", [293.15, 300, 273.15], "K"),
    ],
)
def test_cell_units(read, cells, expected, unit):
    values = read("a,y\n" + "".join(f"{cell},1.5\n" for cell in cells.split())).numbers(["a"])
    assert_allclose(values["a"], expected, rtol=1e-12)
    assert values.attrs.get("units", {}).get("a") == unit


@pytest.mark.parametrize("cells", ["1mm 2", "1mm 2s"])
def test_incompatible_cell_units_raise_input_error(read, cells):
    with pytest.raises(rl.InputError, match="column 'a' mixes"):
        read("a,y\n" + "".join(f"{cell},1\n" for cell in cells.split())).numbers(["a"])


@pytest.mark.parametrize("text", ["L [um]\n2500", "L\nm\n0.0025", "l\n0.25cm", "L\n2.5"])
def test_new_tables_convert_to_the_models_unit(read, text):
    for inputs in (Columns(["L"], True, {"L": "mm"}), Columns(["L (mm)"], True)):
        assert read(text).read_columns(inputs).iloc[0, 0] == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("names", "expected", "unit"),
    [
        ("y_-10,y_-5,y_20", [-10, -5, 20], ""),
        ("y-1,y-2,y-3", [1, 2, 3], ""),
        ("y=-.5,y=.5,y=+1e1", [-0.5, 0.5, 10], ""),
        ("y.1,y.2,y.3", [1, 2, 3], ""),
        ("y 500ms,y 1s,y 2 s", [0.5, 1, 2], "s"),
        ("y 5ms,y 6ms,y 7ms", [5, 6, 7], "ms"),
        ("S21 (900MHz),S21 (1GHz),S21 (1.1GHz)", [9e8, 1e9, 1.1e9], "Hz"),
    ],
)
def test_index_in_headings(names, expected, unit):
    index, actual_unit = read_index_from_names(names.split(","))
    assert index.tolist() == expected and actual_unit == unit


@pytest.mark.parametrize("heading", ["Freq [GHz]", "f (ghz)", "Frequency / GHz", "freq_GHz"])
def test_long_table_with_frequency_unit_and_run_labels(read, heading):
    rows = [f"run {k},{a},{f},{a * f},1" for (k, a), f in product(enumerate(RUNS.a), (1.1, 2, 3))]
    table = read("\n".join([f"name,a,{heading},im,re", *rows]))
    runs = long_curves(table, heading, None, ["im", "re"], None, is_complex=True)
    assert runs.grid.tolist() == [1.1e9, 2e9, 3e9] and list(runs.x) == ["a"]
    assert_allclose(runs.y, 1 + 1j * np.outer(RUNS.a, [1.1, 2, 3]))


def test_magnitude_and_phase_columns(read):
    table = read("ang_deg(S11) [deg],dB(S11),phase\n90,-20,1\n")
    assert_allclose(combine_complex_parts(table, table.select(":dB(S11)")), [[0.1j]], atol=1e-12)
    with pytest.raises(rl.InputError, match=r"\[deg\] or \[rad\]"):
        combine_complex_parts(table, ["dB(S11)", "phase"])


@pytest.mark.parametrize(
    "text",
    [
        pd.concat([RUNS, RUNS.describe()]).to_csv(),
        pd.concat([RUNS.agg(["mean", "std"]), RUNS]).to_csv(),
        RUNS.to_csv() + "Mittelwert,4.8,2.82,16.5\nStabw.,2.20,0.66,8.2\n",
        RUNS.to_csv() + "\n,28.8,16.9,99\n",
        RUNS.to_csv() + ",,,99\n",
        RUNS.to_csv(index=False) + "28.8,16.9,99\n",
        RUNS.to_csv(index=False) + "4.8,2.816667,16.5\n1.5,2.1,9.25\n",
        RUNS.set_axis([*"uvwxyz"]).to_csv() + "MAX,7.9,3.8,30.75\n",
    ],
)
def test_statistics_rows_are_not_runs(read, text):
    runs = select(read(text))
    assert_array_equal(runs.x.join(runs.y), RUNS)
    assert "are not runs" in runs.notes[-1]


def test_scenarios_centre_points_and_corners_are_runs(read):
    scenarios = RUNS.set_axis(["min", "nominal", "mean", "max", "hot", "total"])
    assert len(select(read(scenarios.to_csv())).x) == 6
    for last in ((1, 1), (2, 2)):
        x = pd.DataFrame([*product((0, 2), repeat=2), last], columns=["a", "b"])
        assert len(select(read(x.assign(y=x.a + x.b).to_csv(index=False))).x) == 5


@pytest.mark.parametrize("separator", ";\t,")
def test_ambiguous_thousands_name_the_setting(read, separator):
    text = "load,y\n12.000,1\n950,2\n".replace(",", separator)
    with pytest.raises(rl.InputError, match=r"'12\.000'.*data\.decimal"):
        read(text)
    assert read(text, decimal="comma").numbers(["load"])["load"].tolist() == [12000, 950]
    assert read("a,y\n1.125,1\n950,2\n").numbers(["a"])["a"].tolist() == [1.125, 950]


def test_counter_is_an_input_only_if_the_output_follows_it(read):
    x = LARGE.assign(n=np.arange(40) + 1)
    for y, expected in ((np.sin(3 * x.a) + x.b, "abc"), (x.a + x.n / 20, "abcn")):
        assert list(select(read(x.assign(y=y).to_csv(index=False))).x) == list(expected)


@pytest.mark.parametrize("template", ["{1}furlongs;{2};{3}", "{1};{0},5;{3}"])
def test_unreadable_numbers_are_not_taken_for_labels(read, template):
    with pytest.raises(rl.InputError, match="not a finite number"):
        select(read(f"a;b;y\n{format_rows(template)}"))


def test_categories_are_not_dropped(read):
    with pytest.raises(rl.InputError, match=r"'metal' holds categories.*data\.exclude"):
        select(read(RUNS.assign(metal=["steel", "brass"] * 3).to_csv()))


@pytest.mark.parametrize(("output", "other"), [("force", "stress"), ("stress", "force")])
def test_another_output_is_not_taken_as_an_input(read, output, other):
    x = LARGE.assign(force=np.sin(4 * LARGE.a) + LARGE.b, stress=LARGE.c * np.exp(LARGE.b))
    table = read(x.to_csv(index=False))
    with pytest.raises(rl.InputError, match=f"'{other}' depend"):
        select(table, output)
    assert list(select(table, output, "a:c").x) == list("abc")
    assert list(select(read(x[["a", "b", "force", "c"]].to_csv()), "force").x) == list("abc")


def test_table_with_a_column_for_each_run(read):
    for text in (
        RUNS.T.to_csv(),
        RUNS.T.to_csv(header=False),
        RUNS.T.add_prefix("run").to_csv(sep=" ", index_label=False),
    ):
        runs = select(read(text, transpose=True))
        assert_array_equal(runs.x.join(runs.y), RUNS)
    curves = read("t,run1,run2\n0,5,6\n0.5,7,8\n", transpose=True)
    assert curves.numbers(["0", "0.5"]).to_numpy().tolist() == [[5, 7], [6, 8]]


@pytest.mark.parametrize(
    ("name", "join"), [("run", None), ("key", "key"), ("other", ["key", "other"])]
)
def test_two_files_join_on_their_identifier(read, name, join):
    keys = [11, 15, 12, 19, 14, 13]
    inputs = RUNS[["a", "b"]].assign(**{"run" if join is None else "key": keys})
    outputs = RUNS[["y"]].assign(**{name: keys}).drop(index=2)[::-1]
    tables = read(inputs.to_csv(index=False)), read(outputs.to_csv(index=False), "y.csv")
    runs = select(tables[0], None, outputs_table=tables[1], join=join)
    assert_array_equal(runs.x.join(runs.y), RUNS.drop(index=2))
    assert runs.failed == {"y": [4]}
    extra = read(outputs.to_csv(index=False) + "1,77\n", "y.csv")
    with pytest.raises(rl.InputError, match="lacks: '77'"):
        select(tables[0], None, outputs_table=extra, join=join)
