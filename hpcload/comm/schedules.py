"""The allreduce algorithms between nodes, as lists of messages. Needs no MPI.

`kernels/schedule.pyx` executes them. Each takes the group's size, this member's position, the
number of elements, and the most elements in a message.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels import doubling
from hpcload.kernels.schedule import Flag
from hpcload.kernels.shards import block

CHUNK = 768 << 10  # bytes a message of a long array
LATENCY = 1 << 15  # bytes that a link could carry in the time that one message takes
_LONG = 16 * LATENCY  # a message whose latency no longer matters
_LEADER_BYTES = 1 << 20  # the most that a leader reduces for its whole node

Span = tuple[int, int]


class Message(NamedTuple):
    """Elements `start` to `stop` are sent to `peer`, or received from it.

    A send is posted only `after` that many receives have completed. A receive changes the array
    only `after` that many sends have.
    """

    start: int
    stop: int
    peer: int
    after: int
    flags: int = 0


Messages = tuple[list[Message], list[Message]]  # out and in, each in order
Algorithm = Callable[[int, int, int, int], Messages]  # of size, position, count and chunk


def _chunks(start: int, stop: int, chunk: int) -> list[Span]:
    return [(at, min(at + chunk, stop)) for at in range(start, stop, chunk)]


def pairwise(size: int, position: int, count: int, chunk: int) -> Messages:
    """Two members swap whole arrays: the bytes of a ring, in one round instead of two."""
    peer = 1 - position
    flags = Flag.FOLD | Flag.LAST
    if position == 1:
        flags |= Flag.THEIRS_FIRST
    return [Message(0, count, peer, 0)], [Message(0, count, peer, 1, flags)]


def halving(size: int, position: int, count: int, chunk: int) -> Messages:
    """Recursive halving and doubling: the bytes of a ring in 2⌈log₂ size⌉ rounds, for any size.

    Counting blocks from its own, a member sends the farther half of those that it still holds,
    until only its own is left. The all-gather runs that backwards. See Träff, "Optimal,
    non-pipelined reduce-scatter and allreduce algorithms", 2024.
    """

    def spans(near: int, far: int) -> list[Span]:
        first = (position + near) % size
        last = first + far - near
        runs = [(first, min(last, size))]
        if last > size:
            runs.append((0, last - size))
        found = []
        for first_block, stop_block in runs:
            start, _ = block(count, size, first_block)
            _, stop = block(count, size, stop_block - 1)
            found += _chunks(start, stop, chunk)
        return found

    held = [size]
    while held[-1] > 1:
        held.append((held[-1] + 1) // 2)
    out: list[Message] = []
    into: list[Message] = []
    rounds = []
    for before, half in itertools.pairwise(held):
        ahead = (position + half) % size
        behind = (position - half) % size
        far = spans(half, before)
        near = spans(0, before - half)
        out += [Message(*span, ahead, len(into)) for span in far]
        flags = int(Flag.FOLD)
        if half == 1:
            flags |= Flag.LAST
        into += [Message(*span, behind, 0, flags) for span in near]
        rounds.append((ahead, behind, far, near, len(out)))
    for ahead, behind, far, near, left in reversed(rounds):
        out += [Message(*span, behind, len(into)) for span in near]
        into += [Message(*span, ahead, left) for span in far]
    return out, into


def ring(size: int, position: int, count: int, chunk: int) -> Messages:
    """2(size - 1) rounds between neighbours, which pass each chunk on as soon as it has come."""
    chunks = max(-(-count // (size * chunk)), 1)  # in each block
    half = (size - 1) * chunks  # messages of the reduce-scatter, and as many of the all-gather
    right = (position + 1) % size
    left = (position - 1) % size

    def span(k: int, behind: int) -> Span:
        first, last = block(count, size, (position - k // chunks - behind) % size)
        start, stop = block(last - first, chunks, k % chunks)
        return first + start, first + stop

    def flags(k: int) -> int:
        if k >= half:
            return 0
        if k >= half - chunks:
            return Flag.FOLD | Flag.LAST
        return Flag.FOLD

    # Reducing stalls this member's sends. If it has only one, let that finish first, or the two
    # members would reduce one after the other.
    least = int(half == 1)
    out = []
    into = []
    for k in range(2 * half):
        out.append(Message(*span(k, 0), right, k - chunks + 1))
        into.append(Message(*span(k, 1), left, max(k - half + 1, least), flags(k)))
    return out, into


def choose(size: int, nbytes: int) -> Algorithm:
    """Return the algorithm for an array that is too large to be reduced with its sync point."""
    if size == 2 and nbytes <= CHUNK:
        return pairwise
    # With long messages a ring's many rounds cost little, and neighbours share fewer links.
    if size == 2 or nbytes > size * _LONG:
        return ring
    return halving


def carried_bytes(nodes: int, lanes: int) -> int:
    """Return the size up to which an array is best reduced in its sync point's own messages.

    Each of their rounds sends the whole array, but `halving` would add rounds of its own.
    """
    saved = 2 * (nodes - 1).bit_length() * LATENCY
    extra = len(doubling.rounds(nodes, 0)) - 2 * (nodes - 1) / nodes  # arrays on the busiest link
    most = min(doubling.MOST_BYTES, _LEADER_BYTES // lanes)
    if extra * most <= saved:
        return most
    return int(saved / extra)


@functools.lru_cache(256)
def schedule(
    algorithm: Algorithm, size: int, position: int, count: int, chunk: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return a member's messages, of at most `chunk` elements, as two tables."""
    out, into = algorithm(size, position, count, chunk)
    shape = -1, len(Message._fields)
    return np.array(out, np.int64).reshape(shape), np.array(into, np.int64).reshape(shape)
