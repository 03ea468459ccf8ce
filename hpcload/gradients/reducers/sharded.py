"""Form each slice of the mean only on the rank that owns it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, context_of
from hpcload.gradients.reducers.reducer import Options, Part, Slice, Slot
from hpcload.gradients.reducers.weighted import WeightedReducer, norm_of
from hpcload.kernels.accumulate import blend


class ShardedReducer(WeightedReducer):
    """For `reduce_scatter` alone, after which `results` hold the mean in this rank's `slices`."""

    def __init__(
        self,
        world: World,
        what: str,
        forms: Mapping[Any, tuple[int, Any]],
        options: Options,
        slices: Sequence[Sequence[Slice]],
    ) -> None:
        super().__init__(world, what, forms, options)
        owned: dict[int | None, list[Slot]] = {}
        for (dtype, at, _), each in zip(self.slots, slices, strict=True):
            for rank, start, stop in each:
                slots = owned.setdefault(rank, [])
                joins = slots and slots[-1].dtype == dtype and slots[-1].stop == at + start
                slots.append(Slot(dtype, slots.pop().start if joins else at + start, at + stop))

        def parts(rank: int | None) -> list[Part]:
            cuts = (
                (s.start, self._rows[s.dtype][:, s.start : s.stop]) for s in owned.get(rank, ())
            )
            return [Part(start, rows[self._local], rows) for start, rows in cuts]

        lanes = context_of(world).allreducer.hierarchy.lanes.values()
        self._lanes = [(lane, [parts(rank) for rank in lane.owners]) for lane in lanes]
        self.parts = parts(world.rank)

    def takes_at_once(self, last: bool) -> bool:
        return True  # so that a rank never holds a second gradient of the whole model

    def _scatter(self, early: bool, spoilt: bool) -> float:
        channel, shares = self._channel, self._scales.shares()
        norms = []
        for lane, by_node in self._lanes:
            for _, mean, rows in (part for parts in by_node for part in parts):
                norms.append(norm_of(mean, blend(rows, shares, mean[None])))
            if not channel.one_node:
                means: list[list[NDArray[Any]]] = [[p.mean for p in parts] for parts in by_node]
                lane.reduce_scatter(means, bool(self.options.compression))
        if not channel.one_node:
            norms = [norm_of(part.mean) for part in self.parts]
        self._norms[self._local] = math.hypot(*norms)
        if channel.one_node:
            return self._norm()
        nodes = np.zeros(channel.topology.num_nodes)
        nodes[channel.topology.node] = self._norm()
        context_of(self._world).allreducer.allreduce(nodes, "max", "auto")
        return math.hypot(*nodes.tolist())
