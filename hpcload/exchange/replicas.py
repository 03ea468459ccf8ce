"""Find and repair ranks whose copy of the model differs."""

from collections import Counter
from typing import Any

import xxhash

from hpcload.comm.channel import Channel
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, integer
from hpcload.trees import walk
from hpcload.trees.arrays import arrays_in, bits, describe, digest, empty_like, restore


def _hashes(channel: Channel, what: str, held: Any) -> list[int] | None:
    """Return every rank's hash, or None if all are equal."""
    channel.agree(what)  # where this rank may yet answer a forward pass that changes its buffers
    with channel.together(what):
        digests = [(path, digest(value)) for path, value in arrays_in(held).items()]
        if not digests:
            raise ArgumentError(f"There are no arrays in the {type(held).__name__} to compare.")
    return _compare(channel, what, digests)


def _compare(channel: Channel, what: str, digests: Any) -> list[int] | None:
    mine = xxhash.xxh3_64_intdigest(repr(digests).encode()) >> 1
    least, most = channel.agree(what, mine)
    return None if least == most else channel.gather(what, mine)


def _commonest(hashes: list[int]) -> int:
    return Counter(hashes).most_common(1)[0][0]  # of equals, the first met


def differences(channel: Channel, what: str, held: Any) -> tuple[list[int], list[Any]] | None:
    """Return the ranks that differ from the majority, and in which arrays, or None. Collective."""
    with channel.together(what):
        mine = {walk.name_of(path): digest(value) for path, value in arrays_in(held).items()}
    if (hashes := _compare(channel, what, mine)) is None:
        return None
    first, majority = channel.share(what, lambda: mine), _commonest(hashes)
    names = channel.merge(what, {k for k in first | mine if mine.get(k) != first.get(k)}, set.union)
    return [rank for rank, each in enumerate(hashes) if each != majority], sorted(names, key=repr)


def copy_from(channel: Channel, what: str, held: Any, root: int) -> None:
    """Give all the arrays within `held` the bits that they have on `root`. Collective."""
    with channel.together(what) as details:
        arrays = arrays_in(held)
        details.update({repr(walk.name_of(path)): describe(x) for path, x in arrays.items()})
    replaced = {}
    for path, value in arrays.items():
        landing = value if channel.rank == root else empty_like(value)
        channel.spread_bytes(bits(landing), root)
        if channel.rank != root and (new := restore(value, landing)) is not value:
            replaced[path] = new
    with channel.together(what):
        kept = not replaced or walk.map_leaves(replaced.pop, held, make=walk.update) is held
        if replaced or not kept:
            raise ArgumentError("Immutable arrays are replaced within a dict, so put them in one.")


def check_replicas(world: World, arrays: Any) -> list[int]:
    """Return the ranks whose arrays differ from the majority's, even by one bit. Collective.

    `arrays` is a dict, which may be nested, or has a `state_dict`. In a tie, the group with the
    lowest rank counts as the majority.
    """
    hashes = _hashes(channel_of(world), "check_replicas", arrays)
    majority = _commonest(hashes) if hashes else None
    return [rank for rank, each in enumerate(hashes or ()) if each != majority]


def repair_replicas(world: World, arrays: Any, *, version: int | None = None) -> list[int]:
    """Give every rank the majority's arrays, in place. Return the ranks that changed. Collective.

    If each rank passes the `version` that it holds, only those with the newest are counted.
    """
    channel, what = channel_of(world), "repair_replicas"
    with channel.together(what) as details:
        details["a version"] = version is not None
        version = 0 if version is None else integer("version", version)
    if (hashes := _hashes(channel, what, arrays)) is None:
        return []
    versions = channel.gather(what, version)
    newest = max(versions)
    good = _commonest([h for h, v in zip(hashes, versions, strict=True) if v == newest])
    copy_from(channel, what, arrays, hashes.index(good))
    return [rank for rank, each in enumerate(hashes) if each != good]
