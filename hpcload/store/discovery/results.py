"""Recognise the output folder of `store.map`, here called a *result*, when a store is opened.

A result is *whole* once its manifest has been written. `formats.manifest` shows its layout.

`files.py` and `folders.py` call this on every rank. They pass `result_parts` to the spread as a
task.
"""

import itertools
import os
from collections.abc import Iterable, Sequence

from hpcload.errors import DataError
from hpcload.store.formats import manifest, registry
from hpcload.store.formats.listing import Folder, is_sample
from hpcload.store.formats.source import File, Spread

_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")
_IN_SOURCE = "If the source's glob matches it, narrow that glob."


def _check_finished(folder: str) -> None:
    if manifest.is_begun(folder) and not manifest.is_whole(folder):
        raise DataError(
            f"{folder}: it is unfinished: map is writing it, or was stopped. Run that map again, "
            f"which goes on where it was. {_IN_SOURCE}"
        )


def result_parts(folder: str) -> list[File] | None:
    """Return the parts of a whole result, or None if the folder is something else."""
    _check_finished(folder)
    if not manifest.is_whole(folder):
        return None
    return registry.describe_result(folder)


def _was_written(folder: str) -> bool:
    return manifest.is_begun(folder) or manifest.is_whole(folder)


def without_results(tree: list[Folder], spread: Spread) -> list[Folder]:
    """Drop the results from a tree of folders, unless they are its only data. Collective."""
    paths = [folder.path for folder in tree[1:]]
    if not paths:
        return tree
    written = spread(_was_written, paths)
    results = tuple(f"{path}/" for path in itertools.compress(paths, written))
    rest = [folder for folder in tree if not f"{folder.path}/".startswith(results)]
    if not results or not any(map(_holds_data, rest)):
        return tree
    return [
        folder._replace(folders=[path for path in folder.folders if f"{path}/" not in results])
        for folder in rest
    ]


def _holds_data(folder: Folder) -> bool:
    if folder.zarr or len(folder.images.sizes):
        return True
    paths = folder.others.paths(folder.path)
    return any(
        registry.is_named_as_data(path) or is_sample(path) or path.endswith(_COMPRESSED_SUFFIXES)
        for path in paths
    )


def _is_result(folder: str) -> bool:
    _check_finished(folder)
    return manifest.is_whole(folder)


def check_not_within_result(pattern: str, paths: Iterable[str], spread: Spread) -> None:
    """Refuse files of an unfinished result, or those of a whole one that are not rows. Collective.

    Only the values of one field pass. Files of several fields would be concatenated as the rows of
    one, and a ragged field's offsets begin again in each part.
    """
    ours: Sequence[str] = [
        path
        for path in paths
        if path.endswith(".npy") and manifest.PART_FILE.fullmatch(os.path.basename(path))
    ]
    folders = sorted({os.path.dirname(os.path.dirname(path)) for path in ours})
    if not folders:
        return
    results = list(itertools.compress(folders, spread(_is_result, folders)))
    # Such as ("tokens", "offsets"), of tokens/offsets-00000.npy.
    kinds = {tuple(path.rpartition("-")[0].split("/")[-2:]) for path in ours}
    has_offsets = any(kind == "offsets" for _, kind in kinds)
    if results and (len(kinds) > 1 or has_offsets):
        raise DataError(
            f"{pattern}: it has files of {results[0]}, which map has written. Open that folder "
            f"itself, or a list or a glob of such folders. {_IN_SOURCE}"
        )
