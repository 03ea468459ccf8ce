"""A loader as `Accelerator.prepare` returns it.

The program iterates it on every rank. It reads a whole gradient-accumulation window ahead, so as to
weight each batch. With `count_items` that takes one allreduce a window.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device

from hpcload.accelerate import weights
from hpcload.comm.world import World
from hpcload.errors import ArgumentError, integer
from hpcload.loader.loader import Loader, pipeline_of
from hpcload.probe.probe import PROBE
from hpcload.trainers.batches import Batches
from hpcload.trainers.steps import Step


@dataclass
class Turn:
    """The batch that the loop is working on, with its loss weight."""

    loader: "PreparedLoader"
    step: Step
    weight: float
    ends_window: bool


class Hooks(NamedTuple):
    """What a prepared loader needs of its accelerator."""

    accumulation: Callable[[], int]
    count_items: Callable[[Any], int] | None
    begin_turn: Callable[[Turn], None]
    leave_pass: Callable[[], None]  # at its end or before
    end_pass: Callable[["PreparedLoader", bool], None]  # with whether this rank had a filler


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


class PreparedLoader:
    """Yields tensors on `device`, and never an empty batch. Only training moves its position."""

    def __init__(
        self, world: World, loader: Loader, device: torch.device | None, hooks: Hooks
    ) -> None:
        self.is_open = False  # whether a pass is under way
        self._world = world
        self._batches = Batches(loader)
        self._device = device
        self._hooks = hooks
        self._epoch: int | None = None  # that the program has set for the next pass
        self._has_trained = False  # in this pass

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch to train on."""
        return self._batches.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass be what is left of this epoch."""
        self._epoch = integer("epoch", epoch)

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epoch numbers still to do, below `n`."""
        for epoch in range(self.epoch, n):
            self.set_epoch(epoch)
            yield epoch

    def go_on_after(self, count: int) -> None:
        """Have the next pass be the rest of the epoch of which `count` batches were trained on."""
        place = pipeline_of(self._batches.loader).position.consumed
        with contextlib.closing(self._batches.train(place.epoch)) as steps:
            trained = len(self) - len(steps)
        if count == trained:
            self.set_epoch(place.epoch)
        elif count != 0 or not place.at_end:
            raise ArgumentError(
                f"The loader stands after {trained} batches of epoch {place.epoch}, not {count}. "
                "load_state puts it after the last whole step, so leave skip_first_batches out."
            )

    def __iter__(self) -> Iterator[Any]:
        steps = self._batches.train(self.epoch if self._epoch is None else self._epoch)
        self._epoch = None
        self._has_trained = False
        has_filler = False
        self.is_open = True
        try:
            while True:
                window = list(itertools.islice(steps, self._hooks.accumulation()))
                if not window:
                    break
                for batch, turn in self._weigh(window):
                    has_filler |= not turn.step.rows
                    self._batches.begin(turn.step, trains=False)
                    if PROBE is not None:
                        PROBE.begin_batch()
                    self._hooks.begin_turn(turn)
                    yield batch
                if self._has_trained:  # even if the program has passed over this batch
                    self._batches.trained(window[-1])
        finally:
            self.is_open = False
            self._hooks.leave_pass()
        self._hooks.end_pass(self, has_filler)

    def _weigh(self, window: list[Step]) -> Iterator[tuple[Any, Turn]]:
        batches = [
            recursively_apply(torch.from_numpy, step.batch, test_type=_is_numbers)
            for step in window
        ]
        items = [step.rows for step in window]
        count = self._hooks.count_items
        if count is None:
            weighed = weights.weigh(self._world, items, sum(step.total for step in window))
        else:
            pairs = zip(batches, items, strict=True)
            items = [int(count(batch)) if rows else 0 for batch, rows in pairs]
            weighed = weights.weigh(self._world, items)
        for batch, step, weight in zip(batches, window, weighed.weights, strict=True):
            if self._device is not None:
                batch = send_to_device(batch, self._device)
            yield batch, Turn(self, step, weight, step is window[-1])

    def train_on(self, turn: Turn) -> None:
        """Record a backward pass. `Accelerator.backward` calls this."""
        self._has_trained = True
        if PROBE is not None:
            samples = turn.step.epoch.share(turn.step.offset)
            PROBE.consume(pipeline_of(self._batches.loader).position, samples)
        if turn.ends_window:
            self._batches.trained(turn.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last whole step. Within one, it is that step's start."""
        return self._batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume on any rank count."""
        self._batches.load_state_dict(state)
