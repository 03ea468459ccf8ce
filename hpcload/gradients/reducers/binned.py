"""The reproducible mode: sums of whole-number digits, which no order or grouping changes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.shared import allocate_rows
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.reducer import Part, Reducer
from hpcload.gradients.reducers.weighted import norm_of
from hpcload.kernels.accumulate import accumulate
from hpcload.kernels.bins import MAX_TERMS, align, deposit, withdraw
from hpcload.reproducibility import AddCheck, Reproducibility

_ONE = np.ones(1)
_NO_OVERFLOW = 1e200  # as the weight of any float32


class _Bins:
    """The sums of `length` elements, and room for their mean, with a row for each local rank."""

    def __init__(self, world: World, what: str, length: int, dtype: np.dtype[Any]) -> None:
        self._allreducer, channel = context_of(world).allreducer, channel_of(world)
        self._local, depth = world.local_rank, 2 if dtype.itemsize == 4 else 3
        self._all_levels = allocate_rows(channel, length, what)[:, :length]
        digits = allocate_rows(channel, 8 * depth * length, what).view(np.float64)
        self._all_digits = digits[:, : depth * length].reshape(len(digits), depth, length)
        self._means = allocate_rows(channel, length * dtype.itemsize, what).view(dtype)[:, :length]
        self.levels, self.digits = self._all_levels[self._local], self._all_digits[self._local]
        self.mean = self._means[self._local]
        self._spans = [span for _, span, _ in self._allreducer.hierarchy.slices(length)]
        self.parts = [Part(s.start, self.mean[s], self._means[:, s]) for s in self._spans]

    def read_all(self) -> float:
        """Return the first sum of a node, as each of its ranks can for itself."""
        withdraw(self._all_levels, self._all_digits, 1.0, self.mean[None])
        return float(self.mean[0])

    def reduce_in_node(self, factor: float, lone: NDArray[np.float64]) -> None:
        """Write this rank's slice of the mean to every rank of the node."""
        for part in self._spans:
            levels, digits = self._all_levels[:, part], self._all_digits[:, :, part]
            withdraw(levels, digits, factor, self._means[:, part], lone)

    def reduce_by(self, algorithm: str, factor: float) -> None:
        """Find the whole mean through allreduce. Collective."""
        highest = self.levels.copy()
        self._allreducer.allreduce(highest, "max", algorithm)
        align(self.levels, self.digits, highest)
        self._allreducer.allreduce(self.digits, "sum", algorithm)
        withdraw(highest[None], self.digits[None], factor, self.mean[None])


class BinnedReducer(Reducer):
    """The weights are summed in the same way as the gradients.

    Within one node a rank's first float32 add is only copied, and turned into digits once a second
    comes or as it is reduced. Digits take four times the room, and many steps have just one add.
    """

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        super().__init__(world, what, forms, options)
        record = context_of(world).attribute(Reproducibility)
        record.compare(self._channel)
        self._check_adds = AddCheck(record, self._channel)
        self._total = _Bins(world, what, 1, np.dtype(np.float64))
        self._bins = {dtype: _Bins(world, what, n, dtype) for dtype, n in self.lengths.items()}
        parts = [(self._bins[slot.dtype], slice(slot.start, slot.stop)) for slot in self.slots]
        self._sums = [(bins.levels[part], bins.digits[:, part]) for bins, part in parts]
        self.results = [bins.mean[part] for bins, part in parts]
        self.parts = [part for bins in self._bins.values() for part in bins.parts]
        self._in_node = self._channel.one_node and options.algorithm in ("auto", "hierarchical")
        self._defers = self._in_node and list(self.lengths) == [np.float32]
        self._all_lone = allocate_rows(self._channel, 8, what).view(np.float64)[:, 0]

    def clear(self) -> None:
        super().clear()
        self._lone = 0.0  # the weight of the add that `results` hold, if they hold one

    def begin(self, weight: float) -> None:
        if self.adds >= (most := MAX_TERMS // self._channel.size):
            raise ArgumentError(f"A reproducible step takes {most:,} adds a rank at most.")
        deposit(self._total.levels, self._total.digits, _ONE, weight, self.adds == 0)
        for k, have in enumerate(self._have) if self._lone else ():
            if have:
                deposit(*self._sums[k], self.results[k], self._lone, True)
        self._lone = 0.0
        super().begin(weight)
        self._factor = weight

    def _put(self, k: int, values: NDArray[Any], scale: float) -> bool:
        weight = self._factor * scale
        if self._defers and self.adds == 1 and 0 < weight < _NO_OVERFLOW:
            self._lone = weight
            return accumulate(self.results[k], values, 0, 1)
        return deposit(*self._sums[k], values, weight, not self._have[k])

    def _prepare(self) -> None:
        self._check_adds(self.adds, self.weightless)
        if not all(self._have):
            for k, (levels, digits) in enumerate(self._sums):
                if not self._have[k]:
                    levels[:], digits[:], self.results[k][:] = 0, 0, 0
        self._all_lone[self._world.local_rank] = self._lone
        if not self.adds:
            self._total.levels[:], self._total.digits[:] = 0, 0

    def _scatter(self, early: bool, spoilt: bool) -> float:
        norm = self._exchange()
        self._channel.mailboxes.barrier()  # until all have read their means for the norm
        return norm

    def _allreduce(self, early: bool, spoilt: bool) -> float:
        return self._clip_own([bins.mean for bins in self._bins.values()], self._exchange())

    def _exchange(self) -> float:
        algorithm = self.options.algorithm
        if self._in_node:
            factor = 1 / self._total.read_all()
            for bins in self._bins.values():
                bins.reduce_in_node(factor, self._all_lone.copy())
            self._channel.mailboxes.barrier()
        else:
            self._total.reduce_by(algorithm, 1.0)
            for bins in self._bins.values():
                bins.reduce_by(algorithm, 1 / float(self._total.mean[0]))
        # Each rank takes the whole norm: slices would tie its rounding to the rank count.
        return math.hypot(*(norm_of(bins.mean) for bins in self._bins.values()))
