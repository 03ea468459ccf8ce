"""The orders in which a loader can go once through some rows."""

from typing import Any

from hpcload.kernels.permutation import Permutation
from hpcload.loader.order.blocks import BlockOrder, Blocks, stored_order
from hpcload.loader.order.epoch import InOrder, Order
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices


class Shuffle:
    """The orders of a data set, or of a mixture's source. `kind` is True, False or "blocks"."""

    def __init__(self, data: Any, kind: bool | str) -> None:
        self.rows, self._n, self._kind = data if isinstance(data, Rows) else None, len(data), kind
        self.blocks = Blocks.of(self.rows, self._n) if kind == "blocks" else None
        self._scattered = stored_order(self.rows) if self.blocks else None

    def order(self, seed: int, epoch: int) -> Order:
        """Return the order of one pass."""
        if self.blocks:
            return BlockOrder(self._n, self.blocks, seed, epoch, self._scattered)
        return Permutation(self._n, seed, epoch) if self._kind else InOrder(self._n)

    def block_starts(self, samples: Indices) -> Indices:
        """Return where each sample's block begins, among the rows in the order of the files."""
        assert self.blocks is not None
        places = samples if self._scattered is None else self._scattered.positions(samples)
        return places - places % self.blocks.rows

    def restore(self, blocks: Any) -> None:
        """Take the counts of a stored state, so that other chunks give the same order."""
        self.blocks = Blocks.restore(blocks, self._n)
