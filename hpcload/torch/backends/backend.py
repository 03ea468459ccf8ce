"""The protocols that every gradient backend of `DistributedOptimizer` implements.

`torch.update` asks a `Backend` for the `Exchange` that reduces the gradients, and `torch.sharding`
uses its `Replica`.
"""

from typing import Protocol

import torch

from hpcload.gradients.layout import Slice, Slices
from hpcload.gradients.options import Options
from hpcload.gradients.window import Window
from hpcload.torch.buffers import Buffers
from hpcload.torch.exchange import Exchange
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named

WHAT = "DistributedOptimizer"
STEP = "opt.step"

Owners = dict[torch.Tensor, list[Slice]]  # each parameter's slices, and the rank that steps each


class Replica(Protocol):
    """The whole parameters that a rank computes with, when each rank steps only its slices.

    That is `shard=True`, which partitions the optimizer's state as ZeRO does.

    Only `Sharding` calls it, on the program's thread. All but `close` is collective.
    """

    def hold(self, trained: Named, frozen: Named) -> None:
        """Make parameters ready to be cut into slices. Later calls may repeat some."""

    def route(self, owners: Owners) -> None:
        """Record which rank steps which slices."""

    def check(self, what: str) -> None:
        """Raise if the program has changed the parameters in a way that ranks could race on."""

    def gather(self) -> None:
        """Give all ranks the slices that all have just stepped."""

    def close(self) -> None:
        """Leave this rank with parameters of its own."""


class Backend(Protocol):
    """Chosen once for an optimizer, and of the same kind on all ranks.

    The optimizer and its `Update` call it, on the program's thread. Every method is collective.
    """

    group: Group | None  # our own process group, unless the sums are in host memory
    shards_model: bool  # so that every rank runs every forward and backward pass, even at weight 0

    def exchange(
        self, window: Window, trained: Named, options: Options, slices: Slices | None
    ) -> Exchange:
        """Give `window`, which accumulates one step's gradients, new sums for `trained`.

        With `slices`, a rank needs the mean of its own slices only, as in a reduce-scatter.
        """

    def buffers(self) -> Buffers:
        """Return what keeps the model's buffers, such as BatchNorm's, equal on all ranks."""

    def replica(self) -> Replica:
        """Return what keeps the parameters whole under `shard=True`."""

    def copy_first_replica(self) -> None:
        """Broadcast each shard of the model from its first replica to the others, as in HSDP."""

    def reshard(self) -> None:
        """Drop gathered copies of a sharded model's parameters."""

    def close(self) -> None:
        """Remove any hooks and end the group, once the exchange has been closed."""
