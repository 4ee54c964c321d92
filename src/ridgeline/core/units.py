"""Units as simulators and spreadsheets write them, and conversions between them.

The table is a closed list. A general unit parser would read the typing errors `2a` and `5k` as
years and Boltzmann's constant, and a circuit board's `mil` as an angle.
"""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ridgeline.core.errors import InputError, format_items


class Unit(NamedTuple):
    """A value in this unit is `scale * value + offset` in the coherent SI unit `base`."""

    base: str
    scale: float = 1.0
    offset: float = 0.0


_PREFIXES = {"f": -15, "p": -12, "n": -9, "u": -6, "µ": -6, "μ": -6, "m": -3, "": 0, "k": 3}
_PREFIXES |= {"M": 6, "G": 9, "T": 12}
_PREFIXED = {name: Unit(name) for name in ("m", "s", "Hz", "N", "Pa", "J", "W", "V", "A", "F", "H")}
_PREFIXED |= {name: Unit(name) for name in ("S", "T", "K", "ohm", "rad", "mol")}
_PREFIXED |= {"Ohm": Unit("ohm"), "Ω": Unit("ohm"), "g": Unit("kg", 1e-3)}
_UNITS = {
    prefix + name: unit._replace(scale=unit.scale * 10.0**exponent)
    for name, unit in _PREFIXED.items()
    for prefix, exponent in _PREFIXES.items()
    if prefix + name != "Mm"  # which is "mm" in a title's letter case
}
_UNITS |= {
    name: unit
    for names, unit in {
        "cm": Unit("m", 1e-2),
        "meter metre meters metres": Unit("m"),
        "micron microns": Unit("m", 1e-6),
        "mil mils": Unit("m", 2.54e-5),
        "in inch": Unit("m", 0.0254),
        "ft": Unit("m", 0.3048),
        "sec": Unit("s"),
        "min": Unit("s", 60),
        "h hr": Unit("s", 3600),
        "bar": Unit("Pa", 1e5),
        "mbar": Unit("Pa", 1e2),
        "hPa": Unit("Pa", 1e2),
        "psi": Unit("Pa", 6894.757293168361),
        "deg ° degree degrees": Unit("rad", math.pi / 180),
        "°C degC cel": Unit("K", 1, 273.15),
        "°F degF": Unit("K", 5 / 9, 459.67 * 5 / 9),
        "% percent": Unit("", 1e-2),
        "ppm": Unit("", 1e-6),
        "dB": Unit("dB"),
        "dBi": Unit("dBi"),
        "dBm": Unit("dBm"),
        "rpm": Unit("rpm"),
    }.items()
    for name in names.split()
}
# Solvers write these in any letter case. In lower case, "mhz" is megahertz and "mm" a length.
_CASELESS = ("Hz", "kHz", "MHz", "GHz", "THz", "mm", "um", "nm", "cm", "mil", "meter", "in", "deg")
_FOLDED = {name.casefold(): _UNITS[name] for name in (*_CASELESS, "dB", "ohm", "kohm", "kg")}
_FACTOR = re.compile(r"(?P<operator>[*/·]?)(?P<name>[^*/·^\d²³\s-]+)\^?(?P<power>-?\d|[²³])?")
_HEADING = re.compile(
    r"(?P<name>.*?)\s*(?:\[(?P<square>[^\[\]]*)\]|\((?P<round>[^()]*)\)|\s(?:/|in)\s+(?P<word>\S+)"
    r"|[\s_/](?P<frequency>(?i:[kmgt]?hz)))"
)


@lru_cache(1024)
def parse_unit(text: str) -> Unit | None:
    """Parse a unit such as "mm", "GHz" or "kg/m^3", or return None if it is not a known one."""
    if unit := _UNITS.get(text) or _FOLDED.get(text.casefold()):
        return unit
    factors = list(_FACTOR.finditer(text := text.removeprefix("1") if text[:2] == "1/" else text))
    if not factors or "".join(factor[0] for factor in factors) != text:
        return None
    base, scale = "", 1.0
    for factor in factors:
        if (unit := _UNITS.get(factor["name"])) is None or bool(base) > bool(factor["operator"]):
            return None
        power = int((factor["power"] or "1").translate(str.maketrans("²³", "23")))
        base += factor["operator"].replace("·", "*") + unit.base + f"^{power}" * (power != 1)
        scale *= unit.scale ** (-power if factor["operator"] == "/" else power)
    return Unit("1" * base.startswith("/") + base, scale)


def split_heading(heading: str) -> tuple[str, str]:
    """Split a heading such as "Freq [GHz]" into its name and unit; the unit is "" if unknown."""
    if match := _HEADING.fullmatch(heading):
        unit = next(group for group in match.groups()[1:] if group is not None).strip()
        if match["name"] and parse_unit(unit):
            return match["name"], unit
    return heading, ""


def get_conversion(source: str, target: str, subject: str) -> tuple[float, float]:
    """Return the scale and offset that convert a value from unit `source` to unit `target`.

    An empty unit is one that was not stated, which is taken to be the other.

    Raises:
        InputError: If the units measure different quantities. The message starts with `subject`.
    """
    if source == target or not source or not target:
        return 1.0, 0.0
    first, second = parse_unit(source), parse_unit(target)
    if first is None or second is None or first.base != second.base:
        raise InputError(f"{subject} is in {source!r}, which cannot be converted to {target!r}.")
    # Rounded, so that millimetres to micrometres is 1000 and not 1000.0000000000001.
    return float(f"{first.scale / second.scale:.15g}"), (
        first.offset - second.offset
    ) / second.scale


def convert_value(value: float, source: str, target: str, subject: str) -> float:
    """Convert `value` as `get_conversion` describes."""
    scale, offset = get_conversion(source, target, subject)
    return value if (scale, offset) == (1, 0) else float(f"{value * scale + offset:.15g}")


def select_common_unit(units: Iterable[str], subject: str) -> str:
    """Return the unit that all of `units` are, or else their SI unit.

    Raises:
        InputError: If they measure different quantities, or only some are stated.
    """
    distinct = list(dict.fromkeys(units))
    parsed = {parse_unit(unit) for unit in distinct}
    if len(distinct) == 1 or (len(parsed) == 1 and None not in parsed):
        return distinct[0]
    bases = {unit and unit.base for unit in parsed}
    if len(bases) > 1 or None in bases:
        names = format_items(unit or "no unit" for unit in distinct)
        raise InputError(f"{subject} mixes {names}. Give every value a unit of the same quantity.")
    return str(bases.pop())


def is_frequency_unit(unit: str) -> bool:
    return (parsed := parse_unit(unit)) is not None and parsed.base == "Hz"
