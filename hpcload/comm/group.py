"""Some ranks that reduce an array among themselves, by messages."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from hpcload.comm import schedules
from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.kernels.combine import Op
from hpcload.kernels.schedule import Executor


class Group:
    """This rank stands at `position` among `members`. No other group of the channel has `tag`."""

    def __init__(self, channel: Channel, members: Sequence[int], position: int, tag: int) -> None:
        self._size, self._position = len(members), position
        # Two short messages in flight stay in the cache. But Open MPI shakes hands for each, so two
        # would stall, and cutting up a block of a megabyte or two costs a tenth.
        handshakes = MPI.get_vendor()[0] == "Open MPI"
        window, self._uncut = (8, 2 << 20) if handshakes else (2, schedules.CHUNK)
        self._executor = Executor(
            channel.comm, members, tag, channel.background, window, self._uncut
        )

    def allreduce(self, flat: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Reduce a contiguous array in place: round a ring, unless `algorithm` is "auto"."""
        size, nbytes = self._size, flat.nbytes
        chosen = schedules.choose(size, nbytes) if algorithm == "auto" else schedules.ring
        chunk = self._uncut if nbytes <= size * self._uncut else schedules.CHUNK
        tables = schedules.schedule(chosen, size, self._position, len(flat), chunk // flat.itemsize)
        self._executor.run(*tables, flat, op, divisor)
