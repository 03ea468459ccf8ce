"""What a loader knows of a store: files, memory and views alike."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError
from hpcload.kernels.gather import copy_spans
from hpcload.kernels.shards import Shards
from hpcload.store.coding import Coding
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name, Values, cuts, raw

FINGERPRINT_ROWS = 32
_BATCH_BYTES = 1 << 28  # of fixed fields, above which a scan gives fewer rows than it was asked for


class Stretch(NamedTuple):
    """Rows that one rank goes through in order. The division does not depend on the rank count."""

    number: int  # its place among the stretches, from 0
    size: int  # for balance and progress: rows, or packed bytes where the rows are not counted yet
    label: str  # for messages: "rows 0 to 65,535", or the file's name
    first_row: int | None = None  # if the rows are counted

    def describe(self, start: int, count: int) -> str:
        """Name `count` of its rows, from its row `start` on."""
        first = start + (self.first_row or 0)
        rows = f"rows {first:,} to {first + count - 1:,}"
        return f"{rows} of {self.label}" if self.first_row is None else rows


class Blend(NamedTuple):
    """How a loader is to draw on a mixture, whose rows are those of `sources` in turn."""

    names: tuple[str, ...]
    sources: tuple[Rows, ...]
    shares: tuple[float, ...]
    samples: int  # an epoch


class Rows(abc.ABC):
    """Numbered rows of named fields. Indices are valid int64, and any thread may ask.

    Its `repr` says which rows it is, and is the same on all ranks.
    """

    schema: Mapping[Name, FieldInfo]
    block_rows = 1  # the cheapest unit to read
    cached_blocks: int | None = None  # that a node's cache holds, if the rows are left on disk
    shards: Shards  # of the stored rows behind it
    remote = False  # whether some rows lie on other nodes
    whole = False  # whether its rows are those that `shards` numbers
    parameters = ""  # of the views that made it, for the fingerprint
    blend: Blend | None = None  # of a mixture
    coding: Coding | None = None  # of fields that `map` made
    ahead_bytes = 0  # how much one rank may have expected and not yet taken; 0 if it is no use

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        """Return copies of the rows, with all fields or `names`. Our own are not `counted`."""

    def expect(self, indices: Indices) -> int:
        """Begin to bring in rows that will be taken soon, and return about how many bytes that is.

        Any thread may call it, if `ahead_bytes` is not 0. It waits for no read. It is only a hint,
        so a row that cannot be read raises when it is taken. Neighbours are read together if they
        come in one call. Bytes that were already at hand or on their way need not count.
        """
        return 0

    def load(self) -> None:
        """Make ready to give any row at any time, if that was put off. Collective."""
        if self.blend is not None:
            for source in self.blend.sources:
                source.load()
            self.remote = any(source.remote for source in self.blend.sources)

    def take_into(
        self, out: Mapping[Name, NDArray[Any]], places: Indices, indices: Indices, counted: bool
    ) -> None:
        """Write the rows at `indices` to `places` of contiguous arrays, for fields of one shape."""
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
        """Return the rows that a user's index means, if that can spare counting them all."""
        return None

    def column(self, name: Name) -> Any:
        """Return a copy of a whole field."""
        return self.take(np.arange(len(self)), names=[name])[name]

    def spans(
        self, name: Name, indices: Indices, starts: Indices, lengths: Indices, counted: bool = True
    ) -> NDArray[Any]:
        """Return a valid stretch of the first axis of each of a field's rows, end to end."""
        needed, rows = np.unique(indices, return_inverse=True)
        info = self.schema[name]
        whole = info.to_bytes(self.take(needed, counted, [name])[name])
        item = info if info.ragged else info._replace(shape=info.shape[1:])
        out, sizes = item.empty(int(lengths.sum())), lengths * item.width
        starts = whole.offsets[rows] + starts * item.width
        copy_spans(whole.values, starts, raw(out), offsets_of(sizes), sizes)
        return out

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        """Return the lengths of a ragged field's rows: of all, or of those at `indices`."""
        raise NotImplementedError("Rows that can have a ragged field must tell its lengths.")

    def stretches(self, batch_size: int) -> Sequence[Stretch]:
        """Divide the rows, in order, for `scan`. The same on every rank, and not collective."""
        spans = cuts(0, len(self), self._scan_steps(batch_size)[1])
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
        for start, stop in cuts(first + skip * batch_rows, first + stretch.size, batch_rows):
            yield self.take(np.arange(start, stop), counted=False)

    def covered(self, stretch: Stretch, rows: int) -> int:
        """Return about how much of a stretch's size this rank's scan has passed with `rows`."""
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

    def edges(self) -> Indices:
        """Return the rows before which a view has left something out, in rising order."""
        return np.empty(0, np.int64)

    def sample_name(self, name: Name, index: int) -> str | None:
        """Return the file or archive member that a row of a field came from, if it has its own."""
        return None

    def places(self, indices: Indices) -> Indices:
        """Return where the rows lie among the stored ones, for reading neighbours together."""
        return indices

    @abc.abstractmethod
    def owners(self, indices: Indices) -> Indices:
        """Return the rank whose shard has each row."""

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        """Return this node's arrays, if every field is one, for gathering from directly."""
        return None

    def arrays(self) -> Mapping[Name, Sequence[NDArray[Any]]] | None:
        """Return this node's arrays, if they hold all stored rows in order and uncompressed.

        A field has a table. If it is ragged, that gives each row's start and length in a heap.
        """
        return None

    def slots(self, indices: Indices) -> Indices | None:
        """Return the rows' places in `tables` and count them as read, or None if some have none."""
        return None

    def fingerprint(self, hashed: int = FINGERPRINT_ROWS) -> str:
        """Hash the schema and some rows. Loader states store it, so it never changes."""
        fields = sorted(self.schema.items(), key=lambda item: str(item[0]))
        digest, n, last = xxhash.xxh3_64(self.parameters.encode()), len(self), hashed - 1
        for name, info in fields:
            digest.update(f"{name}:{info.dtype.str}:{info.shape}:{info.ragged};".encode())
        for index in sorted({k * (n - 1) // last for k in range(last + 1) if n}):
            rows = self.take(np.array([index]), counted=False)
            for name, info in fields:
                digest.update(info.to_bytes(rows[name]).values.data)
        return digest.hexdigest()
