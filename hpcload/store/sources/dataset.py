"""Fields from any object with `__len__` and `__getitem__`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.errors import DataError
from hpcload.kernels.shards import block
from hpcload.store.datasets.agreement import check_same
from hpcload.store.datasets.seeding import Generators, changed
from hpcload.store.samples import as_row, blame, check_dataset, is_record
from hpcload.store.schema import FieldInfo, Name, raw
from hpcload.store.sources.inputs import (
    InputField,
    Inputs,
    block_counts,
    check_fields,
    common_info,
    progress_bar,
)
from hpcload.store.sources.spool import Spool


class _Decoded:
    """One field of the samples that this rank has decoded."""

    def __init__(self) -> None:
        self.spool, self.lengths = Spool(), set[tuple[int, ...]]()
        self.form: FieldInfo | None = None  # as if ragged, unless the rows are scalars
        self.sure = False

    def add(self, name: Name, value: Any) -> None:
        row = as_row(value)
        form = FieldInfo.of(row.dtype, row.shape[1:], row.ndim > 0)
        if row.size and self.sure and form != self.form:
            raise DataError(
                f"field {name!r} is {form}, but was {self.form} in earlier samples. "
                "Only the length of the first axis may vary."
            )
        if not self.sure:
            self.form, self.sure = form, row.size > 0
        # Text is ragged even where all of it happens to be equally long.
        if len(self.lengths) < 2:
            self.lengths |= {(0,), (1,)} if isinstance(value, str | bytes) else {row.shape[:1]}
        self.spool.add(raw(np.ascontiguousarray(row, form.dtype)), [row.nbytes])


def _has_fields(sample: Any) -> bool:
    """A list of like arrays, such as frames, is the rows of one field."""
    if isinstance(sample, list) and all(hasattr(each, "dtype") for each in sample):
        return is_record(sample) and len({(each.dtype, each.shape) for each in sample}) > 1
    return is_record(sample)


def _add(fields: dict[Name, _Decoded], sample: Any) -> None:
    if not isinstance(sample, Mapping):
        sample = dict(enumerate(sample)) if _has_fields(sample) else {0: sample}
    if not fields:
        fields.update({name: _Decoded() for name in sample})
    if sample.keys() != fields.keys():
        raise DataError(f"it has the fields {list(sample)}, not {list(fields)}.")
    for name, field in fields.items():
        field.add(name, sample[name])


def _decode(channel: Channel, what: str, dataset: Any, numbers: range) -> dict[Name, _Decoded]:
    """Read samples, with seeds that follow from the states of rank 0's generators. Collective."""
    generators = Generators({"data": dataset})
    origins = channel.share(what, generators.digests)

    def read(seeded: bool) -> dict[Name, _Decoded]:
        fields: dict[Name, _Decoded] = {}
        before = generators.look()
        with progress_bar(channel, "decoding", len(numbers)) as bar:
            for count, index in enumerate(numbers, 1):
                if seeded:
                    generators.seed(generators.seeds(origins, 0, np.array([index]))[0])
                with blame(index):
                    _add(fields, dataset[index])
                bar.update()
                if not seeded and count.bit_count() == 1 and changed(before, generators.look()):
                    break  # it will all be read again
        return fields

    with channel.together(what):
        mine = generators.run(lambda: read(False), lambda: read(True))
    _, has_drawn = channel.agree(what, len(generators.drawn))
    if has_drawn:  # so that the next data set gets other numbers
        generators.seed(generators.seeds(generators.digests(), 1, np.array([0]))[0])
    return mine


def from_dataset(channel: Channel, dataset: Any) -> Inputs:
    """Decode this rank's block of a data set. Collective."""
    what = "Store.from_dataset"
    with channel.together(what) as details:
        details["length"] = n = check_dataset(dataset)
        if n == 0:
            raise DataError("The data set is empty, so its fields are unknown.")
    check_same(channel, what, dataset)
    start, stop = block(n, channel.size, channel.rank)
    mine = _decode(channel, what, dataset, range(start, stop))
    told = {k: (f.form, f.sure, f.lengths) for k, f in mine.items()}
    everyone = [each for each in channel.gather(what, told) if each]
    with channel.together(what):
        check_fields(everyone[0] if everyone else {})
        if mine and mine.keys() != everyone[0].keys():
            raise DataError(
                f"sample {start:,} has the fields {list(mine)}, not {list(everyone[0])}."
            )
    given = {}
    for name in everyone[0]:
        form = common_info(channel, name, [each[name][:2] for each in everyone])
        lengths = {length for each in everyone for length in each[name][2]}
        if form.ragged and len(lengths) == 1:
            form = FieldInfo(form.dtype, (*lengths.pop(), *form.shape))
        given[name] = InputField(
            form, functools.partial((mine.get(name) or _Decoded()).spool.rows, form)
        )
    return Inputs(what, given, block_counts(n, channel.size))
