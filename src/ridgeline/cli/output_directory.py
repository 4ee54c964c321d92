"""A run's output directory: written in a staging directory, and published by renaming.

Beside `out`, a hidden work directory holds the staged files and the checkpoints, and a lock keeps
other launches away. A manifest in `out` records each task's files with their digests, which is how
`overwrite=true` tells earlier results from what the user added or edited.
"""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NotRequired, TypedDict

import filelock

from ridgeline.core.errors import InputError, format_items
from ridgeline.core.files import compute_digest, write_atomically

MANIFEST_NAME, COMPLETION_MARKER, MODEL_NAME = (
    ".ridgeline.json",
    "metrics.json",
    "model.safetensors",
)
_TEMPLATES = ("tables/inputs.csv",)  # written to be edited, so an edited one keeps its name

type Objective = float | list[float] | None


class Publication(TypedDict):
    """One launch's entry in the manifest: its files and its input files, each with its digest."""

    id: str
    files: dict[str, str]
    inputs: dict[str, str]
    uses_model: bool  # the one in the same directory
    return_value: NotRequired[Objective]  # present only if the task's function returned


class _Plan(TypedDict):
    """The removals and renames that precede publication. It is journalled and idempotent."""

    remove: list[str]
    rename: list[tuple[str, str]]


def read_manifest(directory: Path) -> dict[str, Publication]:
    """Read the publications in `directory`, by task."""
    path = directory / MANIFEST_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode())


def _list_files(directory: Path) -> Iterator[str]:
    for parent, _, names in directory.walk():  # a link to a directory is among the names
        yield from ((parent / name).relative_to(directory).as_posix() for name in names)


def _find_unedited_files(directory: Path, publication: Publication) -> set[str]:
    return {
        name
        for name, digest in publication["files"].items()
        if (path := directory / name).is_file() or path.is_symlink()
        if path.parent.resolve().is_relative_to(directory) and compute_digest(path) == digest
    }


def _remove_files(directory: Path, names: Collection[str]) -> None:
    """Remove the files, the completion marker first, and the directories that they leave empty."""
    for name in sorted(names, key=COMPLETION_MARKER.__ne__):
        (directory / name).unlink(missing_ok=True)
    parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            (directory / parent).rmdir()


def remove_results(directory: Path) -> None:
    """Remove every published file that was not edited, and the directory if that empties it."""
    directory = directory.resolve()
    for publication in read_manifest(directory).values():
        _remove_files(directory, _find_unedited_files(directory, publication))
    (directory / MANIFEST_NAME).unlink()
    with suppress(OSError):
        directory.rmdir()


