"""One epoch's steps as one rank sees them: pure functions of a position, needing no MPI."""

import abc
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, integer
from hpcload.kernels.shards import assign_by_locality, block
from hpcload.loader.order.node_plans import Node, Plans
from hpcload.store.schema import Indices, cuts

_AT_ONCE = 16384  # indices: enough to pay for a call, few enough to stay in cache


class Batching(NamedTuple):
    """How an order is cut into steps, and a step into the ranks' shares."""

    rank: int
    size: int
    total: int  # samples a step, over all ranks
    micro: int | None
    drop_last: bool

    def share(self, count: int) -> tuple[int, int]:
        """Return this rank's part of a global batch of `count` samples, in whole micro-batches."""
        unit = self.micro or 1
        first, last = block(-(-count // unit), self.size, self.rank)
        return min(first * unit, count), min(last * unit, count)


def global_size(size: int, batch_size: int | None, global_batch_size: int | None) -> int:
    """Return the samples a step, from whichever of the two sizes was given."""
    if (batch_size is None) == (global_batch_size is None):
        raise ArgumentError("Give exactly one of batch_size (a rank) and global_batch_size.")
    if batch_size is None:
        return integer("global_batch_size", global_batch_size, 1)
    return size * integer("batch_size", batch_size, 1)


def as_draws(samples: Indices, repeats: Indices, rows: int) -> Indices:
    """Return draws, as `Epoch` takes them. `repeats` tells the turns of one sample apart."""
    return samples + repeats % ((2**63 - 1) // max(rows, 1)) * rows


class MicroBatch(NamedTuple):
    """Some rows of a rank's share, and a place in the epoch that no rank count changes."""

    start: int
    stop: int
    place: int
    number: int  # among those of the global batch


class Order(Protocol):
    """The samples of an epoch, by position."""

    def __len__(self) -> int: ...
    def __getitem__(self, positions: Indices, /) -> Indices: ...


class InOrder:
    """range(n), unshuffled."""

    def __init__(self, n: int) -> None:
        self._n = n

    def __len__(self) -> int:
        return self._n

    def __getitem__(self, positions: Indices) -> Indices:
        return positions


class Epoch:
    """Steps through one global order, from position `start`; each rank takes a block of a step.

    An order that repeats samples is of *draws*: a sample plus a multiple of the number of `rows`.
    Random numbers depend on the draw, so that repeats get different ones.
    """

    def __init__(self, order: Order, batching: Batching, start: int, rows: int = 0) -> None:
        self._rows = rows
        self._order, self._batching, self._length = order, batching, len(order)
        self.stride = batching.total
        self.grouped = batching.micro is not None  # into micro-batches that need no rank count
        left = max(self._length - start, 0)
        self.end = start + (left - left % self.stride if batching.drop_last else left)
        self._ahead: tuple[int, list[Indices]] = 0, []

    def detached(self) -> "Epoch":
        """Return the same steps, for a thread that goes through them at a pace of its own."""
        return copy.copy(self)  # its caches are replaced, and never changed in place

    def samples_of(self, draws: Indices) -> Indices:
        """Return the sample of each draw."""
        return draws % self._rows if self._rows else draws

    def share(self, position: int) -> Indices:
        """Return this rank's samples of the step that begins at `position`."""
        return self.samples_of(self.draws(position))

    @property
    def largest_share(self) -> int:
        """The most samples that any rank takes in a step."""
        unit = self._batching.micro or 1
        return -(-self.stride // (unit * self._batching.size)) * unit

    def draws(self, position: int) -> Indices:
        """Return this rank's draws of the step that begins at `position`."""
        first, shares = self._ahead
        step = (position - first) // self.stride
        if 0 <= step < len(shares):
            return shares[step]
        mine = np.arange(*self._batching.share(min(self.stride, self._length - position)))
        steps = max(min((self._length - position) // self.stride, _AT_ONCE // (len(mine) + 16)), 1)
        positions = position + mine + self.stride * np.arange(steps)[:, None]
        shares = list(self._order[positions])
        self._ahead = position, shares
        return shares[0]

    def samples(self, start: int, stop: int) -> int:
        """Return how many samples all ranks take between two positions."""
        return stop - start

    def rows(self, position: int) -> int:
        """Return how many samples this rank takes in the step."""
        first, last = self._batching.share(min(self.stride, self._length - position))
        return last - first

    def total(self, position: int) -> int:
        """Return how many samples all ranks take in the step."""
        return self.samples(position, min(position + self.stride, self._length))

    def count_micro_batches(self, position: int) -> int:
        """Return how many micro-batches all ranks take in the step, or 0 if it is not `grouped`."""
        micro = self._batching.micro
        return -(-self.total(position) // micro) if micro else 0

    def first_sample(self, position: int) -> int:
        """Return a sample of the step, from which a rank with no rows learns their shape."""
        return int(self.samples_of(self._order[np.array([position])])[0])

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        """Cut this rank's share of the step, which has `count` rows."""
        size = self._batching.micro or sys.maxsize
        place = self._first_place(position)
        starts = enumerate(range(0, count, size), self._first_number(position, size))
        return [MicroBatch(k, k + size, place + k, number) for number, k in starts]

    def _first_number(self, position: int, size: int) -> int:
        return (self._first_place(position) - position) // size

    def _first_place(self, position: int) -> int:
        return position + self._batching.share(min(self.stride, self._length - position))[0]


class AssignedEpoch(Epoch, abc.ABC):
    """Steps in which a share depends on the whole global batch. A `node` shares that work."""

    _WORDS = 1  # to allow in a plan, for each sample of the largest even share

    def __init__(
        self, order: Order, batching: Batching, start: int, rows: int, node: Node | None
    ) -> None:
        super().__init__(order, batching, start, rows)
        node = node or Node.of_one(batching.rank)
        positions, name = range(start, self.end, self.stride), f"{self.stride} {batching.micro}"
        words = self._WORDS * (self.largest_share + 16)  # small shares by cost vary the most
        self._plans = Plans(node, batching.rank, positions, words, name)

    def detached(self) -> Epoch:
        other = copy.copy(self)
        other._plans = self._plans.alone()  # noqa: SLF001 - of this class
        return other

    @abc.abstractmethod
    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        """Return the plan of each of some ranks of this node, for a step."""

    def rows(self, position: int) -> int:
        return len(self.draws(position))

    def _plan(self, position: int) -> Indices:
        plan = self._plans.get(position, self._assign)
        self._plans.work_ahead(position, self._assign)
        return plan

    def _pieces(self, position: int) -> Iterator[Indices]:
        """Yield the draws of a step, a cacheful at a time."""
        piece = _AT_ONCE * (16 if self._rows else 1)  # a mixture pays a call for each source
        for first, last in cuts(0, min(self.stride, self._length - position), piece):
            yield self._order[np.arange(position + first, position + last)]


class LocalityEpoch(AssignedEpoch):
    """The same global batches, assigned so that a node takes first the samples that it holds."""

    def __init__(
        self,
        order: Order,
        batching: Batching,
        start: int,
        owners: Callable[[Indices], Indices],
        node_of: NDArray[np.int32],
        rows: int = 0,
        node: Node | None = None,
    ) -> None:
        super().__init__(order, batching, start, rows, node)
        self._owners, self._node_of = owners, node_of

    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        pieces = ((each, self._owners(self.samples_of(each))) for each in self._pieces(position))
        total, home = min(self.stride, self._length - position), self._node_of[ranks[0]]
        shares = assign_by_locality(pieces, total, self._node_of, home)
        return [shares[rank] for rank in ranks]

    def draws(self, position: int) -> Indices:
        return self._plan(position)


class LocalEpoch(Epoch):
    """Each rank steps through its own shard. A position counts rows of one shard."""

    def __init__(self, order: Order, batching: Batching, start: int, counts: Indices) -> None:
        alone = batching._replace(rank=0, size=1, total=batching.total // batching.size)
        length = counts.min() if batching.drop_last else counts.max()
        super().__init__(InOrder(int(length)), alone, start)
        self._shard, self._counts = order, counts
        self._rank = batching.rank
        self._before = int(counts[: batching.rank].sum())

    def samples(self, start: int, stop: int) -> int:
        return int((self._counts.clip(start, stop) - start).sum())

    def draws(self, position: int) -> Indices:
        return self._shard[np.arange(position, min(position + self.stride, len(self._shard)))]

    def _first_place(self, position: int) -> int:
        return self._before + position

    def rows(self, position: int) -> int:
        return min(max(len(self._shard) - position, 0), self.stride)

    def count_micro_batches(self, position: int) -> int:
        micro = self._batching.micro
        return int(self._micro_batches_by_rank(position, micro).sum()) if micro else 0

    def _first_number(self, position: int, size: int) -> int:
        return int(self._micro_batches_by_rank(position, size)[: self._rank].sum())

    def _micro_batches_by_rank(self, position: int, size: int) -> Indices:
        rows: Indices = (self._counts - position).clip(0, self.stride)
        return -(-rows // size)
