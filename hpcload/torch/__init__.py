"""Train PyTorch models over MPI, or start PyTorch's own process groups from it."""

# ruff: noqa: E402
from hpcload.extras import require as _require

_require("torch", "torch")

from hpcload.torch.optimizer import DistributedOptimizer
from hpcload.torch.process_group import init_process_group

__all__ = ["DistributedOptimizer", "init_process_group"]
