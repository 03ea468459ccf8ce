"""What the values of a JSON member are, and the Arrow type that holds them unchanged."""

import collections
import contextlib
import itertools
import json
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_cells import SHOWN, matches, trimmed
from hpcload.store.schema import Indices

MOST_OPTIONAL = 1000  # keys that only some objects have. Past that, none of them is a column
_DEEPEST_MEMBER = 32  # below which objects are only read whole
EXACT = 2**53  # up to which float64 has every whole number

Place = tuple[str, int]  # a file, and the byte at which a chunk begins

_to_json = json.JSONEncoder(ensure_ascii=False).encode
_TYPES = {kind.__name__: kind for kind in (type(None), bool, int, float, str, list, dict)}


class ValueSummary:
    """A summary of the values of one member, whose size does not grow with their number."""

    __slots__ = (
        "counts",
        "crowded",
        "first",
        "high",
        "items",
        "lengths",
        "low",
        "members",
        "nans",
        "shown",
    )

    def __init__(self, values: list[Any], place: Place, depth: int = 0) -> None:
        self.counts = collections.Counter(map(type, values))
        self.first: dict[str, Place] = {}  # where there is "text", or a "wide" integer
        self.low = 0  # of the integers
        self.high = 0
        self.shown = 0  # texts that look like numbers or nulls, such as "12" and "NA"
        self.nans = 0  # pandas writes NaN for a null among texts
        self.lengths: set[int] = set()  # of the lists: the least and the greatest
        self.items: ValueSummary | None = None  # of the lists
        self.members: dict[str, ValueSummary] = {}  # of the objects
        self.crowded = False  # too many optional members, so only those of all objects are kept
        if int in self.counts:
            numbers = self._only(int, values)
            self.note_integers(min(numbers), max(numbers), place)
        if float in self.counts:
            self.nans = sum(map(math.isnan, self._only(float, values)))
        if str in self.counts:
            short = [text for text in self._only(str, values) if len(text) < 32 and text.isascii()]
            self.note_texts(arrow().array(short, arrow().string()), place)
        if list in self.counts:
            lists = self._only(list, values)
            self.lengths = {min(map(len, lists)), max(map(len, lists))}
            self.items = items_of(list(itertools.chain.from_iterable(lists)), place, depth + 1)
        if dict in self.counts and depth < _DEEPEST_MEMBER:
            self._gather(self._only(dict, values), place, depth + 1)

    def to_json(self) -> dict[str, Any]:
        """Return the summary as plain values, for `from_json`."""
        return {name: getattr(self, name) for name in self.__slots__} | {
            "counts": {kind.__name__: count for kind, count in self.counts.items()},
            "items": None if self.items is None else self.items.to_json(),
            "lengths": list(self.lengths),
            "members": {key: values.to_json() for key, values in self.members.items()},
        }

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> "ValueSummary":
        """Return the summary that `to_json` has described."""
        values = cls([], ("", 0))
        for name in cls.__slots__:
            setattr(values, name, kept[name])
        values.counts = collections.Counter({_TYPES[k]: n for k, n in kept["counts"].items()})
        values.first = {what: (path, at) for what, (path, at) in kept["first"].items()}
        if kept["items"] is not None:
            values.items = cls.from_json(kept["items"])
        values.lengths = set(kept["lengths"])
        values.members = {key: cls.from_json(each) for key, each in kept["members"].items()}
        return values

    def note_integers(self, low: int, high: int, place: Place) -> None:
        """Record the range of the integers."""
        self.low = low
        self.high = high
        if max(-low, high) > EXACT:
            self.first["wide"] = place

    def note_texts(self, short: Any, place: Place) -> None:
        """Record that there are texts. The `short` ones are tested for being numbers."""
        self.first["text"] = place
        if len(short):
            cells = trimmed(short.filter(arrow().compute.string_is_ascii(short)))
            self.shown = cells.null_count + matches(cells, SHOWN).true_count

    def _only(self, kind: type, values: list[Any]) -> list[Any]:
        if len(self.counts) == 1:
            return values
        return [value for value in values if type(value) is kind]

    def _gather(self, objects: list[dict[str, Any]], place: Place, depth: int) -> None:
        found = by_key(objects)
        for key in self._kept({key: len(values) for key, values in found.items()}):
            self.members[key] = ValueSummary(found[key], place, depth)

    def _kept(self, counts: dict[str, int]) -> list[str]:
        """Return the members to keep, given how many objects have each."""
        common = [key for key, count in counts.items() if count == self.counts[dict]]
        self.crowded |= len(counts) - len(common) > MOST_OPTIONAL
        if self.crowded:
            return common
        return list(counts)

    def join(self, more: "ValueSummary") -> None:
        """Add the summary of later values."""
        self.counts.update(more.counts)
        self.first = more.first | self.first
        self.low = min(self.low, more.low)
        self.high = max(self.high, more.high)
        self.shown += more.shown
        self.nans += more.nans
        if more.lengths:
            self.lengths = {min(self.lengths | more.lengths), max(self.lengths | more.lengths)}
        if self.items is None:
            self.items = more.items
        elif more.items is not None:
            self.items.join(more.items)
        for key, values in more.members.items():
            if self.members.setdefault(key, values) is not values:
                self.members[key].join(values)
        self.crowded |= more.crowded
        counts = {key: values.counts.total() for key, values in self.members.items()}
        self.members = {key: self.members[key] for key in self._kept(counts)}

    @property
    def types(self) -> set[type]:
        """The Python types of the values that are not null."""
        types = set(self.counts) - {type(None)}
        if types == {str, float} and self.nans == self.counts[float]:
            return {str}
        return types

    @property
    def filled(self) -> int:
        """How many values are not null."""
        return self.counts.total() - self.counts[type(None)]

    def arrow_type(self, inner: bool = False) -> Any:
        """Return the type of the column, or None if its rows are JSON text."""
        pa = arrow()
        types = self.types
        if not types:
            return pa.null()
        if types == {bool}:
            return pa.bool_()
        if types == {int} and self.low >= -(2**63) and self.high < 2**63:
            return pa.int64()
        if types == {int} and self.low >= 0 and self.high < 2**64:
            return pa.uint64()
        if types <= {int, float}:
            return pa.float64()
        if types == {str} and not inner:
            return pa.string()
        item = None
        if types == {list} and self.items is not None:
            item = self.items.arrow_type(inner=True)
        if item is None:
            return None
        if not inner:
            return pa.list_(item)
        if len(self.lengths) > 1 or 0 in self.lengths:
            return None
        return pa.list_(item, min(self.lengths))

    def rounded_at(self) -> Place | None:
        """Return where there is an integer that the column's floats may round."""
        if self.types == {list} and self.items is not None and self.arrow_type() is not None:
            return self.items.rounded_at()
        if self.arrow_type() == arrow().float64():
            return self.first.get("wide")
        return None

    def stray_text_at(self) -> Place | None:
        """Return where there is text, if this is a column of numbers."""
        numbers = self.counts[int] + self.counts[float]
        if self.types == {str}:
            return None
        mostly_numbers = 2 * (numbers + self.shown) > self.filled
        if numbers and mostly_numbers and self.types <= {int, float, str}:
            return self.first.get("text")
        return None


