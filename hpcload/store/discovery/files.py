"""Tell which files a field's paths, globs and folders mean.

`Finder` calls `find_files` once for each set of paths, on every rank, and `indexed` before it
describes their fields.
"""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.discovery.exports import (
    check_not_logged,
    check_sample_names,
    check_shards,
    check_splits,
)
from hpcload.store.discovery.folders import folder_files
from hpcload.store.discovery.results import check_not_within_result
from hpcload.store.formats import registry
from hpcload.store.formats.listing import Expansion, expand, is_image, is_sample
from hpcload.store.formats.samples.folder import SampleFolder, sample_list
from hpcload.store.formats.series import chain, make_all, models, paths_of
from hpcload.store.formats.source import File, Spread


class Matches(NamedTuple):
    """A field's paths, and whether it has `raw=`. Fields with the same share their files."""

    patterns: Sequence[str]
    raw: bool


class Found(NamedTuple):
    """The parts of a field, in order. They are `listed` if the user has named each one."""

    files: Sequence[File]
    listed: bool
    root: str | None = None  # their common folder, while they are yet to be indexed


def _sample_key(paths: Sequence[str], spread: Spread) -> str | None:
    """Return the key of the files' bytes, if each file is one sample."""
    if all(map(is_image, paths)):
        return "image"
    if len(paths) < 2 or not all(is_image(path) or is_sample(path) for path in paths):
        return None
    [has_no_format] = spread(lambda path: registry.describe(path, must=False) is None, paths[:1])
    if has_no_format:
        return "bytes"
    return None  # such as JSON Lines in .txt files


def _split_names(root: str, files: Sequence[File]) -> Iterable[str]:
    """Return the paths below `root` that could tell a split."""
    skipped = len(os.path.join(root, ""))
    if files and files[0].keyed:
        return [registry.location(file)[skipped:] for file in files]
    # Their own names may tell their fields, so the finder looks at those.
    return dict.fromkeys(path[skipped:].rpartition("/")[0] for path in paths_of(files))


def _check_glob(pattern: str, expansion: Expansion, samples: bool, spread: Spread) -> None:
    skipped = len(os.path.join(expansion.root, ""))
    if samples:
        folders = dict.fromkeys(os.path.dirname(path[skipped:]) for path in expansion.paths)
        check_splits(pattern, folders, classes=True)
        if len(folders) == 1:
            check_sample_names(pattern, expansion.paths)
        return
    check_not_logged(expansion.paths, spread)
    check_shards(pattern, expansion.paths, spread)
    check_splits(pattern, (path[skipped:] for path in expansion.paths), classes=False)


def _described(expanded: Sequence[Expansion], raw: bool, spread: Spread) -> Sequence[File]:
    """Return a `File` for each path, and for each data file in a folder, in order."""
    folders = {path for each in expanded for path in each.folders}
    paths = [path for each in expanded for path in each.paths]
    indices = {path[:-4] + ".idx" for path in paths if path.endswith(".bin")}
    plain = [path for path in paths if path not in folders] if folders else []
    runs: list[Sequence[File]] = []
    for is_folder, run in itertools.groupby(paths, folders.__contains__):
        if not is_folder:
            describe = registry.describe_raw if raw else registry.describe
            runs.append(make_all(describe, [path for path in run if path not in indices], spread))
            continue
        for folder in run:
            if any(path.startswith(f"{folder}/") for path in plain):  # as `**` matches
                continue
            files = folder_files(folder, raw, spread)
            classes = any(isinstance(file, SampleFolder) for file in files[:1])
            check_splits(folder, _split_names(folder, files), classes)
            if len(files) == 1 and isinstance(files[0], SampleFolder):
                check_sample_names(folder, files[0].paths())
            runs.append(files)
    return chain(runs)


def find_files(matches: Matches, spread: Spread) -> Found:
    """Describe the parts that some paths, globs and folders mean, in order. Collective."""
    expanded = spread(expand, matches.patterns)
    for pattern, expansion in zip(matches.patterns, expanded, strict=True):
        if not expansion.paths:
            advice = ""
            if re.search(r"\{.*(,|\.\.).*\}", pattern):
                advice = " Braces are not expanded: write a glob, or a list in Field([...])."
            raise DataError(f"{pattern}: no such file.{advice}")
    root = storage.common_folder(each.root for each in expanded)
    paths = [path for each in expanded for path in each.paths]
    has_folders = any(each.folders for each in expanded)
    listed = not has_folders and not any(each.globbed for each in expanded)
    key = None
    if not has_folders and not matches.raw:
        key = _sample_key(paths, spread)
    for pattern, expansion in zip(matches.patterns, expanded, strict=True):
        check_not_within_result(pattern, expansion.paths, spread)
        if expansion.globbed:
            _check_glob(pattern, expansion, key is not None, spread)
    if key is not None:
        return Found([sample_list(root, paths, key, spread)], listed)
    files = _described(expanded, matches.raw, spread)
    if not files:
        raise DataError(f"{matches.patterns[0]}: it holds no data files.")
    return Found(files, listed, root)


def indexed(found: Found, spread: Spread) -> Found:
    """Return files that are ready to be read. Collective."""
    if found.root is not None:
        registry.index(models(found.files), found.root, spread)
    return found._replace(root=None)
