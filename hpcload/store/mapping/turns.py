"""Which stretches a rank maps: its share by size, and then work stolen from its neighbours.

`FolderMap` iterates `turns` on every rank. Ranks claim stretches by lock files, with no MPI.
"""

import heapq
import os
from collections.abc import Iterator, Mapping

_NEIGHBOURS = 8  # so that the file operations do not grow with the square of the ranks


def shares_by_size(sizes: Mapping[int, int], ranks: int) -> list[list[int]]:
    """Deal numbered stretches out, the largest first, each to the rank that has the least."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(sizes, key=lambda number: (-sizes[number], number)):
        load, rank = loads[0]
        shares[rank].append(number)
        heapq.heapreplace(loads, (load + max(sizes[number], 1), rank))
    return shares


def _take(folder: str, number: int) -> bool:
    """Claim a stretch by creating a file. An MPI message would wait for the owner's batch."""
    try:
        os.close(os.open(os.path.join(folder, str(number)), os.O_CREAT | os.O_EXCL, 0o666))
    except FileExistsError:
        return False
    return True


def turns(shares: list[list[int]], rank: int, folder: str) -> Iterator[int]:
    """Yield the stretches that fall to `rank`. All ranks share `folder`, which begins empty."""
    yield from shares[rank][:1]
    for number in shares[rank][1:]:
        if _take(folder, number):
            yield number
    for step in range(1, min(len(shares), _NEIGHBOURS + 1)):
        theirs = shares[(rank + step) % len(shares)]
        for number in reversed(theirs[1:]):
            if _take(folder, number):
                yield number
