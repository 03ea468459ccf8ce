"""Form each slice of the mean only on the rank that owns it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, context_of
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.reducer import Part, Slice, Slot
from hpcload.gradients.reducers.weighted import WeightedReducer, norm_of
from hpcload.kernels.accumulate import blend


class Stretch(NamedTuple):
    """A span of the flat buffer, the rank that needs its sum, and the arrays that it touches."""

    span: Slot
    owner: int
    members: list[int]


def stretches(
    slots: Sequence[Slot], slices: Sequence[Sequence[Slice]], enough: float = math.inf
) -> list[Stretch]:
    """Join each slice to the one before, if that adjoins, has its owner and not `enough` bytes."""
    found: list[Stretch] = []
    for k, ((dtype, at, _), each) in enumerate(zip(slots, slices, strict=True)):
        for owner, start, stop in each:
            new = Stretch(Slot(dtype, at + start, at + stop), owner, [k])
            if found and (last := found[-1]).owner == owner:
                room = (last.span.stop - last.span.start) * dtype.itemsize < enough
                if room and last.span.dtype == dtype and last.span.stop == at + start:
                    span = found.pop().span._replace(stop=at + stop)
                    new = Stretch(span, owner, [*last.members, k])
            found.append(new)
    return found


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
        for span, owner, _ in stretches(self.slots, slices):
            owned.setdefault(owner, []).append(span)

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
                squares = blend(rows, shares, mean[None])
                if channel.one_node:
                    norms.append(norm_of(mean, squares))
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
