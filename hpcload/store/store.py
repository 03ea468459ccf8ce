"""A data set held once in the job's memory, from which any rank takes any rows."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, ArgumentTypeError, amount, choice, integer
from hpcload.kernels.permutation import Permutation, as_indices
from hpcload.kernels.shards import KINDS
from hpcload.store.memory.build import build
from hpcload.store.memory.codec import COMPRESSIONS
from hpcload.store.memory.placement import PLACEMENTS
from hpcload.store.memory.stored_rows import StoredRows, StoreStats
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values
from hpcload.store.sources.arrays import from_arrays
from hpcload.store.sources.dataset import from_dataset
from hpcload.store.sources.field import Field
from hpcload.store.sources.files import from_files
from hpcload.store.sources.inputs import Inputs
from hpcload.store.views.subset import Subset

_SPLIT_EPOCH = 2**64 - 2  # no loader reaches it, so a split is unrelated to every epoch's order


class Store:
    """Named fields with one row a sample. Make one with `open`, `from_arrays` or `from_dataset`.

    `store[indices]` is a dict of copies of any rows, in the order asked, and is not collective.

    All three take the same options. `placement` is "replicated" (one copy a node), "sharded" (one
    copy a job), "mapped" (left on disk), or "auto" for the first of these that fits. `shards`
    ("block", "cyclic" or "random") says which rank owns a row. `compression` ("lz4" or "zstd")
    holds each sample compressed. `cache_bytes` bounds each rank's cache of remote rows, or its
    part of the node's cache of chunks if the store is mapped, where 0 chooses a size.
    """

    def __init__(self, rows: Rows, stored: StoredRows) -> None:
        self._rows, self._stored = rows, stored

    @classmethod
    def _make(
        cls,
        world: World,
        inputs: Callable[..., Inputs],
        data: Any,
        placement: str,
        shards: str,
        compression: str | None,
        cache_bytes: int,
    ) -> Self:
        channel = channel_of(world)
        before = channel.sync_points
        with channel.together("making a Store") as details:
            details["placement"] = choice("placement", placement, PLACEMENTS)
            details["shards"] = choice("shards", shards, KINDS)
            details["compression"] = choice("compression", compression, COMPRESSIONS)
            cache_bytes = integer("cache_bytes", cache_bytes)
        built = build(channel, inputs(channel, data), placement, shards, compression, cache_bytes)
        stored = StoredRows(world, built, cache_bytes)
        stored.stats.collective_calls = channel.sync_points - before
        return cls(stored, stored)

    @classmethod
    def open(
        cls,
        world: World,
        fields: Mapping[str, Any] | str | os.PathLike[str] | Field,
        *,
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Read files, each rank its block. Collective.

        `fields` maps a name to a path, a glob of parts, a folder, (any of these, key in the file),
        or a `Field`. One path, glob or folder in its place gives every field that it holds.
        """
        return cls._make(world, from_files, fields, placement, shards, compression, cache_bytes)

    @classmethod
    def from_arrays(
        cls,
        world: World,
        fields: Mapping[str, Any],
        *,
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Join each rank's rows, in rank order. A list of arrays is ragged. Collective."""
        return cls._make(world, from_arrays, fields, placement, shards, compression, cache_bytes)

    @classmethod
    def from_dataset(
        cls,
        world: World,
        dataset: Any,
        *,
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Decode a data set once, each rank its block. Collective.

        Samples are dicts, or tuples, whose fields are then named 0, 1 and so on. A field whose
        first axis varies is ragged.
        """
        return cls._make(world, from_dataset, dataset, placement, shards, compression, cache_bytes)

    @property
    def placement(self) -> str:
        """Where the rows lie: "replicated", "sharded" or "mapped"."""
        return self._stored.placement

    @property
    def fields(self) -> dict[Any, FieldInfo]:
        """Each field's `dtype`, the `shape` of a row, whether it is `ragged`, and `categories`."""
        return dict(self._rows.schema)

    def column(self, name: Name) -> Any:
        """Return a copy of a whole field: an array, or a `Ragged`. Not collective."""
        name = choice("The field", name, self._rows.schema)
        return self._rows.take(np.arange(len(self)), names=[name])[name]

    def lengths(self, name: Name) -> Indices:
        """Return the length of each row of a ragged field, without its values. Not collective."""
        if not (info := self._rows.schema[choice("The field", name, self._rows.schema)]).ragged:
            raise ArgumentError(f"lengths is for ragged fields, and {name!r} is {info}.")
        return self._rows.lengths(name)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        fields = "; ".join(f"{name}: {form}" for name, form in self._rows.schema.items())
        return f"<Store: {len(self):,} samples, {self.placement}; {fields}>"

    def __getitem__(self, indices: Any) -> dict[Any, Any]:
        chosen = as_indices(indices, len(self))
        if chosen.ndim > 1:
            raise ArgumentError(f"Indices must have one axis, not shape {chosen.shape}.")
        rows: dict[Name, Values] = self._rows.take(chosen.reshape(-1))
        return rows if chosen.ndim else {name: field[0] for name, field in rows.items()}

    def subset(self, indices: slice | Sequence[int] | Indices) -> Store:
        """Return a store of just these rows, with no copy of them. Not collective."""
        if isinstance(indices, slice):
            return Store(Subset(self._rows, range(len(self))[indices]), self._stored)
        return Store(Subset(self._rows, as_indices(indices, len(self)).reshape(-1)), self._stored)

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Store]:
        """Return disjoint random subsets that cover the store, with no copy. Not collective."""
        if not isinstance(fractions, Sequence | np.ndarray):
            raise ArgumentTypeError(f"fractions must be like [0.9, 0.1], not {fractions!r}.")
        ends = [0.0, *itertools.accumulate(amount("A fraction", f, zero=True) for f in fractions)]
        if abs(ends[-1] - 1) > 1e-6:
            raise ArgumentError(f"The fractions must add up to 1, not {ends[-1]:g}.")
        shuffled = Store(
            Subset(self._rows, Permutation(len(self), seed, _SPLIT_EPOCH)), self._stored
        )
        bounds = [round(end / ends[-1] * len(self)) for end in ends]
        return [shuffled.subset(slice(*pair)) for pair in itertools.pairwise(bounds)]

    def stats(self, *, total: bool = False) -> StoreStats:
        """Return what this rank has read; with `total`, the job's sums, which is collective."""
        stats = self._stored.stats
        if not total:
            return dataclasses.replace(stats)
        stats.collective_calls += 1
        counts = np.array(dataclasses.astuple(stats), object)
        return StoreStats(*channel_of(self._stored.world).merge("store.stats", counts, np.add))

    def close(self) -> None:
        """Free the memory, for subsets too; on a subset it does nothing. Collective."""
        if self._rows is self._stored:
            self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if error is None:  # else it may be this rank's alone; the world closes what is left
            self.close()


def rows_of(store: Store) -> Rows:
    """Return the private side of a store."""
    return store._rows  # noqa: SLF001 - the one way in, so that Store needs no public name
