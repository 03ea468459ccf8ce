"""Sum gradients where they lie, through PyTorch's process group, while backward still runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, context_of
from hpcload.errors import ArgumentError
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.early import EarlyReducer
from hpcload.gradients.reducers.reducer import Shard, Slice, Slot
from hpcload.gradients.reducers.sharded import Stretch, stretches
from hpcload.torch.process_group import Group

_BUCKET_BYTES = 1 << 23
_DOT = 1 << 24  # elements at once: BLAS counts in 32 bits
_EVERY_RANK = -1


class _Sums:
    """Flat buffers of the sums of weight * gradient, and how far they have been sent."""

    def __init__(self, reducer: "DeviceReducer", group: Group) -> None:
        self._backend, self._buckets = group.backend, reducer.buckets
        self.flat = {
            dtype: torch.zeros(length, dtype=getattr(torch, dtype.name), device=group.device)
            for dtype, length in reducer.lengths.items()
        }
        self.arrays = [self.view(slot) for slot in reducer.slots]
        self.filled, self.sent = set[int](), list[Any]()

    def view(self, span: Slot) -> torch.Tensor:
        return self.flat[span.dtype][span.start : span.stop]

    def add(self, k: int, values: Any, factor: float) -> torch.Tensor:
        if k in self.filled:
            return self.arrays[k].add_(values, alpha=factor)
        self.filled.add(k)
        return torch.mul(values, factor, out=self.arrays[k])

    def settle(self, members: Sequence[int]) -> None:
        for k in set(members) - self.filled:
            self.arrays[k].zero_()
            self.filled.add(k)

    def send(self, everything: bool) -> None:
        """Start the buckets that are complete. All ranks send them in one order."""
        while len(self.sent) < len(self._buckets):
            span, owner, members = self._buckets[len(self.sent)]
            if not everything and not self.filled.issuperset(members):
                return
            self.settle(members)
            backend, view = self._backend, self.view(span)
            everywhere = owner == _EVERY_RANK
            self.sent.append(backend.allreduce(view) if everywhere else backend.reduce(view, owner))

    def exchange(self) -> None:
        self.send(True)
        for work in self.sent:
            work.wait()  # on a GPU it is the stream that waits


class DeviceReducer(EarlyReducer):
    """The host waits for the device once a step, for the norm. With `slices`, see `Slice`.

    Buckets are summed in place, so what is added after they have left goes into second buffers.
    """

    def __init__(
        self,
        world: World,
        what: str,
        forms: Mapping[Any, tuple[int, Any]],
        options: Options,
        group: Group,
        overlap: bool,
        slices: Sequence[Sequence[Slice]] | None = None,
    ) -> None:
        self._late: _Sums | None = None
        super().__init__(world, what, forms, options)
        self._group, self._overlap, self.parts = group, overlap, []
        whole = [[Slice(_EVERY_RANK, 0, stop - start)] for _, start, stop in self.slots]
        self.buckets = self._cut(slices or whole)
        self._first = {k: b for b, each in [*enumerate(self.buckets)][::-1] for k in each.members}
        self._sums = _Sums(self, group)
        self.results: list[Any] = self._sums.arrays
        # Read only to say whose gradient is not finite. New ones would fragment the heap.
        self._totals = [each.new_zeros(()) for each in self.results]
        # Each element counts for the norm on one rank, so that all ranks get the same bits.
        self._counted = []
        for span, owner, _ in self.buckets:
            if owner == _EVERY_RANK:
                self._counted.append(self._sums.view(span).tensor_split(world.size)[world.rank])
            elif owner == world.rank:
                self._counted.append(self._sums.view(span))

    def _cut(self, slices: Sequence[Sequence[Slice]]) -> list[Stretch]:
        return stretches(self.slots, slices, _BUCKET_BYTES)

    def clear(self) -> None:
        super().clear()
        self._late, self._discarded = None, self.early
        if self.early:
            self._close_first()
        elif hasattr(self, "_sums"):
            self._sums.filled, self._sums.sent = set(), []

    def _close_first(self) -> None:
        self._sums.send(True)
        self.spoilt = True

    def takes_at_once(self, last: bool) -> bool:
        return True

    def begin(self, weight: float) -> None:
        if self.early:
            self._close_first()
        super().begin(weight)
        self._factor = weight

    def start(self) -> None:
        self.early |= self._overlap

    def _put(self, k: int, values: Any, scale: float) -> bool:
        sums = self._sums
        if self._first.get(k, math.inf) < len(sums.sent):
            sums = self._late = self._late or _Sums(self, self._group)
            self.spoilt = True
        torch.sum(sums.add(k, values, self._factor * scale), 0, out=self._totals[k])
        if self.early:
            self._sums.send(False)
        return True

    @property
    def finite(self) -> bool:
        for k, total in enumerate(self._totals):
            if self._have[k] and not total.isfinite():
                self._flag(k)
        return super().finite

    def _prepare(self) -> None:
        self._kept = bool(self._sums.filled) and not self._discarded
        if self._overlap:  # before the sync point: another rank's device may wait for its buckets
            self.early = True
            self._sums.send(True)

    def _scatter(self, early: bool, spoilt: bool) -> float:
        facts = np.array([self.weight, self._discarded, self._kept], float)
        context_of(self._world).allreducer.allreduce(facts, "sum", "auto")
        weight, discarded, kept = facts.tolist()
        self._sums.exchange()
        if discarded and kept:
            text = (
                "Some ranks cleared gradients that were on their way, and others kept theirs. "
                "Pass last=False to a backward pass that zero_grad may drop, or overlap=False."
            )
            raise shared_by_all(ArgumentError(text))
        if spoilt:
            (late := self._late or _Sums(self, self._group)).exchange()
            for dtype, flat in self._sums.flat.items():
                flat.copy_(late.flat[dtype]) if discarded else flat.add_(late.flat[dtype])
        self._scale = self._scale_for(weight)
        return self._scale * self._norm()

    def _scale_for(self, weight: float) -> float:
        return 1 / weight

    def _norm(self) -> float:
        for dtype in None, torch.float64:  # the second time only if float32 has overflowed
            squares = torch.zeros(1, dtype=torch.float64, device=self._group.device)
            for part in (part for each in self._counted for part in torch.split(each, _DOT)):
                squares += (wide := part.to(dtype or part.dtype)).dot(wide)
            self._group.backend.allreduce(squares).wait()
            if math.isfinite(found := squares.item()):
                break
        return math.sqrt(found)

    def _gather(self, clip: float) -> None:
        for flat in self._sums.flat.values():
            flat.mul_(clip * self._scale)

    def reduce_scatter(self, *, skip: bool = False, mark: bool = False) -> Shard | None:
        shard = super().reduce_scatter(skip=skip, mark=mark)
        return shard and shard._replace(clip=shard.clip * self._scale)

    def _late_culprit(self) -> int:
        if self.norm is None or math.isfinite(self.norm):
            return 0
        agree = self._channel.agree
        if not agree(self.call.what, not self.finite)[1]:  # only the ranks' sum has overflowed
            self._totals = [each.sum() for each in self.results]
        return agree(self.call.what, 0 if self.finite else self._culprit())[1]

    def _abandon(self, early: bool) -> None:
        if early:
            with self._channel:
                self._sums.exchange()
