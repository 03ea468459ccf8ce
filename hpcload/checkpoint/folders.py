"""Where a run's checkpoints lie, and how their folders are named. Needs no MPI.

A checkpoint's folder holds the state as first written. It may also hold a *completion*: a whole
checkpoint of a later state at the same step, in a folder of its own.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from hpcload.errors import CheckpointError

FOLDER = "checkpoints"
MANIFEST = "manifest.json"
CONFIRMED = "resumable"  # an empty file, beside a manifest that says otherwise
PARTIAL = ".partial"  # ends the name of what is being written or removed
_NAME = re.compile(r"(\d+)-step-\d+(\.final)?")  # version 2 had that suffix
_COMPLETION = re.compile(r"completion-(\d+)")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the file system's errors into a `CheckpointError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror or error}. Try again, since that may pass. "
            "If it does not, move that checkpoint away to use the one before."
        ) from error


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    """Return the entries whose names begin with `pattern`, the highest number first."""
    names = []
    with reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(folder)  # `glob` would take an unreadable folder for an empty one
    matches = filter(None, map(pattern.match, names))
    return sorted(((int(each[1]), folder / each.string) for each in matches), reverse=True)


def _published(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for _, path in _numbered(folder, pattern) if pattern.fullmatch(path.name)]


def _last_number(folder: Path, pattern: re.Pattern[str]) -> int:
    return max((number for number, _ in _numbered(folder, pattern)), default=0)


def name_of(serial: int, step: int) -> str:
    """Return a folder's name. The serial number lets a step be saved twice."""
    return f"{serial:06d}-step-{step}"


def last_serial(directory: Path) -> int:
    """Return the highest serial number in a run, also of damaged and half-removed folders."""
    return _last_number(directory / FOLDER, _NAME)


def newest_first(directory: Path) -> list[Path]:
    """Return the folders of a run's published checkpoints."""
    return _published(directory / FOLDER, _NAME)


def completions(folder: Path) -> list[Path]:
    """Return a checkpoint's completions, newest first. Only a kill leaves more than one."""
    return _published(folder, _COMPLETION)


def next_completion(folder: Path) -> Path:
    """Return where a checkpoint's next completion goes."""
    return folder / f"completion-{_last_number(folder, _COMPLETION) + 1}"


def states(folder: Path) -> list[Path]:
    """Return the states that a checkpoint's folder holds, the latest first."""
    return [*completions(folder), folder]


def folder_of(path: Path) -> Path:
    """Return the checkpoint's folder, given that or a completion in it."""
    if _COMPLETION.fullmatch(path.name):
        return path.parent
    return path


def partial_of(path: Path) -> Path:
    """Return where a state lies while it is written or removed: never inside a checkpoint."""
    folder = folder_of(path)
    if folder == path:
        return folder.with_name(folder.name + PARTIAL)
    return folder.with_name(f"{folder.name}.{path.name}{PARTIAL}")


def is_checkpoint(path: Path) -> bool:
    """Tell whether `path` is a checkpoint, under any name. Other tools write manifests too."""
    if not os.path.isfile(path / MANIFEST):
        return False
    return bool(_NAME.fullmatch(path.name)) or any(path.glob("part-[0-9]*.safetensors"))


def discard(path: Path) -> None:
    """Rename a state for `sweep`, so that a kill leaves no half checkpoint under a good name."""
    with contextlib.suppress(OSError):  # the next pruning tries again
        path.rename(partial_of(path))


def sweep(directory: Path) -> None:
    """Remove what is half written or discarded. Call it only while nothing is being written.

    What will not go stays for the next call: NFS keeps a file for as long as a reader has it open.
    """
    with contextlib.suppress(OSError):
        for leftover in (directory / FOLDER).glob(f"*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)
