"""HDF5 files, NetCDF-4 files among them."""

import contextlib
import dataclasses
import fnmatch
import math
import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.arrays import conventions
from hpcload.store.formats.arrays.variables import Variable, Variables
from hpcload.store.formats.field import Field, conversion, refuse
from hpcload.store.formats.listing import natural
from hpcload.store.formats.source import BYTES, SMALL_CHUNK, Catalog, Source
from hpcload.store.ragged import Ragged, join_bytes, join_rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, cuts

_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_GZIP, _SHUFFLE = 1, 2  # filters
_RENAMED = "_nc4_non_coord_"  # before a variable named like a dimension that is not its first


def is_hdf5(path: str) -> bool:
    """Look for the signature, which may follow a user block of 512 bytes times a power of two."""
    with storage.open_bytes(path) as file:
        places = [0, *(1 << k for k in range(9, storage.size_of(path).bit_length()))]
        return any(os.pread(file.fileno(), 8, at) == b"\x89HDF\r\n\x1a\n" for at in places)


def _open(path: str) -> Any:
    # Locks are missing on many parallel file systems, and a reader needs none. HDF5 refuses to
    # open a file both with and without them, unless the drivers differ, and few programs use this.
    # Whole chunks are read, so its own cache of them would only cost memory and a copy.
    h5py = require("h5py", "hdf5")
    try:
        return h5py.File(path, "r", "stdio", locking=False, rdcc_nbytes=0)
    except OSError:
        return h5py.File(path, "r", locking=False)  # whose error gives the cause


def _flush(path: str) -> None:
    """Have what this process has written to a file that it keeps open reach the disk."""
    files = require("h5py", "hdf5").h5f
    for each in files.get_obj_ids(types=files.OBJ_FILE):
        if each.get_intent() & files.ACC_RDWR:
            with contextlib.suppress(FileNotFoundError):  # it may be in memory
                if os.path.samefile(each.name, path):
                    files.flush(each)


def _dataset(root: Any, key: str) -> Any:
    folder, name = posixpath.split(key)
    for node in map(root.get, (key, posixpath.join(folder, _RENAMED + name))):
        if hasattr(node, "shape") and _DIMENSION not in conventions.text(node.attrs, "NAME"):
            return node
    return None


def _dimensions(data: Any) -> tuple[str | None, ...]:
    names: list[str | None] = [None] * data.ndim
    if "DIMENSION_LIST" in data.attrs:
        names = [posixpath.basename(axis[0].name) if len(axis) else None for axis in data.dims]
    elif "_Netcdf4Coordinates" in data.attrs and data.ndim > 1:
        known = {
            int(node.attrs["_Netcdf4Dimid"]): name
            for name, node in data.parent.items()
            if getattr(node, "is_scale", False) and "_Netcdf4Dimid" in node.attrs
        }
        names = [known.get(number) for number in data.attrs["_Netcdf4Coordinates"].tolist()]
    elif data.ndim and data.is_scale:
        names[0] = posixpath.basename(data.name)
    elif "DIMENSION_LABELS" in data.attrs:
        names = [axis.label or None for axis in data.dims]
    return (*names, *[None] * len(data.dtype.shape))


def _is_plain(data: Any) -> bool:
    """HDF5 has numbers of any width and precision, which only it can convert."""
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
        self.data, self._shuffled = data, _SHUFFLE in _filters(data)
        self._rows, self._chunks, self._dtype = len(data), data.chunks, data.dtype
        self._inflate = require("isal.isal_zlib", "hdf5").decompress
        # Before 3.16, h5py reads a raw chunk without its lock, and threads get wrong bytes.
        self._lock = require("h5py._objects", "hdf5").phil

    @staticmethod
    def fits(data: Any) -> bool:
        """Tell whether a dataset is of this kind."""
        whole = data.chunks is not None and data.chunks[1:] == data.shape[1:]
        return whole and _filters(data) in ([_GZIP], [_SHUFFLE, _GZIP]) and _is_plain(data)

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
        (start, stop, _), step = rows.indices(self._rows), self._chunks[0]
        for first, last in cuts(start, stop, step):
            if (chunk := self._chunk(first - first % step)) is None:
                return None
            chunk = chunk[first % step :][: last - first]
            if out is None and last - first == stop - start:
                return chunk
            out = np.empty((stop - start, *chunk.shape[1:]), chunk.dtype) if out is None else out
            out[first - start : last - start] = chunk
        return out


