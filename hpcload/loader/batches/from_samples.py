"""Batches made a sample at a time, for data sets, Python transforms and custom collation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches import collate
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.collated import Collated, copied
from hpcload.loader.batches.faults import sample_failure
from hpcload.loader.batches.padding import with_valid
from hpcload.loader.batches.ragged_fields import RaggedFields
from hpcload.loader.transforms.chains import Chain
from hpcload.loader.transforms.normalize import Normalizer
from hpcload.store.datasets.seeding import Generators
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, Name, Values
from hpcload.trees import arrays, walk


class Task(NamedTuple):
    """All that is needed to make one batch. It is pickled if a worker process makes that."""

    indices: Indices  # of the samples
    drawn: Indices  # their draws, which key their random numbers
    seed: int
    number: int  # of the epoch
    rows: dict[Name, Values] | None  # their values, if the data is a store
    empty: bool  # whether the share is empty, so that the one sample is only an example
    size: int  # to pad to, or 0
    cuts: list[tuple[int, int]]  # of the micro-batches that are to be collated by themselves


def _ignore(_: int) -> None:
    pass


def _field(record: Any, name: Name) -> Any:
    if isinstance(record, Mapping) and name in record:
        return record[name]
    if isinstance(record, tuple | list) and isinstance(name, int) and 0 <= name < len(record):
        return record[name]
    raise DataError(f"there is no field {name!r}. Name a dict's key, or a place in a tuple.")


def _replaced(record: Any, name: Any, value: Any) -> Any:
    """Return a copy of a dict or tuple with one field changed; the original may be the user's."""
    if isinstance(record, Mapping):
        return walk.rebuild(record, {**record, name: value})
    return collate.like(record, [*record[:name], value, *record[name + 1 :]])


