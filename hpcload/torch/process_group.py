"""Start `torch.distributed` from an MPI world."""

import contextlib
import datetime
import functools
import itertools
import os
import socket
import tempfile
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, choice
from hpcload.probe.probe import PROBE
from hpcload.torch import compat

_WHAT = "init_process_group"


def _timeout(world: World) -> datetime.timedelta:
    return datetime.timedelta(seconds=context_of(world).watchdog.timeout)


class _NodeStore:
    """The rendezvous store on one node. A TCPStore would open a port and ask DNS for 127.0.0.1."""

    def __init__(self) -> None:
        self.store: Store | None = None
        self.groups = itertools.count()


def _file_store(world: World, what: str) -> Store:
    """Return a store in a file with no name, which a killed job cannot leave behind. Collective."""
    channel = channel_of(world)
    with contextlib.ExitStack() as stack:

        def make() -> str:
            file = tempfile.NamedTemporaryFile(prefix="hpcload-", dir="/dev/shm")  # noqa: SIM115
            return stack.enter_context(file).name

        path = channel.share(what, make)
        with channel.together(what):
            # Never closed: PyTorch opens the path anew each time, for as long as it has the store.
            descriptor = os.open(path, os.O_RDWR)
            store = FileStore(f"/proc/self/fd/{descriptor}", -1)
            store.set_timeout(_timeout(world))
    return store


def _store(world: World, what: str) -> Store:
    """Return where a group's ranks find each other. Collective."""
    if world.num_nodes > 1:
        return _tcp_store(world, what)
    shared = context_of(world).attribute(_NodeStore)
    if shared.store is None:
        shared.store = _file_store(world, what)
    return PrefixStore(str(next(shared.groups)), shared.store)


def _tcp_store(world: World, what: str) -> TCPStore:
    channel = channel_of(world)
    host = socket.gethostname()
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
    The group ends with the world, unless the program destroys it earlier.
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
    if PROBE is not None:
        PROBE.join()
    store = _store(world, _WHAT)
    with channel.together(_WHAT), channel:
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=_timeout(world)
        )
    default = weakref.ref(dist.group.WORLD)

    def destroy() -> None:
        if dist.is_initialized() and dist.group.WORLD is default():
            dist.destroy_process_group()

    context_of(world).on_close(destroy)


def _can_use_nccl(world: World, what: str, device: torch.device) -> bool:
    """Tell whether each rank has a GPU to itself, as NCCL demands. Collective."""
    if device.type != "cuda":
        return False
    properties = torch.cuda.get_device_properties(device)
    gpu = channel_of(world).topology.node, str(getattr(properties, "uuid", device.index))
    gpus = channel_of(world).gather(what, gpu)
    return len(set(gpus)) == len(gpus) and dist.is_nccl_available()


class Group:
    """A process group of our own: NCCL's if each rank has its GPU, else Gloo's. Collective to make.

    Buckets leave at other times on each rank, so they cannot share the program's group. It ends
    with `close`, with the world, or once all ranks have dropped it.
    """

    def __init__(self, world: World, what: str, device: torch.device) -> None:
        self._context = context_of(world)
        self._context.close_dropped()
        self.device = device
        channel = channel_of(world)
        with channel.together(what) as details:
            details["device"] = device.type
        self.is_nccl = _can_use_nccl(world, what, device)
        place = _store(world, what), world.rank, world.size
        library = vars(dist)
        with channel.together(what), channel:
            if self.is_nccl:
                options = library["ProcessGroupNCCL"].Options()
                compat.set_timeout(options, _timeout(world))
                self.backend = library["ProcessGroupNCCL"](*place, options)
            else:
                self.backend = library["ProcessGroupGloo"](*place, _timeout(world))
            # NCCL connects in its first call, which would hold up a backward pass.
            self.backend.allreduce(torch.zeros(1, device=device)).wait()
        self._shut_down = functools.partial(_shut_down, self.backend, device)
        self._context.on_close(self._shut_down, self)

    def close(self) -> None:
        """End the group. All that was sent must have been waited for. Collective."""
        self._context.forget(self._shut_down)
        self._shut_down()
        del self.backend, self._shut_down


def _shut_down(backend: Any, device: torch.device) -> None:
    if device.type == "cuda":  # where waiting for a sum has only made the stream wait
        torch.cuda.synchronize(device)
    compat.shut_down(backend)
