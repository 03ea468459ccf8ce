"""The exact weighted mean around FSDP2, which exchanges the gradients itself during backward.

`choose_backend` picks it for a model that `fully_shard` has sharded. Each loss is multiplied by its
weight before the backward pass, and `opt.step` rescales FSDP's average by the ranks' total weight.
Every rank must run every backward pass.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from hpcload.comm.world import World, channel_of
from hpcload.gradients.layout import Layout, Slices
from hpcload.gradients.options import Options
from hpcload.gradients.window import Sums, Window
from hpcload.torch import compat, fsdp, refusals
from hpcload.torch.backends.backend import STEP, WHAT
from hpcload.torch.backends.device_accumulator import DeviceAccumulator
from hpcload.torch.backends.device_norm import Norm
from hpcload.torch.backends.fsdp_usage import Usage
from hpcload.torch.buffers import Buffers, DeviceBuffers
from hpcload.torch.exchange import Exchange
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named
from hpcload.torch.staging import Staging, forms_of


class FsdpBackend:
    """The `Backend` of a model that `fully_shard` has sharded."""

    shards_model = True

    def __init__(self, world: World, model: torch.nn.Module) -> None:
        self._world = world
        self._channel = channel_of(world)
        self._model = model
        # With CPUOffloadPolicy the shards lie on the host, while the mesh is of GPUs.
        self._mesh_device = fsdp.mesh_device(model)
        self._group = Group(world, WHAT, self._mesh_device)
        self.group: Group | None = self._group
        self._usage = Usage(world, model)

    def exchange(
        self, window: Window, trained: Named, options: Options, slices: Slices | None
    ) -> Exchange:
        with self._channel.together(WHAT):
            copies = fsdp.copies(self._world, self._model, trained)
        stages: list[Staging] = [_ShardStaging(name, param) for name, param in trained.items()]
        device = next((stage.param.device for stage in stages), self._mesh_device)

        def make() -> Sums:
            layout = Layout(forms_of(stages), alike=False)
            sums = DeviceAccumulator(layout, stages, device, weighs=False)
            return Sums(layout, sums, _ShardTransport(self._world, sums, options, copies))

        return _FsdpExchange(self._world, window, stages, make, self._usage)

    def buffers(self) -> Buffers:
        return DeviceBuffers(self._world, self._model, self._group)

    def replica(self) -> NoReturn:
        raise refusals.FSDP_OPTIONS()

    def copy_first_replica(self) -> None:
        with self._channel:
            for param in cast(Any, self._model).parameters():
                for axis, placement in enumerate(getattr(param, "placements", ())):
                    local = param.detach().to_local()
                    if placement.is_replicate() and local.numel():
                        group = param.device_mesh.get_group(axis)
                        message = local.to(self._mesh_device)
                        dist.broadcast(message, dist.get_global_rank(group, 0), group)
                        local.copy_(message)

    def reshard(self) -> None:
        for unit in fsdp.units(self._model).values():
            unit.reshard()

    def close(self) -> None:
        self._usage.close()
        self._group.close()


class _ShardStaging(Staging):
    """The buffer holds this rank's shard, in C order."""

    def __init__(self, name: str, param: Any) -> None:
        super().__init__(name, param)
        self._local_shape = param.to_local().shape
        self.length = math.prod(self._local_shape)
        self.order = None
        self.is_used = False  # by this rank, whose shard has a gradient if any rank has

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self._local_shape)

    def zeros(self) -> Any:
        self.is_used = True
        return super().zeros()

    def take(self) -> Any:
        values = super().take()
        self.taken = self.is_used
        return values

    def _for_sums(self, grad: Any) -> Any:
        return grad.detach().to_local()

    def give(self) -> None:
        self.param.grad = compat.sharded_like(self.param, self._view.to(self.param.dtype))

    def remember(self) -> None:
        self.param.grad = None  # FSDP would add to it unseen


class _ShardTransport:
    """A `Transport` with nothing to send: FSDP has left the ranks' equal mean of the sums.

    Each shard lies on `copies` ranks.
    """

    def __init__(
        self, world: World, sums: DeviceAccumulator, options: Options, copies: int
    ) -> None:
        self._size = world.size
        self._sums = sums
        self._options = options
        self._copies = copies
        self._buffers = list(sums.flats.buffers.values())
        self._norm = Norm(world, self._buffers)

    def exchange(self) -> float:
        norm, weight = self._norm.with_weight(self._sums.total)
        scale = self._size / weight
        norm *= scale / math.sqrt(self._copies)
        if math.isfinite(norm):
            compat.scale_each(self._buffers, self._options.clip(norm) * scale)
        else:
            self._sums.blame(range(len(self._sums.results)))
        return norm


class _FsdpExchange(Exchange):
    """Every rank's shards take every rank's gradient, so one with no weight adds as well."""

    def __init__(
        self,
        world: World,
        window: Window,
        stages: list[Staging],
        make: Callable[[], Sums],
        usage: Usage,
    ) -> None:
        super().__init__(world, window, stages, make)
        self._channel = channel_of(world)
        self._usage = usage
        self._shards = cast(list[_ShardStaging], stages)
        self._weight = 0.0  # of the window, before the present add

    def backward(self, loss: torch.Tensor, weight: float, last: bool, retain_graph: bool) -> None:
        super().backward(loss * weight, weight, last, retain_graph)

    def _collect(self, put: Callable[[int, Any], None]) -> None:
        if self.window.adds == 1:
            self._weight = 0.0
            for stage in self._shards:
                stage.is_used = False
        counts = self.window.weight > self._weight
        self._weight = self.window.weight
        for stage in self._shards:
            if self._usage.take(stage.param) and counts:
                stage.is_used = True
        super()._collect(put)

    def reduce(self, tolerant: bool, mark: bool) -> bool:
        self._usage.check()
        _, has_weight = self._channel.agree(STEP, self.window.weight > 0)
        if not has_weight:
            self.window.clear()
        for k, stage in enumerate(self._shards):
            if not stage.is_used:
                self.window.disown(k)
        return super().reduce(tolerant, mark)
