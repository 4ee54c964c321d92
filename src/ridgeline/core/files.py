"""Atomic file writes, and detection of changes to a file's content."""

import hashlib
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it, so a failure leaves `path` as it was."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def compute_digest(path: Path) -> str:
    """Compute the SHA-256 digest of a file's content; a link to no file stands for its target."""
    if path.is_symlink() and not path.is_file():
        return f"link:{path.readlink()}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
