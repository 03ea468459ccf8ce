"""Which rank writes what: a share of the replicated arrays, its pieces, and what is its own."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from hpcload.checkpoint import encoding
from hpcload.checkpoint.division import Division
from hpcload.checkpoint.format import STATE, own_name, piece_name
from hpcload.checkpoint.wholes import WHAT, find_wholes
from hpcload.trees.arrays import digest, replica_digest
from hpcload.trees.pieces import Box, Sharded

__all__ = ["WHAT", "WriteShare", "divide"]

_PART_BYTES = 1 << 24  # less is not worth a file that every node must open
_MAX_WRITERS = 64
_TwoSets = tuple[set[str], set[str]]


class WriteShare(NamedTuple):
    """What one rank has to write."""

    arrays: dict[str, Any]  # by their stored names
    pieces: dict[str, tuple[str, Box]]  # for those that are pieces: of which array, and where
    changes: dict[int, Any]  # by rank, how its state differs from rank 0's


def _assign_writers(arrays: dict[str, Any], size: int) -> dict[str, int]:
    """Give each array, largest first, to the writer with the fewest bytes. Return their ranks.

    The manifest calls that rank the array's home.
    """
    total = sum(array.nbytes for array in arrays.values())
    writers = min(size, _MAX_WRITERS, total // _PART_BYTES + 1)
    loads = [0] * writers
    homes = {}
    for name in sorted(arrays, key=lambda name: -arrays[name].nbytes):
        least = loads.index(min(loads))
        loads[least] += arrays[name].nbytes
        homes[name] = least * size // len(loads)
    return homes


def _digests(division: Division, arrays: dict[str, Any]) -> dict[str, int]:
    if division.whole.size == 1:
        return {}
    found = {name: replica_digest(array) for name, array in arrays.items()}
    if not division.is_split:
        return found
    # `replica_digest` is 0 for arrays in shared memory, but each part has its own such memory.
    return {name: each or digest(arrays[name]) for name, each in found.items()}


def _borrowed(division: Division, digests: dict[str, int], own: set[str]) -> set[str]:
    """Return those of `own` that equal the copy of this part's first rank. Collective."""
    part = division.part
    if not division.is_split:
        return set()
    first = part.share(WHAT, lambda: digests)
    return {name for name in own if part.rank and first.get(name) == digests[name]}


def _unions(one: _TwoSets, other: _TwoSets) -> _TwoSets:
    return one[0] | other[0], one[1] | other[1]


def divide(
    division: Division, entries: Callable[[], dict[str, Any]]
) -> tuple[WriteShare, dict[str, Any]]:
    """Return this rank's share of what `entries` gives, and the manifest's part. Collective."""
    channel = division.whole
    rank = channel.rank
    found = encoding.Arrays()
    trees = {}
    names = {}
    with channel.together(WHAT):
        for key, value in entries().items():
            found.used = []
            trees[key] = encoding.encode(value, key, found)
            names[key] = found.used
        sharded = {k: each for k, each in found.by_name.items() if isinstance(each, Sharded)}
        arrays = {k: each for k, each in found.by_name.items() if k not in sharded}
        hashes = {k: xxhash.xxh3_64_intdigest(json.dumps(t).encode()) for k, t in trees.items()}
        digests = _digests(division, arrays)
    first_hashes, first_digests, homes = channel.share(
        WHAT, lambda: (hashes, digests, _assign_writers(arrays, channel.size))
    )
    own = {key for key, each in digests.items() if first_digests.get(key) != each}
    borrowed = _borrowed(division, digests, own)
    wholes = find_wholes(division, sharded)
    renamed = {name: stored for name, stored in wholes.names.items() if name != stored}
    # A writer whose copy differs from rank 0's leaves that array to rank 0.
    unable = {k for k, home in homes.items() if home == rank > 0 and (k in own or k not in arrays)}
    changed = {key: trees[key] for key in trees if first_hashes.get(key) != hashes[key]}
    absent = first_hashes.keys() - trees.keys()
    other = own | renamed.keys()
    per_rank = {key for key in trees if key in changed or not other.isdisjoint(names[key])} | absent
    unable, per_rank = channel.merge(WHAT, (unable, per_rank), _unions)
    homes |= dict.fromkeys(unable, 0)
    change = {
        "trees": changed,
        "arrays": sorted(own - borrowed),
        "borrowed": sorted(borrowed),
        "sharded": renamed,
        "absent": sorted(absent),
    }
    changes = {}
    if any(change.values()):
        changes[rank] = change
    share = WriteShare(
        {key: arrays[key] for key, home in homes.items() if home == rank}, {}, changes
    )
    share.arrays.update({own_name(rank, key): arrays[key] for key in sorted(own - borrowed)})
    for name in wholes.to_write:
        for offset, values in sharded[name].pieces:
            key = piece_name(wholes.names[name], offset)
            share.arrays[key] = values
            share.pieces[key] = wholes.names[name], Box(offset, tuple(values.shape))
    differing = sorted(key for key in per_rank if key.startswith(STATE))
    return share, {"trees": trees, "homes": homes, "differing": differing, "sharded": wholes.listed}
