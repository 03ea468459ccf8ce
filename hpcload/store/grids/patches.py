"""Fields whose rows are patches of large arrays. A patch is a function of its number."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.errors import DataError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import File, Source, blame
from hpcload.store.grids import lazy_arrays
from hpcload.store.grids.faster_zarr import faster
from hpcload.store.grids.lazy_arrays import Holder, parts_of
from hpcload.store.grids.patch_arguments import ORIGIN, Patching, Volume, checked
from hpcload.store.memory.mapped import MappedFields, map_fields
from hpcload.store.ragged import Ragged, spread
from hpcload.store.schema import LANES, FieldInfo, Indices, Name, Values
from hpcload.store.sources.inputs import Inputs, Neighbours, inputs_of
from hpcload.store.tiling import Tiling, Tilings, edges_of

_WHAT = "Store.from_patches"
_PATH = "patches"
_LARGEST_CHUNK = 1 << 28  # bytes. Patches are sliced straight from an array that has larger ones
# Patches of a block. A lane stays for several blocks, so more would make early crops uneven.
_BLOCK = 8
_BYTES_IN_USE = 1 << 27  # of chunks, over all lanes of a block shuffle
_LEAST_LANES = 8
_COMPARED_ARRAYS = 8


def _read(volume: Volume, box: Sequence[slice]) -> NDArray[Any]:
    """Return a box of the last axes."""
    with blame(f"array {volume.number:,}"):
        values = lazy_arrays.read(volume.array, (*[slice(None)] * len(volume.leading), *box))
        shape = (*volume.leading, *(part.stop - part.start for part in box))
        if values.shape != shape or not np.can_cast(values.dtype, volume.dtype):
            raise DataError(
                f"a slice of it is {values.dtype} of shape {values.shape}, but its dtype and shape "
                f"promise {volume.dtype} of shape {shape}."
            )
    return values


def _chunk_edges(volume: Volume) -> list[Indices] | None:
    """Return the chunks' edges along the last axes, or None if they are not worth caching."""
    edges = lazy_arrays.chunk_edges(volume.array)
    if edges is None:
        return None
    edges = edges[len(volume.leading) :]
    if Tiling(edges).tile_rows * volume.point_bytes > _LARGEST_CHUNK:
        return None
    return edges


