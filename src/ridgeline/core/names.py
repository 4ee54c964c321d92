"""Pairing columns by their names: with a model's, with their noise, and with their gradients."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.units import split_heading


def _normalize(name: str) -> str:
    return " ".join(name.split()).casefold()


def match_columns(columns: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to its column: the same, or else apart from letter case or its unit."""
    matches: dict[str, str] = {}
    for get_key in (str, _normalize, lambda name: _normalize(split_heading(name)[0])):
        taken, candidates = set(matches.values()), dict[str, list[str]]()
        for column in columns:
            if column not in taken:
                candidates.setdefault(get_key(column), []).append(column)
        for name in names:
            if name not in matches and len(candidates.get(get_key(name), ())) == 1:
                matches[name] = candidates.pop(get_key(name))[0]
    return {name: matches[name] for name in names if name in matches}


def _find_mention(
    column: str, names: Sequence[str], end: str = r"(?![^\W_])"
) -> tuple[str, str] | None:
    """Find the longest of `names` that is a word in `column`, the last if several are.

    Returns:
        That name, and the column without it. "da" and "∂a" mention "a", as "sdV" does "V".
    """
    text = split_heading(column)[0]
    for flags in (re.NOFLAG, re.IGNORECASE):
        mentions = [
            (len(stem), match.end(), name, text[: match.start(1)] + " " + text[match.end() :])
            for name in names
            if (stem := split_heading(name)[0]).casefold() in text.casefold()
            for match in re.finditer(
                rf"(?:(?<![^\W_])(?:s?t?d|sigma|err|grad|[δΔσ])?|(?<=[^\W_]d)|(?<=[a-z])(?-i:(?=[A-Z])))"
                rf"({re.escape(stem)}){end}",
                text,
                flags,
            )
        ]
        if mentions:
            return max(mentions)[2:]
    return None


def _strip_affixes(names: Sequence[str]) -> list[str]:
    """Remove the text that all `names` start and end with."""

    def count_common(texts: Iterable[str]) -> int:
        return len([*takewhile(lambda each: len(set(each)) == 1, zip(*texts, strict=False))])

    start = count_common(names)
    end = count_common(name[start:][::-1] for name in names)
    return [name[start : len(name) - end] for name in names]


def match_noise_columns(
    columns: Sequence[str], measured: Sequence[str], outputs: Sequence[str]
) -> list[str]:
    """Return the noise column of each of the `measured` among a model's `outputs`.

    A column goes with the output that it names, as "sd_v1" does "v1". If none names any, they are
    taken in order, and a single one serves all.
    """
    mentions = {column: _find_mention(column, outputs) for column in columns}
    pairs = [(mention[0], column) for column, mention in mentions.items() if mention]
    if (
        not pairs
        and len(columns) > 1
        and set(_strip_affixes(columns)) == set(_strip_affixes(measured))
    ):
        by_stem = dict(zip(_strip_affixes(columns), columns, strict=True))
        return [by_stem[stem] for stem in _strip_affixes(measured)]
    if not pairs and len(columns) in (1, len(measured)):
        return list(columns) * (len(measured) // len(columns))
    named = [name for name, _ in pairs]
    if unmatched := [name for name in measured if named.count(name) != 1]:
        raise InputError(
            f"The noise columns {format_items(columns)} do not give one for each of the measured "
            f"outputs {format_items(unmatched)}. Name each after its output, as in "
            f"sd_{unmatched[0]}."
        )
    return [dict(pairs)[name] for name in measured]


def match_gradient_columns(
    columns: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]
) -> list[str]:
    """Order the gradient columns by output and then by input.

    A column goes with the input and output that it names, as "dLift/dx1" does. What none of the
    columns names is taken in order, one output's gradients after another's.
    """
    if len(columns) != len(inputs) * len(outputs):
        raise InputError(
            f"There are {len(columns)} gradient columns, where {len(inputs)} inputs and "
            f"{len(outputs)} outputs need {len(inputs) * len(outputs)}. Choose them with "
            "data.gradients."
        )
    slots: dict[tuple[str, str], str] = {}
    mentions = [_find_mention(column, inputs) for column in columns]
    if not any(mentions) and len(inputs) > 1:  # "dlift01" goes with "x01"
        by_number = {int(m[0]): name for name in inputs if (m := re.search(r"\d+$", name))}
        numbers = [int(m[0]) if (m := re.search(r"\d+$", column)) else -1 for column in columns]
        if len(by_number) == len(inputs) and set(numbers) == set(by_number):
            mentions = [
                (by_number[k], c.rstrip("0123456789"))
                for k, c in zip(numbers, columns, strict=True)
            ]
    remainders = [
        mention[1] if mention else c for c, mention in zip(columns, mentions, strict=True)
    ]
    owners = [_find_mention(text, outputs, r"(?!(?<=\d)\d|[^\W\d_d])") for text in remainders]
    has_owners = all(owners)
    counts = dict.fromkeys([*inputs, *outputs], 0)
    for position, (column, mention, owner) in enumerate(
        zip(columns, mentions, owners, strict=True)
    ):
        output = owner[0] if owner and has_owners else None
        if mention is None:
            output = output or outputs[position // len(inputs)]
            name = inputs[counts[output] % len(inputs)] if not any(mentions) else ""
            counts[output] += 1
        else:
            name = mention[0]
            output = output or outputs[counts[name] % len(outputs)]
            counts[name] += 1
        slots[output, name] = column
    expected = [(output, name) for output in outputs for name in inputs]
    if missing := [
        f"d{output}/d{name}" for output, name in expected if (output, name) not in slots
    ]:
        raise InputError(
            f"The gradient columns {format_items(columns)} name some inputs, but none is "
            f"{format_items(missing)}. Name every column after its output and input."
        )
    return [slots[pair] for pair in expected]
