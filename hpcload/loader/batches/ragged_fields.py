"""Which fields of the samples come as `Ragged` when they are collated."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcload.loader.transforms.chains import Chain
from hpcload.store.samples import is_record
from hpcload.store.schema import FieldInfo, Name


def _has_length(row: Any) -> bool:
    if isinstance(row, list):
        return not is_record(row)
    return getattr(row, "ndim", 0) > 0


class RaggedFields:
    """Decides which fields are collated as `Ragged`. Called on the threads that make batches.

    The user's `ragged=`, which is `stated`, comes first. Otherwise a decoded or cropped image is
    not ragged, and a store's ragged field is. Any other transformed field becomes ragged at the
    first batch whose rows differ in length, and stays so: `found` has those.
    """

    def __init__(
        self, schema: Mapping[Name, FieldInfo], chains: Sequence[Chain], stated: dict[Name, bool]
    ) -> None:
        self.stated = stated
        self._transformed = {chain.field for chain in chains}
        images = {chain.field for chain in chains if chain.makes_images}
        self._stored = {name for name, form in schema.items() if form.ragged} - images
        last_chain = {chain.field: chain for chain in chains}
        for name in images - {None}:
            if last_chain[name].ends_built_in:
                self._transformed.discard(name)
        self.found: set[Name] = set()

    def known(self) -> list[Name]:
        """Return the fields that are ragged whatever the samples hold."""
        stored = [name for name in self._stored if name not in self.stated]
        stated = [name for name, is_ragged in self.stated.items() if is_ragged]
        return sorted(stored + stated, key=str)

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
