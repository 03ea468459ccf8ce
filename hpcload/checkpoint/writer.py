"""Take a snapshot on all ranks, and write and publish it while training goes on."""

import functools
import itertools
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from hpcload.checkpoint import format as checkpoint
from hpcload.checkpoint.retention import PARTIAL, prune
from hpcload.checkpoint.shares import WHAT, Share, divide
from hpcload.comm.background import Background
from hpcload.comm.shared import aligned
from hpcload.comm.world import World, channel_of
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import bits, dtype_name, empty_like, restore

_PARCEL_BYTES = 1 << 20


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
        self, name: str, entries: Any, facts: dict[str, Any], logs: list[Path], waited_for: bool
    ) -> None:
        """Start to write what `entries()` gives: a copy, unless `waited_for`. Collective."""
        share, contents = divide(self._channel, entries)
        with self._channel.together(WHAT):
            arrays = share.arrays if waited_for else self._snapshot(share.arrays)
            raw = {k: checkpoint.Raw(dtype_name(x), x.shape, bits(x)) for k, x in arrays.items()}
        manifest = {**facts, "ranks": self._channel.size, **contents}
        write = functools.partial(self._write, name, share._replace(arrays=raw), manifest, logs)
        self.background.submit(write)

    def _write(self, name: str, share: Share, manifest: dict[str, Any], logs: list[Path]) -> None:
        side, final = self.background.channel, self._directory / checkpoint.FOLDER / name
        partial, file = final.with_name(name + PARTIAL), checkpoint.part_name(side.rank)

        def attempt(action: Any) -> Any:
            with side.together(WHAT):
                try:
                    result = action()
                except Exception as error:
                    raise CheckpointError(
                        f"{final} cannot be written: {error}. The earlier checkpoints are intact."
                    ) from error
            return result

        def write() -> str | None:
            if not any(share):
                return None
            partial.mkdir(parents=True, exist_ok=True)
            return checkpoint.write_part(partial / file, share.arrays, share.changes)

        def publish() -> None:
            if written is not None:
                manifest["parts"] = {}
                for rank, (checksum, pieces) in enumerate(written):
                    manifest["parts"] |= {checkpoint.part_name(rank): checksum} if checksum else {}
                    for array, box in pieces:
                        manifest["sharded"][array]["pieces"].append([rank, *box])
                for log in logs:
                    checkpoint.sync(log)
                checkpoint.write_manifest(partial, manifest)
                partial.rename(final)
                checkpoint.sync(final.parent)
                checkpoint.sync(self._directory)
                prune(self._directory, self._keep, manifest["best"])

        began = time.monotonic()
        try:
            self._pool(share, side.rank in manifest["homes"].values())
            mine = attempt(write), list(share.pieces.values())
            with side:
                written = side.comm.gather(mine)
            attempt(publish)
            self.longest = max(self.longest, time.monotonic() - began)
        finally:
            if side.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def _pool(self, share: Share, writer: bool) -> None:
        """Hand small shares to the first rank of the group: every rank has its generators'."""
        side, nbytes = self.background.channel, sum(x.data.nbytes for x in share.arrays.values())
        hands_over = self._group.rank > 0 and not writer and nbytes <= _PARCEL_BYTES
        side.agree(WHAT)
        with side:
            parcels = self._group.gather(share if hands_over else Share({}, {}, {}))
        for k, ours in enumerate[Any](share):
            if hands_over:
                ours.clear()
            for theirs in parcels or ():
                ours.update(theirs[k])

    def close(self) -> None:
        """Finish writing. Collective."""
        self.background.close()
        self._group.free()
        self.release()
