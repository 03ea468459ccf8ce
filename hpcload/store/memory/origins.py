"""Identify a store's files without reading any rows, so that `map` can reuse an earlier result."""

from collections.abc import Iterable, Mapping

import xxhash

from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.field import Field, options_of
from hpcload.store.formats.source import File, Source
from hpcload.store.schema import Name
from hpcload.store.storage import is_url

# The rows of HDF5, Zarr, Megatron and folders depend on other files than those with stamps.
_SELF_CONTAINED = (
    "CSV",
    "JSON Lines",
    "JSON",
    "Arrow",
    "Parquet",
    "raw",
    "IDX",
    ".npy",
    "tar",
    "map",
)


def files_origin(field: Field, files: Iterable[File | Source]) -> dict[str, str]:
    """Return a field's options, and a hash of its files' names, sizes and times."""
    digest = xxhash.xxh3_128()
    for file in files:
        digest.update(ascii((file.path, file.stamp.size, file.stamp.modified)).encode())
        if is_url(file.path):  # whose time is in whole seconds
            digest.update(b"%d" % file.stamp.inode)
    options = options_of(field)
    return {"paths": field.paths[0], "options": repr(options), "files": digest.hexdigest()}


def parts_origin(fields: Mapping[Name, Parts]) -> dict[str, object] | None:
    """Return `files_origin` for each field, or None if their stamps do not cover all the data."""
    if not fields or any(parts.format not in _SELF_CONTAINED for parts in fields.values()):
        return None
    return {
        repr(name): [files_origin(parts.field, parts.sources), repr(parts.form)]
        for name, parts in fields.items()
    }
