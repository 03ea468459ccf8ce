"""Messages between a rank and a worker: the bytes in shared memory, their sizes on a socket."""

import array
import mmap
import multiprocessing.connection
import os
import select
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcload.loader.prefetch.processes.pickling import pack, unpack

_ALIGNMENT = 64


def _places(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for size in sizes:
        yield start, start + size
        start += -(-size // _ALIGNMENT) * _ALIGNMENT


def write(memory: int, buffers: Sequence[memoryview]) -> list[int]:
    """Write the buffers to a memfd, and return their sizes.

    If memory runs out, `pwrite` raises, whereas writing to a mapping would end in SIGBUS.
    """
    sizes = [buffer.nbytes for buffer in buffers]
    for buffer, (start, stop) in zip(buffers, _places(sizes), strict=True):
        at = start
        while at < stop:  # a call moves 2 GiB at most
            at += os.pwrite(memory, buffer[at - start :], at)
    return sizes


def mapped(memory: int, sizes: Sequence[int]) -> list[memoryview]:
    """Return the buffers where they lie. A page is copied only if this process writes to it."""
    whole = memoryview(mmap.mmap(memory, 0, mmap.MAP_PRIVATE))
    return [whole[start:stop] for start, stop in _places(sizes)]


class Connection:
    """One end, for one thread at a time. The ends take turns to send, so one memfd serves both."""

    def __init__(self, socket: int, memory: int) -> None:
        self._socket = multiprocessing.connection.Connection(socket)
        self._memory = open(memory, "rb", 0)  # noqa: SIM115 - see close

    def fileno(self) -> int:
        """Return what becomes readable when there is a message."""
        return self._socket.fileno()

    def wait(self, seconds: float) -> bool:
        """Tell whether a message comes, or the other end closes, within that time."""
        poll = select.poll()
        poll.register(self, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def send(self, value: Any) -> None:
        """Send an object."""
        self.send_buffers(pack(value))

    def send_buffers(self, buffers: Sequence[memoryview]) -> None:
        """Send what `pack` has made."""
        self._socket.send_bytes(array.array("q", write(self._memory.fileno(), buffers)))

    def receive_buffers(self) -> list[Any]:
        """Wait for a message, and return copies of its buffers. Raises EOFError at a closed end."""
        sizes = array.array("q", self._socket.recv_bytes())
        buffers = [np.empty(size, np.uint8) for size in sizes]
        for buffer, (start, stop) in zip(buffers, _places(sizes), strict=True):
            at = start
            while at < stop:
                at += os.preadv(self._memory.fileno(), [buffer[at - start :].data], at)
        return buffers

    def receive(self) -> Any:
        """Wait for an object."""
        return unpack(self.receive_buffers())

    def close(self) -> None:
        """Let go of the socket and the memory."""
        self._socket.close()
        self._memory.close()

    __del__ = close
