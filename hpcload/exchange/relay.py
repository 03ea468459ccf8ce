"""One rank's part in `stream`: receive each chunk from the rank before, check it, and forward it.

At the end, or on a failure, each receiver sends the root a verdict: whether it has aborted.
"""

from __future__ import annotations

import itertools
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
        if not self.total_bytes:
            return 100.0
        return 100 * self.bytes / self.total_bytes


class _Chunk(NamedTuple):
    name: Any
    data: NDArray[np.uint8]
    last: bool  # of its tensor
    header: NDArray[np.uint64]  # the checksum; then 1, or 0 once the stream has been aborted


def _checksum(data: NDArray[np.uint8]) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class Relay:
    """Moves `arrays` along the ranks of `chain`, of which the first is the root.

    `deadline` is on the monotonic clock. After a failure the remaining chunks are sent empty, so
    that no message is left unmatched.
    """

    def __init__(
        self,
        channel: Channel,
        chain: list[int],
        arrays: dict[Any, Any],
        chunk_bytes: int,
        window: int,
        deadline: float,
    ) -> None:
        self._channel = channel
        self._comm = channel.comm
        self._chain = chain
        self._arrays = arrays
        self._chunk_bytes = chunk_bytes
        self._window = window
        self._deadline = deadline
        self._place = chain.index(channel.rank)
        self._is_root = self._place == 0
        self._error: Exception | None = None
        self._aborted = False
        self._verdicts = 0
        self._sends: deque[tuple[_Chunk, list[MPI.Request]]] = deque()

    def _bytes_per_chunk(self, array: Any) -> int:
        itemsize = max(int(array.itemsize), 1)
        return max(self._chunk_bytes // itemsize, 1) * itemsize

    def _count_chunks(self, array: Any) -> int:
        return max(-(-int(array.nbytes) // self._bytes_per_chunk(array)), 1)

    def _chunks(self) -> Iterator[_Chunk]:
        for name, array in self._arrays.items():
            items = self._bytes_per_chunk(array) // max(array.itemsize, 1)
            count = self._count_chunks(array)
            for k in range(count):
                data = np.empty(0, np.uint8)
                try:
                    if not (self._is_root and self._aborted):
                        data = mutable_kind(array).elements(array, k * items, (k + 1) * items)
                except Exception as error:
                    self._fail(DataError(f"{name!r} cannot be read: {error}"))
                yield _Chunk(name, data, k == count - 1, np.zeros(2, np.uint64))

    def _checksummed(self) -> Iterator[_Chunk]:
        for chunk in self._chunks():
            self._receive_verdicts()
            if not self._aborted:
                chunk.header[:] = _checksum(chunk.data), 1
            yield chunk

    def _received(self) -> Iterator[_Chunk]:
        source = self._chain[self._place - 1]
        chunks = self._chunks()
        posted: deque[tuple[_Chunk, list[MPI.Request]]] = deque()
        while True:
            for chunk in itertools.islice(chunks, self._window - len(posted)):
                parts = chunk.header, chunk.data
                requests = [held(self._comm.Irecv(part, source, Tag.STREAM)) for part in parts]
                posted.append((chunk, requests))
            if not posted:
                return
            chunk = self._wait_for_oldest(posted)
            self._aborted |= not chunk.header[1]
            if not self._aborted and _checksum(chunk.data) != int(chunk.header[0]):
                self._fail(DataError(f"A chunk of {chunk.name!r} came with a bad checksum."))
            yield chunk

    def _wait_for_oldest(self, queue: deque[tuple[_Chunk, list[MPI.Request]]]) -> _Chunk:
        chunk, requests = queue.popleft()
        wait(self._channel, lambda: MPI.Request.Testall(requests), moving=True)
        self._channel.beats += 1
        self._check_time(chunk)
        return chunk

    def _check_time(self, chunk: _Chunk) -> None:
        if time.monotonic() > self._deadline:
            self._fail(DeadlineError(f"The stream missed its deadline, within {chunk.name!r}."))

    def _forward(self, chunk: _Chunk) -> None:
        if len(self._sends) >= self._window:
            self._wait_for_oldest(self._sends)
        payload = chunk.data
        if self._aborted:
            chunk.header[1] = 0
            payload = payload[:0]
        # A synchronous send ends only once the receiver has room, which is the back-pressure.
        # The header goes eagerly: waiting for its answer too takes a third of Open MPI's speed.
        target = self._chain[self._place + 1], Tag.STREAM
        header = self._comm.Isend(chunk.header, *target)
        data = self._comm.Issend(payload, *target)
        self._sends.append((chunk, [held(header), held(data)]))

    def _fail(self, error: Exception) -> None:
        if not self._aborted:
            self._error = error
            self._aborted = True
            self._report_to_root()

    def _report_to_root(self) -> None:
        if not self._is_root and not self._verdicts:
            self._verdicts = 1
            root = self._chain[0], Tag.VERDICT
            self._verdict = held(self._comm.isend(self._aborted, *root))

    def _receive_verdicts(self) -> bool:
        """On the root: receive the verdicts that have arrived, and tell whether all have."""
        while self._verdicts < len(self._chain) - 1:
            message = self._comm.improbe(tag=Tag.VERDICT)
            if not message:
                return False
            self._aborted |= message.recv()
            self._verdicts += 1
        return True

    def run(
        self,
        on_tensor: Callable[[Any, Any], object],
        progress: Callable[[StreamProgress], object] | None,
        modifies: bool,
    ) -> None:
        """Move all the chunks, then raise any failure. The callbacks run on this thread.

        `modifies` says that `on_tensor` may write to a tensor, so that must be forwarded first.
        """
        arrays = self._arrays
        count = sum(map(self._count_chunks, arrays.values()))
        total = sum(array.nbytes for array in arrays.values())
        done = 0
        chunks = self._checksummed() if self._is_root else self._received()
        for number, chunk in enumerate(chunks, 1):
            if self._place + 1 < len(self._chain):
                self._forward(chunk)
            done += len(chunk.data)
            try:
                if progress and not self._aborted:
                    progress(StreamProgress(chunk.name, number, count, done, total))
                if chunk.last and not self._is_root and not self._aborted:
                    while modifies and self._sends:
                        self._wait_for_oldest(self._sends)
                    on_tensor(chunk.name, arrays[chunk.name])
            except Exception as error:
                self._fail(error)
        while self._sends:
            self._wait_for_oldest(self._sends)
        self._report_to_root()
        if self._is_root:
            wait(self._channel, self._receive_verdicts)
        else:
            wait(self._channel, self._verdict.Test)
        if self._error is not None:
            raise self._error
