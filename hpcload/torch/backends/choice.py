"""Which backend fits a model and its options.

`DistributedOptimizer` calls `choose_backend` once, on every rank, as it is made.
"""

import torch

from hpcload.comm.world import World, channel_of
from hpcload.gradients.options import Options
from hpcload.torch import fsdp, refusals
from hpcload.torch.backends.backend import WHAT, Backend
from hpcload.torch.backends.device import DeviceBackend
from hpcload.torch.backends.fsdp import FsdpBackend
from hpcload.torch.backends.host import HostBackend
from hpcload.torch.shared_parameters import Named


def choose_backend(
    world: World, model: torch.nn.Module, params: Named, options: Options, overlap: bool
) -> Backend:
    """Return the backend of an optimizer that holds `params`. Collective."""
    channel = channel_of(world)
    tensors = [*model.parameters(), *params.values()]
    devices = {tensor.device for tensor in tensors} or {torch.device("cpu")}
    device = next(iter(devices))
    is_sharded = fsdp.is_sharded(model)
    is_asked_for = options.algorithm == "torch"
    with channel.together(WHAT) as details:
        details["FSDP"] = is_sharded
        if is_asked_for and (len(devices) > 1 or device.type not in ("cpu", "cuda")):
            raise refusals.DEVICES(devices=", ".join(sorted(map(str, devices))))
    if is_sharded:
        return FsdpBackend(world, model)
    everywhere, _ = channel.agree(WHAT, is_asked_for or stays_on_gpu(tensors, options))
    if everywhere:
        return DeviceBackend(world, model, device, overlap)
    return HostBackend(world, model, overlap)


def stays_on_gpu(params: list[torch.Tensor], options: Options) -> bool:
    """Tell whether "auto" leaves these parameters' gradients where they are."""
    if options.algorithm != "auto" or options.reproducible or options.compression:
        return False
    devices = {param.device for param in params}
    on_one_gpu = [device.type for device in devices] == ["cuda"]
    has_groups = torch.distributed.is_available()
    return on_one_gpu and has_groups and not any(param.is_complex() for param in params)
