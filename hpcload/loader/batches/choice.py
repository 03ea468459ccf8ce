"""Which way of making batches fits a loader's data and options."""

from typing import Any

from hpcload.errors import ArgumentTypeError, choice
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.from_rows import FromRows
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.batches.processes.in_processes import InProcesses
from hpcload.loader.batches.ragged_fields import RaggedFields, stated_fields
from hpcload.loader.transforms.chains import chains
from hpcload.loader.transforms.normalize import normalizers
from hpcload.store.rows import Rows


def choose_builder(
    data: Any,
    transform: Any,
    normalize: Any,
    collate: Any,
    keep: int,
    ragged: Any = None,
    processes: int = 0,
    pad: bool = False,
) -> Builder:
    """`keep` is how many batches may be alive at once."""
    by_field, scales = chains(transform), normalizers(normalize)
    if not callable(collate) and not isinstance(collate, bool | None):
        raise ArgumentTypeError(f"collate must be a function, True or False, not {collate!r}.")
    stated, fields = stated_fields(ragged, collate), [chain.field for chain in by_field]
    schema = data.schema if isinstance(data, Rows) else {}
    if isinstance(data, Rows) and None not in fields:
        for name in (*fields, *(scales if not callable(collate) else ())):
            choice("A field to transform or normalize", name, schema)
        for name in stated:
            choice("A field in ragged", name, schema)
        whole = (c.field is not None and c.takes_whole(schema[c.field]) for c in by_field)
        if collate is True and not processes and len(set(fields)) == len(fields) and all(whole):
            builder = FromRows(data, by_field, scales, keep)
            if all(value == (name in builder.ragged) for name, value in stated.items()):
                return builder
    ragged_fields = RaggedFields(schema, by_field, stated)
    samples = FromSamples(data, by_field, scales, collate, ragged_fields, pad)
    if processes:
        return InProcesses(samples, processes)
    if samples.runs_users_code:
        samples.find_generators()
    return samples
