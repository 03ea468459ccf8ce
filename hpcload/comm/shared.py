"""Memory that the ranks of a node share.

It lives in a file with no name, so the size of /dev/shm does not limit it and SIGKILL leaves
nothing behind.
"""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.limits import Room, address_space, room
from hpcload.comm.topology import Topology
from hpcload.errors import CapacityError, size_text
from hpcload.kernels.mapping import Mapping, nameless_file
from hpcload.kernels.shards import block

_SHM = "/dev/shm"
_held: weakref.WeakKeyDictionary[Mapping, int] = weakref.WeakKeyDictionary()


class Ranks(Protocol):
    """What allocating needs of a channel, which itself lives in such memory."""

    topology: Topology

    def agree(self, what: str, value: int = 0) -> tuple[int, int]: ...
    def together(self, what: str) -> contextlib.AbstractContextManager[dict[str, Any]]: ...


def aligned(nbytes: int, to: int = 128) -> int:
    """Round up, so that neighbours share no cache line."""
    return -(-nbytes // to) * to


def node_memory(topology: Topology) -> Room:
    """Return the tightest memory limit on this node's ranks."""
    return room(topology.pids.values(), sum(_held.values()))


def node_room(topology: Topology) -> Room:
    """Return the tightest limit on what this node's ranks can share, which each must map whole."""
    rooms = filter(None, [node_memory(topology), address_space()])
    return min(rooms, key=lambda each: each.free)


def _reopen(path: str, inode: int) -> int | None:
    try:
        # In a container of its own, a rank may find another process under that number.
        return os.open(path, os.O_RDWR) if os.stat(path).st_ino == inode else None
    except OSError:
        return None


@contextlib.contextmanager
def _listening(channel: Ranks, what: str) -> Iterator[tuple[socket.socket, str]]:
    """Yield a socket, and the path at which that of the node's first rank listens."""
    node, path = channel.topology.node_comm, ""
    with socket.socket(socket.AF_UNIX) as end, contextlib.ExitStack() as stack:
        with channel.together(what):
            if node.rank == 0:
                folder = tempfile.TemporaryDirectory(prefix="hpcload-", dir=_SHM)
                end.bind(path := f"{stack.enter_context(folder)}/socket")
                end.listen(node.size)
        path = node.bcast(path)
        with channel.together(what):
            if not os.path.exists(path):
                raise CapacityError(f"{what}: the ranks of a node share neither /proc nor {_SHM}.")
        yield end, path


@contextlib.contextmanager
def _node_file(channel: Ranks, what: str) -> Iterator[int]:
    node, fd, offer = channel.topology.node_comm, None, ("", 0)
    try:
        with channel.together(what):
            if node.rank == 0:
                fd = nameless_file()
                offer = f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino
        offer = node.bcast(offer)
        fd = _reopen(*offer) if node.rank else fd
        if not channel.agree(what, int(fd is not None))[0]:
            # Ranks in containers of their own are handed the file. The socket takes no room.
            lacking = node.allreduce(int(fd is None))
            with _listening(channel, what) as (end, path), channel.together(what):
                if fd is None:
                    end.connect(path)
                    (fd,) = socket.recv_fds(end, 1, 1)[1]
                for _ in range(0 if node.rank else lacking):
                    with end.accept()[0] as other:
                        socket.send_fds(other, [b"."], [fd])
        assert fd is not None
        yield fd
    finally:
        if fd is not None:
            os.close(fd)


def allocate(channel: Ranks, nbytes: int, what: str) -> NDArray[np.uint8]:
    """Return `nbytes` of zeros, the same memory on every rank of this node. Collective."""
    topology = channel.topology
    needs = f"{what} needs {size_text(nbytes)} on {topology.host(topology.rank)}"
    with channel.together(what):
        if topology.local_rank == 0 and nbytes > (left := node_room(topology)).free:
            raise CapacityError(f"{needs}, but {left.source} leaves {size_text(left.free)} free.")
    length = aligned(max(nbytes, 1), 4096)
    with _node_file(channel, what) as fd, channel.together(what):
        try:
            os.ftruncate(fd, length)
            mapping = Mapping(fd, length)
            # Each rank claims its part now, near its own cores: a later fault would be SIGBUS.
            start, stop = block(length, topology.local_size, topology.local_rank)
            mapping.use_huge_pages(start, stop)
            os.posix_fallocate(fd, start, max(stop - start, 1))
        except OSError as error:
            raise CapacityError(f"{needs}, which failed: {error.strerror}.") from error
    _held[mapping] = length
    return np.frombuffer(cast(bytearray, mapping), np.uint8, nbytes)


def allocate_rows(channel: Ranks, nbytes: int, what: str) -> NDArray[np.uint8]:
    """Return a row of at least `nbytes` for each rank of this node. Collective.

    How much longer it is depends on the node, so nothing that nodes share may follow from that.
    """
    rows, width = channel.topology.local_size, aligned(nbytes)
    if rows > 2 and width >= 1 << 22:
        # Rows a power of two apart compete for the same cache sets, and 8 take half as long again.
        width = aligned(width, 1 << 17) + (1 << 16) + (1 << 12) + (1 << 7)
    return allocate(channel, rows * width, what).reshape(rows, width)
