"""Gradients that stay in PyTorch, beside DDP and ZeRO-1. WORK is "mlp" or "deep".

It runs on the CPU with Gloo. With DEVICE=cuda it takes GPUs, and NCCL if each rank has its own.
"""

import os

import torch
import torch.distributed as dist

import hpcload
from benchmarks import large
from benchmarks.measure import OURS, Action, race, speed_up

DEVICE = os.environ.get("DEVICE", "cpu")
WORK = os.environ["WORK"]
MODEL = {"mlp": "25M parameters", "deep": "162 small tensors"}[WORK]


def contender(name: str, passes: int) -> Action:
    """Return a step that has ended on the device too, after the first few."""
    step = large.stepper(world, name, lambda: getattr(large, WORK)(device=DEVICE), passes)

    def run() -> None:
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    for _ in range(2):  # both DDP and we learn from those
        run()
    return run


def compare(work: str, ours: str, peer: str, passes: int) -> None:
    """Race against the peer with two sizes of bucket."""
    contenders = {OURS: contender(ours, passes)}
    for name in peer, f"{peer}, 4 MB buckets":
        contenders[name] = contender(name, passes)
    speed_up(f"{work}, {MODEL}, {DEVICE}, {library}", race(contenders, 15), peer)


with hpcload.init() as world:
    library = "gloo"
    if DEVICE == "cuda":
        torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
        if world.local_size <= torch.cuda.device_count():
            library = "nccl"
    hpcload.torch.init_process_group(world, library)
    compare('algorithm="torch"', 'algorithm="torch"', "DDP", 1)
    compare('algorithm="torch", 4 passes a step', 'algorithm="torch"', "DDP", 4)
    compare('algorithm="torch", sharded', 'algorithm="torch", sharded', "ZeRO-1", 1)
    dist.destroy_process_group()
