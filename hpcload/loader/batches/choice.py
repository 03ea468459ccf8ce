"""Choose the way of making batches that fits a loader's data and options."""

from typing import Any

from hpcload.errors import choice
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.from_rows import FromRows
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.batches.padding import check_fields
from hpcload.loader.batches.ragged_fields import RaggedFields
from hpcload.loader.options.records import BatchOptions
from hpcload.store.rows import Rows


def choose_builder(data: Any, options: BatchOptions, live_batches: int) -> Builder:
    """Return the fastest builder for this process. It recycles the buffers of `live_batches`."""
    if _keeps_fields(data, options):
        _check_names(data, options)
        builder = _whole_fields_builder(data, options, live_batches)
        if builder is not None:
            _check_padding(data, options, builder)
            return builder
    by_sample = sample_builder(data, options)
    if by_sample.runs_users_code:
        by_sample.find_generators()
    return by_sample


def sample_builder(data: Any, options: BatchOptions) -> FromSamples:
    """Return the builder that takes one sample at a time, which serves any data and options."""
    schema = data.schema if isinstance(data, Rows) else {}
    ragged = RaggedFields(schema, options.chains, options.ragged or {})
    builder = FromSamples(
        data, options.chains, options.normalizers, options.collate, ragged, options.pad
    )
    if _keeps_fields(data, options):
        _check_names(data, options)
        _check_padding(data, options, builder)
    return builder


def _keeps_fields(data: Any, options: BatchOptions) -> bool:
    """Tell whether the samples' fields are a store's: no transform replaces whole samples."""
    return isinstance(data, Rows) and all(chain.field is not None for chain in options.chains)


def _check_names(rows: Rows, options: BatchOptions) -> None:
    names = [chain.field for chain in options.chains]
    if not callable(options.collate):  # which may make other fields, to be normalized
        names += options.normalizers
    for name in names:
        choice("A field to transform or normalize", name, rows.schema)
    for name in options.ragged or {}:
        choice("A field in ragged", name, rows.schema)


def _check_padding(rows: Rows, options: BatchOptions, builder: Builder) -> None:
    if options.pad and options.collate is True:
        check_fields(rows.schema, list(builder.ragged))


def _whole_fields_builder(rows: Rows, options: BatchOptions, live_batches: int) -> FromRows | None:
    """Return a builder that runs no Python for each sample, if the options allow one."""
    if options.collate is not True:
        return None
    transformed = set()
    for chain in options.chains:
        assert chain.field is not None
        if chain.field in transformed or not chain.takes_whole(rows.schema[chain.field]):
            return None
        transformed.add(chain.field)
    builder = FromRows(rows, options.chains, options.normalizers, live_batches)
    for name, is_ragged in (options.ragged or {}).items():
        if is_ragged != (name in builder.ragged):
            return None
    return builder
