"""What HDF5, NetCDF and Zarr have in common: named arrays with dimensions and attributes."""

import abc
import contextlib
import dataclasses
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.arrays import conventions
from hpcload.store.formats.arrays.conventions import TimeScale
from hpcload.store.formats.field import Field, conversion
from hpcload.store.formats.source import (
    SMALL_CHUNK,
    Catalog,
    File,
    Into,
    Source,
    Strided,
    blame,
    listed,
    pick_key,
    row_count,
    sample_axis,
)
from hpcload.store.ragged import Ragged, join_bytes, join_rows
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Name, Values, cuts

_RAGGED_CHUNK = 64  # rows, where the file sets no chunks


class Variable(NamedTuple):
    """An array as its file describes it. `dtype` is of the elements, if rows vary in length."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None
    dims: tuple[str | None, ...]
    attrs: Mapping[str, Any]
    unwritten: Any = None
    ragged: bool = False
    text: bool = False
    offset: int | None = None  # in the file, if the values lie there plainly


class Variables(File):
    """A file of named arrays. `root` is what `open` gives."""

    @abc.abstractmethod
    def open(self) -> contextlib.AbstractContextManager[Any]:
        """Open the file."""

    @abc.abstractmethod
    def keys(self, root: Any) -> list[str]:
        """List the arrays."""

    @abc.abstractmethod
    def describe(self, root: Any, key: str) -> Variable | None:
        """Return None if there is no such array."""

    @abc.abstractmethod
    def array(self, root: Any, key: str) -> Any:
        """Return what `slab` needs."""

    @abc.abstractmethod
    def slab(self, array: Any, index: tuple[slice, ...], out: NDArray[Any] | None) -> NDArray[Any]:
        """Return stored values: in `out`, if that saves a copy."""

    def catalog(self) -> Catalog:
        with self.open() as root:
            return largest_family({key: self.describe(root, key) for key in self.keys(root)})

    def source(self, name: Name, field: Field) -> Source:
        with self.open() as root:
            key = field.key
            if not isinstance(key, str) or self.describe(root, key) is None:
                keys = self.keys(root)
                data = [k for k in keys if not _is_coordinate(k, self.describe(root, k))]
                only = key is None and name not in keys and len(data) == 1
                key = data[0] if only else pick_key(keys, key, name)
            return VariableRows(self, root, key, field)


def _is_coordinate(key: str, variable: Variable | None) -> bool:
    return variable is not None and variable.dims == (posixpath.basename(key),)


def largest_family(found: Mapping[str, Variable | None]) -> Catalog:
    """Choose the arrays that run over the same samples as the largest does."""
    arrays = {key: each for key, each in found.items() if each and each.shape}
    if not arrays:
        raise DataError("it holds no array with an axis that could run over samples.")
    largest = max(arrays, key=lambda key: math.prod(arrays[key].shape))
    rows, dim = arrays[largest].shape[0], arrays[largest].dims[0]
    bounds = {conventions.text(each.attrs, "bounds") for each in arrays.values()}
    keys, left_out = [], {}
    for key, each in arrays.items():
        if each.shape[0] == rows and (each.dims[0] == dim or None in (each.dims[0], dim)):
            if each.dtype.hasobject or (each.ragged and len(each.shape) > 1):
                left_out[key] = "it holds references or nested variable-length data"
            else:
                keys.append(key)
        elif not _is_coordinate(key, each) and key not in bounds:
            ours, theirs = each.dims[0] or f"{each.shape[0]:,} rows", dim or f"{rows:,} rows"
            left_out[key] = f"it runs over {ours}, and {largest!r} over {theirs}"
    return Catalog(keys, left_out)


class VariableRows(Source):
    """One array of a file, cut along one axis."""

    def __init__(self, file: Variables, root: Any, key: str, field: Field) -> None:
        super().__init__(file)
        variable = file.describe(root, key)
        assert variable is not None
        self.file, self.key, self.text, self.along = file, key, variable.text, field.along
        shape = variable.shape
        self.axis = axis = sample_axis(field.along, len(shape), variable.dims)
        self.rows, self.dim = row_count(shape, axis), variable.dims[axis]
        self.dims = variable.dims
        if variable.ragged and len(shape) > 1:
            raise DataError(f"variable-length data needs one axis, not shape {shape}.")
        self.stored = FieldInfo.of(
            variable.dtype, shape[:axis] + shape[axis + 1 :], variable.ragged
        )
        if variable.chunks:
            self.chunk_rows = variable.chunks[axis]
        elif variable.offset is not None:
            runs = math.prod(shape[:axis])
            gap = math.prod(shape[axis:]) * variable.dtype.itemsize
            self.layout = Strided(variable.dtype, variable.offset, runs, gap)
        else:
            rows = max(SMALL_CHUNK // max(self.stored.width, 1), 1)
            self.chunk_rows = _RAGGED_CHUNK if variable.ragged else rows
        attrs = self._attributes(root, variable)
        self.scale, self.chosen = TimeScale.of(attrs), field.dtype is not None
        self.decoder = conventions.decoder(attrs, self.stored.dtype, variable.unwritten)
        self.decode_with(dtype=conversion(field), missing=field.missing)
        if self.form.dtype.kind == "M" and self.stored.dtype.kind != "M":
            if self.scale is None:
                raise DataError('it has no units such as "days since 2001-01-01" to give times by.')
            self.decode_with(times=self.scale.to_datetime(self.form.dtype))
        self._note_meaning(root, variable, attrs)

    def decode_with(self, **steps: Any) -> None:
        """Change some steps of the decoder."""
        self.decoder = dataclasses.replace(self.decoder, **steps)
        self.form = self.stored._replace(dtype=self.decoder.result(self.stored.dtype))

    def _sibling(self, root: Any, name: str | None) -> tuple[str, Variable | None]:
        key = posixpath.join(posixpath.dirname(self.key), name or "")
        return key, self.file.describe(root, key) if name else None

    def _attributes(self, root: Any, variable: Variable) -> Mapping[str, Any]:
        """The bounds of a coordinate have its units."""
        name = posixpath.basename(self.key)
        for candidate in variable.dims[0], name.rpartition("_")[0]:
            parent = self._sibling(root, candidate)[1]
            if parent and conventions.text(parent.attrs, "bounds") == name:
                inherited = {k: parent.attrs[k] for k in ("units", "calendar") if k in parent.attrs}
                return {**inherited, **variable.attrs}
        return variable.attrs

    def _note_meaning(self, root: Any, variable: Variable, attrs: Mapping[str, Any]) -> None:
        meaning = conventions.meaning(attrs)
        others = [dim for k, dim in enumerate(variable.dims) if k != self.axis and dim]
        self.order, self.periods = others, dict[str, str | None]()
        for name in (self.dim, *others, *conventions.text(attrs, "coordinates").split()):
            key, coordinate = self._sibling(root, name)
            timed = coordinate is not None and TimeScale.of(coordinate.attrs) is not None
            timed |= str(name).lower() in ("time", "t")
            usable = coordinate and coordinate.shape and self.dim not in coordinate.dims
            digest = self._digest(root, key, coordinate) if coordinate and usable else None
            if name and timed and name in variable.dims:
                self.periods[name] = digest  # parts may well cover other times
            elif digest:
                meaning[f"coordinate {name!r}"] = digest
        self.meaning = meaning

    def _digest(self, root: Any, key: str, coordinate: Variable) -> str | None:
        if coordinate.dtype.hasobject or (coordinate.ragged and not coordinate.text):
            return None
        values = self.file.slab(self.file.array(root, key), (slice(None),), None).reshape(-1)
        if not values.size:
            return None
        if coordinate.text or values.dtype.kind not in "iuf":
            values = np.array([v.decode() if isinstance(v, bytes) else str(v) for v in values])
        else:  # as float32, so that the same grid in two precisions is the same
            decoder = conventions.decoder(coordinate.attrs, values.dtype.newbyteorder("="), None)
            with np.errstate(over="ignore"):
                values = dataclasses.replace(decoder, dtype=np.dtype("f8"))(values).astype("f4") + 0
        digest = xxhash.xxh32_hexdigest(
            values.tobytes() + repr(TimeScale.of(coordinate.attrs)).encode()
        )
        return f"{values[0]} to {values[-1]} (checksum {digest})"

    def reconcile(self, parts: Sequence[Any]) -> None:
        parts = [part for part in parts if isinstance(part, VariableRows)]
        for part in parts:
            if sorted(part.order) == sorted(self.order):  # other names may be the same axes
                part.meaning = {**part.meaning, "order of dimensions": listed(part.order)}
        if len(parts) > 1 and self.along == 0 and self.periods and self.dim not in self.periods:
            name, digest = next(iter(self.periods.items()))
            if digest is None or any(part.periods.get(name) != digest for part in parts):
                self.remark = (
                    f"its parts are joined along {self.dim!r}, their first dimension. If they "
                    f"follow each other in {name!r}, give Field(..., along={name!r}); if not, "
                    f"along={self.dim!r} ends this warning."
                )
        if self.scale is None or self.form.dtype.kind == "M":
            return
        timed = [(p, p.scale) for p in parts if p.scale and p.scale.family == self.scale.family]
        if len({(scale, part.form) for part, scale in timed}) > 1:
            whole = True
            for part, scale in timed:
                with blame(part.path):
                    times = scale.to(self.scale)
                part.decode_with(times=times)
                whole &= part.form.dtype.kind in "iu" and all(t.denominator == 1 for t in times)
            for part, _ in [] if self.chosen else timed:
                part.decode_with(dtype=np.dtype(np.int64 if whole else np.float64))

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with self.file.open() as root:
            yield self.file.array(root, self.key)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        index = (*[slice(None)] * self.axis, slice(start, stop))
        if self.form.ragged:
            rows = list(self.file.slab(handle, index, None))
            if self.text:
                return join_bytes([r if isinstance(r, bytes) else str(r).encode() for r in rows])
            piece = join_rows(rows)
            return Ragged(self.decoder(piece.values.astype(self.stored.dtype)), piece.offsets)
        direct = out if self.axis == 0 and self.form == self.stored else None
        values = self.file.slab(handle, index, direct)
        if self.axis:
            values = np.moveaxis(values, self.axis, 0)
        if out is None:
            return self.decoder(values)
        for first, last in cuts(0, len(out), self.form.piece_rows):  # a band may be large
            part = values[first:last]
            if (decoded := self.decoder(part)) is not part or values is not out:
                out[first:last] = decoded
        return out

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        if not self.form.ragged:
            yield from super().pieces(start, stop, into)
            return
        step = 16  # rows; their size shows only once they are read
        with self.open() as handle:
            while start < stop:
                piece = self.read(handle, start, min(start + step, stop))
                assert isinstance(piece, Ragged)
                yield piece
                start += len(piece)
                fitting = step * PIECE_BYTES // (piece.values.nbytes + 128 * step)
                step = max(min(2 * step, fitting), 1)
