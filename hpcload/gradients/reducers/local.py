"""The ordinary mode for float32 on one node, in as few passes over memory as may be."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, context_of
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.weighted import WeightedReducer
from hpcload.kernels.accumulate import accumulate, blend, spread

_LEAST = 1 << 14  # elements: a shorter copy takes less time than the Python to avoid it
_BLOCK = 1 << 18  # elements that stay in the caches between two kernels


class _Stretch(NamedTuple):
    """A stretch of this rank's slice. Unless `k` is None, it is `span` of that one array."""

    rows: NDArray[Any]
    other: NDArray[Any]  # the next rank's row
    k: int | None
    span: slice


class LocalReducer(WeightedReducer):
    """No other rank reads the slice that this one reduces, so lent arrays need no copy there."""

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        super().__init__(world, what, forms, options)
        self._stretches: list[_Stretch] = []
        self._spans: dict[int, slice] = {}  # of the arrays that are worth borrowing
        for _, mine, _ in context_of(world).allreducer.hierarchy.slices(self._buckets[0].stop):
            done = mine.start
            for k, (_, start, stop) in enumerate(self.slots):
                first, last = max(mine.start, start), min(mine.stop, stop)
                if last - first >= _LEAST:
                    self._spans[k] = slice(first - start, last - start)
                    self._add_stretch(done, first)
                    for at in range(first, done := last, _BLOCK):
                        self._add_stretch(at, min(at + _BLOCK, last), k)
            self._add_stretch(done, mine.stop)

    def _add_stretch(self, start: int, stop: int, k: int | None = None) -> None:
        if start < stop:
            rows, origin = (
                self._rows[self._buckets[0].dtype][:, start:stop],
                0 if k is None else self.slots[k].start,
            )
            other = rows[(self._local + 1) % len(rows), None]
            self._stretches.append(_Stretch(rows, other, k, slice(start - origin, stop - origin)))

    def clear(self) -> None:
        super().clear()
        self._lent: dict[Any, NDArray[Any]] = {}

    def begin(self, weight: float) -> None:
        while self._lent:
            k, values = self._lent.popitem()
            self._copy(k, values, self._spans[k])
        super().begin(weight)

    def lend(self, k: int, values: NDArray[Any]) -> None:
        if k not in self._spans or self.adds > 1:
            self.put(k, values)
            return
        span, flat = self._spans[k], values.ravel()
        self._lent[k], self._held_in[k], self._have[k] = flat, self._unit, True
        if span.start:
            self._copy(k, flat, slice(span.start))
        if span.stop < len(flat):
            self._copy(k, flat, slice(span.stop, None))

    def _copy(self, k: int, values: NDArray[Any], span: slice) -> None:
        if not accumulate(self.results[k][span], values[span], 0, 1, self._uncached):
            self._flag(k)

    def _scatter(self, early: bool, spoilt: bool) -> float:
        for k, values in self._lent.items():
            self._copy(k, values, self._spans[k])
        return super()._scatter(early, spoilt)

    def _allreduce(self, early: bool, spoilt: bool) -> float:
        """Take one pass, or two if there is clipping. Neither guess nor loan changes a bit."""
        mailboxes, shares, lent = self._channel.mailboxes, self._scales.shares(), self._lent
        wary = self.options.clip(self.norm or 0) != 1  # as the last step was clipped
        cold = self._local if self._uncached else -1
        squares = 0.0  # no square of a float32 overflows
        for rows, other, k, span in self._stretches:
            if k not in lent:
                squares += blend(rows, shares, None if wary else rows)
            elif wary:
                # The mean waits for its factor in a row that is being read anyway.
                squares += blend(rows, shares, other, 1, lent[k][span], self._local)
            elif self._uncached and len(rows) > 1:
                # The others' rows are being read anyway. Ours is then written unread.
                squares += blend(rows, shares, rows, 1, lent[k][span], self._local, True)
                spread(other, 1, rows[self._local, None], 0)
            else:
                squares += blend(rows, shares, rows, 1, lent[k][span], self._local)
        self._norms[self._local] = math.sqrt(squares)
        mailboxes.barrier()
        norm = math.hypot(*self._norms.tolist())
        factor = self.options.clip(norm)
        if math.isfinite(norm) and (wary or factor != 1):
            for rows, other, k, _ in self._stretches:
                if wary and k not in lent:
                    blend(rows, shares, rows, factor)
                else:
                    spread(other, factor, rows, cold)
            mailboxes.barrier()
        return norm

    def _late_culprit(self) -> int:
        if self.norm is None or math.isfinite(self.norm):
            return 0
        for k, values in self._lent.items():
            if not np.isfinite(values).all():
                self._flag(k)
        return self._channel.agree(self.call.what, self._culprit())[1]
