"""Open a file for pyarrow, wherever it lies."""

import os
from typing import Any

from hpcload.store import storage
from hpcload.store.formats.tables.arrow_values import arrow


def open_for_arrow(path: str) -> Any:
    """Return a pyarrow file that reads just what it is asked for."""
    if storage.is_supplied(path):
        return arrow().PythonFile(storage.open_ranges(path), "r")
    return arrow().OSFile(os.fsencode(storage.local_path(path)))
