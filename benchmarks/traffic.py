"""The bytes that a gradient exchange puts on the link between two hosts, headers included."""

import numpy as np
import psutil

import hpcload
from benchmarks.measure import Figure

STEPS = 5

with hpcload.init() as world:
    given = {"w": np.ones(1 << 23, np.float32)}
    grads = hpcload.Gradients(world, given, max_norm=1.0, algorithm="hierarchical")
    counts = []
    for steps in 1, STEPS:
        for _ in range(steps):
            grads.add(given)
            grads.reduce()
        world.barrier()
        counts.append(psutil.net_io_counters(pernic=True)["eth0"].bytes_sent)
        world.barrier()
    most = world.allreduce(np.diff(counts), "max")[0] / STEPS / given["w"].nbytes
    Figure("Bytes each way, 2 hosts of 2 ranks", most, "times the gradient").tell()
