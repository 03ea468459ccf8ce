"""Allreduce among a subset of the ranks, by point-to-point messages."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from hpcload.comm import schedules
from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.kernels.combine import Op
from hpcload.kernels.schedule import Executor


class Group:
    """This rank is at `position` among `members`. No other group of the channel has `tag`."""

    def __init__(self, channel: Channel, members: Sequence[int], position: int, tag: int) -> None:
        self._size = len(members)
        self._position = position
        # Two short messages in flight stay in the cache. But Open MPI makes a rendezvous for each,
        # so two would stall, and splitting a block of a megabyte or two costs a tenth.
        if MPI.get_vendor()[0] == "Open MPI":
            window = 8
            self._largest_whole = 2 << 20
        else:
            window = 2
            self._largest_whole = schedules.CHUNK
        self._executor = Executor(
            channel.comm, members, tag, channel.background, window, self._largest_whole
        )

    def allreduce(self, flat: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Reduce a contiguous array in place: round a ring, unless `algorithm` is "auto"."""
        size = self._size
        chosen: schedules.Algorithm = schedules.ring
        if algorithm == "auto":
            chosen = schedules.choose(size, flat.nbytes)
        chunk = schedules.CHUNK
        if flat.nbytes <= size * self._largest_whole:
            chunk = self._largest_whole
        tables = schedules.schedule(chosen, size, self._position, len(flat), chunk // flat.itemsize)
        self._executor.run(*tables, flat, op, divisor)
