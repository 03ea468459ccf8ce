"""Choose a prefetcher for each pass over a loader, and keep track of those that are running."""

import copy
import functools
import math
import os
import warnings
from typing import Any

import numpy as np

from hpcload.comm.topology import Topology
from hpcload.errors import ArgumentError
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.choice import choose_builder, sample_builder
from hpcload.loader.batches.device import Device, idle_gpus
from hpcload.loader.batches.from_rows import WORTH_QUEUEING, WORTH_SHARING, FromRows
from hpcload.loader.batches.maker import Maker
from hpcload.loader.batching import Batching
from hpcload.loader.options.records import BatchOptions, ExecutionOptions
from hpcload.loader.prefetch import affinity
from hpcload.loader.prefetch.adaptive import Adaptive, Pace
from hpcload.loader.prefetch.gather import GatherThreads
from hpcload.loader.prefetch.prefetcher import Inline, Prefetcher
from hpcload.loader.prefetch.processes.in_processes import InProcesses
from hpcload.loader.prefetch.processes.pool import TASKS_A_PROCESS
from hpcload.loader.prefetch.threads import WorkerThreads
from hpcload.loader.prefetch.watched import LoopDraws, ThreadPolicy, WatchedThreads
from hpcload.loader.stats import LoaderStats, WorkerStats
from hpcload.store.datasets.seeding import Generators
from hpcload.store.rows import Rows

_MOST_DEFAULT_WORKERS = 8
_BATCHES_IN_THE_LOOP = 3  # beside those prefetched: the last, the present, and one being admitted


