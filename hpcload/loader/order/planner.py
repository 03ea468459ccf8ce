"""Choose a loader's kind of epoch: its order, and how the ranks share each batch of that."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import allocate_rows
from hpcload.errors import ArgumentError
from hpcload.kernels.keyed_random import keys
from hpcload.kernels.permutation import Permutation
from hpcload.kernels.shards import Shards, bounds_of
from hpcload.loader.order.balanced import BalancedEpoch, Cost
from hpcload.loader.order.blocks import BlockOrder, LaneEpoch, warn_of_cost
from hpcload.loader.order.epoch import Batching, Epoch, InOrder, LocalEpoch, LocalityEpoch, Order
from hpcload.loader.order.mixture import WITHIN, Mixer
from hpcload.loader.order.mixture_migration import from_version_2
from hpcload.loader.order.mixture_state import MixtureState, Restored
from hpcload.loader.order.node_plans import RING_BYTES, Node
from hpcload.loader.order.per_sample import digest, per_sample
from hpcload.loader.order.shuffle import Shuffle
from hpcload.loader.order.user_order import UserOrder
from hpcload.loader.order.weighted import WeightedOrder, running_sums
from hpcload.loader.position.passes import Pass, Place
from hpcload.loader.position.stored import Saved
from hpcload.store.mixed_rows import MixedRows
from hpcload.store.per_node import once_a_node
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, cuts, runs_of

_SHARD_ORDER = 2**32  # a purpose that no transform's random numbers have


class _Shuffled:
    def __init__(self, pick: Callable[[Indices], Indices], order: Permutation) -> None:
        self._pick, self._order = pick, order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, positions: Indices) -> Indices:
        return self._pick(self._order[positions])


def _refuse_clashes(shuffle: bool | str, setters: list[str], cost: Cost | None) -> None:
    """`setters` names what has been given that sets the order."""
    if len(setters) > 1:
        raise ArgumentError(f"{setters[0]} sets the order, so {setters[1]} cannot.")
    allowed = {"A mixture": (True, False, "blocks"), "weights=": (True,), "sampler=": (True, False)}
    if setters and shuffle not in allowed[setters[0]]:
        shown = f'"{shuffle}"' if isinstance(shuffle, str) else shuffle
        raise ArgumentError(f"{setters[0]} sets the order, so shuffle={shown} cannot.")
    if cost and shuffle == "local":
        raise ArgumentError('cost= moves samples between ranks, which shuffle="local" never does.')


def _check_within(stored: Any, name: str) -> None:
    if stored != name:
        raise ArgumentError(
            f"The state stands within an epoch over {stored}, but this loader has {name}, so "
            "samples would be lost. Resume as before, or from an epoch's start."
        )


class Planner:
    """Makes the `Epoch` that a pass stands in, once it has been told to `share`."""

    def __init__(
        self,
        channel: Channel,
        data: Any,
        shuffle: bool | str,
        sampler: Any,
        weights: Any,
        cost: Cost | None,
    ) -> None:
        blend = data.blend if isinstance(data, Rows) else None
        given = {"A mixture": blend, "weights=": weights, "sampler=": sampler}
        _refuse_clashes(shuffle, [name for name, x in given.items() if x is not None], cost)
        self._channel, self._n, self._cost = channel, len(data), cost
        self._sampler = None if sampler is None else UserOrder(channel, sampler, self._n, data)
        self._weights = None if weights is None else per_sample("weights", weights, self._n)
        if self._weights is not None and not self._weights.any():
            raise ArgumentError("The weights are all 0. Some sample needs one above 0.")
        self.weights_name = None if self._weights is None else f"weights {digest(self._weights)}"
        self._budget = cost.budget if cost else None
        self._shared: dict[str, NDArray[Any]] = {}
        self._shuffles = [Shuffle(each, shuffle) for each in (blend.sources if blend else [data])]
        self._shares = blend.shares if blend else (1.0,)
        self._bounds = offsets_of([len(each) for each in (blend.sources if blend else [data])])
        self._mixer = Mixer(blend, self._shuffles) if blend else None
        self._mixture = data if isinstance(data, MixedRows) else None
        self._mixture_state: MixtureState | None = None
        # The shards of another world's store say nothing of our ranks.
        self._rows = data if isinstance(data, Rows) and data.shards.size == channel.size else None
        self.kind = (
            "sampler" if sampler is not None else "weights" if self.weights_name else shuffle
        )
        for each in self._shuffles if self.kind and channel.rank == 0 else ():
            warn_of_cost(each.rows, each.blocks, channel.topology.num_nodes)

    def share(self) -> None:
        """Give the node's memory what has a number a sample, and room for plans. Collective."""
        channel, weights, cost = self._channel, self._weights, self._cost
        if weights is not None:
            [self._shared["sums"]] = once_a_node(channel, "Loader", lambda: [running_sums(weights)])
        if cost is not None:
            [self._shared["costs"]] = once_a_node(channel, "Loader", lambda: [cost.values()])
        if cost is not None or (self._rows is not None and self._rows.remote):
            self._shared["plans"] = allocate_rows(channel, RING_BYTES, "Loader").view(np.int64)
        if self._mixture is not None and self._mixer is not None:
            hashes = channel.share("Loader", self._mixture.source_fingerprints)
            self._mixture_state = MixtureState(self._mixture, self._mixer, self._shuffles, hashes)
        self._weights = self._cost = None  # the user's arrays may go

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
            epoch = Epoch(InOrder(self._mixer.samples if self._mixer else n), batching, 0)
        return -(-epoch.end // epoch.stride)

    def steps_before(self, batching: Batching, epoch: int, position: int) -> int:
        """Return the steps up to a position, had all epochs been whole and of this batch size."""
        stride = batching.total // batching.size if self.kind == "local" else batching.total
        return epoch * self.steps(batching) - (-position // stride)

    def epoch(self, walk: Pass, batching: Batching) -> Epoch:
        """Return the steps that a pass has left. Collective once an epoch with a user's sampler."""
        epoch = self._epoch(walk, batching)
        if self._mixer:
            self._mixer.note_end(walk.epoch, epoch.end, walk.moves)
        return epoch

    def foresee(self, walk: Pass, batching: Batching) -> Epoch | None:
        """Return the epoch after that of a planned pass, changing nothing. Not collective.

        A user's sampler tells its order only by being iterated, so with one this gives None.
        """
        if self._sampler is not None:
            return None
        return self._epoch(Pass(walk.seed, Place(walk.epoch + 1), False), batching)

    def block_round(self) -> int:
        """Return the positions in which each lane goes through a block, or 0 if there are none."""
        rounds = [
            each.blocks.rows * each.blocks.lanes / share
            for each, share in zip(self._shuffles, self._shares, strict=True)
            if each.blocks and share
        ]
        return int(min(max(rounds, default=0), self._mixer.samples if self._mixer else self._n))

    def block_numbers(self, samples: Indices) -> Indices:
        """Return numbers that are equal for the samples of one block. Any thread may call it."""
        numbers = np.empty_like(samples)
        for k, chosen in runs_of(self._bounds.searchsorted(samples, "right") - 1):
            first = self._bounds[k]
            numbers[chosen] = first + self._shuffles[k].block_starts(samples[chosen] - first)
        return numbers

    def _epoch(self, walk: Pass, batching: Batching) -> Epoch:
        if self.kind == "local":
            pick, counts, name = self._shard
            self._pin(walk, name)
            seed = int(keys(walk.seed, 0, _SHARD_ORDER, np.array([batching.rank]))[0])
            order = _Shuffled(pick, Permutation(int(counts[batching.rank]), seed, walk.epoch))
            return LocalEpoch(order, batching, walk.position, counts)
        return self._assigned(*self._order(walk), batching, walk)

    def _order(self, walk: Pass) -> tuple[Order, int]:
        """Return the job's order, and the number of rows if it is of draws, or else 0."""
        order: Order
        if self._sampler is not None:
            sample = self._sampler.order if walk.moves else self._sampler.peek
            order, name = sample(walk.epoch, walk.within if walk.position else None)
        elif self._mixer:
            order, name = self._mixer.order(walk.seed, walk.epoch), WITHIN
        elif self.weights_name:
            order = WeightedOrder(self._shared["sums"], walk.seed, walk.epoch)
            name = self.weights_name
        else:
            return self._shuffles[0].order(walk.seed, walk.epoch), 0
        self._pin(walk, name)
        return order, self._n

    def _assigned(self, order: Order, rows: int, batching: Batching, walk: Pass) -> Epoch:
        """Return an epoch that shares out each batch by cost, by locality, or in blocks."""
        topology, data, start = self._channel.topology, self._rows, walk.position
        if "costs" in self._shared:
            costs, node = self._shared["costs"], self._node(walk)
            return BalancedEpoch(order, batching, start, rows, costs, self._budget, node)
        # Micro-batches must not depend on the placement, so they are not assigned by locality.
        # Nor must the shares of a split world's parts, which may lie differently on the nodes.
        is_fixed = batching.micro or topology.is_part
        if data is not None and topology.num_nodes > 1 and not is_fixed:
            if isinstance(order, BlockOrder) and data.cached_blocks is not None:
                return LaneEpoch(order, batching, start, topology)
            if data.remote:
                node_of, node = topology.node_of, self._node(walk)
                return LocalityEpoch(order, batching, start, data.owners, node_of, rows, node)
        return Epoch(order, batching, start, rows)

    def _node(self, walk: Pass) -> Node:
        """Return the ranks that share plans, and a name for everything that sets a pass's order."""
        mixed = self._mixture_state.save(walk.epoch, 0) if self._mixture_state else None
        order = walk.seed, walk.epoch, walk.within, mixed, [each.blocks for each in self._shuffles]
        return Node(sorted(self._channel.topology.pids), self._shared["plans"], repr(order))

    @staticmethod
    def _pin(walk: Pass, name: str) -> None:
        if walk.position:
            _check_within(walk.within, name)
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

    def passes(self, epoch: int, position: int) -> dict[str, float]:
        """Return how often each source of a mixture has been through."""
        return self._mixer.passes(epoch, position) if self._mixer else {}

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        """Return what the order needs in a loader's state, beside the position."""
        state = {} if self._sampler is None else self._sampler.state(epoch, position)
        if self._mixture_state:
            state["mixture"] = self._mixture_state.save(epoch, position)
        elif self.kind == "blocks":
            state["blocks"] = [*(self._shuffles[0].blocks or ())]
        return state

    def adapt(self, state: Mapping[str, Any], batching: Batching) -> Mapping[str, Any]:
        """Return a state that can be checked as a whole. `restore` checks a mixture's sources."""
        if not (self._mixture_state and isinstance(state, Mapping) and "mixture" in state):
            return state
        if state.get("version") == 2:
            state = from_version_2(state, self._mixture_state, batching.total)
        return {**state, "length": self._n}

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        """Undo `state`, given a whole one, from which `saved` has been decoded."""
        if self._mixture_state:
            return self._mixture_state.restore(state.get("mixture"), saved)
        if self.weights_name and state["position"]:
            _check_within(state["within"], self.weights_name)
        if self._sampler is not None:
            self._sampler.restore(state)
        if self.kind == "blocks":
            self._shuffles[0].restore(state.get("blocks"))
        return Restored(saved, {})
