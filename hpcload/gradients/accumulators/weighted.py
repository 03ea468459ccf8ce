"""The ordinary mode: floating-point sums, in memory that a node's ranks share."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import allocate_rows
from hpcload.comm.world import World, channel_of
from hpcload.gradients.layout import Layout
from hpcload.kernels.accumulate import accumulate

_CACHED = 1 << 25  # bytes: larger gradients leave the caches between two passes


class Scales:
    """Tells what each buffer of a node counts for in the mean. Collective to make."""

    def __init__(self, channel: Channel, what: str) -> None:
        heads = allocate_rows(channel, 16, what).view(np.float64)
        self._head = heads[channel.topology.local_rank]
        self._heads = heads[:, :2]
        self._units = heads[:, 1]
        self._seen: list[list[float]] = []
        self._shares: NDArray[np.float64] = np.empty(0)
        self.total = None if channel.one_node else np.zeros(1)

    def post(self, weight: float, unit: float) -> None:
        """Show this rank's total weight, and the unit of its buffer.

        A sync point must follow, which sums `total`.
        """
        self._head[0] = weight
        self._head[1] = unit
        if self.total is not None:
            self.total[0] = weight

    def shares(self) -> NDArray[np.float64]:
        """Return a factor for each rank of the node."""
        if self.total is None:
            heads = self._heads.tolist()
            if heads != self._seen:  # most steps weigh as the last did
                self._seen = heads
                self._shares = self._units / math.fsum(weight for weight, _ in heads)
            return self._shares
        if not self.total[0]:
            return np.zeros(len(self._units))
        return self._units / float(self.total[0])


class WeightedAccumulator:
    """An `Accumulator` whose row holds the sum of weight * gradient, divided by a `unit`.

    The unit is the first weight, doubled until it covers the total. So one add is an exact copy,
    equal weights add exactly, and the buffer cannot overflow. Collective to make.

    `spans` are the parts of some arrays that only this rank reduces. In a first add, `put_stable`
    leaves those uncopied, and the transport reads them from `stable`.
    """

    def __init__(self, world: World, what: str, layout: Layout, spans: dict[int, slice]) -> None:
        channel = channel_of(world)
        self.layout = layout
        self.spans = spans
        self.rows = {  # one for each rank of the node
            dtype: allocate_rows(channel, length * dtype.itemsize, what).view(dtype)[:, :length]
            for dtype, length in layout.lengths.items()
        }
        self.results = [
            self.rows[dtype][world.local_rank, start:stop] for dtype, start, stop in layout.slots
        ]
        self.uncached = sum(rows.nbytes for rows in self.rows.values()) > _CACHED
        self.scales = Scales(channel, what)
        self.clear()

    def clear(self) -> None:
        self.not_finite: int | None = None
        self.unit = 0.0
        self.total = 0.0
        self.stable: dict[int, NDArray[Any]] = {}
        self._units_at_put = [0.0] * len(self.results)  # the unit at each array's last put

    def begin(self, weight: float, total: float) -> None:
        while self.stable:
            k, values = self.stable.popitem()
            self._copy(k, values, self.spans[k])
        self.total = total
        self._is_first = not self.unit
        if self._is_first:
            self.unit = weight
        while self.unit < total:
            self.unit *= 2
        self._factor = weight / self.unit

    def put(self, k: int, values: NDArray[Any], scale: float) -> None:
        keep = self._units_at_put[k] / self.unit
        self._units_at_put[k] = self.unit
        if not accumulate(self.results[k], values, keep, self._factor * scale, self.uncached):
            self._flag(k)

    def put_stable(self, k: int, values: NDArray[Any]) -> None:
        if k not in self.spans or not self._is_first:
            self.put(k, values, 1.0)
            return
        span = self.spans[k]
        flat = values.ravel()
        self.stable[k] = flat
        self._units_at_put[k] = self.unit
        if span.start:
            self._copy(k, flat, slice(span.start))
        if span.stop < len(flat):
            self._copy(k, flat, slice(span.stop, None))

    def _copy(self, k: int, values: NDArray[Any], span: slice) -> None:
        if not accumulate(self.results[k][span], values[span], 0, 1, self.uncached):
            self._flag(k)

    def _flag(self, k: int) -> None:
        if self.not_finite is None:
            self.not_finite = k

    def check_stable(self) -> None:
        """Look for NaN and infinity in what no copy has passed over."""
        for k, values in self.stable.items():
            if not np.isfinite(values).all():
                self._flag(k)

    def flush(self) -> None:
        """Do nothing, since `put` holds no array."""

    def seal(self, total: float) -> NDArray[Any] | None:
        if self._units_at_put.count(self.unit) < len(self.results):
            for k in range(len(self.results)):
                self._settle(k)
        self.scales.post(total, self.unit)
        return self.scales.total

    def _settle(self, k: int) -> None:
        """Bring an array that the latest adds left out to the present unit."""
        if self._units_at_put[k] == self.unit:
            return
        if self._units_at_put[k]:
            self.results[k] *= self._units_at_put[k] / self.unit
        else:
            self.results[k][:] = 0
        self._units_at_put[k] = self.unit
