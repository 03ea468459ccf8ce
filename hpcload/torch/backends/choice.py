"""Which backend fits a model and its options."""

import torch

from hpcload.comm.world import World
from hpcload.gradients.options import Options
from hpcload.torch.backends.backend import Backend
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named


def choose_backend(
    world: World, model: torch.nn.Module, params: Named, options: Options, overlap: bool
) -> Backend:
    """Return the backend of an optimizer that holds `params`. Collective."""
    group = None
    if options.algorithm == "torch":
        group = Group(world, "DistributedOptimizer", [*model.parameters(), *params.values()])
    return Backend(world, model, group, overlap)
