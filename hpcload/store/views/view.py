"""What the views of one parent have in common."""

import abc
from typing import Any

from hpcload.store.rows import Rows
from hpcload.store.schema import Indices


class View(Rows):
    """Rows that are made from those of `parent`, and lie where those do.

    A subclass gives `select`, `take` and `__len__`. It is called as any `Rows` is, from several
    threads at once, so it must not change after `__init__`.
    """

    def __init__(self, parent: Rows) -> None:
        parent.check_unmixed()
        self._parent = parent
        self.schema = parent.schema
        self.shards = parent.shards
        self.remote = parent.remote
        self.block_rows = parent.block_rows
        self.cached_blocks = parent.cached_blocks
        self.lanes = parent.lanes
        self.parameters = parent.parameters
        self.coding = parent.coding

    @abc.abstractmethod
    def select(self, indices: Indices) -> Indices:
        """Return the parent's row at which each of ours lies."""

    @property
    def ahead_bytes(self) -> int:
        return self._parent.ahead_bytes

    def load(self) -> None:
        self._parent.load()
        self.remote = self._parent.remote

    def owners(self, indices: Indices) -> Indices:
        return self._parent.owners(self.select(indices))

    def places(self, indices: Indices) -> Indices:
        return self._parent.places(self.select(indices))

    def origin(self) -> Any:
        below = self._parent.origin()
        if below is None:
            return None
        return {"view": [repr(self), self.parameters], "of": below}

    def _set_block(self, rows: int, parent_rows: int) -> None:
        """Make a block `rows` rows of this view, which read `parent_rows` rows of the parent."""
        self.block_rows = rows
        parent = self._parent
        if parent.cached_blocks is not None:
            self.cached_blocks = parent.cached_blocks * parent.block_rows // max(parent_rows, 1)
