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
    channel.agree(what)  # first, since an open call here may run a forward pass and change buffers
    with channel.together(what):
        digests = [(path, digest(value)) for path, value in arrays_in(held).items()]
        if not digests:
            raise ArgumentError(f"There are no arrays in the {type(held).__name__} to compare.")
    return _compare(channel, what, digests)


def _compare(channel: Channel, what: str, digests: Any) -> list[int] | None:
    mine = xxhash.xxh3_64_intdigest(repr(digests).encode()) >> 1
    least, most = channel.agree(what, mine)
    if least == most:
        return None
    return channel.gather(what, mine)


def _commonest(hashes: list[int]) -> int:
    return Counter(hashes).most_common(1)[0][0]  # in a tie, the first


def _ranks_without(hashes: list[int], good: int) -> list[int]:
    return [rank for rank, each in enumerate(hashes) if each != good]


def differences(channel: Channel, what: str, held: Any) -> tuple[list[int], list[Any]] | None:
    """Return the ranks that differ from the majority, and in which arrays, or None. Collective."""
    with channel.together(what):
        mine = {walk.name_of(path): digest(value) for path, value in arrays_in(held).items()}
    hashes = _compare(channel, what, mine)
    if hashes is None:
        return None
    first = channel.share(what, lambda: mine)
    differing = {name for name in first | mine if mine.get(name) != first.get(name)}
    names = channel.merge(what, differing, set.union)
    return _ranks_without(hashes, _commonest(hashes)), sorted(names, key=repr)


def copy_from(channel: Channel, what: str, held: Any, root: int) -> None:
    """Give all the arrays within `held` the bits that they have on `root`. Collective."""
    with channel.together(what) as details:
        arrays = arrays_in(held)
        details.update({repr(walk.name_of(path)): describe(x) for path, x in arrays.items()})
    replaced = {}
    for path, value in arrays.items():
        if channel.rank == root:
            channel.spread_bytes(bits(value), root)
            continue
        buffer = empty_like(value)
        channel.spread_bytes(bits(buffer), root)
        restored = restore(value, buffer)
        if restored is not value:  # it is immutable
            replaced[path] = restored
    with channel.together(what):
        # This pops each array that it puts in its container, so any that is left has none.
        kept = not replaced or walk.map_leaves(replaced.pop, held, make=walk.update) is held
        if replaced or not kept:
            raise ArgumentError("Immutable arrays are replaced within a dict, so put them in one.")


def check_replicas(world: World, arrays: Any) -> list[int]:
    """Return the ranks whose arrays differ from the majority's, even by one bit. Collective.

    `arrays` is a dict, which may be nested, or has a `state_dict`. In a tie, the group with the
    lowest rank counts as the majority.
    """
    hashes = _hashes(channel_of(world), "check_replicas", arrays)
    if hashes is None:
        return []
    return _ranks_without(hashes, _commonest(hashes))


def repair_replicas(world: World, arrays: Any, *, version: int | None = None) -> list[int]:
    """Give every rank the majority's arrays, in place. Return the ranks that changed. Collective.

    If each rank passes the `version` that it holds, only those with the newest are counted.
    """
    channel = channel_of(world)
    what = "repair_replicas"
    with channel.together(what) as details:
        details["a version"] = version is not None
        version = 0 if version is None else integer("version", version)
    hashes = _hashes(channel, what, arrays)
    if hashes is None:
        return []
    versions = channel.gather(what, version)
    newest = max(versions)
    good = _commonest([h for h, v in zip(hashes, versions, strict=True) if v == newest])
    copy_from(channel, what, arrays, hashes.index(good))
    return _ranks_without(hashes, good)
