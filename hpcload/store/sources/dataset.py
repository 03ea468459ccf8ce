"""Fields from any object with `__len__` and `__getitem__`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.errors import DataError
from hpcload.kernels.shards import block
from hpcload.store.datasets.agreement import check_same
from hpcload.store.datasets.seeding import Generators, changed
from hpcload.store.formats.source import BYTES, Into
from hpcload.store.ragged import join_bytes
from hpcload.store.samples import as_row, blame, check_dataset, is_nested, is_record, json_text
from hpcload.store.schema import FieldInfo, Name, Values, raw
from hpcload.store.sources.inputs import (
    InputField,
    Inputs,
    block_counts,
    check_fields,
    common_info,
    progress_bar,
)
from hpcload.store.sources.spool import Spool

_NESTED = "dicts or lists of text"
_PLAIN = "numbers or text"


def _check_kinds(name: Name, kinds: set[str]) -> None:
    if len(kinds) > 1:
        raise DataError(
            f"field {name!r} has {_NESTED} in some samples, and {_PLAIN} in others. Give all one "
            "form, as json.dumps does."
        )


class _Summary(NamedTuple):
    """The attributes of a `_Decoded` that the ranks compare."""

    form: FieldInfo | None
    has_values: bool
    lengths: set[tuple[int, ...]]
    kinds: set[str]


class _Decoded:
    """One field of the samples that this rank has decoded."""

    def __init__(self) -> None:
        self.spool = Spool()
        self.lengths = set[tuple[int, ...]]()  # of the first axis: two are enough to be ragged
        self.form: FieldInfo | None = None  # as if ragged, unless the rows are scalars
        self.has_values = False  # until then `form` is a guess, from empty rows
        self.kinds = set[str]()  # _NESTED or _PLAIN; an empty list may be either

    def summary(self) -> _Summary:
        return _Summary(self.form, self.has_values, self.lengths, self.kinds)

    def add(self, name: Name, value: Any) -> None:
        try:
            if is_nested(value):
                value = json_text(value)
                self.kinds.add(_NESTED)
            elif not isinstance(value, list | tuple) or len(value):
                self.kinds.add(_PLAIN)
            row = as_row(value)
            form = FieldInfo.of(row.dtype, row.shape[1:], row.ndim > 0)
        except (ValueError, TypeError) as error:
            raise DataError(f"field {name!r}: {error}") from error
        _check_kinds(name, self.kinds)
        if row.size and self.has_values and form != self.form:
            raise DataError(
                f"field {name!r} is {form}, but was {self.form} in earlier samples. "
                "Only the length of the first axis may vary."
            )
        if not self.has_values:
            self.form = form
            self.has_values = row.size > 0
        if isinstance(value, str | bytes):
            self.lengths |= {(0,), (1,)}  # text is ragged even if all of it is equally long
        elif len(self.lengths) < 2:
            self.lengths.add(row.shape[:1])
        self.spool.add(raw(np.ascontiguousarray(row, form.dtype)), [row.nbytes])

    def json_rows(self, into: Into) -> Iterator[Values]:
        """Yield the rows as JSON text. An empty list was spooled as no bytes."""
        for rows in self.spool.pieces():
            if rows.lengths.all():
                yield rows
            else:
                yield join_bytes([row.tobytes() or b"[]" for row in rows])


def _has_fields(sample: Any) -> bool:
    """Tell whether a sample lists fields. A list of like arrays, such as frames, is one field."""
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
                # After 1, 2, 4, ... samples. If it draws numbers, all is read again with seeds.
                if not seeded and count.bit_count() == 1 and changed(before, generators.look()):
                    break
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
        n = check_dataset(dataset)
        details["length"] = n
        if n == 0:
            raise DataError("The data set is empty, so its fields are unknown.")
    check_same(channel, what, dataset)
    start, stop = block(n, channel.size, channel.rank)
    mine = _decode(channel, what, dataset, range(start, stop))
    summaries = {name: field.summary() for name, field in mine.items()}
    everyone = [each for each in channel.gather(what, summaries) if each]
    with channel.together(what):
        check_fields(everyone[0] if everyone else {})
        if mine and mine.keys() != everyone[0].keys():
            raise DataError(
                f"sample {start:,} has the fields {list(mine)}, not {list(everyone[0])}."
            )
    with channel.together(what):
        kinds = {}
        for name in everyone[0]:
            found = {kind for each in everyone for kind in each[name].kinds}
            kinds[name] = found
            _check_kinds(name, found)
    given = {}
    for name in everyone[0]:
        decoded = mine.get(name) or _Decoded()
        if _NESTED in kinds[name]:
            given[name] = InputField(BYTES, decoded.json_rows)
            continue
        forms = [(each[name].form, each[name].has_values) for each in everyone]
        form = common_info(channel, name, forms)
        lengths = {length for each in everyone for length in each[name].lengths}
        if form.ragged and len(lengths) == 1:
            form = FieldInfo(form.dtype, (*lengths.pop(), *form.shape))
        given[name] = InputField(form, functools.partial(decoded.spool.rows, form))
    return Inputs(what, given, block_counts(n, channel.size))
