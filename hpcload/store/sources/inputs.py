"""`Inputs`: what each of a store's constructors hands to `memory.build`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqdm import tqdm

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.launch import on_terminal
from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, MismatchError
from hpcload.kernels.shards import block
from hpcload.store.coding import Coding
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Into
from hpcload.store.rows import Overlap
from hpcload.store.schema import FieldInfo, Name, Values
from hpcload.store.sources.loading import Loading
from hpcload.store.storage import Mount
from hpcload.store.storage.mount import current
from hpcload.store.tiling import Tiling, Tilings


@dataclass
class InputField:
    """This rank's rows of a field, and the files that they come from, if any.

    `build` calls `pieces` at most once, on the main thread, and it yields the rows in order. Its
    argument gives the arrays to read them into.
    """

    form: FieldInfo
    pieces: Callable[[Into], Iterator[Values]]
    parts: Parts | None = None


class Neighbours(NamedTuple):
    """Which rows are cheap to read together, for a block shuffle. `Rows` explains each field."""

    tiling: Tiling | Tilings | None
    block_rows: int
    lanes: int
    cached_blocks: int | None


@dataclass
class Inputs:
    """The fields of a store, and how many rows each rank reads."""

    what: str  # the call's name, for errors and the watchdog
    fields: dict[Name, InputField]
    counts: list[int]
    coding: Coding | None = None  # of fields that `map` made
    mount: Mount | None = None  # through which the files are read
    parameters: str = ""  # options that select the rows, as text that the fingerprint hashes
    # Fields that have one row for all samples, and the order of all fields if there are such.
    constants: dict[Name, tuple[FieldInfo, Values]] = dataclasses.field(default_factory=dict)
    names: Sequence[Name] = ()
    neighbours: Neighbours | None = None  # if the fields' own chunks do not tell them
    overlap: Overlap | None = None

    @property
    def is_prepared(self) -> bool:
        """Whether `map` has written all fields, in files made to be read where they lie."""
        return all(_written_coding(field) is not None for field in self.fields.values())


def _written_coding(field: InputField) -> Coding | None:
    if field.parts:
        return field.parts.sources[0].coding
    return None


def written_coding(fields: Mapping[Name, InputField]) -> Coding | None:
    """Return which fields that `map` wrote are still category codes, or were computed from codes.

    Returns None if it wrote none of the fields. `store.coding` says why `mix` needs to know.
    """
    coding = None
    for name, field in fields.items():
        theirs = _written_coding(field)
        if theirs is None or field.parts is None:
            continue
        coding = coding or Coding({}, {})
        key = field.parts.field.key or str(name)
        if field.form.categories is not None:
            coding.kept[name] = field.form.categories
        for (made, source), lookup in theirs.lookups.items():
            if str(made) == key:
                coding.lookups[name, source] = lookup
    return coding


def inputs_of(channel: Channel, what: str, found: Sequence[Parts], began: int = 0) -> Inputs:
    """Give each rank a block of some fields to read. Their files were first seen at `began`."""
    loading = Loading(channel, began, *block(found[0].rows, channel.size, channel.rank))
    fields = {f.name: InputField(f.form, functools.partial(loading.pieces, f), f) for f in found}
    counts = block_counts(found[0].rows, channel.size)
    return Inputs(what, fields, counts, written_coding(fields), current.get())


def progress_bar(channel: Channel, text: str, total: int) -> "tqdm[Any]":
    """Return a bar that rank 0 shows on a terminal if the work takes a while."""
    hidden = channel.rank > 0 or not on_terminal()
    return tqdm(desc=text, total=total, unit=" rows", disable=hidden, delay=0.5, leave=False)


def block_counts(n: int, size: int) -> list[int]:
    """Return the lengths of balanced blocks."""
    return [stop - start for start, stop in (block(n, size, rank) for rank in range(size))]


def check_fields(fields: Any) -> None:
    """Refuse anything but a dict of one or more fields by name."""
    if not isinstance(fields, Mapping) or not all(isinstance(k, str | int) for k in fields):
        raise ArgumentTypeError(f"fields must be a dict by name, not {type(fields).__name__}.")
    if not fields:
        raise ArgumentError("A store needs at least one field.")


def common_info(
    channel: Channel, name: Name, of_ranks: list[tuple[FieldInfo | None, bool]]
) -> FieldInfo:
    """Return the form on which the ranks agree, given each one's and whether it has any values.

    A form that comes from empty rows only counts if no rank has values. Every rank must call it
    with the same list, since its errors are marked as raised by all ranks.
    """
    forms = [
        (rank, form) for rank, (form, has_values) in enumerate(of_ranks) if form and has_values
    ]
    if not forms:
        forms = [(rank, form) for rank, (form, _) in enumerate(of_ranks) if form][:1]
    if not forms:
        raise shared_by_all(DataError(f"field {name!r} is an empty list on every rank."))
    first, form = forms[0]
    where = channel.topology.name
    for rank, other in forms:
        if other != form:
            raise shared_by_all(
                MismatchError(
                    f"field {name!r} has rows of {form} on {where(first)}, but of {other} on "
                    f"{where(rank)}."
                )
            )
    return form
