"""Arrow files and streams, Feather and Hugging Face's among them. A chunk is a record batch."""

import abc
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import Batches
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.table import Column, Table
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


def _buffers(array: Any, members: Sequence[str]) -> tuple[np.dtype[Any], Any, Any, int] | None:
    """Return the dtype, the values, and any offsets with their size, if the array is that plain."""
    pa, offsets, size, steps = arrow(), None, 0, list(members)
    while not array.null_count and not array.offset:
        kind, outermost = array.type, offsets is None and not size
        if steps:
            array = array.field(steps.pop(0))
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return array[:0].to_numpy().dtype, array.buffers()[1], offsets, max(size, 0)
        elif pa.types.is_fixed_size_list(kind):
            array, size = array.values, size or -1  # no offsets may follow
        elif outermost and str(kind).removeprefix("large_") in ("string", "binary"):
            return np.dtype(np.uint8), array.buffers()[2], array.buffers()[1], _offset_bytes(kind)
        elif outermost and (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
            array, offsets, size = array.values, array.buffers()[1], _offset_bytes(kind)
        else:
            break
    return None


def _offset_bytes(kind: Any) -> int:
    return 8 if str(kind).startswith("large_") else 4


class _Arrow(Table):
    format = "Arrow"

    def _index(self, schema: Any, batches: Any) -> None:
        counts, self._sizes = [], dict.fromkeys(schema.names, 0)
        for batch in batches:
            counts.append(len(batch))
            for name, column in zip(schema.names, batch.columns, strict=True):
                self._sizes[name] += column.get_total_buffer_size()
        self._bounds = offsets_of(counts)

    @abc.abstractmethod
    def _all(self, handle: Any) -> Iterator[Any]:
        """Yield the batches in order."""

    def layout(self, handle: Any, column: Column) -> Batches | None:
        handle.seek(0)
        base, places, found = handle.read_buffer(1).address, [], None
        for batch in self._all(handle):
            if (found := _buffers(batch.column(column[0]), column[1:])) is None:
                return None
            places.append([b.address - base if b is not None and b.size else 0 for b in found[1:3]])
            # What was compressed lies elsewhere in memory, and not in the mapping.
            if not all(0 <= place < self.stamp.size for place in places[-1]):
                return None
        if found is None:
            return None
        values, offsets = np.array(places).T.copy()
        return Batches(found[0], self._bounds[:-1], values, offsets, found[3])

    def open(self, loading: bool = False) -> Any:
        # A mapping spares reading the other columns, but a file cut short under it is fatal.
        return (arrow().memory_map if loading else arrow().OSFile)(os.fsencode(self.path))

    def measure(self, handle: Any, columns: Sequence[Column]) -> tuple[Indices, int]:
        return self._bounds, sum(self._sizes[column[0]] for column in columns)


class ArrowFile(_Arrow):
    """The format with a footer, which lists the batches."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with self.open(True) as file:
            if file.read_at(6, self.stamp.size - 6) != FILE_MAGIC or self.stamp.size < 16:
                raise DataError("it is truncated, or still being written: it has no footer.")
            self._names = (schema := self.schema(file)).names
            self._index(schema, self._all(file))

    def _all(self, handle: Any) -> Iterator[Any]:
        reader = arrow().ipc.open_file(handle)
        return map(reader.get_batch, range(reader.num_record_batches))

    def schema(self, handle: Any) -> Any:
        return arrow().ipc.open_file(handle).schema

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        wanted = sorted({self._names.index(column[0]) for column in columns})
        options = arrow().ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        return arrow().ipc.open_file(handle, options=options).get_batch(number)


class ArrowStream(_Arrow):
    """The format with no footer. One pass finds the batches."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        spans, batches, start = [], [], 0
        with self.open(True) as file:
            try:
                for message in arrow().ipc.MessageReader.open_stream(file):
                    spans.append((start, file.tell() - start))
                    batches.append(message.type == "record batch")
                    start = file.tell()
            except (OSError, arrow().ArrowInvalid) as error:
                raise DataError(
                    f"it begins as an Arrow stream, but is truncated or damaged: {error}."
                ) from error
            file.seek(0)
            reader = arrow().ipc.open_stream(file)
            self._index(reader.schema, reader)
        self._batches = np.array(spans)[batches]
        self._others = np.array(spans)[np.logical_not(batches)]  # the schema, then dictionaries

    def _all(self, handle: Any) -> Iterator[Any]:
        handle.seek(0)
        yield from arrow().ipc.open_stream(handle)

    def schema(self, handle: Any) -> Any:
        return arrow().ipc.read_schema(arrow().py_buffer(handle.read_at(self._others[0, 1], 0)))

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        start, size = self._batches[number].tolist()
        handle.seek(start)
        batch = handle.read_buffer(size)
        if len(self._others) == 1:
            return arrow().ipc.read_record_batch(batch, self.schema(handle))
        before = [handle.read_at(n, at) for at, n in self._others.tolist() if at < start]
        return arrow().ipc.open_stream(b"".join([*before, batch])).read_next_batch()
