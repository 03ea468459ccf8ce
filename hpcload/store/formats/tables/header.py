"""What a table's schema says of its columns, worked out once for all fields."""

import collections
import json
from typing import Any

from hpcload.store.formats.tables.arrow_values import arrow

Column = tuple[str, ...]  # a column's name, and the members of structs below it


class Header:
    """`columns` has each key's path and Arrow type, and `counts` how often a name occurs."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.counts = collections.Counter(schema.names)
        self.columns: dict[str, tuple[Column, Any]] = {}
        level: list[tuple[Column, Any]] = [((f.name,), f.type) for f in schema]
        # Breadth first, so that a column named "a.b" wins over the member b of a struct a.
        for place, kind in level:
            self.columns.setdefault(".".join(place), (place, kind))
            if arrow().types.is_struct(kind):
                level += [((*place, member.name), member.type) for member in kind]
        self._described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))

    def class_names(self, column: Column) -> tuple[str, ...] | None:
        """Return the names of a ClassLabel of Hugging Face's."""
        feature = self._described
        for step in ("info", "features", *column):
            feature = feature.get(step) if isinstance(feature, dict) else None
        while isinstance(feature, dict) and "feature" in feature:  # a list of labels
            feature = feature["feature"]
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            return tuple(feature["names"])
        return None
