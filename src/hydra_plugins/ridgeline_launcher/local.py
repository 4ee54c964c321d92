"""submitit's local launcher, with a limit on concurrent jobs and with the GPUs left visible.

Every Hydra application imports this module, so it imports neither ridgeline nor torch itself.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def _run_with_devices(devices: str | None, function: TaskFunction, config: DictConfig) -> object:
    """Undo submitit's empty list of devices, before anything initialises CUDA."""
    os.environ.pop(_VISIBLE_DEVICES, None)
    if devices is not None:
        os.environ[_VISIBLE_DEVICES] = devices
    return function(config)


class BoundedLocalLauncher(Launcher):
    """Runs at most `n_jobs` jobs at once: by default one for each GPU, or else for each core."""

    def __init__(self, n_jobs: int | None = None, **options: object) -> None:
        try:
            plugin = import_module("hydra_plugins.hydra_submitit_launcher.submitit_launcher")
        except ImportError as error:
            raise HydraException("launcher=local needs pip install '.[launchers]'.") from error
        gpu_count = import_module("torch").cuda.device_count()
        self._job_count = n_jobs or gpu_count or getattr(os, "process_cpu_count", os.cpu_count)()
        self._launcher, self._assigns_gpus = (
            plugin.LocalLauncher(**options),
            options["gpus_per_node"],
        )

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        if not self._assigns_gpus:
            task_function = partial(
                _run_with_devices, os.environ.get(_VISIBLE_DEVICES), task_function
            )
        self._launcher.setup(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        pool = ThreadPoolExecutor(self._job_count)
        try:
            futures = [
                pool.submit(self._launcher.launch, [overrides], index)
                for index, overrides in enumerate(job_overrides, initial_job_idx)
            ]
            pool.shutdown()  # a job that crashes does not stop the others
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result()[0] for future in futures]
