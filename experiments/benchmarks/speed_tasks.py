"""Each task as a process of its own, from launch to exit."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from speed_cases import runs, scalar, write_sweep

COMMAND = str(Path(sys.executable).with_name("ridgeline"))
# A child's peak memory starts at its parent's, so a small process stands between them.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)"""


def measured(folder, command, repeats=1):
    environment, times = os.environ | {"RIDGELINE_CACHE": str(folder / "cache")}, []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", METER, *command],
            cwd=folder,
            env=environment,
            capture_output=True,
        )
        times.append(time.perf_counter() - start)
        if done.returncode:
            sys.exit(done.stderr.decode())
    return min(times), float(done.stdout)


def write_files(folder, large):
    count, inputs = (3000, 50) if large else (60, 5)
    (x, y), names = runs(count, inputs), [f"x{k}" for k in range(inputs)]
    pd.DataFrame(x, columns=names).assign(y=y).to_csv(folder / "runs.csv", index=False)
    seen = 30 if large else 6
    at = np.c_[np.full(seen, 0.3), runs(seen, inputs - 1, 1)[0]]
    measurements = pd.DataFrame(at, columns=names).assign(y=scalar(at)[0])
    measurements.drop(columns="x0").to_csv(folder / "measured.csv", index=False)
    hz = np.linspace(9e9, 11e9, 1001 if large else 101)
    write_sweep(folder / "sweep", runs(300 if large else 30, 6)[0], hz)
    (folder / "inputs.csv").write_text("name,low,high\n*,-1,1\n")
    (folder / "mask.csv").write_text("quantity,start,stop,minimum\nS21_db,9.9e9,10.1e9,-2\n")
    return count, inputs


def tasks(folder, large):
    """Each one's name, seconds and peak GiB."""
    count, inputs = write_files(folder, large)
    model, table = "model_path=fit", "data.path=runs.csv"
    launches = {
        "`fit`": f"fit {table} data.outputs=y out=fit",
        "`predict`": f"predict {model} {table}",
        "`propagate`": f"propagate {model} inputs=inputs.csv",
        "`sensitivity`": f"sensitivity {model}",
        "`calibrate`": f"calibrate {model} data.path=measured.csv inputs=inputs.csv",
        "`optimize`": f"optimize {model} minimize=y",
        "`suggest`": f"suggest {model}",
        "`design`": f"design {model} inputs=inputs.csv count={count}",
        "`simulate`": f"simulate simulator=quadratic simulator.input_dim={inputs} {table} "
        "data.inputs=x*",
        "`fit`, spectra": "fit data.path=sweep out=spectra",
        "`predict`, spectra": "predict model_path=spectra data.path=sweep/designs.csv",
        "`propagate`, a yield": "propagate model_path=spectra inputs=inputs.csv "
        "specification=mask.csv",
        "`vector_fit`": "vector_fit data.path=sweep/run0.s2p",
        "`gather`": "gather sweep_path=.",
    }
    if not large:
        yield "The list of tasks", *measured(folder, [COMMAND], 5)
        imports = [sys.executable, "-c", "import torch, gpytorch"]
        yield "`import torch, gpytorch` alone", *measured(folder, imports, 5)
    for name, launch in launches.items():
        repeats = 5 if name == "`predict`" and not large else 1
        yield name, *measured(folder, [COMMAND, *shlex.split(f"task={launch}")], repeats)
