"""A private communicator on which every collective begins with a sync point.

A sync point takes the maximum of five integers over the ranks. That shows whether all make the same
call, and whether one has failed or ended, before any of their data changes. Calls that differ are
an error, unless one is an `OpenCall`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcload import errors
from hpcload.comm.call import Call, OpenCall
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.requests import held
from hpcload.comm.shared import allocate_rows
from hpcload.comm.topology import Topology
from hpcload.errors import HpcloadError, MismatchError
from hpcload.kernels.doubling import Doubling
from hpcload.kernels.mailboxes import MAILBOX_BYTES, Mailboxes, until
from hpcload.kernels.schedule import until_moved
from hpcload.kernels.sync_point import SyncPoint

T = TypeVar("T")

# A sync point's third word, `trouble`, is 0, or one of these less the rank. So its maximum gives
# the lowest rank that is leaving, or else the lowest that has failed.
_FAILED = 1 << 32
_LEAVING = 1 << 33
_LEAVE = Call("the end of the program")
_plain_call = functools.cache(Call)


class Tag(enum.IntEnum):
    """The MPI tags of the messages on a channel."""

    SYNC_POINT, ALL_RANKS, STREAM, VERDICT, NEVER_SENT, FIRST_LANE = range(6)


class Channel(SyncPoint):
    """A duplicate of a communicator, whose collectives check that all ranks make the same call.

    Collective to make. It is not thread-safe: each thread that makes collective calls has its own.
    `what` names a call, for comparison and for errors. Put the transfers that follow a sync point
    in `with channel:`, so that the watchdog and the timer see them.
    """

    call: Call
    world: Any  # of the main thread's channel, for open calls

    def __init__(
        self, comm: MPI.Intracomm, topology: Topology, *, background: bool = False
    ) -> None:
        super().__init__(_plain_call("init"))
        self.comm = comm.Dup()
        self.topology = topology
        self.background = background
        self.rank = topology.rank
        self.size = topology.size
        self.beats = 0  # counts progress in work that has no sync points, for the watchdog
        self.deserted = False  # whether it is broken only because another rank has left
        self.expects_open_calls = False
        self._failures = 0  # counts the errors that all ranks have raised together
        self._also_leaving: list[Channel] = []  # at exit: the channels of this rank's other worlds
        memory = allocate_rows(self, MAILBOX_BYTES, "init")
        idle = functools.partial(_drive_progress, self.comm, self._also_leaving)
        self.mailboxes = Mailboxes(memory, topology.local_rank, idle, background)
        self.one_node = topology.num_nodes == 1
        if topology.local_rank == 0 and not self.one_node:
            self.doubling = Doubling(self.comm, topology.leaders, topology.node, Tag.SYNC_POINT)

    def _bootstrap(self, words: list[int]) -> list[int]:
        """Reduce a sync point's words by MPI, until the mailboxes exist."""
        most = np.array(words, np.int64)
        until(held(self.comm.Iallreduce(MPI.IN_PLACE, most, MPI.MAX)).Test, self.background)
        return list(most.tolist())

    def agree(self, what: str, value: int = 0) -> tuple[int, int]:
        """Synchronise, and return the least and the greatest `value` over the ranks. Collective."""
        return self.synchronize(_plain_call(what), value)

    def fail(self, what: str, error: Exception) -> NoReturn:
        """Raise `error` on every rank. Call it in place of the sync point that the others await."""
        if self.broken:
            raise error
        while True:
            self._post(_plain_call(what), _FAILED - self.rank)
            _, trouble = self._outcome()
            if trouble <= _FAILED or not self._answered():
                self._raise(trouble, error)

    @contextlib.contextmanager
    def together(self, what: str) -> Iterator[dict[str, Any]]:
        """Run a local block, then synchronise. Collective.

        If the block raises on any rank, all raise. Put in the yielded dict the values that must be
        equal on every rank: all raise `MismatchError` if they are not.
        """
        details: dict[str, Any] = {}
        failures = self._failures
        try:
            yield details
        except Exception as error:
            if self._failures != failures:  # a collective within the block has raised it on all
                raise
            self.fail(what, error)
        self.synchronize(Call(what, details))

    def _answer(self, trouble: int) -> bool:
        """Serve one of the ranks' open calls and return true, unless a rank has failed."""
        if 0 < trouble <= _FAILED:
            return False
        mine = self.call if isinstance(self.call, OpenCall) else None
        with self:
            calls = self.comm.allgather(mine)
        try:
            next(filter(None, calls)).arbitrate(self.world, calls)
        except Exception as error:
            if hasattr(error, "on_every_rank"):
                self._failures += 1
            else:
                self.interrupt()
            raise
        return True

    def _raise(self, trouble: int, error: Exception | None) -> NoReturn:
        """Raise for a failed sync point: a rank has left, or has failed, or the calls differ."""
        name = self.topology.name
        self._failures += 1
        if trouble > _FAILED:
            self.deserted = True
            self.broken = f"{name(_LEAVING - trouble)} has ended, or closed the world"
            error = MismatchError(
                f"{self.broken}, while {name(self.rank)} waits for it in {self.call.what}. "
                "Every rank must make every collective call."
            )
        elif trouble:
            with self:
                kind, text = self.comm.bcast(self._describe_error(error), _FAILED - trouble)
            if error is None:
                error = kind(text)
        else:
            with self:
                first = self.comm.bcast(self.call)
                differs = self.call.signature != first.signature
                other = self.comm.allreduce(self.rank if differs else self.size, MPI.MIN)
                ours, theirs = first.contrast(self.comm.bcast(self.call, other))
            error = MismatchError(
                f"{name(0)} called {ours}, but {name(other)} called {theirs}. "
                "Every rank must make the same collective calls, in the same order."
            )
        raise shared_by_all(error)

    def _describe_error(self, error: Exception | None) -> tuple[type[HpcloadError], str]:
        """Return a class and a text for the other ranks to raise. The error may not pickle."""
        where = f"{self.topology.name(self.rank)}, in {self.call.what}"
        if isinstance(error, HpcloadError) and type(error).__module__ == errors.__name__:
            return type(error), f"{error} (From {where}.)"
        if isinstance(error, errors.DataError):
            return errors.DataError, f"{error} (From {where}.)"
        return HpcloadError, f"{type(error).__name__}: {error} (From {where}.)"

    def announce_leaving(self) -> None:
        """Arrive at the last sync point, without waiting for it."""
        self._post(_LEAVE, _LEAVING - self.rank)

    def all_left(self, leaving: list[Channel]) -> bool:
        """Wait for the last sync point. Return false if the others came for a collective.

        The others may wait on any channel that this rank is `leaving`, so it makes progress on all.
        """
        self._also_leaving[:] = [each for each in leaving if each is not self]
        try:
            while not self._outcome()[0]:
                with contextlib.suppress(HpcloadError):  # the rank that asked raises it too
                    if not self._answered():
                        return False
                self.announce_leaving()
            return True
        finally:
            self._also_leaving.clear()

    def all_follow(self, seconds: float) -> bool:
        """Once a rank has left too early, tell whether all others handle that and leave in time."""
        request = held(self.comm.Ibarrier())
        deadline = time.monotonic() + seconds
        while not request.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        self.broken = ""
        return True

    def spread_bytes(self, data: NDArray[np.uint8], root: int) -> None:
        """Broadcast contiguous bytes in place, after a sync point."""
        with self:
            for start in range(0, len(data), MAX_COUNT):
                request = held(self.comm.Ibcast(data[start : start + MAX_COUNT], root))
                until_moved(request.Test, self.background)

    def share(self, what: str, make: Callable[[], T], root: int = 0) -> T:
        """Return on every rank what `make` returns on `root`. Collective."""
        data = b""
        try:
            if self.rank == root:
                value = make()
                data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            self.fail(what, error)
        _, length = self.agree(what, len(data))
        if self.rank == root:
            self.spread_bytes(np.frombuffer(data, np.uint8), root)
            return value
        wire = np.empty(length, np.uint8)
        self.spread_bytes(wire, root)
        received: T = pickle.loads(wire.data)
        return received

    def gather(self, what: str, value: T) -> list[T]:
        """Return every rank's value, on every rank. Collective."""
        try:
            data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            self.fail(what, error)
        self.agree(what)
        with self:
            everyones = self.comm.allgather(data)
        return [pickle.loads(each) for each in everyones]

    def merge(self, what: str, value: T, combine: Callable[[T, T], T]) -> T:
        """Allreduce Python values with `combine`, in rank order. Collective."""
        self.agree(what)
        with self:
            result: T = self.comm.allreduce(value, combine)
        return result

    def free(self) -> None:
        """Release the communicator. Collective."""
        self.broken = "it has been closed"
        self.comm.Free()


def _drive_progress(comm: MPI.Comm, channels: list[Channel]) -> None:
    comm.Iprobe(tag=Tag.NEVER_SENT)  # a probe that matches a message would make no other progress
    for channel in channels:
        channel.advance()


def shared_by_all(error: Exception) -> Exception:
    """Mark an error that every rank raises, so that only one need print it."""
    error.__dict__["on_every_rank"] = True
    return error
