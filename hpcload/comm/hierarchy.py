"""The two-level exchange: shared memory within a node, then messages for each slice."""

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
        self._channel, topology = channel, channel.topology
        mine = range(topology.local_rank, topology.lanes, topology.local_size)
        self.lanes = {number: Lane(channel, number) for number in mine}

    def slices(self, count: int) -> list[tuple[int, slice, Lane]]:
        """Return this rank's lanes, each with its number and its part of `count` elements."""
        grains, lanes, parts = -(-count // _GRAIN), self._channel.topology.lanes, []
        for number, lane in self.lanes.items():
            start, stop = block(grains, lanes, number)
            if start < stop:
                parts.append((number, slice(start * _GRAIN, min(stop * _GRAIN, count)), lane))
        return parts

    def reduce(self, rows: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Reduce several nodes' buffers, one a row, in place. All must be written beforehand."""
        local = self._channel.topology.local_rank
        for _, part, lane in self.slices(rows.shape[1]):
            theirs = rows[:, part]
            mine = theirs[local : local + 1]
            combine(theirs, mine, op)
            lane.group.allreduce(mine[0], op, divisor, algorithm)
            combine(mine, theirs, op)
        self._channel.mailboxes.barrier()
