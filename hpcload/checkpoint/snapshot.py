"""Copy the state for a save in the background, if the nodes have the memory for that."""

import itertools
from typing import Any

import numpy as np

from hpcload.checkpoint.shares import WHAT
from hpcload.comm.channel import Channel
from hpcload.comm.shared import aligned, node_room
from hpcload.trees.arrays import empty_like, restore

_SMALL = 1 << 24  # bytes
_MOST_OF_FREE = 0.5  # training goes on beside the copy, and needs more within a step than after it


class Snapshots:
    """Copies into one reused block, since faulting in new pages takes longer than the copy."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.release()

    def release(self) -> None:
        """Drop the block. It is freed once the last copy in it has been written."""
        self._block = np.empty(0, np.uint8)

    def release_if_large(self) -> None:
        """`release`, unless the block is too small to be missed."""
        if len(self._block) > _SMALL:
            self.release()

    def take(self, arrays: dict[str, Any]) -> dict[str, Any] | None:
        """Return copies of `arrays`, or on all ranks None if some node has no room. Collective."""
        starts = [0, *itertools.accumulate(aligned(array.nbytes) for array in arrays.values())]
        needed = 0
        if len(self._block) < starts[-1]:
            self.release()
            needed = starts[-1]
        if not self._fits(needed):
            return None
        copies = {}
        with self._channel.together(WHAT):
            try:
                if needed:
                    self._block = np.empty(needed, np.uint8)
                for start, (key, array) in zip(starts, arrays.items(), strict=False):
                    copy = empty_like(array, self._block[start : start + array.nbytes])
                    restore(copy, array)
                    copies[key] = copy
            except MemoryError:
                self.release()
        everywhere = self._channel.agree(WHAT, int(len(copies) == len(arrays)))[0]
        if everywhere:
            return copies
        return None

    def _fits(self, needed: int) -> bool:
        channel = self._channel
        if not channel.agree(WHAT, int(needed > 0))[1]:
            return True
        with channel:
            on_node = channel.topology.node_comm.allreduce(needed)
        fits = True
        with channel.together(WHAT):
            if channel.topology.local_rank == 0:
                fits = on_node <= _MOST_OF_FREE * node_room(channel.topology).free
        return bool(channel.agree(WHAT, int(fits))[0])
