import sys

import pytest

from ridgeline.cli.main import main


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Run the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, tracking="disabled"):
        monkeypatch.setattr(sys, "argv", ["ridgeline", *arguments, f"tracking={tracking}"])
        main()

    return run
