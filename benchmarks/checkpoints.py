"""Saving and restoring 1 GiB of a model and its AdamW state, beside PyTorch's own ways."""

import gc
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import hpcload
from benchmarks.measure import OURS, Figure, Peak, race
from hpcload.torch.shared_parameters import trim_heap


def training(shard: bool, steps: int = 1) -> dict[str, Any]:
    """Return a model of a third of a GiB, and its optimizer."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(21)))
    adamw = torch.optim.AdamW(model.parameters(), fused=True)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, shard=shard)
    for _ in range(steps):
        opt.backward(model(torch.ones(1, 2048)).sum())
        opt.step()
    return {"model": model, "opt": opt}


def saves(folder: Path, shard: bool) -> None:
    """Each contender starts once the disk is quiet, on state that has just been written."""
    state, theirs, pending = training(shard), folder / "theirs", []
    plain = {key: each.state_dict() for key, each in training(False).items()}

    def torch_save() -> None:
        if world.rank == 0:
            with (theirs / "all.pt").open("wb") as file:
                torch.save(plain, file)
                file.flush()
                os.fsync(file.fileno())

    with hpcload.Run(world, folder / "ours", state=state, keep=1, progress=False) as run:

        def settle(_: str) -> None:
            run._checkpointer.wait()
            while pending:
                pending.pop().result()
            if world.rank == 0:
                shutil.rmtree(theirs, ignore_errors=True)
                theirs.mkdir()
                os.sync()
            state["opt"].backward(state["model"](torch.ones(1, 2048)).sum())
            state["opt"].step()

        background = {
            OURS: lambda: run.save(wait=False),
            "async_save": lambda: pending.append(dcp.async_save(plain, checkpoint_id=theirs)),
        }
        times = race(background, 3, settle)
        share = times[OURS] / times["async_save"]
        Figure(f"Pause of a save, shard={shard}", share, "of async_save's", times).tell()
        times = race({OURS: run.save, "torch.save": torch_save}, 5, settle)
        share, unit = times[OURS] / times["torch.save"], "of torch.save and fsync"
        Figure(f"A save that is waited for, shard={shard}", share, unit, times).tell()


def restore(folder: Path, shard: bool) -> None:
    """The optimizer's own state, two thirds of the GiB on each rank or once, is no extra."""
    with hpcload.Run(world, folder / "ours", state=training(shard), progress=False):
        pass
    gc.collect()
    state = training(shard, steps=0)
    trim_heap()  # so that the restore finds no freed memory to reuse
    peak = Peak()
    run = hpcload.Run(world, folder / "ours", state=state, progress=False)
    with peak:
        run.__enter__()
    run.__exit__(None, None, None)
    needed = 2 * sum(p.nbytes for p in state["model"].parameters()) * (1 if shard else world.size)
    extra = (peak.above_idle - needed) / world.size / 2**20
    Figure(f"Extra memory of a restore, shard={shard}", extra, "MiB a rank").tell()


with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    folder = Path(
        world.broadcast(None if world.rank else tempfile.mkdtemp(dir="benchmarks/results"))
    )
    shard = os.environ["SHARD"] == "1"
    {"saves": saves, "restore": restore}[os.environ["WORK"]](folder, shard)
    dist.destroy_process_group()
    if world.rank == 0:
        shutil.rmtree(folder)
