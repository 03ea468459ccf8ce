"""Refuse files that are not one whole export: stale or absent shards, splits, logged tables.

`files.py` and `folders.py` call these checks for each glob or folder, on every rank. A *logged*
table is one such as Delta or Iceberg, whose transaction log says which files count.
"""

import collections
import glob
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.discovery.names import SPLIT
from hpcload.store.formats.source import Spread, listed

_SHARD = re.compile(r"(.*?)(?<!\d)(\d+)[-_]of[-_](\d+)(?:-[0-9a-f]{8,})?([^/]*)")
_SPLIT_SAMPLE = re.compile(rf"/{SPLIT.pattern}[-_. ]?\d+\.\w+$", re.I)
_LIST_THEM = "To read just these files, list them in Field([...])."
# A folder with one of these keeps files that are no longer, or not yet, part of its table.
_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "metadata/*.metadata.json": "an Iceberg table",
    "snapshot/snapshot-[0-9]*": "a Paimon table",
    "_spark_metadata": "the output of a Spark stream",
}


def _log_in(folder: str) -> str | None:
    for mark in _LOGS:
        if storage.visible_matches(os.path.join(glob.escape(folder), mark)):
            return mark
    return None


def check_not_logged(paths: Iterable[str], spread: Spread) -> None:
    """Refuse files of a table whose log, and not its folder, says what it holds. Collective."""
    inner = {os.path.dirname(path) for path in paths if path.endswith(".parquet")}
    folders = sorted(inner | {above for each in inner for above in storage.folders_above(each)})
    if not folders:
        return
    for folder, mark in zip(folders, spread(_log_in, folders), strict=True):
        if mark is not None:
            raise DataError(
                f"{folder}: it is {_LOGS[mark]}, since it has {mark}, so its files may hold rows "
                "that were deleted or replaced. Export it as plain Parquet. If no rows are deleted "
                "within files, you can instead list its current files in Field([...])."
            )


def _absent_shards(paths: Sequence[str], total: int, first: int) -> list[str]:
    """Return the names that an export's other shards would have, as patterns."""
    found = [shard for shard in map(_SHARD.fullmatch, map(os.path.basename, paths)) if shard]
    numbers = {int(shard[2]) for shard in found}
    model = found[0]
    return [
        f"{glob.escape(model[1])}{number:0{len(model[2])}}?of?{model[3]}*"
        for number in range(first, first + min(total, len(paths) + 100))
        if number not in numbers
    ]


def check_shards(pattern: str, paths: Iterable[str], spread: Spread) -> None:
    """Refuse names like train-00001-of-00003 that are of two exports, or lack some. Collective."""
    exports = collections.defaultdict(list)
    anywhere = collections.defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if "of" not in name:  # much faster than the pattern
            continue
        shard = _SHARD.fullmatch(name)
        if shard:
            exports[folder, shard[1], shard[4]].append((int(shard[3]), int(shard[2]), path))
            anywhere[shard[1], shard[3].lstrip("0"), shard[4]].append(int(shard[2]))
    for (folder, prefix, suffix), shards in exports.items():
        shards.sort()
        total, lowest, _ = shards[0]
        for one, other in itertools.pairwise(shards):
            if one[0] != other[0] or one[1] == other[1]:
                raise DataError(
                    f"{pattern}: it has shards of two exports, such as {one[2]} and {other[2]}. "
                    "Remove the stale ones, or give a glob of one export."
                )
        others = anywhere[prefix, str(total), suffix]  # an export may be spread over folders
        if len(shards) >= total or len(others) == len(set(others)) == total:
            continue
        first = int(lowest > 0 and shards[-1][1] == total)
        absent = _absent_shards([path for _, _, path in shards], total, first)
        beside = [os.path.join(glob.escape(folder), name) for name in absent[:2]]
        # If the shards are there and the glob leaves them out, the user has chosen so.
        if glob.has_magic(pattern) and any(spread(storage.visible_matches, beside)):
            continue
        raise DataError(
            f"{pattern}: it has only {len(shards):,} of the {total:,} shards that the name of "
            f"{shards[0][2]} promises. Fetch the others. {_LIST_THEM}"
        )


def check_splits(pattern: str, names: Iterable[str], classes: bool) -> None:
    """Refuse training data beside test data. The `names` are paths below a common folder.

    Folders that may be `classes`, such as train and test_tube, must be named alike to count.
    """
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        for step in name.lower().split("/"):
            split = SPLIT.search(step)
            if split is None:
                continue
            rest = re.sub(r"[\W\d_]", "", SPLIT.sub("", step))
            found[rest].setdefault(split[1], name)
            if not classes:
                found["any name"].setdefault(split[1], name)
    for rest, splits in found.items():
        examples = list(dict.fromkeys(splits.values()))
        is_certain = "train" in splits or ("test" in splits and rest != "any name")
        if is_certain and len(examples) > 1:
            raise DataError(
                f"{pattern}: it holds several splits, such as {listed(examples)}. Name the folder "
                "of one, or a glob of its files. To read them as one, list a path or a glob for "
                "each in Field([...])."
            )


def check_sample_names(pattern: str, paths: Iterable[str]) -> None:
    """Refuse samples such as train_1.jpg beside test_1.jpg.

    Below the folder of a split they pass, since a set that is split anew keeps its names.
    """
    if any(SPLIT.search(step) for step in PurePath(pattern).parts[-2:]):
        return
    found = filter(None, map(_SPLIT_SAMPLE.search, paths))
    check_splits(pattern, {each[1].lower(): each[0][1:] for each in found}.values(), classes=True)
