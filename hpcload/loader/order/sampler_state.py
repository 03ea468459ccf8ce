"""What a user's sampler holds: find it, tell whether it has changed, and put it back."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import xxhash

from hpcload.generators import Snapshot, global_generators, is_generator
from hpcload.trees.arrays import bits, is_array

Attributes = list[tuple[dict[str, Any], dict[str, Any]]]  # each `__dict__`, and a copy of it
_DATA = "data_source", "dataset"  # as PyTorch's samplers call the data set, which may be a list
_DEPTH = 2  # of containers, as in a dict with a list of indices for each class


def own_generators(sampler: Any, depth: int = 3) -> dict[str, Any]:
    """Return the generators among the attributes of a sampler, and of those that it wraps."""
    found = {}
    for name, value in getattr(sampler, "__dict__", {}).items() if depth else ():
        if is_generator(value) or type(value) in (random.Random, np.random.RandomState):
            found[name] = value
        elif hasattr(value, "__iter__"):
            found |= {f"{name}.{k}": each for k, each in own_generators(value, depth - 1).items()}
    return found


def _attributes(sampler: Any, depth: int = 3) -> Iterator[dict[str, Any]]:
    """Yield the `__dict__` of a sampler and of those that it wraps, but of no data set."""
    if depth and hasattr(sampler, "__dict__"):
        yield vars(sampler)
        for value in vars(sampler).values():
            if hasattr(value, "__iter__") and not hasattr(value, "__getitem__"):
                yield from _attributes(value, depth - 1)


def _values(sampler: Any) -> list[Any]:
    return [x for each in _attributes(sampler) for name, x in each.items() if name not in _DATA]


def holds_iterator(sampler: Any) -> bool:
    """Tell whether it has state that can be neither seen nor put back."""
    return any(isinstance(value, Iterator) for value in _values(sampler))


def counters(sampler: Any) -> str:
    """Hash the attributes that are single numbers."""
    numbers = [value for value in _values(sampler) if isinstance(value, Number)]
    return xxhash.xxh3_64_hexdigest(repr(numbers).encode())


def _all_are(kind: type, items: Any) -> bool:
    return all(issubclass(each, kind) for each in set(map(type, items)))


def contents(sampler: Any) -> str:
    """Hash the lists and flat arrays that it holds or is."""
    digest = xxhash.xxh3_64()

    def add(value: Any, depth: int) -> None:
        if is_array(value) and value.ndim <= 1 and value.dtype != object:
            digest.update(bits(value).data)
        elif depth and isinstance(value, list | tuple | deque | set | dict):
            items = value.values() if isinstance(value, dict) else value
            if _all_are(Number, items):
                digest.update(b"%d," % hash(tuple(items)))  # which for numbers has no salt
            elif _all_are(str, items):
                digest.update(repr(items).encode())
            else:
                for item in items:
                    add(item, depth - 1)

    for value in sampler, *_values(sampler):
        add(value, _DEPTH)
    return digest.hexdigest()


def _copied(value: Any, depth: int = _DEPTH) -> Any:
    if is_array(value) and value.ndim <= 1:
        return value.clone() if hasattr(value, "clone") else value.copy()
    if not depth or not isinstance(value, list | deque | set | dict):
        return value
    new: Any = copy.copy(value)
    if isinstance(value, dict) or (isinstance(value, list) and not _all_are(Number, value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            new[key] = _copied(item, depth - 1)
    return new


def copies(sampler: Any) -> Attributes:
    """Return the attributes, with copies of what a pass may change in place."""
    return [
        (each, {name: x if name in _DATA else _copied(x) for name, x in each.items()})
        for each in _attributes(sampler)
    ]


def put_back(saved: Attributes) -> None:
    """Give a sampler the attributes of `saved`."""
    for attributes, values in saved:
        attributes.clear()
        attributes.update(values)


@contextlib.contextmanager
def undone(sampler: Any) -> Iterator[None]:
    """Take back what a pass draws, counts, or shuffles in place."""
    generators = Snapshot(global_generators() | own_generators(sampler))
    originals = [(attributes, dict(attributes)) for attributes in _attributes(sampler)]
    put_back(copies(sampler))
    try:
        yield
    finally:
        generators.restore()
        put_back(originals)
