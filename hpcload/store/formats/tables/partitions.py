"""Hive partitions: the columns that folders such as year=2024 stand for."""

import re
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpcload.extras import require
from hpcload.store import storage
from hpcload.store.formats.field import Field, as_text
from hpcload.store.formats.tables.arrow_values import arrow

_INT32 = re.compile(r"-?[0-9]{1,8}|[0-9]{9}")


class Partition(NamedTuple):
    """One file's value of such a column, and what the column is over all files."""

    text: str | None
    is_number: bool  # all values are integers, and no two texts are the same integer
    is_padded: bool  # some have leading zeros, as 01 has

    def scalar(self, field: Field | None = None) -> Any:
        """Return the value as an Arrow scalar. For a label, 01 stays the text "01"."""
        if self.text is None:
            return arrow().scalar(None)
        is_label = field is not None and (as_text(field) or (field.categories and self.is_padded))
        if self.is_number and not is_label:
            return arrow().scalar(int(self.text), arrow().int32())
        return arrow().scalar(self.text)


def _parse(steps: Sequence[str]) -> dict[str, str | None]:
    if not steps:
        return {}
    dataset = require("pyarrow.dataset", "parquet")
    keys = dict.fromkeys(urllib.parse.unquote(step.partition("=")[0]) for step in steps)
    # As text, since pyarrow would take 001 and 01 for one number.
    hive = dataset.HivePartitioning(arrow().schema([(key, arrow().string()) for key in keys]))
    return keys | dict(dataset.get_partition_keys(hive.parse("/".join(steps) + "/")))


def partitions_of(paths: Sequence[str], root: str) -> list[dict[str, Partition]]:
    """Return each file's values. Only folders below `root` count."""
    folders = [
        tuple(step for step in storage.name_below(root, path).split("/")[:-1] if "=" in step)
        for path in paths
    ]
    texts = {steps: _parse(steps) for steps in dict.fromkeys(folders)}
    found: dict[tuple[str, ...], dict[str, Partition]] = {steps: {} for steps in texts}
    for key in dict.fromkeys(key for each in texts.values() for key in each):
        given = (each.get(key) for each in texts.values())
        values = {text for text in given if text is not None}
        numbers = {int(text) for text in values if _INT32.fullmatch(text)}
        is_number = len(numbers) == len(values)
        is_padded = set(map(str, numbers)) != values
        for steps, each in texts.items():
            found[steps][key] = Partition(each.get(key), is_number, is_padded)
    return [found[steps] for steps in folders]
