"""Which fields of the samples come as `Ragged` when they are collated."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcload.loader.transforms.chains import Chain
from hpcload.store.samples import is_record
from hpcload.store.schema import FieldInfo, Name


def _has_length(row: Any) -> bool:
    return not is_record(row) if isinstance(row, list) else getattr(row, "ndim", 0) > 0


class RaggedFields:
    """A field is as `stated`. Otherwise an image is not ragged, and a store's ragged field is.

    Any other result of a transform is, from the first batch on in which its lengths differ.
    """

    def __init__(
        self, schema: Mapping[Name, FieldInfo], chains: Sequence[Chain], stated: dict[Name, bool]
    ) -> None:
        self.stated, self._transformed = stated, {chain.field for chain in chains}
        images = {chain.field for chain in chains if chain.makes_images}
        self._stored = {name for name, form in schema.items() if form.ragged} - images
        last = {chain.field: chain for chain in chains}
        self._transformed -= {k for k in images - {None} if last[k].ends_built_in}
        self.found: set[Name] = set()

    def known(self) -> list[Name]:
        """Return the fields that are ragged whatever the samples hold."""
        stored = [name for name in self._stored if name not in self.stated]
        return sorted([*stored, *(name for name, value in self.stated.items() if value)], key=str)

    def __call__(self, record: Any, name: Name, rows: Sequence[Any]) -> bool:
        """Tell whether the `rows` of a field, in samples like `record`, are ragged."""
        if name in self.stated:
            return self.stated[name]
        if name in self._stored and isinstance(record, Mapping):
            return np.ndim(rows[0]) > 0
        if self._transformed.isdisjoint((name, None)) or not all(map(_has_length, rows)):
            return False
        if any(len(row) != len(rows[0]) for row in rows):
            self.found.add(name)
        return name in self.found
