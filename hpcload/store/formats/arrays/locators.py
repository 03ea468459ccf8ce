"""Where the slabs of an array lie within one file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcload.store.schema import Indices
from hpcload.store.storage import Extent, Version


class Plain(NamedTuple):
    """An array in C order from byte `offset` on.

    If `record` is not 0, that is the stride of its first axis, as for NetCDF's record variables.
    """

    version: Version
    offset: int
    shape: tuple[int, ...]
    itemsize: int
    record: int = 0

    def extents(self, index: tuple[slice, ...]) -> list[Extent]:
        """Return the runs of a slab, in order."""
        shape = (*self.shape, 1)
        strides = [self.itemsize * math.prod(shape[k + 1 :]) for k in range(len(shape))]
        depth = max(len(index), 1)
        if self.record:
            strides[0] = self.record
            depth = max(depth, 2)
        padded = (*index, *[slice(None)] * (depth - len(index)))
        *outer, inner = (range(size)[part] for size, part in zip(shape, padded, strict=False))
        starts = np.array([self.offset + inner.start * strides[depth - 1]])
        for places, stride in zip(outer, strides, strict=False):
            starts = np.add.outer(starts, stride * np.array(places, np.int64)).ravel()
        length = len(inner) * strides[depth - 1]
        return [Extent(self.version, start, start + length) for start in starts.tolist()]


class Tiled:
    """Chunks that are `step` rows long. Each is given as its first row, its place and its size."""

    def __init__(self, version: Version, step: int, chunks: Sequence[tuple[int, int, int]]) -> None:
        self._version = version
        self._step = step
        table: Indices = np.array(sorted(chunks), np.int64).reshape(-1, 3)
        self._firsts = np.ascontiguousarray(table[:, 0])
        self._spans = np.ascontiguousarray(table[:, 1:])

    def extents(self, index: tuple[slice, ...]) -> list[Extent]:
        """Return the chunks that hold some rows, which the last part of the index names."""
        spans = self._spans
        if index:
            low = self._firsts.searchsorted(index[-1].start - self._step, "right")
            spans = spans[low : self._firsts.searchsorted(index[-1].stop)]
        return [Extent(self._version, start, start + size) for start, size in spans.tolist()]
