"""The messages of each allreduce between nodes, and the choice among them. Needs no MPI."""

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
_LEADER_BYTES = 1 << 20  # the most that one rank folds for its whole node

Span = tuple[int, int]


class Message(NamedTuple):
    """Elements `start` to `stop` go to `peer`, or come from it.

    They leave only `after` so many messages came in, and change only `after` so many left.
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
    """Two members swap all in one message: the bytes of a ring, in one round instead of two."""
    flags, peer = Flag.FOLD | Flag.LAST | Flag.THEIRS_FIRST * position, 1 - position
    return [Message(0, count, peer, 0)], [Message(0, count, peer, 1, flags)]


def halving(size: int, position: int, count: int, chunk: int) -> Messages:
    """The bytes of a ring in 2⌈log₂ size⌉ rounds, for any size.

    Counting blocks from its own, a member hands on the farther half of those that it still holds,
    until only its own is left. The allgather runs that backwards. See Träff, "Optimal,
    non-pipelined reduce-scatter and allreduce algorithms", 2024.
    """

    def spans(near: int, far: int) -> list[Span]:
        first = (position + near) % size
        last = first + far - near
        runs = [(first, last)] if last <= size else [(first, size), (0, last - size)]
        bounds = [(block(count, size, a)[0], block(count, size, b - 1)[1]) for a, b in runs]
        return [span for bound in bounds for span in _chunks(*bound, chunk)]

    held = [size]
    while held[-1] > 1:
        held.append((held[-1] + 1) // 2)
    out: list[Message] = []
    into: list[Message] = []
    rounds = []
    for before, half in itertools.pairwise(held):
        ahead, behind = (position + half) % size, (position - half) % size
        far, near = spans(half, before), spans(0, before - half)
        out += [Message(*span, ahead, len(into)) for span in far]
        into += [Message(*span, behind, 0, Flag.FOLD | Flag.LAST * (half == 1)) for span in near]
        rounds.append((ahead, behind, far, near, len(out)))
    for ahead, behind, far, near, left in reversed(rounds):
        out += [Message(*span, behind, len(into)) for span in near]
        into += [Message(*span, ahead, left) for span in far]
    return out, into


def ring(size: int, position: int, count: int, chunk: int) -> Messages:
    """2(size - 1) rounds between neighbours, which pass each chunk on as soon as it has come."""
    chunks = max(-(-count // (size * chunk)), 1)  # a block
    half, right, left = (size - 1) * chunks, (position + 1) % size, (position - 1) % size

    def span(k: int, behind: int) -> Span:
        first, last = block(count, size, (position - k // chunks - behind) % size)
        start, stop = block(last - first, chunks, k % chunks)
        return first + start, first + stop

    def flags(k: int) -> int:
        return Flag.FOLD | Flag.LAST * (k >= half - chunks) if k < half else 0

    # A fold halts this member's sends. With nothing else in flight, folds would come in turn.
    least = int(half == 1)
    return (
        [Message(*span(k, 0), right, k - chunks + 1) for k in range(2 * half)],
        [Message(*span(k, 1), left, max(k - half + 1, least), flags(k)) for k in range(2 * half)],
    )


def choose(size: int, nbytes: int) -> Algorithm:
    """Return the algorithm for an array that no sync point carries."""
    if size == 2:
        return pairwise if nbytes <= CHUNK else ring
    # With long messages a ring's many rounds cost little, and neighbours share fewer links.
    return ring if nbytes > size * _LONG else halving


def carried_bytes(nodes: int, lanes: int) -> int:
    """Return the size up to which an array is best carried by its call's sync point.

    Each round of that sends the whole array, where `halving` would follow with rounds of its own.
    """
    saved = 2 * (nodes - 1).bit_length() * LATENCY
    extra = len(doubling.rounds(nodes, 0)) - 2 * (nodes - 1) / nodes  # arrays on the busiest link
    most = min(doubling.MOST_BYTES, _LEADER_BYTES // lanes)
    return most if extra * most <= saved else int(saved / extra)


@functools.lru_cache(256)
def schedule(
    algorithm: Algorithm, size: int, position: int, count: int, chunk: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return a member's messages, of at most `chunk` elements, as two tables."""
    out, into = algorithm(size, position, count, chunk)
    shape = -1, len(Message._fields)
    return np.array(out, np.int64).reshape(shape), np.array(into, np.int64).reshape(shape)
