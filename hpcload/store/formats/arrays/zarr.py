"""Zarr 2 and 3. `zarr` describes the arrays; tensorstore, being faster, reads those that it can."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import os
import posixpath
import struct
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats import stamps
from hpcload.store.formats.arrays.conventions import ATTRIBUTES
from hpcload.store.formats.arrays.description import Variable
from hpcload.store.formats.arrays.variables import VariableRows, Variables
from hpcload.store.formats.arrays.zarr_chunks import ChunkFiles, SuppliedArray
from hpcload.store.formats.field import Field
from hpcload.store.formats.listing import ZARR_MARKS
from hpcload.store.formats.source import Source
from hpcload.store.schema import Name

_ARRAY = "data"  # the key of an array that is in no group
_DRIVERS = {2: ("zarr", ".zarray"), 3: ("zarr3", "zarr.json")}  # tensorstore's, and the metadata
_PROBED_CHUNKS = 16
_OTHER_DELIMITER = str.maketrans("./", "/.")


@functools.cache
def _context(pid: int) -> Any:
    """Each process has its own, since tensorstore's threads do not survive a fork."""
    return require("tensorstore", "zarr").Context()


@functools.cache
def _first_user() -> int:
    """Return the process that first used tensorstore. It aborts any that is forked from that."""
    return os.getpid()


def local_reader(store: str, data: Any) -> Any:
    """Return tensorstore's array for one of zarr's, or None if it cannot read that."""
    if data.dtype.kind not in "biufc" or _first_user() != os.getpid():
        return None
    kvstore = {"driver": "file", "path": storage.local_path(os.path.join(store, data.path, ""))}
    spec = {"driver": _DRIVERS[data.metadata.zarr_format][0], "kvstore": kvstore}
    context = _context(os.getpid())
    try:
        return require("tensorstore", "zarr").open(spec, read=True, context=context).result()
    except ValueError:  # a filter or codec that only numcodecs has
        return None


def _metadata(folder: str) -> str:
    return next(filter(storage.is_file, (os.path.join(folder, name) for name in ZARR_MARKS)))


def _spellings(files: ChunkFiles) -> Iterator[str]:
    """Yield each chunk's name as it is declared, and with the other delimiter."""
    for name in files.names(()):
        yield name
        yield name.translate(_OTHER_DELIMITER)


def _separator(files: ChunkFiles) -> str | None:
    """Return the delimiter in the names of a Zarr 2 array's chunks, if it has any."""
    if not storage.can_list(files.folder):
        for name in itertools.islice(_spellings(files), 2 * _PROBED_CHUNKS):
            if storage.is_file(f"{files.folder}/{name}"):
                return "/" if "/" in name else "."
        files.pin(_spellings(files))  # the first were never written, so all must be asked for
    for entry in storage.entries(files.folder):
        if entry.name.replace(".", "").isdigit():
            return "/" if entry.is_dir() else "."
    return None


def _is_zero_a_null(attrs: dict[str, Any]) -> bool:
    """Tell whether the attributes themselves say that 0 is no value."""
    for name in "_FillValue", "missing_value":
        if 0 in np.ravel(attrs.get(name, ())).tolist():
            return True
    return False


class _Array(NamedTuple):
    files: ChunkFiles
    reader: Any  # tensorstore's, or else zarr's


