"""Read rows from other nodes by one-sided MPI, which an RDMA fabric serves without their help."""

from __future__ import annotations

import contextlib
import functools
import threading
import time

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.launch import library
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.progress import Progress
from hpcload.comm.requests import held
from hpcload.errors import DataError, DeadlineError, HpcloadError, size_text
from hpcload.kernels.gather import copy_spans
from hpcload.kernels.mailboxes import until
from hpcload.store.memory.columns import Column, Cut
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import Indices

_MAX_SPANS = 8192  # in one transfer: MPI libraries send a description of each to the target
_JOINED_BYTES = 1 << 20  # so that joining makes no span too long for a transfer

Nodes = NDArray[np.int32]
Transfers = list[tuple[int, float]]  # the bytes and seconds of each


def check_windows(channel: Channel, what: str) -> None:
    """Refuse an MPI that cannot read other nodes' rows, before any are loaded. Collective."""
    with channel.together(what):
        error = None
        with channel:
            try:
                MPI.Win.Create(np.zeros(8, np.uint8), comm=channel.comm).Free()
            except MPI.Exception as refusal:
                error = refusal
        if error is not None:
            fix = ""
            if MPI.get_vendor()[0] == "Open MPI":
                fix = (
                    " Over TCP, Open MPI 4 has none for a program with threads, except through "
                    "UCX: use `hpcload launch`, or `mpiexec --mca osc ucx`."
                )
            raise HpcloadError(
                f"A store that is sharded over nodes needs a window for one-sided reads, but "
                f"{library()} refuses one ({error}).{fix} The other placements need none."
            )


class Remote:
    """An MPI window on every node's part of a store. Collective to make. Any thread may read."""

    def __init__(
        self,
        channel: Channel,
        memory: NDArray[np.uint8],
        timeout: float,
    ) -> None:
        self._topology = channel.topology
        self._timeout = timeout
        self._timer = channel.timer
        # Every rank exposes its node's memory, so that readers spread over a node's ranks.
        self._servers = self._topology.lane(self._topology.local_rank)
        with channel:
            self._progress = Progress(channel.comm)
            self._window = MPI.Win.Create(memory, comm=channel.comm)
            self._window.Lock_all(MPI.MODE_NOCHECK)
        self._readers = 0  # threads that are in `read`
        self._closed = False
        self._idle = threading.Condition()

    def read(
        self, columns: list[Column], nodes: Nodes, slots: Indices, cut: Cut | None = None
    ) -> tuple[list[Ragged], Transfers]:
        """Return each column's stored bytes of the rows at `slots` of `nodes`.

        That takes two rounds: the table entries, and then the heap spans that they point to.
        Raises DeadlineError if a node does not answer.
        """
        with self._idle:
            if self._closed:
                raise HpcloadError("The store has been closed.")
            self._readers += 1
        try:
            entries = [
                (column.table_at[nodes] + slots * column.width, np.full(len(slots), column.width))
                for column in columns
            ]
            done: Transfers = []
            rows = self._fetch(nodes, entries, done)
            spans = {}
            for k, column in enumerate(columns):
                if column.heap is not None:
                    starts, lengths = rows[k].values.view(np.int64).reshape(-1, 2).T
                    if cut:
                        starts = starts + cut[0]
                        lengths = cut[1]
                    spans[k] = column.heap_at[nodes] + starts, lengths
            for k, values in zip(spans, self._fetch(nodes, [*spans.values()], done), strict=True):
                rows[k] = values
            return rows, done
        finally:
            with self._idle:
                self._readers -= 1
                self._idle.notify_all()

    def _fetch(
        self, nodes: Nodes, spans: list[tuple[Indices, Indices]], done: Transfers
    ) -> list[Ragged]:
        """Return the bytes of each (starts, lengths) in `spans`, and log transfers in `done`."""
        if not spans:
            return []
        starts, lengths = (np.concatenate(each) for each in zip(*spans, strict=True))
        if lengths.max() > MAX_COUNT:
            raise DataError(f"A remote row may have {size_text(MAX_COUNT)} a field at most.")
        owners = np.tile(nodes, len(spans))
        order = np.lexsort((starts, owners))
        order = order[lengths[order] > 0]
        landed = offsets_of(lengths[order])
        wire = np.empty(landed[-1], np.uint8)
        owners = owners[order]
        begins = starts[order]
        # Adjacent spans, such as the rows of a window or the tokens of a flat file, go as one.
        shifts = begins - landed[:-1]  # equal for spans that are adjacent at their owner
        laps = landed[:-1] // _JOINED_BYTES
        apart = np.ones(len(landed), bool)
        apart[1:-1] = (np.diff(shifts) | np.diff(owners) | np.diff(laps)) != 0
        apart[:-1] |= lengths[order] > _JOINED_BYTES
        done += self._transfer(owners[apart[:-1]], begins[apart[:-1]], landed[apart], wire)
        at = np.zeros(len(starts), np.int64)
        at[order] = landed[:-1]
        result = []
        for places, (_, sizes) in zip(at.reshape(len(spans), -1), spans, strict=True):
            offsets = offsets_of(sizes)
            result.append(Ragged(np.empty(offsets[-1], np.uint8), offsets))
            copy_spans(wire, places, result[-1].values, offsets, sizes)
        return result

    def _transfer(
        self, owners: Nodes, starts: Indices, landed: Indices, wire: NDArray[np.uint8]
    ) -> Transfers:
        """Get spans, sorted by owner, into `wire` at the offsets `landed`, and wait for them."""
        began = time.perf_counter()
        lengths = np.diff(landed)
        pending = []
        first = 0
        while first < len(owners):
            last = min(
                int(owners.searchsorted(owners[first], "right")),
                int(landed.searchsorted(landed[first] + MAX_COUNT, "right")) - 1,
                first + _MAX_SPANS,
            )
            datatype = MPI.BYTE.Create_hindexed(
                lengths[first:last].tolist(), starts[first:last].tolist()
            ).Commit()
            buffer = wire[landed[first] : landed[last]]
            server = self._servers[owners[first]]
            request = held(self._window.Rget(buffer, server, (0, 1, datatype)))
            pending.append((request, server, buffer, datatype))
            first = last
        background = threading.current_thread() is not threading.main_thread()
        done = []
        # Other threads prefetch. Their time counts as waiting only once the main one waits.
        with contextlib.nullcontext() if background else self._timer.awaiting("a remote read"):
            for request, server, buffer, datatype in pending:
                until(functools.partial(self._landed, request, server, began), background)
                datatype.Free()
                done.append((len(buffer), time.perf_counter() - began))
        return done

    def _landed(self, request: MPI.Request, server: int, began: float) -> bool:
        if request.Test():
            return True
        if time.perf_counter() - began > self._timeout:
            raise DeadlineError(
                f"{self._topology.name(server)} has not served a read of its rows within "
                f"{self._timeout:g} s. It may be stopped or cut off."
            )
        return False

    def stop_reading(self) -> None:
        """Let the reads under way finish, and refuse later ones."""
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._readers)

    def close(self) -> None:
        """Free the window. Collective."""
        self._window.Unlock_all()
        self._window.Free()
        self._progress.close()
