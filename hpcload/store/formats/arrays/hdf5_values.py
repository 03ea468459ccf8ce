"""Read the values of an HDF5 dataset, in the cases where h5py alone is slow or wrong."""

import contextlib
import math
import os
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.schema import cuts

_PID = os.getpid()  # differs in a forked process, such as a DataLoader's worker
_GZIP = 1  # the numbers of HDF5's filters
_SHUFFLE = 2
_DEEPEST_LINK = 16  # as HDF5 allows
_ELSEWHERE = (
    "{!r} lies in other files, as a virtual dataset or by an external link. That cannot be read "
    "from a URL or through cache_dir. Open those files themselves."
)


def open_file(path: str) -> Any:
    """Open a file to read."""
    # Locks are missing on many parallel file systems, and a reader needs none. One process cannot
    # open a file both with and without locks by the same driver, hence the rarely used "stdio".
    # Whole chunks are read, so HDF5's chunk cache would only cost memory and a copy.
    h5py = require("h5py", "hdf5")
    if storage.is_supplied(path):
        return h5py.File(storage.open_ranges(path), "r", rdcc_nbytes=0)
    path = storage.local_path(path)
    try:
        if os.getpid() != _PID:
            # HDF5 would reuse the parent's open file, and "stdio" would move the parent's position
            # in it. The default driver keeps no position.
            return h5py.File(path, "r", rdcc_nbytes=0)
        return h5py.File(path, "r", "stdio", locking=False, rdcc_nbytes=0)
    except OSError:
        return h5py.File(path, "r", locking=False)  # whose error gives the cause


