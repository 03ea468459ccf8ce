"""`Rows`: the interface through which loaders, views and `map` read any store."""

from __future__ import annotations

import abc
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError
from hpcload.kernels.gather import copy_spans
from hpcload.kernels.shards import Shards
from hpcload.store.coding import Coding
from hpcload.store.ragged import offsets_of, spread
from hpcload.store.schema import (
    LANES,
    PIECE_ROWS,
    FieldInfo,
    Indices,
    Name,
    Values,
    cuts,
    distinct,
    raw,
)
from hpcload.store.tiling import Tiling, Tilings

FINGERPRINT_ROWS = 32
_BATCH_BYTES = 1 << 28  # of fixed fields, above which a scan gives fewer rows than it was asked for
_RAGGED_PIECE = 1024  # rows
# Rows to prefetch next when the last `expect` returned 0 bytes, which says nothing of their size.
BLIND_ROWS = 1024
_LEAD = 4  # prefetch this many times the rows taken, so that a walk left early wastes little
_MOST_AHEAD = 1 << 20  # rows


class Stretch(NamedTuple):
    """A unit of work for `map`: consecutive rows, cut the same way on any number of ranks."""

    number: int  # its place among the stretches, from 0
    size: int  # for balance and progress: rows, or compressed bytes if the rows are not counted
    label: str  # for messages: "rows 0 to 65,535", or the file's name
    first_row: int | None = None  # if the rows are counted

    def describe(self, start: int, count: int) -> str:
        """Name `count` of its rows, from its row `start` on."""
        first = start + (self.first_row or 0)
        rows = f"rows {first:,} to {first + count - 1:,}"
        if self.first_row is None:
            return f"{rows} of {self.label}"
        return rows


class Overlap(NamedTuple):
    """Says that some rows hold the same stored values, so that a split must keep them together."""

    cause: str  # for an error
    groups: Callable[[Indices], Indices]  # labels some rows. Any that share values get one label


class Blend(NamedTuple):
    """The sources of a mixture, whose rows are theirs end to end, and their shares of an epoch."""

    names: tuple[str, ...]
    sources: tuple[Rows, ...]
    shares: tuple[float, ...]
    samples: int  # an epoch


