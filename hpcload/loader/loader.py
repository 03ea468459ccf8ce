"""The loader: this rank's share of each global batch."""

from __future__ import annotations

import functools
import reprlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from hpcload.comm.abort import say
from hpcload.comm.supervision import launch, launched_ranks
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import HpcloadError, integer
from hpcload.gate import Gate, note_read
from hpcload.loader.assignment.assigner import Assigner
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.assignment.thinned import Thinned
from hpcload.loader.batches.collated import Collated
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.tolerant import Short, Tolerant
from hpcload.loader.batching import Batching, global_size
from hpcload.loader.iterator import LoaderIterator
from hpcload.loader.ledger import Ledger, SkipLog
from hpcload.loader.micro_batches import Given, micro_batches
from hpcload.loader.options.conflicts import refuse_conflicts
from hpcload.loader.options.records import BatchOptions, ExecutionOptions, OrderOptions
from hpcload.loader.orders.choice import choose_ordering
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.planner import Planner
from hpcload.loader.position import loops, resuming, skipping, stored
from hpcload.loader.position.feed import feed_of
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.position import Position
from hpcload.loader.prefetch.executor import Executor
from hpcload.loader.probed import ProbedIterator
from hpcload.loader.reader import AWAITED
from hpcload.loader.stats import LoaderStats
from hpcload.loader.unweighed import guard_prepare, guard_strategies
from hpcload.probe.parts import refuse_parts
from hpcload.probe.probe import PROBE
from hpcload.reproducibility import Reproducibility
from hpcload.store.datasets.agreement import check_same
from hpcload.store.rows import Rows
from hpcload.store.samples import check_dataset
from hpcload.store.schema import Indices
from hpcload.store.store import Store, rows_of


