"""Documents of any length, packed into rows of one length.

The documents, each with its separator, make one stream. A row is some pieces of that stream.
"""

import abc
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, choice, integer
from hpcload.kernels.gather import copy_spans
from hpcload.kernels.packing import best_fit, fill_rows, find_pieces, number_pieces
from hpcload.store.per_node import once_a_node
from hpcload.store.ragged import holds, offsets_of, spread
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, raw
from hpcload.store.views.subset import Subset
from hpcload.store.views.view import View

_NUMBERS = "positions", "segments"
_LONGEST = 1 << 24  # tokens a row
# Best-fit packs this many rows' worth of documents at a time, and leaves part of a row unused in
# each such run. Stored loader states depend on it.
_RUN_ROWS = 1024


class Packing(NamedTuple):
    """The arguments of `Store.packed`."""

    name: Name
    length: int
    method: str
    overlap: int
    separator: Any
    pad: Any

    def checked(self, parent: Rows) -> "Packing":
        """Return them as plain values, or refuse them."""
        parent.check_unmixed()
        name = choice("The field to pack", self.name, parent.schema)
        info, length = parent.schema[name], integer("length", self.length, 1, _LONGEST)
        method = choice("method", self.method, ("best-fit", "concat"))
        overlap = integer("overlap", self.overlap, 0, length - 1)
        if name in _NUMBERS:
            raise ArgumentError(f"packed adds the field {name!r}. Give the tokens another name.")
        if info.dtype.kind not in "biuf":
            raise ArgumentError(f"Tokens are numbers, but {name!r} is {info}.")
        if overlap and method != "concat":
            raise ArgumentError(f'overlap={overlap} is for method="concat", not "{method}".')
        if _is_flat(info) and (method != "concat" or self.separator is not None):
            raise ArgumentError(
                f'{name!r} has one token a row and no documents, so it takes method="concat" and '
                "no separator. Field(offsets=) cuts a flat file into documents."
            )
        if _is_flat(info) and isinstance(parent, Subset) and parent.shuffled:
            raise ArgumentError(
                f"{name!r} has one token a row, so a random split has shuffled the tokens. Pack "
                "and then split, or take stretches with subset(slice(start, stop))."
            )
        separator = None if self.separator is None else _token("separator", self.separator, info)
        return Packing(name, length, method, overlap, separator, _token("pad", self.pad, info))


def _is_flat(info: FieldInfo) -> bool:
    return not info.ragged and not info.shape


def _token(what: str, value: Any, info: FieldInfo) -> Any:
    if not isinstance(value, numbers.Real) or not holds(info.dtype, value):
        raise ArgumentError(f"{what} must be a number that {info.dtype} holds, not {value!r}.")
    return info.dtype.type(value).item()


class _Pieces(NamedTuple):
    firsts: Indices  # each row's first piece, and the end of the last
    documents: Indices
    starts: Indices  # in the stream
    lengths: Indices


