"""Touchstone files, through scikit-rf.

Its `Network(path)` first tries to unpickle the file, which can run code, so that is never used.
"""

import io
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skrf

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.files import write_atomically
from ridgeline.io.files import reading

_ENDING = re.compile(r"\.([sgyhz]\d+p|ts)", re.IGNORECASE)
_OPTIONS = {"unit": ("ghz", "hz", "khz", "mhz"), "kind": tuple("syzgh"), "form": ("ma", "db", "ri")}
_INFORMATION = re.compile(r"(?ims)^\s*\[begin information\].*?^\s*\[end information\][^\n]*$")
_HFSS_COMMENT = re.compile(r"(?i)!\s*(port impedance|gamma)")
_HFSS_VALUES = re.compile(r"(?i)!\s*(port impedance|gamma)[\s!]*[-+.\de]+(\s+[-+.\de]+)+")
_REFERENCE = re.compile(r"(?<!\S)r((?:\s+\(?\d[-+.,\dej)]*(?!\S))*)(?!\S)")
# For each port, whether the matrix gives its voltage (1) or its current (-1).
_PORT_SIGNS = {"z": [1], "y": [-1], "h": [1, -1], "g": [-1, 1]}
_NOISE_COLUMNS = 5


class _Options(NamedTuple):
    unit: str
    kind: str
    form: str
    resistances: list[complex]


def is_touchstone(path: Path) -> bool:
    return bool(_ENDING.fullmatch(path.suffix))


def touchstone_files(path: str | Path) -> list[Path]:
    """The file, or those in the directory, with the numbers in their names in rising order."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if is_touchstone(file)]
    files = [file for file in files if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise InputError(f"{path} holds no Touchstone files (.s1p, .s2p, … or .ts).")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(20), file.name))


def _parse_options(line: str, file: Path) -> _Options:
    """Parse the option line, whose words may come in any order, and each at most once."""
    text = line.partition("!")[0].lower().replace("#", " ")
    reference = _REFERENCE.search(text)
    words = _REFERENCE.sub(" ", text, 1).split()
    unit, kind, form = (
        words.pop(words.index(word))
        if (word := next(filter(known.__contains__, words), ""))
        else known[0]
        for known in _OPTIONS.values()
    )
    if words:
        raise InputError(
            f"{file}: its option line has {format_items(words)}. Expected a frequency unit (Hz, "
            "kHz, "
            "MHz or GHz), a parameter, a format and a resistance, as in # GHz S MA R 50."
        )
    resistances = reference[1].replace(",", ".").split() if reference else []
    return _Options(unit, kind, form, [*map(complex, resistances)] or [50])


def _normalize_text(text: str, file: Path) -> tuple[str, _Options]:
    """Rewrite the text so that scikit-rf reads its numbers as they are, whatever their kind."""
    lines = _INFORMATION.sub("", text.rstrip("\x1a")).splitlines()
    starts = [line.lstrip()[:1] for line in lines]
    if "#" not in starts:
        raise InputError(f"{file} is not a Touchstone file: it has no line like # GHz S MA R 50.")
    option_index = starts.index("#")
    options = _parse_options(lines[option_index], file)
    lines[option_index] = f"# {options.unit} s {options.form} r {options.resistances[0]}"
    # It would transpose half a two-port matrix before it fills in the other half.
    is_triangular = re.search(r"(?im)^\s*\[matrix format\]\s*(upper|lower)", text)
    has_data = False
    for k, line in enumerate(map(str.strip, lines)):
        if is_triangular and line.lower().startswith("[two-port data order]"):
            lines[k] = "[Two-Port Data Order] 12_21"
        elif _HFSS_COMMENT.match(line):  # HFSS writes numbers alone, after each frequency's row
            lines[k] = line if has_data and _HFSS_VALUES.fullmatch(line) else f"! - {line[1:]}"
        elif starts[k] not in "!#[":
            if k < option_index and not re.match(r"[-+.\d]+\s+[-+.\d]", line):
                lines[k] = f"! - {line}"  # a title
                continue
            has_data = True
            if "," in line or "d" in line or "D" in line:
                marks = {",": " " if "." in line.partition("!")[0] else ".", "d": "e", "D": "e"}
                lines[k] = line.translate(str.maketrans(marks))
    return "\n".join(lines) + "\n", options


def _convert_to_scattering(
    matrix: np.ndarray, kind: str, z0: np.ndarray, is_normalized: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Convert Z, Y, H or G `(F, P, P)` to S, directly: a series element has no Z, a shunt no Y.

    A reference of 1 ohm only says that the values are not normalised. At it most devices reflect
    nearly everything, so it is replaced by 50 ohms, or by the decade of the ports' own impedance.

    Returns:
        The S-parameters, and their reference impedances `(F, P)`.
    """
    if len(_PORT_SIGNS[kind]) not in (1, matrix.shape[-1]):
        raise ValueError(f"{kind.upper()}-parameters need two ports")
    signs = np.broadcast_to(_PORT_SIGNS[kind], matrix.shape[-1])

    def scale(values: np.ndarray, impedances: np.ndarray, power: float) -> np.ndarray:
        factors = impedances ** (power * signs)
        return factors[:, :, None] * values * factors[:, None]

    matrix = scale(matrix, z0, 0.5) if is_normalized else matrix
    if (z0 == 1).all():
        diagonal = abs(matrix.diagonal(0, 1, 2))
        is_usable = np.isfinite(diagonal) & (diagonal > 0)
        decades = (np.log10(np.where(is_usable, diagonal, 1)) * signs)[is_usable]
        decade = np.median(decades) if decades.size else np.log10(50)
        z0 = z0 * (50 if abs(decade - np.log10(50)) <= 1 else 10.0 ** round(decade))
    matrix, identity = scale(matrix, z0, -0.5), np.eye(len(signs))
    return signs[:, None] * np.linalg.solve(matrix + identity, matrix - identity), z0


