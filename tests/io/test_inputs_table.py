import numpy as np
import openpyxl
import pandas as pd
import pytest

import ridgeline as rl
from ridgeline.core.arrays import Columns
from ridgeline.io.correlations import read_correlations
from ridgeline.io.inputs_table import inputs_template, read_inputs
from ridgeline.io.parsing import Format
from ridgeline.io.tables import write_table

HEAD = "name,nominal,distribution,tolerance,low,high\n"


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "inputs.csv").write_text(text, encoding="utf-8", newline="")
        return tmp_path / "inputs.csv"

    return write


def moments(path, names=None):
    rows = read_inputs(path, names and Columns(names, True), Format())
    runs = rl.design({name: row.marginal() for name, row in rows.items()}, 20_000)
    return np.c_[runs.mean(), runs.std()]


@pytest.mark.parametrize(
    ("row", "mean", "std"),
    [
        ("-20,normal,5%,,", -20, 1),
        ("20,Gaussian,±0.5,19.9,20.1", 20, 0.5),
        (",normal,1 %,10,30", 20, 0.2),
        ("20,uniform,3,0,100", 20, 3**0.5),
        (",,,0,12", 6, 12**0.5),
        ("0,triangular,,0,3", 1, 0.5**0.5),
        ("5,log-normal,20%,,", 5, 1),
        ("0,truncated normal,1,0,", (2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5),
        (f",loguniform,,1,{np.e}", np.e - 1, 0.4920),
        ("7,,,,", 7, 0),
        ("7,fixed,1%,0,9", 7, 0),
        ("7,normal,0,,", 7, 0),
    ],
)
def test_each_distribution_kind_is_parsed(file, row, mean, std):
    np.testing.assert_allclose(moments(file(f"{HEAD}a,{row}")), [[mean, std]], rtol=2e-3)


@pytest.mark.parametrize(
    "text",
    [
        HEAD + "x*,1.5,normal,10%,,\nx2,3,uniform,0.3,,\n",
        "\ufeffTolerances, rev B\r\n\r\nInput;Nominal;Type;Tol.;Unit\r\nX2;3;Uniform;0,3;mm\r\n"
        ";;;;\r\nx*;1,5;NORMAL;10,0 %;mm\r\n",
        "parameter\tmean\tsigma\tmin\tmax\n# a note\nx1\t1.5\t1.5D-1\nx2\t\t\t2.7\t3.3\n",
        "name  nominal  distribution  tolerance  low\nx1 1.5 normal 10% -\nx2 3 uniform 10% -\n",
    ],
)
def test_spellings_give_the_same_inputs(file, text):
    expected = [[1.5, 0.15], [3, 0.3 / 3**0.5]]
    np.testing.assert_allclose(moments(file(text), ["x1", "x2"]), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "name,nominal,std,unit\nwidth,10,5,%",
        "name,nominal,std (%)\nwidth,10,5",
        "name,nominal,Std %\nwidth,10,5",
        "name,nominal,std\n,mm,%\nwidth,10,5",
        "name,nominal,std\nwidth,1cm,±500um",
        "name,nominal [m],std [um]\nwidth,0.01,500",
        "name,nominal,std,unit\nwidth,0.01,0.0005,m",
        "name,nominal,std\nWidth [cm],1,0.05",
        "name,nominal,std,fixed\nwidth,10,0.5,no",
    ],
)
def test_rows_convert_to_the_models_unit(file, text):
    row = read_inputs(file(text), Columns(["width"], True, {"width": "mm"}), Format())["width"]
    assert (row.kind, row.nominal, row.std) == ("", pytest.approx(10), pytest.approx(0.5))


def test_column_of_ones_and_zeros_flags_fixed_inputs(file):
    path = file("name,nominal,std,fixed\nwidth,10,0.1,0\ndepth,2,0.1,1\n")
    np.testing.assert_allclose(moments(path), [[10, 0.1], [2, 0]], atol=1e-3)


