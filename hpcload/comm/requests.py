"""Keep requests alive until they complete.

A request holds its buffer. If an exception dropped one that is under way, MPI would go on to use
memory that has been given to something else.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from hpcload.comm.mpi import MPI
from hpcload.kernels.mailboxes import until
from hpcload.kernels.schedule import until_moved
from hpcload.kernels.sync_point import SyncPoint

_held: list[MPI.Request] = []
_lock, _sweep_at = threading.Lock(), 64


def held(request: MPI.Request) -> MPI.Request:
    """Return `request`, which now lives until a test or a wait completes it, or else for ever."""
    global _sweep_at
    with _lock:
        if len(_held) >= _sweep_at:
            _held[:] = filter(None, _held)
            _sweep_at = 2 * len(_held) + 64
        _held.append(request)
    return request


def wait(channel: SyncPoint, done: Callable[[], object], *, moving: bool = False) -> None:
    """Wait for messages. If that is interrupted, they must not reach a later call instead.

    `moving` says that they are on their way, and so worth keeping the core for.
    """
    try:
        with channel:
            (until_moved if moving else until)(done)
    except BaseException:
        channel.interrupt()  # even a lone rank, whose server would answer late
        raise