class Rows(abc.ABC):
    """Numbered rows of named fields.

    `StoredRows` and `StreamedRows` hold data. Views and mixtures translate indices for their
    parents. A subclass needs `__len__`, `take` and `owners`, and `lengths` if a field is ragged.
    The other methods are optional fast paths and hints.

    Callers: `Store` on the user's thread; a loader on the training loop's thread and on its
    prefetch threads; views; and `map`. So every method must be thread-safe, except `load`,
    `scan` and `covered`, which only the main thread calls. Only `load` is collective.

    Indices are int64 arrays that the caller has checked. The `repr` says which rows these are, and
    is the same on all ranks, which compare it.
    """

    schema: Mapping[Name, FieldInfo]
    block_rows = 1  # rows in the cheapest unit to read, such as a chunk or a row group
    lanes = LANES  # blocks that a block shuffle may draw from at a time
    tiling: Tiling | Tilings | None = None  # if the stored order is tile after tile: see `places`
    cached_blocks: int | None = None  # blocks that a node's cache holds, if the rows are on disk
    shards: Shards  # which rank owns each of the stored rows behind it
    remote = False  # whether some rows lie on other nodes
    whole = False  # whether these are the stored rows themselves, which `shards` numbers
    parameters = ""  # of the views that made it, for the fingerprint
    blend: Blend | None = None  # of a mixture
    coding: Coding | None = None  # of fields that `map` made

    @property
    def ahead_bytes(self) -> int:
        """The prefetch budget: how many bytes a rank may `expect` before it takes them.

        It is 0 while prefetching is of no use, and changes as local files prove cold or warm.
        """
        return 0

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        """Return copies of the rows, with all fields or with `names`.

        Rows that are `counted` go into the store's statistics: hpcload's own reads are not.
        Raises DataError if a file is damaged or has changed.
        """

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        """Start to prefetch rows that will be taken soon, and return about how many bytes that is.

        Call it only while `ahead_bytes` is not 0. It waits for no read but that of ragged rows'
        offsets. It is only a hint and never raises: a row that cannot be read raises in `take`.
        Adjacent rows are read together if they come in one call. Bytes that are already cached or
        requested need not count.
        """
        return 0

    def expect_spans(self, name: Name, indices: Indices, starts: Indices, lengths: Indices) -> int:
        """Prefetch as `expect` does, for a later call of `spans`."""
        return self.expect(distinct(indices), [name])

    def expect_runs(self, name: Name, firsts: Indices, counts: Indices) -> int:
        """Prefetch as `expect` does, for a field's runs of consecutive rows. None is empty."""
        return self.expect(spread(firsts, counts), [name])

    def load(self) -> None:
        """Prepare for random access, if that was put off, as for compressed text. Collective."""
        if self.blend is not None:
            for source in self.blend.sources:
                source.load()
            self.remote = any(source.remote for source in self.blend.sources)

    def take_into(
        self, out: Mapping[Name, NDArray[Any]], places: Indices, indices: Indices, counted: bool
    ) -> None:
        """Write the rows at `indices` to the rows `places` of `out`. No field is ragged."""
        for name, rows in self.take(indices, counted, list(out)).items():
            out[name][places] = rows

    def check_unmixed(self) -> None:
        """Refuse to make other rows from a mixture, since they would lose its weights."""
        if self.blend is not None:
            raise ArgumentError(
                "A mixture comes last, since it supplies the loader's order. Map, split, window or "
                "pack its sources, and then mix those."
            )

    def peek(self, indices: Any) -> dict[Name, Values] | None:
        """Return `store[indices]` if that is possible without counting the rows, or else None."""
        return None

    def column(self, name: Name) -> Any:
        """Return a copy of a whole field."""
        indices = np.arange(len(self))
        if not (self.ahead_bytes and len(indices)):
            return self.take(indices, names=[name])[name]
        indices = self.places(indices).argsort(kind="stable")  # so that a chunk is read once
        info = self.schema[name]
        walk = Walk(self, indices, [name])
        piece_rows = _RAGGED_PIECE if info.ragged else info.piece_rows
        pieces = map(np.sort, walk.pieces(piece_rows))
        found = [(some, self.take(some, names=[name])[name]) for some in pieces]
        return info.merge(found, len(indices))

    def spans(
        self, name: Name, indices: Indices, starts: Indices, lengths: Indices, counted: bool = True
    ) -> NDArray[Any]:
        """Return `row[start : start + length]` of each of a field's rows, end to end.

        The slices must lie within the rows. Packed views read their documents' pieces this way.
        """
        needed, rows = np.unique(indices, return_inverse=True)
        info = self.schema[name]
        whole = info.to_bytes(self.take(needed, counted, [name])[name])
        item = info if info.ragged else info._replace(shape=info.shape[1:])
        out = item.empty(int(lengths.sum()))
        sizes = lengths * item.width
        starts = whole.offsets[rows] + starts * item.width
        copy_spans(whole.values, starts, raw(out), offsets_of(sizes), sizes)
        return out

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        """Return the lengths of a ragged field's rows: of all, or of those at `indices`."""
        raise NotImplementedError("Rows that can have a ragged field must tell its lengths.")

    def stretches(self, batch_size: int) -> Sequence[Stretch]:
        """Divide the rows, in order, for `scan`. The same on every rank, and not collective."""
        _, stretch_rows = self._scan_steps(batch_size)
        spans = cuts(0, len(self), stretch_rows)
        return [
            Stretch(number, stop - start, f"rows {start:,} to {stop - 1:,}", start)
            for number, (start, stop) in enumerate(spans)
        ]

    def scan(
        self, stretch: Stretch, batch_size: int, skip: int = 0
    ) -> Iterator[dict[Name, Values]]:
        """Yield copies of a stretch's rows, 1 to `batch_size` at a time, from its batch `skip` on.

        Any rank may scan any stretch, and always gets the same batches. Not collective.
        """
        batch_rows, stretch_rows = self._scan_steps(batch_size)
        first = stretch.number * stretch_rows
        walk = Walk(self, range(first + skip * batch_rows, first + stretch.size))
        for indices in walk.pieces(batch_rows):
            yield self.take(indices, counted=False)

    def covered(self, stretch: Stretch, rows: int) -> int:
        """Return about how much of `stretch.size` is done once a scan has given `rows` rows."""
        return rows

    def _scan_steps(self, batch_size: int) -> tuple[int, int]:
        """Return the rows of a batch and of a stretch. Results of `map` rely on them."""
        width = sum(info.width for info in self.schema.values() if not info.ragged)
        batch_rows = max(min(batch_size, _BATCH_BYTES // max(width, 1)), 1)
        # Enough stretches for many ranks, and few enough that each can have files of its own.
        batches = max(math.isqrt(len(self) // batch_rows) // 4, 1)
        return batch_rows, batch_rows * batches

    def origin(self) -> Any:
        """Return JSON that is equal in two jobs only if the rows are. Not collective.

        It has the files' names, sizes and times, their options and the views' parameters. None says
        that only the rows can tell. Where origins differ, `map` compares the rows themselves.
        """
        return None

    def overlap(self) -> Overlap | None:
        """Return None if no two rows share stored values."""
        return None

    def edges(self) -> Indices:
        """Return the rows before which a view has left something out, in rising order."""
        return np.empty(0, np.int64)

    def sample_name(self, name: Name, index: int) -> str | None:
        """Return the file or archive member that a row of a field came from, if it has its own."""
        return None

    def places(self, indices: Indices) -> Indices:
        """Return the rows' positions in storage order. Rows with near places share chunks."""
        return indices

    @abc.abstractmethod
    def owners(self, indices: Indices) -> Indices:
        """Return the rank whose shard has each row."""

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        """Return this node's array of each field, to gather from by `slots`, or else None.

        They exist if all fields are in memory, uncompressed and of a fixed shape.
        """
        return None

    def arrays(self) -> Mapping[Name, Sequence[NDArray[Any]]] | None:
        """Return this node's arrays, if they hold all stored rows in order and uncompressed.

        A field has [table], or if it is ragged [table, heap], where the table gives each row's
        first byte and size in the heap. Else this returns None.
        """
        return None

    def slots(self, indices: Indices) -> Indices | None:
        """Return the rows' positions in `tables` and count them as read. None if any is remote."""
        return None

    def fingerprint(self, hashed: int = FINGERPRINT_ROWS) -> str:
        """Hash the schema and some rows. Loader states store it, so it never changes."""
        fields = sorted(self.schema.items(), key=lambda item: str(item[0]))
        digest = xxhash.xxh3_64(self.parameters.encode())
        for name, info in fields:
            digest.update(f"{name}:{info.dtype.str}:{info.shape}:{info.ragged};".encode())
        indices = []
        if len(self):
            last_row = len(self) - 1
            indices = sorted({k * last_row // (hashed - 1) for k in range(hashed)})
        if self.ahead_bytes:
            self.expect(np.array(indices, np.int64))
        for index in indices:
            rows = self.take(np.array([index]), counted=False)
            for name, info in fields:
                digest.update(info.to_bytes(rows[name]).values.data)
        return digest.hexdigest()


class Walk:
    """Hands out `indices` in order, and prefetches the rows that follow. Not thread-safe."""

    def __init__(
        self, rows: Rows, indices: range | Indices, names: Sequence[Name] | None = None
    ) -> None:
        self._rows = rows
        self._indices = indices
        self._names = names
        self._given = 0  # indices handed out
        self._expected = 0  # indices prefetched
        self._count = 64  # rows of the next call of `expect`
        self._calls: deque[tuple[int, int]] = deque()  # the end and bytes of those not yet taken
        self._bytes = 0  # of those calls

    def _part(self, start: int, stop: int) -> Indices:
        some = self._indices[start:stop]
        if isinstance(some, range):
            return np.arange(some.start, some.stop)
        return some

    def _expect(self, stop: int, most: int) -> None:
        """Prefetch to `stop` and some way beyond, within a budget of `most` bytes."""
        while self._calls and self._calls[0][0] <= self._given:
            self._bytes -= self._calls.popleft()[1]
        self._expected = max(self._expected, self._given)
        stop = min(stop + min(_LEAD * self._given, _MOST_AHEAD), len(self._indices))
        while self._expected < stop and self._bytes < most * 3 // 4:
            some = self._part(self._expected, self._expected + self._count)
            cost = self._rows.expect(some, self._names)
            self._expected += len(some)
            self._calls.append((self._expected, cost))
            self._bytes += cost
            fitting = len(some) * (most // 8) // cost if cost else BLIND_ROWS
            self._count = max(min(2 * self._count, fitting, PIECE_ROWS), 1)

    def next(self, count: int) -> Indices:
        """Return up to `count` more indices, once the rows of all earlier ones have been taken."""
        start = self._given
        most = self._rows.ahead_bytes
        if most:
            self._expect(start + count, most)
        self._given += count
        return self._part(start, start + count)

    def pieces(self, count: int) -> Iterator[Indices]:
        """Yield the rest, `count` at a time."""
        while self._given < len(self._indices):
            yield self.next(count)
