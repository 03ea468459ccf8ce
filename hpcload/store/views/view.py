"""What the views of one parent have in common."""

import abc
from typing import Any

from hpcload.store.rows import Rows
from hpcload.store.schema import Indices


class View(Rows):
    """Rows that are made of those of `parent`, and lie where those do."""

    def __init__(self, parent: Rows) -> None:
        parent.check_unmixed()
        self._parent = parent
        self.schema, self.shards, self.remote = parent.schema, parent.shards, parent.remote
        self.block_rows, self.cached_blocks = parent.block_rows, parent.cached_blocks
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
        """Make the unit of reading `rows` of ours, which draw on so many of the parent's."""
        self.block_rows, parent = rows, self._parent
        if parent.cached_blocks is not None:
            self.cached_blocks = parent.cached_blocks * parent.block_rows // max(parent_rows, 1)
