"""Hash the state, to tell which parts of it some code has changed.

`SetUp`, `Replay` and `Copies` compare the hashes from before and after that code. Each rank hashes
its own state.
"""

from collections.abc import Iterator
from typing import Any

import xxhash

from hpcload.checkpoint.state import State
from hpcload.loader.position.stored import MARKS
from hpcload.trees import walk
from hpcload.trees.arrays import digest, is_array, replica_digest, sharded
from hpcload.trees.pieces import Sharded

Digests = dict[walk.Path, int]
FLAGS = (None,)  # stands for which parameters are frozen, and which layers in evaluation mode


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())


def _of_leaf(value: Any) -> int:
    if not (is_array(value) or isinstance(value, Sharded)):
        return _hash(value)
    pieces = sharded(value)
    if pieces is not None:
        return _hash([_of_leaf(piece.values) for piece in pieces.pieces])
    return replica_digest(value) or digest(value)  # the first is 0 for arrays in shared memory


def _nodes(node: Any, path: walk.Path) -> Iterator[tuple[walk.Path, int]]:
    items = walk.state_children(node)
    if items is None:
        yield path, _of_leaf(node)
        return
    if MARKS in items:  # a loader's state is hashed as a whole, without its record of peeks
        yield path, _hash([pair for pair in items.items() if pair[0] != MARKS])
        return
    if path:
        yield path, _hash(list(items))
    for key, each in items.items():
        yield from _nodes(each, (*path, key))


def of_contents(contents: dict[str, Any]) -> Digests:
    """Hash each leaf, and each container's keys."""
    return dict(_nodes(contents, ()))


def digests_of(state: State) -> Digests:
    """Hash the state's contents and flags. Collective."""
    return of_contents(state.capture()) | {FLAGS: _hash(state.flags_digest())}


def changed(before: Digests, after: Digests) -> list[walk.Path]:
    """Return the outermost leaves and containers that differ."""
    differing = {path for path, each in after.items() if before.get(path, each) != each}
    return [
        path
        for path in after
        if path in differing and not any(path[:k] in differing for k in range(len(path)))
    ]


def name_of(path: walk.Path, value: int | None = None) -> str:
    """Return a short name for a path, or for a path with one value."""
    return f"{_hash((path, value)) >> 16:012x}"
