"""Make accelerate's processes the ranks of a world, whatever has launched them.

The constructors of `Accelerator` and `Trainer` call this on every rank: `start_group` before
accelerate looks for its processes, and `confirm` after.
"""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState

from hpcload.comm.torchrun.place import take_place
from hpcload.comm.world import World
from hpcload.errors import ArgumentError
from hpcload.torch.process_group import init_process_group


def start_group(world: World, cpu: bool) -> None:
    """Start the default process group if need be, and show accelerate its rank. Collective."""
    if not dist.is_initialized():
        init_process_group(world, "gloo" if cpu else "nccl")
    os.environ["RANK"] = str(world.rank)
    os.environ["WORLD_SIZE"] = str(world.size)
    os.environ["LOCAL_RANK"] = str(world.local_rank)
    os.environ["LOCAL_WORLD_SIZE"] = str(world.local_size)


def has_no_gpu() -> bool:
    """Tell whether to train on the CPU, where accelerate joins its processes only if told to."""
    return not torch.cuda.is_available()


def confirm(world: World) -> None:
    """Call this once accelerate has started. Refuse processes that are not the world's."""
    take_place()  # RANK and WORLD_SIZE may be new
    state = PartialState()
    if (state.process_index, state.num_processes) != (world.rank, world.size):
        raise ArgumentError(
            f"accelerate has this as process {state.process_index} of {state.num_processes}, but "
            f"it is rank {world.rank} of {world.size}. Pass the world of all ranks, and make no "
            "Accelerator or PartialState before this one."
        )
