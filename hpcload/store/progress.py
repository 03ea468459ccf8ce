"""Heartbeats from long work on one file or folder, so that the watchdog does not call it a hang."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Protocol


class Listener(Protocol):
    """Counts heartbeats, as a channel does.

    Threads that read increment `beats` with no lock. The watchdog only looks for a change.
    """

    beats: int


_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("beats", default=None)
_compressed_place = contextvars.ContextVar("compressed place", default=0)


@contextlib.contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Count the progress that this thread makes within a block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def beat() -> None:
    """Note that some more has been read."""
    listener = _listener.get()
    if listener is not None:
        listener.beats += 1


def note_compressed_place(place: int) -> None:
    """Note how far this thread has read in a compressed file."""
    _compressed_place.set(place)
    beat()


def compressed_place() -> int:
    """Return what this thread noted last."""
    return _compressed_place.get()
