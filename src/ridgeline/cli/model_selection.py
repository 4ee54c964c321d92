"""`model=auto`: the default surrogate for the kind of runs that a launch names."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from ridgeline.core.errors import InputError, format_items

_SCALAR_SETTINGS, _CURVE_SETTINGS = ("active_dim", "kernel"), ("regressor",)


def has_curve_outputs(data: DictConfig) -> bool:
    """Return whether the `data` settings describe curves or spectra."""
    return data.index is not None or (
        data.path is not None and Path(str(data.path)).expanduser().is_dir()
    )


def resolve_automatic_model(config: DictConfig) -> None:
    """Replace the settings of `model=auto` with those of the model that suits the runs."""
    if HydraConfig.get().runtime.choices.get("model") != "auto":
        return
    data, is_curves = config.data, has_curve_outputs(config.data)
    unused = _SCALAR_SETTINGS if is_curves else _CURVE_SETTINGS
    if given := [f"model.{key}" for key in unused if config.model.get(key) is not None]:
        kind = "curves or spectra" if is_curves else "scalar outputs"
        raise InputError(
            f"These runs are {kind}, whose default model takes no {format_items(given)}."
        )
    with open_dict(config):
        config.model = OmegaConf.masked_copy(
            config.model, [k for k in config.model if k not in unused]
        )
    if is_curves and config.model._target_ == "ridgeline.SubspaceGP":
        is_spectra = data.complex or Path(str(data.path)).expanduser().is_dir()
        config.model._target_ = f"ridgeline.{'Resonance' if is_spectra else 'Curve'}Surrogate"
