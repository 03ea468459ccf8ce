"""What the programs share: DDP's set-up, the training loop, and its clock."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import MARK

FOLDER = Path(sys.argv[1])
CONTENDER = sys.argv[2]
RANK = int(os.environ["PMI_RANK"])
SIZE = int(os.environ["PMI_SIZE"])


def start_ddp(model: nn.Module) -> nn.Module:
    """DDP is started by mpiexec too, which spares it the import of PyTorch by torchrun."""
    dist.init_process_group(
        "gloo", f"file://{FOLDER}/meeting-{os.environ['LAUNCHED']}", rank=RANK, world_size=SIZE
    )
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
    )


def data_loader(data: Any, batch_size: int, epochs: int) -> Iterator[Any]:
    """Yield DDP's batches, with a worker for each rank if the contender's name says so."""
    workers = int("worker" in CONTENDER)
    sampler = DistributedSampler(data)
    loader = DataLoader(
        data, batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader


def train(
    batches: Iterable[Any],
    loss_of: Callable[[Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    step: Callable[[], object],
    imported: float,
) -> None:
    """Run the loop, and print where rank 0's time went. `imported` is when the imports ended."""
    now = time.time()
    seconds = {"imports": imported - float(os.environ["LAUNCHED"]), "set-up": now - imported}
    seconds |= {"data": 0.0, "model": 0.0}
    steps = 0

    def charge(phase: str) -> None:
        nonlocal now
        before = now
        now = time.time()
        seconds[phase] += now - before

    for batch in batches:
        charge("data")
        optimizer.zero_grad()
        loss_of(batch).backward()
        step()
        charge("model")
        steps += 1
    if RANK == 0:
        print(MARK + json.dumps({"seconds": seconds, "steps": steps}), flush=True)


def train_ddp(
    batches: Iterable[Any],
    loss_of: Callable[[Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    imported: float,
) -> None:
    """Do as `train` does, with the clipping that hpcload's `max_norm=1.0` stands for."""
    parameters = optimizer.param_groups[0]["params"]

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    train(batches, loss_of, optimizer, step, imported)
    dist.barrier()
    dist.destroy_process_group()


torch.set_num_threads(1)
torch.manual_seed(0)