class Executor:
    """For the thread that uses the loader, except that any thread may `stop` a prefetcher.

    With `processes`, the prefetcher is the usual one, and its threads only wait for those.
    """

    def __init__(self, options: ExecutionOptions, device: Device | None) -> None:
        self.stats = LoaderStats()
        self._options = options
        self._device = device
        self._timeout = options.timeout or math.inf
        self._prefetch = max(options.prefetch, TASKS_A_PROCESS * options.processes)
        self._running: list[Prefetcher] = []  # of unfinished passes
        self._loop_draws = LoopDraws()
        self._pace = Pace()
        self._is_remote = False  # whether some rows lie on other nodes

    def make_builder(self, data: Any, options: BatchOptions) -> Builder:
        """Return the builder for the loader's batches. Raises if processes could not load it."""
        self._is_remote = isinstance(data, Rows) and data.remote
        if self._options.processes:
            return InProcesses(sample_builder(data, options), self._options.processes)
        return choose_builder(data, options, self._prefetch + _BATCHES_IN_THE_LOOP)

    def place_workers(self, topology: Topology, builder: Builder, batching: Batching) -> None:
        """Decide how many threads there are, and on which cores. Collective within the node."""
        mask = os.sched_getaffinity(0)
        gpu = self._device.gpu if self._device else None
        masks, gpus = zip(*topology.node_comm.allgather((mask, gpu)), strict=True)
        idle = idle_gpus(gpus, topology.local_rank)
        if gpu and idle:
            warnings.warn(
                f"{gpus.count(gpu)} ranks on {topology.host(topology.rank)} load to GPU "
                f"{gpu.number}, while {idle} of its GPUs have no rank. Call "
                "torch.cuda.set_device(world.local_rank) before making the model and the loader.",
                RuntimeWarning,
                stacklevel=3,
            )
        cpus = affinity.own_cpus(masks, topology.local_rank)
        workers = self._count_workers(len(cpus), builder, batching)
        affinity.check_binding(workers)
        self.stats.numa_nodes = affinity.numa_nodes(mask)
        self.stats.workers = [WorkerStats() for _ in range(workers)]
        if self._options.pin:
            for k, worker in enumerate(self.stats.workers):
                worker.cpu = cpus[k % len(cpus)]
                worker.numa_node = affinity.numa_node(worker.cpu)

    def _count_workers(self, cpus: int, builder: Builder, batching: Batching) -> int:
        options = self._options
        if options.processes:
            return TASKS_A_PROCESS * options.processes
        if options.workers is not None:
            return options.workers
        copied = self._copied_bytes(builder, batching)
        if copied is None or not self._is_in_memory(builder):
            return min(cpus, _MOST_DEFAULT_WORKERS)
        if options.is_default and (cpus == 1 or copied < WORTH_QUEUEING):
            return 0
        if copied < WORTH_SHARING:
            return 1
        return min(cpus, _MOST_DEFAULT_WORKERS)

    def _copied_bytes(self, builder: Builder, batching: Batching) -> float | None:
        """Return the size of a rank's batch, if making it is only copying rows on the host."""
        if not isinstance(builder, FromRows) or builder.may_fail:
            return None
        if self._device and self._device.copies:
            return None
        return builder.row_bytes * batching.total / batching.size

    @staticmethod
    def _is_in_memory(builder: Builder) -> bool:
        return isinstance(builder, FromRows) and builder.only_copies

    def start(self, maker: Maker, positions: range, batching: Batching) -> Prefetcher:
        """Return a prefetcher for the steps at `positions`. Give it to `stop` afterwards."""
        maker.builder.prepare()
        prefetcher = self._choose(maker, positions, batching)
        self._running.append(prefetcher)
        return prefetcher

    def _choose(self, maker: Maker, positions: range, batching: Batching) -> Prefetcher:
        def idle_threads(rest: range) -> WorkerThreads:
            return WorkerThreads(maker, rest, self._prefetch, self._timeout, self.stats)

        def threads_from(position: int) -> WorkerThreads:
            threads = idle_threads(range(position, positions.stop, positions.step))
            threads.run_ahead()
            return threads

        builder = maker.builder
        if not self.stats.workers:
            return Inline(maker, self.stats)
        if builder.generators is not None:
            give_up = functools.partial(self._give_up, builder.generators)
            asked = not self._options.is_default
            policy = ThreadPolicy(idle_threads, give_up, asked, self._timeout)
            return WatchedThreads(maker, positions, policy, self._loop_draws)
        copied = self._copied_bytes(builder, batching)
        if copied is not None and copied < WORTH_SHARING:
            if self._is_in_memory(builder):
                return GatherThreads(maker, positions, self._prefetch, self.stats)
            if self._options.is_default and not self._is_remote:
                return Adaptive(Inline(maker, self.stats), threads_from, self._pace)
        return threads_from(positions.start)

    def _give_up(self, generators: Generators) -> None:
        """Do without threads from now on, since making a batch draws from a generator."""
        if not self._options.is_default:
            raise ArgumentError(
                f"Making a batch draws from {min(generators.drawn)}, on which threads "
                "would race, and workers=, pin= and timeout= ask for threads. Leave those out, or "
                "pass processes=n in place of workers= and pin=, or draw from a transform's rng."
            )
        self.stats.workers = []

    def stop(self, prefetcher: Prefetcher) -> None:
        """Stop the threads of one pass, unless that has been done."""
        if prefetcher in self._running:
            self._running.remove(prefetcher)
            prefetcher.close()

    def stop_all(self) -> None:
        """Stop the threads of all unfinished passes."""
        for prefetcher in list(self._running):
            self.stop(prefetcher)

    def snapshot(self) -> LoaderStats:
        """Return a copy of the statistics that is up to date."""
        queues = [prefetcher.update_stats() for prefetcher in list(self._running)]
        stats = copy.deepcopy(self.stats)
        lengths = np.zeros(len(stats.workers) + 1, np.int64)
        for each in queues:
            if each:
                lengths += each
        stats.queue_lengths = lengths.tolist()
        if not any(worker.tasks for worker in stats.workers):  # so the loop has made all batches
            stats.batch_seconds = stats.wait_seconds
        return stats
