"""Find the chunks of text files and survey them. The ranks share the work."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcload.store import progress, storage
from hpcload.store.formats.source import Spread, blame
from hpcload.store.formats.tables import lines
from hpcload.store.formats.tables.lines import Block, Lines, Survey
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

_TASK = 16  # chunks that a rank takes at a time


def _tasks(file: Lines, count: int) -> Iterator[tuple[Lines, range]]:
    """Divide a file's blocks or chunks into tasks. A file that cannot be split is one task."""
    step = max(count, 1)
    if file.seekable and count != lines.ALL_BLOCKS:
        step = _TASK
    return ((file, range(first, min(first + step, count))) for first in range(0, count, step))


def _expect(file: Lines, start: int, stop: int) -> None:
    """Prefetch exactly a task's bytes, since read-ahead would run on into another task's."""
    if file.seekable and storage.is_supplied(file.path):
        version = storage.version_of(file.path, file.stamp)
        storage.expect([storage.Extent(version, start, min(stop, version.size))])


def _blocks(task: tuple[Lines, range]) -> list[Block]:
    file, numbers = task

    def find() -> list[Block]:
        if len(numbers) <= _TASK:
            start = file.start + max(numbers.start - 1, 0) * lines.CHUNK_BYTES
            _expect(file, start, file.start + numbers.stop * lines.CHUNK_BYTES)
        found = []
        for block in file.blocks(numbers):
            found.append(block)
            progress.beat()
        return found

    def load(data: bytes) -> list[Block]:
        return [Block(tuple(cuts), tuple(ends), filled) for cuts, ends, filled in json.loads(data)]

    with blame(file.path):
        what = f"blocks 1 {numbers} {lines.CHUNK_BYTES}"
        return storage.kept_index(what, file.path, file.stamp, find, (_dump, load))


def _surveys(task: tuple[Lines, range]) -> list[Survey]:
    file, numbers = task

    def find() -> list[Survey]:
        _expect(file, int(file.places[numbers.start]), int(file.places[numbers.stop]))
        with file.open() as reader:
            return [file.survey(reader.text(k), int(file.places[k])) for k in numbers]

    def dump(surveys: list[Survey]) -> bytes:
        return _dump(
            [each._replace(columns=file.columns_to_json(each.columns)) for each in surveys]
        )

    def load(data: bytes) -> list[Survey]:
        kept = map(Survey._make, json.loads(data))
        return [each._replace(columns=file.columns_from_json(each.columns)) for each in kept]

    with blame(file.path):
        what = f"surveys 1 {numbers} {lines.CHUNK_BYTES}"
        return storage.kept_index(what, file.path, file.stamp, find, (dump, load))


def _dump(found: Sequence[Any]) -> bytes:
    return json.dumps(found, default=np.generic.item).encode()


def _by_file(work: Any, counts: dict[Lines, int], spread: Spread) -> dict[Lines, list[Any]]:
    tasks = [task for file, count in counts.items() for task in _tasks(file, count)]
    found: dict[Lines, list[Any]] = {file: [] for file in counts}
    for (file, _), results in zip(tasks, spread(work, tasks), strict=True):
        found[file] += results
    return found


def _places(file: Lines, blocks: Sequence[Block]) -> Indices:
    """Return the bounds of the chunks in bytes. Empty lines at the end belong to none."""
    end = max([file.start, *(block.filled for block in blocks)])
    places = [file.start, end]
    quoted = False
    for block in blocks[:-1]:
        places.append(min(block.cuts[quoted] or file.start, end))
        quoted = block.ends_quoted[quoted]
    bounds = np.unique(places)
    too_long = bounds[:-1][np.diff(bounds) > lines.LONGEST_ROW + 2 * lines.CHUNK_BYTES]
    if len(too_long):
        raise file.too_long(int(too_long[0]))
    return bounds


def index(files: Sequence[Lines], spread: Spread) -> None:
    """Find the chunks of some files of one format, and the columns' types. Collective."""
    counts = {}
    for file in files:
        counts[file] = lines.ALL_BLOCKS
        if file.seekable and file.has_lines:
            counts[file] = (file.stamp.size - file.start) // lines.CHUNK_BYTES + 1
    for file, blocks in _by_file(_blocks, counts, spread).items():
        with blame(file.path):
            file.places = _places(file, blocks)
    surveys = _by_file(_surveys, {file: len(file.places) - 1 for file in files}, spread)
    for file in files:
        file.bounds = offsets_of([survey.rows for survey in surveys[file]])
    with blame(files[0].path):
        files[0].settle(files, [surveys[file] for file in files])
