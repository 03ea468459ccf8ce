"""Documents of any length, packed into rows of one length.

The documents, each with its separator, make one stream. A row is some pieces of that stream.
"""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.kernels.packing import best_fit, cut_pieces, fill_rows, find_pieces, number_pieces
from hpcload.store.per_node import once_a_node
from hpcload.store.ragged import offsets_of, spread
from hpcload.store.rows import Overlap, Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, raw
from hpcload.store.views.overlaps import connected
from hpcload.store.views.packed_arguments import (
    NUMBERING,
    Packing,
    checked_packing,
    is_scalar,
)
from hpcload.store.views.packed_scan import scan_offsets
from hpcload.store.views.view import View

# Best-fit packs this many rows' worth of documents at a time, and leaves part of a row unused in
# each such run. Stored loader states depend on it.
_RUN_ROWS = 1024


class _Pieces(NamedTuple):
    """The pieces of documents that make up some rows."""

    firsts: Indices  # each row's first piece, and the end of the last
    documents: Indices
    starts: Indices  # in the stream
    lengths: Indices


class _Tokens(NamedTuple):
    """The values of one field in some pieces."""

    values: NDArray[Any]
    stored: Indices  # how many of them each piece has, which is all but a separator
    sources: Indices | None = None  # each piece's first byte, unless they lie end to end


