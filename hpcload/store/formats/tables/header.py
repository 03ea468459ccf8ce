"""What a table's schema says of its columns, worked out once for all fields."""

import collections
import json
from typing import Any

from hpcload.store.formats.tables.arrow_values import arrow

Column = tuple[str, ...]  # a column's name, and the members of structs below it


class Header:
    """`columns` has the place and the type of each key, and `counts` how often a name occurs."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.counts = collections.Counter(schema.names)
        self.columns: dict[str, tuple[Column, Any]] = {}
        level: list[tuple[Column, Any]] = [((f.name,), f.type) for f in schema]
        for place, kind in level:  # it grows, so that a name with a dot comes before a member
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
        labelled = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        return tuple(feature["names"]) if labelled else None
