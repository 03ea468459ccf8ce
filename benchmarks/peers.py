"""The training loops of PyTorch's own tools. It needs nothing of hpcload."""

from __future__ import annotations  # Horovod is built for Python 3.9

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from benchmarks import fashion
from benchmarks.measure import COMM, Action

BATCH = 64
X, Y = fashion.arrays()


def loop(step: Callable[[torch.Tensor, torch.Tensor], None], steps: int | None) -> Action:
    """Return an epoch, or so many steps of one, with batches by NumPy's `take`."""
    rng = np.random.default_rng(0)

    def batches() -> Iterator[tuple[fashion.Array, fashion.Array]]:
        return itertools.islice(fashion.take_loop(X, Y, rng, BATCH, COMM.rank, COMM.size), steps)

    def run() -> None:
        for x, y in batches():
            step(torch.from_numpy(fashion.scaled(x)), torch.from_numpy(y))

    return run


def ddp(
    model: nn.Module, optimizer: torch.optim.Optimizer, steps: int | None, bucket_mb: int = 25
) -> Action:
    """DDP with its gradients as views of the buckets."""
    params = list(model.parameters())
    wrapped = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, bucket_cap_mb=bucket_mb
    )

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x), y).backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return loop(step, steps)


def limit(model: nn.Module, steps: int) -> Action:
    """Forward and backward alone, on one batch."""
    x, y = torch.from_numpy(fashion.scaled(X[:BATCH])), torch.from_numpy(Y[:BATCH])

    def run() -> None:
        for _ in range(steps):
            model.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()

    return run
