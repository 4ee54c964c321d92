"""The `ridgeline` command."""

import io
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ridgeline.cli.hydra_compatibility import (
    SHOW_TRACEBACKS,
    raise_hydra_errors,
    skip_argparse_help_check,
)
from ridgeline.cli.overrides import suggest_quoting
from ridgeline.cli.runner import run_job
from ridgeline.cli.sweeps import SWEEP_RESOURCES
from ridgeline.core.errors import RidgelineError

# A wheel carries conf/ inside the package; a checkout has it beside src/.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

_USER_ERROR_TYPES = RidgelineError, HydraException, OmegaConfBaseException, OSError
_EXAMPLES = """
Examples:
  ridgeline task=fit data.path=runs.csv data.inputs='x*' data.outputs=Lift out=lift
  ridgeline task=predict model_path=lift data.path=new.csv
  ridgeline task=propagate model_path=lift inputs=tolerances.csv above=0.3
  ridgeline task=calibrate model_path=lift data.path=measured.csv inputs=priors.csv
  ridgeline task=fit data.path=touchstone_directory out=filter
  ridgeline task=vector_fit data.path=part.s2p
  ridgeline -m experiment=synthetic_quadratic seed=0,1,2

Add --cfg job to see a launch's settings without running it."""


def _format_menu() -> str:
    """List the tasks and experiments, each with the comment that heads its config."""
    lines = []
    for group in ("task", "experiment"):
        for file in sorted((CONF / group).glob("*.yaml")):
            purpose = file.read_text(encoding="utf-8").splitlines()[1].removeprefix("# ")
            lines.append(f"  {group + '=' + file.stem:32}{purpose}")
    return "\n".join(
        ["Usage: ridgeline task=NAME|experiment=NAME [KEY=VALUE ...]", "", *lines, _EXAMPLES]
    )


@hydra.main(version_base="1.3", config_path=str(CONF), config_name="config")
def _launch(config: DictConfig) -> object:
    try:
        return run_job(config)
    except _USER_ERROR_TYPES as error:
        if HydraConfig.get().mode == RunMode.MULTIRUN or SHOW_TRACEBACKS:
            raise
        sys.exit(f"ridgeline: {_format_error(error)}")  # before Hydra adds a line of its own


def _format_error(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        is_multirun = bool({"-m", "--multirun"} & set(sys.argv))
        hint = suggest_quoting(error.override, is_multirun=is_multirun)
        return f"Cannot read {error.override}. Spaces, symbols and accents need quotes: {hint}"
    lines = str(error).split("Config search path")[0].splitlines()
    return " ".join(line.strip() for line in lines if line.strip())


def main() -> None:
    """Run the command on `sys.argv`. Invalid input exits with a one-line message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a column's name may be outside the encoding
    if len(sys.argv) == 1:
        print(_format_menu())
        return
    try:
        with raise_hydra_errors(), skip_argparse_help_check(), SWEEP_RESOURCES:
            _launch()
    except _USER_ERROR_TYPES as error:
        if SHOW_TRACEBACKS:
            raise
        sys.exit(f"ridgeline: {_format_error(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
