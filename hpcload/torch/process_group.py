"""Start `torch.distributed` from an MPI world."""

import datetime
import socket

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, choice

_WHAT = "init_process_group"


def init_process_group(world: World, backend: str = "gloo") -> None:
    """Start PyTorch's default process group, with no MASTER_ADDR or port to set. Collective.

    `backend` is "gloo" or "nccl". With NCCL each rank first selects a GPU by its local rank.
    """
    channel = channel_of(world)
    timeout = datetime.timedelta(seconds=context_of(world).watchdog.timeout)
    with channel.together(_WHAT) as details:
        details["backend"] = choice("backend", backend, ("gloo", "nccl"))
        if dist.is_initialized():
            raise ArgumentError("PyTorch's default process group has been started already.")
        if backend == "nccl":
            if not torch.cuda.is_available() or not dist.is_nccl_available():
                raise ArgumentError('backend="nccl" needs a GPU and a CUDA build of PyTorch.')
            torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
        host = "127.0.0.1" if world.num_nodes == 1 else socket.gethostname()
        if world.rank == 0:  # port 0 takes a free one, so jobs on one node never collide
            store = TCPStore(host, 0, world.size, True, timeout, wait_for_workers=False)
    host, port = channel.share(_WHAT, lambda: (host, store.port))
    with channel.together(_WHAT):
        if world.rank:
            store = TCPStore(host, port, world.size, False, timeout)
    with channel.together(_WHAT), channel:
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout
        )
