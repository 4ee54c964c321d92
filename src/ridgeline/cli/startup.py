"""The command's entry point, which imports only what its task uses."""

import gc
import os
import sys
from importlib import import_module


def _should_import_lazily(importer: str | None, name: str, fromlist: object) -> bool:
    owner, package = (importer or "").partition(".")[0], name.partition(".")[0]
    if owner == "ridgeline":
        # geoopt must load under its patch, and launchers pickle main's globals.
        return package != "geoopt" and importer != "ridgeline.cli.main"
    return owner in ("geoopt", "sklearn") and package == "scipy"


def command() -> None:
    """Enable lazy imports for this package, and run the command."""
    # Idle OpenMP threads then sleep instead of spinning, which frees cores for other processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    sys.set_lazy_imports_filter(_should_import_lazily)
    sys.set_lazy_imports("all")
    try:
        import_module("ridgeline.cli.main").main()
    finally:
        # Skip the collection of torch's objects at exit: a fifth of a small task's CPU time.
        gc.freeze()