def _get_work_directory(directory: Path) -> Path:
    """Return a path on the same file system: beside `directory` where possible, or else in it."""
    if directory.is_mount() or not os.access(directory.parent, os.W_OK):
        return directory / ".ridgeline"
    return directory.with_name(f".{directory.name}.ridgeline")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`. The system releases it if the process is killed.

    Raises:
        InputError: If another launch holds it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = Path(f"{_get_work_directory(directory.resolve())}.lock")
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another launch is writing to {directory}. Choose another out=."
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release instead
                path.unlink()


class OutputDirectory:
    """The results of one launch. Open it with `open_output_directory`.

    Attributes:
        path: Where the results appear, as the user named it.
        staging: Where to write them until `publish`.
        scratch: A directory for other files, which is removed at the end.
        checkpoints: A directory that outlives a failure or a kill, until the results are published.
    """

    def __init__(
        self, path: Path, task: str, input_files: dict[Path, str], overwrite: bool
    ) -> None:
        self.path, self._target, self._task = path, path.resolve(), task
        self._input_files, self._overwrite = input_files, overwrite
        self._work = _get_work_directory(self._target)
        self.staging, self.scratch = self._work / "staging", self._work / "scratch"
        self.checkpoints, self._journal = self._work / "checkpoints", self._work / "journal.json"
        self.is_published = False
        self._has_returned = False
        self._return_value: Objective = None

    def prepare(self, products: Sequence[str]) -> None:
        """Finish a publication that a kill interrupted, and make an empty staging directory."""
        if self._journal.exists():
            self._move_files(json.loads(self._journal.read_bytes()))
        self.clean_up()
        present = [name for name in products if (self._target / name).exists()]
        if present and not self._overwrite:
            raise InputError(
                f"{self.path} already holds {format_items(present, 3)}. Choose another out=, or "
                "add overwrite=true."
            )
        self._work.mkdir(mode=0o700, exist_ok=True)
        self.scratch.mkdir()
        self.staging.mkdir()
        shutil.copystat(self._target, self.staging)  # it may take the target's place

    def clean_up(self) -> None:
        """Remove the temporary directories, and the checkpoints after a publication."""
        if self._journal.exists():  # the next launch needs the staged files
            return
        for directory in (self.staging, self.scratch, *[self.checkpoints] * self.is_published):
            shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):
            self._work.rmdir()

    def publish(self) -> list[str]:
        """Move the staged files into place, and return notes on the user's files that were kept."""
        manifest = read_manifest(self._target)
        plan, notes = self._plan_replacement(manifest)
        earlier = manifest.get(self._task, {"files": {}})["files"]
        files = {name: compute_digest(self.staging / name) for name in _list_files(self.staging)}
        manifest[self._task] = Publication(
            id=uuid.uuid4().hex,
            files=earlier | files,
            inputs={str(path): digest for path, digest in self._input_files.items()},
            uses_model=self._target / MODEL_NAME in map(Path.resolve, self._input_files),
        )
        if self._has_returned:
            manifest[self._task]["return_value"] = self._return_value
        _write_json(self.staging / MANIFEST_NAME, manifest)
        _write_json(self._journal, plan)
        try:
            self._swap_directories(plan)
        finally:
            self._move_files(plan)
        self.is_published = True
        return notes

    def record_return_value(self, value: Objective) -> None:
        """Store the task's return value in the manifest, for a sweep that later skips this job."""
        self._has_returned, self._return_value = True, value
        if self.is_published:
            manifest = read_manifest(self._target)
            manifest[self._task]["return_value"] = value
            _write_json(self._target / MANIFEST_NAME, manifest)

    def append(self, directory: Path) -> None:
        """Add a directory from `scratch` to the published results, under its own name."""
        manifest = read_manifest(self._target)
        manifest[self._task]["files"] |= {
            f"{directory.name}/{name}": compute_digest(directory / name)
            for name in _list_files(directory)
        }
        _write_json(self._target / MANIFEST_NAME, manifest)
        (self._target / directory.name).mkdir(exist_ok=True)
        for entry in directory.iterdir():
            entry.replace(self._target / directory.name / entry.name)

    def _plan_replacement(self, manifest: dict[str, Publication]) -> tuple[_Plan, list[str]]:
        """Plan which files to remove or rename, and drop them from `manifest`."""
        staged, remove = set(_list_files(self.staging)), set[str]()
        tasks = [
            t for t, each in manifest.items() if t == self._task or staged & set(each["files"])
        ]
        inputs = {path.resolve() for path in self._input_files}

        def replace_results(task: str) -> None:
            files = manifest[task]["files"]
            unedited = _find_unedited_files(self._target, manifest[task])
            needed = {name for name in unedited - staged if self._target / name in inputs}
            remove.update(unedited - needed)
            manifest[task]["files"] = {name: files[name] for name in needed}

        for task in tasks * self._overwrite:
            replace_results(task)
        for task in [t for t, each in manifest.items() if each["uses_model"] and t not in tasks]:
            if MODEL_NAME in remove:
                replace_results(task)

        plan, notes = _Plan(remove=sorted(remove), rename=[]), []
        parents = {str(parent) for name in staged for parent in PurePosixPath(name).parents[:-1]}
        blocked = {name for name in parents if not (self._target / name).is_dir()}
        for name in sorted((staged - remove) | blocked):
            if not os.path.lexists(path := self._target / name):
                continue
            if name in _TEMPLATES:
                new_name = self._find_free_name(name, "new", remove)
                (self.staging / name).rename(self.staging / new_name)
                notes.append(f"Your {name} was kept; this run's is {new_name}.")
            else:
                plan["rename"].append(
                    (name, new_name := self._find_free_name(name, "kept", remove))
                )
                notes.append(
                    f"{path.name} was not an unedited result, so it was kept as {new_name}."
                )
        return plan, notes

    def _find_free_name(self, name: str, tag: str, removed: Collection[str]) -> str:
        path = PurePosixPath(name)
        names = (str(path.with_stem(f"{path.stem}.{tag}{k if k > 1 else ''}")) for k in count(1))
        return next(n for n in names if n in removed or not os.path.lexists(self._target / n))

    def _swap_directories(self, plan: _Plan) -> None:
        """Rename the staging directory itself, if the target holds nothing that must stay."""
        replaced = {MANIFEST_NAME, *plan["remove"]}
        parents = {str(parent) for name in replaced for parent in PurePosixPath(name).parents}
        entries = (path.relative_to(self._target).as_posix() for path in self._target.rglob("*"))
        if (
            all(name in replaced or name in parents for name in entries)
            and self._target != Path.cwd().resolve()
        ):
            with suppress(OSError):  # Windows refuses while a program has one of its files open
                self._target.rename(self.scratch / "previous")
                self.staging.rename(self._target)

    def _move_files(self, plan: _Plan) -> None:
        """Remove the old results before any new one appears, and add the completion marker last."""
        if self.staging.exists():
            _remove_files(self._target, plan["remove"])
            for name, new_name in plan["rename"]:
                with suppress(FileNotFoundError):
                    (self._target / name).rename(self._target / new_name)
            _write_json(self._journal, _Plan(remove=[], rename=[]))
            names = sorted(
                _list_files(self.staging),
                key=lambda n: (n == COMPLETION_MARKER, n != MANIFEST_NAME),
            )
            for name in names:
                (self._target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.staging / name, self._target / name)
        self._journal.unlink()


@contextmanager
def open_output_directory(
    path: Path, task: str, products: Sequence[str], input_files: dict[Path, str], *, overwrite: bool
) -> Iterator[OutputDirectory]:
    """Lock `path` and stage a launch's results. Unless they are published, it stays as it was.

    Args:
        path: The output directory.
        task: The task's name. Different tasks may share a directory if their files differ.
        products: The files and directories that the task writes.
        input_files: The files that it reads, which are never removed, with their digests.
        overwrite: Whether earlier results may be replaced.
    """
    with lock_directory(path):
        directory = OutputDirectory(path, task, input_files, overwrite)
        try:
            directory.prepare(products)
            yield directory
        finally:
            directory.clean_up()
