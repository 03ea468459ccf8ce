"""Rows parked in a temporary file until their size is known and the store has room for them."""

import array
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import CapacityError
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import PIECE_BYTES


class Spool:
    """Rows of bytes, written once and read once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="hpcload-")  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)  # also when loading fails
        self._lengths = array.array("q")
        self.nbytes = 0

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The bytes of each row."""
        return np.array(self._lengths, np.int64)

    def add(self, data: NDArray[np.uint8], lengths: list[int]) -> None:
        """Append rows that lie end to end."""
        try:
            self._file.write(data.data)
        except OSError as error:
            raise CapacityError(
                f"Rows of unknown size pass through {tempfile.gettempdir()} while they load: "
                f"{error.strerror}. Set TMPDIR to a larger disk."
            ) from error
        self._lengths.extend(lengths)
        self.nbytes += len(data)

    def pieces(self) -> Iterator[Ragged]:
        """Yield the rows in order, a few megabytes at a time."""
        offsets, row = offsets_of(self.lengths), 0
        self._file.seek(0)
        while row < len(offsets) - 1:
            end = max(int(offsets.searchsorted(offsets[row] + PIECE_BYTES, "right")) - 1, row + 1)
            data = np.frombuffer(self._file.read(offsets[end] - offsets[row]), np.uint8)
            yield Ragged(data, offsets[row : end + 1] - offsets[row])
            row = end
        self._close()
