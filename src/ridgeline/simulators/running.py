"""Running any simulator over a design, keeping each run as it finishes."""

import inspect
import math
import sysconfig
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ridgeline.core.arrays import Columns, Data, as_grid, as_tensor
from ridgeline.core.errors import InputError, SimulationError, format_items, validate_integer
from ridgeline.core.files import compute_digest
from ridgeline.core.progress import Callback, Progress
from ridgeline.simulators.base import Simulator
from ridgeline.simulators.cache import RunCache

_CPU = torch.device("cpu")
_LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


class Simulated(NamedTuple):
    """Inputs, outputs, their gradients if asked for, and how many runs came from the cache."""

    x: pd.DataFrame
    y: pd.DataFrame
    gradients: pd.DataFrame | None
    cached: int


def _find_source_files(target: object, files: set[Path]) -> None:
    """Add the file of `thing`'s module, and those of the user's modules that it imports."""
    module = inspect.getmodule(target)
    path = Path(getattr(module, "__file__", None) or "")
    is_library = any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
    if path in files or not path.is_file() or (is_library and files):
        return
    files.add(path)
    for member in [] if is_library else list(vars(module).values()):
        if inspect.ismodule(member) or inspect.isclass(member) or inspect.isfunction(member):
            _find_source_files(member, files)


def _hash_dependencies(simulator: object) -> list[str]:
    """Hash the code and the named files that the results depend on, as far as they can be known."""
    settings: list[object] = []
    while isinstance(simulator, partial):
        settings, simulator = [*settings, *simulator.keywords.values()], simulator.func
    files: set[Path] = set()
    _find_source_files(simulator, files)
    if isinstance(simulator, Simulator):
        files |= set(Path(__file__).parent.glob("*.py"))
    settings += getattr(simulator, "__dict__", {}).values()
    files |= {
        Path(each) for each in settings if isinstance(each, str | Path) and Path(each).is_file()
    }
    return sorted(map(compute_digest, files))


def _convert_result(values: Data, what: str, count: int) -> tuple[np.ndarray, list[str]]:
    if isinstance(values, Mapping):
        values = pd.DataFrame({name: np.atleast_1d(value) for name, value in values.items()})
    grid = as_grid(np.atleast_1d(values) if np.ndim(values) == 0 else values, what)
    if len(grid) != count:
        raise InputError(f"{what} has {len(grid)} rows for {count} runs; it needs one for each.")
    return as_tensor(grid, what, _CPU, gaps=True).detach().numpy(), [*Columns.of(grid, "y").names]


def _call_simulator(
    simulator: Callable[[np.ndarray], Data], x: np.ndarray, gradients: bool
) -> tuple[np.ndarray, list[str]]:
    """The outputs (n, P), with the gradients beside them if asked, and the outputs' names."""
    if gradients:
        assert hasattr(simulator, "value_and_gradient")  # `simulate` has checked it
        values, gradient_values = simulator.value_and_gradient(x)
    else:
        values, gradient_values = simulator(x), x[:, :0]
    values = simulator.tabulated(values) if isinstance(simulator, Simulator) else values
    outputs, names = _convert_result(values, "The simulator's result", len(x))
    results = np.c_[
        outputs, _convert_result(gradient_values, "The simulator's gradient", len(x))[0]
    ]
    return results, list(getattr(simulator, "output_names", names))


def _build_design(simulator: object, x: Data) -> pd.DataFrame:
    """The inputs, under the simulator's names and in its order if it has them."""
    grid = as_grid(x, "x")
    names = list(getattr(simulator, "input_names", Columns.of(grid, "x").names))
    (values,) = Columns(names, named=True).chunks(grid, max(len(grid), 1), _CPU, "simulator")
    if not len(values):
        raise InputError("x has no runs to simulate.")
    index = grid.index if isinstance(grid, pd.DataFrame) else None
    return pd.DataFrame(values.detach().numpy(), index, names)


