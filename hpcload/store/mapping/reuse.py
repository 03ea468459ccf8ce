"""Refuse a folder whose rows this job would not have made.

`FolderMap` calls this before it reuses or resumes a result. It compares hashes of the source's
rows, and maps a few batches again to compare the output. `Writing` uses the same comparison to
refuse a nondeterministic function. Nothing here is collective.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.errors import DataError
from hpcload.store import progress
from hpcload.store.formats.manifest import Tally
from hpcload.store.formats.source import blame
from hpcload.store.mapping import part
from hpcload.store.mapping.batches import Batch, Forms, Mapper, elements, form_of, row_count
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Rows, Stretch
from hpcload.store.schema import FieldInfo, Name, Values

RANDOM = (
    "gives other rows each time, so the result would depend on the rank count and on kills. Put a "
    "model in eval mode, and draw random numbers from a generator that the function seeds by its "
    'rows, such as np.random.default_rng(rows["id"]). It must not remember earlier batches, as '
    "a set of the texts seen does: map to hashes, and choose a subset by those."
)
# Of the values' standard deviation: what other threads or another device may change.
_NOISE = 1e-3
_HALF_NOISE = 5e-2
_ROUNDINGS = 16  # units in the last place, for values that lie far from zero


class Earlier(NamedTuple):
    """What an earlier job has made of one stretch."""

    tally: Tally
    forms: Mapping[Name, FieldInfo | None]
    finished: bool


def refusal(folder: str, cause: str) -> DataError:
    """Return the error for a folder that "was made" in another way."""
    return DataError(
        f"{folder} was made {cause} It has been left as it is. Give to= another folder, or remove "
        "this one. Store.open reads a finished one with no such check."
    )


def origin_key(rows: Rows) -> str | None:
    """Return a hash of the source's stamps and options, if it has any."""
    origin = rows.origin()
    if origin is None:
        return None
    return xxhash.xxh3_128_hexdigest(json.dumps(origin, sort_keys=True).encode())


def has_same_rows(mapper: Mapper, earlier: Earlier) -> bool:
    """Read as much of a stretch as was mapped, and tell whether it is the same."""
    tally = earlier.tally
    digest = 0
    batches = 0
    for batch in mapper.rows.scan(mapper.stretches[tally.number], mapper.batch_size):
        digest = part.hash_batch(batch, digest)
        batches += 1
        progress.beat()
        if batches == tally.batches and not earlier.finished:
            break
    return (batches, digest) == (tally.batches, tally.source_hash)


def samples(earlier: Sequence[Earlier]) -> list[Earlier]:
    """Return a few stretches whose first batches are to be made again, if possible with rows."""
    some = [each for each in earlier if each.tally.first_rows]
    some = some or [each for each in earlier if each.tally.batches]
    return [some[k] for k in sorted({0, len(some) // 2, len(some) - 1}) if some]


def _is_half(values: Any) -> bool:
    """Tell whether floats have been through 16 bits, as a model's in bfloat16 have."""
    if values.dtype != np.float32:
        return bool(values.dtype == np.float16)
    return not (np.ascontiguousarray(values).view(np.uint32) & 0x1FFF).any()


def _is_close(old: Any, new: Any) -> bool:
    if old.dtype.kind not in "fc":
        return bool(np.ascontiguousarray(old).tobytes() == np.ascontiguousarray(new).tobytes())
    wide = np.promote_types(old.dtype, np.float64)
    finite = old[np.isfinite(old)].astype(wide)
    noise = _HALF_NOISE if _is_half(old) and _is_half(new) else _NOISE
    with np.errstate(all="ignore"):
        spread = float(np.nan_to_num(finite.std(), posinf=0)) if len(finite) else 0.0
        relative = min(_ROUNDINGS * float(np.finfo(old.dtype).eps), 4 * _NOISE)
        close = np.isclose(new.astype(wide), old.astype(wide), relative, noise * spread, True)
    return bool(close.all())


def _field_difference(name: Name, old: Values, new: Values) -> str | None:
    has_values = len(elements(old)) and len(elements(new))
    if has_values and form_of(old) != form_of(new):
        return f"{name!r} as {form_of(new)}, not {form_of(old)}"
    lengths = [each.lengths.tolist() if isinstance(each, Ragged) else None for each in (old, new)]
    if lengths[0] != lengths[1]:
        return f"rows of other lengths in {name!r}"
    if has_values and not _is_close(elements(old), elements(new)):
        return f"other values in {name!r}"
    return None


def difference(old: Batch, new: Batch) -> str | None:
    """Say what a call now gives instead, unless that is only the noise of floats."""
    if row_count(old) != row_count(new):
        return f"{row_count(new):,} rows, not {row_count(old):,}"
    if not row_count(old):
        return None
    if old.keys() != new.keys():
        return f"the fields {list(new)}, not {list(old)}"
    found = (_field_difference(name, old[name], new[name]) for name in old)
    return next(filter(None, found), None)


def make_again(mapper: Mapper, stretch: Stretch, number: int = 0, first_row: int = 0) -> Batch:
    """Return what the function makes of one batch of a stretch."""
    batch = next(mapper.rows.scan(stretch, mapper.batch_size, number), None)
    made: Batch = {}
    if batch is not None:
        made = mapper.call(batch, stretch, first_row, Forms())
    progress.beat()
    return made


def copy_of(batch: Batch) -> Batch:
    """Copy a batch, since the function may reuse its arrays."""
    copies: Batch = {}
    for name, rows in batch.items():
        if isinstance(rows, Ragged):
            copies[name] = Ragged(rows.values.copy(), rows.offsets)
        else:
            copies[name] = rows.copy()
    return copies


def compare_first_batch(mapper: Mapper, folder: str, earlier: Earlier) -> str | None:
    """Make a stretch's first batch again, and return the cause of a `refusal` if it differs."""
    tally = earlier.tally
    stretch = mapper.stretches[tally.number]
    old: Batch = {}
    for name, form in earlier.forms.items():
        if tally.first_rows and form is not None:
            with blame(folder, name):
                old[name] = part.first_rows(folder, tally, name, form)
    new = copy_of(make_again(mapper, stretch))
    found = difference(old, new)
    if found is None:
        return None
    if difference(new, make_again(mapper, stretch)) is not None:
        return f"by a function that {RANDOM}"
    return (
        f"by another function: for the first batch of {stretch.label}, this one gives {found}. "
        "Its tokenizer, weights or settings may have changed, or the folder's files."
    )
