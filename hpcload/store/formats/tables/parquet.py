"""Parquet files. A chunk is a row group."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.field import Field
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.table import Column, Table
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import PIECE_BYTES, Indices

# Rows at a time. A group's mean row says little of its longest, unless the group is small.
_RAGGED_ROWS, _TINY_ROWS, _TINY_BYTES = 256, 4096, 32


def _bytes(group: Any, columns: Sequence[Column]) -> int:
    prefixes = tuple(".".join(column) + "." for column in columns)
    return sum(
        max(
            chunk.total_uncompressed_size,
            (8 if "64" in chunk.physical_type else 4) * chunk.num_values,
        )
        for chunk in map(group.column, range(group.num_columns))
        if f"{chunk.path_in_schema}.".startswith(prefixes)
    )


class Parquet(Table):
    """The columns of a file."""

    format = "Parquet"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with storage.open_bytes(path) as file:
            if os.pread(file.fileno(), 4, self.stamp.size - 4) != b"PAR1":
                raise DataError("it is truncated, or still being written: it has no footer.")

    @contextlib.contextmanager
    def open(self, loading: bool = False) -> Iterator[Any]:
        with arrow().OSFile(os.fsencode(self.path)) as file:
            yield require("pyarrow.parquet", "parquet").ParquetFile(
                file,
                buffer_size=1 << 20 if loading else 0,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def schema(self, handle: Any) -> Any:
        return handle.schema_arrow

    def measure(self, handle: Any, columns: Sequence[Column]) -> tuple[Indices, int]:
        groups = [handle.metadata.row_group(g) for g in range(handle.num_row_groups)]
        return offsets_of([g.num_rows for g in groups]), sum(_bytes(g, columns) for g in groups)

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        return handle.read_row_group(number, list(map(".".join, columns)), use_threads=False)

    def batches(
        self, handle: Any, number: int, columns: Sequence[Column], field: Field, ragged: bool
    ) -> Iterator[Any]:
        group = handle.metadata.row_group(number)
        nbytes = _bytes(group, columns)
        step = max(group.num_rows * PIECE_BYTES // max(nbytes, PIECE_BYTES), 1)
        if ragged:
            step = min(step, _TINY_ROWS if nbytes < _TINY_BYTES * group.num_rows else _RAGGED_ROWS)
        names = list(map(".".join, columns))
        yield from handle.iter_batches(min(step, 1 << 16), [number], names, use_threads=False)