class Packed(View):
    """The base of packed views. Document k is `offsets[k]` to `offsets[k + 1]` of the stream."""

    def __init__(self, parent: Rows, packing: Packing, offsets: Indices) -> None:
        super().__init__(parent)
        self._packing = packing
        self._offsets = offsets
        self._fields = {field.name: field for field in packing.fields}
        self._marks: dict[Name, NDArray[np.uint8]] = {}  # the bytes of the pad and the separator
        schema = {}
        for name, field in self._fields.items():
            info = parent.schema[name]
            token_shape = info.shape if info.ragged else info.shape[1:]
            schema[name] = info._replace(shape=(packing.length, *token_shape), ragged=False)
            marks = np.zeros((2, math.prod(token_shape)), info.dtype)
            marks[0] = field.pad
            if field.separator is not None:
                marks[1] = field.separator
            self._marks[name] = marks.view(np.uint8)
        numbers = FieldInfo(np.dtype(np.int32), (packing.length,))
        self.schema = schema | dict.fromkeys(NUMBERING, numbers)
        self.parameters += f"packed{packing.key()} of {xxhash.xxh3_64_hexdigest(offsets.data)};"

    def __repr__(self) -> str:
        return f"packed{self._packing.key()} of {self._parent!r}"

    def _follow_chunks(self, least: int) -> None:
        """Make a block the rows that one chunk of the parent fills, and at least `least` rows."""
        chunk = self._parent.block_rows
        if chunk > 1 and len(self):
            rows = max(chunk * len(self) // len(self._parent), least)
            self._set_block(rows, rows * len(self._parent) // len(self) + chunk)

    def places(self, indices: Indices) -> Indices:
        return indices  # a block is counted in our rows

    def _documents(self, places: Indices) -> Indices:
        """Return the document at each place of the stream."""
        return self._offsets.searchsorted(places, "right") - 1

    @abc.abstractmethod
    def _pieces(self, indices: Indices) -> _Pieces:
        """Return the pieces of some rows. Any thread may call it."""

    def _read(self, name: Name, pieces: _Pieces, counted: bool) -> _Tokens:
        """Return the pieces' values in a field."""
        parent = self._parent
        documents = pieces.documents
        if self._fields[name].repeated:
            values: Any = parent.take(documents, counted, [name])[name]
            return _Tokens(values.repeat(pieces.lengths), pieces.lengths)
        separated = self._packing.is_separated
        starts, stored = cut_pieces(self._offsets, *pieces[1:], separated)
        arrays = parent.arrays() if parent.schema[name].ragged else None
        if arrays is None:
            return _Tokens(parent.spans(name, documents, starts, stored, counted), stored)
        # The tokens are in this node's memory, so `fill_rows` can copy straight from there.
        table, heap = arrays[name]
        sources = table[parent.places(documents), 0] + starts * self._marks[name].shape[1]
        parent.take(documents, counted, [])  # only counts them
        return _Tokens(heap, stored, sources)

    def _expect(self, name: Name, pieces: _Pieces) -> int:
        """Prefetch what `_read` will read."""
        if self._fields[name].repeated:
            return self._parent.expect(pieces.documents, [name])
        starts, stored = cut_pieces(self._offsets, *pieces[1:], self._packing.is_separated)
        return self._parent.expect_spans(name, pieces.documents, starts, stored)

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        pieces = self._pieces(indices)
        wanted = [name for name in self._fields if names is None or name in names]
        return sum(self._expect(name, pieces) for name in wanted)

    def take_into(
        self, out: Mapping[Name, NDArray[Any]], places: Indices, indices: Indices, counted: bool
    ) -> None:
        pieces = self._pieces(indices)
        for name, rows in out.items():
            if name in NUMBERING:
                number_pieces(rows, places, pieces.firsts, pieces.lengths, name == "segments")
                continue
            values, stored, sources = self._read(name, pieces, counted)
            layout = pieces.firsts, pieces.lengths, stored, self._marks[name], self._packing.length
            fill_rows(raw(rows), places, raw(values), sources, *layout)
            counted = False  # a piece counts once, however many fields it has

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        if names is None:
            names = list(self.schema)
        out = {name: self.schema[name].empty(len(indices)) for name in names}
        self.take_into(out, np.arange(len(indices)), indices, counted)
        return dict(out)


class _BestFit(Packed):
    """Row k has the pieces `firsts[k]` to `firsts[k + 1]` of those that begin at `starts`."""

    def __init__(
        self, parent: Rows, packing: Packing, offsets: Indices, starts: Indices, firsts: Indices
    ) -> None:
        super().__init__(parent, packing, offsets)
        self._starts = starts
        self._firsts = firsts
        self._follow_chunks(_RUN_ROWS)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def select(self, indices: Indices) -> Indices:
        return self._documents(self._starts[self._firsts[indices]])

    def _pieces(self, indices: Indices) -> _Pieces:
        length = self._packing.length
        return _Pieces(*find_pieces(indices, self._firsts, self._starts, self._offsets, length))


class _Concatenated(Packed):
    """The stream, cut at even steps."""

    def __init__(self, parent: Rows, packing: Packing, offsets: Indices) -> None:
        super().__init__(parent, packing, offsets)
        self._step = packing.length - packing.overlap
        self._total = int(offsets[-1])
        self._follow_chunks(1)

    def __len__(self) -> int:
        if not self._total:
            return 0
        return max(-(-(self._total - self._packing.overlap) // self._step), 1)

    def overlap(self) -> Overlap | None:
        if self._packing.overlap <= 1:  # one row's last target is only an input of the next
            return None
        reach = (self._packing.length - 1) // self._step
        return Overlap("the packed rows overlap", lambda rows: connected(rows, reach))

    def select(self, indices: Indices) -> Indices:
        return self._documents(indices * self._step)

    def _pieces(self, indices: Indices) -> _Pieces:
        offsets = self._offsets
        begins = indices * self._step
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

    def _read(self, name: Name, pieces: _Pieces, counted: bool) -> _Tokens:
        tokens = spread(pieces.starts, pieces.lengths)
        values: Any = self._parent.take(tokens, counted, [name])[name]
        return _Tokens(values, pieces.lengths)

    def _expect(self, name: Name, pieces: _Pieces) -> int:
        return self._parent.expect_runs(name, pieces.starts, pieces.lengths)


def pack(channel: Channel, parent: Rows, *arguments: Any) -> Packed:
    """Plan a packing from the documents' lengths, given `Store.packed`'s arguments. Collective."""
    what = "store.packed"
    with channel.together(what) as details:
        packing = checked_packing(parent, *arguments)
        details.update(length=packing.length, method=packing.method, overlap=packing.overlap)
        details.update(fields=repr(packing.fields), data=parent)
        count = len(parent)
    if is_scalar(parent.schema[packing.tokens.name]):
        return _Flat(parent, packing, np.array([0, count]))
    offsets = scan_offsets(channel, what, parent, packing)
    if packing.method == "concat":
        return _Concatenated(parent, packing, offsets)
    run_tokens = _RUN_ROWS * packing.length
    starts, firsts = once_a_node(
        channel, what, lambda: best_fit(offsets, packing.length, run_tokens)
    )
    return _BestFit(parent, packing, offsets, starts, firsts)