class _Planes(Source):
    """An array's chunks for the node's cache, as rows along the first axis of a patch.

    A patch then copies only the planes that it crosses.
    """

    def __init__(self, holder: File, volume: Volume, edges: list[Indices]) -> None:
        super().__init__(holder)
        self._volume = volume
        self._edges = edges
        # The first axis comes last, so that the planes of a chunk follow each other.
        self._grid = Tiling([*(np.arange(len(each)) for each in edges[1:]), edges[0]])
        self.rows = self._grid.rows
        self.chunk_rows = self._grid.tile_rows
        self.form = FieldInfo.of(volume.dtype, (), ragged=True)

    @functools.cached_property
    def _faster(self) -> Volume:
        return self._volume._replace(array=faster(self._volume.array))

    @property
    def nbytes(self) -> int:
        return math.prod(self._volume.shape) * self._volume.point_bytes

    def bounds(self) -> Indices:
        return self._grid.bounds()

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        *chunks, planes = self._grid.box(start, stop)
        pairs = zip(self._edges[1:], chunks, strict=True)
        box = [planes, *(slice(int(each[k.start]), int(each[k.stop])) for each, k in pairs)]
        values = np.moveaxis(_read(self._faster, box), len(self._volume.leading), 0)
        flat = np.ascontiguousarray(values, self.form.dtype).reshape(-1)
        return Ragged(flat, np.arange(len(values) + 1) * (len(flat) // len(values)))

    def fill(self, out: NDArray[Any], offsets: Sequence[int], planes: "_Cached") -> None:
        """Copy a patch from the cache."""
        leading = self._volume.leading
        target = np.moveaxis(out, len(leading), 0)
        depth, *size = out.shape[len(leading) :]
        crossed = []  # for each further axis, the chunks
        for edges, offset, length in zip(self._edges[1:], offsets[1:], size, strict=True):
            first = int(edges.searchsorted(offset, "right")) - 1
            crossed.append(range(first, int(edges.searchsorted(offset + length))))
        columns = list(itertools.product(*crossed))
        firsts = [
            np.ravel_multi_index((*column, offsets[0]), self._grid.shape) for column in columns
        ]
        rows = planes.take(
            self._volume.number, spread(np.array(firsts), np.full(len(firsts), depth))
        )
        for k, column in enumerate(columns):
            shape = [depth, *leading]
            source: list[Any] = [...]
            place: list[Any] = [...]
            for edges, chunk, offset, length in zip(
                self._edges[1:], column, offsets[1:], size, strict=True
            ):
                start, stop = edges[chunk : chunk + 2].tolist()
                low = max(start, offset)
                high = min(stop, offset + length)
                shape.append(stop - start)
                source.append(slice(low - start, high - start))
                place.append(slice(low - offset, high - offset))
            values = rows.values[rows.offsets[k * depth] : rows.offsets[(k + 1) * depth]]
            target[tuple(place)] = values.reshape(shape)[tuple(source)]


class _Cached:
    """The `_Planes` of those of a field's arrays that have chunks. `_with_cache` sets `mapped`."""

    mapped: MappedFields

    def __init__(self, name: Name, volumes: Sequence[Volume]) -> None:
        self.edges = {each.number: _chunk_edges(each) for each in volumes}
        holders = {
            number: Holder(_PATH, functools.partial(_Planes, volume=volumes[number], edges=edges))
            for number, edges in self.edges.items()
            if edges is not None
        }
        self.parts = parts_of(name, list(holders.values())) if holders else None
        self._part_of = {number: k for k, number in enumerate(holders)}

    def planes_of(self, number: int) -> Any:
        """Return an array's `_Planes`, or None if it has no chunks."""
        if self.parts is None or number not in self._part_of:
            return None
        return self.parts.sources[self._part_of[number]]

    def take(self, number: int, rows: Indices) -> Any:
        """Return some planes of an array."""
        assert self.parts is not None
        first = self.parts.bounds[self._part_of[number]]
        return self.mapped.columns[self.parts.name].take(first + rows)


class _Origins(Source):
    """Each patch's array, and its offsets there."""

    by_row = True

    def __init__(self, holder: File, patching: Patching) -> None:
        super().__init__(holder)
        self._patching = patching
        self.rows = patching.rows
        self.form = FieldInfo(np.dtype(np.int64), (1 + len(patching.size),))

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        return self.take(np.arange(start, stop))

    def take(self, rows: Indices) -> Values:
        return self._patching.origins(rows)


class _Patches(_Origins):
    """One field's patches: from the node's cache, or else sliced from their arrays."""

    def __init__(
        self, holder: File, patching: Patching, volumes: Sequence[Volume], cached: _Cached
    ) -> None:
        super().__init__(holder, patching)
        self._volumes = volumes
        self._cached = cached
        self.form = FieldInfo.of(volumes[0].dtype, volumes[0].leading + patching.size)

    def take(self, rows: Indices) -> Values:
        out = self.form.empty(len(rows))
        for patch, (number, *offsets) in zip(
            out, self._patching.origins(rows).tolist(), strict=True
        ):
            planes = self._cached.planes_of(number)
            if planes is not None:
                planes.fill(patch, offsets, self._cached)
                continue
            pairs = zip(offsets, self._patching.size, strict=True)
            patch[...] = _read(self._volumes[number], [slice(at, at + n) for at, n in pairs])
        return out

    def sample_name(self, row: int) -> str:
        number, *offsets = self._patching.origins(np.array([row]))[0].tolist()
        return f"array {number:,} at {tuple(offsets)}"


def _neighbourhoods(patching: Patching, number: int, edges: list[Indices] | None) -> Tiling:
    """Group an array's patches by the chunk in which they begin, or by a patch's own size."""
    steps = []
    for axis, (size, stride) in enumerate(zip(patching.size, patching.stride, strict=True)):
        chunk = size if edges is None else int(np.diff(edges[axis]).max())
        cell = chunk * max(size // chunk, 1)
        steps.append(edges_of(int(patching.counts[number, axis]), -(-cell // stride)))
    return Tiling(steps, scattered=True)


def _chunks_in_use(patching: Patching, cached: Sequence[_Cached]) -> tuple[int, int]:
    """Return about how many chunks of a field a neighbourhood reads, and all fields' bytes."""
    most = 1
    nbytes = 0
    for field in cached:
        assert field.parts is not None
        edges = next(each for each in field.edges.values() if each is not None)
        chunks = [int(np.diff(each).max()) for each in edges]
        count = math.prod(
            min(max(size // chunk, 1) + -(-(size - 1) // chunk), len(each) - 1)
            for size, chunk, each in zip(patching.size, chunks, edges, strict=True)
        )
        first: Any = field.parts.sources[0]
        most = max(most, count)
        nbytes += count * first.nbytes // (len(first.bounds()) - 1)
    return most, nbytes


def _samples(fields: Mapping[Name, Sequence[Volume]]) -> dict[str, NDArray[Any]]:
    found = {}
    for name, volumes in fields.items():
        for volume in volumes[:: len(volumes) // _COMPARED_ARRAYS + 1]:
            box = [slice(length // 2, min(length // 2 + 8, length)) for length in volume.shape]
            found[f"array {volume.number:,} of {name!r}"] = _read(volume, box)
    return found


def from_patches(channel: Channel, given: Any, size: Any, stride: Any, cache_bytes: int) -> Inputs:
    """Check the arrays, and set up each node's cache of their chunks. Collective."""
    with channel.together(_WHAT) as details:
        fields, patching = checked(given, size, stride)
        cached = {name: _Cached(name, volumes) for name, volumes in fields.items()}
        shapes = xxhash.xxh3_64_hexdigest(patching.shapes.data)
        details.update(size=patching.size, stride=patching.stride, shapes=shapes)
        for name, volumes in fields.items():
            details[f"field {name!r}"] = f"{volumes[0].dtype} {volumes[0].leading}"
            edges = [np.concatenate(each) for each in cached[name].edges.values() if each]
            details[f"the chunks of {name!r}"] = xxhash.xxh32_hexdigest(
                b"".join(each.tobytes() for each in edges)
            )
    names = channel.share(_WHAT, lambda: list(fields))  # in the order of rank 0
    advice = "Give every rank the same arrays in the same order, as sorted() does."
    lazy_arrays.check_same(channel, _WHAT, functools.partial(_samples, fields), advice)
    parts: list[Parts] = []
    for name in names:
        make = functools.partial(
            _Patches, patching=patching, volumes=fields[name], cached=cached[name]
        )
        parts.append(parts_of(name, [Holder(_PATH, make)]))
    largest = cached[max(parts, key=lambda each: each.nbytes).name]
    parts.append(parts_of(ORIGIN, [Holder(_PATH, functools.partial(_Origins, patching=patching))]))
    inputs = inputs_of(channel, _WHAT, parts)
    inputs.parameters = f"patches {patching.size} {patching.stride} of {shapes};"
    inputs.overlap = patching.overlap()
    tilings = Tilings([_neighbourhoods(patching, *each) for each in largest.edges.items()])
    inputs.neighbours = _with_cache(
        channel, patching, tilings, [cached[name] for name in names], cache_bytes
    )
    return inputs


def _with_cache(
    channel: Channel,
    patching: Patching,
    tilings: Tilings,
    fields: Sequence[_Cached],
    cache_bytes: int,
) -> Neighbours:
    """Give the fields their cache, and return how a block shuffle is to go. Collective."""
    block_rows = min(max(each.tile_rows for each in tilings.grids), _BLOCK)
    chunked = [each for each in fields if each.parts is not None]
    if not chunked:
        return Neighbours(tilings, block_rows, LANES, None)
    count, nbytes = _chunks_in_use(patching, chunked)
    lanes = min(max(_BYTES_IN_USE // max(nbytes, 1), _LEAST_LANES), LANES)
    planes = [each.parts for each in chunked if each.parts is not None]
    mapped = map_fields(channel, _WHAT, planes, cache_bytes, lanes * count)
    for each in chunked:
        each.mapped = mapped
    chunks = [sum(len(source.bounds()) - 1 for source in each.sources) for each in planes]
    if mapped.cached_blocks >= max(chunks):
        return Neighbours(tilings, block_rows, lanes, None)
    return Neighbours(tilings, block_rows, lanes, mapped.cached_blocks // count)
