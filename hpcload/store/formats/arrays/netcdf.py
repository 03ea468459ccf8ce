"""Classic NetCDF files: CDF-1, CDF-2 and CDF-5. NetCDF-4 is HDF5."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.arrays.conventions import ATTRIBUTES, UNWRITTEN
from hpcload.store.formats.arrays.description import Variable
from hpcload.store.formats.arrays.locators import Plain
from hpcload.store.formats.arrays.netcdf_header import Header, read_header
from hpcload.store.formats.arrays.variables import Variables
from hpcload.store.formats.locks import NETCDF
from hpcload.store.formats.outlines import Outline
from hpcload.store.schema import raw

_SLACK = 1 << 16  # bytes: the library reads a header in blocks, which may run past a small file


class _Supplied(NamedTuple):
    """A variable of a supplied file, read by byte ranges and not by the library."""

    locator: Plain
    dtype: np.dtype[Any]

    def slab(self, index: tuple[slice, ...]) -> NDArray[Any]:
        shape = list(self.locator.shape)
        for axis, part in enumerate(index):
            shape[axis] = len(range(shape[axis])[part])
        values = np.empty(shape, self.dtype.newbyteorder(">"))
        storage.mount().supply.read_into(self.locator.extents(index), raw(values.reshape(-1)).data)
        return values.astype(self.dtype)


class ClassicNetcdf(Variables):
    """The variables of a file."""

    format = "classic NetCDF"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._header: Header | None = None  # of a supplied file, whose values we read ourselves
        if storage.is_supplied(path):
            with storage.open_bytes(path) as file:
                self._header = read_header(file)
        with self.open() as root:
            least = _least_size(root)
            if self.stamp.size < least:  # the library would read zeros
                raise DataError(
                    f"it is truncated: its header promises {least:,} bytes or more, not "
                    f"{self.stamp.size:,}."
                )

    def _arguments(self) -> dict[str, Any]:
        if self._header is None:
            return {"filename": storage.local_path(self.path)}
        with storage.open_ranges(self.path) as file:
            outline = Outline(file, self.stamp.size + _SLACK)
            outline.fill(0, self._header.size)
        return {"filename": "outline", "memory": outline.memory}  # it would fetch a URL by itself

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        arguments = self._arguments()
        with NETCDF:
            root = require("netCDF4", "hdf5").Dataset(**arguments)
            root.set_auto_maskandscale(False)
            root.set_auto_chartostring(False)
        try:
            yield root
        finally:
            with NETCDF:
                root.close()

    def keys(self, root: Any) -> list[str]:
        return list(root.variables)

    def describe(self, root: Any, key: str) -> Variable | None:
        data = root.variables.get(key)
        if data is None:
            return None
        with NETCDF:
            attrs = {name: data.getncattr(name) for name in data.ncattrs() if name in ATTRIBUTES}
            default = UNWRITTEN.get(data.dtype.str[1:])
            unwritten = None
            if default is not None and "_FillValue" not in attrs:
                unwritten = data.dtype.type(default)
            return Variable(data.shape, data.dtype, None, data.dimensions, attrs, unwritten)

    def array(self, root: Any, key: str) -> Any:
        if self._header is None:
            return root.variables[key]
        return _Supplied(self.locator(root, key, None), root.variables[key].dtype)

    def locator(self, root: Any, key: str, axis: int | None) -> Plain:
        assert self._header is not None
        begin, record = self._header.variables[list(root.variables).index(key)]
        data = root.variables[key]
        with NETCDF:
            shape = data.shape
        version = storage.version_of(self.path, self.stamp)
        return Plain(version, begin, shape, data.dtype.itemsize, record)

    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        if isinstance(array, _Supplied):
            return array.slab(index)
        with NETCDF:
            return np.asarray(array[index])


def _padded(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


def _least_size(root: Any) -> int:
    """Return the size of a file with this header and no room to spare."""
    count = 8 if root.data_model == "NETCDF3_64BIT_DATA" else 4  # the bytes of a count
    offset = 4 if root.data_model == "NETCDF3_CLASSIC" else 8  # and of an offset

    def entries(sizes: dict[str, int]) -> int:
        return 4 + count + sum(count + _padded(len(name)) + size for name, size in sizes.items())

    def attributes(owner: Any) -> int:
        sizes = {}
        for name in owner.ncattrs():
            value = owner.getncattr(name)
            size = len(value) if isinstance(value, str | bytes) else value.nbytes
            sizes[name] = 4 + count + _padded(size)
        return entries(sizes)

    variables = root.variables
    described = {
        name: (2 + data.ndim) * count + attributes(data) + 4 + offset
        for name, data in variables.items()
    }
    header = 4 + count + entries(dict.fromkeys(root.dimensions, count)) + attributes(root)
    header += entries(described)
    records = [
        name for name, data in variables.items() if data.ndim and data.get_dims()[0].isunlimited()
    ]
    total = 0
    for name, data in variables.items():
        times = data.shape[0] if name in records and len(records) > 1 else 1
        total += times * _padded(math.prod(data.shape) * data.dtype.itemsize // max(times, 1))
    return header + total - 3  # the last padding may be left out
