"""Arrow files and streams, Feather and Hugging Face's among them. A chunk is a record batch."""

import abc
import contextlib
import copy
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import kept
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import Batches
from hpcload.store.formats.tables.arrow_files import open_for_arrow
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.header import Column, Header
from hpcload.store.formats.tables.ipc_outline import batch_spans, open_outline
from hpcload.store.formats.tables.table import Table
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_HELD_BYTES = 1 << 26  # of a file's batches, which all its fields are read from
_ARRAY_BYTES = 512  # that a column of a batch takes beside its values


class _Buffers(NamedTuple):
    """The Arrow buffers from which a column's rows can be copied as they are."""

    dtype: np.dtype[Any]
    values: Any
    offsets: Any  # None if the rows have one size
    offset_bytes: int


def _buffers(array: Any, members: Sequence[str]) -> _Buffers | None:
    """Descend through struct `members` and lists to the values. None if those need decoding."""
    pa = arrow()
    steps = list(members)
    offsets = None
    offset_bytes = 0
    is_outermost = True  # only the outermost list may vary in length
    while not array.null_count and not array.offset:
        kind = array.type
        if steps:
            array = array.field(steps.pop(0))
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            dtype = array[:0].to_numpy().dtype
            return _Buffers(dtype, array.buffers()[1], offsets, offset_bytes)
        elif pa.types.is_fixed_size_list(kind):
            array = array.values
            is_outermost = False
        elif is_outermost and str(kind).removeprefix("large_") in ("string", "binary"):
            _, offsets, values = array.buffers()
            return _Buffers(np.dtype(np.uint8), values, offsets, _offset_bytes(kind))
        elif is_outermost and (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
            offsets = array.buffers()[1]
            offset_bytes = _offset_bytes(kind)
            array = array.values
            is_outermost = False
        else:
            break
    return None


def _offset_bytes(kind: Any) -> int:
    return 8 if str(kind).startswith("large_") else 4


def _validate(data: Any, full: bool) -> None:
    """pyarrow trusts a file's lengths and offsets, and crashes on wrong ones."""
    try:
        data.validate(full=full)
    except arrow().ArrowException as error:
        raise DataError(f"it is damaged: {error}.") from error


def _is_mapped(batch: Any, base: int, size: int) -> bool:
    """Tell whether a batch lies in the mapping at `base`, as it does unless it is compressed."""
    buffers = (buffer for column in batch.columns for buffer in column.buffers())
    filled = (buffer for buffer in buffers if buffer is not None and buffer.size)
    return all(0 <= buffer.address - base < size for buffer in filled)


def _position(buffer: Any, base: int) -> int:
    """Return a buffer's first byte in the file that is mapped at `base`, or 0 if it is empty."""
    if buffer is None or not buffer.size:
        return 0
    return int(buffer.address - base)


class _Opened:
    """An open file. If `nbytes` is not 0, it may hold all batches, which take that much."""

    def __init__(self, file: Any, read_schema: Callable[[Any], Any], width: int, nbytes: int):
        self.file = file
        self.width = width
        self.nbytes = nbytes
        self.batches: list[Any] | None = None
        self._read_schema = read_schema

    def close(self) -> None:
        self.batches = None
        self.file.close()

    @functools.cached_property
    def header(self) -> Header:
        return Header(self._read_schema(self.file))


class _Arrow(Table):
    format = "Arrow"

    _first_message = 0

    def _map(self) -> Any:
        """Open the file to read its metadata, without reading its values if that is possible."""
        if not storage.is_supplied(self.path):
            return arrow().memory_map(os.fsencode(storage.local_path(self.path)))
        return open_outline(self.path, self._first_message) or open_for_arrow(self.path)

    def _index(self, file: Any) -> None:
        """Validate each batch's structure, and count its rows and bytes."""
        names = self._read_schema(file).names
        file.seek(0)
        base = file.read_buffer(1).address
        counts: list[int] = []
        self.sizes = dict.fromkeys(names, 0)
        self._is_plain = True
        for batch in self._read_all(file):
            _validate(batch, full=False)
            if len(batch) and not any(counts):
                self._is_plain = _is_mapped(batch, base, self.stamp.size)
            counts.append(len(batch))
            for name, column in zip(names, batch.columns, strict=True):
                self.sizes[name] += column.get_total_buffer_size()
        self._bounds = offsets_of(counts)
        if storage.is_supplied(self.path):
            self._spans = batch_spans(self.path, self._first_message, len(counts))
        self._identity = uuid.uuid4().bytes
        self._width = len(names)
        held = _ARRAY_BYTES * len(names) * len(counts)
        if not self._is_plain:
            held += sum(self.sizes.values())
        self._held_bytes = 0
        if kept.is_wide(len(names)) and held <= _HELD_BYTES:
            self._held_bytes = held

    @abc.abstractmethod
    def _read_schema(self, file: Any) -> Any:
        """Return the schema."""

    @abc.abstractmethod
    def _read_all(self, file: Any) -> Iterator[Any]:
        """Yield the batches in order."""

    @abc.abstractmethod
    def _read_one(self, handle: _Opened, number: int, names: Iterable[str]) -> Any:
        """Return a batch that has at least these columns."""

    def _held(self, handle: _Opened) -> list[Any] | None:
        """Return all batches of a wide file, since reading one column parses all metadata."""
        if handle.batches is None and handle.nbytes:
            handle.batches = list(self._read_all(handle.file))
        return handle.batches

    def open(self, loading: bool = False) -> contextlib.AbstractContextManager[_Opened]:
        # A mapping spares reading the other columns, but a truncation under it gives SIGBUS.
        if loading and not storage.is_supplied(self.path):
            return kept.borrowed(
                self._identity,
                lambda: _Opened(self._map(), self._read_schema, self._width, self._held_bytes),
            )
        file = open_for_arrow(self.path)
        return contextlib.closing(_Opened(file, self._read_schema, self._width, 0))

    def schema(self, handle: _Opened) -> Any:
        return handle.header.schema

    def header(self, handle: _Opened) -> Header:
        return handle.header

    def narrowed(self, columns: Sequence[Column]) -> Table:
        narrow = copy.copy(self)
        narrow.sizes = {column[0]: self.sizes[column[0]] for column in columns}
        return narrow

    def measure(self, handle: _Opened, columns: Sequence[Column]) -> tuple[Indices, int]:
        return self._bounds, sum(self.sizes[column[0]] for column in columns)

    def layout(self, handle: _Opened, column: Column) -> Batches | None:
        if not storage.is_supplied(self.path):
            return self._layout(handle.file, self._held(handle), column)
        if not self._is_plain:
            return None
        with self._map() as file:
            return self._layout(file, None, column)

    def _layout(self, file: Any, held: list[Any] | None, column: Column) -> Batches | None:
        file.seek(0)
        base = file.read_buffer(1).address
        places = []
        found = None
        for batch in held or self._read_all(file):
            found = _buffers(batch.column(column[0]), column[1:])
            if found is None:
                return None
            places.append([_position(found.values, base), _position(found.offsets, base)])
            if not all(0 <= place < self.stamp.size for place in places[-1]):
                return None
        if found is None:
            return None
        values, offsets = np.array(places).T.copy()
        return Batches(found.dtype, self._bounds[:-1], values, offsets, found.offset_bytes)

    def chunk_spans(self, handle: _Opened, columns: Sequence[Column]) -> Indices:
        return self._spans[:, np.newaxis]

    def chunk(self, handle: _Opened, number: int, columns: Sequence[Column], field: Field) -> Any:
        names = list(dict.fromkeys(column[0] for column in columns))
        held = self._held(handle)
        batch = held[number] if held else self._read_one(handle, number, names)
        batch = batch.select(names)
        _validate(batch, full=True)
        return batch


class ArrowFile(_Arrow):
    """The format with a footer, which lists the batches."""

    _first_message = 8

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with self._map() as file:
            if file.read_at(6, self.stamp.size - 6) != FILE_MAGIC or self.stamp.size < 16:
                raise DataError("it is truncated, or still being written: it has no footer.")
            self._index(file)

    def _read_schema(self, file: Any) -> Any:
        return arrow().ipc.open_file(file).schema

    def _read_all(self, file: Any) -> Iterator[Any]:
        reader = arrow().ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))

    def _read_one(self, handle: _Opened, number: int, names: Iterable[str]) -> Any:
        wanted = sorted(map(handle.header.schema.get_field_index, names))
        options = arrow().ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        return arrow().ipc.open_file(handle.file, options=options).get_batch(number)


