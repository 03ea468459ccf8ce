"""What HDF5, NetCDF and Zarr have in common: named arrays with dimensions and attributes."""

import contextlib
import dataclasses
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.arrays import conventions
from hpcload.store.formats.arrays.conventions import TimeScale
from hpcload.store.formats.arrays.coordinates import Coordinates, by_place, is_time
from hpcload.store.formats.arrays.description import Arrays, Locator, Variable, check_limits
from hpcload.store.formats.field import Field, conversion
from hpcload.store.formats.grids import Axis, Grid, is_transposed
from hpcload.store.formats.source import (
    SMALL_CHUNK,
    Catalog,
    Into,
    Source,
    Strided,
    blame,
    pick_key,
    row_count,
    sample_axis,
)
from hpcload.store.formats.stamps import check_untouched
from hpcload.store.ragged import Ragged, join_bytes, join_rows
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Name, Values, cuts
from hpcload.store.storage import Extent

_RAGGED_CHUNK = 64  # rows, where the file sets no chunks
_FILE = "file"  # as `along`, makes each file one row


class Variables(Arrays):
    """A file whose named arrays are fields."""

    def catalog(self) -> Catalog:
        with self.open() as root:
            return largest_family({key: self.describe(root, key) for key in self.keys(root)})

    def catalog_along(self, along: int | str) -> Catalog:
        if not isinstance(along, str):
            return self.catalog()
        with self.open() as root:
            found = {key: self.describe(root, key) for key in self.keys(root)}
        arrays = {key: each for key, each in found.items() if each is not None}
        bounds = {conventions.text(each.attrs, "bounds") for each in arrays.values()}
        others = [key for key, each in arrays.items() if not _is_coordinate(key, each)]
        keys = [key for key, each in arrays.items() if along in each.dims]
        if not keys:  # each file is one step, or else the first key will say what is wrong
            keys = [key for key in others if key not in bounds]
        why = f"it does not run over {along}"
        others = [key for key in others if key not in bounds and arrays[key].shape]
        return Catalog(keys, {key: why for key in others if key not in keys})

    def source(self, name: Name, field: Field) -> Source:
        with self.open() as root:
            key = field.key
            if not isinstance(key, str) or self.describe(root, key) is None:
                keys = self.keys(root)
                data = [k for k in keys if not _is_coordinate(k, self.describe(root, k))]
                if key is None and name not in keys and len(data) == 1:
                    key = data[0]
                else:
                    key = pick_key(keys, key, name)
            return VariableRows(self, root, key, field)


def _is_coordinate(key: str, variable: Variable | None) -> bool:
    return variable is not None and variable.dims == (posixpath.basename(key),)


def _leader(arrays: Mapping[str, Variable]) -> str:
    """Return the largest array, unless it is a static field on the grid of one that has times."""

    def size(key: str) -> int:
        return math.prod(arrays[key].shape)

    def times(each: Variable) -> list[bool]:
        return [is_time(dim, arrays.get(dim or "")) for dim in each.dims]

    largest = max(arrays, key=size)
    dim = arrays[largest].dims[0]
    if dim is None or any(times(arrays[largest])):
        return largest
    series = [key for key, each in arrays.items() if dim in each.dims and times(each)[0]]
    return max(series, key=size, default=largest)


def largest_family(found: Mapping[str, Variable | None]) -> Catalog:
    """Choose the arrays that run over the same samples as the largest does."""
    arrays = {key: each for key, each in found.items() if each and each.shape}
    if not arrays:
        raise DataError("it holds no array with an axis that could run over samples.")
    largest = _leader(arrays)
    rows = arrays[largest].shape[0]
    dim = arrays[largest].dims[0]
    bounds = {conventions.text(each.attrs, "bounds") for each in arrays.values()}
    keys = []
    left_out = {}
    for key, each in arrays.items():
        if each.shape[0] == rows and (each.dims[0] == dim or None in (each.dims[0], dim)):
            if each.dtype.hasobject or (each.ragged and len(each.shape) > 1):
                left_out[key] = "it holds references or nested variable-length data"
            else:
                keys.append(key)
        elif not _is_coordinate(key, each) and key not in bounds:
            ours = each.dims[0] or f"{each.shape[0]:,} rows"
            theirs = dim or f"{rows:,} rows"
            left_out[key] = f"it runs over {ours}, and {largest!r} over {theirs}"
    return Catalog(keys, left_out)


