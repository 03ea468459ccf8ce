"""The chunks of a Zarr array as files or objects, and how tensorstore decodes supplied ones."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.storage import Extent


class ChunkFiles(NamedTuple):
    """An array's folder has a file for each box of `sizes`: a chunk, or a shard of several."""

    folder: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    metadata: Any  # zarr's
    is_sharded: bool

    @classmethod
    def of(cls, store: str, node: Any) -> "ChunkFiles":
        """Describe one of zarr's arrays."""
        folder = storage.join(store, node.path).rstrip("/")
        return cls(folder, node.shape, node.shards or node.chunks, node.metadata, bool(node.shards))

    def _spans(self, index: tuple[slice, ...]) -> list[range]:
        spans = []
        for length, size, part in itertools.zip_longest(self.shape, self.sizes, index):
            start, stop, _ = (part or slice(None)).indices(length)
            spans.append(range(start // size, -(-stop // size)))
        return spans

    def names(self, index: tuple[slice, ...]) -> Iterator[str]:
        """Yield the files of a slab, whether or not they have been written."""
        for place in itertools.product(*self._spans(index)):
            yield self.metadata.encode_chunk_key(place)

    def pin(self, names: Iterable[str] | None = None) -> None:
        """Note which chunks there are and their versions, if they are objects."""
        count = math.prod(map(len, self._spans(())))
        storage.pin_tree(self.folder, count, names or self.names(()))

    def written(self, index: tuple[slice, ...]) -> dict[str, Extent]:
        """Return those files of a slab that exist."""
        found = {}
        for name in self.names(index):
            with contextlib.suppress(FileNotFoundError):
                found[name] = storage.whole(f"{self.folder}/{name}")
        return found

    def extents(self, index: tuple[slice, ...]) -> list[Extent]:
        """Return a slab's chunks. Where they lie within a shard, only its index could tell."""
        return [] if self.is_sharded else list(self.written(index).values())


class SuppliedArray:
    """Has tensorstore decode chunks that we fetch. For one thread at a time."""

    def __init__(self, files: ChunkFiles, driver: str, mark: str, context: Any) -> None:
        tensorstore = require("tensorstore", "zarr")
        self._files = files
        own = tensorstore.Context({"memory_key_value_store": {}}, context)
        self._memory = tensorstore.KvStore.open("memory://", context=own).result()
        with storage.open_ranges(f"{files.folder}/{mark}") as file:
            self._memory[mark] = file.read()
        spec = {"driver": driver, "kvstore": "memory://"}
        self._array = tensorstore.open(spec, read=True, context=own).result()

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        written = self._files.written(index)
        supply = storage.mount().supply
        supply.expect_lacking(written.values())
        try:
            for name, extent in written.items():
                self._memory[name] = bytes(supply.read(extent))
            return np.asarray(self._array[index].read().result())
        finally:
            for name in written:
                del self._memory[name]
