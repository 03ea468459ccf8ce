"""Arrow files and streams, Feather and Hugging Face's among them. A chunk is a record batch."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices
from hpcload.store.sources.arrow_values import arrow
from hpcload.store.sources.field import Field
from hpcload.store.sources.table import Column, Table

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


class _Arrow(Table):
    format = "Arrow"

    def _index(self, schema: Any, batches: Any) -> None:
        counts, self._sizes = [], dict.fromkeys(schema.names, 0)
        for batch in batches:
            counts.append(len(batch))
            for name, column in zip(schema.names, batch.columns, strict=True):
                self._sizes[name] += column.get_total_buffer_size()
        self._bounds = offsets_of(counts)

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
            reader = arrow().ipc.open_file(file)
            self._index(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))
            self._names = reader.schema.names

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
