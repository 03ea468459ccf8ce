"""Batches from the user's collate function.

Their structure is unknown, so they cannot be sliced: each micro-batch is collated by itself too.
"""

import collections
import copy
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.errors import ArgumentError
from hpcload.trees import arrays, walk


class Collated(NamedTuple):
    """A collated batch and its micro-batches. `pieces` is empty if it is a single micro-batch.

    If `rows` is 0, `batch` was made of one example, from which the empty batch is derived.
    """

    batch: Any
    pieces: list[Any]
    rows: int  # with any padding


def copied(sample: Any) -> Any:
    """Return a sample that a collate function may change. `deepcopy` would copy a view's base."""
    if isinstance(sample, np.ndarray):
        return sample.copy("K")
    if arrays.is_array(sample):
        if hasattr(sample, "clone"):
            return sample.clone()
        return sample  # JAX's arrays are immutable
    if type(sample) is list and all(kind in (int, float) for kind in set(map(type, sample))):
        return list(sample)
    if type(sample) in (list, tuple) or walk.is_named_tuple(sample):
        return walk.rebuild(sample, dict(enumerate(map(copied, sample))))
    duplicate = copy.copy(sample)
    if isinstance(sample, dict | collections.UserDict) or _is_dataclass(sample):
        children = walk.children(sample) or {}
        return walk.update(duplicate, {key: copied(child) for key, child in children.items()})
    return duplicate


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _version(part: Any) -> int | None:
    """Return a number that changes when an array is written to, or None if there is none."""
    if isinstance(part, np.ndarray):
        if part.dtype.hasobject:
            return None
        return xxhash.xxh3_64_intdigest(arrays.bits(part).data)
    if arrays.is_array(part) and hasattr(part, "is_inference") and not part.is_inference():
        return int(part._version)  # noqa: SLF001 - the one way that does not wait for a GPU
    return None


def _children(node: Any) -> walk.Children | None:
    # A list of tokens or strings may be long, so it counts as one leaf.
    is_plain_list = isinstance(node, list) and not any(map(arrays.is_array, node[:1]))
    if is_plain_list:
        return None
    return walk.children(node)


def _parts(batch: Any) -> list[Any]:
    """Return a batch's leaves, each followed by any arrays among its attributes."""
    parts = []
    for _, leaf in walk.leaves(batch, _children):
        parts.append(leaf)
        parts.extend(filter(arrays.is_array, getattr(leaf, "__dict__", {}).values()))
    return parts


class Pieces:
    """The micro-batches of a delivered batch. They are copies, so it must stay unchanged."""

    def __init__(self, collated: Collated) -> None:
        self._pieces = collated.pieces
        self._parts = _parts(collated.batch)  # kept alive, so that no other object gets an id
        self._versions = self._versions_of(self._parts)

    @staticmethod
    def _versions_of(parts: list[Any]) -> list[tuple[int, int | None]]:
        return [(id(part), _version(part)) for part in parts]

    def of(self, batch: Any) -> list[Any]:
        """Return the micro-batches. Raises `ArgumentError` if `batch` is another or changed."""
        if self._versions_of(_parts(batch)) != self._versions:
            raise ArgumentError(
                "With collate=, each micro-batch is collated by itself, so micro_batches takes the "
                "batch just delivered, unchanged. Move or change each micro-batch in its loop, "
                "or do that in the collate function."
            )
        return self._pieces
