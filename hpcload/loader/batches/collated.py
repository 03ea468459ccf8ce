"""What the user's collate function makes. It cannot be cut, so micro-batches are collated too."""

import collections
import copy
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.errors import ArgumentError
from hpcload.trees import arrays, walk


class Collated(NamedTuple):
    """A batch and its micro-batches, unless it is one piece. With no `rows`, it is an example."""

    batch: Any
    pieces: list[Any]
    rows: int  # with any padding


def copied(sample: Any) -> Any:
    """Return a sample that a collate function may change. `deepcopy` would copy a view's base."""
    if isinstance(sample, np.ndarray):
        return sample.copy("K")
    if arrays.is_array(sample):
        return sample.clone() if hasattr(sample, "clone") else sample
    if type(sample) is list and all(kind in (int, float) for kind in set(map(type, sample))):
        return list(sample)
    if type(sample) in (list, tuple) or walk.is_named_tuple(sample):
        return walk.rebuild(sample, dict(enumerate(map(copied, sample))))
    twin = copy.copy(sample)
    if isinstance(sample, dict | collections.UserDict) or _is_dataclass(sample):
        children = walk.children(sample) or {}
        return walk.update(twin, {key: copied(child) for key, child in children.items()})
    return twin


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _version(part: Any) -> int | None:
    """Return what changes when an array is written to."""
    if isinstance(part, np.ndarray):
        return None if part.dtype.hasobject else xxhash.xxh3_64_intdigest(arrays.bits(part).data)
    if arrays.is_array(part) and hasattr(part, "is_inference") and not part.is_inference():
        return int(part._version)  # noqa: SLF001 - the one way that does not wait for a GPU
    return None


def _children(node: Any) -> walk.Children | None:
    is_long = isinstance(node, list) and not any(map(arrays.is_array, node[:1]))
    return None if is_long else walk.children(node)


def _parts(batch: Any) -> list[Any]:
    """Return the leaves, and after an object its attributes."""
    parts = []
    for _, leaf in walk.leaves(batch, _children):
        parts.append(leaf)
        parts.extend(filter(arrays.is_array, getattr(leaf, "__dict__", {}).values()))
    return parts


class Pieces:
    """The micro-batches of a batch that was handed out, which show no later change to it."""

    def __init__(self, collated: Collated) -> None:
        self._pieces = collated.pieces
        self._parts = _parts(collated.batch)  # kept alive, so that no other object gets an id
        self._marks = self._marks_of(self._parts)

    @staticmethod
    def _marks_of(parts: list[Any]) -> list[tuple[int, int | None]]:
        return [(id(part), _version(part)) for part in parts]

    def of(self, batch: Any) -> list[Any]:
        """Return the micro-batches, or refuse a batch other than the one that they are of."""
        if self._marks_of(_parts(batch)) != self._marks:
            raise ArgumentError(
                "With collate=, each micro-batch is collated by itself, so micro_batches takes the "
                "batch just delivered, unchanged. Move or change each micro-batch in its loop, "
                "or do that in the collate function."
            )
        return self._pieces
