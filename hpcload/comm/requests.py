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
_lock = threading.Lock()
_sweep_at = 64


def held(request: MPI.Request) -> MPI.Request:
    """Keep `request` alive until a test or a wait completes it, and return it. Thread-safe."""
    global _sweep_at
    with _lock:
        if len(_held) >= _sweep_at:
            _held[:] = filter(None, _held)
            _sweep_at = 2 * len(_held) + 64
        _held.append(request)
    return request


def wait(channel: SyncPoint, done: Callable[[], object], *, moving: bool = False) -> None:
    """Poll `done` until it is true. An interruption breaks the channel, so no later call is misled.

    `moving` says that the messages are already in flight, so the wait is slow to sleep.
    """
    try:
        with channel:
            if moving:
                until_moved(done)
            else:
                until(done)
    except BaseException:
        channel.interrupt()  # even a lone rank, whose server would answer late
        raise
