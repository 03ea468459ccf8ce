"""HDF5 files, NetCDF-4 files among them."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.ragged import Ragged, join_bytes, join_rows
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Values, cuts
from hpcload.store.sources.netcdf import Conventions, is_dimension
from hpcload.store.sources.source import Into, Source, pick_key, row_count


def is_hdf5(path: str) -> bool:
    """Look for the signature, which may follow a user block of 512 bytes times a power of two."""
    with open(path, "rb") as file:
        places = [0, *(1 << k for k in range(9, os.path.getsize(path).bit_length()))]
        return any(os.pread(file.fileno(), 8, at) == b"\x89HDF\r\n\x1a\n" for at in places)


def _open(path: str) -> Any:
    # Locks are missing on many parallel file systems, and a reader needs none.
    return require("h5py", "hdf5").File(path, "r", locking=False, rdcc_nbytes=1 << 25)


class Hdf5(Source):
    """One dataset of a file."""

    def __init__(self, path: str, key: str | None, field: object) -> None:
        h5py = require("h5py", "hdf5")
        self.path = path
        with _open(path) as file:
            if key is None or not _is_array(file.get(key)):
                names: list[str] = []
                file.visit(names.append)
                key = pick_key([name for name in names if _is_array(file[name])], key, field)
            self.key, data = key, file[key]
            self.rows = row_count(data.shape)
            self.band = data.chunks[0] if data.chunks else 1
            item = h5py.check_vlen_dtype(data.dtype)
            self.text = item in (str, bytes)
            if item is None:
                self.stored = FieldInfo.of(data.dtype.base, data.shape[1:] + data.dtype.shape)
            elif data.ndim == 1:
                self.stored = FieldInfo.of(
                    np.dtype(np.uint8 if self.text else item), (), ragged=True
                )
            else:
                raise DataError(f"variable-length data needs one axis, not shape {data.shape}.")
            # h5py hands over such rows in the file's byte order, but labels them native.
            self.swapped = item is not None and not self.text and not np.dtype(item).isnative
            self.conventions = Conventions(data, self.stored.dtype)
            self.form = self.stored._replace(dtype=self.conventions.dtype)
            if data.is_virtual:
                self._check_sources(data)

    def _check_sources(self, data: Any) -> None:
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
            if (path := next(filter(os.path.isfile, first + places), None)) is None:
                raise DataError(f"it is virtual, and its source {name} is missing.")
            with _open(path) as file:
                if (source := file.get(key)) is None:
                    raise DataError(f"it is virtual, and its source {path} has no {key!r}.")
                if source.is_virtual:
                    self._check_sources(source)

    def _check_present(self, values: NDArray[Any], first: int, last: int) -> None:
        if cause := self.conventions.null(values):
            raise DataError(
                f"{self.key!r} has nulls ({cause}) within rows {first:,} to {last - 1:,}. "
                "Fill them in, or store them as NaN."
            )

    def _fixed(self, data: Any, start: int, stop: int, into: Into) -> Iterator[Values]:
        # Whole bands of chunks, so that none is decoded twice.
        for first, last in cuts(start, stop, max(self.form.piece_rows // self.band, 1) * self.band):
            out = into(last - first)
            plain = self.form == self.stored and not self.conventions.packing
            values = out if plain else self.stored.empty(last - first)
            if data.dtype.shape:  # an array type, which read_direct does not take
                values[...] = data[first:last]
            elif values.size:
                data.read_direct(values, np.s_[first:last])
            self._check_present(values, first, last)
            yield out if plain else self.conventions.unpack(values, out)

    def _variable(self, data: Any, start: int, stop: int) -> Iterator[Values]:
        step = 16  # rows; their size shows only once they are read
        while start < stop:
            rows = list(data[start : min(start + step, stop)])
            piece = join_bytes(rows) if self.text else join_rows(rows)
            values = piece.values
            if self.swapped and values.dtype.isnative:
                values = values.byteswap()
            values = values.astype(self.stored.dtype, copy=False)
            self._check_present(values, start, start + len(rows))
            yield Ragged(
                self.conventions.unpack(values, self.form.empty(len(values))), piece.offsets
            )
            start += len(rows)
            step = max(min(2 * step, step * PIECE_BYTES // (values.nbytes + 128 * step)), 1)

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        with _open(self.path) as file:
            data = file[self.key]
            try:
                if self.form.ragged:
                    yield from self._variable(data, start, stop)
                else:
                    yield from self._fixed(data, start, stop, into)
            except OSError:
                _check_filters(data)
                raise


def _check_filters(data: Any) -> None:
    layout = data.id.get_create_plist()
    for number, *_ in map(layout.get_filter, range(layout.get_nfilters())):
        if not require("h5py", "hdf5").h5z.filter_avail(number):
            raise DataError(
                f"it is compressed by HDF5 filter {number}, which h5py lacks. Install hdf5plugin "
                "and import it first."
            )


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape") and not is_dimension(node)
