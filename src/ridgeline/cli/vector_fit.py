"""`task=vector_fit`: from Touchstone files to rational fits, netlists and a report."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import skrf
import torch
from omegaconf import DictConfig

from ridgeline.cli.config import build_grid, convert_config_value, require_setting
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import InputError, RidgelineError
from ridgeline.core.model_file import MODEL_FILE_NAME
from ridgeline.core.progress import Progress
from ridgeline.io.spice import describe_passivity_violation, fixed_resistances, write_spice
from ridgeline.io.touchstone import read_touchstone, touchstone_files, write_touchstone
from ridgeline.rational.fit import RationalFit
from ridgeline.rational.layer import vector_fit
from ridgeline.rational.networks import require_propagating_ports
from ridgeline.reporting.rational import FileFit, build_rational_report

# A numerical failure in one file must not stop the others.
_FILE_ERRORS = RidgelineError, ArithmeticError, ValueError, torch.linalg.LinAlgError
_PASSIVITY = ("enforce", "force", "check", "skip")
_SETTINGS = ("order", "tolerance", "max_order", "constant", "proportional", "delay", "conjugate")


def _fit_networks(config: DictConfig, networks: skrf.Network | list[skrf.Network]) -> RationalFit:
    return vector_fit(
        networks,
        **{key: convert_config_value(config[key]) for key in _SETTINGS},
        device=config.device,
    )


def _apply_passivity_setting(config: DictConfig, fit: RationalFit) -> tuple[RationalFit, str]:
    """Return the fit to export, and a note on its passivity."""
    if config.passivity == "skip":
        return fit, "Passivity was not enforced."
    try:
        if config.passivity == "check":
            return fit, f"{fit.passivity()}."
        enforcement = fit.enforce_passivity(force=config.passivity == "force")
    except InputError as error:  # the fit is still worth having
        return fit, f"Its passivity is not known. {error}"
    return enforcement.fit, enforcement.describe()


def _export_fit(
    config: DictConfig, context: RunContext, name: str, network: skrf.Network, fit: RationalFit
) -> FileFit:
    fit.single("A netlist")
    (fit, note), directory = _apply_passivity_setting(config, fit), context.staging_directory
    notes, circuit = [note], fit
    resampled = fit.to_network(build_grid(config.grid, np.unique(network.f)))
    if fixed_resistances(network.z0) is None:
        fixed, resistances = network.copy(), network.z0.real.mean(0)
        fixed.renormalize(np.tile(resistances, (len(fixed.f), 1)))
        circuit, note = _apply_passivity_setting(config, _fit_networks(config, fixed))
        notes.append(
            "Its reference impedances vary or are complex, so the netlist is a second fit, at "
            f"{', '.join(f'{ohms:.5g}' for ohms in resistances)} ohms, with error "
            f"{circuit.error:.3g}. {note}"
        )
    write_spice(circuit, directory / "netlists" / f"{name}.cir")
    write_touchstone(resampled, directory / "touchstone" / name)
    if violation := describe_passivity_violation(circuit):
        notes += [
            "The netlist says so too."
            if violation in note
            else f"{violation}; the netlist says so too."
        ]
    return FileFit(name, fit, notes)


def fit_files(config: DictConfig, context: RunContext) -> float | None:
    """Run `task=vector_fit`, and return the largest RMS error over the fitted files."""
    path = Path(
        require_setting(config.data.path, "data.path", "a Touchstone file, or their directory,")
    )
    if config.passivity not in _PASSIVITY:
        raise InputError(f"passivity is {config.passivity!r}; use {', '.join(_PASSIVITY)}.")
    files, errors = touchstone_files(path), dict[Path, str]()
    stems = Counter(file.stem.casefold() for file in files)
    batches: dict[
        tuple[bytes, int, str], dict[Path, skrf.Network]
    ] = {}  # files on one grid are one batch
    for file in files:
        try:
            require_propagating_ports(network := read_touchstone(file))
            key = network.f.tobytes(), network.nports, network.s_def
            batches.setdefault(key, {})[file] = network
        except InputError as error:
            errors[file] = str(error) if file.name in str(error) else f"{file}: {error}"
    results: dict[Path, FileFit] = {}
    for name in ("netlists", "touchstone"):
        (context.staging_directory / name).mkdir(exist_ok=True)
    with context.stage("fit") as progress:
        for group in batches.values():
            fits = None
            with suppress(*_FILE_ERRORS):  # then each file is fitted alone, to find the cause
                fits = _fit_networks(config, list(group.values()))
            for k, (file, network) in enumerate(group.items()):
                name = file.stem if stems[file.stem.casefold()] == 1 else file.name
                try:
                    fit = _fit_networks(config, network) if fits is None else fits[k]
                    results[file] = _export_fit(config, context, name, network, fit)
                except _FILE_ERRORS as error:
                    errors[file] = f"{file}: {error}"
                    continue
                model_name = MODEL_FILE_NAME if len(files) == 1 else f"fits/{name}.safetensors"
                context.log_model(results[file].fit, model_name)
                progress(Progress("fit", math.nan, (len(results) + len(errors)) / len(files)))
    if not results:
        raise InputError(errors[files[0]])
    fitted = [results[file] for file in files if file in results]
    messages = [errors[file] for file in files if file in errors]
    context.log_report(build_rational_report(f"Vector fit of {path.name}", fitted, messages))
    return context.metrics["rms_error"]
