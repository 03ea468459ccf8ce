"""An array as HDF5, NetCDF or Zarr describes it, and the limits of what it may declare."""

import abc
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError, size_text
from hpcload.store.formats.source import File
from hpcload.store.storage import Extent

# A file of a kilobyte can declare any shape, and memory is spent before any value is read.
MOST_CHUNKS = 1 << 24
MOST_CHUNKS_A_ROW = 1 << 20
MOST_BYTES = 1 << 32  # of a row, and of a chunk
_INDEX_BYTES = 8  # the least that a chunk takes in a file, once it is written


class Variable(NamedTuple):
    """An array as its file describes it. `dtype` is of the elements, if rows vary in length."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None
    dims: tuple[str | None, ...]
    attrs: Mapping[str, Any]
    unwritten: Any = None  # the fill value of what was never written
    ragged: bool = False
    text: bool = False
    offset: int | None = None  # its first byte in the file, if it is contiguous and uncompressed
    scales: Mapping[str, str] = {}  # the key of a dimension's coordinate, if the file links to it
    enum: Mapping[str, int] = {}
    default_fill: bool = False  # its fill value is 0, which its writer may never have chosen
    typed_attrs: bool = True  # JSON does not keep the dtype of a number


class Arrays(File):
    """A file of named arrays, which `VariableRows` reads. `root` is what `open` gives.

    `open`, `array`, `slab` and `other_paths` are called from several threads at once, each with a
    `root` of its own. If the library is not thread-safe, the subclass takes a lock. The other
    methods are called while the store is opened.
    """

    @property
    def is_thread_safe(self) -> bool:
        """Whether our threads may read it while the program makes calls of its own to libraries."""
        return False

    @property
    def name(self) -> str:
        """The path for messages. For Zarr that is the folder, and not its metadata file."""
        return self.path

    @abc.abstractmethod
    def open(self) -> contextlib.AbstractContextManager[Any]:
        """Open the file."""

    @abc.abstractmethod
    def keys(self, root: Any) -> list[str]:
        """List the arrays."""

    @abc.abstractmethod
    def describe(self, root: Any, key: str) -> Variable | None:
        """Return an array's metadata, or None if there is no such array."""

    @abc.abstractmethod
    def array(self, root: Any, key: str) -> Any:
        """Open an array, for `slab`."""

    @abc.abstractmethod
    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        """Return a slice of an array, undecoded. It may fill and return `out`, to save a copy."""

    def other_paths(self, array: Any, index: tuple[slice, ...]) -> Iterable[str]:
        """Return the files beside this one from which a slab is read."""
        return ()

    @abc.abstractmethod
    def locator(self, root: Any, key: str, axis: int | None) -> "Locator":
        """Return what finds the bytes of a supplied array's rows, which run along `axis`."""


class Locator(Protocol):
    """Maps a slice of an array to byte ranges, for prefetching a supplied file.

    `VariableRows.extents` calls it on any thread. It is pickled, so it holds no open file.
    """

    def extents(self, index: tuple[slice, ...]) -> list[Extent]:
        """Return the byte ranges that a slab is read from, without making a request."""


def check_limits(variable: Variable, axis: int | None, chunk_rows: int, file_bytes: int) -> None:
    """Refuse an array that is declared too large to index or read along `axis`."""
    shape = variable.shape
    across = [k for k in range(len(shape)) if k != axis]
    row_bytes = math.prod(shape[k] for k in across) * variable.dtype.itemsize
    if row_bytes > MOST_BYTES:
        raise DataError(
            f"its shape {shape} gives rows of {size_text(row_bytes)}, and the limit is 4 GiB. "
            "Choose another axis with Field(..., along=)."
        )
    if axis is not None and variable.offset is None:
        chunks = -(-shape[axis] // chunk_rows)
        if chunks > max(MOST_CHUNKS, file_bytes // _INDEX_BYTES):
            raise DataError(
                f"its shape {shape} declares {chunks:,} chunks along its rows, and the limit is "
                f"{MOST_CHUNKS:,}. Save it in longer chunks, or with only the rows that it holds."
            )
    if not variable.chunks:
        return
    chunk_bytes = math.prod(variable.chunks) * variable.dtype.itemsize
    if chunk_bytes > MOST_BYTES:
        raise DataError(
            f"its chunks have {size_text(chunk_bytes)}, and the limit is 4 GiB. Save it in "
            "smaller ones."
        )
    # The axes of an HDF5 array type come last, and have no chunks.
    tiles = math.prod(
        -(-shape[k] // size) for k, size in enumerate(variable.chunks) if k != axis and size
    )
    if tiles > MOST_CHUNKS_A_ROW:
        raise DataError(
            f"each of its rows lies in {tiles:,} chunks, and the limit is {MOST_CHUNKS_A_ROW:,}. "
            "Save it in larger ones."
        )
