"""What holds for a multirun as a whole: its launcher, its lock, and its earlier jobs."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ridgeline.cli.output_directory import (
    MANIFEST_NAME,
    lock_directory,
    read_manifest,
    remove_results,
)
from ridgeline.core.errors import InputError

SWEEP_CONFIG_NAME = "multirun.yaml"

# Hydra does not tell a callback that a sweep failed, so the command closes this stack itself.
SWEEP_RESOURCES = ExitStack()


def _read_job_manifests(sweep: Path) -> dict[Path, object]:
    return {
        path.parent: read_manifest(path.parent) for path in sweep.glob(f"[0-9]*/{MANIFEST_NAME}")
    }


@contextmanager
def _replace_earlier_jobs(sweep: Path) -> Iterator[None]:
    """Once any job has replaced its results, remove those of the jobs that were not run again."""
    before, is_interrupted = _read_job_manifests(sweep), False
    try:
        yield
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        after = _read_job_manifests(sweep)
        if after != before and not is_interrupted:
            for directory in (each for each in before if after.get(each) == before[each]):
                remove_results(directory)


class SweepCallback(Callback):
    """Prepares a multirun before Hydra writes anything."""

    def on_multirun_start(self, config: DictConfig, **options: object) -> None:
        sweep = Path(config.hydra.sweep.dir)
        try:
            if config.hydra.launcher._target_.endswith("SlurmLauncher") and not shutil.which(
                "sbatch"
            ):
                raise InputError(
                    "launcher=slurm needs Slurm, and sbatch is not on the PATH. Launch from a "
                    "cluster's login node, or use launcher=local."
                )
            SWEEP_RESOURCES.enter_context(lock_directory(sweep))
        except InputError as error:
            sys.exit(f"ridgeline: {error}")  # Hydra would turn an exception into a warning
        # Run names are derived from this file, which not every sweeper writes.
        OmegaConf.save(config, sweep / SWEEP_CONFIG_NAME)
        if config.overwrite:
            SWEEP_RESOURCES.enter_context(_replace_earlier_jobs(sweep))