def simulate(
    simulator: Callable[[np.ndarray], Data],
    x: Data,
    *,
    gradients: bool = False,
    cache: bool | str = True,
    batch_size: int | None = None,
    callback: Callback | None = None,
) -> Simulated:
    """Run `simulator` at each row of `x`, caching each run as it finishes.

    Args:
        simulator: A function from an array `(n, D)` to outputs `(n,)` or `(n, P)`.
        x: Inputs of shape `(n, D)`.
        gradients: Whether to call the simulator's `value_and_gradient`.
        cache: Built-in simulators are cached by their settings, unless this is False. Your own is
            cached if this is a string that identifies its settings; an edit of its source, of your
            modules that it imports or of a file that a setting names invalidates the cache.
        batch_size: The number of runs in one call; by default the simulator's `batch_size`, or 1.
        callback: Called with a `Progress` as the work advances.

    Returns:
        A named tuple of the DataFrames `x` `(n, D)`, `y` `(n, P)` and `gradients` (`(n, D)` or
        None), and the number of `cached` runs.

    Raises:
        InputError: If `simulator` is not callable or lacks the requested gradients, or `x` is
            invalid.
        SimulationError: If a run raises an exception or gives a value that is not finite. The other
            runs finish first; the error names the first cause and holds the `finished` runs.
    """
    if not callable(simulator):
        raise InputError(f"The simulator is {simulator!r}, which cannot be called.")
    if gradients and not hasattr(simulator, "value_and_gradient"):
        raise InputError("The simulator gives no gradients: it has no value_and_gradient(x).")
    size = getattr(simulator, "batch_size", 1) if batch_size is None else batch_size
    size, design = validate_integer(size, "batch_size"), _build_design(simulator, x)
    settings = repr(simulator) if cache is True and isinstance(simulator, Simulator) else cache
    identity = [settings, list(design.columns), gradients, _hash_dependencies(simulator)]
    store = RunCache(repr(identity) if isinstance(settings, str) else None)
    # Repeats of one input are runs of their own, since a simulator may be noisy.
    keys = np.c_[design, design.groupby(list(design.columns)).cumcount()]
    missing = [row for row, key in enumerate(keys) if store.get(key) is None]
    failures: dict[int, Exception] = {}

    def run_batch(rows: list[int]) -> None:
        try:
            results, names = _call_simulator(simulator, keys[rows, :-1], gradients)
            if names != (store.names or names):
                raise InputError(f"its outputs are {format_items(names)}, unlike the earlier runs'")
        except Exception as error:
            if len(rows) == 1:
                failures[rows[0]] = error
            else:  # bisect to find the failing runs
                run_batch(rows[: len(rows) // 2])
                run_batch(rows[len(rows) // 2 :])
            return
        finite = np.isfinite(results).all(1)
        store.add(keys[rows][finite], results[finite], names)
        for row, result in zip(np.array(rows)[~finite], results[~finite], strict=True):
            failures[row] = InputError(f"it gave {result[~np.isfinite(result)][0]}")
            partial_results[row] = result

    partial_results: dict[int, np.ndarray] = {}
    for first in range(0, len(missing), size):
        run_batch(missing[first : first + size])
        if callback is not None:
            callback(Progress("simulation", math.nan, min(1, (first + size) / len(missing))))

    count = len(store.names)
    table = np.full((len(keys), count + gradients * design.shape[1]), np.nan)
    for row, key in enumerate(keys):
        if (result := partial_results.get(row, store.get(key))) is not None:
            table[row] = result
    y = pd.DataFrame(table[:, :count], design.index, store.names)
    gradient_table = (
        pd.DataFrame(table[:, count:], design.index, design.columns) if gradients else None
    )
    runs = Simulated(design, y, gradient_table, len(keys) - len(missing))
    if failures:
        raise _build_simulation_error(runs, failures) from failures[min(failures)]
    return runs


def _build_simulation_error(runs: Simulated, failures: dict[int, Exception]) -> SimulationError:
    rows, cause = runs.x.index[sorted(failures)], failures[min(failures)]
    kind = "" if isinstance(cause, InputError) else f"{type(cause).__name__}: "
    error = SimulationError(
        f"{len(rows)} of {len(runs.x)} simulations failed (rows {format_items(rows)}). "
        f"Row {rows[0]}: {kind}{str(cause).rstrip('.')}."
    )
    error.finished = runs
    return error
