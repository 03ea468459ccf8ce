"""Hierarchical allreduce: through shared memory within a node, and by messages between nodes.

The buffer is cut into a slice for each lane, so that all of a node's ranks share the work.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.lane import Lane
from hpcload.kernels.combine import Op, combine
from hpcload.kernels.shards import block

_GRAIN = 32  # elements: slices begin on cache lines, so that neighbours never write to the same


class Hierarchy:
    """This rank's slices of its node's buffers, and the lanes that carry them to other nodes."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        topology = channel.topology
        mine = range(topology.local_rank, topology.lanes, topology.local_size)
        self.lanes = {number: Lane(channel, number) for number in mine}

    def slices(self, count: int) -> list[tuple[int, slice, Lane]]:
        """Return this rank's lanes, each with its number and its part of `count` elements."""
        grains = -(-count // _GRAIN)
        lanes = self._channel.topology.lanes
        parts = []
        for number, lane in self.lanes.items():
            start, stop = block(grains, lanes, number)
            if start < stop:
                parts.append((number, slice(start * _GRAIN, min(stop * _GRAIN, count)), lane))
        return parts

    def reduce(self, rows: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Allreduce in place. `rows` has the shared buffer of each rank of this node. Collective.

        Every rank of the node must have finished writing its row.
        """
        local = self._channel.topology.local_rank
        for _, part, lane in self.slices(rows.shape[1]):
            theirs = rows[:, part]
            mine = theirs[local : local + 1]
            combine(theirs, mine, op)
            lane.group.allreduce(mine[0], op, divisor, algorithm)
            combine(mine, theirs, op)
        self._channel.mailboxes.barrier()
