"""The ordinary mode: floating-point sums in node-shared memory, each rank reducing its slice."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.hierarchy import Hierarchy
from hpcload.comm.lane import Lane
from hpcload.comm.shared import allocate_rows
from hpcload.comm.world import World, context_of
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.reducer import Part, Reducer, Slot
from hpcload.kernels.accumulate import accumulate, blend
from hpcload.kernels.combine import Op

_Floats = NDArray[np.float64]

_ONE = np.ones(1)
_RESCALE = 2.0**600
_CACHED = 1 << 25  # bytes: larger gradients leave the caches between two passes


def norm_of(values: NDArray[Any], squares: float | None = None) -> float:
    """Return the L2 norm of a flat array, even where its squares leave the range of float64."""
    squares = blend(values[None], _ONE, None) if squares is None else squares
    if values.itemsize == 4 or 1e-280 < squares < math.inf:
        return math.sqrt(squares)
    scale = _RESCALE if squares < 1 else 1 / _RESCALE
    return math.sqrt(blend(values[None], _ONE * scale, None)) / scale


class Scales:
    """Tells what each buffer of a node counts for in the mean. Collective to make."""

    def __init__(self, channel: Channel, what: str) -> None:
        heads = allocate_rows(channel, 16, what).view(np.float64)
        self._head = heads[channel.topology.local_rank]
        self._heads, self._units = heads[:, :2], heads[:, 1]
        self._seen: list[list[float]] = []
        self._shares: _Floats = np.empty(0)
        self.total = None if channel.one_node else np.zeros(1)

    def post(self, weight: float, unit: float) -> None:
        """Show this rank's total weight, and the unit of its buffer.

        A sync point must follow, which sums `total`.
        """
        self._head[0], self._head[1] = weight, unit
        if self.total is not None:
            self.total[0] = weight

    def shares(self) -> _Floats:
        """Return a factor for each rank of the node."""
        total, units = self.total, self._units
        if total is None:
            if (heads := self._heads.tolist()) != self._seen:  # most steps weigh as the last did
                self._seen, self._shares = heads, units / math.fsum(weight for weight, _ in heads)
            return self._shares
        return units / float(total[0]) if total[0] else np.zeros(len(units))


class Piece(NamedTuple):
    """This rank's part of a bucket, and its way to the other nodes."""

    part: Part
    lane: Lane
    place: int  # among the partial norms


class WeightedReducer(Reducer):
    """A rank's buffer holds the sum of weight * gradient, divided by a unit.

    The unit is the first weight, doubled until it covers the total. So one add is an exact copy,
    equal weights add exactly, and the buffer cannot overflow.
    """

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        super().__init__(world, what, forms, options)
        channel, topology = self._channel, self._channel.topology
        self._local = topology.local_rank
        # Only lanes leave the values within a node unrounded.
        self._whole = options.algorithm in ("mpi", "ring") and not options.compression
        self._rows = {
            dtype: allocate_rows(channel, n * dtype.itemsize, what).view(dtype)[:, :n]
            for dtype, n in self.lengths.items()
        }
        self.results = [self._rows[s.dtype][self._local, s.start : s.stop] for s in self.slots]
        self._uncached = sum(rows.nbytes for rows in self._rows.values()) > _CACHED
        self._buckets = self._cut()
        self._scales = Scales(channel, what)
        self._summed = self._scales.total
        count = len(self._buckets) * topology.lanes
        self._norms = allocate_rows(channel, 8 * count, what).view(np.float64)[0, :count]
        self._pieces = [
            self._share(b, context_of(world).allreducer.hierarchy)
            for b in range(len(self._buckets))
        ]
        self.parts = [piece.part for pieces in self._pieces for piece in pieces]

    def _cut(self) -> list[Slot]:
        """Return the buckets."""
        return [Slot(dtype, 0, length) for dtype, length in self.lengths.items()]

    def _mean_of(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return where the mean of the node's `rows` is formed."""
        return np.asarray(rows[self._local])

    def _share(self, bucket: int, hierarchy: Hierarchy) -> list[Piece]:
        (dtype, start, stop), first = self._buckets[bucket], bucket * self._channel.topology.lanes
        pieces = []
        for number, span, lane in hierarchy.slices(stop - start):
            rows = self._rows[dtype][:, start:stop][:, span]
            pieces.append(
                Piece(Part(start + span.start, self._mean_of(rows), rows), lane, first + number)
            )
        return pieces

    def clear(self) -> None:
        super().clear()
        self._unit = 0.0
        self._held_in = [0.0] * len(self.slots)  # the unit at each array's last put

    def begin(self, weight: float) -> None:
        super().begin(weight)
        self._unit = self._unit or weight
        while self._unit < self.weight:
            self._unit *= 2
        self._factor = weight / self._unit

    def _put(self, k: int, values: NDArray[Any], scale: float) -> bool:
        keep, self._held_in[k] = self._held_in[k] / self._unit, self._unit
        return accumulate(self.results[k], values, keep, self._factor * scale, self._uncached)

    def _settle(self, k: int) -> None:
        """Bring an array that the latest adds left out to the present unit."""
        if self._held_in[k] == self._unit:
            return
        if self._held_in[k]:
            self.results[k] *= self._held_in[k] / self._unit
        else:
            self.results[k][:] = 0
        self._held_in[k] = self._unit

    def _prepare(self) -> None:
        if self._held_in.count(self._unit) < len(self.slots):
            for k in range(len(self.slots)):
                self._settle(k)
        self._scales.post(self.weight, self._unit)

    def _blend(self, pieces: list[Piece], shares: NDArray[Any]) -> None:
        for (_, mean, rows), lane, place in pieces:
            squares: float | None = blend(rows, shares, mean[None])
            if not self._channel.one_node:
                if self.options.compression and mean.itemsize == 4:
                    lane.allreduce_narrow(mean)
                else:
                    lane.group.allreduce(mean, Op.SUM, 1, self.options.algorithm)
                squares = None
            self._norms[place] = norm_of(mean, squares)

    def _norm(self) -> float:
        # Every node holds the whole mean by now, so the norm needs no traffic.
        self._channel.mailboxes.barrier()
        return math.hypot(*self._norms.tolist())

    def _scatter(self, early: bool, spoilt: bool) -> float:
        shares = self._scales.shares()
        if self._whole:
            norm = self._exchange_whole(shares[self._local : self._local + 1])
            self._channel.mailboxes.barrier()
            return norm
        for pieces in self._pieces:
            self._blend(pieces, shares)
        return self._norm()

    def _exchange_whole(self, share: NDArray[Any]) -> float:
        allreducer = context_of(self._world).allreducer
        mine = [rows[self._local] for rows in self._rows.values()]
        for flat in mine:
            blend(flat[None], share, flat[None])
            allreducer.allreduce(flat, "sum", self.options.algorithm)
        return math.hypot(*map(norm_of, mine))

    def _allreduce(self, early: bool, spoilt: bool) -> float:
        if not self._whole:
            return super()._allreduce(early, spoilt)
        return self._clip_own(
            [rows[self._local] for rows in self._rows.values()], self._scatter(early, spoilt)
        )
