"""The MLP epoch under Horovod, beside DDP. Horovod needs an older PyTorch, with no fused AdamW."""

import tempfile

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import models, peers
from benchmarks.measure import COMM, Figure, race

hvd.init(COMM)
model, adamw = models.build(models.SMALL, fused=False)
opt = hvd.DistributedOptimizer(adamw, model.named_parameters(), groups=1)


def step(x: torch.Tensor, y: torch.Tensor) -> None:
    """Clip between the exchange and the update."""
    opt.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    opt.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with opt.skip_synchronize():
        opt.step()


with tempfile.TemporaryDirectory() as own:
    rendezvous = f"file://{COMM.bcast(own)}/rendezvous"
    dist.init_process_group("gloo", rendezvous, rank=COMM.rank, world_size=COMM.size)
    times = race({"Horovod": peers.loop(step, None)}, 5)
    hvd.shutdown()  # its thread polls, which would slow DDP down
    times |= race({"DDP": peers.ddp(*models.build(models.SMALL, fused=False), None)}, 5)
work = f"Horovod's MLP epoch, PyTorch {torch.__version__}"
Figure(work, times["DDP"] / times["Horovod"], "times DDP", seconds=times).tell()
