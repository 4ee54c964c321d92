"""The jobs of a launch: each one's directory and GPU, and which are finished already."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ridgeline.cli.output_directory import (
    COMPLETION_MARKER,
    MODEL_NAME,
    OutputDirectory,
    open_output_directory,
    read_manifest,
)
from ridgeline.core.errors import InputError
from ridgeline.core.files import compute_digest

_FILE_SETTINGS = (  # those that may name a file that a job reads
    *("path", "outputs_path", "gradients_path", "designs", "model_path", "inputs", "correlation"),
    *("specification", "constraints", "target", "tolerances", "limit", "pending", "failed"),
)


def describe_job(settings: DictConfig) -> str:
    """Return the settings that decide a job's results, as text."""
    values = OmegaConf.to_container(settings, resolve=True)

    assert isinstance(values, dict)

    def remove_device(node: object) -> object:
        if not isinstance(node, dict):
            return node
        return {key: remove_device(value) for key, value in node.items() if key != "device"}

    ignored_keys = "out", "overwrite", "objective", "tracking", "versions"
    return OmegaConf.to_yaml(
        remove_device({k: v for k, v in values.items() if k not in ignored_keys}), sort_keys=True
    )


def _hash_job(config: DictConfig) -> str:
    return hashlib.sha256(describe_job(config).encode()).hexdigest()[:8]


def find_finished_jobs(sweep: Path) -> dict[Path, DictConfig]:
    """Find each directory under a sweep's that has its metrics, with its settings."""
    directories = [file.parent for file in sorted(sweep.glob(f"*/{COMPLETION_MARKER}"))]
    return {
        each: DictConfig(OmegaConf.load(each / "config.yaml"))
        for each in directories
        if (each / "config.yaml").exists()
    }


def _find_input_files(config: DictConfig) -> Iterator[Path]:
    for key in _FILE_SETTINGS:
        value = (config if key in config else config.data).get(key)
        if not isinstance(value, str) or (key == "inputs" and key not in config):
            continue
        if not (path := Path(value).expanduser()).is_dir():
            files = [path]
        elif key == "model_path":
            files = [path / MODEL_NAME]
        else:
            files = sorted(path.glob("[!.]*"))
        yield from filter(Path.is_file, files)


@contextmanager
def open_job_directory(config: DictConfig, products: Sequence[str]) -> Iterator[OutputDirectory]:
    """Open Hydra's directory, unless another job of a changed sweep finished under this number."""
    hydra_config = HydraConfig.get()
    path, is_sweep = Path(hydra_config.runtime.output_dir), hydra_config.mode == RunMode.MULTIRUN
    if is_sweep and not config.overwrite and (path / COMPLETION_MARKER).exists():
        path = path.with_name(f"{path.name}-{_hash_job(config)}")
    files = {file: compute_digest(file) if is_sweep else "" for file in _find_input_files(config)}
    with open_output_directory(
        path, config.task.name, products, files, overwrite=bool(config.overwrite)
    ) as directory:
        if config.out is None:  # the same launch gets another directory, and must find these
            directory.checkpoints = path.parents[is_sweep] / f".checkpoints-{_hash_job(config)}"
        yield directory


def _require_unchanged_inputs(config: DictConfig, directory: Path) -> None:
    publication = read_manifest(directory).get(config.task.name)
    recorded = publication["inputs"] if publication else {}
    current = {str(file): compute_digest(file) for file in _find_input_files(config)}
    if changed := sorted(
        name for name in recorded | current if recorded.get(name) != current.get(name)
    ):
        verb = "has changed" if publication else "may have changed"
        raise InputError(
            f"{changed[0]} {verb} since {directory} was finished. Choose another out=, or add "
            "overwrite=true."
        )


def find_finished_job(config: DictConfig) -> Path | None:
    """Return the directory of a job of the current sweep that finished with these settings.

    Raises:
        InputError: If one of its input files has changed since.
    """
    if config.overwrite:
        return None
    sweep, description = Path(HydraConfig.get().runtime.output_dir).parent, describe_job(config)
    for directory, settings in find_finished_jobs(sweep).items():
        if describe_job(settings) == description:
            _require_unchanged_inputs(config, directory)
            return directory
    return None


def assign_gpu(config: DictConfig) -> None:
    """Resolve `device=auto` to the job's number modulo the GPU count, if there are several."""
    import torch

    if config.device == "auto" and (gpu_count := torch.cuda.device_count()) > 1:
        config.device = f"cuda:{HydraConfig.get().job.num % gpu_count}"
