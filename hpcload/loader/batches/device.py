"""Batches as PyTorch tensors: views on the CPU, copies through pinned memory for CUDA."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import ArgumentError
from hpcload.extras import require
from hpcload.store.ragged import Ragged
from hpcload.trees import arrays, walk
from hpcload.trees.objects import attributes


def _map_arrays(convert: Callable[[Any], Any], batch: Any) -> Any:
    def leaf(_: walk.Path, part: Any) -> Any:
        if type(part) is Ragged:
            return Ragged(convert(part.values), part.offsets)
        return convert(part)

    if type(batch) is dict and all(type(part) is np.ndarray for part in batch.values()):
        return {key: convert(part) for key, part in batch.items()}  # the usual case, in few calls
    return walk.map_leaves(leaf, batch)


def _has_arrays(value: Any) -> bool:
    return any(arrays.is_array(leaf) for _, leaf in walk.leaves(value))


class Gpu(NamedTuple):
    """A rank's GPU by its `number` among the `total` that are `visible` to it."""

    number: int
    total: int
    visible: tuple[str | None, ...]


def idle_gpus(gpus: Sequence[Gpu | None], local_rank: int) -> int:
    """Count the node's unused GPUs, if this is the lowest of several ranks that share one, or 0."""
    mine = gpus[local_rank]
    if mine is None or gpus.count(mine) < 2 or mine in gpus[:local_rank]:
        return 0
    in_use = {gpu for gpu in gpus if gpu and gpu.visible == mine.visible}
    return mine.total - len(in_use)


def this_threads_gpu() -> Callable[[], None]:
    """Return a function that makes this thread's GPU current on another, which starts on GPU 0."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        number = torch.cuda.current_device()
        if number:
            return lambda: torch.cuda.set_device(number)
    return lambda: None


class Device:
    """The loader's `device` option.

    The thread that has made a batch calls `send`, and the consumer's then calls `receive`. A bare
    "cuda" means the GPU that is current when this is constructed.
    """

    def __init__(self, device: Any) -> None:
        self._torch = torch = require("torch", "torch")
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ArgumentError(f"device={device!r} cannot be used: {error}") from error
        self.copies = self._device.type != "cpu"
        self._stream = None
        self.gpu = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)
            visible = tuple(os.environ.get(f"{k}_VISIBLE_DEVICES") for k in ("CUDA", "HIP", "ROCR"))
            self.gpu = Gpu(self._device.index, torch.cuda.device_count(), visible)

    def _move(self, part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
            part = self._torch.from_numpy(part)
        if not self.copies or not isinstance(part, self._torch.Tensor):
            return part
        if self._stream is not None and part.is_cpu:
            part = part.pin_memory()
        return part.to(self._device, non_blocking=self._stream is not None)

    def send(self, batch: Any) -> Any:
        """Return the batch on the device."""
        if self._stream is None:
            return _map_arrays(self._move, batch)
        # On leaving, `stream` goes back to the thread's own GPU, and would open a context there.
        if threading.current_thread().name.startswith("hpcload-"):
            self._torch.cuda.set_device(self._device)
        with self._torch.cuda.stream(self._stream):
            batch = _map_arrays(self._move, batch)
        self._stream.synchronize()
        return batch

    def receive(self, batch: Any) -> None:
        """Keep the side stream from reusing the batch's memory while the consumer's reads it."""
        if self._stream is not None:
            _map_arrays(self._record_stream, batch)

    def place_objects(self, batch: Any) -> Any:
        """Move the objects in a batch, by their `to` or else by their attributes. It blocks."""
        return walk.map_leaves(lambda _, part: self._place(part), batch)

    def _place(self, part: Any) -> Any:
        if arrays.is_array(part) or isinstance(part, type | Ragged):
            return part
        if hasattr(type(part), "to"):
            return copy.copy(part).to(self._device)  # some move in place, and may be a sample
        held = {k: x for k, x in attributes(part).items() if _has_arrays(x)}
        if not held:
            return part
        duplicate = copy.copy(part)
        moved = self.send(held)
        self.receive(moved)
        for name, value in moved.items():
            object.__setattr__(duplicate, name, value)
        return duplicate

    def _record_stream(self, part: Any) -> Any:
        if isinstance(part, self._torch.Tensor):
            part.record_stream(self._torch.cuda.current_stream(self._device))
        return part
