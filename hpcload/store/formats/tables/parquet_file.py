"""An open Parquet file: its footer, its readers, and the sizes of what it holds."""

import collections
import contextlib
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.casts import OUT_OF_RANGE
from hpcload.store.formats.field import Field
from hpcload.store.formats.tables.arrow_files import open_for_arrow
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.header import Column, Header
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

_WIDTHS = {"INT64": 8, "INT96": 8, "DOUBLE": 8}  # in bytes. Others take about 4
_DICTIONARY_BYTES = 1 << 21  # writers stop a dictionary at about half of this
_DICTIONARY_ROWS = 1 << 18


class _ReachedDataError(Exception):
    """pyarrow has found nothing wrong with the footer, and asks for a page."""


class _NoData(io.RawIOBase):
    """Stands for a file of which only the footer is to be looked at."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise _ReachedDataError


def _leaf_values(batch: Any) -> Any:
    """Return the values of the one leaf that was read, out of its structs and lists."""
    array = batch.column(0)
    while True:
        if isinstance(array, arrow().ChunkedArray):
            array = array.combine_chunks()
        elif isinstance(array, arrow().ExtensionArray):
            array = array.storage
        elif arrow().types.is_struct(array.type):
            array = array.field(0)
        elif arrow().types.is_nested(array.type):
            array = array.values
        else:
            return array


class OpenParquet:
    """An open file. A leaf is a column as Parquet counts them: one for each member of a struct."""

    def __init__(self, path: str, loading: bool) -> None:
        self._file = open_for_arrow(path)
        # A supply holds a whole column chunk anyway.
        self._buffer_size = 1 << 20 if loading and not storage.is_supplied(path) else 0
        self.metadata: Any = None
        try:
            self.reader = self._reader(self._file)
        except BaseException:
            self._file.close()
            raise
        self.metadata = self.reader.metadata
        self.width = self.metadata.num_columns
        self.nbytes = 8 * self.metadata.serialized_size
        self._checked = set[tuple[int, int]]()
        self._leaves = collections.defaultdict(list)
        for leaf, steps in enumerate(self.reader.column_paths):
            for depth in range(len(steps)):
                self._leaves[tuple(steps[: depth + 1])].append(leaf)

    def close(self) -> None:
        self._file.close()

    def _reader(self, file: Any, **options: Any) -> Any:
        options.setdefault("buffer_size", self._buffer_size)
        opened = require("pyarrow.parquet", "parquet").ParquetFile(
            file,
            metadata=self.metadata,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )
        return opened.reader

    @functools.cached_property
    def header(self) -> Header:
        return Header(self.reader.schema_arrow)

    @functools.cached_property
    def bounds(self) -> Indices:
        """The first row of each group, and the row count."""
        rows = [self.metadata.row_group(g).num_rows for g in range(self.metadata.num_row_groups)]
        if min(rows, default=0) < 0 or sum(rows) != self.metadata.num_rows:
            raise DataError(
                f"it is damaged: its footer gives {self.metadata.num_rows:,} rows in all, and "
                f"{sum(rows):,} in its row groups."
            )
        return offsets_of(rows)

    @functools.cached_property
    def _footer_reader(self) -> Any:
        return self._reader(arrow().PythonFile(_NoData(self._file.size()), "r"), buffer_size=0)

    @functools.cached_property
    def _dictionary_reader(self) -> Any:
        texts = [leaf for leaf in range(self.width) if self._type(leaf) == "BYTE_ARRAY"]
        return self._reader(self._file, read_dictionary=texts)

    @functools.cached_property
    def _microsecond_reader(self) -> Any:
        return self._reader(self._file, coerce_int96_timestamp_unit="us")

    def leaves(self, columns: Sequence[Column]) -> list[int]:
        """Return the leaves of some columns."""
        return sorted({leaf for column in columns for leaf in self._leaves[column]})

    def _type(self, leaf: int) -> str:
        return str(self.metadata.schema.column(leaf).physical_type)

    def _chunk_metadata(self, group: int, leaf: int) -> Any:
        # If the footer's entry is damaged, `column` aborts the process, whereas a read raises.
        if (group, leaf) not in self._checked:
            with contextlib.suppress(_ReachedDataError):
                self._footer_reader.read_row_group(group, [leaf], use_threads=False)
            self._checked.add((group, leaf))
        return self.metadata.row_group(group).column(leaf)

    def span(self, group: int, leaf: int) -> tuple[int, int]:
        """Return where a group's leaf begins and ends in the file."""
        chunk = self._chunk_metadata(group, leaf)
        start: int = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
            start = chunk.dictionary_page_offset
        return start, start + chunk.total_compressed_size

    def size(self, group: int, leaf: int, decode: bool) -> int:
        """Return about how many bytes a group's leaf holds. Repeated text counts if `decode`."""
        column = self.metadata.schema.column(leaf)
        width = _WIDTHS.get(column.physical_type, max(column.length, 4))
        is_text = column.physical_type == "BYTE_ARRAY"
        if not is_text and not column.max_repetition_level:
            return width * int(self.bounds[group + 1] - self.bounds[group])
        chunk = self._chunk_metadata(group, leaf)
        stored: int = max(chunk.total_uncompressed_size, width * chunk.num_values)
        encodings = " ".join(chunk.encodings)
        has_dictionary = is_text and "DICTIONARY" in encodings and "DELTA" not in encodings
        if decode and has_dictionary and stored <= _DICTIONARY_BYTES + width * chunk.num_values:
            return max(stored, int(self._mean_length(group, leaf) * chunk.num_values))
        return stored

    def _mean_length(self, group: int, leaf: int) -> float:
        """Return the bytes of a mean text, from the dictionary and its indices."""
        reader = self._dictionary_reader
        batch = next(reader.iter_batches(_DICTIONARY_ROWS, [group], [leaf], False), None)
        if batch is None:
            return 0.0
        texts = _leaf_values(batch)
        if not arrow().types.is_dictionary(texts.type):
            return 0.0
        lengths = arrow().compute.binary_length(texts.dictionary).take(texts.indices)
        return float(arrow().compute.sum(lengths).as_py() or 0) / max(len(texts), 1)

    def reader_for(self, groups: Sequence[int], leaves: Sequence[int], field: Field) -> Any:
        """Return a reader that gets Spark's INT96 times right: in nanoseconds, they wrap round."""
        times = [leaf for leaf in leaves if self._type(leaf) == "INT96"]
        if not times:
            return self.reader
        if (
            field.dtype is not None
            and field.dtype.kind == "M"
            and np.can_cast(field.dtype, "M8[us]")
        ):
            return self._microsecond_reader
        for leaf in times:
            fine, coarse = (
                _leaf_values(reader.read_row_groups(groups, [leaf], False)).drop_null().to_numpy()
                for reader in (self.reader, self._microsecond_reader)
            )
            if (fine.view(np.int64) // 1000 != coarse.view(np.int64)).any():
                raise DataError(f'{OUT_OF_RANGE[:-1]}, as in dtype="datetime64[us]".')
        return self.reader
