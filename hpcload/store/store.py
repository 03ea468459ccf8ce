"""A data set held once in the job's memory, from which any rank takes any rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xxhash

from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, ArgumentTypeError, amount, choice, integer
from hpcload.kernels.permutation import Permutation, as_indices
from hpcload.kernels.shards import KINDS
from hpcload.store.memory.build import build
from hpcload.store.memory.codec import COMPRESSIONS
from hpcload.store.memory.placement import PLACEMENTS
from hpcload.store.memory.stored_rows import StoredRows, StoreStats
from hpcload.store.schema import Indices, Name, Values
from hpcload.store.sources.arrays import from_arrays
from hpcload.store.sources.dataset import from_dataset
from hpcload.store.sources.files import from_files
from hpcload.store.sources.inputs import Inputs

_SPLIT_EPOCH = 2**64 - 2  # no loader reaches it, so a split is unrelated to every epoch's order
_FINGERPRINT_ROWS = 32


class Store:
    """Named fields with one row a sample. Make one with `open`, `from_arrays` or `from_dataset`.

    `store[indices]` is a dict of copies of any rows, in the order asked, and is not collective.

    All three take the same options. `placement` is "replicated" (one copy a node), "sharded" (one
    copy a job), "mapped" (left on disk), or "auto" for the first of these that fits. `shards`
    ("block", "cyclic" or "random") says which rank owns a row. `compression` ("lz4" or "zstd")
    holds each sample compressed. `cache_bytes` bounds each rank's cache of remote rows.
    """

    def __init__(
        self, stored: StoredRows, n: int, select: Callable[[Indices], Indices] | None = None
    ) -> None:
        self._stored, self._n, self._select = stored, n, select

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
        built = build(channel, inputs(channel, data), placement, shards, compression)
        stored = StoredRows(world, built, cache_bytes)
        stored.stats.collective_calls = channel.sync_points - before
        return cls(stored, built.shards.n)

    @classmethod
    def open(
        cls,
        world: World,
        fields: Mapping[str, Any],
        *,
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Read files, each rank its block. Collective.

        `fields` maps a name to a path, a glob of parts, or (path or glob, key in the file).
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

    def __len__(self) -> int:
        return self._n

    def __repr__(self) -> str:
        fields = "; ".join(f"{name}: {form}" for name, form in self._stored.forms.items())
        return f"<Store: {self._n:,} samples, {self.placement}; {fields}>"

    def _rows(self, indices: Indices) -> Indices:
        """Return where valid `indices` lie in the whole store."""
        return indices if self._select is None else self._select(indices)

    def __getitem__(self, indices: Any) -> dict[Any, Any]:
        chosen = as_indices(indices, self._n)
        if chosen.ndim > 1:
            raise ArgumentError(f"Indices must have one axis, not shape {chosen.shape}.")
        rows: dict[Name, Values] = self._stored.take(self._rows(chosen.reshape(-1)))
        return rows if chosen.ndim else {name: field[0] for name, field in rows.items()}

    def subset(self, indices: slice | Sequence[int] | Indices) -> Store:
        """Return a store of just these rows, with no copy of them. Not collective."""
        if isinstance(indices, slice):
            rows = range(*indices.indices(self._n))
            return self._view(len(rows), lambda chosen: rows.start + chosen * rows.step)
        kept = as_indices(indices, self._n).reshape(-1)
        return self._view(len(kept), kept.__getitem__)

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Store]:
        """Return disjoint random subsets that cover the store, with no copy. Not collective."""
        if not isinstance(fractions, Sequence | np.ndarray):
            raise ArgumentTypeError(f"fractions must be like [0.9, 0.1], not {fractions!r}.")
        ends = [0.0, *itertools.accumulate(amount("A fraction", f, zero=True) for f in fractions)]
        if abs(ends[-1] - 1) > 1e-6:
            raise ArgumentError(f"The fractions must add up to 1, not {ends[-1]:g}.")
        shuffled = self._view(self._n, Permutation(self._n, seed, _SPLIT_EPOCH).__getitem__)
        bounds = [round(end / ends[-1] * self._n) for end in ends]
        return [shuffled.subset(slice(*pair)) for pair in itertools.pairwise(bounds)]

    def _view(self, n: int, select: Callable[[Indices], Indices]) -> Store:
        return Store(self._stored, n, lambda chosen: self._rows(select(chosen)))

    def _fingerprint(self) -> str:
        """Hash the fields' forms and some rows. Loader states store it, so it never changes."""
        stored = self._stored
        forms = sorted(stored.forms.items(), key=lambda item: str(item[0]))
        digest = xxhash.xxh3_64()
        for name, form in forms:
            digest.update(f"{name}:{form.dtype.str}:{form.shape}:{form.ragged};".encode())
        last = _FINGERPRINT_ROWS - 1
        for index in sorted({k * (self._n - 1) // last for k in range(last + 1) if self._n}):
            rows = stored.take(self._rows(np.array([index])), counted=False)
            for name, form in forms:
                digest.update(form.to_bytes(rows[name]).values.data)
        return digest.hexdigest()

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
        if self._select is None:
            self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if error is None:  # else it may be this rank's alone; the world closes what is left
            self.close()
