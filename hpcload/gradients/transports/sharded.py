"""Form each slice of the mean only on the rank that owns it."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.accumulators.weighted import WeightedAccumulator
from hpcload.gradients.layout import Slices
from hpcload.gradients.options import Options
from hpcload.gradients.transports.norms import NodeNorms, norm_of
from hpcload.kernels.accumulate import blend


class ShardedTransport:
    """A `Transport` that is a reduce-scatter, and does not clip. Collective to make.

    Afterwards the `results` hold the mean only in this rank's `slices`.
    """

    def __init__(
        self, world: World, what: str, sums: WeightedAccumulator, options: Options, slices: Slices
    ) -> None:
        self._channel = channel_of(world)
        self._allreducer = context_of(world).allreducer
        self._local = world.local_rank
        self._scales = sums.scales
        self._narrow = bool(options.compression)
        self._norms = NodeNorms(self._channel, what, world.local_size)
        rows: dict[int | None, list[NDArray[Any]]] = defaultdict(list)  # by owner
        means: dict[int | None, list[NDArray[Any]]] = defaultdict(list)
        for (dtype, start, stop), owner, _ in sums.layout.stretches(slices):
            rows[owner].append(sums.rows[dtype][:, start:stop])
            means[owner].append(sums.rows[dtype][self._local, start:stop])
        self._own = means[world.rank]
        self._lanes = [
            (
                lane,
                [each for owner in lane.owners for each in rows[owner]],
                [means[owner] for owner in lane.owners],
            )
            for lane in self._allreducer.hierarchy.lanes.values()
        ]

    def exchange(self) -> float:
        one_node = self._channel.one_node
        shares = self._scales.shares()
        norms = []
        for lane, stretches, means_by_node in self._lanes:
            for rows in stretches:
                mean = rows[self._local]
                squares = blend(rows, shares, mean[None])
                if one_node:
                    norms.append(norm_of(mean, squares))
            if not one_node:
                lane.reduce_scatter(means_by_node, self._narrow)
        if not one_node:
            norms = [norm_of(mean) for mean in self._own]
        self._norms.parts[self._local] = math.hypot(*norms)
        if one_node:
            return self._norms.whole()
        nodes = np.zeros(self._channel.topology.num_nodes)
        nodes[self._channel.topology.node] = self._norms.whole()
        self._allreducer.allreduce(nodes, "max", "auto")
        return math.hypot(*nodes.tolist())
