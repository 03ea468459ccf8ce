"""Train PyTorch models over MPI, or start PyTorch's own process groups from it."""

# ruff: noqa: E402
from hpcload.extras import require as _require

_require("torch", "torch")

from hpcload.torch.global_batch.gather import all_gather
from hpcload.torch.optimizer import DistributedOptimizer
from hpcload.torch.process_group import init_process_group

__all__ = ["DistributedOptimizer", "all_gather", "init_process_group"]