class Hdf5(Variables):
    """The datasets of a file."""

    format = "HDF5"

    def __init__(self, path: str) -> None:
        _flush(path)
        super().__init__(path)

    def open(self) -> Any:
        return _open(self.path)

    def keys(self, root: Any) -> list[str]:
        names: list[str] = []
        root.visit_links(names.append)
        keys = dict.fromkeys(name.replace(_RENAMED, "") for name in names)
        return [key for key in keys if _dataset(root, key) is not None]

    def describe(self, root: Any, key: str) -> Variable | None:
        if (data := _dataset(root, key)) is None:
            return None
        h5py, dtype = require("h5py", "hdf5"), data.dtype
        item = h5py.check_vlen_dtype(dtype)
        text, numbers = item in (str, bytes), dtype.kind in "iuf"
        return Variable(
            (data.shape or ()) + dtype.shape,
            dtype.base if item is None else np.dtype(np.uint8 if text else item),
            data.chunks,
            _dimensions(data) if data.shape else (),
            {name: data.attrs[name] for name in conventions.ATTRIBUTES if name in data.attrs},
            data.fillvalue if numbers else None,
            item is not None,
            text,
            data.id.get_offset() if _is_plain(data) and _is_whole(data, root) else None,
        )

    def array(self, root: Any, key: str) -> Any:
        if (data := _dataset(root, key)).is_virtual:
            _check_sources(data)
        return _Deflated(data) if _Deflated.fits(data) else data

    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        if isinstance(array, _Deflated):
            if len(index) == 1 and (inflated := array.read(index[0], out)) is not None:
                return inflated
            array = array.data
        try:
            # read_direct does not take array types.
            if out is not None and out.size and not array.dtype.shape:
                array.read_direct(out, index)
                return out
            values: NDArray[Any] = array[index]
        except OSError:
            _check_filters(array)
            raise
        if values.dtype.hasobject:
            item = require("h5py", "hdf5").check_vlen_dtype(array.dtype)
            # h5py hands over such rows in the file's byte order, but labels them native.
            if item not in (str, bytes) and not np.dtype(item).isnative:
                for k, row in enumerate(values):
                    values[k] = row.byteswap() if row.dtype.isnative else row
        return values

    def catalog(self) -> Catalog:
        with self.open() as root:
            keys = self.keys(root)
        members: dict[str, set[str]] = {}
        for group, name in map(posixpath.split, keys):
            members.setdefault(group, set()).add(name)
        members.pop("", None)
        numbered = all(any(map(str.isdigit, group)) for group in members)
        if len(members) < 2 or not numbered or len({group.count("/") for group in members}) > 1:
            return super().catalog()
        stars = "*/" * (next(iter(members)).count("/") + 1)
        loose = {key: "it is in no sample's group" for key in keys if "/" not in key}
        return Catalog([stars + name for name in sorted(set.union(*members.values()))], loose)

    def source(self, name: Name, field: Field) -> Source:
        if isinstance(field.key, str) and "*" in field.key:
            with self.open() as root:
                if _dataset(root, field.key) is None:
                    return Groups(self, root, field)
        return super().source(name, field)


def _is_whole(data: Any, root: Any) -> bool:
    """Tell whether a dataset has been written, and in this very file."""
    return bool(data.file == root and not data.external and data.id.get_storage_size())


