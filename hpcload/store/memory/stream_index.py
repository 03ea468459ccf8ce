"""Random access to compressed text that has not been loaded, for one rank, with no MPI."""

import contextlib
from typing import Any

import cachetools
import numpy as np

from hpcload.comm.channel import Channel
from hpcload.comm.shared import node_room
from hpcload.errors import CapacityError, DataError, size_text
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Source, alone, blame
from hpcload.store.formats.streams import row_count
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Indices, Name, Values, runs_of
from hpcload.store.sources.files import Streamed
from hpcload.store.sources.loading import check_unchanged

PREPARE = "Prepare compressed text with store.map(function, to=folder), whose result stays on disk."


def _size(rows: Values) -> int:
    if isinstance(rows, Ragged):
        return int(rows.values.nbytes + rows.offsets.nbytes)
    return rows.nbytes


class StreamIndex(contextlib.ExitStack):
    """Indexes the files by reading them once, and then caches the chunks read. Not thread-safe."""

    def __init__(self, channel: Channel, streamed: Streamed) -> None:
        super().__init__()
        self._channel = channel
        self._began = streamed.began
        stream = streamed.stream
        finder = stream.finder(alone)
        fields = finder.by_name(stream.given)
        self.schema: dict[Name, FieldInfo] = {}
        self._parts: dict[Name, Parts] = {}
        self._flaws: dict[Name, str] = {}
        for name, field in fields.items():
            try:
                self._parts[name] = finder.parts(name, field)
                self.schema[name] = self._parts[name].form
            except DataError as error:
                if not stream.is_whole:
                    raise
                if name in stream.heads:
                    self._flaws[name] = str(error)
                    self.schema[name] = stream.heads[name].form
        files = finder.listed(next(iter(fields.values()))).files
        for file in files:
            check_unchanged(channel, self._began, file)
        self.rows = sum(map(row_count, files))
        self._room = node_room(channel.topology).free // channel.topology.local_size
        self._chunks = cachetools.LRUCache[Any, Values](self._room // 4, _size)
        self._open: dict[Name, tuple[Source, Any, contextlib.ExitStack]] = {}
        self.callback(self._close_files)

    def _close_files(self) -> None:
        for _, _, closer in self._open.values():
            closer.close()

    def _handle(self, name: Name, part: Source) -> Any:
        """Return an open source. A field's last stays open, so that rows in order cost one pass."""
        if name in self._open and self._open[name][0] is not part:
            self._open.pop(name)[2].close()
        if name not in self._open:
            closer = contextlib.ExitStack()
            self._open[name] = (part, closer.enter_context(part.open()), closer)
        return self._open[name][1]

    def _chunk(self, name: Name, part: Source, number: int) -> Values:
        rows = self._chunks.get((name, part, number))
        if rows is None:
            start, stop = part.bounds()[number : number + 2].tolist()
            with blame(part.path, name):
                rows = part.read(self._handle(name, part), start, stop)
            check_unchanged(self._channel, self._began, part)
            if _size(rows) <= self._chunks.maxsize:
                self._chunks[name, part, number] = rows
        return rows

    def take(self, name: Name, indices: Indices) -> Values:
        """Return a copy of a field's rows."""
        if name not in self._parts:
            lacking = f"Only some rows have {name!r}, so it needs Field(..., missing=)."
            raise DataError(self._flaws.get(name, lacking))
        parts = self._parts[name]
        pieces = []
        size = 0
        for k, places in runs_of(parts.bounds.searchsorted(indices, "right") - 1):
            part = parts.sources[k]
            rows = indices[places] - parts.bounds[k]
            bounds = part.bounds()
            for number, some in runs_of(bounds.searchsorted(rows, "right") - 1):
                chunk = self._chunk(name, part, number)
                pieces.append((places[some], parts.form.select(chunk, rows[some] - bounds[number])))
                size += _size(pieces[-1][1])
                if size > self._room // 3:  # they are copied once more, beside the cache
                    raise CapacityError(
                        f"These rows of field {name!r} need over {size_text(2 * size)}, of the "
                        f"{size_text(self._room)} that a rank has free. {PREPARE}"
                    )
        if not pieces and parts.form.ragged:
            return Ragged(parts.form.empty(0), np.zeros(1, np.int64))
        return parts.form.merge(pieces, len(indices))
