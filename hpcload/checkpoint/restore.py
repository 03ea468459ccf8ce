"""Claim a run's directory, and find the newest checkpoint that is whole."""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import time
import warnings
import weakref
from pathlib import Path
from typing import TextIO

from hpcload.checkpoint.format import FINAL, FOLDER, Checkpoint, DamageError, newest_first
from hpcload.checkpoint.retention import PARTIAL
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import CheckpointError

WHAT = "entering a Run"
_DYING = 2.0  # seconds that a killed job's processes may take to go
# A record lock, since `flock` holds only within a node on GPFS. It is the open file's and not the
# process's, so a second Run in this process is refused too.
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_locks: weakref.WeakSet[TextIO] = weakref.WeakSet()


def _close_locks() -> None:
    """A forked child, such as a DataLoader's worker, would hold the lock as long as it lives."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


def _lock(lock: TextIO, directory: Path) -> None:
    deadline = time.monotonic() + _DYING
    while True:
        try:
            fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            if time.monotonic() < deadline:
                time.sleep(0.05)
                continue
            lock.seek(0)
            raise CheckpointError(
                f"{directory} is in use by a live job ({lock.read()}). Give each job a "
                "directory of its own."
            ) from None
        except OSError as error:
            text = f"{directory} cannot be locked ({error}), so a second job would go unnoticed."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return


def claim(directory: Path) -> TextIO:
    """Lock the directory until the returned file is closed or this process ends."""
    try:
        with contextlib.ExitStack() as on_failure:
            (directory / FOLDER).mkdir(parents=True, exist_ok=True)
            _lock(lock := on_failure.enter_context((directory / "lock").open("a+")), directory)
            for leftover in (directory / FOLDER).glob(f"*{PARTIAL}"):  # may be what fills the disk
                shutil.rmtree(leftover)
            lock.truncate(0)
            lock.write(f"process {os.getpid()} on {socket.gethostname()}")
            lock.flush()
            on_failure.pop_all()
    except OSError as error:
        raise CheckpointError(f"{directory} cannot hold a run: {error}.") from error
    _locks.add(lock)
    return lock


def _open(path: Path) -> Checkpoint | str:
    try:
        return Checkpoint(path)
    except DamageError as error:
        return str(error)


def _damage(channel: Channel, found: Checkpoint) -> str:
    """Have the ranks share the checking of the parts. Return what is wrong, if anything."""
    problem = ""
    with channel.together(WHAT):
        try:
            found.verify(list(found.manifest["parts"])[channel.rank :: channel.size])
        except DamageError as error:
            problem = str(error)
    return channel.merge(WHAT, problem, max)


def newest_whole(
    channel: Channel, directory: Path, final: Path | None
) -> tuple[Checkpoint | None, list[Path]]:
    """Return the checkpoint to resume from, and the damaged ones after it. Collective."""
    paths, problems = channel.share(WHAT, lambda: newest_first(directory)), []
    paths = [path for path in paths if path.suffix != FINAL or path == final]
    for path in paths:
        found = channel.share(WHAT, lambda: _open(path))  # noqa: B023 - called at once
        problem = found if isinstance(found, str) else _damage(channel, found)
        if isinstance(found, str) or problem:
            problems.append(problem)
            continue
        if problems and channel.rank == 0:
            text = f"{' '.join(problems)} Resuming from {path.name} instead."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return found, paths[: len(problems)]
    if problems:
        raise shared_by_all(
            CheckpointError(
                f"No checkpoint is whole. {' '.join(problems)} To start afresh, move "
                f"{directory} away."
            )
        )
    return None, []
