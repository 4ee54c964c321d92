"""Which of a table's remaining columns are inputs, when the user does not name them."""

__lazy_modules__ = ["scipy.stats", "sklearn.linear_model", "sklearn.preprocessing"]

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import PolynomialFeatures

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import split_heading
from ridgeline.io.cells import Table

_IDENTIFIER_NAME = re.compile(
    r"[*#]|(.*[^a-z])?(id|uid)|(row |design |data )?(run|case|row|sample|trial|job|sim|simulation"
    r"|eval|evaluation|experiment|design|point|dp|name|label|index|idx|no|nr|number|num)"
    r"[ _.-]*(id|index|no|nr|num|number|#)?\.?",
    re.IGNORECASE,
)
_SAMPLE_SIZE, _MIN_ROW_COUNT, _MAX_FEATURE_COUNT = 500, 10, 300


def is_named_identifier(table: Table, name: str) -> bool:
    """Whether a column is the file's row index, or is headed as run identifiers are."""
    return name == table.index_column or bool(_IDENTIFIER_NAME.fullmatch(name))


def _standardize(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0)
    return centred / np.where(centred.any(0), centred.std(0), 1)


def _has_own_effect(counter: np.ndarray, others: np.ndarray, outputs: np.ndarray) -> bool:
    """Test whether the outputs trend with `counter` beyond what the other inputs explain."""
    is_finite = np.isfinite(np.c_[others, outputs]).all(1)
    if (count := int(is_finite.sum())) < 4:
        return False
    scores = _standardize(others[is_finite])
    powers = (1, 2) if count > 2 * scores.shape[1] + 5 else (1,)
    design = np.c_[np.ones(count), *(scores**power for power in powers)]
    targets = _standardize(np.c_[counter, outputs][is_finite])
    residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
    norms = np.linalg.norm(residuals, axis=0)
    is_left = norms > 1e-6 * count**0.5
    if not is_left[0] or not is_left[1:].any():
        return False
    correlation = abs(residuals[:, 0] @ residuals[:, is_left] / norms[0] / norms[is_left])[1:].max()
    freedom = count - design.shape[1] - 1
    return bool(correlation**2 * freedom > 16 * (1 - correlation**2))  # a t statistic above 4


def find_identifiers(
    table: Table, names: Sequence[str], rows: pd.Index, outputs: np.ndarray
) -> list[str]:
    """Find the columns among `names` that label the runs, or count them.

    Args:
        table: The table of runs.
        names: The candidate inputs.
        rows: One row for each finished run.
        outputs: Those runs' outputs `(n, P)`.

    Raises:
        InputError: If a column of text has categories, which may be an input.
    """
    identifiers, numbers, counters = [], {}, []
    for name in names:
        if not table.is_numeric(name):
            texts = table.cells.loc[rows, name].astype(str)
            filled = texts[texts != ""]
            has_categories = (
                1 < filled.nunique() <= len(filled) / 2 and len(filled) > len(texts) / 2
            )
            if has_categories and not is_named_identifier(table, name):
                raise InputError(
                    f"{table.source}, column {name!r} holds categories "
                    f"({format_items(filled.unique(), 4)}), and inputs must be numbers. Encode it "
                    "as "
                    "numbers, or omit it with data.exclude."
                )
            identifiers.append(name)
            continue
        values = numbers[name] = table.parse(name, rows).values
        is_integer = bool((values == values.round()).all())
        is_serial = is_integer and len(np.unique(values)) == len(values)
        is_empty = np.isnan(values).all() and not table.parse(name).is_unreadable.any()
        if is_empty or (is_serial and is_named_identifier(table, name)):
            identifiers.append(name)
        elif is_integer and len(values) > 4 and not table.get_unit(name):
            # Failed runs leave gaps, so the steps are those between the table's own rows.
            steps = np.diff(table.parse(name).values)
            counters += [name] * bool(np.isin(steps, (0, 1)).all() and (np.diff(values) > 0).all())
    for name in counters:
        others = [v for n, v in numbers.items() if n not in (name, *identifiers) and np.ptp(v)]
        if others and not _has_own_effect(numbers[name], np.stack(others, 1), outputs):
            identifiers.append(name)
    return [name for name in names if name in identifiers]


