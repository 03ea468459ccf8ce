"""What every reader provides: a `File` lists its keys, and a `Source` reads one of them.

Neither holds an open file, and both can be pickled, so one rank can describe a file to all.

1. `registry.describe` makes a `File`, and `File.source` a `Source` for each field.
2. `discovery.parts.Parts` calls `reconcile`, and checks the sources of a field against each other.
   From then on a source does not change.
3. To load a store, the main thread calls `pieces`. If the store stays on disk, `memory.mapped`
   chooses a way by the source's `layout` and `by_row`, and any thread may read.
"""

import abc
import contextlib
import gzip
import math
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError, HpcloadError
from hpcload.store import storage
from hpcload.store.coding import Coding
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.field import Field
from hpcload.store.formats.grids import Grid
from hpcload.store.ragged import Ragged
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Indices, Name, Values, cuts
from hpcload.store.storage import Extent, Stamp
from hpcload.store.tiling import Tiling

T = TypeVar("T")
U = TypeVar("U")

# Gives the array into which to read the next so many rows: part of the store itself, if possible.
Into = Callable[[int], NDArray[Any]]

BYTES = FieldInfo(np.dtype(np.uint8), (), ragged=True)
SMALL_CHUNK = 1 << 16  # bytes read at a time from disk, where the format sets no chunks


class Spread(Protocol):
    """The built-in `map`, with the items divided among the ranks and all results on each.

    Discovery does all its file access through one. It is collective: every rank calls it on the
    main thread with the same items. `function` runs on any rank, for remote files on several
    threads at once, so it must not communicate. Its results are pickled, and its errors are raised
    on every rank.
    """

    def __call__(self, function: Callable[[T], U], items: Sequence[T], /) -> list[U]: ...


