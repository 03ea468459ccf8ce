"""Orders that have each sample once: unshuffled, fully shuffled, or shuffled by blocks."""

from collections.abc import Mapping
from typing import Any

from hpcload.kernels.permutation import Permutation
from hpcload.loader.batching import Batching, divide_up
from hpcload.loader.orders.block_sizes import Blocks, file_order
from hpcload.loader.orders.blocks import BlockOrder
from hpcload.loader.orders.order import InOrder, Order
from hpcload.loader.orders.ordering import Ordering, Restored
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.stored import Saved
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices


class Shuffle:
    """The orders of a data set, or of a mixture's source. `kind` is True, False or "blocks"."""

    def __init__(self, data: Any, kind: bool | str) -> None:
        self._rows = data if isinstance(data, Rows) else None
        self._n = len(data)
        self._kind = kind
        self.blocks: Blocks | None = None
        self._file_order = None
        if kind == "blocks":
            self.blocks = Blocks.of(self._rows, self._n)
            self._file_order = file_order(self._rows)

    def order(self, seed: int, epoch: int) -> Order:
        """Return the order of one pass through the rows. Any thread may call it."""
        if self.blocks:
            return BlockOrder(self._n, self.blocks, seed, epoch, self._file_order)
        if self._kind:
            return Permutation(self._n, seed, epoch)
        return InOrder(self._n)

    def block_starts(self, samples: Indices) -> Indices:
        """Return where each sample's block begins, among the rows in the order of the files."""
        if self.blocks is None:
            return samples
        places = samples
        if self._file_order is not None:
            places = self._file_order.places_of(samples)
        return places - places % self.blocks.rows

    def speed_warnings(self, nodes: int) -> list[str]:
        """Return a warning if this shuffle will read each chunk from disk many times."""
        rows = self._rows
        if not self._kind or rows is None or rows.cached_blocks is None or rows.block_rows == 1:
            return []
        if self.blocks is None:
            return [
                "A full shuffle of chunked data on disk reads a chunk of up to "
                f"{rows.block_rows:,} rows for each sample that is not in the cache. "
                'shuffle="blocks" reads each once, but takes no weights= or sampler=.'
            ]
        lanes = self.blocks.lanes
        if rows.cached_blocks * nodes < lanes < divide_up(self._n, self.blocks.rows):
            return [
                f'shuffle="blocks" has {lanes} chunks in use at a time, but a node\'s cache '
                f"holds about {rows.cached_blocks}, so they will be read many times. Raise the "
                "store's cache_bytes."
            ]
        return []


class ShuffleOrdering(Ordering):
    """`shuffle=True`, `shuffle=False` and `shuffle="blocks"`."""

    def __init__(self, data: Any, kind: bool | str) -> None:
        self.kind = kind
        self._n = len(data)
        self._shuffle = Shuffle(data, kind)

    def length(self, batching: Batching) -> int:
        return self._n

    def speed_warnings(self, nodes: int) -> list[str]:
        return self._shuffle.speed_warnings(nodes)

    def order(self, walk: Pass) -> Order:
        return self._shuffle.order(walk.seed, walk.epoch)

    def signature(self, epoch: int) -> object:
        return self._shuffle.blocks

    def block_round(self) -> int:
        blocks = self._shuffle.blocks
        if blocks is None:
            return 0
        return min(blocks.rows * blocks.lanes, self._n)

    def block_numbers(self, samples: Indices) -> Indices:
        return self._shuffle.block_starts(samples)

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        if self._shuffle.blocks is None:
            return {}
        return {"blocks": list(self._shuffle.blocks)}

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        if self._shuffle.blocks is not None:
            # The stored sizes give the same order even if the files have other chunks by now.
            self._shuffle.blocks = Blocks.restore(state.get("blocks"), self._n)
        return Restored(saved, {})
