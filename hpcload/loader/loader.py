"""The loader: this rank's share of each global batch."""

from __future__ import annotations

import copy
import functools
import math
import os
import reprlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hpcload.comm.abort import say
from hpcload.comm.supervision import launch, launched_ranks
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, HpcloadError, amount, choice, integer
from hpcload.gate import Gate, note_read
from hpcload.kernels.keyed_random import keys
from hpcload.loader.batches.choice import choose_builder
from hpcload.loader.batches.collate import aligned, length, rows
from hpcload.loader.batches.collated import Collated, Pieces
from hpcload.loader.batches.device import Device, idle_gpus
from hpcload.loader.batches.from_rows import WORTH_QUEUEING
from hpcload.loader.batches.padding import VALID, check_fields
from hpcload.loader.batches.processes.in_processes import threads_for
from hpcload.loader.batches.tolerant import Short, Tolerant
from hpcload.loader.iterator import AWAITED, LoaderIterator
from hpcload.loader.ledger import Ledger, SkipLog
from hpcload.loader.order.balanced import Cost
from hpcload.loader.order.epoch import Batching, Epoch, InOrder, global_size
from hpcload.loader.order.planner import Planner
from hpcload.loader.order.thinned import Thinned
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.position import loops, resuming, skipping, stored
from hpcload.loader.position.feed import feed_of
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.position import Position
from hpcload.loader.prefetch import affinity
from hpcload.loader.probed import ProbedIterator
from hpcload.loader.stats import LoaderStats, WorkerStats
from hpcload.loader.transforms.normalize import normalizers
from hpcload.loader.unweighed import guard_prepare, guard_strategies
from hpcload.probe.parts import refuse_parts
from hpcload.probe.probe import PROBE
from hpcload.reproducibility import Reproducibility
from hpcload.store.datasets.agreement import check_same
from hpcload.store.rows import Rows
from hpcload.store.samples import check_dataset
from hpcload.store.schema import Indices
from hpcload.store.store import Store, rows_of

_MAX_WORKERS, _MAX_DEFAULT_WORKERS, _MAX_PREFETCH = 1024, 8, 4096
_MICRO_BATCH = 2**32 + 1  # a purpose that no transform's random numbers have


class _Peeked(NamedTuple):
    batch: Any
    where: tuple[Epoch, int, int]
    pieces: Pieces | None


def _check_reads(gate: Gate, since: int) -> None:
    gate.check_reads(since)  # looked up late, since a data set may open its stores late


