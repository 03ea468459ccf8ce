"""HDF5 files, NetCDF-4 files among them."""

import contextlib
import dataclasses
import fnmatch
import functools
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.arrays import conventions
from hpcload.store.formats.arrays.description import Locator, Variable, check_limits
from hpcload.store.formats.arrays.hdf5_values import (
    Dataset,
    check_self_contained,
    is_plain,
    open_file,
    stored_chunks,
)
from hpcload.store.formats.arrays.locators import Plain, Tiled
from hpcload.store.formats.arrays.variables import Variables
from hpcload.store.formats.field import Field, conversion, refuse
from hpcload.store.formats.listing import natural
from hpcload.store.formats.source import BYTES, SMALL_CHUNK, Catalog, Source
from hpcload.store.ragged import Ragged, join_bytes, join_rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values

_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".gz", ".zst")
_RENAMED = "_nc4_non_coord_"  # before a variable named like a dimension that is not its first


def is_hdf5(path: str) -> bool:
    """Look for the signature, which may follow a user block of 512 bytes times a power of two."""
    places = [0, *(1 << k for k in range(9, storage.size_of(path).bit_length()))]
    if storage.is_url(path) and path.lower().endswith(_TEXT):  # each place costs a request
        del places[1:]
    with storage.open_ranges(path) as file:
        for place in places:
            file.seek(place)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False


def _flush(path: str) -> None:
    """Flush a file that this process has open for writing, so that it can be read."""
    files = require("h5py", "hdf5").h5f
    for each in files.get_obj_ids(types=files.OBJ_FILE):
        if each.get_intent() & files.ACC_RDWR:
            with contextlib.suppress(FileNotFoundError):  # it may be in memory
                if storage.is_same_file(each.name, path):
                    files.flush(each)


def _dataset(root: Any, key: str) -> Any:
    """Return the h5py dataset at a key, or None. NetCDF's bare dimensions do not count."""
    check_self_contained(root, key)
    folder, name = posixpath.split(key)
    for node in map(root.get, (key, posixpath.join(folder, _RENAMED + name))):
        if hasattr(node, "shape") and _DIMENSION not in conventions.text(node.attrs, "NAME"):
            return node
    return None


def _scales(data: Any) -> list[Any]:
    """Return the dimension scale of each axis, or None."""
    if not data.shape:
        return []
    if "DIMENSION_LIST" in data.attrs:
        return [axis[0] if len(axis) else None for axis in data.dims]
    return [data if data.is_scale else None, *[None] * (data.ndim - 1)]


def _padding(data: Any) -> Any:
    """Return what NetCDF reads beyond the end of a variable."""
    item = require("h5py", "hdf5").check_vlen_dtype(data.dtype)
    if item is not None:
        if item in (str, bytes):
            return b""
        return np.empty(0, item)
    if "_FillValue" in data.attrs:
        return np.ravel(data.attrs["_FillValue"])[0]
    code = data.dtype.str[1:]
    default = (conventions.UNWRITTEN | {"i1": -127, "u1": 255}).get(code)
    if default is None:
        return np.zeros((), data.dtype)[()]
    return data.dtype.type(default)


def _dimensions(data: Any, scales: list[Any]) -> tuple[str | None, ...]:
    """Return the name of each axis, by any of the conventions of NetCDF-4 and HDF5."""
    names: list[str | None] = [None] * data.ndim
    if "DIMENSION_LIST" in data.attrs:
        names = [None if each is None else posixpath.basename(each.name) for each in scales]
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


@functools.cache
def _has_own_library() -> bool:
    """Tell whether h5py is a wheel. Other builds may share HDF5 with netCDF4, under no one lock."""
    return storage.is_folder(f"{require('h5py', 'hdf5').__path__[0]}.libs")