def test_percent_formatted_cell_is_read_as_percentage(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    sheet.append(HEAD.split(",")[:4])
    for name, value, shown in (("a", 0.02, "0%"), ("b", 0.02, "0.00"), ("c", 2, '0"%"')):
        sheet.append([name, 50, "normal", value])
        sheet.cell(sheet.max_row, 4).number_format = shown
    book.save(tmp_path / "inputs.xlsx")
    np.testing.assert_allclose(moments(tmp_path / "inputs.xlsx")[:, 1], [1, 0.02, 1], rtol=1e-3)


def test_template_round_trips_with_special_names(tmp_path):
    x = pd.DataFrame({"=1+1": [0, 1], "a[1]": [2, 4], "x*": [3, 3], "# n": [0, 2], "7": [0, 4]})
    write_table(inputs_template(x), tmp_path / "inputs.csv")
    np.testing.assert_allclose(moments(tmp_path / "inputs.csv", list(x))[:, 0], x.mean(), rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "row of headings"),
        ("name,nominal,tolerence\nx1,1,2", "heading 'tolerence'"),
        (HEAD + "y,1,,,,", "row 2: 'y' is not among"),
        (HEAD + "x*,1,,,,\n*1,2,,,,", "'x1' is described twice"),
        (HEAD + "x1,1,weibull,1,,", "'weibull' is not one of"),
        (HEAD + "x1,1,,1,,", "normal or a uniform"),
        (HEAD + "x1,1,normal,,0,2", "needs a tolerance"),
        (HEAD + "x1,0,normal,1%,,", "nominal value of 0"),
        (HEAD + "x1,1,normal,-1,,", "negative"),
        (HEAD + "x1,1 foo,,,,", "'1 foo'"),
        (HEAD + "x1,1,normal,5um,,", "nominal value has no unit"),
        (HEAD + "x1,1mm,normal,5ms,,", "cannot be converted"),
        ("name,nominal,std,fixed\nx1,10,0.1,1\nx2,3,0.1,", "a value or a flag"),
        ("name;nominal;std\nx1;7.900;50", "decimals or thousands"),
        (HEAD + "x1,,,,2,1", "above high"),
        (HEAD + "x1,1,uniform,,0,5,2", "more cells"),
    ],
)
def test_invalid_arguments_raise_input_error(file, text, message):
    with pytest.raises(rl.InputError, match=message):
        moments(file(text), ["x1", "x2"])


@pytest.mark.parametrize(
    "text",
    [
        "first,second,correlation\na,b,0.5\nc,b,-0.25\n",
        "r,one,other\n0.5,a,b\n-0.25,b,c\n",
        "A;B;0,5\n\nb;c;-0,25;measured\n",
        ",a,b,c\na,1,0.5,0\nb,0.5,1,-0.25\nc,0,-0.25,1\n",
        "Correlations\nname,c,a,b\nb,-0.25,0.5,\n",
        "a b c\na 1 0.5 0\nb 0.5 1 -0.25\nc 0 -0.25 1\n",
    ],
)
def test_correlations_as_pairs_or_a_matrix(file, text):
    found = read_correlations(file(text), list("abc"), Format())
    pairs = {"".join(sorted(pair)): r for pair, r in found.items() if 0 < abs(r) < 1}
    assert pairs == {"ab": 0.5, "bc": -0.25}


@pytest.mark.parametrize(
    "text",
    [
        "a,b,0.5\na,z,0.1",
        "a,z,0.1\na,b,0.5",
        "a,b,0,5",
        "a,b,7",
        "a,0.5\nb,0.1",
        "a,b,0.1\na,b,0.2",
        "a,b",
    ],
)
def test_invalid_correlation_raises_input_error(file, text):
    with pytest.raises(rl.InputError, match=r"inputs\.csv"):
        read_correlations(file(text), list("abc"), Format())
