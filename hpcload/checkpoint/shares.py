"""Which rank writes what: a share of the replicated arrays, its pieces, and what is its own."""

import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from hpcload.checkpoint import encoding
from hpcload.checkpoint.format import STATE, own_name, piece_name
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import replica_digest
from hpcload.trees.pieces import Box, Sharded

WHAT = "saving a checkpoint"
_PART_BYTES = 1 << 24  # less is not worth a file that every node must open
_MAX_WRITERS = 64


class Share(NamedTuple):
    """What one rank has to write."""

    arrays: dict[str, Any]  # by their stored names
    pieces: dict[str, tuple[str, Box]]  # for those that are pieces: of which array, and where
    changes: dict[int, Any]  # by rank, how its state differs from rank 0's


def _homes(arrays: dict[str, Any], size: int) -> dict[str, int]:
    """Give each array, largest first, to the writer that has least."""
    total = sum(array.nbytes for array in arrays.values())
    loads, homes = [0] * min(size, _MAX_WRITERS, total // _PART_BYTES + 1), {}
    for name in sorted(arrays, key=lambda name: -arrays[name].nbytes):
        least = loads.index(min(loads))
        loads[least] += arrays[name].nbytes
        homes[name] = least * size // len(loads)
    return homes


def _check_pieces(channel: Channel, arrays: dict[str, Sharded]) -> dict[str, Any]:
    """Return each sharded array's dtype and shape, if the ranks' pieces make it up. Collective."""
    held = Counter[Any]()
    for name, each in arrays.items():
        held[name, each.dtype, each.shape] = sum(math.prod(p.values.shape) for p in each.pieces)
    held = channel.merge(WHAT, held, lambda a, b: Counter({k: a[k] + b[k] for k in {**a, **b}}))
    found: dict[str, Any] = {}
    for (name, dtype, shape), count in held.items():
        if name in found or count != math.prod(shape):
            text = (
                f"The ranks' pieces of {name!r} do not make up one array of shape {shape}. Give "
                "arrays that are sharded over different groups of ranks different names."
            )
            raise shared_by_all(CheckpointError(text))
        found[name] = {"dtype": dtype, "shape": shape, "pieces": []}
    return found


def divide(channel: Channel, entries: Callable[[], dict[str, Any]]) -> tuple[Share, dict[str, Any]]:
    """Return this rank's share of what `entries` gives, and the manifest's part. Collective."""
    rank, found, trees, names = channel.rank, encoding.Arrays(), {}, {}
    with channel.together(WHAT):
        for key, value in entries().items():
            found.used = []
            trees[key], names[key] = encoding.encode(value, key, found), found.used
        sharded = {k: each for k, each in found.by_name.items() if isinstance(each, Sharded)}
        arrays = {k: each for k, each in found.by_name.items() if k not in sharded}
        hashes = {k: xxhash.xxh3_64_intdigest(json.dumps(t).encode()) for k, t in trees.items()}
        digests = {k: replica_digest(array) for k, array in arrays.items() if channel.size > 1}
    first_hashes, first_digests, homes = channel.share(
        WHAT, lambda: (hashes, digests, _homes(arrays, channel.size))
    )
    own = {key for key, each in digests.items() if first_digests.get(key) != each}
    # A writer whose copy differs from rank 0's leaves that array to rank 0.
    unable = {k for k, home in homes.items() if home == rank > 0 and (k in own or k not in arrays)}
    changed = {key: trees[key] for key in trees if first_hashes.get(key) != hashes[key]}
    apart = {key for key in trees if key in changed or not own.isdisjoint(names[key])}
    apart |= first_hashes.keys() - trees.keys()
    unable, apart = channel.merge(WHAT, (unable, apart), lambda a, b: (a[0] | b[0], a[1] | b[1]))
    homes |= dict.fromkeys(unable, 0)
    changes = {rank: {"trees": changed, "arrays": sorted(own)}} if changed or own else {}
    share = Share({key: arrays[key] for key, home in homes.items() if home == rank}, {}, changes)
    share.arrays.update({own_name(rank, key): arrays[key] for key in sorted(own)})
    for name, each in sharded.items():
        for offset, values in each.pieces:
            share.arrays[key := piece_name(name, offset)] = values
            share.pieces[key] = name, Box(offset, tuple(values.shape))
    differing = sorted(key for key in apart if key.startswith(STATE))
    facts = {"trees": trees, "homes": homes, "differing": differing}
    return share, facts | {"sharded": _check_pieces(channel, sharded)}
