"""Number the classes of validation or test data as those of the training data beside it.

A *twin* of data/val is the path that differs from it only by its split, such as data/train.

`Finder` calls this for a field whose classes were found in its data or its folders' names.
`training_twins` runs as a task of the spread.
"""

import glob
import itertools
import re
from collections.abc import Sequence

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.discovery.names import SPLIT
from hpcload.store.formats.source import listed

_LEVELS = 3  # of a path's last steps, in which the name of a split may stand
_BUCKET_STEPS = 3  # in s3://bucket
_TRAIN = "[Tt][Rr][Aa][Ii][Nn]*"


def _is_held_out(step: str) -> bool:
    splits = {split.lower() for split in SPLIT.findall(step)}
    return bool(splits) and "train" not in splits


def _shape(path: str) -> str:
    """Return a path without the names of splits, numbers and hashes: what twins have in common."""
    return re.sub(r"[0-9a-f]{16,}|\d", "", SPLIT.sub("", path))


def _twins(steps: list[str], places: Sequence[int], ours: str) -> list[str]:
    """Return the paths that say "train" at some places, and are otherwise like `ours`."""
    patterns = list(steps)
    for place in places:
        unnumbered = re.sub(r"[0-9a-f]{16,}|\d+", "*", steps[place])
        patterns[place] = re.sub(r"\*+", "*", SPLIT.sub(_TRAIN, unnumbered))
    return sorted(
        path for path in storage.visible_matches("/".join(patterns)) if _shape(path) == ours
    )


def _named_twins(steps: list[str], places: Sequence[int]) -> list[str]:
    """Find twins without listing a folder, by trying names. That fails if numbers may differ."""
    if any(re.search(r"\d", steps[place]) for place in places):
        return []
    for word in "train", "training", "Train":
        named = [SPLIT.sub(word, step) if k in places else step for k, step in enumerate(steps)]
        if storage.exists("/".join(named)):
            return ["/".join(named)]
    return []


def training_twins(pattern: str) -> list[str]:
    """Return the files or folders of the training data that lies beside another split's."""
    path = storage.absolute(pattern)
    is_literal = storage.exists(path)
    pattern = glob.escape(path) if is_literal else path
    steps = pattern.split("/")
    first = _BUCKET_STEPS if storage.is_url(pattern) else 0  # another bucket may be anybody's
    places = [k for k in reversed(range(first, len(steps))[-_LEVELS:]) if _is_held_out(steps[k])]
    if not places:
        return []
    ours = [path] if is_literal else storage.visible_matches(pattern)
    if not ours:
        return []
    for count in range(1, len(places) + 1):
        for some in itertools.combinations(places, count):
            twins = _twins(steps, some, _shape(min(ours)))
            if not twins and is_literal and storage.is_url(path):
                twins = _named_twins(path.split("/"), some)
            if twins:
                return twins
    return []


def one_numbering(ours: Sequence[str], theirs: tuple[str, ...], twin: str) -> tuple[str, ...]:
    """Return the classes by which to number ours, given those of the training data at `twin`."""
    extra = sorted(set(ours) - set(theirs))
    if not extra:
        return theirs
    # Classes that are all new, as in few-shot learning, or that come last, shift no other.
    if len(extra) == len(ours) or tuple(ours[: len(theirs)]) == theirs:
        return tuple(ours)
    raise DataError(
        f"it has the classes {listed(extra, 5)}, which {twin} lacks, so the two would be numbered "
        "differently. Give both one list, in Field(..., categories=[...])."
    )
