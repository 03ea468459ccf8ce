"""The private side of a world: its channels, and what must be freed when all ranks have left."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpcload.comm.abort import abort
from hpcload.comm.allreduce import Allreducer
from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.comm.topology import Topology
from hpcload.comm.watchdog import Watchdog

T = TypeVar("T")

_FAILED_EXIT_WAIT = 5.0
_FOLLOW_WAIT = 3.0  # seconds in which ranks that are left waiting can say where, or end too
_open: list[Context] = []


class Origin(NamedTuple):
    """The world that a part was split from, and the color of each of its ranks."""

    parent: Context
    colors: list[int]


class Context:
    """The state behind a `World` that other layers use, through `context_of`. Collective to make.

    `root` is the world that `init` made, and `parts` are the open ones split from this one.
    `began` is when `init` was called, on the monotonic clock. For the main thread.
    """

    def __init__(self, comm: MPI.Intracomm, timeout: float, origin: Origin | None = None) -> None:
        _close_all_at_exit()
        self.origin = origin
        self.root: Context = self
        self.parts: list[Context] = []
        topology = Topology(comm)
        if origin is not None:
            topology.place_within(origin.parent.channel.topology, origin.colors)
        self.channel: Channel = Channel(comm, topology)
        self.allreducer = Allreducer(self.channel)
        self.watchdog = Watchdog(self.channel, timeout)
        self.began = time.monotonic()
        self.exit_code = 1
        self._closers: dict[Callable[[], None], weakref.ref[Any] | None] = {}
        self._attributes: dict[type, Any] = {}
        if origin is not None:
            self.root = origin.parent.root
            self.began = self.root.began
            self.watchdog.join(origin.parent.watchdog)
            origin.parent.parts.append(self)
        _open.append(self)

    def family(self) -> list[Context]:
        """Return this world and its open parts at any depth, each before its own parts."""
        return [self, *(each for part in self.parts for each in part.family())]

    def colors_within(self, whole: Context) -> tuple[int, ...]:
        """Return the colors of the splits that lead from `whole` to this part."""
        if self is whole or self.origin is None:
            return ()
        parent, colors = self.origin
        return *parent.colors_within(whole), colors[parent.channel.rank]

    def attribute(self, kind: type[T]) -> T:
        """Return this world's one instance of `kind`, made on first use, like an MPI attribute."""
        if kind not in self._attributes:
            self._attributes.setdefault(kind, kind())
        found: T = self._attributes[kind]
        return found

    def side_channel(self) -> Channel:
        """Return a channel for a background thread. Collective."""
        channel = Channel(self.channel.comm, self.channel.topology, background=True)
        self.watchdog.watch(channel)
        return channel

    def on_close(self, close: Callable[[], None], owner: object = None) -> None:
        """Register a collective `close`, to be called on the main thread when the world closes.

        With an `owner`, `close_dropped` calls it sooner, once that is garbage on every rank.
        """
        if owner is None:
            self._closers[close] = None
        else:
            self._closers[close] = weakref.ref(owner)

    def forget(self, close: Callable[[], None]) -> None:
        """Undo `on_close`."""
        self._closers.pop(close, None)

    def close_dropped(self) -> None:
        """Close what has lost its owner on every rank. Collective, as a finaliser could not be."""
        owners = {close: owner for close, owner in self._closers.items() if owner}
        if not owners:
            return
        gc.collect()
        gone = np.array([owner() is None for owner in owners.values()])
        self.allreducer.allreduce(gone, "min", "auto")
        for close, is_gone in zip(owners, gone, strict=True):
            if is_gone:
                self.forget(close)
                close()

    def expect_failure(self, code: int) -> None:
        """Note that this rank is exiting with `code`, perhaps alone."""
        for each in self.root.family():  # at exit it may wait in any of them
            each.exit_code = code
            each.watchdog.timeout = min(each.watchdog.timeout, _FAILED_EXIT_WAIT)

    def close(self) -> None:
        """Wait for every rank, then `free` the parts and the world. Collective."""
        family = self.family()
        _leave([each for each in reversed(_open) if each in family])

    def free(self) -> None:
        """Release all that the world holds, once every rank has left."""
        while self._closers:
            close, _ = self._closers.popitem()
            close()
        self.watchdog.close()
        self.channel.topology.node_comm.Free()
        self.channel.free()
        if self.origin is not None:
            self.origin.parent.parts.remove(self)


def open_contexts() -> list[Context]:
    """Return the contexts of the open worlds, the oldest first, for code that is given no world."""
    return list(_open)


def _abort_broken(channel: Channel) -> None:
    abort(f"rank {channel.rank} ends the job, because {channel.broken}.")


def _leave(contexts: list[Context]) -> None:
    """Wait until every rank has left these worlds, and free them. Abort if one never will."""
    # Announce on all before waiting on any: the others may be in a collective of any of them.
    for context in contexts:
        _open.remove(context)
        channel = context.channel
        if channel.deserted:
            continue
        if channel.broken and channel.size > 1:
            _abort_broken(channel)
        channel.broken = ""
        channel.announce_leaving()
    channels = [context.channel for context in contexts if not context.channel.deserted]
    for context in contexts:
        if context.channel.deserted and not context.channel.all_follow(_FOLLOW_WAIT):
            _abort_broken(context.channel)
    # An open call is answered only on the channel that is waited on.
    for context in sorted(contexts, key=lambda each: not each.channel.expects_open_calls):
        channel = context.channel
        if channel not in channels:
            continue
        if not channel.all_left(channels) and not channel.all_follow(_FOLLOW_WAIT):
            name = channel.topology.name(channel.rank)
            abort(f"{name} has ended while other ranks wait for it.", context.exit_code)
    for context in contexts:
        context.free()


@functools.cache
def _close_all_at_exit() -> None:
    pid = os.getpid()

    def close_all(*_: object) -> None:
        if os.getpid() == pid:
            _leave(_open[::-1])

    atexit.register(close_all)
    # MPI deletes this attribute first thing when a program finalises it by hand.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=close_all), None)
