"""Find the batches of a remote Arrow file without fetching their values."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from hpcload.store import storage
from hpcload.store.formats.outlines import Outline
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.schema import Indices

_PREFIX = 8  # bytes of a message before its metadata: a mark, and the metadata's length
_TRAILER = 10  # bytes after a footer: its length, and the magic
_BATCH = "record batch"


class _Message(NamedTuple):
    kind: str
    start: int
    stop: int


def _messages(outline: Outline, start: int) -> Iterator[_Message]:
    """Fetch each message's metadata. It stops at any damage, which the real reader then reports."""
    reader = arrow().BufferReader(arrow().py_buffer(outline.memory))
    with contextlib.suppress(EOFError, OSError, arrow().ArrowException):
        while True:
            length = int.from_bytes(outline.fill(start, _PREFIX)[4:], "little")
            if not length:
                return
            outline.fill(start + _PREFIX, length)
            reader.seek(start)
            message = _Message(arrow().ipc.read_message(reader).type, start, reader.tell())
            yield message
            start = message.stop


def _outline(file: IO[bytes], path: str) -> Outline:
    return Outline(file, storage.size_of(path))


def batch_spans(path: str, first_message: int, count: int) -> Indices:
    """Return where each of `count` batches lies, or empty spans if that cannot be told."""
    with storage.open_ranges(path) as file:
        messages = _messages(_outline(file, path), first_message)
        spans = [(each.start, each.stop) for each in messages if each.kind == _BATCH]
    if len(spans) != count:
        return np.zeros((count, 2), np.int64)
    return np.array(spans, np.int64).reshape(count, 2)


def _is_compressed(outline: Outline, batch: _Message) -> bool:
    """Look for the entry `compression`, which is the fourth of a RecordBatch in Message.fbs."""
    metadata = memoryview(outline.memory)[batch.start + _PREFIX : batch.stop]

    def number(at: int, size: int) -> int:
        return int.from_bytes(metadata[at : at + size], "little", signed=True)

    def place(table: int, entry: int) -> int:
        vtable = table - number(table, 4)
        slot = 4 + 2 * entry
        if slot < number(vtable, 2):
            return number(vtable + slot, 2)
        return 0

    message = number(0, 4)
    header = message + place(message, 2)
    return place(header + number(header, 4), 3) != 0


def open_outline(path: str, first_message: int) -> Any:
    """Return a pyarrow file whose batches have zeros for values, or None if they are compressed."""
    with storage.open_ranges(path) as file:
        outline = _outline(file, path)
        size = len(outline.memory)
        outline.fill(0, _PREFIX)
        batches = 0
        for message in _messages(outline, first_message):
            if message.kind != _BATCH:
                outline.fill(message.start, message.stop - message.start)
            elif _is_compressed(outline, message):
                return None
            else:
                batches += 1
        if not batches:
            return None
        if first_message:  # so there is a footer
            length = int.from_bytes(outline.fill(size - _TRAILER, _TRAILER)[:4], "little")
            if length > size - _TRAILER or message.stop + _PREFIX < size - _TRAILER - length:
                return None
            outline.fill(size - _TRAILER - length, length)
    return arrow().BufferReader(arrow().py_buffer(outline.memory))
