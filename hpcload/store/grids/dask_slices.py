"""Compute a small slice of a dask array, on this thread, in a time that fits the slice.

dask's own culling goes through every key of the graph, and so takes longer than reading.
"""

import collections
from typing import Any

_FEW_TASKS = 16


class _Keys:
    """The keys of a graph in layers, which are never listed."""

    def __init__(self, layers: dict[str, Any], blockwise: type) -> None:
        self._layers = layers
        self._blockwise = blockwise

    def layer_of(self, key: Any) -> str | None:
        """Return the name of a key's layer, which is nearly always the key's own."""
        name = key[0] if isinstance(key, tuple) and key else key
        if not isinstance(name, str):
            return None
        own = self._layers.get(name)
        if isinstance(own, self._blockwise):
            if isinstance(key, tuple):
                return name
            return None
        if own is not None and key in own:
            return name
        for other, layer in self._layers.items():
            if not isinstance(layer, self._blockwise) and key in layer:
                return other
        return None

    def __contains__(self, key: Any) -> bool:
        return self.layer_of(key) is not None


def _needed(array: Any) -> dict[Any, Any] | None:
    """Return the tasks that an array's chunks need, or None if its graph is of an unknown form."""
    from dask.blockwise import Blockwise
    from dask.core import flatten, keys_in_tasks

    layers = getattr(array.__dask_graph__(), "layers", None)
    if layers is None:
        return None
    keys: Any = _Keys(layers, Blockwise)
    tasks: dict[Any, Any] = {}
    wanted = set(flatten(array.__dask_keys__()))
    while wanted:
        by_layer = collections.defaultdict(set)
        for key in wanted:
            by_layer[keys.layer_of(key)].add(key)
        if None in by_layer:
            return None
        found = {}
        for name, some in by_layer.items():
            layer = layers[name]
            if isinstance(layer, Blockwise):
                layer = layer.cull(some, keys)[0]
            found.update({key: layer[key] for key in some})
        tasks.update(found)
        wanted = {key for key in keys_in_tasks(keys, found.values()) if key not in tasks}
    return tasks


def computed(array: Any) -> Any:
    """Return the values of a dask array."""
    tasks = _needed(array)
    if tasks is None:
        return array.compute(scheduler="synchronous")
    array = type(array)(tasks, array.name, array.chunks, meta=array._meta)  # noqa: SLF001
    # Optimising lets a slice of one large chunk be read alone. For many it only costs time.
    return array.compute(scheduler="synchronous", optimize_graph=len(tasks) <= _FEW_TASKS)
