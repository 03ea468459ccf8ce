"""Messages between a rank and a worker: the bytes in shared memory, their sizes on a socket."""

import array
import mmap
import multiprocessing.connection
import os
import select
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcload.loader.prefetch.processes.pickling import Part, pack, unpack

_ALIGNMENT = 64


def _places(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for size in sizes:
        yield start, start + size
        start += -(-size // _ALIGNMENT) * _ALIGNMENT


def write(memory: int, parts: Sequence[Part]) -> list[int]:
    """Put the parts into a memfd, and return their sizes. Too little memory is no SIGBUS so."""
    sizes = [part.nbytes for part in parts]
    for part, (start, stop) in zip(parts, _places(sizes), strict=True):
        at = start
        while at < stop:  # a call moves 2 GiB at most
            at += os.pwrite(memory, part[at - start :], at)
    return sizes


def mapped(memory: int, sizes: Sequence[int]) -> list[Part]:
    """Return the parts where they lie. A page is copied only if this process writes to it."""
    whole = memoryview(mmap.mmap(memory, 0, mmap.MAP_PRIVATE))
    return [whole[start:stop] for start, stop in _places(sizes)]


class Connection:
    """One end. The two ends take turns to send, so that one memfd serves both."""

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
        self.send_parts(pack(value))

    def send_parts(self, parts: Sequence[Part]) -> None:
        """Send what `pack` has made."""
        self._socket.send_bytes(array.array("q", write(self._memory.fileno(), parts)))

    def receive_parts(self) -> list[Any]:
        """Wait for a message, and return copies of its parts. Raises EOFError at a closed end."""
        sizes = array.array("q", self._socket.recv_bytes())
        parts = [np.empty(size, np.uint8) for size in sizes]
        for part, (start, stop) in zip(parts, _places(sizes), strict=True):
            at = start
            while at < stop:
                at += os.preadv(self._memory.fileno(), [part[at - start :].data], at)
        return parts

    def receive(self) -> Any:
        """Wait for an object."""
        return unpack(self.receive_parts())

    def close(self) -> None:
        """Let go of the socket and the memory."""
        self._socket.close()
        self._memory.close()

    __del__ = close
