"""The inputs' distribution, from a launch's inputs table and correlations."""

from collections.abc import Collection

from omegaconf import DictConfig

from ridgeline.analysis.inputs import Inputs
from ridgeline.analysis.marginals import MarginalLike
from ridgeline.analysis.specification import Specification
from ridgeline.cli.config import get_table_format, require_setting
from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Model
from ridgeline.io.correlations import read_correlations
from ridgeline.io.inputs_table import read_inputs
from ridgeline.io.specification import read_specification


def load_distribution(
    config: DictConfig,
    columns: Columns | None,
    dependent: Collection[str] = (),
    *,
    bounds: bool = False,
) -> Inputs:
    """Read the input distribution from the `inputs` and `correlation` tables.

    Args:
        config: The job's settings.
        columns: The required inputs, or None for those of the table.
        dependent: Inputs that are constant or tied in the runs, and need no row.
        bounds: Whether a row's range takes precedence over its distribution.
    """
    path, options = (
        require_setting(config.inputs, "inputs", "the inputs table"),
        get_table_format(config.data),
    )
    rows = read_inputs(path, columns, options)
    names = list(rows) if columns is None else columns.names
    marginals: dict[str, MarginalLike | tuple[float, float]] = {
        name: (bounds and row.bounds) or row.marginal() for name, row in rows.items()
    }
    if missing := [name for name in names if name not in marginals and name not in dependent]:
        raise InputError(
            f"{path} has no row for the inputs {format_items(missing)}. Add each, or a pattern; a "
            "row "
            "with only a nominal value holds its input fixed."
        )
    pairs = None
    if config.correlation is not None:
        pairs = read_correlations(str(config.correlation), list(marginals), options)
    return Inputs(marginals, pairs)


def load_specification(config: DictConfig, key: str, model: Model) -> Specification:
    """Read the table of limits that the setting `key` names."""
    return read_specification(str(config[key]), model, get_table_format(config.data))
