"""What the adapters of outside models share: each output is its own latent variable."""

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor

from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.protocol import Surrogate


def build_columns(names: Sequence[str] | None, count: int, prefix: str) -> Columns:
    """Build the columns `names`, or else `count` that are numbered after `prefix`."""
    if names is None:
        return Columns([prefix] if count == 1 else [f"{prefix}{k}" for k in range(count)], False)
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"inputs must be {count} distinct names; got {format_items(names)}.")
    return Columns([*map(str, names)], True)


class WrappedModel(Surrogate):
    """An outside model, which was fitted and is stored by its own library."""

    kind = "wrapped"

    def fit(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError("A wrapped model cannot be refitted. Fit it yourself, and wrap it again.")

    def __sklearn_clone__(self) -> NoReturn:
        self.fit()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(inputs=[{format_items(self.inputs_.names)}])"

    def decode(self, latent: Tensor) -> Tensor:
        return latent[..., 0, :] if latent.shape[-2] == 1 else latent.mT

    def serialize(self) -> NoReturn:
        raise InputError("A wrapped model cannot be saved, since model files hold no code.")
