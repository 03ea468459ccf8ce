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
        # Messages in flight each way: two stay in the cache, but stall at Open MPI's handshakes.
        window = 8 if MPI.get_vendor()[0] == "Open MPI" else 2
        self._executor = Executor(
            channel.comm, members, tag, channel.background, window, schedules.CHUNK
        )

    def allreduce(self, flat: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Reduce a contiguous array in place: round a ring, unless `algorithm` is "auto"."""
        chosen = (
            schedules.choose(self._size, flat.nbytes) if algorithm == "auto" else schedules.ring
        )
        tables = schedules.schedule(chosen, self._size, self._position, len(flat), flat.itemsize)
        self._executor.run(*tables, flat, op, divisor)