def _check_rows(parsed: skrf.io.Touchstone, text: str, file: Path) -> None:
    if not len(parsed.f):
        raise InputError(f"{file} holds no frequency response.")
    # scikit-rf would take three one-port rows for one two-port row.
    first = re.search(r"(?m)^\s*([-+.\d][^!\n]*)", text)
    if parsed.version == "1.0" and parsed.rank > 1 and first and len(first[1].split()) == 3:
        raise InputError(
            f"{file} cannot be read: its rows are truncated, or are of one port, not {parsed.rank}."
        )
    if parsed.frequency_nb not in (None, len(parsed.f)):
        raise InputError(f"{file} has {len(parsed.f)} of its {parsed.frequency_nb} frequencies.")
    if parsed.noise is not None and parsed.noise.shape[1] != _NOISE_COLUMNS:
        raise InputError(
            f"{file}: the frequency falls after {parsed.f[-1]:g} Hz, which in a two-port file "
            "starts the noise data. Sort its rows."
        )


def read_touchstone(path: str | Path) -> skrf.Network:
    """Read a Touchstone file of version 1 or 2, in any unit and format, as S-parameters.

    Z, Y, H and G files with `R 1` get a reference near their own impedance, usually 50 ohms.

    Returns:
        A scikit-rf Network, with `s` of shape `(F, P, P)` and reference impedances `z0` `(F, P)`.

    Raises:
        InputError: If the file is missing, too large, truncated or malformed.
    """
    with reading(path, "utf-8") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of frequencies that do not rise; fits sort them
        # Only comments can hold anything but ASCII.
        text, options = _normalize_text(file.read_text("utf-8-sig", "replace"), file)
        stream = io.StringIO(text)
        stream.name = file.name
        try:
            parsed = skrf.io.Touchstone(stream)
            _check_rows(parsed, text, file)
            s, z0 = parsed.s, parsed.z0 if len(options.resistances) == 1 else options.resistances
            z0 = np.broadcast_to(z0, s.shape[:2]).copy()
            if options.kind != "s":
                s, z0 = _convert_to_scattering(s, options.kind, z0, parsed.version == "1.0")
            frequency = skrf.Frequency.from_f(parsed.f, unit="hz")
            metadata = {"s_def": parsed.s_def, "name": file.stem, "comments": parsed.comments}
            return skrf.Network(frequency=frequency, s=s, z0=z0, **metadata)
        except InputError:
            raise
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            cause = str(error)
            if re.search("reshape|broadcast|dtype|inhomogeneous", cause):
                cause = "its rows are cut short or out of order, or of another port count"
            raise InputError(f"{file} cannot be read as Touchstone: {cause}.") from error


def write_touchstone(network: skrf.Network, path: Path) -> Path:
    """Write `path` with its ending added, in version 2 if the ports' resistances differ.

    No version holds impedances that are complex or vary. They go into comments, as HFSS's do.
    """
    path, z0 = path.with_name(f"{path.name}.s{network.nports}p"), network.z0
    is_fixed = (z0 == z0[0].real).all()
    options = {"write_z0": not is_fixed, "version": "2.0" if is_fixed and np.ptp(z0) else "1.0"}
    text = network.write_touchstone("fit", skrf_comment=False, return_string=True, **options)
    write_atomically(path, str(text).encode())
    return path