class VariableRows(Source):
    """One array of a file, cut along one axis, or taken whole as one step of a scalar time."""

    def __init__(self, file: Arrays, root: Any, key: str, field: Field) -> None:
        super().__init__(file)
        variable = file.describe(root, key)
        assert variable is not None
        self.file = file
        self.key = key
        self.text = variable.text
        self.decodes_ahead = file.is_thread_safe
        if variable.ragged and len(variable.shape) > 1:
            raise DataError(f"variable-length data needs one axis, not shape {variable.shape}.")
        coordinates = Coordinates(file, root, key, variable)
        grid = self._choose_axes(variable, coordinates, field.along)
        self.grids = [grid]
        self.rows = grid.axes[0].length
        shape = tuple(axis.length for axis in grid.axes[1:])
        self.stored = FieldInfo.of(variable.dtype, shape, variable.ragged)
        self._choose_chunks(variable)
        check_limits(variable, self.axis, self.chunk_rows, self.stamp.size)
        self._locator: Locator | None = None
        if storage.is_supplied(self.path):
            self._locator = file.locator(root, key, self.axis)
        attrs = self._attributes(root, variable)
        self.meaning = conventions.meaning(attrs, variable.enum) | coordinates.meaning(grid.axes)
        self.scale = TimeScale.of(attrs)
        self.has_user_dtype = field.dtype is not None
        self.decoder = conventions.decoder(
            attrs, self.stored.dtype, variable.unwritten, variable.typed_attrs
        )
        self._refuses_zero = variable.default_fill and field.missing is None
        has_numbers = self.rows > 0 and not variable.ragged
        if has_numbers and conventions.may_have_old_range(self.decoder, attrs, self.stored.dtype):
            first = self._slab(file.array(root, key), 0, min(self.rows, self.stored.piece_rows))
            conventions.check_range(self.decoder, first)
        self.decode_with(dtype=conversion(field), missing=field.missing)
        if self.form.dtype.kind == "M" and self.stored.dtype.kind != "M":
            if self.scale is None:
                raise DataError('it has no units such as "days since 2001-01-01" to give times by.')
            self.decode_with(times=self.scale.to_datetime(self.form.dtype))

    def _choose_axes(self, variable: Variable, coordinates: Coordinates, along: int | str) -> Grid:
        """Set `axis`, which is None for one step, and `order`, which puts the rows first."""
        self.axis: int | None = None
        axes = [coordinates.axis(number) for number in range(len(variable.shape))]
        step = None
        if isinstance(along, str):
            step = coordinates.single(along)
        if along == _FILE and _FILE not in variable.dims:
            step = Axis(_FILE, 1, False, {})
        if step is not None and not (variable.ragged and variable.shape):
            axes.insert(0, step)
            self.order = list(range(len(axes)))
        else:
            self.axis = sample_axis(along, len(axes), variable.dims)
            row_count(variable.shape, self.axis)  # which refuses a single value
            self.order = [self.axis, *(k for k in range(len(axes)) if k != self.axis)]
        axes = [axes[number] for number in self.order]
        moments = {}
        if any(variable.dims) and not axes[0].is_time:
            moments = coordinates.moments(axes[0])
        codes = conventions.codes(variable.attrs, variable.enum)
        return Grid(self.file.name, self.key, tuple(axes), moments, codes)

    def _choose_chunks(self, variable: Variable) -> None:
        if self.axis is None:
            return
        if variable.chunks:
            self.chunk_rows = variable.chunks[self.axis]
        elif variable.offset is not None:
            runs = math.prod(variable.shape[: self.axis])
            gap = math.prod(variable.shape[self.axis :]) * variable.dtype.itemsize
            self.layout = Strided(variable.dtype, variable.offset, runs, gap)
        elif variable.ragged:
            self.chunk_rows = _RAGGED_CHUNK
        else:
            self.chunk_rows = self._small_chunk()

    def _small_chunk(self) -> int:
        return max(SMALL_CHUNK // max(self.stored.width, 1), 1)

    def align(self, first: Source) -> None:
        if not first.grids:
            return
        grid = self.grids[0]
        ours = grid.names
        theirs = first.grids[0].names
        if ours == theirs or set(ours) != set(theirs) or len(set(ours) - {None}) < len(theirs):
            return
        if ours[0] != theirs[0]:
            raise DataError(
                f"{grid}, and {first.grids[0]}, begin with different dimensions. Name the one "
                "that runs over samples, in Field(..., along=)."
            )
        places = [ours.index(name) for name in theirs]
        self.order = [self.order[place] for place in places]
        axes = tuple(grid.axes[place] for place in places)
        self.grids = [grid._replace(axes=axes)]
        self.stored = self.stored._replace(shape=tuple(axis.length for axis in axes[1:]))
        self.meaning = {k: v for k, v in self.meaning.items() if k not in by_place(len(axes))}
        if self.layout is not None:
            self.layout = None
            self.chunk_rows = self._small_chunk()
        self.decode_with()

    def decode_with(self, **steps: Any) -> None:
        """Change some steps of the decoder."""
        self.decoder = dataclasses.replace(self.decoder, **steps)
        self.form = self.stored._replace(dtype=self.decoder.result(self.stored.dtype))

    def _sibling(self, root: Any, name: str | None) -> tuple[str, Variable | None]:
        key = posixpath.join(posixpath.dirname(self.key), name or "")
        if not name:
            return key, None
        return key, self.file.describe(root, key)

    def _attributes(self, root: Any, variable: Variable) -> Mapping[str, Any]:
        """Return the attributes. A coordinate's bounds, such as time_bnds, inherit its units."""
        name = posixpath.basename(self.key)
        for candidate in *variable.dims[:1], name.rpartition("_")[0]:
            parent = self._sibling(root, candidate)[1]
            if parent and conventions.text(parent.attrs, "bounds") == name:
                inherited = {k: parent.attrs[k] for k in ("units", "calendar") if k in parent.attrs}
                return {**inherited, **variable.attrs}
        return variable.attrs

    def reconcile(self, parts: Sequence[Any]) -> None:
        """Check the order of dimensions, and put all files' times on the scale of the first."""
        parts = [part for part in parts if isinstance(part, VariableRows)]
        for part in parts:
            if is_transposed(self.grids[0], part.grids[0]):
                raise DataError(
                    f"the parts differ in their order of dimensions: {self.grids[0]}, and "
                    f"{part.grids[0]}. Transpose one of them. If only the place of the samples' "
                    "dimension differs, name it in Field(..., along=)."
                )
        if self.scale is None or self.form.dtype.kind == "M":
            return
        timed = [
            (part, part.scale)
            for part in parts
            if part.scale and part.scale.family == self.scale.family
        ]
        if len({(scale, part.form) for part, scale in timed}) < 2:
            return
        are_integers = True
        for part, scale in timed:
            with blame(part.path):
                factor, shift = scale.to(self.scale)
            part.decode_with(times=(factor, shift))
            is_exact = factor.denominator == shift.denominator == 1
            are_integers &= is_exact and part.form.dtype.kind in "iu"
        if not self.has_user_dtype:
            for part, _ in timed:
                part.decode_with(dtype=np.dtype(np.int64 if are_integers else np.float64))

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with self.file.open() as root:
            yield self.file.array(root, self.key)

    def _index(self, start: int, stop: int) -> tuple[slice, ...]:
        if self.axis is None:
            return ()
        return (*[slice(None)] * self.axis, slice(start, stop))

    def extents(self, start: int, stop: int) -> list[Extent]:
        if self._locator is None:
            return []
        return self._locator.extents(self._index(start, stop))

    def _slab(
        self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Return stored rows, with their axes in the field's order."""
        index = self._index(start, stop)
        as_stored = self.order == sorted(self.order)
        if self.axis is None or not as_stored:
            out = None
        values = self.file.slab(handle, index, out)
        check_untouched(self.file.other_paths(handle, index), self.described)
        if self.axis is None:
            values = np.asarray(values)[np.newaxis]
        if as_stored:
            return values
        return values.transpose(self.order)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        if self.form.ragged:
            rows = list(self._slab(handle, start, stop))
            if self.text:
                return join_bytes([r if isinstance(r, bytes) else str(r).encode() for r in rows])
            piece = join_rows(rows)
            return Ragged(self.decoder(piece.values.astype(self.stored.dtype)), piece.offsets)
        values = self._slab(handle, start, stop, out if self.form == self.stored else None)
        if self._refuses_zero and not values.all():
            kept = self.decoder.packing[2] if self.decoder.packing else 0
            raise DataError(
                "it holds zeros and its fill value is 0, which is also Zarr 2's default, so they "
                f"may be data or nulls. Give Field(..., missing={kept}) if they are data, or "
                "missing=np.nan with a float dtype if they are nulls."
            )
        if out is None:
            return self.decoder(values)
        # In pieces, since decoding makes temporary copies and a row of chunks may be large.
        for first, last in cuts(0, len(out), self.form.piece_rows):
            part = values[first:last]
            decoded = self.decoder(part)
            if decoded is not part or values is not out:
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
