"""The model file: safetensors, with a JSON description and a checksum in its header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ridgeline.core.arrays import real_parts
from ridgeline.core.errors import ModelFileError
from ridgeline.core.files import write_atomically

FORMAT_VERSION = 1
MODEL_FILE_NAME = "model.safetensors"
_COMPLEX_SUFFIX = ":complex"  # ends the name of a tensor that is stored as pairs of reals


class SerializedModel(NamedTuple):
    """All that a model is: its kind, what JSON can hold of it, and its tensors."""

    kind: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def add_key_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Prepend `prefix` to the name of each tensor."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def extract_prefixed_tensors(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The inverse of `add_key_prefix`."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _compute_checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _convert_to_contiguous_real(tensor: Tensor) -> Tensor:
    return real_parts(tensor).contiguous().clone()


def _resolve_file_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / MODEL_FILE_NAME if path.is_dir() else path


def write(path: str | Path, stored: SerializedModel) -> Path:
    """Atomically write the file `path`, or `MODEL_FILE_NAME` if `path` is a directory."""
    path = _resolve_file_path(path)
    tensors = {
        name + _COMPLEX_SUFFIX * t.is_complex(): _convert_to_contiguous_real(t.detach().cpu())
        for name, t in stored.tensors.items()
    }
    description = json.dumps(
        {"format": FORMAT_VERSION, "kind": stored.kind, "settings": stored.settings}
    )
    header = {"ridgeline": description, "sha256": _compute_checksum(description, tensors)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.torch.save(tensors, header))
    return path


def read(path: str | Path) -> SerializedModel:
    """Read and verify the file `path`, or `MODEL_FILE_NAME` if `path` is a directory."""
    path = _resolve_file_path(path)
    if not path.is_file():
        raise ModelFileError(f"There is no model file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata()
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        description = json.loads(header["ridgeline"])
        version, checksum = description["format"], _compute_checksum(header["ridgeline"], tensors)
        is_newer = version > FORMAT_VERSION
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is not a ridgeline model, or is cut short.") from error
    if is_newer:
        raise ModelFileError(
            f"{path} has format {version}, and this ridgeline reads up to {FORMAT_VERSION}. "
            "Upgrade ridgeline to open it."
        )
    if header.get("sha256") != checksum:
        raise ModelFileError(f"{path} was altered or damaged after it was saved. Use another copy.")
    for name in [name for name in tensors if name.endswith(_COMPLEX_SUFFIX)]:
        tensors[name.removesuffix(_COMPLEX_SUFFIX)] = torch.view_as_complex(tensors.pop(name))
    return SerializedModel(description["kind"], description["settings"], tensors)
