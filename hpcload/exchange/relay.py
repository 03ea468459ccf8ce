"""One rank's part in a stream: take each chunk from the rank before, check it, and pass it on."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, Tag
from hpcload.comm.mpi import MPI
from hpcload.comm.requests import held, wait
from hpcload.errors import DataError, DeadlineError
from hpcload.trees.arrays import mutable_kind


@dataclass(frozen=True)
class StreamProgress:
    """How far a stream has come on this rank. `name` is the tensor being sent."""

    name: Any
    chunks: int
    total_chunks: int
    bytes: int
    total_bytes: int

    @property
    def percent(self) -> float:
        """The percentage of the bytes that have passed this rank."""
        return 100 * self.bytes / self.total_bytes if self.total_bytes else 100.0


class _Chunk(NamedTuple):
    name: Any
    data: NDArray[np.uint8]
    last: bool  # of its tensor
    seal: NDArray[np.uint64]  # the checksum, and 0 once the stream has been given up


def _checksum(data: NDArray[np.uint8]) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class Relay:
    """After a failure the remaining chunks go empty, so that no message is left unmatched."""

    def __init__(
        self,
        channel: Channel,
        chain: list[int],
        arrays: dict[Any, Any],
        chunk_bytes: int,
        window: int,
        ends: float,
    ) -> None:
        self._channel, self._comm, self._chain = channel, channel.comm, chain
        self._arrays, self._chunk_bytes = arrays, chunk_bytes
        self._window, self._ends = window, ends
        self._place = chain.index(channel.rank)
        self._error: Exception | None = None
        self._given_up, self._verdicts = False, 0
        self._sends: deque[tuple[_Chunk, list[MPI.Request]]] = deque()

    def _step(self, array: Any) -> int:
        size = int(array.itemsize)
        return max(self._chunk_bytes // max(size, 1), 1) * max(size, 1)

    def _count(self, array: Any) -> int:
        return max(-(-int(array.nbytes) // self._step(array)), 1)

    def _chunks(self) -> Iterator[_Chunk]:
        for name, array in self._arrays.items():
            items, count = self._step(array) // max(array.itemsize, 1), self._count(array)
            for k in range(count):
                data = np.empty(0, np.uint8)
                try:
                    if self._place or not self._given_up:
                        data = mutable_kind(array).elements(array, k * items, (k + 1) * items)
                except Exception as error:
                    self._fail(DataError(f"{name!r} cannot be read: {error}"))
                yield _Chunk(name, data, k == count - 1, np.zeros(2, np.uint64))

    def _sealed(self) -> Iterator[_Chunk]:
        for chunk in self._chunks():
            self._hear_verdicts()
            if not self._given_up:
                chunk.seal[:] = _checksum(chunk.data), 1
            yield chunk

    def _received(self) -> Iterator[_Chunk]:
        source, chunks = self._chain[self._place - 1], self._chunks()
        asked: deque[tuple[_Chunk, list[MPI.Request]]] = deque()
        while True:
            while len(asked) < self._window and (chunk := next(chunks, None)):
                parts = chunk.seal, chunk.data
                requests = [held(self._comm.Irecv(p, source, Tag.STREAM)) for p in parts]
                asked.append((chunk, requests))
            if not asked:
                return
            chunk = self._finish(asked)
            self._given_up |= not chunk.seal[1]
            if not self._given_up and _checksum(chunk.data) != int(chunk.seal[0]):
                self._fail(DataError(f"A chunk of {chunk.name!r} came with a bad checksum."))
            yield chunk

    def _finish(self, queue: deque[tuple[_Chunk, list[MPI.Request]]]) -> _Chunk:
        chunk, requests = queue.popleft()
        wait(self._channel, lambda: MPI.Request.Testall(requests), moving=True)
        self._channel.beats += 1
        self._check_time(chunk)
        return chunk

    def _check_time(self, chunk: _Chunk) -> None:
        if time.monotonic() > self._ends:
            self._fail(DeadlineError(f"The stream missed its deadline, within {chunk.name!r}."))

    def _pass_on(self, chunk: _Chunk) -> None:
        if len(self._sends) >= self._window:
            self._finish(self._sends)
        if self._given_up:
            chunk.seal[1] = 0
        # A synchronous send ends only once the receiver has room, which is the back-pressure.
        # The seal goes eagerly: waiting for its answer too takes a third of Open MPI's speed.
        target = self._chain[self._place + 1], Tag.STREAM
        seal = self._comm.Isend(chunk.seal, *target)
        data = self._comm.Issend(chunk.data[: 0 if self._given_up else None], *target)
        self._sends.append((chunk, [held(seal), held(data)]))

    def _fail(self, error: Exception) -> None:
        if not self._given_up:
            self._error, self._given_up = error, True
            self._tell_root()

    def _tell_root(self) -> None:
        if self._place and not self._verdicts:
            self._verdicts = 1
            root = self._chain[0], Tag.VERDICT
            self._verdict = held(self._comm.isend(self._given_up, *root))

    def _hear_verdicts(self) -> bool:
        """Take those that have come, and tell whether all have."""
        while self._verdicts < len(self._chain) - 1 and (
            message := self._comm.improbe(tag=Tag.VERDICT)
        ):
            self._given_up |= message.recv()
            self._verdicts += 1
        return self._verdicts == len(self._chain) - 1

    def run(
        self,
        on_tensor: Callable[[Any, Any], object],
        progress: Callable[[StreamProgress], object] | None,
        changes: bool,
    ) -> None:
        """Move all the chunks, then raise any failure. `changes` says that `on_tensor` writes."""
        arrays, done = self._arrays, 0
        count, total = (
            sum(map(self._count, arrays.values())),
            sum(a.nbytes for a in arrays.values()),
        )
        for number, chunk in enumerate(self._received() if self._place else self._sealed(), 1):
            if self._place + 1 < len(self._chain):
                self._pass_on(chunk)
            done += len(chunk.data)
            try:
                if progress and not self._given_up:
                    progress(StreamProgress(chunk.name, number, count, done, total))
                if chunk.last and self._place and not self._given_up:
                    while changes and self._sends:
                        self._finish(self._sends)
                    on_tensor(chunk.name, arrays[chunk.name])
            except Exception as error:
                self._fail(error)
        while self._sends:
            self._finish(self._sends)
        self._tell_root()
        wait(self._channel, self._verdict.Test if self._place else self._hear_verdicts)
        if self._error is not None:
            raise self._error
