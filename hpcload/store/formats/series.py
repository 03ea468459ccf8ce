"""A compact sequence of very many files, or sources, that differ in little more than their names.

They are held as arrays, of which a node has one copy. Each item is made when it is asked for.
"""

import abc
import bisect
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, overload

import numpy as np

from hpcload.store import storage
from hpcload.store.formats.source import Spread
from hpcload.store.ragged import join_bytes, offsets_of
from hpcload.store.schema import Indices, cuts
from hpcload.store.storage import Stamp

T = TypeVar("T")

MANY = 2048  # files from which they are worth packing
_A_TASK = 256


class Packable(abc.ABC):
    """A file or source that can be rebuilt from another of its kind, on any rank and thread."""

    path: str
    stamp: Stamp
    rows = 0

    @abc.abstractmethod
    def kind(self) -> Hashable:
        """Return a key that is equal for items that differ only in path, stamp and row count."""

    def like(self, path: str, stamp: Stamp, rows: int) -> Self:
        """Return a copy with another path, stamp and row count."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), path=path, stamp=stamp, rows=rows)
        return other


class _Block:
    """Some items, as one model of each kind and a table of what differs."""

    def __init__(self, items: Sequence[Packable]) -> None:
        numbers: dict[Hashable, int] = {}
        models = {}
        table = []
        for item in items:
            number = numbers.setdefault((item.kind(), item.rows > 0), len(numbers))
            models[number] = item
            table.append((number, item.rows, *item.stamp))
        self.models = list(models.values())
        self._table = np.array(table, np.int64)
        self._paths = join_bytes([os.fsencode(item.path) + b"\0" for item in items])

    def __len__(self) -> int:
        return len(self._table)

    def _item(self, path: str, entry: list[int]) -> Packable:
        model, rows, *stamp = entry
        return self.models[model].like(path, Stamp._make(stamp), rows)

    def __getitem__(self, k: int) -> Packable:
        return self._item(os.fsdecode(self._paths[k][:-1].tobytes()), self._table[k].tolist())

    def __iter__(self) -> Iterator[Packable]:
        return map(self._item, self.paths(), self._table.tolist())

    def rows(self) -> Indices:
        return self._table[:, 1]

    def paths(self) -> list[str]:
        return os.fsdecode(self._paths.values.tobytes()).split("\0")[:-1]


class Series(Sequence[T]):
    """Blocks and plain lists, end to end. `order` picks some of their items."""

    def __init__(self, blocks: Sequence[Any], order: Indices | None = None) -> None:
        self.blocks = blocks
        self.order = order
        self._starts: list[int] = offsets_of([len(block) for block in blocks]).tolist()

    def __len__(self) -> int:
        if self.order is None:
            return self._starts[-1]
        return len(self.order)

    def is_packed(self) -> bool:
        """Tell whether all items are in blocks."""
        return all(isinstance(block, _Block) for block in self.blocks)

    @overload
    def __getitem__(self, k: int) -> T: ...
    @overload
    def __getitem__(self, k: slice) -> list[T]: ...
    def __getitem__(self, k: int | slice) -> Any:
        if isinstance(k, slice):
            return [self[each] for each in range(len(self))[k]]
        at = range(len(self))[k]
        if self.order is not None:
            at = int(self.order[at])
        number = bisect.bisect(self._starts, at) - 1
        return self.blocks[number][at - self._starts[number]]

    def __iter__(self) -> Iterator[T]:
        if self.order is None:
            return itertools.chain.from_iterable(self.blocks)
        return (self[k] for k in range(len(self)))


def make_all(function: Any, items: Sequence[Any], spread: Spread) -> Sequence[Any]:
    """Return what `function` makes of each item, packed if they are many and can be. Collective."""

    def make_block(some: Iterable[Any]) -> _Block | list[Any]:
        some = list(some)
        storage.expect_heads(getattr(item, "path", item) for item in some)
        made = [function(item) for item in some]
        if all(isinstance(each, Packable) for each in made):
            return _Block(made)
        return made

    # Other formats may take long to index, so each such file is a task of its own.
    if len(items) < MANY or not isinstance(spread(function, items[:1])[0], Packable):
        return spread(function, items)
    if isinstance(items, Series) and items.order is None and items.is_packed():
        return Series(spread(make_block, items.blocks))
    tasks = [range(*span) for span in cuts(0, len(items), _A_TASK)]
    return Series(spread(lambda task: make_block(items[k] for k in task), tasks))


def pick(items: Sequence[T], chosen: Sequence[int] | Indices) -> Sequence[T]:
    """Return some items, in the order given."""
    if not isinstance(items, Series):
        return [items[k] for k in chosen]
    order = np.asarray(chosen, np.int64)
    if np.array_equal(order, np.arange(len(items))):
        return items
    if items.order is not None:
        order = items.order[order]
    return Series(items.blocks, order)


def chain(runs: Sequence[Sequence[T]]) -> Sequence[T]:
    """Return several sequences as one."""
    if len(runs) == 1:
        return runs[0]
    if any(isinstance(run, Series) for run in runs):
        return Series(runs)
    return [item for run in runs for item in run]


def paths_of(items: Sequence[Any]) -> Iterator[str]:
    """Yield the path of each item, without making it if it is packed."""
    if isinstance(items, _Block):
        return iter(items.paths())
    if isinstance(items, Series) and items.order is None:
        return itertools.chain.from_iterable(map(paths_of, items.blocks))
    return (item.path for item in items)


def rows_of(items: Sequence[Any]) -> Indices:
    """Return the row count of each source, without making it if it is packed."""
    if isinstance(items, _Block):
        return items.rows()
    if isinstance(items, Series) and items.order is None:
        return np.concatenate([rows_of(block) for block in items.blocks])
    return np.array([item.rows for item in items], np.int64)


def models(items: Sequence[T]) -> list[T]:
    """Return at least one item of each kind, to check in place of all."""
    if isinstance(items, _Block):
        return items.models
    if isinstance(items, Series) and items.order is None:
        return [model for block in items.blocks for model in models(block)]
    return list(items)