class Zarr(Variables):
    """The arrays of a folder."""

    format = "Zarr"

    def __init__(self, path: str) -> None:
        super().__init__(_metadata(path))
        self.folder = path

    @property
    def name(self) -> str:
        return self.folder

    @property
    def is_thread_safe(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        zarr = require("zarr", "zarr")
        # Consolidated metadata is a copy, which an append may have left behind.
        if storage.is_supplied(self.folder):
            from hpcload.store.formats.arrays.zarr_store import SuppliedStore

            store: Any = SuppliedStore(self.folder)
        else:
            store = zarr.storage.LocalStore(storage.local_path(self.folder), read_only=True)
        try:
            root = zarr.open_group(store, mode="r", use_consolidated=False)
        except (ValueError, FileNotFoundError):
            root = zarr.open_array(store, mode="r")
        yield root

    def keys(self, root: Any) -> list[str]:
        if hasattr(root, "shape"):
            return [_ARRAY]
        if not storage.can_list(self.folder):
            root = require("zarr", "zarr").open_group(root.store, mode="r")
            if root.metadata.consolidated_metadata is None:
                raise DataError(
                    "a web server does not list its folders, and the store has no consolidated "
                    "metadata. Name each array, as in (address, key)."
                )
        with warnings.catch_warnings(action="ignore"):  # of stray files, such as a README
            return sorted(k for k, node in root.members(max_depth=None) if hasattr(node, "shape"))

    def _node(self, root: Any, key: str) -> Any:
        """Return the array of this key, or None."""
        if hasattr(root, "shape"):
            return root if key == _ARRAY else None
        node = root.get(key)
        return node if hasattr(node, "shape") else None

    def describe(self, root: Any, key: str) -> Variable | None:
        data = self._node(root, key)
        if data is None:
            return None
        attrs = {name: value for name, value in data.attrs.items() if name in ATTRIBUTES}
        dims = data.attrs.get("_ARRAY_DIMENSIONS")
        default_fill = False
        if dims is not None and data.metadata.zarr_format == 2:
            # xarray keeps its fill value as the array's, where zarr puts 0 unless it is told.
            is_zero = data.dtype.kind in "iuf" and data.fill_value == 0
            is_coordinate = dims == [posixpath.basename(key)]
            if data.fill_value is not None and not (is_zero and is_coordinate):
                default_fill = is_zero and not _is_zero_a_null(attrs)
                attrs["_FillValue"] = data.fill_value
        elif isinstance(attrs.get("_FillValue"), str) and data.dtype.kind == "f":
            # In Zarr 3, xarray writes it as base64, since JSON has no NaN.
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))[0]
        dims = dims or getattr(data.metadata, "dimension_names", None) or [None] * data.ndim
        text = data.dtype.kind in "OTU"
        dtype = np.dtype(np.uint8) if text else data.dtype
        described = Variable(data.shape, dtype, data.chunks, tuple(dims), attrs, None, text, text)
        return described._replace(default_fill=default_fill, typed_attrs=False)

    def _with_chunks(self, root: Any, key: str) -> tuple[Any, ChunkFiles, bool]:
        """Return an array, its pinned chunks, and whether its metadata had to be corrected."""
        data = self._node(root, key)
        files = ChunkFiles.of(self.folder, data)
        if storage.can_list(self.folder):
            files.pin()
        is_corrected = False
        if data.metadata.zarr_format == 2 and data.ndim > 1:
            # Older writers did not declare that they nest chunks, which then all seem absent.
            separator = _separator(files)
            is_corrected = separator not in (None, data.metadata.dimension_separator)
        if is_corrected:
            zarr = require("zarr", "zarr")
            metadata = dataclasses.replace(data.metadata, dimension_separator=separator)
            data = zarr.Array(zarr.AsyncArray(metadata, data.store_path))
            files = ChunkFiles.of(self.folder, data)
        files.pin()
        return data, files, is_corrected

    def array(self, root: Any, key: str) -> _Array:
        data, files, is_corrected = self._with_chunks(root, key)
        if is_corrected:  # tensorstore would read the wrong metadata from the store
            return _Array(files, data)
        return _Array(files, self._reader(data, files))

    def locator(self, root: Any, key: str, axis: int | None) -> ChunkFiles:
        _, files, _ = self._with_chunks(root, key)
        return files

    def _reader(self, data: Any, files: ChunkFiles) -> Any:
        if not storage.is_supplied(self.folder):
            reader = local_reader(self.folder, data)
            return data if reader is None else reader
        if data.dtype.kind not in "biufc" or files.is_sharded:  # zarr can ask for part of a shard
            return data
        try:
            return SuppliedArray(files, *_DRIVERS[data.metadata.zarr_format], _context(os.getpid()))
        except DataError:
            raise
        except ValueError:  # a filter or codec that only numcodecs has
            return data

    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        values = array.reader[index]
        return np.asarray(values.read().result() if hasattr(values, "read") else values)

    def other_paths(self, array: _Array, index: tuple[slice, ...]) -> Iterator[str]:
        folders = set()
        for name in array.files.names(index):
            yield os.path.join(array.files.folder, name)
            # Renaming a folder puts other chunks in place, and touches none of them.
            name = posixpath.dirname(name)
            while name and name not in folders:
                folders.add(name)
                yield os.path.join(array.files.folder, name)
                name = posixpath.dirname(name)

    def source(self, name: Name, field: Field) -> Source:
        source = super().source(name, field)
        assert isinstance(source, VariableRows)
        source.reopens = True
        # Writing an array anew rewrites its own metadata, and maybe not its group's.
        folder = storage.join(self.folder, source.key.strip("/"))
        if storage.is_folder(folder):
            source.path = _metadata(folder)
            source.stamp = storage.stamp_of(source.path)
        source.described = stamps.present_time(os.path.dirname(source.path))
        return source
