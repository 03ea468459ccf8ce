"""Derive a batch of no rows, for a rank with an empty share, from a collated batch of one example.

The user's collate function is never called with an empty list, since few can take one.
"""

import collections
import copy
import enum
import inspect
import numbers
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from hpcload.store.ragged import Ragged
from hpcload.trees import arrays, walk
from hpcload.trees.objects import attributes


class EmptyBatch:
    """Stands for an object of no samples: false, of length 0, and with each of its parts empty."""

    def __init__(self, example: Any) -> None:
        self.__example = example

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _emptied_part(getattr(self.__example, name))

    def __getitem__(self, key: Any) -> Any:
        return _emptied_part(self.__example[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__example[key] = value

    def __contains__(self, key: Any) -> bool:
        return key in self.__example

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        parts = list(self.__example)
        if len(parts) == 1:  # it iterates over rows, and not over fields
            return iter(())
        return map(_emptied_part, parts)

    def __repr__(self) -> str:
        return f"<a {type(self.__example).__name__} of no samples>"


def emptied(batch: Any) -> Any:
    """Return a batch in the same structure, with no rows in its arrays and 0 for its numbers."""
    if isinstance(batch, list) and _lists_fields(batch):
        return [_emptied_part(field) for field in batch]
    if isinstance(batch, list | Ragged | str | bytes):
        return batch[:0]
    if isinstance(batch, bool | enum.Enum | type):
        return batch
    if isinstance(batch, numbers.Number | np.generic):
        kind: Any = type(batch)
        return kind(np.zeros_like(batch)[()])
    if arrays.is_array(batch) and arrays.kind_of(batch).structure(batch) == "sparse":
        return EmptyBatch(batch)
    if hasattr(type(batch), "ndim"):
        if batch.ndim:
            return batch[:0]
        return batch * 0
    if inspect.isroutine(batch):
        return lambda *arguments, **options: emptied(batch(*arguments, **options))
    children = walk.children(batch)
    if children is None:
        if isinstance(batch, Sized) or attributes(batch):
            return EmptyBatch(batch)
        return batch
    items = {key: _emptied_part(child) for key, child in children.items()}
    if isinstance(batch, collections.UserDict):  # as a tokenizer's, which has `to`
        return walk.update(copy.copy(batch), items)
    return walk.rebuild(batch, items)


def _lists_fields(batch: list[Any]) -> bool:
    """Tell `[x, y]`, as PyTorch's `default_collate` makes of pairs, from a list of rows."""
    return len(batch) > 1 and any(map(_is_of_one_row, batch))


def _is_of_one_row(part: Any) -> bool:
    if arrays.is_array(part):
        return 1 in part.shape[:2]  # the second axis if time comes first
    return any(map(_is_of_one_row, (walk.children(part) or {}).values()))


def _emptied_part(part: Any) -> Any:
    """Within a batch of one example, a tuple of one item holds rows, as from `zip(*samples)`."""
    if type(part) is tuple and len(part) == 1:
        return ()
    return emptied(part)
