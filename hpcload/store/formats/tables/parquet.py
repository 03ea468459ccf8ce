"""Parquet files. A chunk is a row group."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import kept
from hpcload.store.formats.field import Field
from hpcload.store.formats.tables.header import Column, Header
from hpcload.store.formats.tables.parquet_file import OpenParquet
from hpcload.store.formats.tables.table import Table
from hpcload.store.schema import PIECE_BYTES, Indices

# Rows at a time. A group's mean row says little of its longest, unless the group is small.
_RAGGED_ROWS = 256
_TINY_ROWS = 4096  # if a mean row has less than _TINY_BYTES
_TINY_BYTES = 32
_TAIL_BYTES = 1 << 16  # that pyarrow reads in the hope of the whole footer
_MEASURED_GROUPS = 64  # of a file, whose sizes stand for all
_DECODED_GROUPS = 3  # of those, whose dictionaries are looked into


def _spaced(count: int, most: int) -> list[int]:
    """Return up to `most` numbers below `count`, evenly spaced."""
    taken = min(count, most)
    return [(2 * k + 1) * count // (2 * taken) for k in range(taken)]


def _read_footer(file: IO[bytes], size: int, whole: bool) -> None:
    """Check that there is a footer. If it is read `whole`, as pyarrow would, all ranks get it."""
    file.seek(max(size - (_TAIL_BYTES if whole else 8), 0))
    tail = file.read()
    if not tail.endswith(b"PAR1"):
        raise DataError("it is truncated, or still being written: it has no footer.")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if whole and len(tail) < length <= size:
        file.seek(size - length)
        file.read(length)


class Parquet(Table):
    """The columns of a file."""

    format = "Parquet"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._identity = uuid.uuid4().bytes
        with storage.open_ranges(path) as file:
            _read_footer(file, self.stamp.size, whole=storage.is_supplied(path))

    def open(self, loading: bool = False) -> contextlib.AbstractContextManager[OpenParquet]:
        if loading:
            return kept.borrowed(self._identity, lambda: OpenParquet(self.path, True))
        return contextlib.closing(OpenParquet(self.path, False))

    def schema(self, handle: OpenParquet) -> Any:
        return handle.header.schema

    def header(self, handle: OpenParquet) -> Header:
        return handle.header

    def measure(self, handle: OpenParquet, columns: Sequence[Column]) -> tuple[Indices, int]:
        rows = np.diff(handle.bounds)
        filled = np.flatnonzero(rows)
        groups = filled[_spaced(len(filled), _MEASURED_GROUPS)].tolist()
        decoded = [groups[k] for k in _spaced(len(groups), _DECODED_GROUPS)]
        total = 0.0
        for leaf in handle.leaves(columns):
            stored = {group: handle.size(group, leaf, False) for group in groups}
            expanded = sum(handle.size(group, leaf, True) for group in decoded)
            total += sum(stored.values()) * expanded / max(sum(stored[g] for g in decoded), 1)
        return handle.bounds, int(total * int(rows.sum()) / max(int(rows[groups].sum()), 1))

    def chunk_spans(self, handle: OpenParquet, columns: Sequence[Column]) -> Indices:
        leaves = handle.leaves(columns)
        groups = len(handle.bounds) - 1
        spans = [handle.span(group, leaf) for group in range(groups) for leaf in leaves]
        return np.array(spans, np.int64).reshape(groups, len(leaves), 2)

    def chunk(
        self, handle: OpenParquet, number: int, columns: Sequence[Column], field: Field
    ) -> Any:
        leaves = handle.leaves(columns)
        reader = handle.reader_for([number], leaves, field)
        return reader.read_row_group(number, leaves, use_threads=False)

    def joined_chunks(
        self, handle: OpenParquet, numbers: Sequence[int], columns: Sequence[Column], field: Field
    ) -> Any:
        leaves = handle.leaves(columns)
        reader = handle.reader_for(numbers, leaves, field)
        return reader.read_row_groups(numbers, leaves, use_threads=False)

    def batches(
        self,
        handle: OpenParquet,
        number: int,
        columns: Sequence[Column],
        field: Field,
        ragged: bool,
    ) -> Iterator[Any]:
        leaves = handle.leaves(columns)
        rows = int(handle.bounds[number + 1] - handle.bounds[number])
        if not rows:
            return
        nbytes = sum(handle.size(number, leaf, False) for leaf in leaves)
        if nbytes < _TINY_BYTES * rows:  # as it may only seem, through a dictionary
            nbytes = sum(handle.size(number, leaf, True) for leaf in leaves)
        step = max(rows * PIECE_BYTES // max(nbytes, PIECE_BYTES), 1)
        if ragged:
            step = min(step, _TINY_ROWS if nbytes < _TINY_BYTES * rows else _RAGGED_ROWS)
        reader = handle.reader_for([number], leaves, field)
        yield from reader.iter_batches(min(step, 1 << 16), [number], leaves, use_threads=False)
