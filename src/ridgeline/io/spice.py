"""A fit of S-parameters as a SPICE subcircuit.

Each port is a line of its delay, ending in its reference resistance and a source of the outgoing
wave. The incoming wave drives one series RLC for each pair of poles, and controlled sources sum
their voltages into the outgoing waves. So every R, L and C is positive, unlike in `fit.circuit()`.
"""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ridgeline.core.errors import InputError, PassivityWarning
from ridgeline.core.files import write_atomically
from ridgeline.rational import passivity
from ridgeline.rational.fit import RationalFit
from ridgeline.rational.model import Rational

type _Element = tuple[str | float, ...]  # a name, its nodes and its value


def plain_name(name: str) -> str:
    """Only letters, digits and underscores, starting with a letter."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return name if name[:1].isalpha() else f"fit_{name}".rstrip("_")


def fixed_resistances(impedances: np.ndarray) -> np.ndarray | None:
    """(P,), if the impedances (F, P) are real and the same at all frequencies."""
    resistances = impedances.real.mean(0)
    return resistances if np.allclose(impedances, resistances, 1e-7, 0) else None


def _generate_port_elements(
    model: Rational, j: int, resistance: float, max_omega: float
) -> Iterator[_Element]:
    """The elements of port j: each a name, its nodes and its value."""
    k, root, delay = j + 1, resistance**0.5, model.port_delay[0, j].item()
    end, wave = f"t{k}" if delay else f"p{k}", f"a{k}"
    if delay:
        yield f"T{k}", f"p{k}", 0, end, 0, f"Z0={resistance!r}", f"TD={delay!r}"
    yield f"Rp{k}", end, f"e{k}", resistance
    yield f"Ep{k}", f"e{k}", 0, f"b{k}", 0, 2 * root
    yield f"Rb{k}", f"b{k}", 0, 1.0
    yield f"Ev{k}", wave, f"m{k}", end, 0, 1 / root  # a = V/√R − b
    yield f"Em{k}", f"m{k}", 0, f"b{k}", 0, -1.0

    def generate_sources(
        name: str, high: str, low: str | int, gains: np.ndarray
    ) -> Iterator[_Element]:
        for i, value in enumerate(gains.real.tolist(), 1):
            if value:
                yield f"G{name}_{i}", 0, f"b{i}", high, low, value

    yield from generate_sources(f"d{k}", wave, 0, model.constant[0, :, j].numpy())
    if model.proportional[0, :, j].any():
        yield f"Gs{k}", 0, f"s{k}", wave, 0, 1.0
        yield f"Ls{k}", f"s{k}", 0, 1 / max_omega
        yield from generate_sources(
            f"s{k}", f"s{k}", 0, model.proportional[0, :, j].numpy() * max_omega
        )
    for n, pole in enumerate(model.poles[0].tolist(), 1):
        tag, residues = f"{k}_{n}", model.residues[0, n - 1, :, j].numpy()
        first, second = f"x{tag}", f"y{tag}"
        if pole.imag == 0:
            yield f"R{tag}", wave, first, 1.0
            yield f"C{tag}", first, 0, -1 / pole.real
            yield from generate_sources(first, first, 0, residues / -pole.real)
        elif pole.imag > 0:  # the voltages across C and R are b and a·s, over s² + as + b
            a, b = -2 * pole.real, abs(pole) ** 2
            yield f"L{tag}", wave, first, 1 / a
            yield f"C{tag}", first, second, a / b
            yield f"R{tag}", second, 0, 1.0
            yield from generate_sources(first, first, second, -2 * residues * pole.conjugate() / b)
            yield from generate_sources(second, second, 0, 2 * residues / a)


def describe_passivity_violation(fit: RationalFit) -> str | None:
    """Describe how far a fit is from passive, or return None if it is passive."""
    model = fit.single("A netlist")
    if model.residues[0, :, 0].numel() <= passivity.MAX_STATES:
        return None if fit.passivity().passive else str(fit.passivity())
    largest = float(passivity.gain(model, passivity.probes(model)).max())
    if largest > 1:
        return f"Not passive: gain of at least {passivity.describe_gain(largest)}"
    return "Not known to be passive: it is too large for the exact check, and no sample has gain"


def write_spice(
    fit: RationalFit, path: str | Path, *, name: str | None = None, z0: ArrayLike | None = None
) -> Path:
    """Write a SPICE subcircuit with a pin for each port, against ground.

    A netlist that is not passive says so in its header, and issues a `PassivityWarning`.

    Args:
        fit: A fit of one set of S-parameters, with `real=True`.
        path: The file to write.
        name: The subcircuit's name; by default the file's stem.
        z0: The reference resistances of a fit of arrays, as one number or `(P,)`; by default 50
            ohms.

    Returns:
        The path that was written.

    Raises:
        InputError: If the fit is a batch, failed or is not real, or its reference impedances are
            not real and constant.
    """
    model, path, hz = fit.single("A netlist"), Path(path).expanduser(), fit.samples.hz.cpu().numpy()
    resistances = fixed_resistances(fit.impedances(hz, z0))
    if resistances is None:
        raise InputError(
            "A netlist needs reference impedances that are real and constant. Call "
            "network.renormalize(50) before the fit."
        )
    name, max_omega = plain_name(name or path.stem), 2 * np.pi * float(hz.max())
    lines = [
        f"* S-parameters from {hz.min():.6g} to {hz.max():.6g} Hz, with {fit.order} poles and an "
        f"RMS error of {float(fit.outcome.error):.3g}",
    ]
    if violation := describe_passivity_violation(fit):
        lines.append(f"* WARNING. {violation}. A transient simulation may diverge.")
    lines.append(f".SUBCKT {name} " + " ".join(f"p{k + 1}" for k in range(len(resistances))))
    for j, resistance in enumerate(resistances.tolist()):
        lines += [
            " ".join(map(str, element))
            for element in _generate_port_elements(model, j, resistance, max_omega)
        ]
    write_atomically(path, "\n".join([*lines, f".ENDS {name}", ""]).encode("ascii"))
    if violation:
        warnings.warn(f"{path.name}: {violation}.", PassivityWarning, stacklevel=2)
    return path
