"""The output folder of a map: its lock, its checkpoints, and the manifest that completes it.

Until the manifest is there, a hidden folder holds the lock, the recipe and a mark for each stretch.

`FolderMap` makes a `ResultFolder` on every rank. Its methods only use the file system, and none is
collective.
"""

import contextlib
import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpcload.comm.claim import Claim
from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.coding import CodeWatch
from hpcload.store.formats import manifest
from hpcload.store.formats.manifest import Manifest, Recipe
from hpcload.store.formats.source import listed
from hpcload.store.mapping import durable
from hpcload.store.mapping.part import Mark, fill_gaps
from hpcload.store.schema import FieldInfo, Name

_COPIES = ".same-sources"  # the origins of copies of the source, whose rows have been compared


class ResultFolder:
    """The files of a result. Only rank 0 may `claim`, `begin` and `publish`; any writes marks."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._work = os.path.join(path, manifest.UNFINISHED)
        self._recipe = os.path.join(self._work, "recipe.json")
        self._claim: Claim | None = None

    def _check_free(self) -> None:
        if not storage.exists(self.path):
            return
        if not storage.is_folder(self.path):
            raise DataError(f"to= takes a folder, and {self.path} is a file. Name a new folder.")
        names = sorted(entry.name for entry in storage.entries(self.path))
        others = [name for name in names if not name.startswith(".") and name != "lost+found"]
        if others and manifest.UNFINISHED not in names and manifest.MANIFEST not in names:
            raise DataError(
                f"{self.path} holds {listed(others, 3)}, and no {manifest.MANIFEST}, so it is no "
                "result of map. Give to= a new or empty folder."
            )

    def claim(self) -> Manifest | None:
        """Return the manifest of a finished result. Else lock the folder, until `release`."""
        if not manifest.is_whole(self.path):
            with durable.writing_to(self.path):
                self._check_free()
                self._claim = Claim(Path(self._work), self._refusal)
            if not manifest.is_whole(self.path):  # as another job may just have made it
                return None
        self.release()
        return Manifest.read(self.path)

    def _refusal(self, text: str) -> DataError:
        text = text.replace(self._work, self.path)
        return DataError(f"{text} Or wait for that job's map to end: this one then reuses it.")

    @contextlib.contextmanager
    def seen_by_all(self) -> Iterator[None]:
        """Turn a missing file into the error that the folder is not on a shared file system."""
        try:
            yield
        except FileNotFoundError as error:
            raise DataError(
                f"All ranks write to {self.path}, but this one sees another folder there than "
                "rank 0. Give to= a folder on a file system that the nodes share."
            ) from error

    def check_held(self) -> None:
        """Raise if this rank held the folder, and another job has taken it."""
        if self._claim is not None and self._claim.lost:
            self._claim.check()

    def release(self) -> None:
        """Unlock the folder, and remove the work files if the result is finished."""
        if self._claim is not None:
            self._claim.close()
            self._claim = None
        if manifest.is_whole(self.path):
            shutil.rmtree(self._work, ignore_errors=True)

    def recipe(self) -> Recipe:
        """Return how the marked rows were made."""
        return Recipe(**manifest.read_json(self._recipe)["recipe"])

    def begin(self, recipe: Recipe) -> str:
        """Save the recipe, and return a new folder for the lock files of `turns`."""
        with durable.writing_to(self.path):
            for old in storage.matches(os.path.join(glob.escape(self._work), "taken-*")):
                shutil.rmtree(old, ignore_errors=True)
            taken = os.path.join(self._work, f"taken-{uuid.uuid4().hex}")
            os.mkdir(taken)
            content = {"version": manifest.VERSION, "recipe": vars(recipe)}
            durable.replace_json(self._recipe, content, f"{self._recipe}.new")
            for folder in self._work, self.path, os.path.dirname(self.path):
                with contextlib.suppress(PermissionError):  # a parent that we may not list
                    durable.sync_folder(folder)
        return taken

    def _mark_path(self, number: int) -> str:
        return os.path.join(self._work, f"{number}.json")

    def marked(self) -> list[int]:
        """Return the stretches that have been begun."""
        stems = [entry.name.removesuffix(".json") for entry in storage.entries(self._work)]
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read_mark(self, number: int, source: Mapping[Name, FieldInfo]) -> Mark:
        """Return how far a stretch has come."""
        return Mark.from_json(manifest.read_json(self._mark_path(number)), CodeWatch(source))

    def write_mark(self, mark: Mark) -> None:
        """Note how far a stretch has come, once its files are on disk."""
        path = self._mark_path(mark.tally.number)
        durable.replace_json(path, mark.to_json(), f"{path}.new")

    def _remove_unmarked(self, whole: Manifest) -> None:
        """Remove what a job wrote before its first mark, if that job had another function."""
        tallies = [tally for tally in whole.parts if tally.rows]
        kept = {
            manifest.part_path(self.path, name, kind, tally.number)
            for name, form in whole.forms.items()
            for kind in ("values", "offsets")[: 1 + form.ragged]
            for tally in tallies
        }
        for path in storage.matches(os.path.join(glob.escape(self.path), "*", "*.npy")):
            if path not in kept and manifest.PART_FILE.fullmatch(os.path.basename(path)):
                os.unlink(path)
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(path))

    def publish(self, whole: Manifest) -> None:
        """Write the manifest, after which the result is whole."""
        assert self._claim is not None
        self._claim.check()
        with durable.writing_to(self.path):
            self._remove_unmarked(whole)
            for tally in [tally for tally in whole.parts if tally.rows] or whole.parts[:1]:
                fill_gaps(self.path, tally, whole.forms)
            durable.sync_folder(self.path)
            draft = os.path.join(self._work, manifest.MANIFEST)
            durable.replace_json(os.path.join(self.path, manifest.MANIFEST), whole.to_json(), draft)
            durable.sync_folder(self.path)

    def copies(self) -> Sequence[str]:
        """Return what `note_copy` has noted."""
        try:
            with storage.open_bytes(os.path.join(self.path, _COPIES)) as file:
                return file.read().decode("ascii", "replace").split()
        except OSError:
            return ()

    def note_copy(self, key: str) -> None:
        """Spare later jobs the comparison of a source's rows, if the folder can be written."""
        with contextlib.suppress(OSError), open(os.path.join(self.path, _COPIES), "a") as file:
            file.write(f"{key}\n")
