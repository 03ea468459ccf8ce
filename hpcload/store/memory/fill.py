"""Move the rows that each rank brings into the memory of the nodes that will hold them."""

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
        self._channel, self._what, self._layout, self._column = channel, what, layout, column
        self._heaps, self._heap_starts = heaps, layout.arrange(heaps)[0]
        self._first = int(layout.first_slot[channel.rank])
        self._slot, self._top = self._first, int(self._heap_starts[channel.rank])

    def fill(self, source: InputField | Spool, first_row: int, bar: tqdm[Any]) -> None:
        """Read this rank's rows, which begin at `first_row`, and bring them home. Collective."""
        in_place = not self._layout.sharded or self._layout.shards.kind == "block"
        into = self._next_rows if in_place else self._column.form.empty
        pieces = source.pieces() if isinstance(source, Spool) else source.pieces(into)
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
        table, heap = self._column.table, self._column.heap
        if not isinstance(rows, Ragged) or heap is None:
            table[slots] = rows
            return
        table[slots, 0], table[slots, 1] = self._top + rows.offsets[:-1], rows.lengths
        heap[self._top : self._top + len(rows.values)] = rows.values
        self._top += len(rows.values)

    def _small(self, pieces: Iterator[Values]) -> Iterator[Values]:
        """Cut what a file could only give whole, since routing copies a piece three times."""
        for piece in pieces:
            step = len(piece) if isinstance(piece, Ragged) else self._column.form.piece_rows
            yield from (piece[start:stop] for start, stop in cuts(0, len(piece), step))

    def _route(self, pieces: Iterator[Values], row: int, bar: tqdm[Any]) -> None:
        channel = self._channel
        form = self._column.form if self._column.heap is None else BYTES
        while True:
            parcels: list[tuple[Indices, Values] | None] = [None] * channel.size
            with channel.together(self._what):
                if (piece := next(pieces, None)) is not None:
                    owners, places = locate(self._layout.shards, np.arange(row, row + len(piece)))
                    order = owners.argsort()
                    for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                        parcels[owners[chosen[0]]] = places[chosen], form.select(piece, chosen)
                    row += len(piece)
                    bar.update(len(piece))
            if not channel.agree(self._what, int(piece is not None))[1]:
                return
            with channel:
                arrived = channel.comm.alltoall(parcels)
            for places, rows in filter(None, arrived):
                self._put(self._first + places, rows)

    def _replicate(self) -> None:
        channel, topology, column = self._channel, self._channel.topology, self._column
        with channel:
            leaders = channel.comm.Split(MPI.UNDEFINED if topology.local_rank else 0, channel.rank)
            runs = itertools.groupby(range(channel.size), topology.node_of.__getitem__)
            for node, (first, *rest) in runs if leaders else ():
                last, bounds = max([first, *rest]), bounds_of(self._layout.shards)
                parts = [raw(column.table[bounds[first] : bounds[last + 1]])]
                if column.heap is not None:
                    stop = self._heap_starts[last] + self._heaps[last]
                    parts.append(column.heap[self._heap_starts[first] : stop])
                for part in parts:
                    for start, stop in cuts(0, len(part), MAX_COUNT):
                        until(held(leaders.Ibcast(part[start:stop], node)).Test)
                        channel.beats += 1
            leaders.free()
