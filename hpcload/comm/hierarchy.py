"""The two-level exchange: shared memory within a node, then a ring of nodes for each slice."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.kernels.combine import Op, combine
from hpcload.kernels.ring import Ring
from hpcload.kernels.shards import block

_GRAIN = 32  # elements: slices begin on cache lines, so that neighbours never write to the same


class Hierarchy:
    """This rank's slices of its node's buffers, and the rings that carry them to other nodes."""

    def __init__(self, channel: Channel) -> None:
        self._channel, topology = channel, channel.topology
        self._lanes = {
            lane: Ring(channel.comm, topology.lane(lane), topology.node, lane, channel.background)
            if topology.num_nodes > 1
            else None
            for lane in range(topology.local_rank, topology.lanes, topology.local_size)
        }

    def slices(self, count: int) -> list[tuple[int, slice, Ring | None]]:
        """Return this rank's lanes, each with its part of `count` elements and its ring, if any."""
        grains, lanes, parts = -(-count // _GRAIN), self._channel.topology.lanes, []
        for lane, ring in self._lanes.items():
            start, stop = block(grains, lanes, lane)
            if start < stop:
                parts.append((lane, slice(start * _GRAIN, min(stop * _GRAIN, count)), ring))
        return parts

    def reduce(self, rows: NDArray[Any], op: Op, divisor: int) -> None:
        """Reduce several nodes' buffers, one a row, in place. All must be written beforehand."""
        local = self._channel.topology.local_rank
        for _, part, ring in self.slices(rows.shape[1]):
            theirs = rows[:, part]
            assert ring is not None
            mine = theirs[local : local + 1]
            combine(theirs, mine, op)
            ring.allreduce(mine[0], op, divisor)
            combine(mine, theirs, op)
        self._channel.mailboxes.barrier()