class Packed(View):
    """Document k is `offsets[k]` to `offsets[k + 1]` of the stream."""

    def __init__(self, parent: Rows, packing: Packing, offsets: Indices) -> None:
        super().__init__(parent)
        self._packing, self._offsets, info = packing, offsets, parent.schema[packing.name]
        shape = (packing.length, *(info.shape if info.ragged else info.shape[1:]))
        self.schema = {packing.name: info._replace(shape=shape, ragged=False)}
        self.schema |= dict.fromkeys(_NUMBERS, FieldInfo(np.dtype(np.int32), shape[:1]))
        marks = np.empty((2, math.prod(shape[1:])), info.dtype)
        marks[0], marks[1] = packing.pad, 0 if packing.separator is None else packing.separator
        self._marks = marks.view(np.uint8)
        self.parameters += f"packed{tuple(packing)} of {xxhash.xxh3_64_hexdigest(offsets.data)};"

    def __repr__(self) -> str:
        return f"{self._packing} of {self._parent!r}"

    def _follow_chunks(self, least: int) -> None:
        """Make a block the rows that a chunk of the parent gives, and `least` at least."""
        if (chunk := self._parent.block_rows) > 1 and len(self):
            rows = max(chunk * len(self) // len(self._parent), least)
            self._set_block(rows, rows * len(self._parent) // len(self) + chunk)

    def places(self, indices: Indices) -> Indices:
        return indices  # a block is counted in our rows

    def _documents(self, places: Indices) -> Indices:
        return self._offsets.searchsorted(places, "right") - 1

    @abc.abstractmethod
    def _pieces(self, indices: Indices) -> _Pieces: ...

    def _fill(
        self, out: NDArray[np.uint8], pieces: _Pieces, values: NDArray[Any], stored: Indices
    ) -> None:
        """Write `stored` of the `values` for each piece, and the separators and the padding."""
        layout = pieces.firsts, pieces.lengths, stored, self._marks, self._packing.length
        fill_rows(out, raw(values), *layout)

    def _read(self, out: NDArray[np.uint8], pieces: _Pieces, counted: bool) -> None:
        parent, name, (firsts, documents, starts, stored) = self._parent, self._packing.name, pieces
        if self._packing.separator is not None:
            stored = stored - (starts + stored == self._offsets[documents + 1])
        starts = starts - self._offsets[documents]
        if not parent.schema[name].ragged or (arrays := parent.arrays()) is None:
            self._fill(out, pieces, parent.spans(name, documents, starts, stored, counted), stored)
            return
        # This node has the tokens, so they go straight to their places, over the marks.
        (table, heap), width, ends = arrays[name], self._marks.shape[1], offsets_of(pieces.lengths)
        padding = np.arange(len(firsts) - 1) * self._packing.length - ends[firsts[:-1]]
        places = ends[:-1] + padding.repeat(firsts[1:] - firsts[:-1])
        self._fill(out, pieces, heap, np.zeros_like(stored))
        starts = table[parent.places(documents), 0] + starts * width
        copy_spans(heap, starts, out, places * width, stored * width)
        parent.take(documents, counted, [])  # only counts them

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        packing, pieces = self._packing, self._pieces(indices)
        numbered = number_pieces(pieces.firsts, pieces.lengths, packing.length)
        batch: dict[Name, Values] = dict(zip(_NUMBERS, numbered, strict=True))
        if names is None or packing.name in names:
            rows = batch[packing.name] = self.schema[packing.name].empty(len(indices))
            self._read(raw(rows), pieces, counted)
        return {name: batch[name] for name in (self.schema if names is None else names)}


class _BestFit(Packed):
    """Row k has the pieces `firsts[k]` to `firsts[k + 1]` of those that begin at `starts`."""

    def __init__(
        self, parent: Rows, packing: Packing, offsets: Indices, starts: Indices, firsts: Indices
    ) -> None:
        super().__init__(parent, packing, offsets)
        self._starts, self._firsts = starts, firsts
        self._follow_chunks(_RUN_ROWS)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def select(self, indices: Indices) -> Indices:
        return self._documents(self._starts[self._firsts[indices]])

    def _pieces(self, indices: Indices) -> _Pieces:
        plan = self._firsts, self._starts, self._offsets, self._packing.length
        return _Pieces(*find_pieces(indices, *plan))


class _Concatenated(Packed):
    """The stream, cut at even steps."""

    def __init__(self, parent: Rows, packing: Packing, offsets: Indices) -> None:
        super().__init__(parent, packing, offsets)
        self._step, self._total = packing.length - packing.overlap, int(offsets[-1])
        self._follow_chunks(1)

    def __len__(self) -> int:
        return max(-(-(self._total - self._packing.overlap) // self._step), min(self._total, 1))

    def select(self, indices: Indices) -> Indices:
        return self._documents(indices * self._step)

    def _pieces(self, indices: Indices) -> _Pieces:
        begins, offsets = indices * self._step, self._offsets
        ends = np.minimum(begins + self._packing.length, self._total)
        first = self._documents(begins)
        counts = self._documents(ends - 1) + 1 - first
        documents = spread(first, counts)
        starts = np.maximum(offsets[documents], begins.repeat(counts))
        lengths = np.minimum(offsets[documents + 1], ends.repeat(counts)) - starts
        kept = np.flatnonzero(lengths)  # an empty document is no piece
        firsts = kept.searchsorted(offsets_of(counts))
        return _Pieces(firsts, documents[kept], starts[kept], lengths[kept])


class _Flat(_Concatenated):
    """The parent's rows are the tokens of a single document."""

    def select(self, indices: Indices) -> Indices:
        return indices * self._step

    def _read(self, out: NDArray[np.uint8], pieces: _Pieces, counted: bool) -> None:
        name, tokens = self._packing.name, spread(pieces.starts, pieces.lengths)
        values: Any = self._parent.take(tokens, counted, [name])[name]
        self._fill(out, pieces, values, pieces.lengths)


def pack(channel: Channel, parent: Rows, packing: Packing) -> Packed:
    """Plan a packing from the documents' lengths. Collective."""
    what = "store.packed"
    with channel.together(what) as details:
        packing = packing.checked(parent)
        details.update(packing._asdict(), data=parent)
    if _is_flat(info := parent.schema[packing.name]):
        return _Flat(parent, packing, np.array([0, len(parent)]))

    def plan() -> list[Indices]:
        lengths = (
            parent.lengths(packing.name) if info.ragged else np.full(len(parent), info.shape[0])
        )
        offsets = offsets_of(lengths + (packing.separator is not None))
        if packing.method == "concat":
            return [offsets]
        return [offsets, *best_fit(offsets, packing.length, _RUN_ROWS * packing.length)]

    kind = _Concatenated if packing.method == "concat" else _BestFit
    return kind(parent, packing, *once_a_node(channel, what, plan))
