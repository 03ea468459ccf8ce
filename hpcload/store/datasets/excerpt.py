"""A few values from a few samples, by which two ranks compare a sequence of any size.

`tables.py` and `agreement.py` make excerpts on each rank, and `agreement.py` contrasts them with
rank 0's. A *column* is a path within a sample, such as one key of a dict.
"""

import contextlib
import itertools
import math
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpcload.trees import arrays
from hpcload.trees.objects import attributes

_RUN = 8  # neighbouring items that are taken from the start of a sequence, and from its middle
_MOST_VALUES = 256  # of a sample
_DEEPEST = 6
_TEXT = 256  # characters
_TOLERANCE = 0.01  # of a column's spread, since processors round differently

Value = int | float | str


class Column(NamedTuple):
    """Where a value lies within a sample."""

    path: tuple[Any, ...] = ()
    in_object: bool = False  # whose attributes may be handles or caches

    def child(self, key: Any, in_object: bool = False) -> "Column":
        """Return the place of a part."""
        return Column((*self.path, str(key)), self.in_object or in_object)


Excerpt = dict[Column, dict[int, Value]]  # each column's values, by the sample's number


def _places(length: int) -> list[int]:
    """Rows of tokens differ at their start, and images in their middle."""
    middle = max(length // 2, _RUN)
    return [*range(min(_RUN, length)), *range(middle, min(middle + _RUN, length))]


def _parts(value: Any, column: Column) -> Iterator[tuple[Column, Any]]:
    if hasattr(type(value), "__array_interface__") and not arrays.is_array(value):
        value = np.asarray(value)
    if arrays.is_array(value):
        places = _places(math.prod(value.shape))
        yield column.child("size"), math.prod(value.shape)
        if value.ndim == 0:
            yield column.child(0), value.item()
        elif places:
            items = value[np.unravel_index(places, value.shape)].tolist()
            yield from ((column.child(k), item) for k, item in enumerate(items))
    elif isinstance(value, list | tuple):
        yield column.child("size"), len(value)
        yield from ((column.child(k), value[at]) for k, at in enumerate(_places(len(value))))
    elif isinstance(value, dict):
        yield from ((column.child(key), item) for key, item in value.items())
    elif not isinstance(value, type | types.ModuleType):
        yield from ((column.child(name, True), item) for name, item in attributes(value).items())


def _values(value: Any, column: Column) -> Iterator[tuple[Column, Value]]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bytes):
        value = value[-_TEXT:].decode("latin-1")
    if isinstance(value, str):
        yield column, value[-_TEXT:]
    elif isinstance(value, int):
        yield column, int(value)
    elif isinstance(value, float) and math.isfinite(value):
        yield column, float(value)
    elif isinstance(value, float):
        yield column, repr(value)  # so that NaN equals NaN
    elif len(column.path) < _DEEPEST:
        with contextlib.suppress(Exception):  # what cannot be read, as a sparse tensor, is left out
            for place, part in itertools.islice(_parts(value, column), _MOST_VALUES):
                yield from _values(part, place)


def excerpt(samples: Mapping[int, Any]) -> Excerpt:
    """Return the excerpt of some samples, given by their numbers."""
    found: Excerpt = {}
    for number, sample in samples.items():
        for column, value in itertools.islice(_values(sample, Column()), _MOST_VALUES):
            found.setdefault(column, {})[number] = value
    return found


def _names(texts: list[str]) -> list[str]:
    """Return what tells paths apart, without the folders and affixes that a node may give them."""
    split = [reversed(text.split("/")) for text in texts]
    varying = (parts for parts in zip(*split, strict=False) if len(set(parts)) > 1)
    names = next(varying, [""] * len(texts))
    start = len(os.path.commonprefix(names))  # noqa: RUF071 - by characters
    backwards = [name[start:][::-1] for name in names]
    end = len(os.path.commonprefix(backwards))  # noqa: RUF071
    return [name[end:] for name in backwards]


class Contrast(NamedTuple):
    """How one column compares between two ranks."""

    column: Column
    different: list[int]  # the samples in which it differs
    compared: int
    varies: bool  # from sample to sample
    is_text: bool
    is_number: bool  # whether it only repeats the sample's number


def _contrast(column: Column, ours: dict[int, Value], theirs: dict[int, Value]) -> Contrast:
    numbers = [k for k in ours if k in theirs]
    mine: list[Any] = [ours[k] for k in numbers]
    other: list[Any] = [theirs[k] for k in numbers]
    is_text = all(isinstance(value, str) for value in mine + other)
    if is_text:
        mine = _names(mine)
        other = _names(other)
    floats = [value for value in mine if isinstance(value, float)]
    slack = _TOLERANCE * (max(floats, default=0) - min(floats, default=0))

    def same(a: Value, b: Value) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=1e-6, abs_tol=slack)
        return a == b

    different = [k for k, a, b in zip(numbers, mine, other, strict=True) if not same(a, b)]
    varies = len(set(mine)) > 1 or len(set(other)) > 1
    return Contrast(column, different, len(numbers), varies, is_text, mine == numbers)


def contrasts(ours: Excerpt, theirs: Excerpt) -> list[Contrast]:
    """Compare the columns that tell samples apart, so not one that holds the rank.

    If there is none, compare all but text and the attributes of objects.
    """
    every = [_contrast(key, ours[key], theirs[key]) for key in ours if key in theirs]
    varying = [each for each in every if each.varies]
    return varying or [each for each in every if not (each.is_text or each.column.in_object)]
