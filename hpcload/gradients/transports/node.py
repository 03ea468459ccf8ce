"""The ordinary mode for float32 on one node, in as few passes over memory as may be."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.accumulators.weighted import WeightedAccumulator
from hpcload.gradients.layout import Layout
from hpcload.gradients.options import Options
from hpcload.gradients.transports.norms import NodeNorms
from hpcload.kernels.accumulate import blend, spread

_MIN_SPAN = 1 << 14  # elements: a shorter copy takes less time than the Python to avoid it
_BLOCK = 1 << 18  # elements that stay in the caches between two kernels
_SEVERAL = -1


class _Block(NamedTuple):
    """A stretch of this rank's slice. Unless `k` is `_SEVERAL`, it is `span` of that one array."""

    rows: NDArray[Any]
    other: NDArray[Any]  # the next rank's row
    k: int
    span: slice


def _own_slice(world: World, layout: Layout) -> slice:
    """Return the part of the one buffer that this rank reduces."""
    slices = context_of(world).allreducer.hierarchy.slices(layout.buffers[0].stop)
    if slices:
        return slices[0][1]
    return slice(0, 0)


def own_spans(world: World, layout: Layout) -> dict[int, slice]:
    """Return the arrays' spans within this rank's slice, if long enough to read in place."""
    mine = _own_slice(world, layout)
    spans = {}
    for k, (_, start, stop) in enumerate(layout.slots):
        first = max(mine.start, start)
        last = min(mine.stop, stop)
        if last - first >= _MIN_SPAN:
            spans[k] = slice(first - start, last - start)
    return spans


def _cut(mine: slice, sums: WeightedAccumulator) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the stop and the array of each block. Some are empty."""
    done = mine.start
    for k, span in sums.spans.items():
        origin = sums.layout.slots[k].start
        yield done, origin + span.start, _SEVERAL
        done = origin + span.stop
        for start in range(origin + span.start, done, _BLOCK):
            yield start, min(start + _BLOCK, done), k
    yield done, mine.stop, _SEVERAL


class NodeTransport:
    """A `Transport` that reads this rank's stable arrays in place. Collective to make.

    It takes one pass over memory, or two if the mean is clipped, which it expects if the last one
    was. The bits depend neither on that guess nor on which arrays were read in place.
    """

    def __init__(
        self, world: World, what: str, sums: WeightedAccumulator, options: Options
    ) -> None:
        self._mailboxes = channel_of(world).mailboxes
        self._local = world.local_rank
        self._sums = sums
        self._options = options
        self._norms = NodeNorms(channel_of(world), what, world.local_size)
        self._was_clipped = False
        self._blocks: list[_Block] = []
        [buffers] = sums.rows.values()
        for start, stop, k in _cut(_own_slice(world, sums.layout), sums):
            if start < stop:
                rows = buffers[:, start:stop]
                other = rows[(self._local + 1) % len(rows), None]
                origin = 0
                if k != _SEVERAL:
                    origin = sums.layout.slots[k].start
                self._blocks.append(_Block(rows, other, k, slice(start - origin, stop - origin)))

    def exchange(self) -> float:
        shares = self._sums.scales.shares()
        stable = self._sums.stable
        uncached = self._sums.uncached
        expects_clip = self._was_clipped
        squares = 0.0  # no square of a float32 overflows
        for rows, other, k, span in self._blocks:
            if k not in stable and expects_clip:
                squares += blend(rows, shares, None)  # only the norm, for now
            elif k not in stable:
                squares += blend(rows, shares, rows)
            elif expects_clip:
                # The mean waits for its factor in a row that is being read anyway.
                squares += blend(rows, shares, other, 1, stable[k][span], self._local)
            elif uncached and len(rows) > 1:
                # The others' rows are being read anyway. Ours is then written unread.
                squares += blend(rows, shares, rows, 1, stable[k][span], self._local, True)
                spread(other, 1, rows[self._local, None], 0)
            else:
                squares += blend(rows, shares, rows, 1, stable[k][span], self._local)
        self._norms.parts[self._local] = math.sqrt(squares)
        norm = self._norms.whole()
        if not math.isfinite(norm):
            self._sums.check_stable()
            return norm
        factor = self._options.clip(norm)
        self._was_clipped = factor != 1
        if expects_clip or factor != 1:
            cold = -1  # the row that is written past the caches, if any
            if uncached:
                cold = self._local
            for rows, other, k, _ in self._blocks:
                if expects_clip and k not in stable:
                    blend(rows, shares, rows, factor)
                else:
                    spread(other, factor, rows, cold)
            self._mailboxes.barrier()
        return norm
