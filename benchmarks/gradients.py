"""Weight, sum and clip 25M floats in 100 arrays."""

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

import hpcload
from benchmarks.measure import COMM, OURS, race, speed_up

ARRAYS, LENGTH, WEIGHT = 100, 250_000, 64.0

torch.set_num_threads(1)
with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    given = {f"w{k}": np.empty(LENGTH, np.float32) for k in range(ARRAYS)}
    grads = hpcload.Gradients(world, given, max_norm=1.0)
    flat = np.zeros(ARRAYS * LENGTH, np.float32)
    parts = list(zip(given.values(), np.split(flat, ARRAYS), strict=True))

    def ours(last: bool = True) -> None:
        grads.add(given, WEIGHT, last=last)
        grads.reduce()

    def by_hand(gloo: bool = False) -> None:
        # One buffer, made once, and the fewest passes that NumPy allows.
        share = WEIGHT / COMM.allreduce(WEIGHT)
        for array, part in parts:
            np.multiply(array, share, out=part)
        if gloo:
            dist.all_reduce(torch.from_numpy(flat))
        else:
            COMM.Allreduce(MPI.IN_PLACE, flat)
        np.multiply(flat, min(1 / float(flat @ flat) ** 0.5, 1), out=flat)

    contenders = {
        OURS: ours,
        "hpcload, last=False": lambda: ours(last=False),
        "NumPy and mpi4py": by_hand,
        "Gloo": lambda: by_hand(gloo=True),
        "limit: a plain copy": lambda: [np.copyto(part, array) for array, part in parts],
    }
    times = race(contenders, 21, lambda _: [each.fill(world.rank + 1) for each in given.values()])
    work = f"Gradients, 25M floats, clipped, {MPI.get_vendor()[0]}"
    speed_up(work, times, "NumPy and mpi4py")
    dist.destroy_process_group()