def _score_prediction(inputs: np.ndarray, column: np.ndarray) -> float:
    """Compute the best leave-one-out R² of a column's ranks by a polynomial of `inputs`."""
    scores, target, best = _standardize(inputs), _standardize(rankdata(column)), 0.0
    for degree in (1, 2, 3):
        if degree > 1 and (inputs.shape[1] + 1) ** degree > degree * _MAX_FEATURE_COUNT:
            break
        features = PolynomialFeatures(degree, include_bias=False).fit_transform(scores)
        best = max(best, 1 + RidgeCV(np.logspace(-3, 3, 7)).fit(features, target).best_score_)
    return best


def _is_output(
    column: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, *, is_after: bool
) -> bool:
    """Test whether a column that is beside the outputs depends on the inputs as an output does."""
    rows = np.flatnonzero(np.isfinite(np.c_[column, inputs, outputs]).all(1))
    rows = rows[:: 1 + len(rows) // _SAMPLE_SIZE]
    if len(rows) < 4 or not np.ptp(column[rows]):
        return False
    column, inputs = column[rows], inputs[rows]
    ranks = _standardize(rankdata(np.c_[column, outputs[rows]], axis=0))
    correlation = abs(ranks[:, 0] @ ranks[:, 1:]).max() / len(rows)
    if len(rows) < _MIN_ROW_COUNT:
        return is_after and correlation > 0.95
    score = _score_prediction(inputs, column)
    if is_after:
        return score > 0.4 or correlation > 0.98
    # Before the outputs, an exact combination of other inputs is a tied input.
    design = np.c_[np.ones(len(rows)), _standardize(inputs)]
    residuals = column - design @ np.linalg.lstsq(design, column)[0]
    is_tied = residuals.std() < 1e-3 * column.std() and len(rows) > design.shape[1] + 1
    return not is_tied and (score > 0.8 or (score > 0.3 and correlation > 0.95))


def reject_other_outputs(table: Table, names: Sequence[str], outputs: pd.DataFrame) -> None:
    """Raise `InputError` if a column among the inputs `names` is plainly another output.

    Those tested are after the first output, or directly before it. One that is numbered like an
    earlier input, as x2 is like x1, is an input.
    """
    order = {name: k for k, name in enumerate(table.cells.columns)}
    first_output = min(order[name] for name in outputs.columns)
    before = [name for name in names if order[name] < first_output]
    values = {name: table.parse(name).values for name in names}
    y, stems = outputs.to_numpy(), [re.sub(r"\d+", "", name) for name in before]

    def is_output(name: str, sources: Sequence[str]) -> bool:
        is_missing = np.isnan(values[name])
        if not sources or re.sub(r"\d+", "", name) in stems[: len(sources)]:
            return False
        if is_missing.any() and np.array_equal(is_missing, np.isnan(y).all(1)):
            return not np.isnan(values[sources[0]]).any()
        inputs = np.stack([values[source] for source in sources], 1)
        return _is_output(values[name], inputs, y, is_after=order[name] > first_output)

    suspects: list[str] = []
    while before and is_output(before[-1], before[:-1]):
        suspects.insert(0, before.pop())
    after = [name for name in names if order[name] > first_output]
    suspects += [name for name in after[:24] if is_output(name, before)]
    if suspects:
        raise InputError(
            f"{table.source}: the columns {format_items(suspects)} depend on the other inputs, as "
            "outputs do. Add them to data.outputs or data.exclude; if they are inputs, name the "
            "inputs with data.inputs."
        )


def describe_columns(kind: str, values: pd.DataFrame) -> str:
    """Name the columns that were taken, each with the unit that the model is in."""
    units = values.attrs.get("units", {})
    names = [
        f"{name} (in {units[name]})"
        if name in units and units[name] != split_heading(name)[1]
        else name
        for name in values.columns
    ]
    rest = f" and {len(names) - 30} more" * (len(names) > 30)
    return f"{kind}: {', '.join(names[:30])}{rest}."
