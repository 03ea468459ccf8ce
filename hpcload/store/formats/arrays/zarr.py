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

from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats import stamps
from hpcload.store.formats.arrays.conventions import ATTRIBUTES
from hpcload.store.formats.arrays.description import Variable
from hpcload.store.formats.arrays.variables import VariableRows, Variables
from hpcload.store.formats.field import Field
from hpcload.store.formats.listing import ZARR_MARKS
from hpcload.store.formats.source import Source
from hpcload.store.schema import Name
from hpcload.store.storage import Stamp

_ARRAY = "data"  # the key of an array that is in no group


@functools.cache
def _context(pid: int) -> Any:
    """Each process has its own, since tensorstore's threads do not survive a fork."""
    return require("tensorstore", "zarr").Context()


def _metadata(folder: str) -> str:
    return next(filter(storage.is_file, (os.path.join(folder, name) for name in ZARR_MARKS)))


def _separator(folder: str) -> str | None:
    """Return what parts the numbers in the names of a Zarr 2 array's chunks, if it has any."""
    for entry in storage.entries(folder):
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
    node: Any  # zarr's
    reader: Any  # tensorstore's, or else the same


class Zarr(Variables):
    """The arrays of a folder."""

    format = "Zarr"

    def __init__(self, path: str) -> None:
        super().__init__(_metadata(path))
        self.folder = path

    @property
    def name(self) -> str:
        return self.folder

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        zarr = require("zarr", "zarr")
        # Consolidated metadata is a copy, which an append may have left behind.
        store = zarr.storage.LocalStore(storage.local_path(self.folder), read_only=True)
        try:
            root = zarr.open_group(store, mode="r", use_consolidated=False)
        except (ValueError, FileNotFoundError):
            root = zarr.open_array(store, mode="r")
        yield root

    def keys(self, root: Any) -> list[str]:
        if hasattr(root, "shape"):
            return [_ARRAY]
        with warnings.catch_warnings(action="ignore"):  # of stray files, such as a README
            return sorted(k for k, node in root.members(max_depth=None) if hasattr(node, "shape"))

    def _node(self, root: Any, key: str) -> Any:
        if hasattr(root, "shape"):
            return root if key == _ARRAY else None
        return node if hasattr(node := root.get(key), "shape") else None

    def describe(self, root: Any, key: str) -> Variable | None:
        if (data := self._node(root, key)) is None:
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
        elif isinstance(fill := attrs.get("_FillValue"), str) and data.dtype.kind == "f":
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]
        dims = dims or getattr(data.metadata, "dimension_names", None) or [None] * data.ndim
        text = data.dtype.kind in "OTU"
        dtype = np.dtype(np.uint8) if text else data.dtype
        described = Variable(data.shape, dtype, data.chunks, tuple(dims), attrs, None, text, text)
        return described._replace(default_fill=default_fill, typed_attrs=False)

    def array(self, root: Any, key: str) -> _Array:
        data = self._node(root, key)
        if data.metadata.zarr_format == 2 and data.ndim > 1:
            # Older writers did not declare that they nest chunks, which then all seem absent.
            separator = _separator(os.path.join(self.folder, data.path))
            if separator not in (None, data.metadata.dimension_separator):
                zarr = require("zarr", "zarr")
                metadata = dataclasses.replace(data.metadata, dimension_separator=separator)
                data = zarr.Array(zarr.AsyncArray(metadata, data.store_path))
                return _Array(data, data)
        return _Array(data, self._reader(data))

    def _reader(self, data: Any) -> Any:
        if data.dtype.kind not in "biufc":
            return data
        spec = {
            "driver": "zarr" if data.metadata.zarr_format == 2 else "zarr3",
            "kvstore": {
                "driver": "file",
                "path": storage.local_path(os.path.join(self.folder, data.path, "")),
            },
        }
        context = _context(os.getpid())
        try:
            return require("tensorstore", "zarr").open(spec, read=True, context=context).result()
        except ValueError:  # a filter or codec that only numcodecs has
            return data

    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        values = array.reader[index]
        return np.asarray(values.read().result() if hasattr(values, "read") else values)

    def other_paths(self, array: _Array, index: tuple[slice, ...]) -> Iterator[str]:
        node = array.node
        spans = []
        sizes = node.shards or node.chunks
        for length, size, part in itertools.zip_longest(node.shape, sizes, index):
            start, stop, _ = (part or slice(None)).indices(length)
            spans.append(range(start // size, -(-stop // size)))
        folders = set()
        for place in itertools.product(*spans):
            name = node.metadata.encode_chunk_key(place)
            yield os.path.join(self.folder, node.path, name)
            # Renaming a folder puts other chunks in place, and touches none of them.
            name = posixpath.dirname(name)
            while name and name not in folders:
                folders.add(name)
                yield os.path.join(self.folder, node.path, name)
                name = posixpath.dirname(name)

    def source(self, name: Name, field: Field) -> Source:
        source = super().source(name, field)
        assert isinstance(source, VariableRows)
        source.reopens = True
        # Writing an array anew rewrites its own metadata, and maybe not its group's.
        if storage.is_folder(folder := os.path.join(self.folder, source.key.strip("/"))):
            source.path = _metadata(folder)
            source.stamp = Stamp.of(source.path)
        source.described = stamps.present_time(os.path.dirname(source.path))
        return source
