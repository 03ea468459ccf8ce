"""Which members of JSON objects are columns, and which make fields when a file is opened whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hpcload.store.formats.source import Catalog
from hpcload.store.formats.tables import json_values
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.json_values import Values


class Member(NamedTuple):
    """A column: the keys that lead to it, its values, and its Arrow type unless it is JSON."""

    steps: tuple[str, ...]
    values: Values
    kind: Any


def members_of(root: Values) -> dict[str, Member]:
    """Return every column by its key, such as meta.n."""
    found: dict[str, Member] = {}
    level: list[tuple[tuple[str, ...], Values]] = [((k,), v) for k, v in root.members.items()]
    for steps, values in level:  # it grows, so that a name with a dot comes before a member
        key = ".".join(steps).encode(errors="backslashreplace").decode()
        found.setdefault(key, Member(steps, values, values.arrow_type()))
        if values.types == {dict}:
            level += [((*steps, k), v) for k, v in values.members.items()]
    return found


def _is_one_frame(root: Values) -> bool:
    """Return whether the only object holds the columns of a table, and is no row of one."""
    if root.filled != 1 or not root.members:
        return False
    if list(root.members) in (["columns", "index", "data"], ["schema", "data"]):
        return True
    first, *others = root.members.values()
    numbered = len(first.members) > 1 and all(map(str.isdigit, first.members))
    return numbered and all(each.members.keys() == first.members.keys() for each in others)


def catalog_of(members: Mapping[str, Member], root: Values) -> Catalog:
    """An object gives its members. It is a field itself if they do not hold all that it has."""

    def is_optional(values: Values) -> bool:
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
            (optional if is_optional(values) else keys).append(key)
        elif values.filled == root.filled:
            varies = any(each.filled and is_optional(each) for each in values.members.values())
            if varies or values.crowded:
                keys.append(key)
    if root.crowded:
        left_out["..."] = f"over {json_values.MOST_OPTIONAL:,} keys are in only some rows"
    chosen = {*keys, *optional}
    return Catalog([key for key in members if key in chosen], left_out, frozenset(optional))
