import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError
from ridgeline.io.runs import select_runs
from ridgeline.io.tables import read_table, write_table

CLEAN = "a,b,y\n1.5,2,0.25\n-3,1200.5,1e-120\n0.1,7,8\n"
FRAME = pd.DataFrame({"a": [1.5, -3, 0.1], "b": [2, 1200.5, 7], "y": [0.25, 1e-120, 8]})
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def table(tmp_path):
    def read(text, name="runs é.txt", **options):
        (tmp_path / name).write_bytes(text.encode())
        return read_table(tmp_path / name, **options)

    return read


def numbers(table):
    return table.numbers(table.select(None)).reset_index(drop=True)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        "Wing study, 3 runs\n\n" + CLEAN,
        "Wing study,,\nDate,2020-01-01,\n" + CLEAN,
        "Results of sweep\n" + CLEAN.replace(",", " "),
        "# made by 3 solvers\n# " + CLEAN.replace(",", " ") + "# 1 2 3\n",
        f"{HEADER}\nmm,s,N\n{BODY}",
        f"{HEADER}\n[mm],[s],[N]\n{BODY}".replace(",", " "),
        CLEAN + HEADER + "\nTotal,1,2\nend of file\n",
        CLEAN.replace("1200.5", "1.2005D+03").replace("1e-120", "1.0-120").replace("-3", "−3"),
        CLEAN.replace("1200.5", '"1,200.5"'),
        FRAME.to_csv(),
        '"a" "b" "y"\n' + FRAME.rename(index=str).to_csv(sep=" ", header=False, quoting=2),
    ],
)
def test_text_format_variants_are_parsed(table, text):
    pd.testing.assert_frame_equal(numbers(table(text)), FRAME, check_exact=True)


def test_columns_without_names_are_numbered(table):
    for text in (BODY, "0,1,2\n" + BODY, FRAME.set_axis(range(3), axis=1).to_csv()):
        assert numbers(table(text)).equals(FRAME.set_axis(["0", "1", "2"], axis=1))
    assert numbers(table("y\n1,5\n2,25\n"))["y"].tolist() == [1.5, 2.25]
    assert numbers(table("10,20\n1,2\n", header_row=1)).to_dict("list") == {"10": [1], "20": [2]}


def test_binary_formats(tmp_path):
    FRAME.to_excel(tmp_path / "a.XLSX", index=False, startrow=2, startcol=1, engine="openpyxl")
    FRAME.to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", FRAME.to_numpy())
    np.save(tmp_path / "named.npy", FRAME.to_records(index=False))
    np.savez(tmp_path / "a.npz", x=FRAME[["a", "b"]], y=FRAME["y"])
    for file in tmp_path.iterdir():
        assert_array_equal(numbers(read_table(file)), FRAME)
    assert read_table(tmp_path / "a.npz").select("x") == ["x0", "x1"]


@pytest.mark.parametrize("mark", ["", "NaN", "-nan", "inf", "#N/A", "failed"])
def test_failed_runs_are_left_out_and_listed(table, mark):
    runs = select_runs(table(CLEAN + f"junk,5,{mark}\n"), inputs=None, outputs="Y")
    assert runs.failed == {"y": [5]}
    assert_array_equal(runs.x.join(runs.y), FRAME)


def test_rows_that_are_not_runs_are_listed(table):
    runs = select_runs(table(CLEAN + "#4,5,6\nMean,1,2\n"), inputs=None, outputs="y")
    assert len(runs.x) == 3 and "left out: 5, 6" in runs.notes[-1]


def test_short_space_separated_row_is_not_shifted(table):
    runs = select_runs(table("a y z\n1 2 3\n4 6\n7 8 9\n"), inputs="a", outputs=["y", "z"])
    assert runs.failed == {"y": [3], "z": [3]} and runs.x["a"].tolist() == [1, 7]


def test_outputs_in_their_own_file_stay_with_their_runs(table):
    def runs(text):
        return select_runs(table(CLEAN), inputs=None, outputs=None, outputs_table=table(text, "y"))

    paired = runs("z\n5\n\n7\n")
    assert paired.failed == {"z": [3]} and paired.x["a"].tolist() == [1.5, 0.1]
    with pytest.raises(InputError, match=r"has 3 runs but .* has 2"):
        runs("z\n5\n7\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200.5", "12OO"), "row 3, column 'b': '12OO'"),
        (CLEAN.replace("1.5", "oops"), "row 2, column 'a': 'oops'"),
        (CLEAN.replace("0.1,", ","), "row 4, column 'a': the cell is empty"),
        (CLEAN.replace("0.25", "0.2.5"), "row 2, column 'y'"),
        (BODY.replace(",2,", ",2x,"), "no column 'y'.*'0', '1', '2'"),
        (CLEAN + "1,2,3,4\n", "row 5 has 4 cells"),
        (CLEAN.replace("b", "a"), "several columns named 'a'"),
        (CLEAN.replace("y", "z"), "no column 'y'.*'a', 'b', 'z'"),
        ("a\ty\n1,234\t2\n", "decimals or thousands"),
        ("", "no rows of numbers"),
        (HEADER, "no rows of numbers"),
    ],
)
def test_malformed_tables_raise_input_error(table, text, message):
    with pytest.raises(InputError, match=message):
        select_runs(table(text), inputs=None, outputs="y")


@pytest.mark.parametrize("ending", ["xlsx", "parquet", "npy", "npz", "csv"])
def test_unsupported_file_type_raises_input_error(tmp_path, ending):
    (tmp_path / f"a.{ending}").write_bytes(b"\x80\x04\xff junk")
    with pytest.raises(InputError, match=f"a.{ending}"):
        read_table(tmp_path / f"a.{ending}")


def test_inputs_match_by_name_before_position(table):
    inputs = Columns(["b", "A"], named=True)
    assert table(CLEAN).matching(inputs, None) == ["b", "a"]
    assert table("1,2\n3,4\n").matching(inputs, None) == ["0", "1"]
    assert table("p,q\n3,4\n").matching(inputs, ["q", "p"]) == ["q", "p"]
    with pytest.raises(InputError, match=r"lacks.*'A'"):
        table("b,q\n3,4\n").matching(inputs, "*")


def test_written_text_cannot_run_as_a_formula(tmp_path):
    write_table(pd.DataFrame({"=1+1": [-1.5], "name": ["@SUM(A1)"]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split() == ["'=1+1,name", '-1.5,"\'@SUM(A1)"']
    assert read_table(tmp_path / "a.csv").select("=1+1") == ["=1+1"]


def test_every_public_table_reads_as_pandas_reads_it(real_data):
    spaced = {"sep": r"\s+"}
    known = {
        "aerofoils/*": {},
        "epoxy/*.csv": {},
        "flyer_plate/*.csv": {},
        "hiv/*": {"index_col": 0},
        "antenna/*/*.csv": {"index_col": 0},
        "unit_cell_curves/*.csv": {"header": None},
        "stomata/*": spaced,
        "flyer_plate/*.txt": spaced,
        "ball_drop/*": spaced | {"header": None},
    }
    for pattern, options in known.items():
        files = list(real_data.glob(pattern))
        assert files
        for file in files:
            expected = pd.read_csv(file, **options)
            assert_allclose(read_table(file).numbers(list(map(str, expected))), expected, 1e-12)
