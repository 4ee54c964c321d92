"""The name, group and tags of a job's wandb run."""

import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ridgeline.cli.config import convert_config_value, convert_to_list
from ridgeline.cli.sweeps import SWEEP_CONFIG_NAME


def _find_swept_overrides(sweep_directory: Path) -> list[str]:
    """Return the current job's overrides, without those that all jobs of the sweep share."""
    parser = OverridesParser.create()
    launch_overrides = OmegaConf.to_container(
        OmegaConf.load(sweep_directory / SWEEP_CONFIG_NAME).hydra.overrides.task
    )
    fixed_keys = {
        override.key_or_group
        for override in parser.parse_overrides([str(text) for text in launch_overrides or ()])
        if not override.is_sweep_override()
    }
    return [
        str(override.input_line)
        for override in parser.parse_overrides(list(HydraConfig.get().overrides.task))
        if override.key_or_group not in fixed_keys
    ]


def build_tracking_options(config: DictConfig) -> dict[str, object]:
    """Return the arguments of `wandb.init`: the `tracking` settings, with their defaults."""
    hydra_config, options = HydraConfig.get(), convert_config_value(config.tracking)
    directory = Path(hydra_config.runtime.output_dir)
    name_parts, tags, swept_overrides = [config.task.name], [f"task:{config.task.name}"], []
    if config.data.path is not None:
        name_parts.append(data_name := Path(str(config.data.path)).stem)
        tags.append(f"data:{data_name}")
    if hydra_config.mode == RunMode.MULTIRUN:
        directory = directory.parent
        options["group"] = options.get("group") or directory.name
        swept_overrides = _find_swept_overrides(directory)
    if not swept_overrides:
        name_parts.append(directory.name)
    default_name = " ".join(["-".join(dict.fromkeys(name_parts)), *swept_overrides])
    # Arguments of `wandb.init` take precedence over its environment variables.
    tags += filter(None, os.environ.get("WANDB_TAGS", "").split(","))
    return options | {
        "job_type": config.task.name,
        "name": str(options.get("name") or os.environ.get("WANDB_NAME") or default_name),
        "tags": [*tags, *map(str, convert_to_list(options.get("tags")))],
    }
