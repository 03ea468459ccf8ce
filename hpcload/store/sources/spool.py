"""Rows parked in temporary files until their size is known and the store has room for them."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import CapacityError
from hpcload.store.formats.source import Into
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import PIECE_BYTES, PIECE_ROWS, FieldInfo, Indices, Values


class Spool:
    """Rows of bytes, written once and read once."""

    def __init__(self) -> None:
        files = contextlib.ExitStack()
        self._close = weakref.finalize(self, files.close)  # also when loading fails
        self._data = files.enter_context(tempfile.TemporaryFile(prefix="hpcload-"))  # noqa: SIM115
        self._lengths = files.enter_context(tempfile.TemporaryFile(prefix="hpcload-"))  # noqa: SIM115
        self.nbytes = 0

    def add(self, data: NDArray[np.uint8], lengths: Sequence[int] | Indices) -> None:
        """Append rows that lie end to end."""
        try:
            self._data.write(data.data)
            self._lengths.write(np.asarray(lengths, np.int64).data)
        except OSError as error:
            raise CapacityError(
                f"Rows of unknown size pass through {tempfile.gettempdir()} while they load: "
                f"{error.strerror}. Set TMPDIR to a larger disk."
            ) from error
        self.nbytes += len(data)

    def lengths(self) -> Iterator[Indices]:
        """Yield the bytes of each row, many rows at a time."""
        self._lengths.seek(0)
        while True:
            data = self._lengths.read(8 * PIECE_ROWS)
            if not data:
                return
            yield np.frombuffer(data, np.int64)

    def pieces(self) -> Iterator[Ragged]:
        """Yield the rows in order, a few megabytes at a time."""
        self._data.seek(0)
        for offsets in map(offsets_of, self.lengths()):
            row = 0
            while row < len(offsets) - 1:
                end = int(offsets.searchsorted(offsets[row] + PIECE_BYTES, "right")) - 1
                end = max(end, row + 1)
                data = np.frombuffer(self._data.read(offsets[end] - offsets[row]), np.uint8)
                yield Ragged(data, offsets[row : end + 1] - offsets[row])
                row = end
        self._close()

    def rows(self, form: FieldInfo, into: Into) -> Iterator[Values]:
        """Yield the pieces as rows of `form`."""
        for packed in self.pieces():
            rows = form.from_bytes(packed)
            if form.ragged:
                yield rows
            else:
                out = into(len(rows))
                out[...] = rows
                yield out
