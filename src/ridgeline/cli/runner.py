"""Running one job: calling `task.function`, and returning its objective to Hydra's sweeper."""

__lazy_modules__ = ["ridgeline.cli.context"]

import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_method
from omegaconf import DictConfig, ListConfig, OmegaConf

from ridgeline.cli.context import open_run_context
from ridgeline.cli.jobs import assign_gpu, find_finished_job
from ridgeline.cli.model_selection import resolve_automatic_model
from ridgeline.cli.output_directory import COMPLETION_MARKER, Objective, read_manifest
from ridgeline.cli.overrides import parse_quoted_mappings
from ridgeline.core.errors import InputError, OutlierWarning, PassivityWarning, format_items

# Registered here because a launcher's worker imports this module to unpickle the job.
OmegaConf.register_new_resolver("either", lambda a, b: b if a is None else a, replace=True)


def run_job(config: DictConfig) -> object:
    """Run `task.function`, unless a job of the same sweep finished with the same settings.

    Returns:
        The metrics that `objective` names, or by default the function's return value.
    """
    if "task" not in config:
        raise InputError("Choose what to run with task= or experiment=; `ridgeline` lists them.")
    resolve_automatic_model(config)
    parse_quoted_mappings(config)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        if directory := find_finished_job(config):
            return _skip_job(config, directory)
        assign_gpu(config)
    with _extend_import_path(), warnings.catch_warnings():
        if config.task.function.startswith("ridgeline."):  # their summaries include these
            for category in (OutlierWarning, PassivityWarning):
                warnings.simplefilter("ignore", category)
        function = _import_function(config.task.function)
        if _takes_context(function):
            return _run_with_context(function, config)
        if config.objective is not None:
            raise InputError(
                f"objective is {config.objective!r}, but {config.task.function} logs no metrics."
            )
        return function(config)


@contextmanager
def _extend_import_path() -> Iterator[None]:
    """Make the modules in `--config-dir` and the working directory importable."""
    sources, original_path = HydraConfig.get().runtime.config_sources, list(sys.path)
    sys.path += [source.path for source in sources if source.provider == "command-line"]
    sys.path.append(str(Path.cwd()))
    try:
        yield
    finally:
        sys.path[:] = original_path


def _import_function(name: str) -> Callable[..., object]:
    try:
        return get_method(name)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot import task.function {name!r}: {error.__cause__ or error}"
        ) from error


def _takes_context(function: Callable[..., object]) -> bool:
    """Return whether the second positional parameter is required, or is named `context`."""
    positional = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return any(p.default is p.empty or p.name == "context" for p in positional[1:2])


def _run_with_context(function: Callable[..., object], config: DictConfig) -> Objective:
    with open_run_context(config) as (context, directory):
        result = function(config, context)
        try:
            directory.record_return_value(return_value := _convert_return_value(result))
        finally:  # an invalid return value must not lose the results
            if not context.is_published:
                context.publish()
    return _select_objective(config, context.metrics, return_value)


def _convert_return_value(value: Any) -> Objective:
    if value is None:
        return None
    try:
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            return [float(item) for item in value]
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "task.function must return a number, a list of numbers or None; got "
            f"{type(value).__name__}."
        ) from None


def _select_objective(
    config: DictConfig, metrics: Mapping[str, float], return_value: Objective
) -> Objective:
    if config.objective is None:
        return return_value
    is_list = isinstance(config.objective, ListConfig)
    names = list(config.objective) if is_list else [config.objective]
    if unknown_names := [name for name in names if name not in metrics]:
        raise InputError(
            f"objective names {format_items(unknown_names)}, which this job did not log. Its "
            f"metrics are {format_items(metrics, 20)}."
        )
    values = [float(metrics[name]) for name in names]
    return values if is_list else values[0]


def _skip_job(config: DictConfig, directory: Path) -> Objective:
    """Return the objective of the job that finished in `directory`."""
    hydra_config = HydraConfig.get()
    print(f"Job {hydra_config.job.num} is finished already, in {directory}.")
    with suppress(OSError):  # task=gather would count Hydra's empty directory as unfinished
        Path(hydra_config.runtime.output_dir).rmdir()
    publication = read_manifest(directory).get(config.task.name)
    if publication is None or "return_value" not in publication:
        return None  # it published and then raised, as a fit does whose chains did not converge
    metrics = json.loads((directory / COMPLETION_MARKER).read_bytes())
    return _select_objective(config, metrics, publication["return_value"])
