"""Cut the chunks of a stream into batches of one size."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from hpcload.store.discovery.stream import Flaw
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import Name, Values, unchecked_ragged

Chunk = tuple[int, dict[Name, list[Values] | Flaw]]  # a row count, and each field in pieces


class _FlawedBatch(collections.UserDict[Name, Any]):
    """A batch with fields that could not be read. Their error is raised when they are accessed."""

    def __getitem__(self, name: Name) -> Any:
        rows = super().__getitem__(name)
        if callable(rows):
            raise rows()
        return rows


def joined(pieces: Sequence[Any]) -> Values:
    """Return a copy of some rows, end to end."""
    if not isinstance(pieces[0], Ragged):
        return np.concatenate(pieces)
    lengths = np.concatenate([piece.lengths for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return unchecked_ragged(values, offsets_of(lengths))


def _batch(slices: dict[Name, list[Any]]) -> dict[Name, Values]:
    rows: dict[Name, Any] = {}
    for name, pieces in slices.items():
        flaw = next(filter(callable, pieces), None)
        rows[name] = flaw or joined(pieces)
    if any(map(callable, rows.values())):
        return cast(dict[Name, Values], _FlawedBatch(rows))
    return rows


def batches(chunks: Iterable[Chunk], size: int) -> Iterator[dict[Name, Values]]:
    """Yield batches of `size` rows, and then the rest."""
    slices: dict[Name, list[Any]] = collections.defaultdict(list)
    room = size
    for count, fields in chunks:
        whole: dict[Name, Any] = dict(fields)
        for name, pieces in fields.items():
            if not callable(pieces):  # which is a `Flaw`
                whole[name] = joined(pieces)
        start = 0
        while start < count:
            stop = min(start + room, count)
            for name, rows in whole.items():
                slices[name].append(rows if callable(rows) else rows[start:stop])
            room -= stop - start
            start = stop
            if not room:
                yield _batch(slices)
                slices.clear()
                room = size
    if slices:
        yield _batch(slices)
