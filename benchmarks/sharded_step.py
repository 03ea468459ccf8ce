"""A step of a large model, beside DDP, ZeRO-1 and FSDP2. WORK is "mlp" or "gpt2"."""

import os

import torch.distributed as dist

import hpcload
from benchmarks import large
from benchmarks.measure import OURS, Figure, race, speed_up

DDP, ZERO = ("DDP", "DDP, 4 MB buckets"), ("ZeRO-1", "ZeRO-1, 4 MB buckets")

with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    if os.environ["WORK"] == "mlp":
        names = *large.OPTIONS, *DDP, *ZERO
        times = race({name: large.stepper(world, name, large.mlp) for name in names}, 25)
        speed_up("A sharded step, 25M parameters", times, "DDP")
        speed_up("A sharded step, 25M parameters", times, "ZeRO-1")
        for ours, peers in ('algorithm="torch"', DDP), ('algorithm="torch", sharded', ZERO):
            ratio = min(map(times.get, peers)) / times[ours]
            Figure(f"{ours} on Gloo", ratio, f"times {peers[0]}").tell()
    else:
        times = race({name: large.stepper(world, name, large.gpt2) for name in (OURS, *DDP)}, 7)
        speed_up("A sharded step, distilgpt2", times, "DDP")
    dist.destroy_process_group()
