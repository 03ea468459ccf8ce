"""A lane: one rank of each node, which together exchange one slice of the nodes' buffers."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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

_CHUNK = 1 << 19  # bytes a message
_WINDOW = 8  # messages in flight, each way


class _Receive(NamedTuple):
    request: MPI.Request
    wire: NDArray[Any]  # where the message arrives
    chunk: NDArray[Any]  # where its values belong


class Lane:
    """Lane `number`. `owners` has each node's rank of that local rank, or None if it has too few.

    Its methods are collective over the lane. Unlike `group`'s allreduce, its reduce-scatter and
    all-gather send each value directly to its destination. So with `narrow`, which sends float32
    as bfloat16, a value is rounded once in each however many nodes there are.
    """

    def __init__(self, channel: Channel, number: int) -> None:
        topology = channel.topology
        self._channel = channel
        self._tag = Tag.FIRST_LANE + number
        self._members = topology.lane(number)
        self._node = topology.node
        self.group = Group(channel, self._members, self._node, self._tag)
        present = zip(self._members, topology.counts.tolist(), strict=True)
        self.owners = [rank if number < count else None for rank, count in present]

    def reduce_scatter(self, shares: Shares, narrow: bool = False) -> None:
        """Sum each node's share over the nodes, into that node's copy."""
        if narrow:  # round our own terms too, so that the sum does not depend on who forms it
            for chunk in _chunks(shares[self._node]):
                _encoded(chunk, narrow)
        self._exchange(shares, [shares[self._node]] * len(shares), narrow, add=True)

    def all_gather(self, shares: Shares, narrow: bool = False) -> None:
        """Copy each node's own share to all the others."""
        self._exchange([shares[self._node]] * len(shares), shares, narrow, add=False)

    def allreduce_narrow(self, values: NDArray[np.float32]) -> None:
        """Sum over the nodes in float32, rounding each one's values and the result."""
        nodes = len(self._members)
        shares = []
        for node in range(nodes):
            start, stop = block(len(values), nodes, node)
            shares.append([values[start:stop]])
        self.reduce_scatter(shares, True)
        self.all_gather(shares, True)

    def _in_ring_order(self, shares: Shares, direction: int) -> Iterator[tuple[NDArray[Any], int]]:
        # At each distance every node sends to one and receives from one, so no link is crowded.
        for distance in range(1, len(shares)):
            node = (self._node + direction * distance) % len(shares)
            yield from ((chunk, self._members[node]) for chunk in _chunks(shares[node]))

    def _exchange(self, outgoing: Shares, incoming: Shares, narrow: bool, add: bool) -> None:
        comm = self._channel.comm
        to_send = self._in_ring_order(outgoing, 1)
        to_receive = self._in_ring_order(incoming, -1)
        sends: deque[MPI.Request] = deque()
        receives: deque[_Receive] = deque()
        while True:
            for chunk, rank in itertools.islice(to_receive, _WINDOW - len(receives)):
                wire = _receive_buffer(chunk, narrow, add)
                request = held(comm.Irecv(wire.view(np.uint8), rank, self._tag))
                receives.append(_Receive(request, wire, chunk))
            for chunk, rank in itertools.islice(to_send, _WINDOW - len(sends)):
                wire = _encoded(chunk, narrow)
                sends.append(held(comm.Isend(wire.view(np.uint8), rank, self._tag)))
            oldest = []
            if sends:
                oldest.append(sends[0])
            if receives:
                oldest.append(receives[0].request)
            if not oldest:
                return
            until_moved(functools.partial(MPI.Request.Testsome, oldest), self._channel.background)
            # A request that has completed is false.
            if sends and not sends[0]:
                sends.popleft()
            if receives and not receives[0].request:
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


def _receive_buffer(chunk: NDArray[Any], narrow: bool, add: bool) -> NDArray[Any]:
    if _is_narrow(chunk, narrow):
        return np.empty_like(chunk, np.uint16)
    if add:
        return np.empty_like(chunk)
    return chunk


def _encoded(chunk: NDArray[Any], narrow: bool) -> NDArray[Any]:
    """Return the array to send. The sender keeps the rounded values, as its receivers will."""
    if not _is_narrow(chunk, narrow):
        return chunk
    wire = np.empty(len(chunk), np.uint16)
    bfloat16.narrow(chunk, wire)
    return wire
