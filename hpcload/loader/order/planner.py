"""Choose a loader's kind of epoch: global, assigned by locality, shard-local, or the user's own."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError
from hpcload.kernels.keyed_random import keys
from hpcload.kernels.permutation import Permutation
from hpcload.kernels.shards import Shards, bounds_of
from hpcload.loader.order.blocks import BlockOrder, Blocks, LaneEpoch, stored_order, warn_of_cost
from hpcload.loader.order.cursor import Pass
from hpcload.loader.order.epoch import Batching, Epoch, InOrder, LocalEpoch, LocalityEpoch, Order
from hpcload.loader.order.user_order import UserOrder
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, cuts

_SHARD_ORDER = 2**32  # a purpose that no transform's random numbers have


class _Shuffled:
    def __init__(self, pick: Callable[[Indices], Indices], order: Permutation) -> None:
        self._pick, self._order = pick, order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, positions: Indices) -> Indices:
        return self._pick(self._order[positions])


class Planner:
    """Makes the `Epoch` that a pass stands in."""

    def __init__(self, channel: Channel, data: Any, shuffle: bool | str, sampler: Any) -> None:
        if sampler is not None and isinstance(shuffle, str):
            raise ArgumentError(f'A sampler sets the order, so shuffle="{shuffle}" cannot.')
        self._channel, self._n = channel, len(data)
        self._sampler = None if sampler is None else UserOrder(channel, sampler, self._n)
        # The shards of another world's store say nothing of our ranks.
        self._rows = data if isinstance(data, Rows) and data.shards.size == channel.size else None
        self.kind = shuffle if sampler is None else "sampler"
        rows = data if isinstance(data, Rows) else None
        self.blocks = Blocks.of(rows, self._n) if self.kind == "blocks" else None
        self._scattered = stored_order(rows) if self.blocks else None
        if self.kind and channel.rank == 0:
            warn_of_cost(rows, self.blocks, channel.topology.num_nodes)

    def check(self, batching: Batching) -> Batching:
        """Return `batching`, or refuse one that this kind of epoch cannot follow."""
        if self.kind == "local" and batching.total % batching.size:
            raise ArgumentError(
                f'With shuffle="local" all ranks take equal batches, so the global batch size must '
                f"be a multiple of {batching.size}, not {batching.total}."
            )
        if self.kind == "local" and batching.drop_last and batching.rank == 0:
            counts = self._shard[1]
            if (dropped := self._n - self.steps(batching) * batching.total) >= batching.total:
                warnings.warn(
                    f"drop_last ends an epoch with the smallest shard, which leaves out "
                    f"{dropped:,} of {self._n:,} samples: shards have {counts.min():,} to "
                    f'{counts.max():,}. Make the store with shards="random".',
                    RuntimeWarning,
                    stacklevel=3,
                )
        return batching

    def steps(self, batching: Batching) -> int:
        """Return the steps of a whole epoch."""
        if self.kind == "local":
            epoch: Epoch = LocalEpoch(InOrder(0), batching, 0, self._shard[1])
        else:
            n = self._n if self._sampler is None else len(self._sampler)
            epoch = Epoch(InOrder(n), batching, 0)
        return -(-epoch.end // epoch.stride)

    def epoch(self, walk: Pass, batching: Batching) -> Epoch:
        """Return the steps that a pass has left. Collective once an epoch with a user's sampler."""
        order: Order = InOrder(self._n)
        start = walk.position
        if self.kind == "local":
            pick, counts, name = self._shard
            self._pin(walk, name)
            seed = int(keys(walk.seed, 0, _SHARD_ORDER, np.array([batching.rank]))[0])
            order = _Shuffled(pick, Permutation(int(counts[batching.rank]), seed, walk.epoch))
            return LocalEpoch(order, batching, start, counts)
        if self._sampler is not None:
            order, name = self._sampler.order(walk.epoch, walk.within if start else None)
            self._pin(walk, name)
        elif self.blocks:
            order = BlockOrder(self._n, self.blocks, walk.seed, walk.epoch, self._scattered)
            on_disk = self._rows is not None and self._rows.cached_blocks is not None
            if on_disk and self._channel.topology.num_nodes > 1 and not batching.micro:
                return LaneEpoch(order, batching, start, self._channel.topology)
        elif self.kind:
            order = Permutation(self._n, walk.seed, walk.epoch)
        rows = 0 if self._sampler is None else self._n
        # Micro-batches must not depend on the placement, so they are not assigned by locality.
        if self._rows is not None and self._rows.remote and not batching.micro:
            node_of = self._channel.topology.node_of
            return LocalityEpoch(order, batching, start, self._rows.owners, node_of, rows)
        return Epoch(order, batching, start, rows)

    @staticmethod
    def _pin(walk: Pass, name: str) -> None:
        if walk.position and walk.within != name:
            raise ArgumentError(
                f"The state stands within an epoch over {walk.within}, but this loader has "
                f"{name}, so samples would be lost. Resume as before, or from an epoch's start."
            )
        walk.within = name

    @functools.cached_property
    def _shard(self) -> tuple[Callable[[Indices], Indices], Indices, str]:
        """Return this rank's samples by position, every rank's count, and a name for the split."""
        rank, size, rows = self._channel.rank, self._channel.size, self._rows
        shards = Shards(self._n, size) if rows is None else rows.shards
        pick: Callable[[Indices], Indices] = functools.partial(shards.indices, rank)
        counts = np.diff(bounds_of(shards))
        if rows is not None and not rows.whole:
            mine, counts = [np.empty(0, np.int64)], np.zeros(size, np.int64)
            for start, stop in cuts(0, self._n, 1 << 16):
                owners = rows.owners(np.arange(start, stop))
                counts += np.bincount(owners, minlength=size)
                mine.append(start + np.flatnonzero(owners == rank))
            pick = np.concatenate(mine).__getitem__
        return pick, counts, f"{size} {shards.kind} shards ({xxhash.xxh32_hexdigest(counts.data)})"

    def state(self, epoch: int) -> dict[str, Any]:
        """Return what the order needs in a loader's state, beside the cursor's."""
        if self.blocks:
            return {"blocks": list(self.blocks)}
        return {} if self._sampler is None else self._sampler.state(epoch)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Undo `state`."""
        if self.blocks:
            self.blocks = Blocks.restore(state.get("blocks"), self._n)
        if self._sampler is not None:
            self._sampler.restore(state)
