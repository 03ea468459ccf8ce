"""Let a node's ranks take turns at assigning global batches, with no lock and no wait.

A rank that assigns a step leaves the plan of each of the node's ranks in a ring in shared memory.
An entry has a checksum that also covers the order, the step and the rank. So one that is stale,
torn or of another pass is simply missing, and a rank that misses its plan assigns the step itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hpcload.store.schema import Indices

RING_BYTES = 1 << 20  # for each rank
_LEAD = 8  # steps: more than loaders prefetch as a rule, so that a plan is there when it is wanted
_HEADER = 2  # words of an entry: the checksum, then the length of the plan

_Assign = Callable[[int, Sequence[int]], list[Indices]]  # from a position, some ranks' plans


class Node(NamedTuple):
    """The ranks that share the work, in rising order, with one row of `memory` each."""

    ranks: Sequence[int]
    memory: Indices
    order: str  # a name for all that the plans depend on, beside the batch sizes

    @classmethod
    def of_one(cls, rank: int) -> "Node":
        """Return a node whose one rank shares no plans."""
        return cls([rank], np.empty((1, 0), np.int64), "")


class Plans:
    """One rank's plans for the steps at `positions`. Any thread may ask for any of them.

    A plan of more than `words` integers is not shared.
    """

    def __init__(self, node: Node, rank: int, positions: range, words: int, name: str) -> None:
        self._ranks = node.ranks
        self._local_rank = node.ranks.index(rank)
        self._positions = positions
        self._words = words
        self._name = xxhash.xxh3_128_hexdigest(f"{node.order} {name}".encode())
        entry_words = _HEADER + words
        self._slots = node.memory.shape[1] // entry_words
        used = node.memory[:, : self._slots * entry_words]
        self._ring = used.reshape(len(node.ranks), self._slots, entry_words)
        # Together these reach half way round the ring. The rest is left for ranks that lag.
        self._helpers = min(len(node.ranks), self._slots // 4)
        self._lead = min(_LEAD, self._slots // 4)

    def alone(self) -> "Plans":
        """Return the same plans without the ring, in which far steps would displace near ones."""
        rank = self._ranks[self._local_rank]
        return Plans(Node.of_one(rank), rank, self._positions, 0, "")

    def _checksum(self, position: int, local_rank: int, plan: Indices) -> int:
        hashed = xxhash.xxh3_64(f"{self._name} {position} {local_rank} ".encode())
        hashed.update(plan.data)
        return hashed.intdigest() >> 1  # to fit int64

    def _entry(self, position: int, local_rank: int) -> Indices:
        slot = position // self._positions.step % self._slots
        entry: Indices = self._ring[local_rank, slot]
        return entry

    def _read(self, position: int) -> Indices | None:
        entry = self._entry(position, self._local_rank)
        plan = entry[_HEADER:][: entry[1]].copy()
        if entry[0] == self._checksum(position, self._local_rank, plan):
            return plan
        return None

    def _write(self, position: int, local_rank: int, plan: Indices) -> None:
        if len(plan) <= self._words:
            entry = self._entry(position, local_rank)
            entry[_HEADER:][: len(plan)] = plan
            entry[:_HEADER] = [self._checksum(position, local_rank, plan), len(plan)]

    def get(self, position: int, assign: _Assign) -> Indices:
        """Return this rank's plan for a step: from the ring, or else from `assign`."""
        if not self._slots:
            return assign(position, self._ranks)[self._local_rank]
        found = self._read(position)
        if found is not None:
            return found
        plans = assign(position, self._ranks)
        for local_rank, plan in enumerate(plans):
            self._write(position, local_rank, plan)
        return plans[self._local_rank]

    def work_ahead(self, position: int, assign: _Assign) -> None:
        """Assign a later step for the node, if it is time to.

        All ranks do so at the same step, each for a different later one. So they delay one step
        together, and not all steps in turn. That is never the first, which may be only a peek.
        """
        if self._helpers < 2 or self._local_rank >= self._helpers:
            return
        step = (position - self._positions.start) // self._positions.step
        later = step + self._lead + self._local_rank
        if step % self._helpers == 1 and later < len(self._positions):
            self.get(self._positions[later], assign)
