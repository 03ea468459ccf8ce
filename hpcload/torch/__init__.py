"""Train PyTorch models over MPI, or start PyTorch's own process groups from it."""

from hpcload.torch.optimizer import DistributedOptimizer
from hpcload.torch.process_group import init_process_group

__all__ = ["DistributedOptimizer", "init_process_group"]
