"""Reduce gradients on their device, through a PyTorch process group (NCCL or Gloo).

`choose_backend` picks it for a model on one GPU a rank, and for `algorithm="torch"`. It joins a
`DeviceAccumulator` to a `GroupTransport`.
"""

import torch

from hpcload.comm.world import World, channel_of
from hpcload.gradients.layout import Layout, Slice, Slices
from hpcload.gradients.options import Options
from hpcload.gradients.window import Sums, Window
from hpcload.torch import refusals
from hpcload.torch.backends import device_accumulator
from hpcload.torch.backends.backend import WHAT
from hpcload.torch.backends.device_accumulator import DeviceAccumulator
from hpcload.torch.backends.device_replica import DeviceReplica
from hpcload.torch.backends.group_transport import EVERY_RANK, GroupTransport
from hpcload.torch.buffers import Buffers, DeviceBuffers
from hpcload.torch.exchange import Exchange
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named
from hpcload.torch.staging import DeviceStaging, Staging, forms_of


class DeviceBackend:
    """The `Backend` of a model on one GPU a rank, and of `algorithm="torch"`."""

    shards_model = False

    def __init__(
        self, world: World, model: torch.nn.Module, device: torch.device, overlap: bool
    ) -> None:
        self._world = world
        self._model = model
        self._overlap = overlap
        self._group = Group(world, WHAT, device)
        self.group: Group | None = self._group

    def exchange(
        self, window: Window, trained: Named, options: Options, slices: Slices | None
    ) -> Exchange:
        with channel_of(self._world).together(WHAT):
            for name, param in trained.items():
                if param.is_complex():
                    raise refusals.COMPLEX(name=name)
        stages: list[Staging] = [DeviceStaging(name, param) for name, param in trained.items()]
        if slices is None:
            slices = [[Slice(EVERY_RANK, 0, stage.length)] for stage in stages]
        # Arrays lie by owner, so that small ones, whose owners alternate, share buckets too.
        places = [
            (stage.dtype.itemsize, each[0].rank, each[-1].rank)
            for stage, each in zip(stages, slices, strict=True)
        ]
        layout = Layout(forms_of(stages), sorted(range(len(stages)), key=places.__getitem__))
        buckets = layout.stretches(slices, device_accumulator.BUCKET_BYTES)
        buckets.sort(key=lambda bucket: max(bucket.members))  # as backward completes them

        def make() -> Sums:
            sums = DeviceAccumulator(layout, stages, self._group.device, weighs=True)
            transport = GroupTransport(self._world, self._group, sums, buckets, options)
            early = transport if self._overlap else None
            return Sums(layout, sums, transport, early, takes_at_once=True)

        return Exchange(self._world, window, stages, make)

    def buffers(self) -> Buffers:
        return DeviceBuffers(self._world, self._model, self._group)

    def replica(self) -> DeviceReplica:
        return DeviceReplica(channel_of(self._world), self._group)

    def copy_first_replica(self) -> None:
        """Do nothing, since the model is whole."""

    def reshard(self) -> None:
        """Do nothing, since the model is whole."""

    def close(self) -> None:
        self._group.close()