def alone(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """The `Spread` of one process."""
    return list(map(function, items))


class Strided(NamedTuple):
    """Uncompressed rows of one size, from byte `offset` on.

    If the samples run along an inner axis, a row is `runs` pieces that lie `gap` bytes apart.
    """

    dtype: np.dtype[Any]
    offset: int
    runs: int = 1
    gap: int = 0
    fortran: bool = False


class Spans(NamedTuple):
    """Uncompressed ragged rows, each from a byte of `starts` to one of `stops`."""

    dtype: np.dtype[Any]
    starts: Indices
    stops: Indices


class Offsets(NamedTuple):
    """Ragged rows that lie end to end from byte `offset` on. Another file has their offsets."""

    dtype: np.dtype[Any]
    offset: int
    path: str
    stamp: Stamp
    offsets_at: int  # of int64 counts of elements


class Batches(NamedTuple):
    """Uncompressed rows in Arrow record batches, which begin at the rows `firsts`."""

    dtype: np.dtype[Any]
    firsts: Indices
    values: Indices  # the first byte of each batch's values
    offsets: Indices  # and of its offsets, if the rows are ragged
    offset_bytes: int  # the size of one offset: 4 or 8


class Catalog(NamedTuple):
    """The keys that make fields when a file is opened whole, and why others do not."""

    keys: list[str]
    left_out: Mapping[str, str] = {}
    optional: frozenset[str] = frozenset()  # of the keys: some rows lack them, and have no NaN


class File(abc.ABC):
    """One file of a data set, whose header or index has been read.

    Discovery calls it while a store is opened, mostly in tasks of a `Spread`: on any rank, and for
    remote files on several threads, each with a file of its own. A method raises DataError for a
    bad file or option, and the caller adds the path by `blame`.
    """

    format: str
    keyed = True  # else it holds one array, with no name
    indexed = False  # `source` reads nothing, so each rank calls it for itself

    def __init__(self, path: str) -> None:
        self.path = path
        self.stamp = storage.stamp_of(path)

    @abc.abstractmethod
    def catalog(self) -> Catalog:
        """List what the file holds."""

    def catalog_along(self, along: int | str) -> Catalog:
        """List what the file holds, if the samples run along that axis."""
        return self.catalog()

    def field_name(self, key: str) -> Name:
        """Return what a key's field is called when the file is opened whole."""
        return key.replace("*/", "")

    @abc.abstractmethod
    def source(self, name: Name, field: Field) -> "Source":
        """Describe the field `name`, which has the key and options of `field`."""


class Source(abc.ABC):
    """The rows of one field in one file.

    On disk, rows are copied from the `layout` if there is one, or else read one by one with `take`
    if `by_row`, or else read a chunk at a time with `read`, through the node's cache.

    `align` and `reconcile` may change a source, while the store is opened. All other methods are
    called from the training loop's thread and from prefetch threads at once, and so must keep any
    state in the handle that `open` gives. None is collective. Rows count from the file's first.
    """

    rows: int
    form: FieldInfo
    form_is_known = True  # it is not if all rows are nulls or empty lists
    text = False  # its rows are byte strings
    seekable = True  # else it can only be read from the start, and cannot stay on disk
    chunk_rows = 1
    by_row = False
    decodes_ahead = False  # its library is safe to call on our threads while the program runs
    reopens = False  # `read` opens files by name, so a descriptor of this one shows no change
    layout: Strided | Spans | Offsets | Batches | None = None
    decoder = Decoder()  # from the values of the layout to those of the field
    meaning: Mapping[str, str] = {}  # properties that a field's files must share, such as units
    grids: Sequence[Grid] = ()  # one for each key, if the format names its axes
    remark: str | None = None  # the text of a warning for the user
    tiling: Tiling | None = None  # if `bounds` and `read` count its places, and not rows
    coding: Coding | None = None  # of the fields of its folder, if `map` has written it

    def __init__(self, file: "File | Source") -> None:
        self.path: str = file.path
        self.stamp: Stamp = file.stamp
        self.described = time.time_ns()  # for `stamps.check_untouched`

    @property
    def nbytes(self) -> int:
        """About how large the rows are in memory."""
        if not self.form.ragged:
            return self.rows * self.form.width
        lengths = self.lengths()
        if lengths is None:
            return self.stamp.size
        return int(lengths.sum()) * self.form.width

    def bounds(self) -> Indices:
        """Return the first row of each chunk, and the row count."""
        return np.append(np.arange(0, self.rows, self.chunk_rows), self.rows)

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices | None:
        """Return the lengths of ragged rows, if an index holds them."""
        layout = self.layout
        if not isinstance(layout, Spans):
            return None
        return (layout.stops[rows] - layout.starts[rows]) // layout.dtype.itemsize

    def sample_name(self, row: int) -> str | None:
        """Return the file or archive member that holds just this row, if there is one."""
        return None

    def align(self, first: "Source") -> None:  # noqa: B027
        """Put a row's axes in the order of `first`, with which it is to be stacked."""

    def reconcile(self, parts: Sequence[Any]) -> None:  # noqa: B027
        """Bring all parts of a field, of which this is the first, to one form and scale."""

    def open(self) -> contextlib.AbstractContextManager[Any]:
        """Open a handle for `read`. One thread at a time uses it, but not always the same one."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        """Return rows `start` to `stop`. It may fill and return `out`, to save a copy."""

    def read_chunks(self, handle: Any, chunks: Sequence[tuple[int, int]]) -> list[Values]:
        """Return the rows of whole chunks, given as (start, stop), maybe from one call."""
        return [self.read(handle, start, stop) for start, stop in chunks]

    def take(self, rows: Indices) -> Values:
        """Return any rows of a source that is read `by_row`."""
        raise NotImplementedError

    def extents(self, start: int, stop: int) -> list[Extent]:
        """Return the byte ranges that `read` will ask for, so that they can be prefetched.

        It is called only for a supplied file, and must make no request itself. Ranges that it
        leaves out are fetched when they are read.
        """
        layout = self.layout
        if isinstance(layout, Spans):
            return self.extents_at(layout.starts[start:stop], layout.stops[start:stop])
        if not isinstance(layout, Strided):
            return []
        runs = max(layout.runs, 1)
        size = math.prod(self.form.shape) * layout.dtype.itemsize // runs
        firsts = layout.offset + layout.gap * np.arange(runs)
        return self.extents_at(firsts + start * size, firsts + stop * size)

    def extents_at(self, starts: Indices, stops: Indices) -> list[Extent]:
        """Return spans of this file as extents."""
        version = storage.version_of(self.path, self.stamp)
        return [
            Extent(version, *span) for span in zip(starts.tolist(), stops.tolist(), strict=True)
        ]

    def row_extents(self, rows: Indices) -> list[Extent]:
        """Return the byte ranges that `take` will ask for, one for each row, or none."""
        return []

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        """Yield rows `start` to `stop` in order, a few megabytes at a time if the file allows.

        Rows of a fixed shape must be written to the arrays that `into` gives.
        """
        with self.open() as handle:
            for first, last in self.steps(start, stop):
                if self.form.ragged:
                    yield self.read(handle, first, last)
                    continue
                out = into(last - first)
                values = self.read(handle, first, last, out)
                if values is not out:
                    out[...] = values
                yield out

    def steps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut rows into pieces to be read one after another."""
        if self.form.ragged and self.lengths(slice(0)) is not None:
            for first, last in cuts(start, stop, 1 << 16):
                ends = np.cumsum(cast(Indices, self.lengths(slice(first, last)))) * self.form.width
                edges = first + 1 + np.flatnonzero(np.diff(ends // PIECE_BYTES))
                yield from zip([first, *edges.tolist()], [*edges.tolist(), last], strict=True)
        else:  # whole chunks, so that none is decoded twice
            rows = 1 if self.form.ragged else self.form.piece_rows
            yield from cuts(start, stop, max(rows // self.chunk_rows, 1) * self.chunk_rows)


class Listed(Source):
    """Rows that the index of a file holds itself, such as labels."""

    by_row = True

    def __init__(self, file: File, values: Values, form: FieldInfo) -> None:
        super().__init__(file)
        self.values = values
        self.rows = len(values)
        self.form = form
        self.text = form.ragged

    @property
    def nbytes(self) -> int:
        if isinstance(self.values, Ragged):
            return int(self.values.values.nbytes)
        return self.values.nbytes

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        return self.values[start:stop]

    def take(self, rows: Indices) -> Values:
        return self.form.select(self.values, rows)


@contextlib.contextmanager
def blame(path: str, name: Name | None = None) -> Iterator[None]:
    """Name the file, and the field if it is known, in any error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, HpcloadError):
            cause = str(error).removeprefix(f"{path}: ")
        elif isinstance(error, MemoryError):
            cause = f"the memory, or what `ulimit -v` allows, is too little to read it. {error}"
        elif isinstance(error, gzip.BadGzipFile | zipfile.BadZipFile | zlib.error):
            cause = f"it is damaged: {error}."
        elif isinstance(error, EOFError):
            cause = f"it is truncated: {error}."
        else:
            cause = f"it cannot be read: {type(error).__name__}: {error}"
        where = path if name is None else f"field {name!r} ({path})"
        raise DataError(f"{where}: {cause}") from error


def listed(names: Sequence[Any], most: int = 50) -> str:
    """Join the first `most` names for a message."""
    return ", ".join(map(repr, names[:most])) + (" and more" if len(names) > most else "")


def pick_key(keys: Sequence[str], key: Any, field: object) -> str:
    """Return the array meant: `key`, or else the one named as the field, or the only one."""
    if key is None:
        if field in keys:
            return str(field)
        if len(keys) == 1:
            return keys[0]
        problem = "give (path, key) to choose an array"
    elif key in keys:
        return str(key)
    else:
        problem = f"there is no key {key!r}"
    raise DataError(f"{problem}. The keys are {listed(keys) or 'none'}.")


def row_count(shape: tuple[int, ...] | None, axis: int = 0) -> int:
    """Return the length of the axis that runs over samples."""
    if not shape:
        raise DataError("it is a single value, and a field needs one row a sample.")
    return int(shape[axis])


def sample_axis(along: int | str, ndim: int, names: Sequence[str | None] = ()) -> int:
    """Return the number of the axis that `along` means."""
    if isinstance(along, str):
        if along not in names:
            known = listed([name for name in names if name]) or "unnamed, so give a number"
            raise DataError(f"it has no dimension {along!r}. Its dimensions are {known}.")
        return names.index(along)
    if ndim and not -ndim <= along < ndim:
        raise DataError(f"along={along} is outside its {ndim} axes.")
    return along % max(ndim, 1)