class ArrowStream(_Arrow):
    """The format with no footer. One pass finds the batches."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        spans = []  # the first byte and the size of each message
        is_batch = []
        start = 0
        with self._map() as file:
            try:
                for message in arrow().ipc.MessageReader.open_stream(file):
                    spans.append((start, file.tell() - start))
                    is_batch.append(message.type == "record batch")
                    start = file.tell()
            except (OSError, arrow().ArrowInvalid) as error:
                raise DataError(
                    f"it begins as an Arrow stream, but is truncated or damaged: {error}."
                ) from error
            if file.tell() < self.stamp.size:
                raise DataError(
                    f"its Arrow stream ends at byte {file.tell():,} of {self.stamp.size:,}. It is "
                    "damaged, or several streams were joined: save each in a file of its own."
                )
            self._batches = np.array(spans)[is_batch]
            self._others = np.array(spans)[np.logical_not(is_batch)]  # the schema and dictionaries
            self._index(file)

    def _read_schema(self, file: Any) -> Any:
        return arrow().ipc.read_schema(arrow().py_buffer(file.read_at(self._others[0, 1], 0)))

    def _read_all(self, file: Any) -> Iterator[Any]:
        file.seek(0)
        yield from arrow().ipc.open_stream(file)

    def _read_one(self, handle: _Opened, number: int, names: Iterable[str]) -> Any:
        start, size = self._batches[number].tolist()
        handle.file.seek(start)
        batch = handle.file.read_buffer(size)
        if len(self._others) == 1:
            return arrow().ipc.read_record_batch(batch, handle.header.schema)
        before = [handle.file.read_at(n, at) for at, n in self._others.tolist() if at < start]
        return arrow().ipc.open_stream(b"".join([*before, batch])).read_next_batch()
