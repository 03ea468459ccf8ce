"""Assign each block-shuffled batch so that a node keeps to its own lanes.

Then each chunk of the files is read and decoded on about one node.
"""

import numpy as np

from hpcload.comm.topology import Topology
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching
from hpcload.loader.orders.blocks import BlockOrder
from hpcload.store.schema import Indices


def _reversed_bits(number: int) -> int:
    return int(f"{number:032b}"[::-1], 2)


class LaneEpoch(Epoch):
    """A step's rows are listed lane by lane, and the ranks take slices of that, node by node."""

    def __init__(self, order: BlockOrder, batching: Batching, start: int, topology: Topology):
        super().__init__(order, batching, start)
        self._blocks = order
        place = topology.by_node.tolist().index(batching.rank)
        self._earlier_ranks = topology.by_node[:place]
        # In this order, any run of neighbouring lanes is spread evenly over the nodes.
        self._lanes = np.argsort([_reversed_bits(lane) for lane in range(order.lanes)])

    def _compute_shares(self, position: int) -> list[Indices]:
        step_size = self._step_size(position)
        low, high = self._batching.share(step_size)
        steps = self._steps_to_compute(position, high - low + len(self._lanes))
        even_share, remainder = divmod(step_size, self._batching.size)
        rows_of_earlier_ranks = int((even_share + (self._earlier_ranks < remainder)).sum())

        # The list has a run of rows for each lane, and goes on from one step to the next.
        step_starts = step_size * np.arange(steps + 1)[:, None]
        taken = self._blocks.taken(position + step_starts, self._lanes)
        run_ends = np.diff(taken, axis=0).cumsum()
        taken_at_run_ends = taken[1:].ravel()

        mine = step_starts[:-1] + rows_of_earlier_ranks + np.arange(high - low)
        runs = run_ends.searchsorted(mine, "right")
        lanes = self._lanes[runs % len(self._lanes)]
        taken_before = taken_at_run_ends[runs] - (run_ends[runs] - mine)
        positions = np.sort(self._blocks.position(lanes, taken_before))
        return list(self._blocks[positions])