class Groups(Source):
    """One dataset from each group that a pattern matches, as a row each."""

    def __init__(self, file: Hdf5, root: Any, field: Field) -> None:
        super().__init__(file)
        refuse(field, "one group a sample", "along")
        pattern, member = posixpath.split(str(field.key).strip("/"))
        groups = [""]
        for step in pattern.split("/"):
            names = [(g, name) for g in groups for name in fnmatch.filter(root[g or "/"], step)]
            groups = [f"{g}/{name}" for g, name in names if hasattr(root[f"{g}/{name}"], "keys")]
        if not groups:
            raise DataError(f'no group matches {field.key!r}. A key for groups is like "*/image".')
        self.keys = [f"{group}/{member}" for group in sorted(groups, key=natural)]
        self.rows, shapes, kinds = len(self.keys), [], {}
        for key in self.keys:
            if (each := file.describe(root, key)) is None:
                raise DataError(f"it has no {key!r}, and every group needs one.")
            if each.ragged and (each.shape or not each.text):
                raise DataError(f"{key!r} is variable-length data, but no single text.")
            stored = FieldInfo.of(each.dtype, each.shape[1:], bool(each.shape))
            decoder = conventions.decoder(each.attrs, stored.dtype, each.unwritten)
            self.meaning, self.text = conventions.meaning(each.attrs), each.text
            units = conventions.text(each.attrs, "units")
            kinds[f"{stored}{units and ' in '}{units}", repr(decoder), each.text] = key
            shapes.append(each.shape[0] if each.shape else 1)
        if len(kinds) > 1:
            (one, first), (other, second) = list(kinds.items())[:2]
            raise DataError(
                f"{first!r} is {one[0]} and {second!r} is {other[0]}. Groups may differ only in "
                "their first axis, and not in dtype, units or packing."
            )
        if conventions.TimeScale.of(each.attrs if each else {}):  # which are not rescaled here
            self.meaning = {**self.meaning, "units": repr(units)}
        self.sizes = np.array(shapes, np.int64)
        self.decoder = dataclasses.replace(decoder, dtype=conversion(field), missing=field.missing)
        self.form = BYTES if self.text else stored._replace(dtype=self.decoder.result(stored.dtype))
        self.chunk_rows = max(SMALL_CHUNK // max(self.nbytes // self.rows, 4096), 1)

    def reconcile(self, parts: Sequence[Any]) -> None:
        sizes = np.unique(np.concatenate([part.sizes for part in parts]))
        for part in parts if self.form.ragged and not self.text and len(sizes) == 1 else ():
            part.form = FieldInfo(part.form.dtype, (int(sizes[0]), *part.form.shape))

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices | None:
        return None if self.text else self.sizes[rows]

    def sample_name(self, row: int) -> str:
        return f"{self.keys[row]} in {self.path}"

    def open(self) -> Any:
        return _open(self.path)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        rows = [handle[key][()] for key in self.keys[start:stop]]
        if self.text:
            return join_bytes(rows)
        if not self.form.ragged:
            return self.decoder(np.stack(rows))
        piece = join_rows(rows)
        return Ragged(self.decoder(piece.values), piece.offsets)


def _check_sources(data: Any) -> None:
    """HDF5 reads a part of a virtual dataset that it cannot find as zeros."""
    layout, here = data.id.get_create_plist(), os.path.dirname(data.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", here).split(":")
    for k in range(layout.get_virtual_count()):
        name, key = layout.get_virtual_filename(k), layout.get_virtual_dsetname(k)
        if "%b" in name + key:  # an open-ended series, as long as the parts that exist
            continue
        name = data.file.filename if name == "." else name.replace("%%", "%")
        # As HDF5 searches: a path as it is, then its last part in other places.
        first, short = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
        places = [os.path.join(place, short) for place in (*filter(None, prefixes), here, "")]
        if (path := next(filter(storage.is_file, first + places), None)) is None:
            raise DataError(f"it is virtual, and its source {name} is missing.")
        with _open(path) as file:
            if (source := file.get(key)) is None:
                raise DataError(f"it is virtual, and its source {path} has no {key!r}.")
            if source.is_virtual:
                _check_sources(source)


def _check_filters(data: Any) -> None:
    for number in _filters(data):
        if not require("h5py", "hdf5").h5z.filter_avail(number):
            raise DataError(
                f"it is compressed by HDF5 filter {number}, which h5py lacks. Install hdf5plugin "
                "and import it first."
            )
