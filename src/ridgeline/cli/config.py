"""What every task takes from its launch: the tables and the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf

from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.protocol import Model
from ridgeline.io.cells import Table
from ridgeline.io.parsing import Format
from ridgeline.io.runs import Runs, select_runs
from ridgeline.io.sweeps import Sweep, read_sweep
from ridgeline.io.tables import read_table
from ridgeline.rational.spectra import frequencies
from ridgeline.serialization.loading import load


def require_setting(value: object, key: str, description: str) -> str:
    """Return a mandatory setting as a string.

    Raises:
        InputError: If `value` is None. The message names `key` and its `description`.
    """
    if value is None:
        raise InputError(f"Give {description} with {key}=...")
    return str(value)


def load_table(path: str, data: DictConfig, role: str = "") -> Table:
    """Read a table with the `data` settings.

    Args:
        path: The file to read.
        data: The `data` config group.
        role: "inputs" or "outputs", which `data.transpose` may name.
    """
    if not isinstance(data.header_row, int | None):
        raise InputError(f"data.header_row is {data.header_row!r}; give a row number, or 0.")
    if data.transpose not in (True, False, "inputs", "outputs"):
        raise InputError(
            f"data.transpose is {data.transpose!r}; give true, false, inputs or outputs."
        )
    options = {key: data[key] for key in ("sheet", "decimal", "header_row", "encoding")}
    return read_table(path, transpose=data.transpose in (True, role or "inputs"), **options)


def exclude_columns(tables: Sequence[Table], data: DictConfig) -> list[Table]:
    """Drop the columns of `data.exclude`, each of which must be in one of the tables."""
    result = list(tables)
    for selection in convert_to_list(data.exclude):
        errors = []
        for k, table in enumerate(tables):
            try:
                result[k] = result[k].drop_columns(table.select(selection))
            except InputError as error:
                errors.append(error)
        if len(errors) == len(tables):
            raise errors[0]
    return result


def read_data_table(data: DictConfig, description: str) -> Table:
    """Read the table at `data.path`, without the excluded columns."""
    return exclude_columns(
        [load_table(require_setting(data.path, "data.path", description), data)], data
    )[0]


def read_touchstone_sweep(data: DictConfig) -> Sweep:
    """Read the directory of Touchstone files at `data.path`."""
    designs = None if data.designs is None else load_table(str(data.designs), data)
    options = {key: convert_config_value(data[key]) for key in ("inputs", "exclude", "band")}
    return read_sweep(str(data.path), designs, **options)


def load_runs(data: DictConfig) -> Runs:
    """Read the inputs, outputs and gradients that the `data` settings select."""
    tables = {
        "table": load_table(require_setting(data.path, "data.path", "the table of runs"), data)
    }
    for key in ("outputs", "gradients"):
        if (path := data[f"{key}_path"]) is not None:
            tables[f"{key}_table"] = load_table(str(path), data, "outputs")
    tables = dict(zip(tables, exclude_columns(list(tables.values()), data), strict=True))
    options = {
        key: convert_config_value(data[key]) for key in ("inputs", "outputs", "gradients", "join")
    }
    return select_runs(
        tables["table"],
        outputs_table=tables.get("outputs_table"),
        gradients_table=tables.get("gradients_table"),
        **options,
    )


def build_grid(grid: DictConfig, default: np.ndarray) -> np.ndarray:
    """Return the index values that `grid` specifies, taking unset values from `default`."""
    if grid.hz is not None:
        return frequencies(convert_to_list(grid.hz)).numpy()
    if (grid.start, grid.stop, grid.points, grid.log) == (None, None, None, False):
        return default
    limits = [
        default[k] if limit is None else limit for k, limit in ((0, grid.start), (-1, grid.stop))
    ]
    start, stop = frequencies(limits).tolist()
    if not min(0, default[0]) <= start < stop or (grid.log and start <= 0):
        raise InputError(
            "The grid needs 0 <= grid.start < grid.stop, and for grid.log a start > 0."
        )
    points = validate_integer(
        len(default) if grid.points is None else grid.points, "grid.points", maximum=10**6
    )
    return np.geomspace(start, stop, points) if grid.log else np.linspace(start, stop, points)


def get_table_format(data: DictConfig) -> Format:
    """Return the sheet, decimal separator and encoding of the `data` settings."""
    return Format(data.sheet, data.decimal, data.encoding)


def build(node: DictConfig | None, **options: object) -> Any:
    """Instantiate a config's `_target_`, with `options` as further arguments.

    Raises:
        InputError: If the import or the call fails.
    """
    try:
        return instantiate(node, _convert_="all", **options)
    except InstantiationException as error:
        raise InputError(
            f"{str(error).splitlines()[0].rstrip(':')}: {error.__cause__ or error}"
        ) from error


def convert_config_value(value: object) -> Any:
    """Convert a setting to plain lists and dicts, resolving interpolations."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def convert_to_list(value: object) -> list[Any]:
    """Convert a setting that is a list, one value or null to a list."""
    value = convert_config_value(value)
    return value if isinstance(value, list) else [] if value is None else [value]


def load_saved_model(config: DictConfig) -> Model:
    """Load `model_path`, with any custom kernel, network or link of the `model` settings."""
    path = require_setting(config.model_path, "model_path", "the model, or its run's directory,")
    link = config.model.get("link")
    nodes = {key: config.model.get(key) for key in ("kernel", "network")}
    nodes["link"] = None if isinstance(link, str) else link
    model = load(path, device=config.device, **{key: build(node) for key, node in nodes.items()})
    if not isinstance(model, Model):
        raise InputError(
            f"{path} holds a vector fit, which has no inputs. Give a task=fit directory."
        )
    return model


def build_simulator(config: DictConfig) -> tuple[Any, str]:
    """Build the configured simulator.

    A class is instantiated with the settings. A function gets them after the inputs.

    Returns:
        The simulator, and the key under which its runs are cached.
    """
    node = config.simulator
    target = require_setting(
        node._target_, "simulator._target_", "simulator=NAME, or your own code"
    )
    try:
        is_function = not isinstance(get_object(target), type)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot import {target}: {error.__cause__ or error}") from error
    return build(node, _partial_=is_function), OmegaConf.to_yaml(node, resolve=True, sort_keys=True)
