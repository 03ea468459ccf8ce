"""Some of a store's rows, in any order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.permutation import Permutation
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, Name, Values


class Subset(Rows):
    """Row k is row `kept[k]` of `parent`."""

    def __init__(self, parent: Rows, kept: range | Permutation | Indices) -> None:
        self._parent, self._kept = parent, kept
        self.schema, self.shards, self.remote = parent.schema, parent.shards, parent.remote
        self.block_rows = parent.block_rows

    def __len__(self) -> int:
        return len(self._kept)

    def __repr__(self) -> str:
        some = self._select(np.arange(0, len(self), len(self) // 8 + 1)).tolist()
        return f"{len(self):,} rows, {some} among them, of {self._parent!r}"

    def _select(self, indices: Indices) -> Indices:
        kept = self._kept
        return kept.start + indices * kept.step if isinstance(kept, range) else kept[indices]

    def take(self, indices: Indices, counted: bool = True) -> dict[Name, Values]:
        return self._parent.take(self._select(indices), counted)

    def owners(self, indices: Indices) -> Indices:
        return self._parent.owners(self._select(indices))

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        return self._parent.tables()

    def slots(self, indices: Indices) -> Indices | None:
        return self._parent.slots(self._select(indices))
