"""Make or update .venv in the checkout. It does nothing when the dependencies are unchanged."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def ensure() -> None:
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp, wanted = HOME / "installed.sha256", hashlib.sha256(recipe).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Installing into .venv; the first time takes a few minutes.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(HOME, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "-c", "constraints.txt", "-e", ".[dev]"]
    if subprocess.call([PYTHON, *install], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


if __name__ == "__main__":
    ensure()
