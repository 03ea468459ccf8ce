"""The cores that fall to this rank, given its affinity mask and the ranks that share it."""

import functools
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


@functools.cache
def numa_node(cpu: int) -> int:
    """Return the NUMA node of a CPU; 0 on a kernel that knows of none."""
    return next((int(link.name[4:]) for link in (_CPUS / f"cpu{cpu}").glob("node[0-9]*")), 0)


def numa_nodes(cpus: Collection[int]) -> dict[int, list[int]]:
    """Group CPUs by NUMA node."""
    nodes: dict[int, list[int]] = {}
    for cpu in sorted(cpus):
        nodes.setdefault(numa_node(cpu), []).append(cpu)
    return nodes


def own_cpus(masks: Sequence[Collection[int]], local_rank: int) -> list[int]:
    """Return this rank's fair part of its mask, on as few NUMA nodes as may be."""
    mine = sorted(masks[local_rank], key=lambda cpu: (numa_node(cpu), cpu))
    sharers = [rank for rank, mask in enumerate(masks) if not set(mine).isdisjoint(mask)]
    turn = sharers.index(local_rank)
    start, stop = (k * len(mine) // len(sharers) for k in (turn, turn + 1))
    return mine[start : max(stop, start + 1)]


@functools.cache
def _warn_bound() -> None:
    warnings.warn(
        "The launcher bound this rank to one core, which all its loader threads will share. Use "
        "`mpiexec --bind-to none` or `srun --cpus-per-task=N`.",
        RuntimeWarning,
        stacklevel=4,
    )


def check_binding(workers: int) -> None:
    """Warn, once, if several threads are bound to one core of a machine that has more."""
    if workers > 1 and len(os.sched_getaffinity(0)) == 1 < (os.cpu_count() or 1):
        _warn_bound()
