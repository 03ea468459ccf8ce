"""The loader: this rank's share of each global batch."""

from __future__ import annotations

import copy
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, amount, choice, integer
from hpcload.kernels.keyed_random import keys
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.collate import length, rows
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.from_rows import WORTH_QUEUEING, WORTH_SHARING, FromRows
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.iterator import LoaderIterator
from hpcload.loader.order.cursor import Cursor
from hpcload.loader.order.epoch import Batching, Epoch, global_size
from hpcload.loader.order.planner import Planner
from hpcload.loader.prefetch import affinity
from hpcload.loader.stats import LoaderStats, WorkerStats
from hpcload.loader.transforms.chains import chains, takes_whole
from hpcload.loader.transforms.normalize import normalizers
from hpcload.store.samples import check_dataset
from hpcload.store.schema import Indices
from hpcload.store.store import Store

_MAX_WORKERS, _MAX_DEFAULT_WORKERS, _MAX_PREFETCH = 1024, 8, 4096
_MICRO_BATCH = 2**32 + 1  # a purpose that no transform's random numbers have


class Loader:
    """Batches from a `Store`, or anything with `__len__` and `__getitem__`. Collective to make.

    Iterating gives one epoch, or the rest of a restored one. A finished pass moves on an epoch;
    after an abandoned one, the next starts where that one began. Every rank takes the same number
    of steps, so in a short last step a batch may have no rows.

    - `batch_size` is a rank's; give it or `global_batch_size`.
    - `micro_batch_size` cuts each global batch into pieces of that size: see `micro_batches`.
    - `shuffle` is True, False, or "local" to shuffle within each rank's shard.
    - `sampler` yields the whole job's order instead, the same on every rank.
    - `transform` is a function of (sample, rng), or maps fields to functions of (row, rng). A list
      of functions runs in turn.
    - `normalize` maps fields to (mean, std). It follows the transforms and gives float32.
    - `collate` is a function of a list of samples, or False for the list itself.
    - `device` makes the arrays PyTorch tensors there.
    - `workers` threads keep `prefetch` batches ready; 0 loads inline. `pin` binds each to a core.
    - `timeout` bounds the seconds to wait for the threads' next batch.
    """

    def __init__(
        self,
        world: World,
        data: Any,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        micro_batch_size: int | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        normalize: Mapping[Any, tuple[Any, Any]] | None = None,
        workers: int | None = None,
        sampler: Iterable[int] | None = None,
        transform: Any = None,
        collate: Callable[[list[Any]], Any] | bool | None = True,
        device: Any = None,
        prefetch: int = 4,
        pin: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._world, self._channel = world, (channel := channel_of(world))
        self._timer = channel.timer
        with channel.together("Loader") as details:
            n = check_dataset(data)
            shuffle = choice("shuffle", shuffle, (True, False, "local"))
            self._planner = Planner(channel, data, shuffle, sampler)
            total = global_size(world.size, batch_size, global_batch_size)
            if micro_batch_size is not None:
                micro_batch_size = integer("micro_batch_size", micro_batch_size, 1)
            batching = Batching(world.rank, world.size, total, micro_batch_size, bool(drop_last))
            self._batching, self._first_size = self._planner.check(batching), total
            self._cursor = Cursor(seed, length=n, fingerprint=None, shuffle=self._planner.kind)
            self._prefetch = integer("prefetch", prefetch, 1, _MAX_PREFETCH)
            self._timeout = math.inf if timeout is None else amount("timeout", timeout)
            self._device = None if device is None else Device(device)
            self._light: FromRows | None = None  # the builder, if it merely copies
            self._builder = self._choose_builder(data, transform, normalize, collate)
            if workers is not None:
                workers = integer("workers", workers, 0, _MAX_WORKERS)
            if workers == 0 and (pin or timeout is not None):
                raise ArgumentError("pin and timeout apply to threads, and workers=0 has none.")
            details.update(self._cursor.identity, seed=self._cursor.seed, drop_last=bool(drop_last))
            details.update(global_batch_size=total, micro_batch_size=micro_batch_size)
            details.update(normalize=sorted(map(repr, normalizers(normalize).items())))
            details.update(data="a Store" if isinstance(data, Store) else "a data set")
        if isinstance(data, Store):
            self._cursor.identity["fingerprint"] = channel.share("Loader", data._fingerprint)
            with channel.together("Loader") as details:
                details["rows"] = data._rows(np.arange(0, n, n // 8 + 1)).tolist()
        mask = os.sched_getaffinity(0)
        cpus = affinity.own_cpus(channel.topology.node_comm.allgather(mask), world.local_rank)
        if workers is None:
            workers = 1 if self._small_copies() else min(len(cpus), _MAX_DEFAULT_WORKERS)
            if self._light and not pin and timeout is None:
                tiny = self._light.row_bytes * total < WORTH_QUEUEING * world.size
                workers = 0 if tiny or len(cpus) == 1 else workers
        affinity.check_binding(workers)
        places = [cpus[k % len(cpus)] for k in range(workers)]
        self._stats = LoaderStats(numa_nodes=affinity.numa_nodes(mask))
        self._stats.workers = [
            WorkerStats(cpu=cpu, numa_node=affinity.numa_node(cpu)) if pin else WorkerStats()
            for cpu in places
        ]
        self._passes: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._latest: tuple[Epoch, int, int] | None = None

    def _choose_builder(self, data: Any, transform: Any, normalize: Any, collate: Any) -> Builder:
        by_field, scales = chains(transform), normalizers(normalize)
        if not callable(collate) and not isinstance(collate, bool | None):
            raise ArgumentTypeError(f"collate must be a function, True or False, not {collate!r}.")
        self._even_batches = False
        if not isinstance(data, Store):
            return FromSamples(data, by_field, scales, collate)
        stored = data._stored
        if None not in by_field:
            for name in (*by_field, *(scales if not callable(collate) else ())):
                choice("A field to transform or normalize", name, stored.forms)
        if collate is not True or not all(
            name is not None and takes_whole(stored.forms[name], chain)
            for name, chain in by_field.items()
        ):
            return FromSamples(data, by_field, scales, collate)
        builder = FromRows(data, by_field, scales, self._prefetch + 3)
        self._even_batches = not any(form.ragged for form in stored.forms.values())
        if builder.only_copies and not (self._device and self._device.copies):
            self._light = builder
        return builder

    def _small_copies(self) -> FromRows | None:
        """Return the builder if its batches are mere copies, and too small to cut up."""
        light, most = self._light, WORTH_SHARING * self._world.size
        return light if light and light.row_bytes * self._batching.total < most else None

    def __len__(self) -> int:
        return self._planner.steps(self._batching)

    def __iter__(self) -> Iterator[Any]:
        self._passes.add(current := LoaderIterator(self))
        return current

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._cursor.epoch

    @property
    def global_batch_size(self) -> int:
        """The samples of a full step, over all ranks."""
        return self._batching.total

    @property
    def indices(self) -> Indices:
        """Which samples the batch just delivered holds, row by row."""
        if self._latest is None:
            raise HpcloadError("The loader has delivered no batch yet.")
        epoch, position, _ = self._latest
        return epoch.share(position).copy()

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epoch numbers still to do, below `n`. It moves on even after a `break`."""
        return self._cursor.epochs(n)

    def micro_batches(self, batch: Any) -> Iterator[Any]:
        """Yield views of the batch just delivered, `micro_batch_size` rows each; none if empty.

        What a micro-batch holds does not depend on the rank count. Without `micro_batch_size`, the
        batch is one piece.
        """
        count = length(batch)
        size = self._batching.micro or max(count, 1)
        self._world._last_pieces = -(-count // size)
        for start in range(0, count, size):
            if self._world._reseed is not None and self._latest is not None:
                epoch, position, number = self._latest
                where = np.array([epoch.first_micro_batch(position) + start])
                self._world._reseed(int(keys(self._cursor.seed, number, _MICRO_BATCH, where)[0]))
            self._world._micro_batches += self._batching.micro is not None
            yield batch if size >= count else rows(batch, start, start + size)

    def resize(
        self, *, batch_size: int | None = None, global_batch_size: int | None = None
    ) -> None:
        """Take a new batch size from the next step on, even within an epoch. Collective."""
        with self._channel.together("loader.resize") as details:
            total = global_size(self._world.size, batch_size, global_batch_size)
            batching = self._planner.check(self._batching._replace(total=total))
            details["global_batch_size"] = total
        if batching != self._batching:
            self._batching = batching

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch delivered: JSON-safe, and equal on all ranks."""
        sizes = [self._first_size, self._batching.total]
        return self._cursor.state() | ({"resized": sizes} if sizes[0] != sizes[1] else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, with its seed, on any rank count and batch size.

        A `resize` comes back too, if this loader was made with the same global size as that one.
        """
        self._cursor.check(state)
        first, total = state.get("resized", (None, None))
        if first == self._first_size:
            total = integer("resized", total, 1)
            self._batching = self._planner.check(self._batching._replace(total=total))
        self.close()
        self._cursor.restore(state)

    def stats(self) -> LoaderStats:
        """Return what this rank's loader has done so far."""
        live = [each.workers.settle() for each in self._passes if each.workers]
        stats = copy.deepcopy(self._stats)
        stats.queue_lengths = np.sum([[0] * (len(stats.workers) + 1), *live], 0).tolist()
        if not stats.workers:
            stats.batch_seconds = stats.wait_seconds
        return stats

    def close(self) -> None:
        """Stop the threads of unfinished passes. Dropping a pass does the same."""
        for each in list(self._passes):
            each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
