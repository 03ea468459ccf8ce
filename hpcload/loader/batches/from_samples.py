"""Batches made a sample at a time, for data sets, Python transforms and custom collation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.loader.batches import collate
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.order.epoch import Epoch
from hpcload.loader.transforms.chains import Chain, apply, keys_for
from hpcload.loader.transforms.normalize import Normalizer
from hpcload.store.rows import Rows
from hpcload.store.samples import failure
from hpcload.store.schema import Indices, Name
from hpcload.trees import walk


def _replace(record: Any, name: Name, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a dict or tuple with one field changed; the original may be the user's."""
    if isinstance(record, Mapping) and name in record:
        return walk.rebuild(record, {**record, name: change(record[name])})
    if isinstance(record, tuple | list) and isinstance(name, int) and 0 <= name < len(record):
        return collate.like(record, [*record[:name], change(record[name]), *record[name + 1 :]])
    raise DataError(f"there is no field {name!r}. Name a dict's key, or a place in a tuple.")


class FromSamples(Builder):
    """`join` is True for our own collation, a function of a list of samples, or false for none."""

    runs_python = True

    def __init__(
        self,
        data: Any,
        chains: dict[Name | None, Chain],
        normalizers: dict[Name, Normalizer],
        join: Any,
    ) -> None:
        self._data, self._chains, self._normalizers, self._join = data, chains, normalizers, join
        forms = data.schema if isinstance(data, Rows) else {}
        self._ragged = [name for name, form in forms.items() if form.ragged]

    def _samples(
        self, indices: Indices, drawn: Indices, seed: int, number: int, counted: bool = True
    ) -> Work:
        data = self._data
        rows = data.take(indices, counted) if isinstance(data, Rows) else None
        keys = {name: keys_for(seed, number, name, drawn) for name in self._chains}
        numbers = indices.tolist()
        samples: list[Any] = [None] * len(numbers)

        def make(k: int) -> Any:
            sample = data[numbers[k]] if rows is None else {n: f[k] for n, f in rows.items()}
            for name, chain in self._chains.items():
                change = functools.partial(apply, chain, keys[name][k])
                sample = change(sample) if name is None else _replace(sample, name, change)
            return sample

        def run(start: int, stop: int) -> None:
            for k in range(start, stop):
                try:
                    samples[k] = make(k)
                except (Exception, SystemExit) as error:
                    raise failure(numbers[k], error) from error

        def finish() -> Any:
            if not self._join:
                return [self._normalize(sample, alone=True) for sample in samples]
            if self._join is True:
                return self._normalize(collate.collate(samples, numbers, self._ragged))
            try:
                batch = self._join(samples)
            except (Exception, SystemExit) as error:
                raise DataError(f"collate failed on samples {indices}: {error!r}") from error
            return self._normalize(batch)

        return Work(len(numbers), run, finish)

    def _normalize(self, record: Any, alone: bool = False) -> Any:
        for name, normalizer in self._normalizers.items():
            record = _replace(record, name, normalizer.one if alone else normalizer)
        return record

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        indices = epoch.samples_of(drawn := epoch.draws(position))
        if len(indices) or not self._join:
            return self._samples(indices, drawn, seed, number)
        # Only a real sample tells the shapes that a batch of no rows has.
        first = np.array([epoch.first_sample(position)])
        example = self._samples(first, first, seed, number, False)
        return example._replace(finish=lambda: collate.rows(example.finish(), 0, 0))
