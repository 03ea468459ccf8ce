"""BatchNorm's running statistics, updated on every rank as one process would update them.

For a whole batch, `Normalisation` calls `track` in the forward pass. For micro-batches, each layer
calls `record`, and the collective `settle` applies all ranks' records after the last micro-batch,
or else as `opt.step` begins.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hpcload.torch.global_batch import vectors
from hpcload.torch.global_batch.requests import Forward, Stage
from hpcload.torch.global_batch.state import GlobalBatch
from hpcload.torch.global_batch.vectors import Vectors

_WHAT = "the update of BatchNorm's running statistics"


class Tracking(NamedTuple):
    """How one call of a layer moves its running statistics."""

    momentum: float | None  # None for the plain mean of all batches
    counts: bool  # in `num_batches_tracked`


def track(module: Any, calls: Sequence[Tracking], statistics: Sequence[Vectors] | None) -> None:
    """Apply `calls` in order. `statistics` has a mean and an unbiased variance for each."""
    counted = sum(call.counts for call in calls)
    if counted:
        vectors.count(module.num_batches_tracked, counted)
    if statistics is None:
        return
    is_cumulative = any(call.momentum is None for call in calls)
    number = 0
    if is_cumulative:
        number = int(module.num_batches_tracked)
    kept = 1.0
    added: Vectors = 0.0
    for call, values in zip(reversed(calls), reversed(statistics), strict=True):
        momentum = call.momentum
        if momentum is None:
            momentum = 1 / number
        added = added + values * (momentum * kept)
        kept *= 1 - momentum
        number -= call.counts
    vectors.blend(module.running_mean, kept, added[0])
    vectors.blend(module.running_var, kept, added[1])


class _Record(NamedTuple):
    micro: int
    layer: int
    tracking: Tracking
    channels: int


class Statistics:
    """A world's layers by number, and their micro-batches' statistics, not yet applied."""

    def __init__(self) -> None:
        self.modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.numbered = 0
        self.listed_batch: int | None = None  # whose micro-batches were taken, but not computed
        self._records: list[_Record] = []
        self._values: list[torch.Tensor] = []

    def add(self, module: torch.nn.Module) -> int:
        """Return the layer's number, which is the same on all ranks."""
        self.numbered += 1
        self.modules[self.numbered] = module
        return self.numbered

    def record(self, micro: int, layer: int, tracking: Tracking, values: torch.Tensor) -> None:
        """Note a micro-batch's mean and variance, which the kernel will write to `values`."""
        self._records.append(_Record(micro, layer, tracking, values.shape[1]))
        self._values.append(values)

    def after_micro_batches(self, batch: GlobalBatch) -> None:
        """Call this when this rank's loop over a batch's micro-batches has ended."""
        self.listed_batch = None
        if not self._records:
            self.listed_batch = batch.now().batch
        self.settle(batch)

    def settle(self, batch: GlobalBatch) -> None:
        """Have all ranks apply what has been recorded, in the order of the micro-batches."""
        if not self._records:
            return
        device = self._values[0].device
        flat = torch.cat([each.to(device) for each in self._values], 1).cpu().double().numpy()
        records = self._records
        self._records = []
        self._values = []
        _Settle(batch, _WHAT, Stage.STATISTICS, {}).run(batch, records, flat)

    @np.errstate(all="ignore")  # the step reports what is not finite
    def apply(self, everyones: Sequence[tuple[list[_Record], NDArray[np.float64]]]) -> None:
        """Update the layers from all ranks' records."""
        by_layer = defaultdict(list)
        for records, flat in everyones:
            start = 0
            for record in records:
                by_layer[record.layer].append((record, flat[:, start : start + record.channels]))
                start += record.channels
        for layer, entries in by_layer.items():
            entries.sort(key=lambda entry: entry[0].micro)
            module = self.modules.get(layer)
            if module is not None:
                calls = [record.tracking for record, _ in entries]
                track(module, calls, [values for _, values in entries])


class _Settle(Forward):
    def run(self, batch: GlobalBatch, records: list[_Record], flat: NDArray[np.float64]) -> None:
        batch.channel.synchronize(self)
        batch.part(Statistics).apply(batch.channel.gather(_WHAT, (records, flat)))

    def answer(self, batch: GlobalBatch) -> None:
        self.run(batch, [], np.empty((2, 0)))
