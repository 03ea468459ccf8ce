"""Move the rows that each rank reads into the memory of the nodes that will hold them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.requests import held
from hpcload.kernels.mailboxes import until
from hpcload.kernels.shards import bounds_of, locate
from hpcload.store.formats.source import BYTES
from hpcload.store.memory.columns import Column
from hpcload.store.memory.placement import Layout
from hpcload.store.ragged import Ragged
from hpcload.store.schema import Indices, Values, cuts, raw
from hpcload.store.sources.inputs import InputField
from hpcload.store.sources.spool import Spool


class Filler:
    """Fills one column. `heaps` gives the heap bytes of each rank's shard."""

    def __init__(
        self, channel: Channel, what: str, layout: Layout, column: Column, heaps: Indices
    ) -> None:
        self._channel = channel
        self._what = what
        self._layout = layout
        self._column = column
        self._heaps = heaps
        self._heap_starts, _ = layout.arrange(heaps)
        self._first_slot = int(layout.first_slot[channel.rank])
        self._slot = self._first_slot  # the next free one in this rank's part of the table
        self._top = int(self._heap_starts[channel.rank])  # the next free byte in the heap

    def fill(self, source: InputField | Spool, first_row: int, bar: tqdm[Any]) -> None:
        """Read this rank's rows, which begin at `first_row`, into their places. Collective."""
        # With cyclic or random shards, a rank reads rows that others own.
        in_place = not self._layout.sharded or self._layout.shards.kind == "block"
        pieces: Iterator[Values]
        if isinstance(source, Spool):
            pieces = source.pieces()
        elif in_place:
            pieces = source.pieces(self._next_rows)
        else:
            pieces = source.pieces(self._column.form.empty)
        if not in_place:
            self._route(self._small(pieces), first_row, bar)
            return
        with self._channel.together(self._what):
            for piece in pieces:
                if isinstance(piece, Ragged):
                    self._put(slice(self._slot, self._slot + len(piece)), piece)
                    self._slot += len(piece)
                self._channel.beats += 1
                bar.update(len(piece))
        if not self._layout.sharded and self._channel.topology.num_nodes > 1:
            self._replicate()

    def _next_rows(self, count: int) -> NDArray[Any]:
        self._slot += count
        return self._column.table[self._slot - count : self._slot]

    def _put(self, slots: slice | Indices, rows: Values) -> None:
        table = self._column.table
        heap = self._column.heap
        if not isinstance(rows, Ragged) or heap is None:
            table[slots] = rows
            return
        table[slots, 0] = self._top + rows.offsets[:-1]
        table[slots, 1] = rows.lengths
        heap[self._top : self._top + len(rows.values)] = rows.values
        self._top += len(rows.values)

    def _small(self, pieces: Iterator[Values]) -> Iterator[Values]:
        """Cut what a file could only give whole, since routing copies a piece three times."""
        for piece in pieces:
            step = len(piece) if isinstance(piece, Ragged) else self._column.form.piece_rows
            yield from (piece[start:stop] for start, stop in cuts(0, len(piece), step))

    def _route(self, pieces: Iterator[Values], row: int, bar: tqdm[Any]) -> None:
        """Send each row to the rank that owns it, by one all-to-all a piece. Collective."""
        channel = self._channel
        form = self._column.form if self._column.heap is None else BYTES
        while True:
            parcels: list[tuple[Indices, Values] | None] = [None] * channel.size
            with channel.together(self._what):
                piece = next(pieces, None)
                if piece is not None:
                    owners, places = locate(self._layout.shards, np.arange(row, row + len(piece)))
                    order = owners.argsort()
                    for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                        parcels[owners[chosen[0]]] = places[chosen], form.select(piece, chosen)
                    row += len(piece)
                    bar.update(len(piece))
            _, any_has_rows = channel.agree(self._what, int(piece is not None))
            if not any_has_rows:
                return
            with channel:
                arrived = channel.comm.alltoall(parcels)
            for places, rows in filter(None, arrived):
                self._put(self._first_slot + places, rows)

    def _replicate(self) -> None:
        """Have each node's first rank broadcast what its node has read. Collective."""
        channel = self._channel
        topology = channel.topology
        is_leader = topology.local_rank == 0
        with channel:
            leaders = channel.comm.Split(0 if is_leader else MPI.UNDEFINED, channel.rank)
            if is_leader:
                for node, run in itertools.groupby(range(channel.size), topology.node_of.item):
                    ranks = list(run)
                    self._broadcast(leaders, node, ranks[0], ranks[-1])
            leaders.free()

    def _broadcast(self, leaders: MPI.Comm, node: int, first: int, last: int) -> None:
        """Broadcast the rows of the ranks `first` to `last`, which are on `node`."""
        column = self._column
        bounds = bounds_of(self._layout.shards)
        buffers = [raw(column.table[bounds[first] : bounds[last + 1]])]
        if column.heap is not None:
            heap_end = self._heap_starts[last] + self._heaps[last]
            buffers.append(column.heap[self._heap_starts[first] : heap_end])
        for buffer in buffers:
            for start, stop in cuts(0, len(buffer), MAX_COUNT):
                until(held(leaders.Ibcast(buffer[start:stop], node)).Test)
                self._channel.beats += 1
