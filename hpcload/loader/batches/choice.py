"""Which way of making batches fits a loader's data and options."""

from typing import Any

from hpcload.errors import ArgumentTypeError, choice
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.from_rows import FromRows
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.transforms.chains import chains, takes_whole
from hpcload.loader.transforms.normalize import normalizers
from hpcload.store.rows import Rows


def choose_builder(data: Any, transform: Any, normalize: Any, collate: Any, keep: int) -> Builder:
    """`keep` is how many batches may be alive at once."""
    by_field, scales = chains(transform), normalizers(normalize)
    if not callable(collate) and not isinstance(collate, bool | None):
        raise ArgumentTypeError(f"collate must be a function, True or False, not {collate!r}.")
    if isinstance(data, Rows) and None not in by_field:
        schema = data.schema
        for name in (*by_field, *(scales if not callable(collate) else ())):
            choice("A field to transform or normalize", name, schema)
        whole = (k is not None and takes_whole(schema[k], chain) for k, chain in by_field.items())
        if collate is True and all(whole):
            return FromRows(data, by_field, scales, keep)
    return FromSamples(data, by_field, scales, collate)
