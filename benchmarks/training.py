"""PyTorch on Fashion-MNIST, with fused AdamW and clipping, at 64 samples a rank."""

import itertools
import os
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

import hpcload
from benchmarks import fashion, models, peers
from benchmarks.measure import OURS, Action, Figure, race, speed_up


def ours(widths: tuple[int, ...], steps: int | None, **options: Any) -> Action:
    """Return an epoch, or so many steps of one."""
    model, adamw = models.build(widths)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0, **options)
    loader = hpcload.Loader(
        world,
        store,
        batch_size=peers.BATCH,
        micro_batch_size=peers.BATCH if options.get("reproducible") else None,
        normalize={"x": (fashion.MEAN, fashion.STD)},
        device="cpu",
    )

    totals = itertools.count(steps or 0, steps or 0)

    def run() -> None:
        for batch in loader if steps is None else loader.steps(next(totals)):
            opt.zero_grad()
            for part in loader.micro_batches(batch) if options.get("reproducible") else (batch,):
                loss = nn.functional.cross_entropy(model(part["x"]), part["y"])
                opt.backward(loss, weight=len(part["y"]))
            opt.step()

    return run


def contenders(widths: tuple[int, ...], steps: int | None) -> dict[str, Action]:
    """Return what every comparison has."""
    found = {OURS: ours(widths, steps)}
    for size in 25, 4 if widths is models.LARGE else 1:
        found[f"DDP, {size} MB buckets"] = peers.ddp(*models.build(widths), steps, size)
    whole = -(-len(peers.X) // (peers.BATCH * world.size))
    return found | {
        "limit: forward and backward": peers.limit(models.build(widths)[0], steps or whole)
    }


def mlp() -> None:
    """The small model, on one host."""
    exact = "hpcload, reproducible"
    small = contenders(models.SMALL, None) | {exact: ours(models.SMALL, None, reproducible=True)}
    small[sharded := "hpcload, shard=True"] = ours(models.SMALL, None, shard=True)
    times = race(small, 5)
    speed_up("PyTorch MLP epoch", times, "DDP")
    speed_up("PyTorch MLP epoch, shard=True", times | {OURS: times[sharded]}, "DDP")
    both = {name: times[name] for name in (exact, OURS)}
    work = "PyTorch MLP epoch, reproducible"
    Figure(work, times[exact] / times[OURS], "times as long as ordinary", both).tell()


def large() -> None:
    """The large model, on one host."""
    speed_up("PyTorch, 25M parameters, 8 steps", race(contenders(models.LARGE, 8), 5), "DDP")


def two_hosts() -> None:
    """The ranks share a 1 Gbit link."""
    for name, widths, steps in ("MLP", models.SMALL, 100), ("25M parameters", models.LARGE, 2):
        variants = {
            "hpcload, no overlap": ours(widths, steps, overlap=False),
            "hpcload, bfloat16": ours(widths, steps, compression="bfloat16"),
        }
        times = race(contenders(widths, steps) | variants, 5)
        work = f"PyTorch over 1 Gbit, {name}, {steps} steps"
        speed_up(work, times, "DDP")
        Figure(f"{work}: overlap", times["hpcload, no overlap"] / times[OURS], "times").tell()
        Figure(f"{work}: compression", times[OURS] / times["hpcload, bfloat16"], "times").tell()


with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    x, y = (np.split(each, world.size)[world.rank] for each in (peers.X, peers.Y))
    store = hpcload.Store.from_arrays(world, {"x": x, "y": y})
    {"mlp": mlp, "large": large, "link": two_hosts}[os.environ["WORK"]]()
    dist.destroy_process_group()
