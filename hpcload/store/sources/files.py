"""Fields from files."""

import functools
from collections.abc import Mapping
from typing import Any

from hpcload.comm.channel import Channel
from hpcload.errors import DataError
from hpcload.kernels.shards import block
from hpcload.store.schema import Name
from hpcload.store.sources.inputs import (
    SAME_ROWS,
    InputField,
    Inputs,
    block_counts,
    check_fields,
)
from hpcload.store.sources.parts import Files, parse


def _find(specs: dict[Name, tuple[str, str | None]]) -> list[Files]:
    first, *rest = found = [Files(name, *spec) for name, spec in specs.items()]
    for files in rest:
        if files.rows != first.rows:
            raise DataError(
                f"field {files.name!r} ({files.pattern}) has {files.rows:,} rows but "
                f"{first.name!r} ({first.pattern}) has {first.rows:,}. {SAME_ROWS}"
            )
    return found


def from_files(channel: Channel, fields: Mapping[Any, Any]) -> Inputs:
    """Have rank 0 look at the files, and give each rank a block to read. Collective."""
    what = "Store.open"
    with channel.together(what) as details:
        check_fields(fields)
        specs = {name: parse(name, spec) for name, spec in fields.items()}
        details.update({f"field {name!r}": spec for name, spec in specs.items()})
    found = channel.share(what, lambda: _find(specs))
    mine = block(found[0].rows, channel.size, channel.rank)
    given = {f.name: InputField(f.form, functools.partial(f.pieces, *mine), f) for f in found}
    return Inputs(what, given, block_counts(found[0].rows, channel.size))
