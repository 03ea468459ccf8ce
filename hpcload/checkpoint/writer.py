"""Take a snapshot on all ranks, and write and publish it while training goes on."""

import functools
import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcload.checkpoint import encoding
from hpcload.checkpoint import format as checkpoint
from hpcload.checkpoint.retention import PARTIAL, prune
from hpcload.comm.background import Background
from hpcload.comm.shared import aligned
from hpcload.comm.world import World, channel_of
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import digest, empty_like, restore

_WHAT = "saving a checkpoint"
_PART_BYTES = 1 << 24  # less is not worth a file that every rank must open
_MAX_WRITERS = 64
_PARCEL_BYTES = 1 << 20


def _homes(arrays: dict[str, Any], size: int) -> dict[str, int]:
    """Give each array, largest first, to the writer that has least."""
    total = sum(array.nbytes for array in arrays.values())
    loads, homes = [0] * min(size, _MAX_WRITERS, total // _PART_BYTES + 1), {}
    for name in sorted(arrays, key=lambda name: -arrays[name].nbytes):
        least = loads.index(min(loads))
        loads[least] += arrays[name].nbytes
        homes[name] = least * size // len(loads)
    return homes


class Writer:
    """Rank 0's state is written once, shared among the ranks; others add what differs in theirs."""

    def __init__(self, world: World, directory: Path, keep: int) -> None:
        self._channel, self._directory, self._keep = channel_of(world), directory, keep
        self.background = Background(world, "checkpoints")
        self._group = self.background.channel.comm.Split(world.rank // checkpoint.GROUP)
        self.longest = 0.0  # seconds that writing has taken
        self.release()

    def release(self) -> None:
        """Let go of the memory that snapshots are taken into."""
        self._block = np.empty(0, np.uint8)

    def _snapshot(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Copy into one block, the last save's if it will do: page faults outlast the copy."""
        starts = [0, *itertools.accumulate(aligned(array.nbytes) for array in arrays.values())]
        if len(self._block) < starts[-1]:
            self.release()
            self._block = np.empty(starts[-1], np.uint8)
        copies = {}
        for start, (key, array) in zip(starts, arrays.items(), strict=False):
            copies[key] = empty_like(array, self._block[start : start + array.nbytes])
            restore(copies[key], array)
        return copies

    def save(
        self, name: str, entries: Any, facts: dict[str, Any], logs: list[Path], best: str | None
    ) -> None:
        """Copy what `entries()` returns, and start to write it. Collective."""
        channel, rank = self._channel, self._channel.rank
        arrays: dict[str, Any] = {}
        with channel.together(_WHAT):
            trees = {key: encoding.encode(value, key, arrays) for key, value in entries().items()}
            texts = {key: json.dumps(each) for key, each in trees.items()}
            hashes = {key: xxhash.xxh3_64_intdigest(text.encode()) for key, text in texts.items()}
            digests = {key: digest(array) for key, array in arrays.items() if channel.size > 1}
        first_hashes, first_digests, homes = channel.share(
            _WHAT, lambda: (hashes, digests, _homes(arrays, channel.size))
        )
        own = [key for key, each in digests.items() if first_digests.get(key) != each]
        # A writer whose copy differs from rank 0's leaves that array to rank 0.
        unable = {
            k for k, home in homes.items() if home == rank > 0 and (k in own or k not in arrays)
        }
        changed = {key: trees[key] for key in trees if first_hashes.get(key) != hashes[key]}
        apart = {
            key
            for key in trees
            if key in changed or any(f"{n}/".startswith(f"{key}/") for n in own)
        }
        unable, apart = channel.merge(
            _WHAT, (unable, apart), lambda a, b: (a[0] | b[0], a[1] | b[1])
        )
        homes |= dict.fromkeys(unable, 0)
        with channel.together(_WHAT):
            part = {key: arrays[key] for key, home in homes.items() if home == rank}
            part |= {checkpoint.own_name(rank, key): arrays[key] for key in own}
            part = self._snapshot(part)
        changes = {rank: {"trees": changed, "arrays": own}} if changed or own else {}
        manifest = {**facts, "ranks": channel.size, "best": best, "trees": trees, "homes": homes}
        manifest["differing"] = sorted(key for key in apart if key.startswith(checkpoint.STATE))
        self.background.submit(functools.partial(self._write, name, part, changes, manifest, logs))

    def _write(
        self,
        name: str,
        part: dict[str, Any],
        changes: dict[int, Any],
        manifest: dict[str, Any],
        logs: list[Path],
    ) -> None:
        side, final = self.background.channel, self._directory / checkpoint.FOLDER / name
        partial, file = final.with_name(name + PARTIAL), checkpoint.part_name(side.rank)

        def attempt(action: Any) -> Any:
            with side.together(_WHAT):
                try:
                    result = action()
                except Exception as error:
                    raise CheckpointError(
                        f"{final} cannot be written: {error}. The earlier checkpoints are intact."
                    ) from error
            return result

        def write() -> dict[str, str]:
            if not part and not changes:
                return {}
            partial.mkdir(parents=True, exist_ok=True)
            return {file: checkpoint.write_part(partial / file, part, changes)}

        def publish() -> None:
            if side.rank == 0:
                for log in logs:
                    checkpoint.sync(log)
                checkpoint.write_manifest(partial, {**manifest, "parts": parts})
                partial.rename(final)
                checkpoint.sync(final.parent)
                checkpoint.sync(self._directory)
                prune(self._directory, self._keep, manifest["best"])

        began = time.monotonic()
        try:
            self._pool(part, changes, side.rank in manifest["homes"].values())
            parts = side.merge(_WHAT, attempt(write), dict.__or__)
            attempt(publish)
            self.longest = max(self.longest, time.monotonic() - began)
        finally:
            if side.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def _pool(self, part: dict[str, Any], changes: dict[int, Any], writer: bool) -> None:
        """Hand small states to the first rank of the group: every rank has its generators'."""
        side, nbytes = self.background.channel, sum(array.nbytes for array in part.values())
        hands_over = self._group.rank > 0 and not writer and nbytes <= _PARCEL_BYTES
        side.agree(_WHAT)
        with side:
            parcels = self._group.gather((part, changes) if hands_over else ({}, {}))
        if hands_over:
            part.clear()
            changes.clear()
        for arrays, theirs in parcels or ():
            part.update(arrays)
            changes.update(theirs)

    def close(self) -> None:
        """Finish writing. Collective."""
        self.background.close()
        self._group.free()
        self.release()
