"""The exact weighted mean around FSDP2, which exchanges the gradients itself during backward."""

import math
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from hpcload.comm.call import Call
from hpcload.comm.channel import Channel
from hpcload.comm.world import World
from hpcload.errors import ArgumentError
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.reducer import Slice
from hpcload.gradients.window import Window
from hpcload.torch.device_reducer import DeviceReducer
from hpcload.torch.exchange import Exchange, Forms
from hpcload.torch.process_group import Group
from hpcload.torch.staging import Staging


def is_sharded(model: torch.nn.Module) -> bool:
    """Tell whether the parameters are DTensors."""
    return any(hasattr(param, "device_mesh") for param in model.parameters())


def _sharded_modules(model: torch.nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in model.modules() if isinstance(each, kind)]


def reshard(model: torch.nn.Module) -> None:
    """Drop the gathered copies that a forward pass with no backward leaves in the model."""
    for each in _sharded_modules(model):
        each.reshard()


def copy_first_replica(channel: Channel, model: torch.nn.Module) -> None:
    """Where a mesh repeats the shards (HSDP), give all the first one's. Collective."""
    with channel:
        for param in cast(Any, model).parameters():
            for axis, placement in enumerate(getattr(param, "placements", ())):
                if placement.is_replicate() and (local := param.detach().to_local()).numel():
                    group = param.device_mesh.get_group(axis)
                    dist.broadcast(local, dist.get_global_rank(group, 0), group)


def copies(world: World, model: torch.nn.Module, params: dict[str, Any]) -> int:
    """Return on how many ranks each shard lies, or refuse what `fully_shard` alone has not made."""
    counts, managed = set[int](), bool(_sharded_modules(model))
    for name, param in params.items():
        mesh = getattr(param, "device_mesh", None)
        spans = managed and mesh is not None and mesh.size() == world.size
        if spans and all(each.is_replicate() for each in param.placements[:-1]):
            counts.add(world.size // param.device_mesh.size(-1))
            if len(counts) == 1:
                continue
        raise ArgumentError(
            f"{name!r} is not sharded as the others, or not by fully_shard alone over all "
            f"{world.size} ranks. Apply fully_shard to the whole model, with one mesh."
        )
    return max(counts, default=1)


class _LocalStaging(Staging):
    """The buffer holds this rank's shard, in C order."""

    def __init__(self, name: str, param: Any) -> None:
        super().__init__(name, param)
        self._local_shape = param.to_local().shape
        self.length, self.order = math.prod(self._local_shape), None

    def attach(self, flat: Any) -> None:
        self.mean = flat

    def _contiguous(self, grad: Any) -> Any:
        return grad.to_local().detach().to(self._wide).reshape(-1)

    def give(self) -> None:
        param: Any = self.param
        local = self.mean.view(self._local_shape).to(param.dtype)
        param.grad = type(param).from_local(
            local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
        )

    def remember(self) -> None:
        self.param.grad = None  # FSDP would add to it unseen


class _ShardReducer(DeviceReducer):
    """It is given the ranks' equal mean of weight * gradient, and so has nothing to send."""

    def __init__(self, world: World, forms: Forms, options: Options, group: Group, copies: int):
        super().__init__(world, "opt.step", forms, options, group, False)
        self.call = Call("opt.step", {"arrays": list(forms), **options._asdict()})
        self._counted, self._copies = list(self._sums.flat.values()), copies

    def _cut(self, slices: Sequence[Sequence[Slice]]) -> list[Any]:
        return []

    def takes_at_once(self, last: bool) -> bool:
        return False

    def begin(self, weight: float) -> None:
        super().begin(weight)
        self._factor = 1.0

    def reduce(self, *, skip: bool = False, mark: bool = False) -> bool:
        if not self._channel.agree(self.call.what, self.weight > 0)[1]:
            self.clear()
        self._sums.settle(range(len(self.slots)))
        return super().reduce(skip=skip, mark=mark)

    def _scale_for(self, weight: float) -> float:
        return self._channel.size / weight

    def _norm(self) -> float:
        return super()._norm() / math.sqrt(self._copies)


class FsdpExchange(Exchange):
    """Every rank's shards take every rank's gradient, so one with no weight adds as well."""

    def __init__(
        self,
        world: World,
        window: Window,
        params: dict[str, Any],
        options: Options,
        group: Group,
        copies: int,
    ) -> None:
        stages: list[Staging] = [_LocalStaging(name, param) for name, param in params.items()]
        super().__init__(
            world, window, stages, lambda forms: _ShardReducer(world, forms, options, group, copies)
        )

    def backward(self, loss: torch.Tensor, weight: float, last: bool, **kwargs: Any) -> None:
        super().backward(loss * weight, weight, last, **kwargs)
