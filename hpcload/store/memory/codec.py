"""Compress each sample on its own, so that any one can be fetched and read alone."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from hpcload.extras import require
from hpcload.store.ragged import Ragged, join_bytes

COMPRESSIONS = (None, "lz4", "zstd")
WORTH_COMPRESSING = 128  # bytes a row: less would not pay for the row's entry in the index


class Codec(threading.local):
    """LZ4 or Zstandard, with a context for each thread."""

    def __init__(self, name: str) -> None:
        if name == "lz4":
            lz4 = require("lz4.block", "compression")
            self._compress = lz4.compress
            self._expand = lz4.decompress
        else:
            zstd = require("zstandard", "compression")
            self._compress = zstd.ZstdCompressor().compress
            self._expand = zstd.ZstdDecompressor().decompress

    def compress(self, rows: Ragged) -> Ragged:
        """Return each row of bytes compressed."""
        return _each(self._compress, rows)

    def expand(self, rows: Ragged) -> Ragged:
        """Undo `compress`."""
        return _each(self._expand, rows)


def _each(convert: Callable[[Any], bytes], rows: Ragged) -> Ragged:
    data = rows.values.data
    spans = itertools.pairwise(rows.offsets.tolist())
    return join_bytes([convert(data[start:stop]) if stop > start else b"" for start, stop in spans])
