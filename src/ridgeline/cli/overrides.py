"""Overrides that Hydra's grammar cannot read: the quoting that makes them readable."""

import re

from omegaconf import DictConfig

from ridgeline.core.errors import InputError

_MAPPING_SETTINGS = "above", "below", "steps", "noise"


def _split_items(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _unquote(text: str) -> str:
    return text[1:-1] if re.fullmatch(r"""(['"]).*\1""", text) else text


def _quote(text: str) -> str:
    is_number = re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", text)
    return text if is_number else "'" + _unquote(text).replace("'", "\\'") + "'"


def suggest_quoting(override: str, *, is_multirun: bool) -> str:
    """Rewrite an override so that it can be pasted into a POSIX shell, and Hydra can read it."""
    key, _, text = override.partition("=")
    values = [
        f"[{','.join(map(_quote, _split_items(value[1:-1])))}]"
        if re.fullmatch(r"\[.*\]", value)
        else _quote(value)
        for value in (_split_items(text) if is_multirun else [text])
    ]
    return '"' + re.sub(r'(["$`])', r"\\\1", f"{key}={','.join(values)}") + '"'


def parse_quoted_mappings(config: DictConfig) -> None:
    """Read settings such as "{Δp: 3}". Hydra takes no quoted keys, so the whole is quoted."""
    for key in _MAPPING_SETTINGS:
        if isinstance(text := config.get(key), str) and re.fullmatch(r"\{.*\}", text):
            pairs = (item.rpartition(":") for item in _split_items(text[1:-1]))
            try:
                mapping = {_unquote(name.strip()): float(value) for name, _, value in pairs}
            except ValueError:
                raise InputError(f"{key} is {text!r}; give {{NAME: number, ...}}.") from None
            config[key] = mapping
