"""Some of a store's rows, in any order."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError
from hpcload.kernels.permutation import Permutation, as_indices
from hpcload.store.rows import Overlap, Rows
from hpcload.store.samples import unmasked
from hpcload.store.schema import Indices, Name, Values, distinct
from hpcload.store.views.view import View


def selection(indices: Any, n: int) -> range | Indices:
    """Return the rows that a slice, a boolean mask or integers pick out of `n`."""
    if isinstance(indices, slice):
        return range(n)[indices]
    given = np.asarray(unmasked("the rows to pick", indices))
    if given.dtype != bool:
        return as_indices(given, n).reshape(-1)
    if given.shape != (n,):
        text = ""
        if given.ndim == 0:
            text = " To compare text, open it with Field(categories=True)."
        raise ArgumentError(
            f"A mask needs one value for each of {n:,} rows, not shape {given.shape}.{text}"
        )
    return np.flatnonzero(given)


class Subset(View):
    """Row k is row `kept[k]` of `parent`, or with a `shuffle` row `shuffle[kept[k]]`."""

    def __init__(
        self, parent: Rows, kept: range | Indices, shuffle: Permutation | None = None
    ) -> None:
        super().__init__(parent)
        self._kept = kept
        self._shuffle = shuffle
        has_shuffled_parent = isinstance(parent, Subset) and parent.shuffled
        self.shuffled: bool = shuffle is not None or has_shuffled_parent

    def __len__(self) -> int:
        return len(self._kept)

    def __repr__(self) -> str:
        some = self.select(np.arange(0, len(self), len(self) // 8 + 1)).tolist()
        return f"{len(self):,} rows ({self._name}), {some} among them, of {self._parent!r}"

    @functools.cached_property
    def _name(self) -> str:
        """A hash that tells it from any other choice of rows, however few of them differ."""
        if not isinstance(self._kept, range):
            return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self._kept).data)
        first = np.arange(min(len(self), 64))  # a shuffle with another seed differs in these
        return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self.select(first)).data)

    def select(self, indices: Indices) -> Indices:
        kept = self._kept
        rows = kept.start + indices * kept.step if isinstance(kept, range) else kept[indices]
        if self._shuffle is None:
            return rows
        return self._shuffle[rows]

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        return self._parent.take(self.select(indices), counted, names)

    def spans(
        self, name: Name, indices: Indices, starts: Indices, lengths: Indices, counted: bool = True
    ) -> NDArray[Any]:
        return self._parent.spans(name, self.select(indices), starts, lengths, counted)

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        return self._parent.expect(self.select(indices), names)

    def expect_spans(self, name: Name, indices: Indices, starts: Indices, lengths: Indices) -> int:
        return self._parent.expect_spans(name, self.select(indices), starts, lengths)

    def expect_runs(self, name: Name, firsts: Indices, counts: Indices) -> int:
        if isinstance(self._kept, range) and self._kept.step == 1 and self._shuffle is None:
            return self._parent.expect_runs(name, self.select(firsts), counts)
        return super().expect_runs(name, firsts, counts)

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        if indices is None:
            indices = np.arange(len(self))
        return self._parent.lengths(name, self.select(indices))

    def sample_name(self, name: Name, index: int) -> str | None:
        return self._parent.sample_name(name, int(self.select(np.array([index]))[0]))

    def overlap(self) -> Overlap | None:
        below = self._parent.overlap()
        if below is not None:
            return below._replace(groups=lambda indices: below.groups(self.select(indices)))
        if isinstance(self._kept, range) or len(distinct(self._kept)) == len(self._kept):
            return None
        return Overlap("the subset repeats rows", self.select)

    def edges(self) -> Indices:
        if self._shuffle is not None:
            raise ArgumentError(
                "A random split has no consecutive rows to take windows of. Split by time, with "
                "subset, or by whole series, with split(groups=), and then take windows."
            )
        kept = self._kept
        parent_edges = self._parent.edges()
        if isinstance(kept, range) and not len(parent_edges):
            return parent_edges
        rows = self.select(np.arange(len(self)))
        step = kept.step if isinstance(kept, range) else 1
        skips = np.diff(rows) != step
        crosses_edge = np.diff(parent_edges.searchsorted(rows, "right")) != 0
        return 1 + np.flatnonzero(skips | crosses_edge)

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        return self._parent.tables()

    def arrays(self) -> Mapping[Name, Sequence[NDArray[Any]]] | None:
        return self._parent.arrays()

    def slots(self, indices: Indices) -> Indices | None:
        return self._parent.slots(self.select(indices))
