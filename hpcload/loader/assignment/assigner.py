"""Choose how the ranks share the global batches of an order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import allocate_rows
from hpcload.loader.assignment.balanced import BalancedEpoch
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.assignment.lanes import LaneEpoch
from hpcload.loader.assignment.local import LocalEpoch
from hpcload.loader.assignment.locality import LocalityEpoch
from hpcload.loader.assignment.node_plans import RING_BYTES, Node
from hpcload.loader.batching import Batching
from hpcload.loader.options.per_sample import Cost
from hpcload.loader.orders.blocks import BlockOrder
from hpcload.loader.orders.local import ShardOrder
from hpcload.loader.orders.order import Order
from hpcload.store.per_node import once_a_node
from hpcload.store.rows import Rows


class Assigner:
    """Collective to make. No choice of its own changes which samples a global batch has."""

    def __init__(self, channel: Channel, data: Any, cost: Cost | None) -> None:
        self._topology = channel.topology
        self._rows = None
        if isinstance(data, Rows) and data.shards.size == channel.size:  # and not another world's
            self._rows = data
        self._costs: NDArray[Any] | None = None
        self._budget = None
        if cost is not None:
            [self._costs] = once_a_node(channel, "Loader", lambda: [cost.values()])
            self._budget = cost.budget
        if cost is not None or (self._rows is not None and self._rows.remote):
            self._plan_ring = allocate_rows(channel, RING_BYTES, "Loader").view(np.int64)

    def epoch(
        self, order: Order, batching: Batching, start: int, rows: int, name: Callable[[], str]
    ) -> Epoch:
        """Return this rank's steps of `order`, with the arguments of `Epoch`. Not collective.

        `name` gives a text that differs between different orders.
        """
        if isinstance(order, ShardOrder):
            return LocalEpoch(order, batching, start)
        if self._costs is not None:
            node = self._node(name())
            return BalancedEpoch(order, batching, start, rows, self._costs, self._budget, node)
        data = self._rows
        if data is not None and self._may_follow_nodes(batching):
            if isinstance(order, BlockOrder) and data.cached_blocks is not None:
                return LaneEpoch(order, batching, start, self._topology)
            if data.remote:
                node = self._node(name())
                node_of = self._topology.node_of
                return LocalityEpoch(order, batching, start, data.owners, node_of, rows, node)
        return Epoch(order, batching, start, rows)

    def _may_follow_nodes(self, batching: Batching) -> bool:
        """Tell whether the shares may depend on where the data lies.

        Micro-batches must be the same in any layout. So must the shares in the parts of a split
        world, which may lie differently on the nodes.
        """
        topology = self._topology
        return topology.num_nodes > 1 and batching.micro is None and not topology.is_part

    def _node(self, name: str) -> Node:
        return Node(sorted(self._topology.pids), self._plan_ring, name)
