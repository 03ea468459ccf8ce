"""The node's highest PSS above idle over some steps, of one contender in a fresh job."""

import os

import torch
import torch.distributed as dist

import hpcload
from benchmarks import large
from benchmarks.measure import Figure, Peak

with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    work, name = os.environ["WORK"], os.environ["CONTENDER"]
    torch.optim.AdamW([torch.zeros(1)]).step()  # what these import counts as idle
    if work == "gpt2":
        from transformers import GPT2LMHeadModel  # noqa: F401
    peak = Peak()
    step = large.stepper(world, name, getattr(large, work))
    step()
    with peak:
        for _ in range(4):
            step()
    Figure(f"{work}, {world.size} ranks, {name}", peak.above_idle / 2**20, "MiB").tell()
    del step
    dist.destroy_process_group()
