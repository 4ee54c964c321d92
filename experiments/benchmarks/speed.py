"""Time every public function and task, small and large, and write the tables in docs/speed.md."""

import argparse
import re
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd
from speed_functions import functions
from speed_tasks import tasks

PAGE = Path(__file__).parents[2] / "docs" / "speed.md"


def seconds(function):
    """The least of up to five calls, as many as fit in two seconds."""
    times = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def figure(value):
    return f"{float(f'{value:.2g}'):g}"


def function_rows(folder, size):
    for name, ours, peer, theirs in functions(folder, size == "large"):
        own = seconds(ours)
        ratio = figure(seconds(theirs) / own) if peer else ""
        yield name, {"Peer": peer, f"{size}, s": figure(own), f"{size}, speed-up": ratio}


def task_rows(folder, size):
    for name, own, memory in tasks(folder, size == "large"):
        yield name, {f"{size}, s": f"{own:.1f}", f"{size}, GiB": f"{memory:.2f}"}


def markdown(rows):
    table = pd.DataFrame.from_dict(rows, orient="index").fillna("").reset_index(names="")
    lines = [list(table), ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main():
    parts = {"tasks": task_rows, "functions": function_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        rows = {}
        for size in ("small", "large"):
            with tempfile.TemporaryDirectory() as folder:
                for name, cells in parts[part](Path(folder), size):
                    print(name, cells, flush=True)
                    rows.setdefault(name, {}).update(cells)
        marked = re.compile(rf"(?<=<!-- {part} -->\n).*?(?=<!-- end -->)", re.S)
        PAGE.write_text(marked.sub(markdown(rows), PAGE.read_text("utf-8"), count=1), "utf-8")


if __name__ == "__main__":
    main()
