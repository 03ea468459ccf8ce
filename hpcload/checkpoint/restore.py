"""Claim a run's directory, and find the newest checkpoint that is whole."""

import fcntl
import os
import shutil
import socket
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
_locks: weakref.WeakSet[TextIO] = weakref.WeakSet()


def _close_locks() -> None:
    """A forked child, such as a DataLoader's worker, would hold the lock as long as it lives."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


def claim(directory: Path) -> TextIO:
    """Lock the directory until the returned file is closed or this process ends."""
    try:
        (directory / FOLDER).mkdir(parents=True, exist_ok=True)
        lock = (directory / "lock").open("a+")
    except OSError as error:
        raise CheckpointError(f"{directory} cannot hold a run: {error}.") from error
    deadline = time.monotonic() + _DYING
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() < deadline:
                time.sleep(0.05)
                continue
            with lock:
                lock.seek(0)
                raise CheckpointError(
                    f"{directory} is in use by a live job ({lock.read()}). Give each job a "
                    "directory of its own."
                ) from None
        except OSError as error:
            text = f"{directory} cannot be locked ({error}), so a second job would go unnoticed."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        break
    lock.truncate(0)
    lock.write(f"process {os.getpid()} on {socket.gethostname()}")
    lock.flush()
    _locks.add(lock)
    for leftover in (directory / FOLDER).glob(f"*{PARTIAL}"):
        shutil.rmtree(leftover)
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
