"""What `hpcload doctor` finds and measures."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hpcload.comm.launch import library
from hpcload.comm.mpi import MPI
from hpcload.comm.shared import node_room
from hpcload.comm.world import World, channel_of
from hpcload.loader.prefetch import affinity
from hpcload.store.store import Store

_SIZES = 4096, 1 << 20, 1 << 24
_ROWS, _ROW_BYTES, _BATCH = 1024, 1024, 256


def _hosts(world: World) -> list[dict[str, Any]]:
    topology, host = channel_of(world).topology, None
    masks = topology.node_comm.gather(sorted(os.sched_getaffinity(0)))
    if masks is not None:
        room = node_room(topology)
        cpus = {cpu for mask in masks for cpu in mask}
        host = {
            "name": topology.host(world.rank),
            "ranks": list(topology.pids),
            "cores": os.cpu_count(),
            "binding": masks,
            "numa_nodes": affinity.numa_nodes(cpus),
            "memory": {"limit": room.limit, "free": room.free, "set_by": room.source},
            "dev_shm_free": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
            "gpus": sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
            + sorted(
                p.parents[1].name for p in Path("/sys/class/drm").glob("card*/device/*vram_total")
            ),
            "rdma_devices": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
            "omp_num_threads": os.environ.get("OMP_NUM_THREADS"),
        }
    return [each for each in channel_of(world).gather("doctor", host) if each]


def _seconds(world: World, action: Callable[[], object]) -> float:
    """Return the median time of the slowest rank."""
    times = np.empty(7)
    for k in range(len(times)):
        world.barrier()
        began = time.perf_counter()
        action()
        times[k] = time.perf_counter() - began
    return float(np.median(world.allreduce(times, "max")))


def _allreduce(world: World, nbytes: int) -> dict[str, float]:
    array = world.empty(nbytes // 4)
    array[:] = 1
    return {
        "bytes": nbytes,
        "seconds": _seconds(world, lambda: world.allreduce(array, "mean")),
        "mpi_seconds": _seconds(world, lambda: world.allreduce(array, "mean", "mpi")),
    }


def _reads(world: World) -> dict[str, Any]:
    rows = np.ones((_ROWS, _ROW_BYTES), np.uint8)
    away = np.flatnonzero(channel_of(world).topology.node_of == (world.node + 1) % world.num_nodes)
    owner = away[world.local_rank % len(away)]
    chosen = owner * _ROWS + np.random.default_rng(0).permutation(_ROWS)[:_BATCH]
    with Store.from_arrays(world, {"x": rows}, placement="sharded") as store:
        seconds = _seconds(world, lambda: store[chosen])
    remote = world.num_nodes > 1
    return {"rows": _BATCH, "bytes": _BATCH * _ROW_BYTES, "seconds": seconds, "remote": remote}


def survey(world: World) -> dict[str, Any]:
    """Return the findings on every rank. Collective."""
    levels = {
        getattr(MPI, f"THREAD_{n}"): n for n in ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
    }
    return {
        "mpi": {"library": library(), "thread_level": f"MPI_THREAD_{levels[MPI.Query_thread()]}"},
        "ranks": world.size,
        "hosts": _hosts(world),
        "allreduce": [_allreduce(world, nbytes) for nbytes in _SIZES if world.size > 1],
        "one_sided": _reads(world),
    }
