"""The specification table: a row for each limit."""

from pathlib import Path

from ridgeline.analysis.derived import RESONANCE_STATISTICS, split_statistic
from ridgeline.analysis.index_bands import as_curve_model
from ridgeline.analysis.specification import Specification
from ridgeline.core.protocol import Model
from ridgeline.core.units import convert_value, parse_unit
from ridgeline.io.layout import read_unit
from ridgeline.io.parsing import Format, Line, read_form

_HEADINGS = {
    "name": ("quantity", "output"),
    "start": ("from", "band start", "low frequency"),
    "stop": ("to", "band stop", "high frequency"),
    "minimum": ("min", "lower limit"),
    "maximum": ("max", "upper limit"),
}
_RATIO = "1"  # the unit of a spectrum's magnitude, which is not to be confused with decibels


def _get_quantity_unit(model: Model, quantity: str) -> str:
    if not model.has_index:
        return model.outputs_.get_unit(quantity)
    view, statistic = split_statistic(quantity)
    if statistic in RESONANCE_STATISTICS:
        return str(model.index_unit_)
    if statistic == "group_delay":
        return "s"
    if (curve_model := as_curve_model(model)).is_complex:
        return {"db": "dB", "phase": "deg"}.get(view.lower().rpartition("_")[2], _RATIO)
    columns = as_curve_model(getattr(model, "model", model)).value_columns_
    names = columns.names if columns else []
    entries = [
        name
        for name, entry in zip(names, curve_model.entries, strict=False)
        if entry == view or len(names) == 1
    ]
    return columns.get_unit(entries[0]) if columns and entries else ""


def _read_limit(line: Line, model: Model) -> dict[str, str | float]:
    quantity, row_unit = line.get_text("name"), read_unit(line.get_text("unit"))
    if not quantity:
        raise line.build_error("it names no quantity.")
    index_unit, value_unit = getattr(model, "index_unit_", ""), _get_quantity_unit(model, quantity)
    # The row's unit is its band's if it measures what the index does, and else its limits'.
    row_base, index_base, value_base = (
        u.base if (u := parse_unit(t)) else None for t in (row_unit, index_unit, value_unit)
    )
    is_index_unit = row_base is not None and row_base == index_base
    limit: dict[str, str | float] = {"quantity": quantity}
    for heading in list(_HEADINGS)[1:]:
        if (amount := line.read_amount(heading)) is None:
            continue
        if heading in ("start", "stop"):
            source, target = amount.unit or row_unit * is_index_unit, index_unit
        else:
            source, target = (
                amount.unit or row_unit * (not is_index_unit or row_base == value_base),
                value_unit,
            )
        if amount.unit == "%" and not target:
            raise line.build_error(f"{heading} is a percentage. Give it as a plain number.")
        if source == "%" and target == _RATIO:
            amount, source = amount._replace(value=amount.value / 100), ""
        limit[heading] = convert_value(amount.value, source, target, f"{line.location}: {heading}")
    return limit


def read_specification(path: str | Path, model: Model, options: Format) -> Specification:
    """Read the limits, in the units of `model`."""
    return Specification([_read_limit(line, model) for line in read_form(path, _HEADINGS, options)])
