"""Arrays of other libraries, which read their files when they are sliced."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.errors import DataError, MismatchError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.field import Field
from hpcload.store.formats.locks import NETCDF
from hpcload.store.formats.source import Catalog, File, Source, alone
from hpcload.store.grids import dask_slices
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, Name
from hpcload.store.storage import Stamp
from hpcload.store.tiling import edges_of

_COMPARED_VALUES = 4096
_THREAD_SAFE = ("numpy", "zarr", "xarray.backends.zarr", "h5py", "nibabel", "hpcload")


class Holder(File):
    """A `File` for an array of the program. Its path is only a name for messages."""

    format = "arrays of the program"
    indexed = True

    def __init__(self, name: str, make: Callable[[File], Source]) -> None:
        self.path = name
        self.stamp = Stamp(0, 0, 0)
        self._make = make

    def catalog(self) -> Catalog:
        return Catalog([])

    def source(self, name: Name, field: Field) -> Source:
        return self._make(self)


def parts_of(name: Name, holders: Sequence[Holder]) -> Parts:
    """Return a field of some sources."""
    return Parts(name, Field(holders[0].path), holders, alone)


def variable_of(array: Any) -> Any:
    """Return a DataArray without its coordinates, which cost time, and any other array as it is.

    Only the class is asked, since netCDF4 looks an unknown attribute up in its C library.
    """
    if hasattr(type(array), "variable"):
        return array.variable
    return array


def _layers(array: Any) -> Iterator[Any]:
    """Yield what xarray has wrapped round a file's array, from the outside in.

    This is not its public interface. It only guides chunking and locking, and never the values.
    """
    layer = variable_of(array)
    if type(layer).__module__.startswith("xarray"):
        layer = getattr(layer, "_data", layer)
    while layer is not None:
        yield layer
        if not type(layer).__module__.startswith("xarray"):
            return
        layer = getattr(layer, "array", None)


def _selected_edges(key: Any, length: int, chunk: int) -> Indices:
    """Return where a selection along one axis passes from one chunk to another."""
    if isinstance(key, slice) and key.step in (None, 1):
        first_edge = -(key.start or 0) % chunk or chunk
        inner = np.arange(first_edge, length, chunk)
    else:
        if isinstance(key, slice):
            key = (key.start or 0) + key.step * np.arange(length)
        inner = 1 + np.flatnonzero(np.diff(key // chunk))
    return np.concatenate([[0], inner, [length]])


def _xarray_edges(array: Any) -> list[Indices] | None:
    chunks = array.encoding.get("chunks") or array.encoding.get("chunksizes")
    keys = [each.key for each in _layers(array) if hasattr(each, "key")]
    if not chunks or not keys:  # it is contiguous, or in memory
        return None
    if type(keys[0]).__name__ != "VectorizedIndexer" and len(keys[0].tuple) == len(chunks):
        kept = []
        for key, chunk in zip(keys[0].tuple, chunks, strict=True):
            keeps_axis = isinstance(key, slice) or np.ndim(key) > 0
            if keeps_axis:
                kept.append((key, chunk))
        if len(kept) == array.ndim:
            axes = zip(kept, array.shape, strict=True)
            return [_selected_edges(key, length, chunk) for (key, chunk), length in axes]
    preferred = array.encoding.get("preferred_chunks", {})
    steps = [preferred.get(dim) for dim in array.dims]
    pairs = zip(array.shape, steps, strict=True)
    return [edges_of(n, step if isinstance(step, int) else max(n, 1)) for n, step in pairs]


def chunk_edges(array: Any) -> list[Indices] | None:
    """Return where an array's chunks begin and end along each axis, or None if it has none."""
    chunks = getattr(array, "chunks", None)
    if chunks is None and hasattr(array, "encoding"):
        return _xarray_edges(array)
    if chunks is None and hasattr(array, "chunking"):  # netCDF4's
        chunks = array.chunking()
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    edges = []
    for length, sizes in zip(array.shape, chunks, strict=True):
        if np.ndim(sizes):  # dask lists the size of each chunk
            edges.append(np.unique(offsets_of(sizes)))
        else:
            edges.append(edges_of(length, sizes))
    return edges


@functools.cache
def _has_one_hdf5() -> bool:
    """Tell whether h5py and netCDF4 may share one HDF5 library. Their wheels bundle one each."""
    if not hasattr(psutil.Process, "memory_maps"):
        return True
    paths = {each.path for each in psutil.Process().memory_maps()}
    bundled = [path for path in paths if re.search(r"\.libs/libhdf5[-.]", path)]
    return not bundled


@contextlib.contextmanager
def _locked(array: Any) -> Iterator[None]:
    """Keep other threads out of netCDF's C library, and out of an HDF5 that h5py may share."""
    *_, base = _layers(array)
    with contextlib.ExitStack() as locks:
        if "netCDF4" in sys.modules and not type(base).__module__.startswith(_THREAD_SAFE):
            locks.enter_context(NETCDF)
            # Only if need be: xarray takes its own lock before h5py's, which is the other order.
            if "h5py._objects" in sys.modules and _has_one_hdf5():
                locks.enter_context(sys.modules["h5py._objects"].phil)
        yield


def read(array: Any, index: tuple[slice, ...]) -> NDArray[Any]:
    """Return some values, computed on this thread alone. Any thread may call it."""
    with _locked(array):
        part = variable_of(array)[index]
        if hasattr(part, "__dask_graph__") and part.__dask_graph__() is not None:
            if hasattr(part, "dims"):  # xarray's wrapper
                part = part.data
            part = dask_slices.computed(part)
        values = np.asanyarray(part)
    if np.ma.is_masked(values):
        if values.dtype.kind != "f":
            raise DataError(f"it has masked values, and {values.dtype} has no NaN for them.")
        values = np.ma.filled(values, np.nan)
    return np.asarray(values)


def check_same(
    channel: Channel, what: str, samples: Callable[[], dict[str, NDArray[Any]]], advice: str
) -> None:
    """Refuse ranks whose arrays differ in some `samples`, which are by name. Collective."""
    if channel.size == 1:
        return
    with channel.together(what):
        mine = {}
        for name, values in samples().items():
            mine[name] = values.flat[:: values.size // _COMPARED_VALUES | 1]
    first = channel.share(what, lambda: mine)
    with channel.together(what):
        for name, values in mine.items():
            if not _is_close(values, first[name]):
                raise MismatchError(
                    f"{what}: {name} has other values on rank {channel.rank} than on rank 0. "
                    f"{advice}"
                )


def _is_close(values: NDArray[Any], other: NDArray[Any]) -> bool:
    if values.dtype.kind not in "fc":
        return bool(values.tolist() == other.tolist())
    # Computed values, such as cosines, are rounded differently by different processors.
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(values, other, rtol=0, atol=1e-6 * float(scale), equal_nan=True))
