"""Finished runs on disk, so that none is ever simulated twice."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
import torch

from ridgeline.core import model_file
from ridgeline.core.errors import ModelFileError


def get_cache_directory() -> Path:
    configured_path = os.environ.get("RIDGELINE_CACHE")
    return (
        Path(configured_path).expanduser()
        if configured_path
        else platformdirs.user_cache_path("ridgeline", False)
    )


class RunCache:
    """The runs of the simulator that `description` identifies, or of none for None.

    Each finished batch is one file, written whole under a name of its own. So jobs can share the
    directory without locks, on a network drive too.
    """

    def __init__(self, description: str | None) -> None:
        self.folder = None
        self.names: list[str] = []  # of the outputs
        self._results: dict[bytes, np.ndarray] = {}
        if description is None:
            return
        self.folder = (
            get_cache_directory() / "runs" / hashlib.sha256(description.encode()).hexdigest()[:32]
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(self.folder.glob("*.safetensors")):
            with suppress(ModelFileError):  # the runs of a damaged file are simulated again
                _, settings, tensors = model_file.read(file)
                self._store_in_memory(
                    tensors["keys"].numpy(), tensors["results"].numpy(), **settings
                )

    def _store_in_memory(self, keys: np.ndarray, results: np.ndarray, names: list[str]) -> None:
        self.names = names
        self._results.update(zip((key.tobytes() for key in keys), results, strict=True))

    def get(self, key: np.ndarray) -> np.ndarray | None:
        return self._results.get(key.tobytes())

    def add(self, keys: np.ndarray, results: np.ndarray, names: list[str]) -> None:
        """Keep `results` (n, m) under the rows of `keys`."""
        self._store_in_memory(keys, results, names)
        if self.folder is not None and len(keys):
            tensors = {"keys": torch.from_numpy(keys), "results": torch.from_numpy(results)}
            stored = model_file.SerializedModel("runs", {"names": names}, tensors)
            model_file.write(self.folder / f"{uuid.uuid4().hex}.safetensors", stored)