class Loader:
    """Batches from a `Store`, or anything with `__len__` and `__getitem__`. Collective to make.

    Iterating gives the rest of the epoch, from after the last batch that a step has followed. A
    finished pass moves on an epoch. Every rank takes the same number of steps, so in a short last
    step a batch may have no rows. A data set that differs between ranks raises MismatchError. The
    generators that it, a transform or `collate` draws from are seeded for each sample.

    - `batch_size` is a rank's; give it or `global_batch_size`.
    - `micro_batch_size` cuts each global batch into pieces of that size: see `micro_batches`.
    - `shuffle` is True, False, "blocks" for chunked data, or "local" within each rank's shard.
    - `sampler` yields the whole job's order instead, the same on every rank.
    - `transform` is a function of (sample, rng), or maps fields to functions of (row, rng). A list
      of functions runs in turn. A tuple of fields, an image and its masks, shares random numbers.
    - `ragged` maps fields to whether they come as `Ragged`, where a transform changes that.
    - `normalize` maps fields to (mean, std). It follows the transforms and gives float32.
    - `collate` is a function of a list of samples, or False for the list itself.
    - `device` makes the arrays PyTorch tensors there.
    - `workers` threads keep `prefetch` batches ready; 0 loads inline. `pin` binds each to a core.
    - `processes` make the batches instead, for Python code that holds the GIL or draws.
    - `timeout` bounds the seconds to wait for the threads' next batch.
    - `pad` gives all ranks' batches one size, with copies of a real row, and adds the field
      "valid".
    - `weights`, one number a sample, draws each epoch's samples with replacement.
    - `cost` names a ragged field, or gives one number a sample. Each global batch is then assigned
      so that the ranks' costs are even, and their numbers of rows may differ.
    - `micro_batch_cost` first groups it into micro-batches of similar `cost`, whose rows times
      their greatest cost stay within this. A costlier sample goes alone.
    - `skip_bad` is how many different samples may fail to be decoded or transformed, in all jobs.
      Each is logged and left out of its batch. Asking for a batch is then collective.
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
        pad: bool = False,
        weights: Any = None,
        cost: Any = None,
        micro_batch_cost: float | None = None,
        processes: int = 0,
        ragged: Mapping[Any, bool] | None = None,
        skip_bad: int = 0,
    ) -> None:
        self._channel = channel = channel_of(world)
        self._reproducibility = context_of(world).attribute(Reproducibility)
        if isinstance(data, Store):
            rows_of(data).load()
        with channel.together("Loader") as details:
            refuse_parts(context_of(world))
            n = check_dataset(data)
            self._length = n
            data = rows_of(data) if isinstance(data, Store) else data
            shuffle = choice("shuffle", shuffle, (True, False, "local", "blocks"))
            if cost is not None or micro_batch_cost is not None:
                cost = Cost(data, cost, micro_batch_cost)
            if pad and cost:
                raise ArgumentError(
                    "pad=True gives all ranks' batches one size, and cost= makes them differ."
                )
            planner = Planner(channel, data, shuffle, sampler, weights, cost)
            self._first_size = total = self._global_size(batch_size, global_batch_size)
            self._lost_ranks = batch_size is not None and launched_ranks(world.size) != world.size
            if micro_batch_size is not None:
                micro_batch_size = integer("micro_batch_size", micro_batch_size, 1)
            batching = Batching(world.rank, world.size, total, micro_batch_size, bool(drop_last))
            seed = integer("seed", seed, 0, stored.MOST_SEED)
            self._position = Position(seed, feed_of(context_of(world)))
            self._identity = {"length": n, "fingerprint": None, "shuffle": planner.kind}
            prefetch = integer("prefetch", prefetch, 1, _MAX_PREFETCH)
            if processes := integer("processes", processes, 0, _MAX_WORKERS // 2):
                workers, prefetch = threads_for(processes, workers, pin, prefetch)
            self._pipeline = Pipeline(
                self._position,
                planner,
                planner.check(batching),
                choose_builder(
                    data, transform, normalize, collate, prefetch + 3, ragged, processes, bool(pad)
                ),
                None if device is None else Device(device),
                prefetch,
                math.inf if timeout is None else amount("timeout", timeout),
                channel.timer,
                bool(pad),
                workers is not None or pin or timeout is not None,
                functools.partial(
                    _check_reads, context_of(world).attribute(Gate), time.monotonic_ns()
                ),
                data if isinstance(data, Rows) else None,
            )
            self._pipeline.stacks = collate is True
            if pad and not collate:
                raise ArgumentError(
                    "pad=True adds a field, which collate=False leaves no dict for."
                )
            if pad and collate is True and isinstance(data, Rows) and not callable(transform):
                check_fields(data.schema, [*self._pipeline.builder.ragged])
            if workers is not None:
                workers = integer("workers", workers, 0, _MAX_WORKERS)
            if workers == 0 and (pin or timeout is not None):
                raise ArgumentError("pin and timeout apply to threads, and workers=0 has none.")
            details.update(self._identity, seed=seed, drop_last=bool(drop_last))
            details.update(global_batch_size=total, micro_batch_size=micro_batch_size)
            details.update(normalize=sorted(map(repr, normalizers(normalize).items())))
            details.update(data=data if isinstance(data, Rows) else "a data set")
            details.update(weights=planner.weights_name, cost=cost)
            details["skip_bad"] = skip_bad = integer("skip_bad", skip_bad)
            details["skips"] = skips = skip_bad > 0 and self._pipeline.builder.may_fail
        if timeout and timeout > (limit := context_of(world).watchdog.timeout) and world.rank == 0:
            text = f"init(timeout={limit:g}) ends the job before the loader's does. Raise it."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if world.size > 1:
            guard_prepare(Loader)
            guard_strategies(_is_shared)
        planner.share()
        if isinstance(data, Rows):
            self._identity["fingerprint"] = channel.share("Loader", data.fingerprint)
        else:
            check_same(channel, "Loader", data)
        blend = data.blend if isinstance(data, Rows) else None
        name = f"{self._identity['fingerprint'] or type(data).__name__}/{n}"
        log = context_of(world).root.attribute(SkipLog)
        self._ledger = Ledger(channel, skip_bad, blend, name, log)
        if skips:
            self._pipeline.builder = Tolerant(self._pipeline.builder, n)
            self._pipeline.ledger = self._ledger
        # Where the cuts differ from step to step, a peeked batch is kept with its place.
        self._cuts_vary = cost is not None or skips
        self._collates = callable(collate)
        self._has_processes = processes > 0
        self._peeked: _Peeked | None = None
        self._place_workers(workers, pin, pin or timeout is not None)

    def _global_size(self, batch_size: int | None, global_batch_size: int | None) -> int:
        """Count the ranks that `hpcload launch` has had to go without, too."""
        ranks = launched_ranks(size := self._channel.size)
        total = global_size(ranks, batch_size, global_batch_size)
        if PROBE is not None:
            return PROBE.batch_size(self._length, total)
        if ranks != size and batch_size is not None and self._channel.rank == 0:
            say(
                f"keeping the global batch size of {total:,}, which is batch_size={batch_size} on "
                f"the {ranks:,} ranks that were launched, though there are now {size:,}."
            )
        return total

    def _place_workers(self, workers: int | None, pin: bool, needed: bool) -> None:
        pipeline, topology, mask = self._pipeline, self._channel.topology, os.sched_getaffinity(0)
        gpu = pipeline.device.gpu if pipeline.device else None
        masks, gpus = zip(*topology.node_comm.allgather((mask, gpu)), strict=True)
        if gpu and (idle := idle_gpus(gpus, topology.local_rank)):
            warnings.warn(
                f"{gpus.count(gpu)} ranks on {topology.host(topology.rank)} load to GPU "
                f"{gpu.number}, while {idle} of its GPUs have no rank. Call "
                "torch.cuda.set_device(world.local_rank) before making the model and the loader.",
                RuntimeWarning,
                stacklevel=3,
            )
        cpus = affinity.own_cpus(masks, topology.local_rank)
        if workers is None:
            workers = 1 if pipeline.copier() else min(len(cpus), _MAX_DEFAULT_WORKERS)
            if not needed and pipeline.copier(2**63 if len(cpus) == 1 else WORTH_QUEUEING):
                workers = 0
        affinity.check_binding(workers)
        pipeline.stats.numa_nodes = affinity.numa_nodes(mask)
        pipeline.stats.workers = [
            WorkerStats(cpu=cpu, numa_node=affinity.numa_node(cpu)) if pin else WorkerStats()
            for cpu in (cpus[k % len(cpus)] for k in range(workers))
        ]

    def __len__(self) -> int:
        return self._pipeline.planner.steps(self._pipeline.batching)

    def __iter__(self) -> Iterator[Any]:
        return self._begin_pass(in_steps=False)

    def _begin_pass(self, in_steps: bool) -> LoaderIterator:
        if PROBE is not None:
            return ProbedIterator(PROBE, self._pipeline, in_steps)
        return LoaderIterator(self._pipeline, in_steps)

    @property
    def epoch(self) -> int:
        """The epoch of the saved position, which moves on when a pass is finished.

        The next pass belongs to it, unless that is a second pass in one iteration of `epochs`.
        """
        return self._position.delivered().epoch

    @property
    def global_batch_size(self) -> int:
        """The samples of a full step, over all ranks."""
        return self._pipeline.batching.total

    @property
    def indices(self) -> Indices:
        """Which samples the batch just delivered holds, row by row."""
        if self._pipeline.latest is None:
            raise HpcloadError("The loader has delivered no batch yet.")
        epoch, position, _ = self._pipeline.latest
        return epoch.share(position).copy()

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epoch numbers still to do, below `n`. It moves on even after a `break`.

        Within one of them, a second pass repeats that epoch's order and moves no saved position.
        """
        self._pipeline.epochs = n
        return loops.epochs(self._position, n)

    def steps(self, n: int) -> Iterator[Any]:
        """Yield batches, across epochs, until `n` have been trained on, all jobs counted.

        A batch counts once a step has followed it, or the next is asked for. Within the loop, a
        pass over the loader reads the epoch's whole order and moves no saved position.
        """
        return loops.steps(self._position, n, lambda: self._begin_pass(in_steps=True))

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass be of this epoch, for trainers that count epochs themselves.

        The present epoch keeps its position, so a resume goes on. Any other begins at its start.
        """
        loops.set_epoch(self._position, integer("epoch", epoch))

    def skip(self, n: int) -> None:
        """Pass over the next `n` global batches unread, even into later epochs. Collective.

        They do not count in `steps`. A pass that is under way goes on after them.
        """
        with self._channel.together("loader.skip") as details:
            details["n"] = n = integer("n", n)
        skipping.skip(self._position, n, self._pipeline.plan)

    def peek(self) -> Any:
        """Return the batch at the saved position, moving nothing. Collective with a `sampler`.

        After a finished pass that is the next epoch's first, even within `epochs`, where a second
        pass would repeat the finished epoch instead.
        """
        pipeline = self._pipeline
        place = self._position.upcoming()
        for start in place, place.next_epoch():  # a restored epoch may have no batch left
            walk = Pass(self._position.seed, start, False)
            epoch = pipeline.plan(walk)
            if walk.position < epoch.end:
                pipeline.builder.prepare()
                with pipeline.timer.awaiting(AWAITED):
                    batch = pipeline.build(epoch, walk.position, walk.seed, walk.epoch)
                if type(batch) is Short:
                    epoch = Thinned(epoch, batch.kept)
                    batch = batch.batch
                if pipeline.device:
                    pipeline.device.receive(batch)
                pieces = None
                if type(batch) is Collated:
                    batch, pieces = pipeline.unwrap(batch)
                if self._cuts_vary or self._collates:
                    self._peeked = _Peeked(batch, (epoch, walk.position, walk.epoch), pieces)
                return batch
        raise HpcloadError("The loader has no batch to peek at: its epochs are empty.")

    def micro_batches(self, batch: Any) -> Iterator[Any]:
        """Yield the micro-batches of the batch just delivered or peeked at; none if it is empty.

        What a micro-batch holds does not depend on the rank count. Without `micro_batch_size` or
        `micro_batch_cost`, the batch is one piece. With `pad`, pieces that hold only padding are
        left out. They are views of the batch, unless a `collate` function has made each. Then a
        batch that has been changed raises ArgumentError.
        """
        pipeline = self._pipeline
        record = self._reproducibility
        where = pipeline.latest
        collated = pipeline.pieces
        if self._peeked and (self._peeked.batch is batch or where is None):
            _, where, collated = self._peeked
        epoch, position, number = where or (Epoch(InOrder(0), pipeline.batching, 0), 0, 0)
        if self._collates:
            real = epoch.rows(position)
            pieces = epoch.micro_batches(position, real)
            parts = collated.of(batch) if collated else [batch] * len(pieces)
        else:
            whole = length(batch)
            real = int(batch[VALID].sum()) if pipeline.pad else whole
            pieces = epoch.micro_batches(position, real)
            parts = [batch if a == 0 and b >= whole else rows(batch, a, b) for a, b, *_ in pieces]
            if record.conditions:  # reproducible mode
                parts = [aligned(part) for part in parts]
        record.last_pieces = len(pieces)
        is_delivered = epoch.grouped and where is pipeline.latest
        delivery = self._position.delivery if is_delivered else None
        feed = self._position.feed
        for (start, stop, place, micro), part in zip(pieces, parts, strict=True):
            feed.updates.before_delivery()
            if delivery is not None:
                delivery.enter_micro_batch(micro, min(stop, real) - start, feed.clock)
            if record.reseed is not None and where is not None:
                key = keys(self._position.seed, number, _MICRO_BATCH, np.array([place]))[0]
                record.reseed(int(key))
            record.micro_batches += epoch.grouped
            yield part
        feed.updates.before_delivery()
        if delivery is not None:
            delivery.leave_micro_batches()
            feed.updates.after_micro_batches()

    def _resized(self, total: int) -> Batching:
        batching = self._pipeline.batching
        same = total == batching.total
        return batching if same else self._pipeline.planner.check(batching._replace(total=total))

    def resize(
        self, *, batch_size: int | None = None, global_batch_size: int | None = None
    ) -> None:
        """Take a new batch size from the next step on, even within an epoch. Collective."""
        with self._channel.together("loader.resize") as details:
            batching = self._resized(self._global_size(batch_size, global_batch_size))
            details["global_batch_size"] = batching.total
        self._pipeline.batching = batching

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch delivered: JSON-safe, and equal on all ranks."""
        sizes = [self._first_size, self.global_batch_size]
        for_a_run = note_read(self._position)
        if not for_a_run:  # which has asked the gate, on all ranks at once
            self._pipeline.check_reads()
        saved = resuming.save(self._position, for_a_run)
        state = stored.encode(saved, self._identity)
        state |= self._pipeline.planner.state(saved.place.epoch, saved.place.offset)
        state |= self._ledger.state()
        state |= {"first_size": self._first_size} if launch() else {}
        return state | ({"resized": sizes} if sizes[0] != sizes[1] else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, with its seed, on any rank count and batch size.

        A `resize` comes back too, if this loader was made with the same global size as that one.
        A mixture may have other sources and weights: see `mix`.
        """
        pipeline = self._pipeline
        count = functools.partial(pipeline.planner.steps_before, pipeline.batching)
        state = pipeline.planner.adapt(state, pipeline.batching)
        restored = pipeline.planner.restore(state, stored.decode(state, self._identity, count))
        self._position.source_changes = restored.changes
        if restored.codes is not None:
            self._keep_source_codes(restored.codes)
        self._ledger.restore(state, restored.changes.get("renamed", {}))
        size = integer("first_size", state.get("first_size", self._first_size), 1)
        if self._lost_ranks and size != self._first_size:  # as with batch_size=n // world.size
            self._first_size, self._pipeline.batching = size, self._resized(size)
            if self._channel.rank == 0:
                say(f"going back to the global batch size of {size:,}, which was saved.")
        first, total = state.get("resized", (None, None))
        if first == self._first_size:
            self._pipeline.batching = self._resized(integer("resized", total, 1))
        pipeline.stop_looking()
        if not self._position.is_saved:  # a Run restores within the loop, whose passes go on
            self.close()
        resuming.restore(self._position, restored.saved)

    def _keep_source_codes(self, names: tuple[str, ...]) -> None:
        if self._has_processes:  # any that have started hold a copy of the mixture
            self.close()
        if self._channel.rank == 0:
            say(
                'the field "source" keeps the codes that were saved, so from here on '
                f'mixture.fields["source"].categories is {reprlib.repr(names)}.'
            )

    def stats(self) -> LoaderStats:
        """Return what this rank's loader has done so far."""
        live = filter(None, [threads.settle() for threads in list(self._pipeline.running)])
        stats = copy.deepcopy(self._pipeline.stats)
        stats.queue_lengths = np.sum([[0] * (len(stats.workers) + 1), *live], 0).tolist()
        place = self._position.delivered()
        stats.passes = self._pipeline.planner.passes(place.epoch, place.offset)
        if not stats.workers:
            stats.batch_seconds = stats.wait_seconds
        return stats

    def close(self) -> None:
        """Stop the threads of unfinished passes, as dropping a pass does, and any processes."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_shared(loader: object) -> bool:
    return isinstance(loader, Loader) and pipeline_of(loader).batching.size > 1


def pipeline_of(loader: Loader) -> Pipeline:
    """Return what makes a loader's batches."""
    return loader._pipeline  # noqa: SLF001
