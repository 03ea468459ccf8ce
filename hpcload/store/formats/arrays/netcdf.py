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
            if self.stamp.size < (least := _least_size(root)):  # the library would read zeros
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
        if (data := root.variables.get(key)) is None:
            return None
        with NETCDF:
            attrs = {name: data.getncattr(name) for name in data.ncattrs() if name in ATTRIBUTES}
            default = None if "_FillValue" in attrs else UNWRITTEN.get(data.dtype.str[1:])
            unwritten = None if default is None else data.dtype.type(default)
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
    count = 8 if root.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if root.data_model == "NETCDF3_CLASSIC" else 8

    def entries(sizes: dict[str, int]) -> int:
        return 4 + count + sum(count + _padded(len(name)) + size for name, size in sizes.items())

    def attributes(owner: Any) -> int:
        values = {name: owner.getncattr(name) for name in owner.ncattrs()}
        sizes = {k: len(v) if isinstance(v, str | bytes) else v.nbytes for k, v in values.items()}
        return entries({name: 4 + count + _padded(size) for name, size in sizes.items()})

    variables, total = root.variables, 0
    header = 4 + count + entries(dict.fromkeys(root.dimensions, count)) + attributes(root)
    header += entries(
        {k: (2 + v.ndim) * count + attributes(v) + 4 + offset for k, v in variables.items()}
    )
    records = [k for k, v in variables.items() if v.ndim and v.get_dims()[0].isunlimited()]
    for name, data in variables.items():
        times = data.shape[0] if name in records and len(records) > 1 else 1
        total += times * _padded(math.prod(data.shape) * data.dtype.itemsize // max(times, 1))
    return header + total - 3  # the last padding may be left out
