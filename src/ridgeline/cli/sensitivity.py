"""`task=sensitivity`: which of a saved surrogate's inputs matter."""

from omegaconf import DictConfig

from ridgeline.analysis.sensitivity import sensitivity
from ridgeline.cli.config import convert_to_list, load_saved_model
from ridgeline.cli.context import RunContext
from ridgeline.cli.distributions import load_distribution
from ridgeline.core.errors import validate_probability
from ridgeline.reporting.sensitivity import build_sensitivity_report


def rank_inputs(config: DictConfig, context: RunContext) -> None:
    """Run `task=sensitivity`."""
    model, inputs, level = (
        load_saved_model(config),
        None,
        validate_probability(config.level, "level"),
    )
    note = "The inputs are taken as independent, each spread as in the runs."
    if config.inputs is not None or config.correlation is not None:
        inputs = load_distribution(config, model.inputs_, model.domain.dependent_names)
        note = f"The inputs follow {config.inputs}."
    if config.correlation is not None:
        note += (
            " They are correlated, so a first-order index includes what an input tells of the "
            "others, and may exceed its total."
        )
    with context.stage("sensitivity") as progress:
        result = sensitivity(
            model,
            inputs,
            config.samples,
            output=convert_to_list(config.output) or None,
            active_dim=config.active_dim,
            seed=config.seed,
            callback=progress,
        )
    context.log_report(build_sensitivity_report(result, level, note), result.notes)