class Hdf5(Variables):
    """The datasets of a file."""

    format = "HDF5"

    def __init__(self, path: str) -> None:
        _flush(path)
        super().__init__(path)
        self._lengths: dict[str, int] = {}  # of NetCDF's unlimited dimensions

    @property
    def is_thread_safe(self) -> bool:
        return _has_own_library()

    def open(self) -> Any:
        return open_file(self.path)

    def keys(self, root: Any) -> list[str]:
        names: list[str] = []
        root.visit_links(names.append)
        keys = dict.fromkeys(name.replace(_RENAMED, "") for name in names)
        return [key for key in keys if _dataset(root, key) is not None]

    def _shape(self, data: Any, scales: list[Any]) -> tuple[int, ...]:
        """An unlimited dimension of NetCDF is as long as the longest variable that has it."""
        shape = list(data.shape or ())
        for axis, scale in enumerate(scales):
            if scale is None or data.maxshape[axis] is not None:
                continue
            if "_Netcdf4Dimid" not in scale.attrs and "_NCProperties" not in data.file.attrs:
                continue
            if scale.name not in self._lengths:
                users = scale.attrs.get("REFERENCE_LIST", ())
                lengths = [data.file[user].shape[number] for user, number in users]
                if _DIMENSION not in conventions.text(scale.attrs, "NAME"):
                    lengths.append(len(scale))
                self._lengths[scale.name] = max(lengths, default=0)
            shape[axis] = max(shape[axis], self._lengths[scale.name])
        return tuple(shape)

    def describe(self, root: Any, key: str) -> Variable | None:
        data = _dataset(root, key)
        if data is None:
            return None
        h5py = require("h5py", "hdf5")
        dtype = data.dtype
        item = h5py.check_vlen_dtype(dtype)
        text = item in (str, bytes)
        numbers = dtype.kind in "iuf"
        scales = _scales(data)
        shape = self._shape(data, scales)
        attrs = {name: data.attrs[name] for name in conventions.ATTRIBUTES if name in data.attrs}
        if dtype.str[1:] in conventions.UNWRITTEN and shape != (data.shape or ()):
            attrs["_FillValue"] = _padding(data)
        linked = [each.name.lstrip("/") for each in scales if each is not None]
        if item is None:
            element = dtype.base
        elif text:
            element = np.dtype(np.uint8)
        else:
            element = np.dtype(item)
        dims: tuple[str | None, ...] = (None,) * len(dtype.shape)
        if data.shape:
            dims = _dimensions(data, scales)
        offset = None
        if is_plain(data) and _is_whole(data, root):
            offset = data.id.get_offset()
        return Variable(
            shape + dtype.shape,
            element,
            data.chunks,
            dims,
            attrs,
            unwritten=data.fillvalue if numbers else None,
            ragged=item is not None,
            text=text,
            offset=offset,
            scales={posixpath.basename(name): name for name in linked},
            enum=h5py.check_enum_dtype(dtype) or {},
        )

    def array(self, root: Any, key: str) -> Dataset:
        data = _dataset(root, key)
        shape = self._shape(data, _scales(data))
        padding = None
        if shape != data.shape:
            padding = _padding(data)
        return Dataset(data, root, shape, padding)

    def slab(
        self, array: Dataset, index: tuple[slice, ...], out: NDArray[Any] | None
    ) -> NDArray[Any]:
        return array.slab(index, out)

    def other_paths(self, array: Dataset, index: tuple[slice, ...]) -> set[str]:
        return array.other_paths(index)

    def locator(self, root: Any, key: str, axis: int | None) -> Locator:
        data = _dataset(root, key)
        version = storage.version_of(self.path, self.stamp)
        if data.chunks and (axis or 0) < data.ndim:
            return Tiled(version, data.chunks[axis or 0], stored_chunks(data, axis))
        offset = data.id.get_offset()
        if offset is None or not data.shape:
            return Tiled(version, 1, [])
        return Plain(version, offset, data.shape, data.id.get_storage_size() // max(data.size, 1))

    def catalog(self) -> Catalog:
        """If the file has numbered groups, each is a sample, and the keys are like "*/image"."""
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


def _check_meaning(meant: dict[str, tuple[str, str]], key: str, variable: Variable) -> None:
    """Compare a group's dataset with those before it. `meant` has each value and who gave it."""
    meaning = conventions.meaning(variable.attrs, variable.enum)
    for place, name in enumerate(variable.dims):
        if name and variable.dims.count(name) == 1:
            meaning[f"place of the dimension {name!r}"] = str(place)
    for what, value in meaning.items():
        first, other = meant.setdefault(what, (value, key))
        if first != value:
            raise DataError(
                f"the groups differ in their {what}: {other!r} has {first:.200}, but {key!r} has "
                f"{value:.200}. Their numbers would not mean the same, so convert one of them."
            )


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
        self.rows = len(self.keys)
        lengths = []
        kinds = {}  # a key for each different description
        meant: dict[str, tuple[str, str]] = {}
        for key in self.keys:
            each = file.describe(root, key)
            if each is None:
                raise DataError(f"it has no {key!r}, and every group needs one.")
            if each.ragged and (each.shape or not each.text):
                raise DataError(f"{key!r} is variable-length data, but no single text.")
            stored = FieldInfo.of(each.dtype, each.shape[1:], bool(each.shape))
            decoder = conventions.decoder(each.attrs, stored.dtype, each.unwritten)
            check_limits(each, None, 1, self.stamp.size)
            self.text = each.text
            _check_meaning(meant, key, each)
            units = conventions.text(each.attrs, "units")
            description = f"{stored} in {units}" if units else str(stored)
            kinds[description, repr(decoder), each.text] = key
            lengths.append(each.shape[0] if each.shape else 1)
        if len(kinds) > 1:
            (one, first), (other, second) = list(kinds.items())[:2]
            raise DataError(
                f"{first!r} is {one[0]} and {second!r} is {other[0]}. Groups may differ only in "
                "their first axis, and not in dtype, units or packing."
            )
        self.meaning = {what: value for what, (value, _) in meant.items()}
        if conventions.TimeScale.of(each.attrs if each else {}):  # which are not rescaled here
            self.meaning = {**self.meaning, "units": repr(units)}
        self.sizes = np.array(lengths, np.int64)
        chunks = []
        if storage.is_supplied(self.path):
            for row, key in enumerate(self.keys):
                for _, at, size in stored_chunks(_dataset(root, key), None):
                    chunks.append((row, at, size))
        self._locator = Tiled(storage.version_of(self.path, self.stamp), 1, chunks)
        self.decoder = dataclasses.replace(decoder, dtype=conversion(field), missing=field.missing)
        self.form = BYTES if self.text else stored._replace(dtype=self.decoder.result(stored.dtype))
        self.chunk_rows = max(SMALL_CHUNK // max(self.nbytes // self.rows, 4096), 1)

    def reconcile(self, parts: Sequence[Any]) -> None:
        """Give the field a fixed shape if the groups of all files are equally long."""
        sizes = np.unique(np.concatenate([part.sizes for part in parts]))
        if self.form.ragged and not self.text and len(sizes) == 1:
            for part in parts:
                part.form = FieldInfo(part.form.dtype, (int(sizes[0]), *part.form.shape))

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices | None:
        if self.text:
            return None
        return self.sizes[rows]

    def extents(self, start: int, stop: int) -> list[storage.Extent]:
        return self._locator.extents((slice(start, stop),))

    def sample_name(self, row: int) -> str:
        return f"{self.keys[row]} in {self.path}"

    def open(self) -> Any:
        return open_file(self.path)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        rows = [handle[key][()] for key in self.keys[start:stop]]
        if self.text:
            return join_bytes(rows)
        if not self.form.ragged:
            return self.decoder(np.stack(rows))
        piece = join_rows(rows)
        return Ragged(self.decoder(piece.values), piece.offsets)
