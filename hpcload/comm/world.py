"""The ranks of a job, and their life from `init` to exit."""

from __future__ import annotations

import atexit
import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcload.comm.abort import abort, abort_on_uncaught_exception
from hpcload.comm.allreduce import Allreducer
from hpcload.comm.broadcast import broadcast
from hpcload.comm.channel import Channel
from hpcload.comm.launch import check_launch, check_threads, starting
from hpcload.comm.mpi import MPI
from hpcload.comm.topology import Topology
from hpcload.comm.vote import Vote, vote
from hpcload.comm.watchdog import Watchdog
from hpcload.errors import ArgumentTypeError, amount, integer

T = TypeVar("T")

PREEMPTED = 75  # EX_TEMPFAIL
_FAILED_EXIT_WAIT = 5.0
_open: list[World] = []


class World:
    """The ranks that train together. `init` makes one.

    `rank` and `size` count ranks in the world, `local_rank` and `local_size` on this node, and
    `node` and `num_nodes` count nodes. `comm` is an mpi4py communicator for your own use.
    """

    def __init__(self, comm: MPI.Intracomm, timeout: float) -> None:
        topology = Topology(comm)
        self.rank, self.size = topology.rank, topology.size
        self.local_rank, self.local_size = topology.local_rank, topology.local_size
        self.node, self.num_nodes = topology.node, topology.num_nodes
        self.comm = comm.Dup()
        self._channel = Channel(comm, topology)
        self._allreducer = Allreducer(self._channel)
        self._watchdog = Watchdog(self._channel, timeout)
        self._closers: list[Callable[[], None]] = []  # collective; run once all ranks have left
        self._exit_code = 1
        # What loaders, gradients and runs need to know of each other.
        self._reseed: Callable[[int], None] | None = None
        self._micro_batches = self._last_pieces = 0  # yielded in all, and of the latest batch
        self._conditions: dict[str, str] = {}  # on which reproducible results depend
        self._steps = 0  # of any Run
        self._open_windows: set[int] = set()  # optimizers that are between two updates
        self._sums: weakref.WeakSet[Any] = weakref.WeakSet()  # of gradients
        self._unhandled = ""  # a signal that came too late for a Run to stop
        self._began = time.monotonic()
        _open.append(self)

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, node {self.node} of {self.num_nodes}>"

    def barrier(self) -> None:
        """Wait for every rank. Collective."""
        self._channel.agree("world.barrier")

    def broadcast(self, value: T, root: int = 0) -> T:
        """Return the value of `root` on every rank. Collective.

        An array is filled in place; a rank that passes None instead gets a new one. Anything else
        travels by value.
        """
        result: T = broadcast(self._channel, value, root)
        return result

    def allreduce(
        self, array: NDArray[Any], op: str = "sum", algorithm: str = "auto"
    ) -> NDArray[Any]:
        """Reduce `array` over the ranks in place, and return it. Collective.

        `op` is "sum", "mean", "min" or "max". `algorithm` is "auto", "mpi", "ring" or
        "hierarchical". Every rank gets the same bits.
        """
        self._allreducer.allreduce(array, op, algorithm)
        return array

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return an array of this rank's own that `allreduce` reduces with no copy. Collective."""
        with self._channel.together("world.empty") as details:
            lengths = tuple(integer("shape", length) for length in np.atleast_1d(shape).tolist())
            if np.dtype(dtype).kind not in "biufc":
                raise ArgumentTypeError(f"world.empty holds numbers, not {np.dtype(dtype)}.")
            details.update(shape=lengths, dtype=np.dtype(dtype).str)
        return self._allreducer.empty(lengths, np.dtype(dtype))

    def vote(
        self, yes: bool | Callable[[Any], bool], *, key: str | None = None, proposal: Any = None
    ) -> Vote:
        """Count the ranks that say yes; more than half carry the vote. Collective.

        Any rank may pass a `proposal` under a `key`; of several, the lowest rank's is put. `yes`
        may then be a function of the proposed value. With no proposal, a function says no. Ranks
        that name a key must name the same.
        """
        return vote(self._channel, yes, key, proposal)

    def _accumulating(self) -> bool:
        """Tell whether any rank holds gradients that are not yet reduced. Collective."""
        mine = bool(self._open_windows) or any(s.adds > s.old_adds for s in self._sums)
        return bool(self._channel.agree("saving a checkpoint", mine)[1])

    def _side_channel(self) -> Channel:
        """Return a channel for a background thread. Collective."""
        channel = Channel(self._channel.comm, self._channel.topology, background=True)
        self._watchdog.watch(channel)
        return channel

    def close(self) -> None:
        """Wait for every rank, then free what the world holds. Collective; automatic at exit."""
        _leave([self] if self in _open else [])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # An exception may be this rank's alone, so nothing collective can run while it unwinds.
        if error is None:
            self.close()
        elif isinstance(error, SystemExit) and error.code not in (None, 0, PREEMPTED):
            self._exit_code = error.code if isinstance(error.code, int) else 1
            self._watchdog.timeout = min(self._watchdog.timeout, _FAILED_EXIT_WAIT)

    def _free(self) -> None:
        while self._closers:
            self._closers.pop()()
        self._watchdog.close()
        self._channel.topology.node_comm.Free()
        self._channel.free()
        self.comm.free()


def _leave(worlds: list[World]) -> None:
    # Announce on all before waiting on any: the others may be in a collective of any of them.
    for world in worlds:
        _open.remove(world)
        if world._channel.broken and world.size > 1:
            abort(f"rank {world.rank} ends the job, because {world._channel.broken}.")
        world._channel.broken = ""
        world._channel.announce_leaving()
    for world in worlds:
        if not world._channel.all_left():
            time.sleep(3)  # the waiting ranks can say where they are
            name = world._channel.topology.name(world.rank)
            abort(f"{name} has ended while other ranks wait for it.", world._exit_code)
    for world in worlds:
        world._free()


@functools.cache
def _close_worlds_at_exit() -> None:
    pid = os.getpid()

    def close_all(*_: object) -> None:
        if os.getpid() == pid:
            _leave(_open[::-1])

    atexit.register(close_all)
    # MPI deletes this attribute first thing when a program finalises it by hand.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=close_all), None)


def init(comm: MPI.Intracomm | None = None, *, timeout: float = 1800.0) -> World:
    """Start MPI if need be, and return a world over a private duplicate of `comm`. Collective.

    `comm` defaults to all ranks. A collective that waits `timeout` seconds ends the job, and so
    does an uncaught exception on any rank.
    """
    with starting(timeout := amount("timeout", timeout)):
        check_threads()
        abort_on_uncaught_exception()
        if comm is None:
            check_launch()
            comm = MPI.COMM_WORLD
        elif not isinstance(comm, MPI.Comm) or comm == MPI.COMM_NULL or comm.Is_inter():
            raise ArgumentTypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}.")
        _close_worlds_at_exit()
        return World(MPI.Intracomm(comm), timeout)


def channel_of(world: World) -> Channel:
    """Return the main channel of `world`, or refuse what is no world."""
    if not isinstance(world, World):
        raise ArgumentTypeError(
            f"The first argument must be what hpcload.init() returns, not {type(world).__name__}."
        )
    return world._channel
