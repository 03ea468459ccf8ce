"""One rank's sampling and assignment in jobs too large to run: simulated, without MPI."""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import hpcload
from benchmarks.measure import Figure
from hpcload.kernels import bfloat16
from hpcload.loader.order.epoch import Batching, LocalityEpoch

SAMPLES, BATCH, RANKS_A_NODE = 10**10, 256, 8


def cost(work: str, step: Callable[[], object], steps: int) -> None:
    """Tell the mean time of a step, and the most memory that any took."""
    began = time.perf_counter()
    for _ in range(steps):
        step()
    Figure(f"{work}: time a step", (time.perf_counter() - began) / steps * 1e3, "ms").tell()
    tracemalloc.start()
    for _ in range(steps):
        step()
    Figure(f"{work}: memory", tracemalloc.get_traced_memory()[1] / 2**20, "MiB").tell()
    tracemalloc.stop()


def simulate(size: int) -> None:
    """Follow the last node of `size` ranks."""
    batches = iter(hpcload.Sampler(SAMPLES, size - 1, size, batch_size=BATCH))
    cost(f"Simulated sampler, {size:,} ranks", lambda: next(batches), 1000)

    shards, order = hpcload.Shards(SAMPLES, size), hpcload.Permutation(SAMPLES)
    node_of = np.arange(size, dtype=np.int32) // RANKS_A_NODE
    batchings = [Batching(r, size, size * BATCH, None, False) for r in range(size)[-RANKS_A_NODE:]]
    epochs = [LocalityEpoch(order, each, 0, shards.owner, node_of) for each in batchings]
    positions, steps = iter(range(0, SAMPLES, size * BATCH)), min(2**17 // size, 200)
    work = f"Simulated assignment, {size:,} ranks"
    cost(work, lambda: epochs[-1].share(next(positions)), steps)
    taken = [each.share(step * size * BATCH) for step in range(3 * steps) for each in epochs]
    away = node_of[shards.owner(np.concatenate(taken))] != node_of[-1]
    Figure(f"{work}: remote share", 100 * away.mean(), "%").tell()


began = time.perf_counter()
next(iter(hpcload.Sampler(SAMPLES, 3, 16, batch_size=BATCH)))
Figure("First batch out of 10¹⁰", (time.perf_counter() - began) * 1e3, "ms", most=10).tell()
for size in 16, 1024, 16_384:
    simulate(size)


def compression_error(nodes: int) -> None:
    """Sum values of N(1, 1) with the real kernels, in the order of a lane."""
    shares = (np.random.default_rng(0).normal(1, 1, (nodes, 4096)) / nodes).astype(np.float32)
    exact, wire = shares.sum(0, np.float64), np.empty(4096, np.uint16)
    total = np.zeros(4096, np.float32)
    for share in shares:
        bfloat16.narrow(share, wire)
        bfloat16.widen(wire, total, True)
    bfloat16.narrow(total, wire)
    error = np.linalg.norm(total - exact) / np.linalg.norm(exact)
    Figure(f"Simulated bfloat16 mean, {nodes:,} nodes: error", 100 * error, "%", most=0.3).tell()


for nodes in 2, 4, 64, 1024:
    compression_error(nodes)
