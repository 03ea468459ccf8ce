"""Parse file names: which sample or part each stands for, and of which split.

These are pure functions of paths, mostly for `pairing.py` and `joining.py`. A name's *core* is what
is left without the prefix and the suffix that all the names share.
"""

import os
import re
import string
from collections.abc import Callable, Sequence

SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)(?:ing|id|idation)?(?![a-z])", re.I)
_EXTENSION = re.compile(r"\.[a-z]\w*(\.gz|\.zstd?)?$", re.I)
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
# What Spark, pyarrow and Hugging Face add to a part's number, and differs from export to export.
_WRITERS_MARKS = re.compile(r"-of-\d+|-tid-.*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-.*|[0-9a-f]{16,}")
_WORD = re.compile(r"\d+|[^\W\d_]+")


def stem(path: str) -> str:
    """Return a path without its extension."""
    return _EXTENSION.sub("", path)


def without_zeros(name: str) -> str:
    """Return a name in which no number has leading zeros."""
    return _LEADING_ZEROS.sub("", name)


def family(path: str) -> str:
    """Return what the names of one export's parts share, such as part- of part-3.csv."""
    name = os.path.basename(path).partition(".")[0]
    return re.sub(r"\d+", "0", _WRITERS_MARKS.sub("", name))


def _shared_length(names: list[str]) -> int:
    """Return the length of the names' common prefix, without any digits at its end."""
    return len(os.path.commonprefix(names).rstrip(string.digits))  # noqa: RUF071 - by character


def _trimmed(names: list[str]) -> list[str]:
    """Cut off the names' common prefix and suffix."""
    head = _shared_length(names)
    tail = _shared_length([name[head:][::-1] for name in names])
    return [name[head : len(name) - tail] for name in names]


def cores(paths: Sequence[str]) -> list[str]:
    """Return what tells some paths apart, such as the 7 of masks/007_mask.png."""
    return _trimmed([without_zeros(stem(path)) for path in paths])


def _stems(paths: Sequence[str]) -> list[str]:
    return [stem(os.path.basename(path)) for path in paths]


def _base_cores(paths: Sequence[str]) -> list[str]:
    return cores([os.path.basename(path) for path in paths])


def _words(paths: Sequence[str]) -> list[str]:
    """Leave out the words that all have, wherever they stand, as in a/x-1 beside a/y-1."""
    names = [_WORD.findall(name.lower()) for name in cores(paths)]
    shared = set(names[0]).intersection(*names)
    shared = {word for word in shared if not word.isdecimal()}
    return [" ".join(word for word in name if word not in shared) for name in names]


def part_numbers(paths: Sequence[str]) -> list[str]:
    """Return what tells parts apart, without the marks of the program that wrote them."""
    plain = [
        os.path.join(folder, _WRITERS_MARKS.sub("", stem(name)))
        for folder, name in map(os.path.split, paths)
    ]
    return _words(plain)


# The ways in which two fields' files may have the same names, from the strictest on.
KEYS: tuple[Callable[[Sequence[str]], list[str]], ...] = (
    cores,
    _stems,
    _base_cores,
    _words,
    part_numbers,
)


def first_numbers(paths: Sequence[str]) -> list[str]:
    """Return the first number that tells the files apart, such as the 7 of 7_cat.png."""
    return ["".join(re.findall(r"\d+", core)[:1]) for core in _base_cores(paths)]


def in_words_of(paths: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return names without the words that no other name has, such as a mask in only some."""
    known = {word for path in others for word in _name_words(path)}
    return [
        " ".join(word for word in _name_words(path) if word in known or word.isdecimal())
        for path in paths
    ]


def _name_words(path: str) -> list[str]:
    return _WORD.findall(without_zeros(stem(os.path.basename(path))).lower())


def numbers(keys: Sequence[str]) -> list[int] | None:
    """Return some keys as numbers, if they all are."""
    if all(key.isdecimal() for key in keys):
        return [int(key) for key in keys]
    return None


def counts_up(values: Sequence[int]) -> bool:
    """Tell whether each number is one more than the one before."""
    return list(values) == list(range(values[0], values[0] + len(values)))
