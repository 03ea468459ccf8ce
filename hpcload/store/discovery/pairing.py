"""Fields are paired by position. Warn where the names of their files speak against that."""

import functools
import itertools
import os
import re
import string
from collections.abc import Iterator, Mapping, Sequence

from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.samples.folder import SampleFolder
from hpcload.store.formats.source import File, listed


def _common(lists: Sequence[Sequence[str]]) -> int:
    """Return for how many items some lists begin alike."""
    alike = (len(set(items)) == 1 for items in zip(*lists, strict=False))
    return sum(itertools.takewhile(bool, alike))


def _labels(parts: Parts) -> dict[str, str]:
    """Return the paths of the parts by what tells them apart, such as the 3 of x-3.npy."""
    words = [re.split(r"(\d+|[/_.-])", part.path) for part in parts.sources]
    head, tail = _common(words), _common([each[::-1] for each in words])
    return {
        "".join(word.lstrip("0") for word in each[head : len(each) - tail]): "".join(each)
        for each in words
    }


def _odd_parts(fields: Sequence[Parts]) -> Iterator[str]:
    apart = [parts for parts in fields if len(parts.sources) > 1]
    labelled = [(parts.name, _labels(parts)) for parts in apart if len(apart) > 1]
    for (name, ours), (other, theirs) in itertools.combinations(labelled, 2):
        odd = [[a[k] for k in a if k not in b] for a, b in ((ours, theirs), (theirs, ours))]
        if all(odd) and len(odd[0]) < len(ours):
            yield (
                f"fields {name!r} and {other!r} have parts that the other lacks: "
                f"{listed(odd[0], 5)} and {listed(odd[1], 5)}. Rows are paired by position, "
                "so they may be of different samples."
            )


def _paths(folders: Sequence[SampleFolder]) -> Iterator[str]:
    return (path for folder in folders for path in folder.entries.paths(folder.path))


def _stems(folders: Sequence[SampleFolder]) -> list[str]:
    """Return what tells the files apart, such as the 7 of masks/007_mask.png."""
    text = re.sub(r"\.\w+(?=\0|$)|(?<!\d)0+(?=\d)", "", "\0".join(_paths(folders)))
    names, lengths = text.split("\0"), []
    for words in names, text[::-1].split("\0"):
        first, last = min(words), max(words)
        lengths.append(len(first[: _common([first, last])].rstrip(string.digits)))
    return [name[lengths[0] : len(name) - lengths[1]] for name in names]


def _is_listed(parts: Parts) -> bool:
    """Tell whether the user has named each file, and so chosen the order."""
    return len(parts.field.paths) == parts.rows


def _odd_files(fields: Mapping[Parts, Sequence[SampleFolder]]) -> Iterator[str]:
    stems = functools.cache(lambda parts: _stems(fields[parts]))
    for a, b in itertools.combinations(fields, 2):
        if (_is_listed(a) and _is_listed(b)) or stems(a) == stems(b):
            continue
        if not set(stems(a)).isdisjoint(stems(b)):  # else their names say nothing
            rows = zip(stems(a), stems(b), _paths(fields[a]), _paths(fields[b]), strict=True)
            _, _, ours, theirs = next(row for row in rows if row[0] != row[1])
            yield (
                f"fields {a.name!r} and {b.name!r} are paired by position, which puts {ours} with "
                f"{theirs}. List the files of both in one order, in Field([...])."
            )


def doubts(fields: Sequence[tuple[Parts, Sequence[File]]]) -> list[str]:
    """Return warnings about some fields with equal numbers of rows, each given with its files."""
    samples, rest = dict[Parts, list[SampleFolder]](), []
    apart: dict[tuple[str, ...], tuple[Parts, Sequence[File]]] = {}
    for field in fields:  # those from the same paths have the same order
        apart.setdefault(field[0].field.paths, field)
    for parts, files in apart.values():
        if len(folders := [file for file in files if isinstance(file, SampleFolder)]) == len(files):
            samples[parts] = folders
        else:
            rest.append(parts)
    found = [*_odd_parts(rest), *_odd_files(samples)]
    if samples and rest and not any(map(_is_listed, samples)):
        parts, folders = next(iter(samples.items()))
        names = [os.path.basename(path) for path in itertools.islice(_paths(folders), 4)]
        found.append(
            f"field {parts.name!r} has its files in order of name ({listed(names, 3)}), and they "
            f"are paired by position with the rows of {rest[0].name!r} ({rest[0].pattern}). List "
            "the files in the order of those rows, in Field([...])."
        )
    return found
