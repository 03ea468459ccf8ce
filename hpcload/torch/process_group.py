"""Start `torch.distributed` from an MPI world."""

import datetime
import socket
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, choice
from hpcload.torch import compat

_WHAT = "init_process_group"


def _timeout(world: World) -> datetime.timedelta:
    return datetime.timedelta(seconds=context_of(world).watchdog.timeout)


def _store(world: World, what: str) -> TCPStore:
    """Return where a group's ranks find each other. Collective."""
    channel, host = channel_of(world), "127.0.0.1" if world.num_nodes == 1 else socket.gethostname()
    with channel.together(what):
        if world.rank == 0:  # port 0 takes a free one, so jobs on one node never collide
            store = TCPStore(host, 0, world.size, True, _timeout(world), wait_for_workers=False)
    host, port = channel.share(what, lambda: (host, store.port))
    with channel.together(what):
        if world.rank:
            store = TCPStore(host, port, world.size, False, _timeout(world))
    return store


def init_process_group(world: World, backend: str = "gloo") -> None:
    """Start PyTorch's default process group, with no MASTER_ADDR or port to set. Collective.

    `backend` is "gloo" or "nccl". With NCCL each rank first selects a GPU by its local rank.
    """
    channel = channel_of(world)
    with channel.together(_WHAT) as details:
        details["backend"] = choice("backend", backend, ("gloo", "nccl"))
        if dist.is_initialized():
            raise ArgumentError("PyTorch's default process group has been started already.")
        if backend == "nccl":
            if not torch.cuda.is_available() or not dist.is_nccl_available():
                raise ArgumentError('backend="nccl" needs a GPU and a CUDA build of PyTorch.')
            torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
    store = _store(world, _WHAT)
    with channel.together(_WHAT), channel:
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=_timeout(world)
        )


class Group:
    """A process group of our own on one device: NCCL's on a GPU, else Gloo's. Collective to make.

    Buckets leave at other times on each rank, so they cannot share the program's group.
    """

    def __init__(self, world: World, what: str, tensors: Iterable[torch.Tensor]) -> None:
        with (channel := channel_of(world)).together(what) as details:
            devices = {tensor.device for tensor in tensors} or {torch.device("cpu")}
            self.device = next(iter(devices))
            if len(devices) > 1 or self.device.type not in ("cpu", "cuda"):
                raise ArgumentError(
                    'algorithm="torch" takes a model on the CPU or on one GPU a rank, not on '
                    f"{', '.join(sorted(map(str, devices)))}."
                )
            details["device"] = self.device.type
        place, library = (_store(world, what), world.rank, world.size), vars(dist)
        with channel.together(what), channel:
            if self.device.type == "cuda":
                options = library["ProcessGroupNCCL"].Options()
                compat.set_timeout(options, _timeout(world))
                self.backend = library["ProcessGroupNCCL"](*place, options)
            else:
                self.backend = library["ProcessGroupGloo"](*place, _timeout(world))
            # NCCL connects in its first call, which would hold up a backward pass.
            self.backend.allreduce(torch.zeros(1, device=self.device)).wait()
