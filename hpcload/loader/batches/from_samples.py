"""Batches made a sample at a time, for data sets, Python transforms and custom collation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.loader.batches import collate
from hpcload.loader.batches.builder import Builder, Work, sample_failure
from hpcload.loader.batches.ragged_fields import RaggedFields
from hpcload.loader.order.epoch import Epoch
from hpcload.loader.transforms.chains import Chain
from hpcload.loader.transforms.normalize import Normalizer
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, Name, Values
from hpcload.trees import walk


class Task(NamedTuple):
    """A step's samples, with their `rows` if a store has them. With `empty`, only an example."""

    indices: Indices
    drawn: Indices
    seed: int
    number: int
    rows: dict[Name, Values] | None
    empty: bool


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
    """`join` is True for our own collation, a function of a list of samples, or false for none."""

    runs_python = True

    def __init__(
        self,
        data: Any,
        chains: Sequence[Chain],
        normalizers: dict[Name, Normalizer],
        join: Any,
        ragged_fields: RaggedFields,
    ) -> None:
        self.data, self._chains, self._normalizers, self._join = data, chains, normalizers, join
        self.ragged_fields, self.ragged = ragged_fields, ragged_fields.known()

    def task(self, epoch: Epoch, position: int, seed: int, number: int) -> Task:
        """Return what `work` needs to know of the step at `position`."""
        indices = epoch.samples_of(drawn := epoch.draws(position))
        if empty := not len(indices) and bool(self._join):
            # Only a real sample tells the shapes that a batch of no rows has.
            indices = drawn = np.array([epoch.first_sample(position)])
        rows = self.data.take(indices, not empty) if isinstance(self.data, Rows) else None
        return Task(indices, drawn, seed, number, rows, empty)

    def work(self, task: Task) -> Work:
        """Start on a task."""
        data, rows, numbers = self.data, task.rows, task.indices.tolist()
        chains = [(c, c.keys(task.seed, task.number, task.drawn)) for c in self._chains]
        samples: list[Any] = [None] * len(numbers)

        def run(start: int, stop: int) -> None:
            for k in range(start, stop):
                field, image_sizes = None, None
                try:
                    sample = data[numbers[k]] if rows is None else {n: rows[n][k] for n in rows}
                    for chain, keys in chains:
                        if chain.grouped and isinstance(sample, Mapping) and chain.key in sample:
                            if chain.image:  # the tuple is one field's name, as of a graph's edges
                                continue
                            chain = chain.ungrouped
                        field = chain.field
                        given = sample if field is None else _field(sample, field)
                        value, sizes = chain.apply(keys[k], given)
                        if chain.image is None:
                            image_sizes = sizes
                        elif sizes != image_sizes:
                            raise chain.misfit(sizes, image_sizes)
                        sample = value if field is None else _replaced(sample, field, value)
                except (Exception, SystemExit) as error:
                    raise sample_failure(data, field, numbers[k], error) from error
                samples[k] = sample

        def finish() -> Any:
            batch = self._collate(samples, task.indices)
            return collate.rows(batch, 0, 0) if task.empty else batch

        return Work(len(numbers), run, finish)

    def _collate(self, samples: list[Any], indices: Indices) -> Any:
        if not self._join:
            return [self._normalize(sample, alone=True) for sample in samples]
        if self._join is True:
            for name in self.ragged_fields.stated:
                _field(samples[0], name)
            return self._normalize(collate.collate(samples, indices.tolist(), self.ragged_fields))
        try:
            batch = self._join(samples)
        except (Exception, SystemExit) as error:
            raise DataError(f"collate failed on samples {indices}: {error!r}") from error
        return self._normalize(batch)

    def _normalize(self, record: Any, alone: bool = False) -> Any:
        for name, normalizer in self._normalizers.items():
            change: Callable[[Any], Any] = normalizer.one if alone else normalizer
            record = _replaced(record, name, change(_field(record, name)))
        return record

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        return self.work(self.task(epoch, position, seed, number))
