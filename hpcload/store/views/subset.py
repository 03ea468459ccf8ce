"""Some of a store's rows, in any order."""

from collections.abc import Mapping, Sequence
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
        self.block_rows, self.cached_blocks = parent.block_rows, parent.cached_blocks

    def __len__(self) -> int:
        return len(self._kept)

    def __repr__(self) -> str:
        some = self._select(np.arange(0, len(self), len(self) // 8 + 1)).tolist()
        return f"{len(self):,} rows, {some} among them, of {self._parent!r}"

    def _select(self, indices: Indices) -> Indices:
        kept = self._kept
        return kept.start + indices * kept.step if isinstance(kept, range) else kept[indices]

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        return self._parent.take(self._select(indices), counted, names)

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        chosen = np.arange(len(self)) if indices is None else indices
        return self._parent.lengths(name, self._select(chosen))

    def sample_name(self, name: Name, index: int) -> str | None:
        return self._parent.sample_name(name, int(self._select(np.array([index]))[0]))

    def places(self, indices: Indices) -> Indices:
        return self._parent.places(self._select(indices))

    def owners(self, indices: Indices) -> Indices:
        return self._parent.owners(self._select(indices))

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        return self._parent.tables()

    def slots(self, indices: Indices) -> Indices | None:
        return self._parent.slots(self._select(indices))
