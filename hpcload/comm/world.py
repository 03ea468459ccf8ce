"""The ranks of a job, and their life from `init` to exit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcload.comm.broadcast import broadcast
from hpcload.comm.channel import Channel
from hpcload.comm.context import Context, Origin
from hpcload.comm.launch import starting
from hpcload.comm.mpi import MPI
from hpcload.comm.rendezvous import offer_address
from hpcload.comm.torchrun.joining import start_mpi
from hpcload.comm.vote import Vote, vote
from hpcload.errors import ArgumentTypeError, amount, integer

T = TypeVar("T")

PREEMPTED = 75  # EX_TEMPFAIL


class World:
    """The ranks that train together. `init` makes one.

    `rank` and `size` count ranks in the world, `local_rank` and `local_size` on this node, and
    `node` and `num_nodes` count nodes. `comm` is an mpi4py communicator for your own use.
    """

    def __init__(self, comm: MPI.Intracomm, timeout: float, origin: Origin | None = None) -> None:
        self._context = context = Context(comm, timeout, origin)
        self._channel = context.channel
        self._allreducer = context.allreducer
        context.channel.world = self
        topology = context.channel.topology
        self.rank = topology.rank
        self.size = topology.size
        self.local_rank = topology.local_rank
        self.local_size = topology.local_size
        self.node = topology.node
        self.num_nodes = topology.num_nodes
        self.comm = comm.Dup()
        context.on_close(self.comm.free)

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, node {self.node} of {self.num_nodes}>"

    def barrier(self) -> None:
        """Wait for every rank. Collective."""
        self._channel.agree("world.barrier")

    def broadcast(self, value: T, root: int = 0) -> T:
        """Return the value of `root` on every rank. Collective.

        An array is filled in place; a rank that passes None instead gets a new one. Anything else
        is pickled and copied.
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

        Any rank may pass a `proposal` under a `key`; of several, the lowest rank's is voted on.
        `yes` may then be a function of the proposed value. With no proposal, a function says no.
        Ranks that name a key must name the same.
        """
        return vote(self._channel, yes, key, proposal)

    def split(self, color: int) -> World:
        """Return a world of the ranks that pass the same `color`, in their order. Collective.

        `color` is an integer from 0. The part has this world's timeout, and closes with it at the
        latest. Its `local_rank` counts only its own ranks, so choose a GPU by the whole world's.
        """
        channel = self._channel
        with channel.together("world.split"):
            color = integer("color", color)
        colors = channel.gather("world.split", color)
        with channel:
            comm = channel.comm.Split(sorted(set(colors)).index(color), self.rank)
            origin = Origin(self._context, colors)
            part = World(MPI.Intracomm(comm), self._context.watchdog.timeout, origin)
        context_of(part).on_close(comm.free)
        return part

    def close(self) -> None:
        """Wait for every rank, then free what the world holds. Collective; automatic at exit."""
        self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # An exception may be this rank's alone, so nothing collective can run while it unwinds.
        if error is None:
            self.close()
        elif isinstance(error, SystemExit) and error.code not in (None, 0, PREEMPTED):
            code = error.code if isinstance(error.code, int) else 1
            self._context.expect_failure(code)


def init(comm: MPI.Intracomm | None = None, *, timeout: float = 1800.0) -> World:
    """Start MPI if need be, and return a world over a private duplicate of `comm`. Collective.

    `comm` defaults to all ranks. A collective that waits `timeout` seconds ends the job, and so
    does an uncaught exception on any rank.
    """
    timeout = amount("timeout", timeout)
    with starting(timeout):
        start_mpi(comm, timeout)
        if comm is None:
            comm = MPI.COMM_WORLD
            offer_address(comm)
        elif not isinstance(comm, MPI.Comm) or comm == MPI.COMM_NULL or comm.Is_inter():
            raise ArgumentTypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}.")
        return World(MPI.Intracomm(comm), timeout)


def context_of(world: World) -> Context:
    """Return the private side of `world`. Raises `ArgumentTypeError` if it is not a `World`."""
    if not isinstance(world, World):
        raise ArgumentTypeError(
            f"The first argument must be what hpcload.init() returns, not {type(world).__name__}."
        )
    return world._context  # noqa: SLF001 - the one way in, so that World needs no public name


def channel_of(world: World) -> Channel:
    """Return the main thread's channel."""
    return context_of(world).channel
