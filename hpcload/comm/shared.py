"""Memory that the ranks of a node share.

It lives in a memfd, so the size of /dev/shm does not limit it and SIGKILL leaves nothing behind.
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
    """The part of `Channel` that allocation uses, since a channel itself needs shared memory.

    The thread that allocates calls both methods, which are collective.
    """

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
        if os.stat(path).st_ino != inode:
            return None
        return os.open(path, os.O_RDWR)
    except OSError:
        return None


@contextlib.contextmanager
def _listening(channel: Ranks, what: str) -> Iterator[tuple[socket.socket, str]]:
    """Yield a Unix socket, and the path at which the node's first rank listens. Collective."""
    node = channel.topology.node_comm
    path = ""
    with socket.socket(socket.AF_UNIX) as end, contextlib.ExitStack() as stack:
        with channel.together(what):
            if node.rank == 0:
                folder = tempfile.TemporaryDirectory(prefix="hpcload-", dir=_SHM)
                path = f"{stack.enter_context(folder)}/socket"
                end.bind(path)
                end.listen(node.size)
        path = node.bcast(path)
        with channel.together(what):
            if not os.path.exists(path):
                raise CapacityError(f"{what}: the ranks of a node share neither /proc nor {_SHM}.")
        yield end, path


def _pass_descriptor(channel: Ranks, what: str, fd: int | None) -> int:
    """Send the first rank's `fd` over a socket to those of its node that have None. Collective."""
    node = channel.topology.node_comm
    lacking = node.allreduce(int(fd is None))
    with _listening(channel, what) as (end, path), channel.together(what):
        if fd is None:
            end.connect(path)
            _, (fd,), _, _ = socket.recv_fds(end, 1, 1)
        elif node.rank == 0:
            for _ in range(lacking):
                connection, _ = end.accept()
                with connection:
                    socket.send_fds(connection, [b"."], [fd])
    return fd


@contextlib.contextmanager
def _node_file(channel: Ranks, what: str) -> Iterator[int]:
    """Yield a descriptor of one new memfd, on every rank of a node. Collective."""
    node = channel.topology.node_comm
    fd = None
    path_and_inode = "", 0
    try:
        with channel.together(what):
            if node.rank == 0:
                fd = nameless_file()
                path_and_inode = f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino
        path_and_inode = node.bcast(path_and_inode)
        if node.rank != 0:
            fd = _reopen(*path_and_inode)
        all_have_it, _ = channel.agree(what, int(fd is not None))
        if not all_have_it:  # ranks in containers of their own do not share /proc
            fd = _pass_descriptor(channel, what, fd)
        assert fd is not None
        yield fd
    finally:
        if fd is not None:
            os.close(fd)


def allocate(channel: Ranks, nbytes: int, what: str) -> NDArray[np.uint8]:
    """Return `nbytes` of zeros, the same memory on every rank of this node. Collective.

    Raises `CapacityError` on every rank if a node has too little memory.
    """
    topology = channel.topology
    needs = f"{what} needs {size_text(nbytes)} on {topology.host(topology.rank)}"
    with channel.together(what):
        if topology.local_rank == 0:
            left = node_room(topology)
            if nbytes > left.free:
                free = size_text(left.free)
                raise CapacityError(f"{needs}, but {left.source} leaves {free} free.")
    length = aligned(max(nbytes, 1), 4096)
    with _node_file(channel, what) as fd, channel.together(what):
        try:
            os.ftruncate(fd, length)
            mapping = Mapping(fd, length)
            # Each rank allocates its part now, on its own NUMA node. A failure later is SIGBUS.
            start, stop = block(length, topology.local_size, topology.local_rank)
            mapping.use_huge_pages(start, stop)
            os.posix_fallocate(fd, start, max(stop - start, 1))
        except OSError as error:
            raise CapacityError(f"{needs}, which failed: {error.strerror}.") from error
    _held[mapping] = length
    return np.frombuffer(cast(bytearray, mapping), np.uint8, nbytes)


def allocate_rows(channel: Ranks, nbytes: int, what: str) -> NDArray[np.uint8]:
    """Return a row of at least `nbytes` for each rank of this node. Collective.

    The padding depends on the node, so nothing that nodes must agree on may be derived from it.
    """
    rows = channel.topology.local_size
    width = aligned(nbytes)
    if rows > 2 and width >= 1 << 22:
        # Rows a power of two apart compete for the same cache sets: 8 of them are 50% slower.
        width = aligned(width, 1 << 17) + (1 << 16) + (1 << 12) + (1 << 7)
    return allocate(channel, rows * width, what).reshape(rows, width)