def _check_reads(gate: Gate, since: int) -> None:
    gate.check_reads(since)  # looked up at each call, since a data set may open its stores late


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
      By default, small copies are made inline for as long as that proves quicker.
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
        channel = channel_of(world)
        context = context_of(world)
        self._channel = channel
        self._reproducibility = context.attribute(Reproducibility)
        if isinstance(data, Store):
            rows_of(data).load()

        # An error in this block is raised on all ranks, and so is a difference in `details`.
        with channel.together("Loader") as details:
            refuse_parts(context)
            self._length = check_dataset(data)
            if isinstance(data, Store):
                data = rows_of(data)
            order = OrderOptions.parse(
                data, shuffle, seed, sampler, weights, cost, micro_batch_cost
            )
            batch = BatchOptions.parse(
                micro_batch_size, drop_last, transform, normalize, collate, ragged, pad, skip_bad
            )
            execution = ExecutionOptions.parse(workers, processes, prefetch, pin, timeout)
            refuse_conflicts(order, batch, execution)

            total = self._global_size(batch_size, global_batch_size)
            batching = Batching(
                world.rank, world.size, total, batch.micro_batch_size, batch.drop_last
            )
            ordering = choose_ordering(channel, data, order)
            ordering.check(batching)
            if device is not None:
                device = Device(device)
            executor = Executor(execution, device)
            builder = executor.make_builder(data, batch)
            skips = batch.skip_bad > 0 and builder.may_fail
            details.update(_to_compare(data, order, batch))
            details.update(shuffle=ordering.kind, global_batch_size=total, skips=skips)

        if world.rank == 0:
            advice = ordering.speed_warnings(world.num_nodes)
            advice += _timeout_warnings(execution.timeout, context.watchdog.timeout)
            for text in advice:
                warnings.warn(text, RuntimeWarning, stacklevel=2)
        if world.size > 1:
            guard_prepare(Loader)
            guard_strategies(_is_shared)

        started = time.monotonic_ns()
        ordering.set_up()
        planner = Planner(ordering, Assigner(channel, data, order.cost), self._length)
        rows = data if isinstance(data, Rows) else None
        fingerprint = self._agree_on_data(data)
        self._identity = {
            "length": self._length,
            "fingerprint": fingerprint,
            "shuffle": ordering.kind,
        }
        self._ledger = Ledger(
            channel,
            batch.skip_bad,
            None if rows is None else rows.blend,
            f"{fingerprint or type(data).__name__}/{self._length}",
            context.root.attribute(SkipLog),
        )
        if skips:
            builder = Tolerant(builder, self._length)
        executor.place_workers(channel.topology, builder, batching)
        self._position = Position(order.seed, feed_of(context))
        self._pipeline = Pipeline(
            position=self._position,
            planner=planner,
            batching=batching,
            builder=builder,
            executor=executor,
            device=device,
            pad=batch.pad,
            stacks=batch.collate is True,
            rows=rows,
            ledger=self._ledger if skips else None,
            timer=channel.timer,
            check_reads=functools.partial(_check_reads, context.attribute(Gate), started),
        )
        self._ordering = ordering
        self._first_size = total
        self._lost_ranks = batch_size is not None and launched_ranks(world.size) != world.size
        self._has_processes = execution.processes > 0
        self._user_collates = callable(batch.collate)
        # Then `micro_batches` cannot cut a peeked batch without knowing which step it is of.
        self._keeps_peeked = order.cost is not None or skips or self._user_collates
        self._peeked: Given | None = None

    def _global_size(self, batch_size: int | None, global_batch_size: int | None) -> int:
        """A rank's `batch_size` also counts for the ranks that `hpcload launch` has lost."""
        size = self._channel.size
        launched = launched_ranks(size)
        total = global_size(launched, batch_size, global_batch_size)
        if PROBE is not None:
            return PROBE.batch_size(self._length, total)
        if launched != size and batch_size is not None and self._channel.rank == 0:
            say(
                f"keeping the global batch size of {total:,}, which is batch_size={batch_size} on "
                f"the {launched:,} ranks that were launched, though there are now {size:,}."
            )
        return total

    def _agree_on_data(self, data: Any) -> str | None:
        """Return a store's fingerprint, or check that a data set is equal on all ranks."""
        if isinstance(data, Rows):
            return self._channel.share("Loader", data.fingerprint)
        check_same(self._channel, "Loader", data)
        return None

    def __len__(self) -> int:
        return self._ordering.steps(self._pipeline.batching)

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
        self._pipeline.stop_epoch = n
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
            n = integer("n", n)
            details["n"] = n
        skipping.skip(self._position, n, self._pipeline.plan)

    def peek(self) -> Any:
        """Return the batch at the saved position, moving nothing. Collective with a `sampler`.

        After a finished pass that is the next epoch's first, even within `epochs`, where a second
        pass would repeat the finished epoch instead.
        """
        place = self._position.upcoming()
        for start in place, place.next_epoch():  # a restored epoch may have no batch left
            walk = Pass(self._position.seed, start, moves=False)
            epoch = self._pipeline.plan(walk)
            if walk.position < epoch.end:
                peeked = self._make_now(walk, epoch)
                if self._keeps_peeked:
                    self._peeked = peeked
                return peeked.batch
        raise HpcloadError("The loader has no batch to peek at: its epochs are empty.")

    def _make_now(self, walk: Pass, epoch: Epoch) -> Given:
        """Make a planned pass's first batch on this thread."""
        pipeline = self._pipeline
        pipeline.builder.prepare()
        with pipeline.timer.awaiting(AWAITED):
            batch = pipeline.maker(walk, epoch).make(walk.position)
        if type(batch) is Short:
            epoch = Thinned(epoch, batch.kept)
            batch = batch.batch
        if pipeline.device:
            pipeline.device.receive(batch)
        pieces = None
        if type(batch) is Collated:
            batch, pieces = pipeline.unwrap(batch)
        return Given(batch, (epoch, walk.position, walk.epoch), pieces)

    def micro_batches(self, batch: Any) -> Iterator[Any]:
        """Yield the micro-batches of the batch just delivered or peeked at; none if it is empty.

        What a micro-batch holds does not depend on the rank count. Without `micro_batch_size` or
        `micro_batch_cost`, the batch is one piece. With `pad`, pieces that hold only padding are
        left out. They are views of the batch, unless a `collate` function has made each. Then a
        batch that has been changed raises ArgumentError.
        """
        pipeline = self._pipeline
        given = Given(batch, pipeline.latest, pipeline.pieces)
        peeked = self._peeked
        if peeked and (peeked.batch is batch or pipeline.latest is None):
            given = peeked._replace(batch=batch)
        yield from micro_batches(pipeline, given, self._user_collates, self._reproducibility)

    def _resized(self, total: int) -> Batching:
        """Return the same object for the same size, since passes plan again for another."""
        batching = self._pipeline.batching
        if total != batching.total:
            batching = batching._replace(total=total)
            self._ordering.check(batching)
        return batching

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
        for_a_run = note_read(self._position)
        if not for_a_run:  # a Run has had all ranks check already
            self._pipeline.check_reads()
        saved = resuming.save(self._position, for_a_run)
        state = stored.encode(saved, self._identity)
        state |= self._ordering.state(saved.place.epoch, saved.place.offset)
        state |= self._ledger.state()
        if launch():
            state["first_size"] = self._first_size
        if self.global_batch_size != self._first_size:
            state["resized"] = [self._first_size, self.global_batch_size]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, with its seed, on any rank count and batch size.

        A `resize` comes back too, if this loader was made with the same global size as that one.
        A mixture may have other sources and weights: see `mix`.
        """
        pipeline = self._pipeline
        count_steps = functools.partial(pipeline.planner.steps_before, pipeline.batching)
        state = self._ordering.migrate(state, pipeline.batching)
        restored = self._ordering.restore(state, stored.decode(state, self._identity, count_steps))
        self._position.source_changes = restored.changes
        if restored.codes is not None:
            self._keep_source_codes(restored.codes)
        self._ledger.restore(state, restored.changes.get("renamed", {}))
        self._restore_batch_size(state)
        pipeline.stop_looking()
        if not self._position.is_saved:  # a Run restores within the loop, whose passes go on
            self.close()
        resuming.restore(self._position, restored.saved)

    def _restore_batch_size(self, state: Mapping[str, Any]) -> None:
        size = integer("first_size", state.get("first_size", self._first_size), 1)
        if self._lost_ranks and size != self._first_size:  # as with batch_size=n // world.size
            self._pipeline.batching = self._resized(size)
            self._first_size = size
            if self._channel.rank == 0:
                say(f"going back to the global batch size of {size:,}, which was saved.")
        first_size, total = state.get("resized", (None, None))
        if first_size == self._first_size:
            self._pipeline.batching = self._resized(integer("resized", total, 1))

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
        stats = self._pipeline.executor.snapshot()
        place = self._position.delivered()
        stats.passes = self._ordering.source_passes(place.epoch, place.offset)
        return stats

    def close(self) -> None:
        """Stop the threads of unfinished passes, as dropping a pass does, and any processes."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_compare(data: Any, order: OrderOptions, batch: BatchOptions) -> dict[str, object]:
    """Return the arguments that must be equal on all ranks. They are compared by `repr`."""
    return {
        "length": len(data),
        "seed": order.seed,
        "drop_last": batch.drop_last,
        "micro_batch_size": batch.micro_batch_size,
        "normalize": sorted(map(repr, batch.normalizers.items())),
        "data": data if isinstance(data, Rows) else "a data set",
        "weights": order.weights,
        "cost": order.cost,
        "skip_bad": batch.skip_bad,
    }


def _timeout_warnings(of_loader: float | None, of_world: float) -> list[str]:
    if of_loader is None or of_loader <= of_world:
        return []
    return [f"init(timeout={of_world:g}) ends the job before the loader's does. Raise it."]


def _is_shared(loader: object) -> bool:
    return isinstance(loader, Loader) and pipeline_of(loader).batching.size > 1


def pipeline_of(loader: Loader) -> Pipeline:
    """Return a loader's pipeline, for the trainers' adapters."""
    return loader._pipeline  # noqa: SLF001
