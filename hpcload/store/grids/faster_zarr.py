"""Have tensorstore read the local Zarr arrays under a lazy selection, as `Store.open` does.

It takes a quarter of zarr's time a chunk, and releases the GIL. xarray still does all indexing
and decoding. Its wrappers are no public interface, so whatever is not recognised stays as it is.
The user's own objects are never changed.
"""

import copy
import importlib.util
import os
from typing import Any

import numpy as np

from hpcload.store.formats import registry
from hpcload.store.grids.lazy_arrays import variable_of

_WRAPPER = "xarray.backends.zarr", "ZarrArrayWrapper"


class _Reader:
    """Has the interface of one of zarr's arrays, and reads through tensorstore. Thread-safe."""

    def __init__(self, array: Any, indexed: Any) -> None:
        self._array = array
        self._indexed = indexed
        self._pid = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)

    def __getitem__(self, index: Any) -> Any:
        if self._pid != os.getpid():  # tensorstore aborts a forked process
            return self._array.oindex[index]
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, slice) and part.step not in (None, 1) for part in parts):
            return self._array.oindex[index]
        inside = list(parts)
        for axis, part in enumerate(parts):
            # Unlike NumPy, tensorstore refuses a slice that runs past the end or before its start.
            if isinstance(part, slice):
                start, stop, _ = part.indices(self._array.shape[axis])
                inside[axis] = slice(start, max(start, stop))
        return np.asarray(self._indexed.oindex[tuple(inside)].read().result())

    @property
    def oindex(self) -> "_Reader":
        return self


def _of_zarr(array: Any) -> Any:
    store = getattr(array, "store", None)
    is_local = type(store).__name__ == "LocalStore" and type(store).__module__.startswith("zarr.")
    if not is_local or not type(array).__module__.startswith("zarr."):
        return array
    reader = registry.zarr_reader(str(store.root), array)  # type: ignore[union-attr]
    if reader is None or tuple(reader.shape) != array.shape:
        return array
    return _Reader(array, reader)


def _rewrapped(layer: Any) -> Any:
    """Return a copy of xarray's wrappers round a faster array, or else `layer` itself."""
    kind = type(layer)
    if not kind.__module__.startswith("xarray."):
        return layer
    if (kind.__module__, kind.__name__) == _WRAPPER:
        name = "_array"
        inner = getattr(layer, name, None)
        replaced = _of_zarr(inner)
    else:
        name = "array"
        inner = getattr(layer, name, None)
        replaced = _rewrapped(inner)
    if replaced is inner:
        return layer
    layer = copy.copy(layer)
    setattr(layer, name, replaced)
    return layer


def _of_dask(array: Any) -> Any:
    graph = array.__dask_graph__()
    if not hasattr(graph, "layers"):
        return array
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if name.startswith("original-") and name in layer:
            layers[name] = {name: _rewrapped(layer[name])}
    graph = type(graph)(layers, graph.dependencies)
    return type(array)(graph, array.name, array.chunks, meta=array._meta)  # noqa: SLF001


def faster(array: Any) -> Any:
    """Return an equal xarray Variable or zarr array that reads by tensorstore, or else `array`."""
    if importlib.util.find_spec("tensorstore") is None:
        return array
    variable = variable_of(array)
    if not type(variable).__module__.startswith("xarray."):
        return _of_zarr(array)
    data = getattr(variable, "_data", None)
    replaced = _of_dask(data) if type(data).__module__ == "dask.array.core" else _rewrapped(data)
    if replaced is data:
        return array
    variable = variable.copy(deep=False)
    variable._data = replaced  # noqa: SLF001
    return variable
