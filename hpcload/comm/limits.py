"""How much memory a node's ranks may use: the tightest of the machine, cgroups and Slurm."""

import functools
import os
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_VERSION_1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("", "memory.max", "memory.current", "")


class Room(NamedTuple):
    """A memory limit in bytes, how much of it is in use, and what imposes it."""

    limit: int
    used: int
    source: str

    @property
    def free(self) -> int:
        """Return the bytes left."""
        return max(self.limit - self.used, 0)


@functools.cache
def _limit_files(membership: Path, root: Path) -> list[tuple[Path, str, str]]:
    """Find the cgroups' limit files, each with its usage file's name and its statistics' prefix."""
    if not membership.exists():
        return []
    found = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _VERSION_1 if controllers else _VERSION_2
        # Slurm limits the job, a few levels above the task. A container sees only the top.
        for level in (Path(group), *Path(group).parents):
            path = root / mount / level.relative_to("/") / limit_file
            if path.exists():
                found.append((path, usage_file, prefix))
    return found


def _cgroups(below: int) -> Iterator[Room]:
    for path, usage_file, prefix in _limit_files(_MEMBERSHIP, _MOUNT):
        limit = path.read_bytes().strip()
        if limit != b"max" and int(limit) < below:
            stat = dict(map(str.split, path.with_name("memory.stat").read_text().splitlines()))
            cache = sum(int(stat[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
            used = int(path.with_name(usage_file).read_text()) - cache
            yield Room(int(limit), used, "the cgroup's memory limit")


def _slurm(pids: Iterable[int], shared: int) -> Iterator[Room]:
    mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    if not mebibytes:
        per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        mebibytes = per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if mebibytes:
        usage = [psutil.Process(pid).memory_info() for pid in pids if psutil.pid_exists(pid)]
        private = sum(each.rss - each.shared for each in usage)
        used = private + max(shared, *(each.shared for each in usage))
        yield Room(mebibytes << 20, used, "the job's Slurm memory limit")


def address_space() -> Room | None:
    """Return this process's limit on address space, which all that it maps counts against."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return Room(limit, psutil.Process().memory_info().vms, "`ulimit -v`")


def most_mappings() -> int:
    """Return how many mappings the kernel allows a process."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 1 << 16


def room(pids: Iterable[int], shared: int = 0) -> Room:
    """Return the tightest limit on the processes `pids`, which share `shared` bytes."""
    memory = psutil.virtual_memory()
    machine = Room(memory.total, memory.total - memory.available, "the node's memory")
    rooms = [machine, *_cgroups(memory.total), *_slurm(pids, shared)]
    return min(rooms, key=lambda each: each.free)
