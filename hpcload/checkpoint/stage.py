"""Read replicated arrays once a node: its ranks take turns to fill a shared-memory block."""

from collections.abc import Callable

from hpcload.checkpoint.stored import BLOCK_BYTES
from hpcload.comm.channel import Channel
from hpcload.comm.shared import allocate
from hpcload.trees.arrays import Bytes


class NodeStage:
    """A `Stage` of two blocks, so that one is read while the other is copied out."""

    def __init__(self, channel: Channel, what: str) -> None:
        self._channel = channel
        self._what = what
        self._turn = 0
        self._blocks: Bytes | None = None

    def read_block(
        self, name: str, nbytes: int, read: Callable[[Bytes], None]
    ) -> tuple[Bytes, bool]:
        """Return the block, and whether this rank has read it. Collective."""
        channel = self._channel
        topology = self._channel.topology
        if self._blocks is None:
            self._blocks = allocate(channel, 2 * BLOCK_BYTES, self._what).reshape(2, -1)
        self._turn += 1
        block = self._blocks[self._turn % 2, :nbytes]
        with channel.together(self._what) as details:
            details["array"] = name
            mine = self._turn % topology.local_size == topology.local_rank
            if mine:
                read(block)
        return block, mine
