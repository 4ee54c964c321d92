"""Time one launch alone, and one launch on each core at once, with the default threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

PYTHON_FIT = (
    "import pandas as pd, ridgeline as rl; runs = pd.read_csv('runs.csv');"
    "rl.SubspaceGP().fit(runs.drop(columns='y'), runs.y)"
)


def time_processes(command, count, directory):
    environment = {key: value for key, value in os.environ.items() if "_NUM_THREADS" not in key}
    options = {"cwd": directory, "env": environment, "stdout": subprocess.DEVNULL}
    start = time.perf_counter()
    processes = [
        subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) for _ in range(count)
    ]
    if {process.wait() for process in processes} != {0}:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[200, 1200, 2500])
    core_count = os.process_cpu_count()
    fit = [Path(sys.executable).with_name("ridgeline"), "task=fit", "data.path=runs.csv"]
    commands = {"command": [*fit, "data.outputs=y"], "Python": [sys.executable, "-c", PYTHON_FIT]}
    for run_count in parser.parse_args().runs:
        x = np.random.default_rng(0).normal(size=(run_count, 20))
        runs = pd.DataFrame(x).add_prefix("x").assign(y=np.sin(x[:, :5].sum(1) / 2) + x[:, 5] ** 2)
        with tempfile.TemporaryDirectory() as directory:
            runs.to_csv(Path(directory, "runs.csv"), index=False)
            for name, command in commands.items():
                alone, together = (time_processes(command, n, directory) for n in (1, core_count))
                print(
                    f"{run_count} runs, {name}: alone {alone:.1f} s, {core_count} at once "
                    f"{together:.1f} s, ratio {together / alone:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
