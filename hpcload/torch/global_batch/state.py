"""What a world's operations over the global batch share: a clock, and a sum over the ranks.

Every other module here gets the world's one `GlobalBatch` from `global_batch_of`. The clock is the
`Moment`, by which `requests.py` tells calls that belong together.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from hpcload.comm.call import Call
from hpcload.comm.world import World, channel_of, context_of
from hpcload.steps import Share, Updates
from hpcload.torch.global_batch.vectors import Vectors
from hpcload.torch.process_group import Group

T = TypeVar("T")

# The host waits for no device here, and shared memory is faster than Gloo.
_HOST_DEVICES = ("cpu",)


class Moment(NamedTuple):
    """Where a rank is in its loop. Only calls that are made at the same moment belong together."""

    steps: int  # calls of `opt.step` since the last update, which wait for no rank
    batch: int | None  # the serial of a loader's share on which no step has been taken


class Summand(NamedTuple):
    """The form of a flat tensor that the ranks add up."""

    length: int
    dtype: torch.dtype
    on_device: bool


class GlobalBatch:
    """One for each world. Every rank takes part in every operation, so all count alike."""

    world: World

    def __init__(self) -> None:
        self.steps = 0
        self.moment: Moment | None = None  # of this rank's last forward call
        self.last_layer: tuple[Moment, int] | None = None  # since the last backward pass
        self.missed: set[Hashable] = set()  # calls that took place while this rank made another
        self.ran_backward = False  # since this rank's last forward call
        self.device: torch.device | None = None  # where an optimizer keeps its gradients
        self._group: Group | None = None

    def connect(self, world: World) -> None:
        """Begin to serve `world`."""
        self.world = world
        self.channel = channel_of(world)
        self.channel.expects_open_calls = True
        self.updates = self.part(Updates)

    def part(self, kind: type[T]) -> T:
        """Return the world's one `kind`."""
        return context_of(self.world).attribute(kind)

    def now(self) -> Moment:
        """Return this rank's moment."""
        return self.moment_of(self.updates.share())

    def moment_of(self, share: Share | None) -> Moment:
        """Return the moment of a rank that is working on `share`."""
        if share is None or share.stepped:
            return Moment(self.steps, None)
        return Moment(self.steps, share.serial)

    def micro_batch(self) -> int | None:
        """Return the number of the micro-batch that the program is working on, if any."""
        share = self.updates.share()
        if share is None:
            return None
        return share.micro

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        """Tell whether the device's process group is to carry this tensor."""
        return tensor.device == self.device and tensor.device.type not in _HOST_DEVICES

    def count(self, call: Call, numbers: Sequence[float]) -> list[float]:
        """Return the sums of a few numbers. Collective."""
        sums = np.array(numbers, np.float64)
        context_of(self.world).allreducer.add_up(call, sums)
        return list(sums.tolist())

    def add_up(
        self, call: Call, form: Summand, values: Vectors | None, numbers: Sequence[float] = ()
    ) -> tuple[Vectors, list[float]]:
        """Return the sums of `values`, which may be overwritten, and of `numbers`. Collective.

        A rank that only answers passes None, and gets an array.
        """
        if not form.on_device:
            return self._add_on_host(call, form, values, numbers)
        present, *sums = self.count(call, [values is not None, *numbers])
        if values is None or present < self.world.size:
            # A rank in its step has gradients in flight, behind which NCCL might wait for ever.
            return self._add_on_host(call, form, values, ())[0], sums
        if self._group is None:
            self._group = Group(self.world, call.what, values.device)
        with self.channel:
            self._group.backend.allreduce(values).wait()  # on a GPU it is the stream that waits
        return values, sums

    def _add_on_host(
        self, call: Call, form: Summand, values: Vectors | None, numbers: Sequence[float]
    ) -> tuple[Vectors, list[float]]:
        if isinstance(values, torch.Tensor):
            total, sums = self._add_on_host(call, form, values.cpu().numpy(), numbers)
            return torch.from_numpy(total).to(values.device), sums
        if values is None:
            values = torch.zeros(form.length, dtype=form.dtype, device="cpu").numpy()
        if numbers:
            values = np.concatenate([values, np.array(numbers, values.dtype)])
        context_of(self.world).allreducer.add_up(call, values)
        return values[: form.length], values[form.length :].tolist()


def global_batch_of(world: World) -> GlobalBatch:
    """Return the world's, on a rank that may never have used it."""
    batch = context_of(world).attribute(GlobalBatch)
    if not hasattr(batch, "world"):
        batch.connect(world)
    return batch
