"""One rank of each node, which exchange a part of their nodes' buffers."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, Tag
from hpcload.comm.group import Group
from hpcload.comm.mpi import MPI
from hpcload.comm.requests import held
from hpcload.kernels import bfloat16
from hpcload.kernels.schedule import until_moved
from hpcload.kernels.shards import block

Shares = Sequence[Sequence[NDArray[Any]]]  # for each node, the flat arrays that it owns

_CHUNK, _WINDOW = 1 << 19, 8  # bytes a message; messages in flight, each way


class Lane:
    """The ranks that carry lane `number`. `owners` has each node's rank of that local rank, if any.

    Unlike `group`'s, its two halves send each value straight to where it is needed, so a value that
    travels `narrow`, as bfloat16, is rounded once however many nodes there are.
    """

    def __init__(self, channel: Channel, number: int) -> None:
        topology, self._channel, self._tag = channel.topology, channel, Tag.FIRST_LANE + number
        self._members, self._node = topology.lane(number), topology.node
        self.group = Group(channel, self._members, self._node, self._tag)
        present = zip(self._members, topology.counts.tolist(), strict=True)
        self.owners = [rank if number < count else None for rank, count in present]

    def reduce_scatter(self, shares: Shares, narrow: bool = False) -> None:
        """Add to this node's share what the others hold of it."""
        for chunk in _chunks(shares[self._node]) if narrow else ():
            _encoded(chunk, narrow)  # so that the sum does not depend on who forms it
        self._exchange(shares, [shares[self._node]] * len(shares), narrow, add=True)

    def all_gather(self, shares: Shares, narrow: bool = False) -> None:
        """Give all nodes each one's share."""
        self._exchange([shares[self._node]] * len(shares), shares, narrow, add=False)

    def allreduce_narrow(self, values: NDArray[np.float32]) -> None:
        """Sum over the nodes in float32, rounding each one's values and the result."""
        nodes = len(self._members)
        shares = [[values[slice(*block(len(values), nodes, node))]] for node in range(nodes)]
        self.reduce_scatter(shares, True)
        self.all_gather(shares, True)

    def _turns(self, shares: Shares, way: int) -> Iterator[tuple[NDArray[Any], int]]:
        # At each distance every node sends to one and receives from one, so no link is crowded.
        for distance in range(1, len(shares)):
            node = (self._node + way * distance) % len(shares)
            yield from ((chunk, self._members[node]) for chunk in _chunks(shares[node]))

    def _exchange(self, outgoing: Shares, incoming: Shares, narrow: bool, add: bool) -> None:
        comm, unsent, unasked = (
            self._channel.comm,
            self._turns(outgoing, 1),
            self._turns(incoming, -1),
        )
        sends: deque[MPI.Request] = deque()
        receives: deque[tuple[MPI.Request, NDArray[Any], NDArray[Any]]] = deque()
        while True:
            for chunk, rank in itertools.islice(unasked, _WINDOW - len(receives)):
                wire = np.empty_like(chunk, np.uint16 if _is_narrow(chunk, narrow) else None)
                wire = wire if add or wire.dtype != chunk.dtype else chunk
                request = held(comm.Irecv(wire.view(np.uint8), rank, self._tag))
                receives.append((request, wire, chunk))
            for chunk, rank in itertools.islice(unsent, _WINDOW - len(sends)):
                wire = _encoded(chunk, narrow)
                sends.append(held(comm.Isend(wire.view(np.uint8), rank, self._tag)))
            if not (oldest := [*itertools.islice(sends, 1), *(r[0] for r in list(receives)[:1])]):
                return
            until_moved(lambda: MPI.Request.Testsome(oldest), self._channel.background)
            if sends and not sends[0]:
                sends.popleft()
            if receives and not receives[0][0]:
                _, wire, chunk = receives.popleft()
                if wire.dtype != chunk.dtype:
                    bfloat16.widen(wire, chunk, add)
                elif add:
                    chunk += wire


def _chunks(arrays: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    for array in arrays:
        step = _CHUNK // array.itemsize
        yield from (array[start : start + step] for start in range(0, len(array), step))


def _is_narrow(chunk: NDArray[Any], narrow: bool) -> bool:
    return narrow and chunk.dtype == np.float32


def _encoded(chunk: NDArray[Any], narrow: bool) -> NDArray[Any]:
    """Return what travels. The sender keeps the rounded values, as its receivers will."""
    if not _is_narrow(chunk, narrow):
        return chunk
    bfloat16.narrow(chunk, wire := np.empty(len(chunk), np.uint16))
    return wire
