"""Assign each global batch so that a node first takes the samples that it holds."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.shards import assign_by_locality
from hpcload.loader.assignment.assigned import AssignedEpoch
from hpcload.loader.assignment.node_plans import Node
from hpcload.loader.batching import Batching
from hpcload.loader.orders.order import Order
from hpcload.store.schema import Indices


class LocalityEpoch(AssignedEpoch):
    """`owners` gives the rank that holds each sample, and `node_of` each rank's node.

    A plan is just the rank's draws.
    """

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
        self._owners = owners
        self._node_of = node_of

    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        pieces = ((draws, self._owners(self.samples_of(draws))) for draws in self._pieces(position))
        this_node = self._node_of[ranks[0]]
        shares = assign_by_locality(pieces, self._step_size(position), self._node_of, this_node)
        return [shares[rank] for rank in ranks]

    def draws(self, position: int) -> Indices:
        return self._plan(position)
