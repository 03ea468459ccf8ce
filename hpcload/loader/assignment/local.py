"""The steps of `shuffle="local"`, in which each rank goes through its own shard."""

import numpy as np

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching
from hpcload.loader.orders.local import ShardOrder
from hpcload.loader.orders.order import InOrder
from hpcload.store.schema import Indices


class LocalEpoch(Epoch):
    """A position counts the rows of one shard. A rank with a short shard ends with empty steps."""

    def __init__(self, order: ShardOrder, batching: Batching, start: int) -> None:
        counts = order.counts
        one_rank = batching._replace(rank=0, size=1, total=batching.total // batching.size)
        length = counts.min() if batching.drop_last else counts.max()
        super().__init__(InOrder(int(length)), one_rank, start)
        self._shard = order
        self._counts = counts
        self._rank = batching.rank
        self._rows_of_lower_ranks = int(counts[: batching.rank].sum())

    def samples(self, start: int, stop: int) -> int:
        return int((self._counts.clip(start, stop) - start).sum())

    def draws(self, position: int) -> Indices:
        stop = min(position + self.stride, len(self._shard))
        return self._shard[np.arange(position, stop)]

    def rows(self, position: int) -> int:
        return min(max(len(self._shard) - position, 0), self.stride)

    def count_micro_batches(self, position: int) -> int:
        micro = self._batching.micro
        if micro is None:
            return 0
        return int(self._micro_batches_by_rank(position, micro).sum())

    def _first_place(self, position: int) -> int:
        return self._rows_of_lower_ranks + position

    def _first_number(self, position: int, size: int) -> int:
        return int(self._micro_batches_by_rank(position, size)[: self._rank].sum())

    def _micro_batches_by_rank(self, position: int, size: int) -> Indices:
        rows: Indices = (self._counts - position).clip(0, self.stride)
        return -(-rows // size)
