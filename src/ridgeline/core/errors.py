"""The errors that ridgeline raises on purpose."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from ridgeline.simulators.running import Simulated


class RidgelineError(Exception):
    """A failure whose message tells the user what to do."""


class InputError(RidgelineError, ValueError):
    """The data or an argument is invalid."""


class ModelFileError(InputError):
    """A file is not a complete ridgeline model that this version can read."""


class FitError(RidgelineError, RuntimeError):
    """No usable model could be fitted."""


class SimulationError(RidgelineError, RuntimeError):
    """Some runs of a simulator failed.

    Attributes:
        finished: All the runs, with NaN outputs for those that failed.
    """

    finished = cast("Simulated", None)  # `simulate` sets it on each error that it raises


class OutlierWarning(UserWarning):
    """A model was fitted without some of its runs, because `keep_outliers` is False."""


class PassivityWarning(UserWarning):
    """A netlist was written for a model that is not passive."""


def validate_integer(
    value: object, name: str, *, minimum: int = 1, maximum: float = math.inf
) -> int:
    """Convert `value` to an integer in `[minimum, maximum]`; an integral float is accepted."""
    if (
        (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()))
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return int(value)
    end = f" to {maximum:,}" if maximum < math.inf else ""
    raise InputError(f"{name} is {value!r}; it must be a whole number from {minimum}{end}.")


def validate_positive(value: object, name: str) -> float:
    """Convert `value` to a finite float above zero, or raise `InputError`."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; it must be a number above 0.")
    return float(value)


def validate_probability(value: object, name: str) -> float:
    """Convert `value` to a float in the open interval (0, 1), or raise `InputError`."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} is {value!r}; give a share between 0 and 1, such as 0.95.")
    return float(value)


def format_items(items: Iterable[object], maximum: int = 8) -> str:
    """Format the first `maximum` items, comma-separated, for a message."""
    labels = [repr(item) if isinstance(item, str) else str(item) for item in items]
    suffix = f" and {len(labels) - maximum} more" if len(labels) > maximum else ""
    return ", ".join(labels[:maximum]) + suffix
