"""Refuse BatchNorm layers that train on a rank's own rows, outside every wrapped model.

A teacher's or a frozen backbone's are such. A rank without rows could not tell which of them the
others call, so they cannot be given the global batch.

On more than one rank, `Coupling` makes an `UnwrappedLayers`, and calls it after each update.
"""

import gc
import weakref
from typing import Any

import torch

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.torch import compat, refusals
from hpcload.trees.arrays import replica_digest

WRAPPED: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # by an optimizer of any world
_SPACING = 8  # updates 1, 2, 9, 65 and so on are watched: a search takes tens of milliseconds


def _all_layers() -> list[Any]:
    """Search the heap. A hook on all modules would slow each, and `torch.compile` warns of it."""
    classes = compat.batch_norm_classes()
    found = gc.get_referrers(*classes)
    return [each for each in found if type(each) in classes]


def _counter(layer: Any) -> torch.Tensor | None:
    """Return None if it counts nothing, or is only being made."""
    counter: torch.Tensor | None = getattr(layer, "num_batches_tracked", None)
    if counter is None or counter.is_inference() or counter.is_meta:
        return None
    return counter


class UnwrappedLayers:
    """Finds such layers on the heap, and checks over some updates whether they train."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._updates = 0
        self._watch_after = 1
        self._writes: weakref.WeakKeyDictionary[Any, int] | None = None
        self._watch()

    def _watch(self) -> None:
        self._writes = weakref.WeakKeyDictionary()
        for layer in _all_layers():
            counter = _counter(layer)
            if counter is not None and layer not in WRAPPED:
                self._writes[layer] = compat.writes(counter)

    def after_update(self) -> None:
        """Raise if ranks have trained such layers on different rows. Collective."""
        self._updates += 1
        if self._writes is not None:
            trained = [x for x, writes in self._writes.items() if _has_trained(x, writes)]
            self._writes = None
            self._compare(trained)
        if self._updates == self._watch_after:
            self._watch_after *= _SPACING
            self._watch()

    def _compare(self, trained: list[Any]) -> None:
        mine = {}
        if trained:
            digests = sorted(replica_digest(layer.running_mean) for layer in trained)
            mine[hash(tuple(digests))] = f"{type(trained[0]).__name__}({trained[0].num_features})"
        found = self._channel.merge("opt.step", mine, dict.__or__)
        if len(found) > 1:
            raise shared_by_all(refusals.STRAY_LAYER(layer=min(found.values())))


def _has_trained(layer: Any, writes: int) -> bool:
    counter = _counter(layer)
    return counter is not None and compat.writes(counter) != writes and layer not in WRAPPED
