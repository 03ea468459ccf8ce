"""Recognise a folder that `map` has written, and refuse what is only some of one."""

import os
from collections.abc import Iterable, Sequence

from hpcload.errors import DataError
from hpcload.store.formats import manifest, registry
from hpcload.store.formats.source import File, Spread

_IN_SOURCE = "If it lies within its source's folder, move it out, or name the source by a glob."


def _check_finished(folder: str) -> None:
    if manifest.is_begun(folder) and not manifest.is_whole(folder):
        raise DataError(
            f"{folder}: it is unfinished: map is writing it, or was stopped. Run that map again, "
            f"which goes on where it was. {_IN_SOURCE}"
        )


def result_parts(folder: str) -> list[File] | None:
    """Return the parts of a whole result, or None if the folder is something else."""
    _check_finished(folder)
    return registry.describe_result(folder) if manifest.is_whole(folder) else None


def _is_result(folder: str) -> bool:
    _check_finished(folder)
    return manifest.is_whole(folder)


def check_not_within_result(pattern: str, paths: Iterable[str], spread: Spread) -> None:
    """Refuse files of an unfinished result, and offsets that would pass for rows. Collective."""
    ours: Sequence[str] = [
        path
        for path in paths
        if path.endswith(".npy") and manifest.PART_FILE.fullmatch(os.path.basename(path))
    ]
    folders = sorted({os.path.dirname(os.path.dirname(path)) for path in ours})
    if not folders:
        return
    results = [each for each, it in zip(folders, spread(_is_result, folders), strict=True) if it]
    kinds = {tuple(path.rpartition("-")[0].split("/")[-2:]) for path in ours}
    if results and len(kinds) > 1:
        raise DataError(
            f"{pattern}: it has files of {results[0]}, which map has written. Open that folder "
            f"itself, or a list or a glob of such folders. {_IN_SOURCE}"
        )
