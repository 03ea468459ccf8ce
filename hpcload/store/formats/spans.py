"""Ragged rows whose places in a file an index gives."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.field import Field, conversion
from hpcload.store.formats.source import File, Source, Spans
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Values
from hpcload.store.storage import open_bytes


class SpanRows(Source):
    """The documents of a token file, or the members of a tar archive."""

    def __init__(self, file: File, field: Field, spans: Spans, compressed: bool = False) -> None:
        super().__init__(file)
        self.spans = spans
        self.rows = len(spans.starts)
        self.seekable = not compressed
        self.layout = spans if self.seekable else None
        self.decoder = Decoder(dtype=conversion(field))
        self.form = FieldInfo.of(self.decoder.result(spans.dtype), (), ragged=True)

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices:
        return (self.spans.stops[rows] - self.spans.starts[rows]) // self.spans.dtype.itemsize

    def open(self) -> IO[bytes]:
        return open_bytes(self.path, not self.seekable)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        starts = self.spans.starts[start:stop]
        stops = self.spans.stops[start:stop]
        places = offsets_of(stops - starts)
        data = np.empty(places[-1], np.uint8)
        # Adjacent rows are read in one call.
        firsts = [0, *(1 + np.flatnonzero(starts[1:] != stops[:-1])).tolist()]
        for first, last in zip(firsts, [*firsts[1:], len(starts)], strict=True):
            target = data[places[first] : places[last]]
            if len(target):
                handle.seek(starts[first])
                if handle.readinto(target.data) != len(target):
                    raise DataError(f"it is truncated: row {start + last - 1:,} is past its end.")
        dtype = self.spans.dtype
        return Ragged(self.decoder(data.view(dtype)), places // dtype.itemsize)
