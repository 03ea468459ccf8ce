"""What an optimizer needs of the place where its gradients are summed."""

import torch

from hpcload.comm.world import World, channel_of
from hpcload.torch import fsdp
from hpcload.torch.process_group import Group


class Backend:
    """Chosen once for an optimizer, and of the same kind on all ranks."""

    def __init__(
        self, world: World, model: torch.nn.Module, group: Group | None, overlap: bool
    ) -> None:
        self._world = world
        self._model = model
        self.group = group
        self.overlap = overlap
        self.shards_model = fsdp.is_sharded(model)

    def copy_first_replica(self) -> None:
        """Where a mesh repeats the shards, give all the first one's. Collective."""
        fsdp.copy_first_replica(channel_of(self._world), self._model)

    def reshard(self) -> None:
        """Drop gathered copies of the parameters."""
        fsdp.reshard(self._model)
