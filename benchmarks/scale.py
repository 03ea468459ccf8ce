"""One rank's sampling and assignment in jobs too large to run: simulated, without MPI."""

import time
import tracemalloc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import hpcload
from benchmarks.measure import Figure
from hpcload.kernels import bfloat16
from hpcload.kernels.shards import locate
from hpcload.loader.assignment.balanced import BalancedEpoch
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.assignment.lanes import LaneEpoch
from hpcload.loader.assignment.locality import LocalityEpoch
from hpcload.loader.assignment.node_plans import RING_BYTES, Node
from hpcload.loader.batching import Batching
from hpcload.loader.orders.block_sizes import Blocks
from hpcload.loader.orders.blocks import BlockOrder
from hpcload.loader.orders.mixture.mixer import Mixer
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.store.rows import Rows
from hpcload.store.schema import LANES, Indices
from hpcload.store.views.mixture import Mixture

SAMPLES, BATCH, RANKS_A_NODE, SOURCES = 10**10, 256, 8, 8
FIRST_STEPS = 9  # of a pass, for which nobody has worked ahead

Make = Callable[[Batching, Node | None], Epoch]


class Sharded(Rows):
    """Rows that lie where a store's would, and hold nothing."""

    def __init__(self, n: int, size: int) -> None:
        self.shards, self.schema = hpcload.Shards(n, size), {}

    def __len__(self) -> int:
        return self.shards.n

    def owners(self, indices: Indices) -> Indices:
        return locate(self.shards, indices)[0]

    def take(self, indices: Indices, *_: Any, **__: Any) -> dict[Any, Any]:
        return {}


def cost(work: str, step: Callable[[], object], steps: int) -> None:
    """Tell the mean CPU time of a step, and the most memory that any took."""
    began = time.thread_time()
    for _ in range(steps):
        step()
    Figure(f"{work}: CPU a step", (time.thread_time() - began) / steps * 1e3, "ms").tell()
    tracemalloc.start()
    for _ in range(steps):
        step()
    Figure(f"{work}: memory", tracemalloc.get_traced_memory()[1] / 2**20, "MiB").tell()
    tracemalloc.stop()


def assign(work: str, size: int, make: Make, rounds: int) -> Indices:
    """Follow the last node, and return its samples. In a round each rank works ahead once."""
    ranks, total = list(range(size - RANKS_A_NODE, size)), size * BATCH
    batchings = [Batching(rank, size, total, None, False) for rank in ranks]
    alone, positions = make(batchings[-1], None), iter(range(0, SAMPLES, total))
    work = f"Simulated {work}, {size:,} ranks"
    cost(f"{work}, a rank alone", lambda: alone.share(next(positions)), rounds)

    node = Node(ranks, np.zeros((RANKS_A_NODE, RING_BYTES // 8), np.int64), work)
    epochs, taken = [make(each, node) for each in batchings], []
    spent = np.empty((FIRST_STEPS + rounds * RANKS_A_NODE, RANKS_A_NODE))
    for step, row in enumerate(spent):
        for k, epoch in enumerate(epochs):
            began = time.thread_time()
            taken.append(epoch.share(step * total))
            row[k] = time.thread_time() - began
    busiest = spent[FIRST_STEPS:].mean(0).max()
    Figure(f"{work}, the busiest of a node: CPU a step", busiest * 1e3, "ms").tell()
    return np.concatenate(taken)


def by_locality(size: int) -> None:
    """Time the sampler, and the assignment of a sharded store."""
    batches = iter(hpcload.Sampler(SAMPLES, size - 1, size, batch_size=BATCH))
    cost(f"Simulated sampler, {size:,} ranks", lambda: next(batches), 1000)
    owners, order = Sharded(SAMPLES, size).owners, hpcload.Permutation(SAMPLES)
    node_of = np.arange(size, dtype=np.int32) // RANKS_A_NODE
    taken = assign(
        "locality",
        size,
        lambda each, node: LocalityEpoch(order, each, 0, owners, node_of, 0, node),
        min(2**16 // size, 50),
    )
    away = node_of[owners(taken)] != node_of[-1]
    Figure(f"Simulated locality, {size:,} ranks: remote share", 100 * away.mean(), "%").tell()


def by_others(size: int) -> None:
    """Time a mixture of sharded stores, lanes of chunks, and costs."""
    node_of, rounds = np.arange(size, dtype=np.int32) // RANKS_A_NODE, max(2**12 // size, 1)
    sources = {str(k): Sharded(SAMPLES // SOURCES, size) for k in range(SOURCES)}
    mix = Mixture(sources, {name: 1 + int(name) for name in sources}, None)
    assert mix.blend is not None
    mixed = Mixer(mix.blend, [Shuffle(each, True) for each in sources.values()]).order(0, 0)
    assign(
        f"mix of {SOURCES}",
        size,
        lambda each, node: LocalityEpoch(mixed, each, 0, mix.owners, node_of, len(mix), node),
        rounds,
    )

    blocks = BlockOrder(SAMPLES, Blocks(1024, LANES), 0, 0)
    topology: Any = SimpleNamespace(by_node=np.arange(size))
    assign('"blocks"', size, lambda each, _: LaneEpoch(blocks, each, 0, topology), 200)

    # A node holds a cost for each sample, so there are only as many as the steps need.
    rng, n = np.random.default_rng(0), size * BATCH * (FIRST_STEPS + (rounds + 1) * RANKS_A_NODE)
    lengths = np.resize(rng.lognormal(6, 1, 10**6).clip(1, 8192).astype(np.int32), n)
    order = hpcload.Permutation(n)
    assign(
        "cost=",
        size,
        lambda each, node: BalancedEpoch(order, each, 0, 0, lengths, None, node),
        rounds,
    )


began = time.perf_counter()
next(iter(hpcload.Sampler(SAMPLES, 3, 16, batch_size=BATCH)))
Figure("First batch out of 10¹⁰", (time.perf_counter() - began) * 1e3, "ms").tell()
for size in 16, 1024, 16_384:
    by_locality(size)
for size in 1024, 16_384:
    by_others(size)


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
    Figure(f"Simulated bfloat16 mean, {nodes:,} nodes: error", 100 * error, "%").tell()


for nodes in 2, 4, 64, 1024:
    compression_error(nodes)
