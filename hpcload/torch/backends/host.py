"""Gradients that are summed in a node's shared memory, and by MPI between nodes.

`choose_backend` picks it where neither FSDP nor a process group is to reduce the gradients.
`hpcload.gradients` does the summing.
"""

from typing import Any

import torch

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gate import Gate
from hpcload.gradients.choice import host_sums
from hpcload.gradients.layout import Layout, Slices
from hpcload.gradients.options import Options
from hpcload.gradients.window import Sums, Window
from hpcload.torch import refusals
from hpcload.torch.backends.backend import STEP, WHAT, Owners
from hpcload.torch.buffers import Buffers
from hpcload.torch.exchange import Exchange
from hpcload.torch.ownership import flat
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named, SharedParameters
from hpcload.torch.staging import Staging, forms_of
from hpcload.trees.arrays import bits


class HostBackend:
    """The `Backend` of a model on the CPU, and of any that asks for our own sums."""

    group: Group | None = None
    shards_model = False

    def __init__(self, world: World, model: torch.nn.Module, overlap: bool) -> None:
        self._world = world
        self._model = model
        self._overlap = overlap

    def exchange(
        self, window: Window, trained: Named, options: Options, slices: Slices | None
    ) -> Exchange:
        stages = [Staging(name, param) for name, param in trained.items()]

        def make() -> Sums:
            layout = Layout(forms_of(stages))
            return host_sums(
                self._world, STEP, layout, options, overlap=self._overlap, slices=slices
            )

        return Exchange(self._world, window, stages, make)

    def buffers(self) -> Buffers:
        return Buffers(self._world, self._model)

    def replica(self) -> "NodeReplica":
        return NodeReplica(self._world)

    def copy_first_replica(self) -> None:
        """Do nothing, since the model is whole."""

    def reshard(self) -> None:
        """Do nothing, since the model is whole."""

    def close(self) -> None:
        """Do nothing, since it has no hook or group."""


class NodeReplica:
    """A `Replica` that a node's ranks share, so that only other nodes need be sent a slice."""

    def __init__(self, world: World) -> None:
        context = context_of(world)
        self._channel = channel_of(world)
        self._lanes = list(context.allreducer.hierarchy.lanes.values())
        self._shared = context.attribute(SharedParameters)
        context.attribute(Gate).watch(self._shared)
        self._watched: Named = {}
        self._owners: Owners = {}
        self._token = object()  # stands for this one in records that must not keep it alive

    def hold(self, trained: Named, frozen: Named) -> None:
        with self._channel.together(WHAT):
            for name, param in trained.items():
                if not param.is_cpu:
                    raise refusals.SHARDED_OFF_HOST(name=name, device=param.device)
        self._watched = dict(trained)
        for name, param in frozen.items():
            if type(param) is torch.nn.Parameter and param.is_cpu and not param.is_sparse:
                self._watched[name] = param
        self._shared.add(self._channel, WHAT, self._watched, self._token, trained)

    def route(self, owners: Owners) -> None:
        self._owners = owners
        self._routes = [(lane, self._bytes_of(lane.owners)) for lane in self._lanes]

    def _bytes_of(self, ranks: list[int | None]) -> list[list[Any]]:
        """Return the shared memory of each of these ranks' slices."""
        found: dict[int | None, list[Any]] = {rank: [] for rank in ranks}
        for param, slices in self._owners.items():
            for rank, start, stop in slices:
                if rank in found:
                    found[rank].append(bits(flat(param)[start:stop]))
        return [found[rank] for rank in ranks]

    def check(self, what: str) -> None:
        if self._watched:
            self._shared.check(self._channel, what, self._watched, self._owners)

    def gather(self) -> None:
        if not self._channel.one_node:
            with self._channel:
                for lane, shares in self._routes:
                    lane.all_gather(shares)
                self._channel.mailboxes.barrier()

    def close(self) -> None:
        self._shared.release(self._watched.values(), self._token)
        self._watched = {}
        self._routes = []
