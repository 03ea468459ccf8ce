"""Which ranks' pieces make up one array, where several groups of ranks use the same name.

Replicas of a tensor-parallel layer are written once. The stages of a pipeline each keep their own.
"""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import xxhash

from hpcload.checkpoint.division import Division
from hpcload.comm.channel import shared_by_all
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import digest, replica_digest
from hpcload.trees.pieces import Shape, Sharded

WHAT = "saving a checkpoint"


class _Array(NamedTuple):
    name: str
    group: int
    dtype: str
    shape: Shape


class Wholes(NamedTuple):
    """What becomes of one rank's sharded arrays."""

    names: dict[str, str]  # the stored name of each
    to_write: list[str]  # the others are replicas of what other ranks write
    listed: dict[str, Any]  # all ranks' arrays, for the manifest


def _add(one: dict[_Array, int], other: dict[_Array, int]) -> dict[_Array, int]:
    return {key: one.get(key, 0) + other.get(key, 0) for key in one | other}


def _elements(array: Sharded) -> int:
    return sum(math.prod(piece.values.shape) for piece in array.pieces)


def _fingerprint(array: Sharded) -> int:
    """Hash the pieces such that the ranks' results can be added."""
    found = ((offset, replica_digest(values) or digest(values)) for offset, values in array.pieces)
    return sum(xxhash.xxh3_64_intdigest(repr(each).encode()) for each in found)


def _identify(division: Division, arrays: dict[str, Sharded]) -> dict[str, _Array]:
    """Return which array each is a share of. Without a mesh, that is the part's or else all's."""
    counts = Counter({name: _elements(each) for name, each in arrays.items()})
    in_parts = set()
    if division.is_split:
        held = division.part.merge(WHAT, counts, lambda one, other: one + other)
        in_parts = {name for name, each in arrays.items() if held[name] == math.prod(each.shape)}
    found = {}
    for name, each in arrays.items():
        group = -1
        if each.group is not None:
            group = each.group
        elif name in in_parts:
            group = division.groups[division.index][0]
        found[name] = _Array(name, group, each.dtype, each.shape)
    return found


def find_wholes(division: Division, arrays: dict[str, Sharded]) -> Wholes:
    """Raise `CheckpointError` on every rank unless the pieces make up whole arrays. Collective."""
    channel = division.whole
    mine = _identify(division, arrays)
    counts = {mine[name]: _elements(each) for name, each in arrays.items()}
    by_name = defaultdict[str, list[_Array]](list)
    for each, count in channel.merge(WHAT, counts, _add).items():  # in the order of the ranks
        if count != math.prod(each.shape):
            text = (
                f"The ranks' pieces of {each.name!r} do not make up one array of shape "
                f"{each.shape}. All ranks that hold a piece must be in the Run, and name it alike."
            )
            raise shared_by_all(CheckpointError(text))
        by_name[each.name].append(each)
    with channel.together(WHAT):
        hashes = {mine[k]: _fingerprint(x) for k, x in arrays.items() if len(by_name[k]) > 1}
    hashes = channel.merge(WHAT, hashes, _add)
    of_first_rank = channel.share(WHAT, lambda: set(mine.values()))
    originals: dict[_Array, _Array] = {}
    for candidates in by_name.values():
        seen: dict[object, _Array] = {}
        for each in candidates:
            originals[each] = seen.setdefault((each.dtype, each.shape, hashes.get(each)), each)
    stored = {}
    for each in dict.fromkeys(originals.values()):
        number = by_name[each.name].index(each)
        stored[each] = each.name
        if each not in of_first_rank:
            stored[each] = f"group/{number}/{each.name}"
    return Wholes(
        names={name: stored[originals[each]] for name, each in mine.items()},
        to_write=[name for name, each in mine.items() if each in stored],
        listed={k: {"dtype": x.dtype, "shape": x.shape, "pieces": []} for x, k in stored.items()},
    )
