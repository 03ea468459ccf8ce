"""Refuse weights that differ between the ranks, where no Run's state shows them."""

from typing import Any

from hpcload import replicas
from hpcload.comm.channel import Channel
from hpcload.trees.arrays import kind_of, replica_digest
from hpcload.trees.trained import Trained

_WHAT = "grads.reduce"


class Drift:
    """Compares the arrays that a `Gradients` was made from.

    Those may be a mere pattern, such as a first gradient or what `np.empty` gives. So they count
    as weights only once the program has written to them or let go of them.
    """

    def __init__(self, channel: Channel, trained: Trained) -> None:
        self._channel = channel
        self._trained = trained
        self._digests: dict[Any, int] = {}
        self._differing: dict[Any, list[int]] = {}  # at the last comparison

    def check(self) -> None:
        """Compare them, if that is due at this mean. Collective."""
        channel = self._channel
        trained = self._trained
        if not replicas.is_time_to_compare(trained.means) or channel.size == 1:
            return
        if channel.agree(_WHAT, trained.in_run or trained.are_buffers)[1]:
            return
        arrays = {k: x for k, x in trained.arrays.items() if not kind_of(x).flaw(x, False)}
        digests = {name: replica_digest(array) for name, array in arrays.items()}
        differing = replicas.differing(channel, _WHAT, digests)
        replaced = {name: ranks for name, ranks in self._differing.items() if name not in arrays}
        written = {name for name, each in digests.items() if self._digests.get(name, each) != each}
        found = replaced | {name: ranks for name, ranks in differing.items() if name in written}
        if differing or self._differing:
            found = channel.merge(_WHAT, found, dict.__or__)
        self._digests = digests
        self._differing = differing
        if found:
            name = min(found, key=str)
            raise replicas.weights_differ(channel, f"At mean {trained.means:,}", name, found[name])
