"""A step of a large model, beside DDP, ZeRO-1 and FSDP2. WORK is "mlp" or "gpt2"."""

import os

import torch.distributed as dist

import hpcload
from benchmarks import large
from benchmarks.measure import OURS, race, speed_up

DDP, ZERO = ("DDP", "DDP, 4 MB buckets"), ("ZeRO-1", "ZeRO-1, 4 MB buckets")

with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    if os.environ["WORK"] == "mlp":
        names = OURS, "hpcload, unsharded", *DDP, *ZERO
        times = race({name: large.stepper(world, name, large.mlp) for name in names}, 25)
        speed_up("A sharded step, 25M parameters", times, "DDP")
        speed_up("A sharded step, 25M parameters", times, "ZeRO-1")
    else:
        times = race({name: large.stepper(world, name, large.gpt2) for name in (OURS, *DDP)}, 7)
        speed_up("A sharded step, distilgpt2", times, "DDP")
    dist.destroy_process_group()
