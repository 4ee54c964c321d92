"""The workarounds for Hydra 1.3. Each says when it can be removed."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

# Read at import, before `raise_hydra_errors` sets the variable.
SHOW_TRACEBACKS = os.environ.get("HYDRA_FULL_ERROR") == "1"


@contextmanager
def skip_argparse_help_check() -> Iterator[None]:
    """Disable argparse's validation of help strings on Python 3.14.

    Hydra passes a `LazyCompletionHelp` object as the help of `--shell-completion`. Python 3.14
    raises on it, whereas 3.13 has no validation and 3.15 converts it to a string first. Remove
    this when the source need not run on 3.14, or the oldest supported Hydra passes a string.
    """
    if sys.version_info[:2] != (3, 14):
        yield
        return
    with patch.object(argparse.ArgumentParser, "_check_help"):
        yield


@contextmanager
def raise_hydra_errors() -> Iterator[None]:
    """Make `hydra.main` raise exceptions, so that the command can print a one-line message.

    By default it prints a traceback and exits, and `HYDRA_FULL_ERROR` is its only switch. Remove
    this when `hydra.main` takes an argument or a handler for errors.
    """
    with patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        yield
