"""Which members of JSON objects are columns, and which make fields when a file is opened whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hpcload.store.formats.source import Catalog
from hpcload.store.formats.tables import json_values
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.json_values import ValueSummary


class Member(NamedTuple):
    """A column: the keys that lead to it, its values, and its Arrow type unless it is JSON."""

    steps: tuple[str, ...]
    values: ValueSummary
    kind: Any


def members_of(root: ValueSummary) -> dict[str, Member]:
    """Return every column by its key, such as meta.n."""
    found: dict[str, Member] = {}
    level: list[tuple[tuple[str, ...], ValueSummary]] = [((k,), v) for k, v in root.members.items()]
    # Breadth first, so that a key named "a.b" wins over the member b of an object a.
    for steps, values in level:
        key = ".".join(steps).encode(errors="backslashreplace").decode()
        found.setdefault(key, Member(steps, values, values.arrow_type()))
        if values.types == {dict}:
            level += [((*steps, k), v) for k, v in values.members.items()]
    return found


def _is_one_frame(root: ValueSummary) -> bool:
    """Tell whether the file is one object that holds a whole table, as pandas' `to_json` writes."""
    if root.filled != 1 or not root.members:
        return False
    if list(root.members) in (["columns", "index", "data"], ["schema", "data"]):
        return True
    first, *others = root.members.values()
    numbered = len(first.members) > 1 and all(map(str.isdigit, first.members))
    return numbered and all(each.members.keys() == first.members.keys() for each in others)


def catalog_of(members: Mapping[str, Member], root: ValueSummary) -> Catalog:
    """Return the keys that make fields. An object is split into its members.

    It is also a field itself, as JSON text, if some of its members are in only some rows.
    """

    def is_optional(values: ValueSummary) -> bool:
        return values.counts.total() < root.filled and values.arrow_type() != arrow().float64()

    if _is_one_frame(root):
        why = 'the file is one table, as pandas saves it. Save it with orient="records"'
        return Catalog([], {next(iter(members)): why})
    keys: list[str] = []
    optional: list[str] = []
    left_out = {}
    for key, (_, values, _) in members.items():
        if not values.filled:
            left_out[key] = "it holds only nulls"
        elif values.types != {dict} or not values.members:
            if is_optional(values):
                optional.append(key)
            else:
                keys.append(key)
        elif values.filled == root.filled:
            varies = any(each.filled and is_optional(each) for each in values.members.values())
            if varies or values.crowded:
                keys.append(key)
    if root.crowded:
        left_out["..."] = f"over {json_values.MOST_OPTIONAL:,} keys are in only some rows"
    chosen = {*keys, *optional}
    return Catalog([key for key in members if key in chosen], left_out, frozenset(optional))
