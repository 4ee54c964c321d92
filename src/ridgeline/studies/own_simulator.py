"""`experiment=own_simulator`: the studies' comparison, on the user's simulator."""

from omegaconf import DictConfig

from ridgeline.cli.config import build_simulator
from ridgeline.cli.context import RunContext
from ridgeline.cli.distributions import load_distribution
from ridgeline.core.errors import SimulationError
from ridgeline.simulators.running import simulate
from ridgeline.studies.comparison import Case, Comparison, sample_inputs


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s largest test NRMSE over the cases."""
    simulator, settings = build_simulator(config)
    names = getattr(simulator, "input_names", None)
    if config.inputs is None and names is not None and hasattr(simulator, "distribution"):
        distribution = simulator.distribution
    else:
        distribution = load_distribution(config, names)
        names = list(distribution.marginals)
    gradients, runs = hasattr(simulator, "value_and_gradient"), []
    comparison = Comparison(config, context)
    comparison.build_models(gradients=gradients)  # validate the models before simulating
    for k, part in enumerate(("train", "test")):
        x = sample_inputs(distribution, list(names), config.study[f"n_{part}"], config.seed, k)
        try:
            with context.stage(f"{part} runs") as progress:
                runs.append(
                    simulate(simulator, x, gradients=gradients, cache=settings, callback=progress)
                )
        except SimulationError as error:
            raise SimulationError(f"{error} The finished runs are kept in the cache.") from error
    comparison.add_case(Case("own", config.simulator._target_, runs[0], runs[1]))
    return comparison.log_report("Your simulator")