def by_key(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the values that each key has."""
    if set(map(len, objects)) == {len(objects[0])}:
        with contextlib.suppress(KeyError):  # faster, if all have the same keys
            return {key: list(map(operator.itemgetter(key), objects)) for key in objects[0]}
    found = collections.defaultdict(list)
    for each in objects:
        for key, value in each.items():
            found[key].append(value)
    return found


def items_of(values: list[Any], place: Place, depth: int) -> ValueSummary:
    """Summarise the items of lists, which are JSON text as soon as one is no number or list."""
    if depth >= _DEEPEST_MEMBER or not {str, dict}.isdisjoint(map(type, values)):
        return ValueSummary([{}], place, _DEEPEST_MEMBER)
    return ValueSummary(values, place, depth)


def is_wide(value: Any) -> bool:
    """Return whether a value is, or its lists hold, an integer that float64 may round."""
    if type(value) is list:
        return any(map(is_wide, value))
    return type(value) is int and abs(value) > EXACT


class Huge(str):
    """The digits of a number that float64 would make infinite."""

    __slots__ = ()


def float_or_huge(digits: str) -> float | Huge:
    """Parse a number that has a fraction or an exponent."""
    value = float(digits)
    if math.isinf(value):
        return Huge(digits)
    return value


def huge_in(value: Any) -> Huge | None:
    """Return the first such number that a value is or holds."""
    if type(value) is dict:
        return huge_in(list(value.values()))
    if type(value) is list:
        return next(filter(None, map(huge_in, value)), None)
    if type(value) is Huge:
        return value
    return None


def as_json(values: Sequence[Any]) -> Any:
    """Return each value's own JSON. Half a surrogate pair stays the escape that it was."""
    texts = [
        None if value is None else _to_json(value).encode(errors="backslashreplace")
        for value in values
    ]
    return arrow().array(texts, arrow().string())


def _floats(value: Any) -> Any:
    if type(value) is list:
        return list(map(_floats, value))
    if value is None:
        return None
    return float(value)


def as_array(values: Sequence[Any], kind: Any) -> Any:
    """Return values as the type that `ValueSummary.arrow_type` gave."""
    try:
        return arrow().array(values, kind, from_pandas=kind == arrow().string())  # NaN is no text
    except (arrow().ArrowInvalid, OverflowError):  # pyarrow refuses to round what dtype= allows
        return arrow().array(list(map(_floats, values)), kind)


def brackets(data: bytes) -> tuple[Indices, Indices]:
    """Return the places of the brackets outside strings, and the depth after each."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    text = np.frombuffer(data, np.uint8)
    folded = text | 0x20  # square brackets become curly ones
    places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
    places = places[np.flatnonzero(text == ord('"')).searchsorted(places) % 2 == 0]
    return places, np.cumsum(np.where(folded[places] == ord("{"), 1, -1))
