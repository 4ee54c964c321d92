"""Propagation of the inputs' scatter through a surrogate.

Every sample goes through the surrogate's best estimate, which is cheap. What the surrogate does
not know is measured on a weighted subset of them, where whole posterior functions are drawn.
"""

import math
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ridgeline.analysis.inputs import Given, complete_marginals, sample_inputs, source_for
from ridgeline.analysis.propagated import Propagation, Subset
from ridgeline.analysis.quantity import Output, Quantity, build_quantity, resample_for
from ridgeline.core.arrays import Data
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.protocol import Model
from ridgeline.core.randomness import create_generator
from ridgeline.core.threads import limit_threads_by_model

MAX_VALUES = 10**8
_MAX_SUBSET_SIZE, _DRAW_COUNT, _RANKED_OUTPUT_COUNT = 768, 400, 8
_CHUNK_ENTRIES, _SUBSET_ENTRIES, _JOINT_ENTRIES = 2**20, 2**23, 2**22


def _sample_tail_weighted_rows(
    values: Tensor, count: float, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """About `count` rows of values (n, P), and how many rows each stands for.

    Tails are favoured, so that rare events are among them, and the selected rows are evenly
    spaced in the first output's order.
    """
    ranked = values[:, :: math.ceil(values.shape[1] / _RANKED_OUTPUT_COUNT)].cpu()
    order = ranked.argsort(0)
    rank = order.argsort(0).double()
    tail = rank.minimum(len(values) - 1 - rank) + 0.5
    importance = (tail**-0.7).mean(1)[order[:, 0]]
    inclusion_probability = (max(count, 2) * importance / importance.sum()).clamp_max(1)
    if count >= len(values):
        inclusion_probability = torch.ones_like(inclusion_probability)
    start = torch.rand(1, generator=generator, dtype=inclusion_probability.dtype, device="cpu")
    is_selected = (start + inclusion_probability.cumsum(0)).floor().diff(prepend=start.floor()) > 0
    return order[is_selected, 0], 1 / inclusion_probability[is_selected]


@torch.no_grad()
@limit_threads_by_model
def propagate(
    model: Model,
    distribution: Data,
    samples: int = 100_000,
    *,
    output: Output = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Propagation:
    """Compute the distribution of the noise-free response when the inputs follow `distribution`.

    Args:
        model: A fitted model with `D` inputs.
        distribution: One joint distribution, one for each input (in a list or by name), `Inputs`
            for correlated ones, or an array `(n, D)` of your own samples, which are then all used.
        samples: The number of Monte Carlo samples.
        output: Names of outputs, or a function from a tensor of responses `(n, ...)` to values
            `(n,)`. The default is the whole response.
        seed: The seed of the random draws.
        callback: Called with a `Progress` as the work advances.

    Returns:
        The sampled responses, with their statistics and intervals.

    Raises:
        InputError: If `distribution` does not match the model's inputs, or `output` is unknown or
            not finite.
    """
    model = resample_for(model, output)
    model = model.with_examples(partial(sample_inputs, distribution, model.inputs_))
    model.warn_about_removed_runs()
    return propagate_quantity(
        model, build_quantity(model, output), distribution, samples, seed, callback
    )


@torch.no_grad()
def propagate_quantity(
    model: Model,
    quantity: Quantity,
    distribution: Data,
    samples: int,
    seed: int,
    callback: Callback | None = None,
) -> Propagation:
    """Propagate as `propagate` does, for a `quantity` of the responses at `model.index_`."""
    generator, domain = create_generator(seed), model.domain
    distribution, omitted = complete_marginals(distribution, domain)
    source, runs = source_for(distribution, model.inputs_), model.training_inputs
    width = len(quantity.names)
    size = max(width, model.estimate(runs[:1]).numel())  # of one response
    samples = len(source.points) if isinstance(source, Given) else samples
    samples = validate_integer(
        samples, "The number of samples", minimum=2, maximum=MAX_VALUES // width
    )
    latent_count = model.count_latents()
    subset_size = min(
        _MAX_SUBSET_SIZE,
        (_JOINT_ENTRIES / latent_count) ** 0.5,
        _SUBSET_ENTRIES / _DRAW_COUNT / width,
    )
    # Long chunks keep rare events in the subset, and short ones keep the memory small.
    rows = max(_CHUNK_ENTRIES // max(runs.shape[1], width), samples // 64, 1)

    values, outside = np.empty((samples, width)), np.zeros(runs.shape[1] + 1)
    # Copied into place: small arrays left between large temporaries pin the heap.
    subset_rows, filled_count = (
        np.empty((int(subset_size) + 3 * math.ceil(samples / rows), 2 + runs.shape[1])),
        0,
    )
    for index, x in enumerate(source.chunks(samples, rows, seed)):
        if not x.sum().isfinite():
            name = model.inputs_.names[int((~x.sum(0).isfinite()).int().argmax())]
            raise InputError(f"The distribution of {name!r} gives values that are not finite.")
        x = domain.apply_ties(x, omitted)
        step = max(_CHUNK_ENTRIES // 4 // size, 1)
        chunk = model.map_chunks(lambda part: [quantity(model.estimate(part))], x, step)[0].cpu()
        values[index * rows : (index + 1) * rows] = chunk.numpy()
        is_outside = domain.detect_extrapolation(x).numpy()
        outside += np.r_[is_outside.any(1).sum(), is_outside.sum(0)]
        indices, weights = _sample_tail_weighted_rows(
            chunk, subset_size * len(x) / samples, generator
        )
        new_rows = np.c_[index * rows + indices, weights, x[indices]]
        subset_rows[filled_count : filled_count + len(new_rows)], filled_count = (
            new_rows,
            filled_count + len(new_rows),
        )
        if callback is not None:
            callback(Progress("propagation", math.nan, min(1, (index + 1) * rows / samples)))

    estimates, subset_weights = (
        values[subset_rows[:filled_count, 0].astype(int)],
        subset_rows[:filled_count, 1],
    )
    x = torch.from_numpy(subset_rows[:filled_count, 2:])
    count = _DRAW_COUNT // 2 if model.has_index else _DRAW_COUNT  # a curve is expensive to decode
    parts = model.sample_joint(x.to(model.device_), count, generator)
    draws = torch.cat([quantity.of_draws(part).cpu() for part in parts])
    return Propagation(
        samples=values.reshape(samples, *quantity.shape),
        names=quantity.names,
        outside=float(outside[0] / samples),
        outside_by_input=pd.Series(outside[1:] / samples, list(model.inputs_.names)),
        subset=Subset(estimates, draws.numpy(), subset_weights / subset_weights.sum()),
        seed=seed,
        notes=model.caveats,
    )
