"""Write docs/reference.md from the public names and conf/: python scripts/reference.py."""

import inspect
import re
from pathlib import Path

import ridgeline as rl

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"


def entry(name, thing):
    """Its name, with its parameters if it is called, and its whole docstring."""
    result = inspect.isclass(thing) and not {"fit", "forward", "__call__"} & {*dir(thing)}
    call = ""
    if callable(thing) and not (result and name not in ("Inputs", "Specification")):
        given = inspect.signature(thing).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
        call = str(inspect.Signature(bare))
    text = inspect.cleandoc(thing.__doc__ or "")
    # Google-style sections become Markdown lists.
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises|Yields):\n", r"\1:\n\n", text)
    text = re.sub(r"(?m)^ {4}([\w, *]+): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^ {4}(?! )", "", text).replace("\n" + 8 * " ", "\n  ")
    return f"`{name}{call}`", "" if text.startswith(f"{name}(") else text


def members(kind):
    for name, thing in vars(kind).items():
        usable = inspect.isfunction(thing) or isinstance(thing, property)
        if usable and not name.startswith("_") and name not in ("forward", "get_params"):
            call, text = entry(name, thing)
            yield f"- {call}" + (": " + " ".join(text.split("\n\n")[0].split()) if text else "")


def python():
    bases = rl.SubspaceGP.__bases__
    for name, thing in {n: getattr(rl, n) for n in rl.__all__}.items() | {
        (b.__name__, b) for b in bases
    }:
        call, text = entry(name, thing)
        lines = list(members(thing)) if inspect.isclass(thing) else []
        parents = getattr(thing, "__mro__", ())[1:]
        if known := [b.__name__ for b in parents if b.__name__ in rl.__all__ or b in bases]:
            lines.append(f"- And what [{known[0]}](#{known[0].lower()}) has.")
        parts = [f"### {name}", call * ("(" in call), text, "\n".join(lines)]
        yield "\n\n".join(filter(None, parts))


def settings():
    for group in ("task", "data", "model", "simulator", "tracking"):
        for file in sorted((ROOT / "conf" / group).glob("*.yaml")):
            lines = file.read_text("utf-8").strip().splitlines()
            if group == "task":  # without what only says how to run it
                lines = [lines[1], *lines[lines.index("") + 1 :]]
            yield f"### `{group}={file.stem}`\n\n```yaml\n" + "\n".join(lines) + "\n```"


def page():
    head = "# Reference\n\n`scripts/reference.py` writes this page from the code and `conf/`."
    keys = (
        "## Settings\n\nA task's keys stand alone, and the others follow their group, as in "
        "`data.path=runs.csv`.\n[The command](command.md) has those that all tasks share."
    )
    return (
        "\n\n".join([head, keys, *settings(), "## Python", *sorted(python(), key=str.lower)]) + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
