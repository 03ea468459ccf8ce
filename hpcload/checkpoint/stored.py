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


class SafetensorsFile:
    """Reads with plain file reads. The library maps the whole file, which counts as memory."""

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
    part: SafetensorsFile
    key: str


class Stage(Protocol):
    """Shared memory through which one rank of a node reads a block for all.

    `Stored` calls it on the program's thread, for the same blocks in the same order on all ranks.
    """

    def read_block(
        self, name: str, nbytes: int, read: Callable[[Bytes], None]
    ) -> tuple[Bytes, bool]:
        """Return the block, and whether this rank has filled it, by calling `read`. Collective."""


class Stored(Lazy):
    """An array of a checkpoint. With a `stage`, reading all of it is collective."""

    stage: Stage | None = None
    in_pieces = False  # whether it was saved as a sharded array
    device = "cpu"  # the type of device that it was saved from

    def __init__(self, name: str, kind: str, dtype: str, shape: Shape, sources: list[Source]):
        super().__init__(kind, dtype, shape)
        self.name = name
        self.sources = sources
        self._stored_dtype = dtype
        self.conversions: list[Callable[[Any], Any]] = []  # applied in order by `whole`

    def alone(self) -> Self:
        """Return the same array, for a rank to read without the others."""
        twin = copy.copy(self)
        twin.stage = None
        return twin

    def read(self, offset: Shape, out: Any) -> None:
        self._copy(Box(offset, tuple(out.shape)), out, None)

    def fill(self, out: Any) -> None:
        """Put all values into `out`."""
        self._copy(Box((0,) * len(self.shape), self.shape), out, self.stage)

    def whole(self) -> Any:
        array = kind_named(self.kind).empty(self.shape, self._stored_dtype)
        self.fill(array)
        for convert in self.conversions:
            array = convert(array)
        return array

    def _copy(self, wanted: Box, out: Any, stage: Stage | None) -> None:
        sources = [source for source in self.sources if source.box.overlap(wanted)]
        shared = mutable_kind(out).once_a_node(out)
        itemsize = out.itemsize
        for box in wanted.cut(wanted, BLOCK_BYTES // itemsize):
            read = functools.partial(_read, sources, box)
            view = out[box.slices(wanted.offset)]
            if stage:
                block, mine = stage.read_block(self.name, view.nbytes, read)
            else:
                block = np.empty(view.nbytes, np.uint8)
                mine = True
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
        if not common:
            continue
        for each in common.cut(whole, BLOCK_BYTES // itemsize):
            span = each.span(whole)
            target = elements[each.slices(box.offset)]
            if target.flags.c_contiguous and len(span) == target.size:
                part.read(key, span.start * itemsize, target.reshape(-1).view(np.uint8))
                continue
            # Read the span that covers the box, and pick the box out of that.
            scratch = np.empty(len(span), target.dtype)
            part.read(key, span.start * itemsize, scratch.view(np.uint8))
            target[...] = np.ndarray(each.shape, target.dtype, scratch, strides=strides)
