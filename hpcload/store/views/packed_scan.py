"""Find the documents' lengths for `Store.packed`, with the work divided among the ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.comm.shared import allocate
from hpcload.errors import DataError
from hpcload.store.rows import Rows
from hpcload.store.schema import PIECE_ROWS, Indices, Name, cuts
from hpcload.store.views.packed_arguments import PackedField, Packing

_SAMPLES_A_RANK = 256  # storage positions that are sampled, to divide a view evenly
_SUMMED_AT_ONCE = 1 << 22  # lengths

Fault = tuple[int, str]  # a document, and what is wrong with it


def scan_offsets(channel: Channel, what: str, parent: Rows, packing: Packing) -> Indices:
    """Return where each document begins in the stream, and the end, held once a node. Collective.

    The first document that cannot be packed raises DataError on every rank.
    """
    offsets = allocate(channel, 8 * (len(parent) + 1), what).view(np.int64)
    faults: list[Fault] = []
    with channel.together(what):
        for documents in _share(parent, channel.topology.rank, channel.topology.size):
            lengths = _lengths(parent, packing.tokens.name, documents)
            offsets[1:][documents] = lengths + packing.is_separated
            for field in packing.fields[1:]:
                if field.reserves_pad:
                    faults += _taken_pad(parent, field, documents)
                elif not field.repeated:
                    faults += _other_length(parent, packing, field, documents, lengths)
    first = channel.merge(what, sorted(faults)[:1], lambda a, b: sorted(a + b)[:1])
    with channel.together(what):
        if first:
            raise DataError(first[0][1])
    if channel.topology.num_nodes > 1:
        _sum_over_nodes(channel, offsets)
    if channel.topology.local_rank == 0:
        np.cumsum(offsets, out=offsets)
    channel.agree(what)
    return offsets


def _share(parent: Rows, rank: int, ranks: int) -> Iterator[Indices]:
    """Yield a rank's documents, in pieces and in storage order, so that a chunk is read once."""
    count = len(parent)
    if parent.whole or parent.block_rows == 1:
        for start, stop in cuts(count * rank // ranks, count * (rank + 1) // ranks, PIECE_ROWS):
            yield np.arange(start, stop)
    elif count:
        documents = _neighbours(parent, rank, ranks)
        for start, stop in cuts(0, len(documents), PIECE_ROWS):
            yield documents[start:stop]


def _neighbours(parent: Rows, rank: int, ranks: int) -> Indices:
    """Return the rows of a view that lie in a rank's range of the stored rows, in that order."""
    count = len(parent)
    sampled = np.linspace(0, count - 1, _SAMPLES_A_RANK * ranks).astype(np.int64)
    inner = np.sort(parent.places(sampled))[_SAMPLES_A_RANK::_SAMPLES_A_RANK]
    bounds = [0, *inner.tolist(), np.iinfo(np.int64).max]
    found = []
    for start, stop in cuts(0, count, PIECE_ROWS):
        places = parent.places(np.arange(start, stop))
        found.append(start + np.flatnonzero((bounds[rank] <= places) & (places < bounds[rank + 1])))
    documents = np.concatenate(found)
    return documents[parent.places(documents).argsort(kind="stable")]


def _lengths(parent: Rows, name: Name, documents: Indices) -> Indices:
    info = parent.schema[name]
    if info.ragged:
        return parent.lengths(name, documents)
    return np.full(len(documents), info.shape[0])


def _other_length(
    parent: Rows, packing: Packing, field: PackedField, documents: Indices, lengths: Indices
) -> list[Fault]:
    """Return the first of the documents in which a field is not as long as the tokens, if any."""
    theirs = _lengths(parent, field.name, documents)
    wrong = np.flatnonzero(theirs != lengths)
    if not len(wrong):
        return []
    at = wrong[documents[wrong].argmin()]
    text = (
        f"document {documents[at]:,} has {lengths[at]:,} values in {packing.tokens.name!r} but "
        f"{theirs[at]:,} in {field.name!r}. A packed field needs one value a token, or a single "
        "number a document. Field(categories=True) makes a number of a text."
    )
    return [(int(documents[at]), text)]


def _taken_pad(parent: Rows, field: PackedField, documents: Indices) -> list[Fault]:
    """Return the first of the documents whose value is the default pad, if any."""
    values: Any = parent.take(documents, False, [field.name])[field.name]
    is_pad = np.isnan(values) if values.dtype.kind == "f" else values == field.pad
    if not is_pad.any():
        return []
    document = int(documents[is_pad].min())
    text = (
        f"document {document:,} has {field.pad} in {field.name!r}, which is what padding holds "
        f"there by default. Choose another value with pad={{{field.name!r}: ...}}."
    )
    return [(document, text)]


def _sum_over_nodes(channel: Channel, lengths: Indices) -> None:
    """Complete each node's array, which has zeros for the documents that others scanned."""
    is_first = channel.topology.local_rank == 0
    with channel:
        firsts = channel.comm.Split(0 if is_first else MPI.UNDEFINED)
        if is_first:
            for start, stop in cuts(0, len(lengths), _SUMMED_AT_ONCE):
                firsts.Allreduce(MPI.IN_PLACE, lengths[start:stop])
            firsts.Free()