def check_self_contained(root: Any, key: str, depth: int = 0) -> None:
    """Refuse what lies in other files, if this one is supplied. HDF5 would look for them in it."""
    h5py = require("h5py", "hdf5")
    if root.driver != "fileobj" or depth > _DEEPEST_LINK:
        return
    path = "/"
    for step in filter(None, key.split("/")):
        group = path
        path = posixpath.join(group, step)
        link = None
        if isinstance(root.get(group), h5py.Group):
            link = root.get(path, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise DataError(_ELSEWHERE.format(key))
        if isinstance(link, h5py.SoftLink):
            check_self_contained(root, posixpath.join(group, link.path), depth + 1)
    data = root.get(path)
    if isinstance(data, h5py.Dataset) and (data.is_virtual or data.external):
        raise DataError(_ELSEWHERE.format(key))


def stored_chunks(data: Any, axis: int | None) -> list[tuple[int, int, int]]:
    """Return the first row along `axis`, the place and the size of each chunk that is written."""
    found = []

    def note(chunk: Any) -> None:
        first = 0 if axis is None else chunk.chunk_offset[axis]
        found.append((first, chunk.byte_offset, chunk.size))

    if data.chunks:
        data.id.chunk_iter(note)
    elif data.id.get_offset() is not None:
        found.append((0, data.id.get_offset(), data.id.get_storage_size()))
    return found


def is_plain(data: Any) -> bool:
    """Tell whether the stored bytes are a NumPy dtype. HDF5 has numbers of any width too."""
    native = require("h5py", "hdf5").h5t.py_create
    return data.dtype.kind in "iuf" and bool(data.id.get_type() == native(data.dtype))


def _filters(data: Any) -> list[int]:
    layout = data.id.get_create_plist()
    return [layout.get_filter(k)[0] for k in range(layout.get_nfilters())]


class _Deflated:
    """A dataset in gzip chunks of whole rows.

    h5py lets one thread decode at a time. ISA-L lets all, and is twice as fast.
    """

    def __init__(self, data: Any) -> None:
        self.data = data
        self._shuffled = _SHUFFLE in _filters(data)
        self._rows = len(data)
        self._chunks = data.chunks
        self._dtype = data.dtype
        self._inflate = require("isal.isal_zlib", "hdf5").decompress
        # Before 3.16, h5py reads a raw chunk without its lock, and threads get wrong bytes.
        self._lock = require("h5py._objects", "hdf5").phil

    @staticmethod
    def fits(data: Any) -> bool:
        """Tell whether a dataset is of this kind."""
        whole = data.chunks is not None and data.chunks[1:] == data.shape[1:]
        return whole and _filters(data) in ([_GZIP], [_SHUFFLE, _GZIP]) and is_plain(data)

    def _chunk(self, first: int) -> NDArray[Any] | None:
        corner = first, *[0] * len(self._chunks[1:])
        try:
            with self._lock:
                skipped, packed = self.data.id.read_direct_chunk(corner)
        except (OSError, RuntimeError):  # it was never written, or h5py will say what is wrong
            return None
        if skipped:
            return None
        size = math.prod(self._chunks) * self._dtype.itemsize
        data = np.frombuffer(self._inflate(packed, bufsize=size + 1), np.uint8)
        if self._shuffled and self._dtype.itemsize > 1:
            data = np.stack(list(data.reshape(self._dtype.itemsize, -1)), 1)
        return np.reshape(data.view(self._dtype), tuple(self._chunks))

    def read(self, rows: slice, out: NDArray[Any] | None) -> NDArray[Any] | None:
        """Return some rows, or None if they must be left to h5py."""
        start, stop, _ = rows.indices(self._rows)
        step = self._chunks[0]
        for first, last in cuts(start, stop, step):
            chunk = self._chunk(first - first % step)
            if chunk is None:
                return None
            chunk = chunk[first % step :][: last - first]
            if out is None and last - first == stop - start:
                return chunk
            if out is None:
                out = np.empty((stop - start, *chunk.shape[1:]), chunk.dtype)
            out[first - start : last - start] = chunk
        return out


class _Elsewhere(NamedTuple):
    """A file that holds values of a dataset: those in the box from `low` to `high`, if given."""

    path: str
    low: tuple[int, ...] = ()
    high: tuple[int, ...] = ()

    def meets(self, index: tuple[slice, ...]) -> bool:
        """Tell whether a slab overlaps the box."""
        for part, low, high in zip(index, self.low, self.high, strict=False):
            if part.start is not None and (part.stop <= low or part.start > high):
                return False
        return True


def _sources(data: Any) -> Iterator[_Elsewhere]:
    """Yield a virtual dataset's files. Refuse one that is missing, which HDF5 reads as zeros."""
    layout = data.id.get_create_plist()
    here = os.path.dirname(data.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", here).split(":")
    for k in range(layout.get_virtual_count()):
        name = layout.get_virtual_filename(k)
        key = layout.get_virtual_dsetname(k)
        if "%b" in name + key:  # an open-ended series, as long as the parts that exist
            continue
        name = data.file.filename if name == "." else name.replace("%%", "%")
        # As HDF5 searches: a path as it is, then its last part in other places.
        places = []
        relative = name
        if os.path.isabs(name):
            places.append(name)
            relative = os.path.basename(name)
        places += [os.path.join(place, relative) for place in (*filter(None, prefixes), here, "")]
        path = next(filter(storage.is_file, places), None)
        if path is None:
            raise DataError(f"it is virtual, and its source {name} is missing.")
        box: Any = ()
        with contextlib.suppress(RuntimeError, ValueError):  # an open-ended part has no bounds
            box = layout.get_virtual_vspace(k).get_select_bounds() or ()
        yield _Elsewhere(path, *box)
        with open_file(path) as file:
            source = file.get(key)
            if source is None:
                raise DataError(f"it is virtual, and its source {path} has no {key!r}.")
            if source.is_virtual:
                yield from (_Elsewhere(each.path, *box) for each in _sources(source))


def _check_filters(data: Any) -> None:
    for number in _filters(data):
        if not require("h5py", "hdf5").h5z.filter_avail(number):
            raise DataError(
                f"it is compressed by HDF5 filter {number}, which h5py lacks. Install hdf5plugin "
                "and import it first."
            )


class Dataset:
    """An open dataset. Where `shape` exceeds its own, it reads as `padding`."""

    def __init__(self, data: Any, root: Any, shape: tuple[int, ...], padding: Any) -> None:
        self._data = data
        self._shape = shape
        self._padding = padding
        self._deflated = _Deflated(data) if _Deflated.fits(data) else None
        self._elsewhere: list[_Elsewhere] = []
        if data.is_virtual:
            self._elsewhere += _sources(data)
        if data.file != root:  # by an external link
            self._elsewhere.append(_Elsewhere(data.file.filename))
        self._elsewhere += [_Elsewhere(name) for name, _, _ in data.external or ()]

    def other_paths(self, index: tuple[slice, ...]) -> set[str]:
        """Return the other files that hold some of a slab."""
        return {each.path for each in self._elsewhere if each.meets(index)}

    def slab(self, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        """Return stored values: in `out`, if that saves a copy."""
        if self._shape == self._data.shape:
            return self._written(index, out)
        written = self._written(index, None)
        shape = list(self._shape)
        for axis, part in enumerate(index):
            shape[axis] = len(range(shape[axis])[part])
        values = np.empty((*shape, *written.shape[len(shape) :]), written.dtype)
        values.fill(self._padding)
        values[tuple(map(slice, written.shape))] = written
        return values

    def _written(self, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        data = self._data
        if self._deflated is not None and len(index) == 1:
            inflated = self._deflated.read(index[0], out)
            if inflated is not None:
                return inflated
        try:
            # read_direct does not take array types.
            if out is not None and out.size and not data.dtype.shape:
                data.read_direct(out, index)
                return out
            values = np.asarray(data[index])
        except OSError:
            _check_filters(data)
            raise
        if values.dtype.hasobject:
            item = require("h5py", "hdf5").check_vlen_dtype(data.dtype)
            # h5py hands over such rows in the file's byte order, but labels them native.
            if item not in (str, bytes) and not np.dtype(item).isnative:
                for k, row in enumerate(values):
                    if row.dtype.isnative:
                        values[k] = row.byteswap()
        return values
