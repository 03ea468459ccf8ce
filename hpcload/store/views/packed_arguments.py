"""The arguments of `Store.packed`: which fields, and what their padding and separators hold."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import ArgumentError, choice, integer
from hpcload.store.ragged import holds
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Name
from hpcload.store.views.subset import Subset

NUMBERING = "positions", "segments"
_LONGEST = 1 << 24  # tokens a row


class PackedField(NamedTuple):
    """A field to pack. One that is `repeated` has one value a document, and no separator."""

    name: Name
    separator: Any
    pad: Any
    repeated: bool = False
    reserves_pad: bool = False  # the pad is our choice, so no document may hold it


class Packing(NamedTuple):
    """Checked arguments. The first of `fields` is the tokens."""

    fields: tuple[PackedField, ...]
    length: int
    method: str
    overlap: int

    @property
    def tokens(self) -> PackedField:
        """The field whose lengths make the plan."""
        return self.fields[0]

    @property
    def is_separated(self) -> bool:
        """Whether a separator follows each document."""
        return self.tokens.separator is not None

    def key(self) -> str:
        """Return the arguments as text for the fingerprint. Loader states depend on it."""
        tokens = self.tokens
        key = (tokens.name, self.length, self.method, self.overlap, tokens.separator, tokens.pad)
        others = sorted(repr((each.name, each.separator, each.pad)) for each in self.fields[1:])
        return repr(key) + "".join(others)


def is_scalar(info: FieldInfo) -> bool:
    """Tell whether a row is one number: a document's value, or a token of a flat array."""
    return not info.ragged and not info.shape


def checked_packing(
    parent: Rows, names: Any, length: int, method: str, overlap: int, separator: Any, pad: Any
) -> Packing:
    """Return the arguments as plain values, or refuse them."""
    parent.check_unmixed()
    schema = _chosen_fields(parent.schema, names)
    length = integer("length", length, 1, _LONGEST)
    method = choice("method", method, ("best-fit", "concat"))
    overlap = integer("overlap", overlap, 0, length - 1)
    if overlap and method != "concat":
        raise ArgumentError(f'overlap={overlap} is for method="concat", not "{method}".')
    per_token = [name for name, info in schema.items() if not is_scalar(info)]
    if not per_token:
        per_token = list(schema)
        _check_flat(parent, per_token[0], method, separator)
    # The first field that is neither labels nor a mask, or else the first of all.
    tokens = min(per_token, key=lambda name: _is_label(name) or _is_mask(name, schema[name]))
    separators = _separators(schema, per_token, separator)
    if not isinstance(pad, Mapping):
        pad = {tokens: pad}
    pads = _values_by_name("pad", schema, pad)
    fields = []
    for name in sorted(schema, key=lambda name: name != tokens):
        info = schema[name]
        repeated = name not in per_token
        if name in pads:
            fields.append(PackedField(name, separators.get(name), pads[name], repeated))
        elif repeated:
            default = _no_document(name, info)
            fields.append(PackedField(name, None, default, repeated=True, reserves_pad=True))
        elif name == tokens or _is_mask(name, info):
            fields.append(PackedField(name, separators.get(name), info.dtype.type(0).item()))
        else:
            raise ArgumentError(
                f"{name!r} needs a pad of its own, since a loss could take a default for a target. "
                f"Give pad={{{name!r}: -100}} for labels, or pad={{{name!r}: 0}} for weights."
            )
    return Packing(tuple(fields), length, method, overlap)


def _chosen_fields(schema: Mapping[Name, FieldInfo], names: Any) -> dict[Name, FieldInfo]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    chosen = [choice("The field to pack", name, schema) for name in listed]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ArgumentError(f"packed takes one or more fields, each once, not {names!r}.")
    for name in chosen:
        if name in NUMBERING:
            raise ArgumentError(f"packed adds the field {name!r}. Give yours another name.")
        if schema[name].dtype.kind not in "biuf":
            raise ArgumentError(f"Packed fields hold numbers, but {name!r} is {schema[name]}.")
    return {name: schema[name] for name in chosen}


def _check_flat(parent: Rows, name: Name, method: str, separator: Any) -> None:
    if method != "concat" or separator is not None:
        raise ArgumentError(
            f'{name!r} has one token a row and no documents, so it takes method="concat" and '
            "no separator. Field(offsets=) cuts a flat file into documents."
        )
    if isinstance(parent, Subset) and parent.shuffled:
        raise ArgumentError(
            f"{name!r} has one token a row, so a random split has shuffled the tokens. Pack "
            "and then split, or take stretches with subset(slice(start, stop))."
        )


def _is_label(name: Name) -> bool:
    return str(name).lower().endswith(("label", "labels", "label_ids", "target", "targets"))


def _is_mask(name: Name, info: FieldInfo) -> bool:
    if _is_label(name):
        return False
    return info.dtype.kind == "b" or str(name).lower().endswith(("mask", "masks"))


def _separators(
    schema: Mapping[Name, FieldInfo], per_token: list[Name], separator: Any
) -> dict[Name, Any]:
    if separator is None:
        return {}
    given = separator if isinstance(separator, Mapping) else {per_token[0]: separator}
    separators = _values_by_name("separator", schema, given)
    for name in separators:
        if name not in per_token:
            raise ArgumentError(
                f"{name!r} has one value a document, which it holds at the separator too. Leave it "
                "out of separator=."
            )
    if 0 < len(separators) < len(per_token):
        raise ArgumentError(
            f"A separator takes a place in each of {per_token}, so separator= must be a dict with "
            f"a value for each, not {separator!r}. For labels, give the token to learn it, or -100."
        )
    return separators


def _values_by_name(
    what: str, schema: Mapping[Name, FieldInfo], given: Mapping[Name, Any]
) -> dict[Name, Any]:
    values = {}
    for name, value in given.items():
        dtype = schema[choice(f"A field in {what}=", name, schema)].dtype
        if not _fits(dtype, value):
            raise ArgumentError(
                f"The {what} of {name!r} must be a number that {dtype} holds, not {value!r}. "
                "Field(dtype=) or map gives a field a wider dtype."
            )
        values[name] = dtype.type(value).item()
    return values


def _fits(dtype: np.dtype[Any], value: Any) -> bool:
    if not isinstance(value, numbers.Real | np.bool_):
        return False
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(dtype.type(value))) == math.isfinite(value)
    try:
        return holds(dtype, value)
    except OverflowError:  # of an int beyond 64 bits
        return False


def _no_document(name: Name, info: FieldInfo) -> Any:
    """Return what padding holds in a field with one value a document."""
    if info.dtype.kind == "i":
        return -1
    if info.dtype.kind == "f":
        return math.nan
    if info.dtype.kind == "u" and info.categories is None:
        return int(np.iinfo(info.dtype).max)
    raise ArgumentError(
        f"{name!r} is {info.dtype}, and has no spare value to tell padding from a document. Give "
        f"it a signed dtype, or choose one with pad={{{name!r}: ...}}."
    )
