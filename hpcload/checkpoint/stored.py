"""Read a checkpoint's arrays in blocks, straight to where they belong."""

import copy
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hpcload.errors import CheckpointError
from hpcload.trees.arrays import Bytes, empty_like, kind_named, mutable_kind, restore
from hpcload.trees.pieces import Box, Lazy, Shape

BLOCK_BYTES = 1 << 22
DTYPES = {"BOOL": "bool", "C64": "complex64", "BF16": "bfloat16"}  # by safetensors' names
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
DTYPES |= {
    f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint", "float") for n in (8, 16, 32, 64)
}


class Part:
    """A safetensors file. That library reads through a map of it all, which counts as memory."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        with self._path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return 8 + length, json.loads(file.read(length))

    def __getitem__(self, key: str) -> Any:
        return self._header[1][key]

    def read(self, key: str, start: int, out: Bytes) -> None:
        """Fill `out` with an array's bytes from `start` on."""
        with self._path.open("rb") as file:
            file.seek(self._header[0] + self[key]["data_offsets"][0] + start)
            if file.readinto(out.data) != out.nbytes:
                raise CheckpointError(f"{self._path} was truncated while it was being read.")


class Source(NamedTuple):
    """Where a box of an array is stored."""

    box: Box
    part: Part
    key: str


class Stage(Protocol):
    """Memory through which the ranks of a node take the same block, and one of them reads it."""

    def pass_on(self, name: str, nbytes: int, read: Callable[[Bytes], None]) -> tuple[Bytes, bool]:
        """Return the block, and whether this rank has read it. Collective."""


class Stored(Lazy):
    """An array of a checkpoint. With a `stage`, reading all of it is collective."""

    stage: Stage | None = None
    in_pieces = False  # as it was saved
    device = "cpu"  # the type of that on which it was saved

    def __init__(self, name: str, kind: str, dtype: str, shape: Shape, sources: list[Source]):
        super().__init__(kind, dtype, shape)
        self.name, self.sources, self._stored_dtype = name, sources, dtype
        self.then: list[Callable[[Any], Any]] = []  # make it the array that was saved

    def alone(self) -> Self:
        """Return the same array, for a rank to read without the others."""
        (twin := copy.copy(self)).stage = None
        return twin

    def read(self, offset: Shape, out: Any) -> None:
        self._copy(Box(offset, tuple(out.shape)), out, None)

    def fill(self, out: Any) -> None:
        """Put all values into `out`."""
        self._copy(Box((0,) * len(self.shape), self.shape), out, self.stage)

    def whole(self) -> Any:
        self.fill(array := kind_named(self.kind).empty(self.shape, self._stored_dtype))
        return functools.reduce(lambda array, convert: convert(array), self.then, array)

    def _copy(self, wanted: Box, out: Any, stage: Stage | None) -> None:
        sources = [source for source in self.sources if source.box.overlap(wanted)]
        shared, itemsize = mutable_kind(out).once_a_node(out), out.itemsize
        for box in wanted.cut(wanted, BLOCK_BYTES // itemsize):
            read, view = functools.partial(_read, sources, box), out[box.slices(wanted.offset)]
            if stage:
                block, mine = stage.pass_on(self.name, view.nbytes, read)
            else:
                block, mine = np.empty(view.nbytes, np.uint8), True
                read(block)
            if mine or not shared:
                restore(view, empty_like(view, block))


def _read(sources: list[Source], box: Box, block: Bytes) -> None:
    """Fill `block` with the bytes of `box`, in C order."""
    itemsize = len(block) // math.prod(box.shape)
    elements = block.view(f"V{itemsize}").reshape(box.shape)
    for whole, part, key in sources:
        strides = [itemsize * math.prod(whole.shape[k + 1 :]) for k in range(len(whole.shape))]
        common = whole.overlap(box)
        for each in common.cut(whole, BLOCK_BYTES // itemsize) if common else ():
            span, into = each.span(whole), elements[each.slices(box.offset)]
            direct = into.flags.c_contiguous and len(span) == into.size
            landing = into.reshape(-1) if direct else np.empty(len(span), into.dtype)
            part.read(key, span.start * itemsize, landing.view(np.uint8))
            if not direct:
                into[...] = np.ndarray(each.shape, into.dtype, landing, strides=strides)
