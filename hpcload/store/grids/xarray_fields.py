"""Fields from an xarray Dataset or DataArray, which does all the selecting and computing."""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import File, Into, Source, blame, listed
from hpcload.store.grids import lazy_arrays, xarray_values
from hpcload.store.grids.faster_zarr import faster
from hpcload.store.per_node import once_a_node
from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.schema import FieldInfo, Indices, Name, Values, raw
from hpcload.store.sources.inputs import Inputs, inputs_of
from hpcload.store.tiling import Tiling, edges_of

_WHAT = "Store.from_xarray"
_PATH = "xarray"
# Bytes that take about as long to read as xarray, and dask, spend on a call.
_LEAST_READ = 1 << 20
_DASK_FACTOR = 4
_MOST_READ = 1 << 27  # A dask chunk is often a whole file, from which slices can be read
_TEXT_BYTES = 32  # a guess


def _regrouped(edges: Indices, step_bytes: int, least: int) -> Indices:
    """Join chunks that are small, and cut those that are huge."""
    longest = int(np.diff(edges).max(initial=1))
    if longest * step_bytes > _MOST_READ:
        step = max(_MOST_READ // 8 // step_bytes, 1)
        cuts = [np.arange(start, stop, step) for start, stop in itertools.pairwise(edges)]
        return np.union1d(np.concatenate(cuts), edges)
    joined = max(least // (longest * step_bytes), 1)
    return np.union1d(edges[::joined], edges[-1:])


class _VariableRows(Source):
    """A variable that has some of the dimensions `along`, and is repeated over the others."""

    def __init__(self, holder: File, variable: Any, along: dict[Any, int]) -> None:
        super().__init__(holder)
        self._along = list(along)
        others = [dim for dim in variable.dims if dim not in along]
        self._order = [
            variable.dims.index(dim) for dim in [*along, *others] if dim in variable.dims
        ]
        self.form = xarray_values.form_of(variable, tuple(variable.sizes[dim] for dim in others))
        self.text = self.form.ragged
        self._row_bytes = _TEXT_BYTES if self.text else max(self.form.width, 1)
        self._grid = self._tiles(variable, along)
        self._variable = faster(variable)
        self.rows = self._grid.rows
        self.chunk_rows = self._grid.tile_rows
        self.tiling = None if self._grid.keeps_order else self._grid

    def _tiles(self, variable: Any, along: dict[Any, int]) -> Tiling:
        chunks = lazy_arrays.chunk_edges(variable) or ()
        known = dict(zip(variable.dims, chunks, strict=False))
        edges = [known.get(dim, edges_of(length, 1)) for dim, length in along.items()]
        step_bytes = self._row_bytes * Tiling(edges[:-1]).tile_rows
        least = _LEAST_READ * (_DASK_FACTOR if variable.chunks else 1)
        edges[-1] = _regrouped(edges[-1], step_bytes, least)
        return Tiling(edges)

    @property
    def nbytes(self) -> int:
        return self.rows * self._row_bytes

    def bounds(self) -> Indices:
        return self._grid.bounds()

    def _box(self, box: Sequence[slice]) -> NDArray[Any]:
        """Return the rows in a box, with an axis for each of `along`."""
        parts = dict(zip(self._along, box, strict=True))
        dims = self._variable.dims
        index = tuple(parts.get(dim, slice(None)) for dim in dims)
        values = xarray_values.as_form(xarray_values.read(self._variable, index), self.form)
        lacking = [k for k, dim in enumerate(self._along) if dim not in dims]
        values = np.expand_dims(values.transpose(self._order), lacking)
        lengths = tuple(part.stop - part.start for part in box)
        return np.broadcast_to(values, lengths + self.form.shape)

    def _as_rows(self, values: NDArray[Any], count: int) -> Values:
        if self.text:
            return join_bytes([xarray_values.text(each) for each in values.reshape(-1).tolist()])
        return values.reshape(count, *self.form.shape)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        """Return one tile."""
        return self._as_rows(self._box(self._grid.box(start, stop)), stop - start)

    def sample(self, row: int) -> NDArray[Any]:
        """Return the values of one row."""
        return self._box([slice(k, k + 1) for k in np.unravel_index(row, self._grid.shape)])

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        """Yield the shortest runs of rows that are whole tiles, so that no tile is read twice."""
        bounds = self.bounds()
        ends = self._grid.rows_at(bounds[1:] - 1) + 1
        ends_run = np.maximum.accumulate(ends) == bounds[1:]
        runs = np.append(0, 1 + np.flatnonzero(ends_run))  # the first tile of each
        for low, high in itertools.pairwise(runs.tolist()):
            first = max(int(bounds[low]), start)
            last = min(int(bounds[high]), stop)
            if first >= last:
                continue
            out = np.empty(last - first, object) if self.text else into(last - first)
            for tile in itertools.pairwise(bounds[low : high + 1].tolist()):
                self._fill(out, first, *tile)
            if self.text:
                yield self._as_rows(out, len(out))
            else:
                yield out

    def _fill(self, out: NDArray[Any], first: int, start: int, stop: int) -> None:
        """Read those of a tile's rows that `out` has, which begins at row `first`."""
        rows = self._grid.rows_at(np.arange(start, stop)) - first
        rows = rows[(rows >= 0) & (rows < len(out))]
        if not len(rows):
            return
        coordinates = np.unravel_index(rows + first, self._grid.shape)
        values = self._box([slice(each.min(), each.max() + 1) for each in coordinates])
        if rows[-1] - rows[0] + 1 == len(rows) == math.prod(values.shape[: len(coordinates)]):
            out[rows[0] : rows[-1] + 1].reshape(values.shape)[...] = values
        else:
            out[rows] = values[tuple(each - each.min() for each in coordinates)]


def _as_dataset(given: Any) -> Any:
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(given, xarray.DataArray):
        is_free = given.name is not None and given.name not in given.coords
        return given.to_dataset(name=given.name if is_free else "data")
    if xarray is None or not isinstance(given, xarray.Dataset):
        raise ArgumentTypeError(
            f"from_xarray takes a Dataset or a DataArray, not a {type(given).__name__}."
        )
    return given


def _sizes(dataset: Any, along: Any) -> dict[Any, int]:
    dims = list(along) if isinstance(along, tuple | list) else [along]
    if not dims or len(set(map(repr, dims))) < len(dims):
        raise ArgumentError(f"along must name one dimension or more, each once, not {along!r}.")
    for dim in dims:
        if dim not in list(dataset.sizes):
            raise ArgumentError(
                f"along names {dim!r}, but the dimensions are {listed(list(dataset.sizes))}. "
                "Give the dimension of the samples, or make one with expand_dims()."
            )
    return {dim: dataset.sizes[dim] for dim in dims}


def _variables(dataset: Any, along: dict[Any, int]) -> dict[Name, Any]:
    """Return the data variables, and then the coordinates of `along`."""
    found = {name: dataset.variables[name] for name in dataset.data_vars}
    for name, coordinate in dataset.coords.variables.items():
        is_stacked = name in coordinate.dims and dataset.get_index(name).nlevels > 1
        if not is_stacked and not along.keys().isdisjoint(coordinate.dims):
            found[name] = coordinate.to_base_variable()
    for dim in list(along)[:-1]:  # for `windows(within=)`
        if dim not in dataset.variables:
            found[dim] = dataset[dim].variable.to_base_variable()
    for name in found:
        if not isinstance(name, Name):
            raise ArgumentTypeError(f"A field's name is text, so rename the variable {name!r}.")
        with blame(_PATH, name):
            found[name] = xarray_values.plain(found[name])
    return found


def _checksum(coordinate: Any) -> str:
    """Hash a coordinate. Of a curvilinear grid, which may be large, hash only two corners."""
    if coordinate.ndim <= 1:
        return xarray_values.checksum(coordinate)
    first = coordinate[(slice(0, 1),) * coordinate.ndim]
    last = coordinate[(slice(-1, None),) * coordinate.ndim]
    return xarray_values.checksum(first) + xarray_values.checksum(last)


def _selection(dataset: Any, variables: dict[Name, Any], along: dict[Any, int]) -> dict[str, str]:
    """Return what tells this selection from another, without reading its data."""
    found = {"along": repr(list(along))}
    for name, variable in variables.items():
        found[f"the dimensions of {name!r}"] = repr(list(variable.sizes.items()))
    for name, coordinate in dataset.coords.variables.items():
        with blame(_PATH, name):
            found[f"the checksum of the coordinate {name!r}"] = _checksum(coordinate)
    return dict(sorted(found.items()))


def _constant(channel: Channel, name: Name, variable: Any) -> tuple[FieldInfo, Values]:
    """Return a variable that lacks `along` as one row, of which a node has one copy."""
    with channel.together(_WHAT), blame(_PATH, name):
        form = xarray_values.form_of(variable, variable.shape)

    def load() -> list[NDArray[Any]]:
        with blame(_PATH, name):
            values = xarray_values.whole(variable)
            if form.ragged:
                return [np.frombuffer(xarray_values.text(values.item()), np.uint8)]
            return [raw(np.ascontiguousarray(xarray_values.as_form(values, form)))]

    [data] = once_a_node(channel, _WHAT, load)
    return form, form.from_bytes(Ragged(data, np.array([0, len(data)])))


def _samples(variables: dict[Name, Any], fields: dict[Name, Parts]) -> dict[str, NDArray[Any]]:
    """Return values for ranks to compare: two rows of each field, and each constant."""
    found = {}
    for name, variable in variables.items():
        with blame(_PATH, name):
            if name not in fields:
                found[repr(name)] = xarray_values.whole(variable)
            elif fields[name].rows:
                source: Any = fields[name].sources[0]
                for row in {source.rows // 2, source.rows - 1}:
                    found[f"row {row:,} of {name!r}"] = source.sample(row)
    return found


def from_xarray(channel: Channel, given: Any, along: Any) -> Inputs:
    """Check that all ranks have one selection, and give each a block to read. Collective."""
    with channel.together(_WHAT) as details:
        dataset = _as_dataset(given)
        sizes = _sizes(dataset, along)
        variables = _variables(dataset, sizes)
        selection = _selection(dataset, variables, sizes)
        fields = {}
        for name, variable in variables.items():
            if not sizes.keys().isdisjoint(variable.dims):
                make = functools.partial(_VariableRows, variable=variable, along=sizes)
                fields[name] = lazy_arrays.parts_of(name, [lazy_arrays.Holder(_PATH, make)])
                details[f"the rows of {name!r}"] = str(fields[name].form)
                details[f"the chunks of {name!r}"] = xxhash.xxh32_hexdigest(
                    fields[name].sources[0].bounds().data
                )
        details.update(selection)
    names = channel.share(_WHAT, lambda: list(variables))  # in the order of rank 0

    samples = functools.partial(_samples, variables, fields)
    lazy_arrays.check_same(channel, _WHAT, samples, "Give every rank the same selection.")
    inputs = inputs_of(channel, _WHAT, [fields[name] for name in names if name in fields])
    for name in names:
        if name not in fields:
            inputs.constants[name] = _constant(channel, name, variables[name])
    inputs.names = names
    inputs.parameters = f"xarray {xxhash.xxh3_64_hexdigest(repr(selection).encode())};"
    return inputs