class FromSamples(Builder):
    """Loads and transforms each sample in Python, then collates.

    `join` is the loader's `collate`: True for the default, a function of a list of samples, or
    false for none.
    """

    def __init__(
        self,
        data: Any,
        chains: Sequence[Chain],
        normalizers: dict[Name, Normalizer],
        join: Any,
        ragged_fields: RaggedFields,
        pad: bool,
    ) -> None:
        self.data = data
        self._chains = chains
        self._normalizers = normalizers
        self._join = join
        self.ragged_fields = ragged_fields
        self.ragged = ragged_fields.known()
        self.pads = pad

    @property
    def runs_users_code(self) -> bool:
        """Whether a batch takes any Python of the user's, which might draw random numbers."""
        if callable(self._join) or any(chain.in_python for chain in self._chains):
            return True
        is_plain = type(self.data) in (list, tuple, range) or arrays.is_array(self.data)
        return not (is_plain or isinstance(self.data, Rows))

    def find_generators(self) -> Generators:
        """Find the random generators of the user's code, to seed them. Call it where that runs."""
        steps = [step for chain in self._chains for step in chain.in_python]
        self.generators = Generators({"data": self.data, "transform": steps, "collate": self._join})
        return self.generators

    def prepare(self) -> None:
        if self.generators is not None:
            self.generators.search()

    def task(self, epoch: Epoch, position: int, seed: int, number: int) -> Task:
        """Describe the batch of the step at `position`, with its rows if the data is a store."""
        drawn = epoch.draws(position)
        indices = epoch.samples_of(drawn)
        empty = len(indices) == 0 and bool(self._join)
        if empty:
            # Only a real sample shows the shapes that a batch of no rows has.
            indices = drawn = np.array([epoch.first_sample(position)])
        rows = None
        if isinstance(self.data, Rows):
            rows = self.data.take(indices, not empty)
        size = epoch.largest_share if self.pads else 0
        cuts = []
        if callable(self._join) and epoch.grouped and not empty:
            cuts = [(each.start, each.stop) for each in epoch.micro_batches(position, len(drawn))]
        return Task(indices, drawn, seed, number, rows, empty, size, cuts)

    def _work(self, task: Task, before_collate: Callable[[int], None] = _ignore) -> Work:
        """Start on a task. `before_collate` gets the position of each collation's first sample."""
        data = self.data
        rows = task.rows
        numbers = task.indices.tolist()
        chains = [(c, c.keys(task.seed, task.number, task.drawn)) for c in self._chains]
        samples: list[Any] = [None] * len(numbers)

        def run(start: int, stop: int) -> None:
            for k in range(start, stop):
                field = None
                image_sizes = None
                try:
                    if rows is None:
                        sample = data[numbers[k]]
                    else:
                        sample = {name: rows[name][k] for name in rows}
                    for chain, keys in chains:
                        # A tuple may also be one field's name, as of a graph's edges.
                        if chain.grouped and isinstance(sample, Mapping) and chain.key in sample:
                            if chain.image:
                                continue
                            chain = chain.ungrouped
                        field = chain.field
                        if field is None:
                            sample, sizes = chain.apply(keys[k], sample)
                        else:
                            value, sizes = chain.apply(keys[k], _field(sample, field))
                            sample = _replaced(sample, field, value)
                        if chain.image is None:
                            image_sizes = sizes
                        elif sizes != image_sizes:
                            raise chain.misfit(sizes, image_sizes)
                except (Exception, SystemExit) as error:
                    raise sample_failure(data, field, numbers[k], error) from error
                samples[k] = sample

        return Work(len(numbers), run, lambda: self._finish(task, samples, before_collate))

    def _finish(self, task: Task, samples: list[Any], before_collate: Callable[[int], None]) -> Any:
        count = 0 if task.empty else len(samples)
        places = list(range(len(samples)))
        places += places[-1:] * (task.size - len(samples))  # padding repeats the last sample

        def join(start: int, stop: int, copy: bool) -> Any:
            chosen = places[start:stop]
            some = [samples[k] for k in chosen]
            if callable(self._join):
                before_collate(start)
                # The function may change its samples, so copy any that is collated more than once.
                first_copy = 0 if copy else len(samples) - start
                some[first_copy:] = map(copied, some[first_copy:])
            batch = self._collate(some, task.indices[chosen])
            if self.pads:
                return with_valid(batch, count - start, len(some))
            return batch

        if not callable(self._join):
            batch = join(0, len(places), copy=False)
            if task.empty and not self.pads:
                return collate.rows(batch, 0, 0)
            return batch
        is_one_piece = len(task.cuts) == 1 and task.cuts[0][1] >= len(places)
        pieces = []
        if not is_one_piece:
            pieces = [join(*cut, copy=True) for cut in task.cuts]
        return Collated(join(0, len(places), copy=task.empty), pieces, task.size or count)

    def _collate(self, samples: list[Any], indices: Indices) -> Any:
        if not self._join:
            return [self._normalize(sample, alone=True) for sample in samples]
        if self._join is True:
            for name in self.ragged_fields.stated:
                _field(samples[0], name)  # raises if there is none
            return self._normalize(collate.collate(samples, indices.tolist(), self.ragged_fields))
        try:
            batch = self._join(samples)
        except (Exception, SystemExit) as error:
            raise DataError(f"collate failed on samples {indices}: {error!r}") from error
        return self._normalize(batch)

    def _normalize(self, record: Any, alone: bool = False) -> Any:
        for name, normalizer in self._normalizers.items():
            if alone:
                value = normalizer.one(_field(record, name))
            else:
                value = normalizer(_field(record, name))
            record = _replaced(record, name, value)
        return record

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        return self._work(self.task(epoch, position, seed, number))

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        if self.generators is None:
            return super().build(epoch, position, seed, number)
        step = epoch, position, seed, number
        # Each attempt takes its rows anew, since transforms may write to them.
        return self.generators.run(
            functools.partial(super().build, *step), lambda: self.seeded(self.task(*step))
        )

    def seeded(self, task: Task, on_sample: Callable[[int], None] = _ignore) -> Any:
        """Do a task, with the generators seeded for each sample and each collation.

        `on_sample` is called on this thread with each sample's index before it is loaded, and with
        -1 after the last.
        """
        generators = self.generators
        assert generators is not None

        def before_collate(first: int) -> None:
            draw = ~task.drawn[first : first + 1]  # negative, so that no sample has the same seed
            generators.seed(generators.seeds(task.seed, task.number, draw)[0])

        work = self._work(task, before_collate)
        seeds = generators.seeds(task.seed, task.number, task.drawn)
        for k, index in enumerate(task.indices.tolist()):
            on_sample(index)
            generators.seed(seeds[k])
            work.run(k, k + 1)
        on_sample(-1)
        return work.finish()
