"""Sums of weight * gradient on a device, formed a bucket of tensors at a time.

`DeviceBackend` and `FsdpBackend` make one for each set of trained parameters. It is given the
gradients during or after each backward pass, and the transport then reduces its buffers in place.
Nothing here communicates.
"""

from collections.abc import Iterable, Sequence

import torch

from hpcload.gradients.layout import Layout, Slot
from hpcload.torch import compat
from hpcload.torch.staging import Staging

BUCKET_BYTES = 1 << 23
_LARGE = 8  # so many to a bucket


def is_large(tensor: torch.Tensor) -> bool:
    """Tell whether a pass over `tensor` costs far more than an operation of its own."""
    return tensor.nbytes * _LARGE >= BUCKET_BYTES


class Flats:
    """The flat buffers of a layout. `filled` are the arrays that hold a sum, and not leftovers."""

    def __init__(self, layout: Layout, stages: Sequence[Staging], device: torch.device) -> None:
        self.buffers = {
            dtype: torch.zeros(length, dtype=getattr(torch, dtype.name), device=device)
            for dtype, length in layout.lengths.items()
        }
        self.arrays = [self.view(slot) for slot in layout.slots]
        self._shaped = [stage.shaped(each) for stage, each in zip(stages, self.arrays, strict=True)]
        self.filled: set[int] = set()

    def view(self, span: Slot) -> torch.Tensor:
        """Return a span of the buffers."""
        return self.buffers[span.dtype][span.start : span.stop]

    def add(self, tensors: dict[int, torch.Tensor], factor: float) -> None:
        """Add `factor` times tensors of the parameters' shapes."""
        again = []
        first = []
        for k, tensor in tensors.items():
            if k in self.filled:
                again.append(k)
            elif is_large(tensor) and tensor.dtype is self._shaped[k].dtype:
                torch.mul(tensor, factor, out=self._shaped[k])  # in one pass, which no list takes
            else:
                first.append(k)
        compat.add_each([self._shaped[k] for k in again], [tensors[k] for k in again], factor)
        compat.copy_each([self._shaped[k] for k in first], [tensors[k] for k in first])
        compat.scale_each([self.arrays[k] for k in first], factor)
        self.filled.update(tensors)

    def fill_with_zeros(self) -> None:
        """Give the arrays that hold no sum that of nothing."""
        missing = [k for k in range(len(self.arrays)) if k not in self.filled]
        compat.zero_each([self.arrays[k] for k in missing])
        self.filled.update(missing)


class DeviceAccumulator:
    """An `Accumulator` that never makes the host wait, and so notices no NaN by itself.

    Unless it `weighs`, the weight is in the gradients already. A transport sums buckets in place,
    so what is put into an array that it has taken goes into `late`, until the step ends.
    """

    def __init__(
        self, layout: Layout, stages: Sequence[Staging], device: torch.device, *, weighs: bool
    ) -> None:
        self._layout = layout
        self._stages = stages
        self._weighs = weighs
        self._sizes = [slot.nbytes for slot in layout.slots]
        self._taken: set[int] = set()
        self._factor = 1.0
        # On the CPU, holding more would have the heap grow and shrink, at a fault for each page.
        self._most_waiting = BUCKET_BYTES // _LARGE if device.type == "cpu" else BUCKET_BYTES
        self.device = device
        self.flats = Flats(layout, stages, device)
        self.results = self.flats.arrays
        self.clear()

    def clear(self) -> None:
        self.not_finite: int | None = None
        self.total = 0.0
        self.flats.filled &= self._taken
        self._late: Flats | None = None
        self._waiting: dict[int, torch.Tensor] = {}
        self._waiting_bytes = 0

    def begin(self, weight: float, total: float) -> None:
        self.flush()
        self._weight = weight if self._weighs else 1.0
        self.total = total

    def put(self, k: int, values: torch.Tensor, scale: float = 1.0) -> None:
        factor = self._weight * scale
        if factor != self._factor or k in self._waiting:
            self.flush()
        self._factor = factor
        if values.device != self.device:  # the model has been moved since it was wrapped
            values = values.to(self.device)
        self._waiting[k] = values
        self._waiting_bytes += self._sizes[k]
        if self._waiting_bytes >= self._most_waiting:
            self.flush()

    put_stable = put

    def flush(self) -> None:
        if not self._waiting:
            return
        waiting = self._waiting
        self._waiting = {}
        self._waiting_bytes = 0
        too_late = {k: waiting.pop(k) for k in self._taken.intersection(waiting)}
        with torch.no_grad():
            self.flats.add(waiting, self._factor)
            if too_late:
                self.late().add(too_late, self._factor)

    def seal(self, total: float) -> None:
        self.flush()
        self.flats.fill_with_zeros()

    def hand_over(self, members: Iterable[int]) -> None:
        """Let the transport have these arrays, which must hold their sums."""
        self.flush()
        self._taken.update(members)

    def take_back(self) -> None:
        """Record that the transport is done with all arrays."""
        self._taken = set()

    def late(self) -> Flats:
        """Return the sums of what came after its array had been handed over."""
        if self._late is None:
            self._late = Flats(self._layout, self._stages, self.device)
        return self._late

    def blame(self, suspects: Iterable[int]) -> None:
        """Set `not_finite` to the first of these arrays whose result is not. It waits for each."""
        for k in sorted(suspects):
            if not self.results[k].isfinite().all():
                self.not_finite = k
                return
