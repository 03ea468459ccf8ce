"""HDF5 files, and NetCDF-4 files with their packing and missing values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.data.form import PIECE_BYTES, Form, Rows, cuts
from hpcload.data.ragged import Ragged, join_bytes, join_rows
from hpcload.data.readers.source import Into, Source, pick_key, rows_of
from hpcload.errors import DataError
from hpcload.extras import require

_NETCDF_UNWRITTEN = 9.969209968386869e36
_NETCDF_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


class Hdf5(Source):
    """One dataset of a file."""

    def __init__(self, path: str, key: str | None, field: object) -> None:
        h5py = require("h5py", "hdf5")
        self.path = path
        with self._open() as file:
            if key is None or not _is_array(file.get(key)):
                names: list[str] = []
                file.visit(names.append)
                key = pick_key([name for name in names if _is_array(file[name])], key, field)
            self.key, data = key, file[key]
            self.rows = rows_of(data.shape)
            self.band = data.chunks[0] if data.chunks else 1
            item = h5py.check_vlen_dtype(data.dtype)
            self.text = item in (str, bytes)
            if item is None:
                self.stored = Form.of(data.dtype, data.shape[1:])
            elif data.ndim == 1:
                self.stored = Form.of(np.dtype(np.uint8 if self.text else item), (), ragged=True)
            else:
                raise DataError(f"variable-length data needs one axis, not shape {data.shape}.")
            # h5py hands over such rows in the file's byte order, but labels them native.
            self.swapped = item is not None and not self.text and not np.dtype(item).isnative
            self._read_conventions(data)

    def _open(self) -> Any:
        # Locks are missing on many parallel file systems, and a reader needs none.
        return require("h5py", "hdf5").File(self.path, "r", locking=False, rdcc_nbytes=1 << 25)

    def _read_conventions(self, data: Any) -> None:
        attrs, dtype = data.attrs, self.stored.dtype
        self.missing = [
            value
            for name in ("_FillValue", "missing_value")
            for value in np.ravel(attrs.get(name, ()))
            if dtype.kind in "iuf" and np.issubdtype(value.dtype, np.number)
        ]
        if dtype.kind == "f" and data.fillvalue == _NETCDF_UNWRITTEN:
            self.missing.append(data.fillvalue)
        if dtype.kind == "i" and attrs.get("_Unsigned") in ("true", b"true"):
            dtype = np.dtype(f"u{dtype.itemsize}")
        self.packed = dtype
        self.packing = {
            name: np.asarray(attrs[name]).reshape(())
            for name in ("scale_factor", "add_offset")
            if name in attrs
        }
        if self.packing:
            dtype = np.result_type(np.float32, dtype, *self.packing.values())
        self.form = self.stored._replace(dtype=dtype)

    def _check_present(self, values: NDArray[Any], first: int, last: int) -> None:
        flat = values.reshape(-1)
        for value in self.missing:
            if any((flat[a:b] == value).any() for a, b in cuts(0, len(flat), PIECE_BYTES)):
                raise DataError(
                    f"{self.key!r} has nulls (its fill value {value}) within rows {first:,} to "
                    f"{last - 1:,}. Fill them in, or store them as NaN."
                )

    def _unpack(self, values: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        out[...] = values.view(self.packed)
        if self.packing:
            out *= self.packing.get("scale_factor", 1)
            out += self.packing.get("add_offset", 0)
        return out

    def _fixed(self, data: Any, start: int, stop: int, into: Into) -> Iterator[Rows]:
        # Whole bands of chunks, so that none is decoded twice.
        for first, last in cuts(start, stop, max(self.form.piece_rows // self.band, 1) * self.band):
            out = into(last - first)
            plain = self.form == self.stored and not self.packing
            values = out if plain else self.stored.empty(last - first)
            if values.size:
                data.read_direct(values, np.s_[first:last])
            self._check_present(values, first, last)
            yield out if plain else self._unpack(values, out)

    def _variable(self, data: Any, start: int, stop: int) -> Iterator[Rows]:
        step = 16  # rows; their size shows only once they are read
        while start < stop:
            rows = list(data[start : min(start + step, stop)])
            piece = join_bytes(rows) if self.text else join_rows(rows)
            values = piece.values
            if self.swapped and values.dtype.isnative:
                values = values.byteswap()
            values = values.astype(self.stored.dtype, copy=False)
            self._check_present(values, start, start + len(rows))
            yield Ragged(self._unpack(values, self.form.empty(len(values))), piece.offsets)
            start += len(rows)
            step = max(min(2 * step, step * PIECE_BYTES // (values.nbytes + 128 * step)), 1)

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Rows]:
        with self._open() as file:
            if self.form.ragged:
                yield from self._variable(file[self.key], start, stop)
            else:
                yield from self._fixed(file[self.key], start, stop, into)


def _is_array(node: Any) -> bool:
    name = node.attrs.get("NAME") if hasattr(node, "dtype") else None
    is_dimension = isinstance(name, bytes) and name.startswith(_NETCDF_DIMENSION)
    return hasattr(node, "shape") and not is_dimension
