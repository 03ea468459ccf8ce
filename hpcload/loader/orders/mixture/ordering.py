"""A mixture sets the order: it interleaves the shuffled rows of its sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.loader.batching import Batching
from hpcload.loader.orders.mixture.migration import from_version_2
from hpcload.loader.orders.mixture.mixer import WITHIN, Mixer
from hpcload.loader.orders.mixture.state import MixtureState
from hpcload.loader.orders.order import Order
from hpcload.loader.orders.ordering import Ordering, Restored, pin
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.stored import Saved
from hpcload.store.mixed_rows import MixedRows
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, runs_of


class MixtureOrdering(Ordering):
    """`kind` says how each source is shuffled: True, False or "blocks"."""

    repeats_samples = True

    def __init__(self, channel: Channel, mixture: MixedRows, kind: bool | str) -> None:
        self.kind = kind
        self._channel = channel
        self._mixture = mixture
        sources = mixture.blend.sources
        self._source_starts = offsets_of([len(source) for source in sources])
        self._shuffles = [Shuffle(source, kind) for source in sources]
        self._mixer = Mixer(mixture.blend, self._shuffles)

    def set_up(self) -> None:
        fingerprints = self._channel.share("Loader", self._mixture.source_fingerprints)
        self._state = MixtureState(self._mixture, self._mixer, self._shuffles, fingerprints)

    def length(self, batching: Batching) -> int:
        return self._mixer.samples

    def speed_warnings(self, nodes: int) -> list[str]:
        return [text for shuffle in self._shuffles for text in shuffle.speed_warnings(nodes)]

    def order(self, walk: Pass) -> Order:
        order = self._mixer.order(walk.seed, walk.epoch)
        pin(walk, WITHIN)
        return order

    def note_end(self, walk: Pass, end: int) -> None:
        self._mixer.note_end(walk.epoch, end, walk.moves)

    def signature(self, epoch: int) -> object:
        return self._state.save(epoch, 0)

    def block_round(self) -> int:
        longest = 0.0
        for shuffle, share in zip(self._shuffles, self._mixture.blend.shares, strict=True):
            if shuffle.blocks and share:
                longest = max(longest, shuffle.blocks.rows * shuffle.blocks.lanes / share)
        return int(min(longest, self._mixer.samples))

    def block_numbers(self, samples: Indices) -> Indices:
        numbers = np.empty_like(samples)
        sources = self._source_starts.searchsorted(samples, "right") - 1
        for source, chosen in runs_of(sources):
            first = self._source_starts[source]
            numbers[chosen] = first + self._shuffles[source].block_starts(samples[chosen] - first)
        return numbers

    def source_passes(self, epoch: int, position: int) -> dict[str, float]:
        return self._mixer.passes(epoch, position)

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        return {"mixture": self._state.save(epoch, position)}

    def migrate(self, state: Mapping[str, Any], batching: Batching) -> Mapping[str, Any]:
        if not isinstance(state, Mapping) or "mixture" not in state:
            return state  # which the loader will refuse
        if state.get("version") == 2:
            state = from_version_2(state, self._state, batching.total)
        # Sources may come and go, so `restore` checks the length of each, and not their sum.
        return {**state, "length": len(self._mixture)}

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        return self._state.restore(state.get("mixture"), saved)
