"""A data set held once in the job's memory, from which any rank takes any rows."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, ArgumentTypeError, CapacityError, HpcloadError, choice
from hpcload.kernels.permutation import as_indices
from hpcload.store.formats import kept
from hpcload.store.formats.field import Field
from hpcload.store.grids.patches import from_patches
from hpcload.store.grids.xarray_fields import from_xarray
from hpcload.store.mapping.inputs import Request, from_map
from hpcload.store.memory.build import build
from hpcload.store.memory.placement import PlacementOptions
from hpcload.store.memory.stored_rows import StoredRows, StoreStats
from hpcload.store.memory.streamed_rows import StreamedRows
from hpcload.store.moments import moments
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values
from hpcload.store.sources.arrays import from_arrays
from hpcload.store.sources.dataset import from_dataset
from hpcload.store.sources.files import Streamed, from_files
from hpcload.store.sources.inputs import Inputs
from hpcload.store.sources.mounting import CacheOptions
from hpcload.store.views.mixture import Mixture
from hpcload.store.views.packed import pack
from hpcload.store.views.split import split
from hpcload.store.views.subset import Subset, selection
from hpcload.store.views.windows import Windows


class _NoParentError(HpcloadError, AttributeError):
    """An AttributeError too, so that `hasattr` and `inspect` work on any store."""


class Store:
    """Named fields with one row a sample. Make one with `open` or a `from_` method.

    `store[indices]` is a dict of copies of any rows, in the order asked, and is not collective.

    All take the same options. `placement` is "replicated" (one copy a node), "sharded" (one
    copy a job), "mapped" (left on disk), or "auto" for the first of these that fits. `shards`
    ("block", "cyclic" or "random") says which rank owns a row. `compression` ("lz4" or "zstd")
    holds each sample compressed. `cache_bytes` bounds each rank's cache of remote rows, or its
    part of the node's cache of chunks if the store is mapped, where 0 chooses a size.
    """

    def __init__(self, rows: Rows, *stored: StoredRows | StreamedRows) -> None:
        self._rows = rows
        self._stored = stored  # the data behind the rows: only a mixture has several
        self._world = stored[0].world

    @classmethod
    def _make(
        cls,
        world: World,
        inputs: Callable[..., Inputs | Streamed],
        data: Any,
        options: PlacementOptions,
    ) -> Self:
        """Describe `data` by `inputs(channel, data)`, and place its rows. Collective."""
        channel = channel_of(world)
        before = channel.sync_points
        with channel.together("making a Store") as details:
            options = options.checked()
            details["placement"] = options.placement
            details["shards"] = options.shards
            details["compression"] = options.compression
        try:
            given = inputs(channel, data)
            if isinstance(given, Streamed):
                streamed = StreamedRows(world, given, options.cache_bytes)
                return cls(streamed, streamed)
            built = build(channel, given, options)
        finally:
            kept.close_all()
        stored = StoredRows(world, built, options.cache_bytes)
        stored.coding = given.coding
        stored.known_overlap = given.overlap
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
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = 0,
    ) -> Self:
        """Read files, with the rows divided among the ranks. Collective.

        `fields` maps a name to a path, a glob of parts, a folder, (any of these, key in the file),
        or a `Field`. One path, glob or folder in its place gives every field that it holds.
        A path may be an s3://, gs://, az:// or http(s):// URL.

        `cache_dir` is a folder on each node's own disk. It keeps what is read and the files'
        indexes for later epochs and jobs, within `cache_dir_bytes`: by default half of the room.

        Large compressed JSON Lines and CSV are "streamed": `map` reads them as they are, and they
        are counted or loaded only when that is needed.
        """
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        may_stream = shards == "block" and compression is None
        cache = CacheOptions(cache_dir, cache_dir_bytes)
        inputs = functools.partial(
            from_files, placement=placement, may_stream=may_stream, cache=cache
        )
        return cls._make(world, inputs, fields, options)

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
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        return cls._make(world, from_arrays, fields, options)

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
        """Decode a data set once, with the rows divided among the ranks. Collective.

        Samples are dicts, or tuples, whose fields are then named 0, 1 and so on. A field whose
        first axis varies is ragged.
        """
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        return cls._make(world, from_dataset, dataset, options)

    @classmethod
    def from_xarray(
        cls,
        world: World,
        dataset: Any,
        *,
        along: str | Sequence[str] = "time",
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Take a Dataset or a DataArray, lazy or not, with a row for each step `along`. Collective.

        Each variable is a field, and so is each coordinate of `along`. A variable that lacks
        `along` is in every row, and is held once. Several dimensions are flattened in the order
        given. Ranks that pass different selections raise `MismatchError`.
        """
        inputs = functools.partial(from_xarray, along=along)
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        return cls._make(world, inputs, dataset, options)

    @classmethod
    def from_patches(
        cls,
        world: World,
        arrays: Mapping[str, Any],
        size: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        placement: str = "mapped",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Self:
        """Cut large arrays into patches, which are read when they are needed. Collective.

        `arrays` maps a name to a list of anything with a shape, a dtype and slicing. `size` and
        `stride` apply to the last axes; one number for `size` means all axes of the field that has
        the fewest. By default the patches tile each array, with the last moved inwards. The field
        "origin" has the array's number, and then the patch's offsets.
        """
        inputs = functools.partial(from_patches, size=size, stride=stride, cache_bytes=cache_bytes)
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        return cls._make(world, inputs, arrays, options)

    @property
    def placement(self) -> str:
        """Where the rows lie: "replicated", "sharded", "mapped" or "streamed", or several."""
        return ", ".join(sorted({each.placement for each in self._stored}))

    @property
    def fields(self) -> dict[Any, FieldInfo]:
        """Each field's `dtype`, the `shape` of a row, whether it is `ragged`, and `categories`."""
        return dict(self._rows.schema)

    def column(self, name: Name) -> Any:
        """Return a copy of a whole field: an array, or a `Ragged`. Not collective."""
        return self._rows.column(choice("The field", name, self._rows.schema))

    def lengths(self, name: Name) -> Indices:
        """Return the length of each row of a ragged field, without its values. Not collective."""
        info = self._rows.schema[choice("The field", name, self._rows.schema)]
        if not info.ragged:
            raise ArgumentError(f"lengths is for ragged fields, and {name!r} is {info}.")
        return self._rows.lengths(name)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        fields = "; ".join(f"{name}: {form}" for name, form in self._rows.schema.items())
        if self._rows is self._stored[0] and self.placement == "streamed":
            return f"<Store: streamed; {fields}>"  # to count its rows would read them all
        return f"<Store: {len(self):,} samples, {self.placement}; {fields}>"

    def __getitem__(self, indices: Any) -> dict[Any, Any]:
        if isinstance(indices, str):
            raise ArgumentTypeError(
                f"A store takes row numbers, not {indices!r}. For a field, use column({indices!r})."
            )
        first = self._rows.peek(indices)
        if first is not None:
            return first
        chosen = as_indices(indices, len(self))
        if chosen.ndim > 1:
            raise ArgumentError(f"Indices must have one axis, not shape {chosen.shape}.")
        rows: dict[Name, Values] = self._rows.take(chosen.reshape(-1))
        if chosen.ndim == 0:
            return {name: field[0] for name, field in rows.items()}
        return rows

    def subset(self, indices: slice | Sequence[int] | Indices) -> Store:
        """Return a view of the rows that a slice, indices or a mask pick. Not collective."""
        return Store(Subset(self._rows, selection(indices, len(self))), *self._stored)

    def split(
        self, fractions: Sequence[float], *, seed: int = 0, groups: Any = None
    ) -> list[Store]:
        """Return disjoint random subsets that cover the store, with no copy. Not collective.

        `groups` names a field, or gives a label a row. Rows that agree in it then stay together
        and in order, and the sizes are as near to `fractions` of the rows as that allows. By
        default, windows, patches and repeated rows that share values stay together, so none leaks.
        """
        return [Store(part, *self._stored) for part in split(self._rows, fractions, seed, groups)]

    @property
    def indices(self) -> Indices:
        """The rows of a subset, or the anchors of windows, in the store that it was made from."""
        if not isinstance(self._rows, Subset | Windows):
            raise _NoParentError(
                "Only what subset, split and windows return has indices in a parent."
            )
        return self._rows.select(np.arange(len(self)))

    def windows(
        self,
        fields: Mapping[Any, tuple[Any, Any]],
        *,
        time: Name | None = None,
        step: Any = None,
        within: Name | None = None,
        stride: int = 1,
    ) -> Store:
        """Return a view whose samples are rows at given offsets from an anchor. Not collective.

        `fields` maps a new name to (field, offsets from the anchor). A list of offsets gives a new
        first axis, and a single one none. Offsets, and `stride` between anchors, count rows. No
        window crosses a difference above `step` in the field `time`, a change in the field
        `within`, or the edge of a subset.
        """
        return Store(Windows(self._rows, fields, time, step, within, stride), *self._stored)

    def packed(
        self,
        name: Name | Sequence[Name],
        length: int,
        *,
        method: str = "best-fit",
        overlap: int = 0,
        separator: float | Mapping[Any, float] | None = None,
        pad: float | Mapping[Any, float] = 0,
    ) -> Store:
        """Return a view of documents as rows of `length` tokens. Collective.

        `name` is a field, or a list of fields that are cut alike. A field with one number a
        document is repeated for each token. The view adds "positions", from 0 in each piece of a
        document, and "segments", which numbers a row's pieces from 1, and padding 0.

        "best-fit" splits only documents that no row can hold. "concat" cuts the joined stream, or
        flat arrays of tokens, into rows that share `overlap` tokens. `separator` follows every
        document, and `pad` fills what is left. Each is a number for the tokens, or a dict by field.
        Tokens and masks are padded with 0, and a document's number with -1. Labels need a `pad`.
        """
        self._rows.load()
        channel = channel_of(self._world)
        rows = pack(channel, self._rows, name, length, method, overlap, separator, pad)
        return Store(rows, *self._stored)

    def map(
        self,
        function: Callable[[dict[Any, Any]], Mapping[Any, Any]],
        *,
        to: str | os.PathLike[str] | None = None,
        batch_size: int = 1024,
        placement: str = "auto",
        shards: str = "block",
        compression: str | None = None,
        cache_bytes: int = 0,
    ) -> Store:
        """Return a new store of what `function` makes of the rows, on all ranks. Collective.

        It is given a dict of up to `batch_size` rows, with text as UTF-8 bytes. It returns a dict
        of any number of rows, as arrays, tensors or lists. Which rows come together does not depend
        on the rank count.

        With `to`, the result is written to that folder and stays on disk. A stopped job goes on
        where it was, and a later one reuses the folder. One that was made from other data or by
        another function raises `DataError`. SIGTERM or SIGUSR1 ends the job with status 75.
        """
        request = Request(function, to, batch_size, placement, compression is not None)
        inputs = functools.partial(from_map, request=request, context=context_of(self._world))
        options = PlacementOptions(placement, shards, compression, cache_bytes)
        try:
            return self._make(self._world, inputs, self._rows, options)
        except CapacityError as error:
            if to is None:
                error.args = (f"{error} Or give map to=folder: the result then stays on disk.",)
            raise

    def moments(self, name: Name, keep: int | Sequence[int] = ()) -> tuple[Any, Any]:
        """Return a field's (mean, std) in float64, without NaN, for `normalize`. Collective.

        `keep` lists the axes of a row that stay, and the results broadcast against a row. Where
        values are constant, std is 1; where all are NaN, the mean is 0 too.
        """
        self._rows.load()
        return moments(channel_of(self._world), self._rows, name, keep)

    def stats(self, *, total: bool = False) -> StoreStats:
        """Return what this rank has read; with `total`, the job's sums, which is collective."""
        self._stored[0].stats.collective_calls += bool(total)
        counts = np.array([dataclasses.astuple(each.stats) for each in self._stored], object).sum(0)
        if total:
            counts = channel_of(self._world).merge("store.stats", counts, np.add)
        return StoreStats(*counts)

    def close(self) -> None:
        """Free the memory, for views too; on a view it does nothing. Collective."""
        if self._rows is self._stored[0]:
            self._stored[0].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if error is None:  # an error may be this rank's alone; the world then closes the store
            self.close()


def mix(
    sources: Mapping[str, Store], weights: Mapping[str, float], *, samples: int | None = None
) -> Store:
    """Return a store that a loader draws from in the proportions of `weights`. Not collective.

    Its rows are those of `sources` in turn, and the field "source" numbers those from 0. An epoch
    has `samples` rows, by default as many as the sources. Each source goes through its own order,
    and repeats nothing until it is used up, across epochs too.

    A resume may have other weights, and may add, drop, rename or reorder sources. Each goes on from
    its place, and keeps its code in "source". One whose data has changed raises ArgumentError.
    """
    if not isinstance(sources, Mapping) or not sources:
        given = "an empty one" if isinstance(sources, Mapping) else f"a {type(sources).__name__}"
        raise ArgumentTypeError(f"mix takes a dict of stores by name, not {given}.")
    stored: dict[StoredRows | StreamedRows, None] = {}
    for name, store in sources.items():
        if not isinstance(name, str) or not isinstance(store, Store):
            raise ArgumentTypeError(f"mix takes stores by name, not {name!r}: {store!r:.80}.")
        len(store)  # a streamed store only knows its fields once it has counted its rows
        stored |= dict.fromkeys(store._stored)  # noqa: SLF001 - a constructor of Store
    if len({each.world for each in stored}) > 1:
        raise ArgumentError("The sources of a mixture must be stores of one world.")
    rows = {name: rows_of(store) for name, store in sources.items()}
    return Store(Mixture(rows, weights, samples), *stored)


def rows_of(store: Store) -> Rows:
    """Return the `Rows` behind a store, for loaders."""
    return store._rows  # noqa: SLF001 - the one way in, so that Store needs no public name
