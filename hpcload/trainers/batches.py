"""A loader as a trainer uses it: the trainer says which batches it has trained on.

Each adapter wraps a `Loader` in a `Batches`. That bypasses `loader.position`'s inference of which
batches were trained on.
"""

from collections.abc import Mapping
from typing import Any

from hpcload.errors import ArgumentError
from hpcload.loader.loader import Loader, pipeline_of
from hpcload.loader.orders.mixture.mixer import WITHIN
from hpcload.loader.position import loops
from hpcload.loader.position.passes import Place
from hpcload.loader.probed import report
from hpcload.probe.probe import PROBE
from hpcload.trainers.steps import Step, Steps

_AT_END = "at_end"


def mixture_at(state: Mapping[str, Any], epoch: int, offset: int) -> dict[str, Any]:
    """Return a mixture's state under another epoch and offset. The same samples come next."""
    return {**state, "epoch": epoch, "position": offset, "within": WITHIN, _AT_END: False}


class Batches:
    """All ranks make the same calls, from the loop's thread:

        for step in batches.train(epoch):    # which may be fetched ahead
            batches.begin(step)
            ...                              # weigh the mean loss by step.rows / the window's total
            batches.trained(step)            # once the optimizer has stepped

    The position is the loader's own, so `loader.epoch` and `loader.state_dict()` follow it.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._pipeline = pipeline_of(loader)
        self._position = self._pipeline.position
        if self._pipeline.pad:
            raise ArgumentError(
                "A trainer would count the copies that pad=True adds as samples. Leave pad out: "
                "each rank's loss is weighed by its rows."
            )

    def __len__(self) -> int:
        """Count the steps of a whole epoch."""
        return len(self.loader)

    def begin_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, even if that is the present one."""
        loops.move(self._position, Place(epoch, batches=self._position.consumed.batches))

    def train(self, epoch: int) -> Steps:
        """Return the steps of an epoch that have not been trained on, which may be none.

        Any epoch but the present one begins at its start.
        """
        place = self._position.consumed
        if place.epoch != epoch:
            place = Place(epoch, batches=place.batches)
        return Steps(self._pipeline, place, trains=True)

    def evaluate(self) -> Steps:
        """Return the steps of a whole epoch, the same at each call. Nothing moves."""
        return Steps(self._pipeline, Place(self.loader.epoch), trains=False)

    def begin(self, step: Step, trains: bool = True) -> None:
        """Called when the trainer turns to a step, before its forward pass."""
        pipeline = self._pipeline
        pipeline.latest = step.epoch, step.offset, step.after.epoch
        pipeline.pieces = step.pieces
        if PROBE is not None and trains:
            samples = step.epoch.share(step.offset)
            report(PROBE, pipeline, step.batch, samples)
            PROBE.consume(self._position, samples)

    def trained(self, step: Step) -> None:
        """Called when the weights hold this step, and all before it."""
        loops.move(self._position, step.after)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last step `trained`: JSON-safe, and equal on all ranks."""
        return self.loader.state_dict() | {_AT_END: self._position.consumed.at_end}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume on any rank count. After an epoch's last batch, `train` of that one is empty."""
        self.loader.load_state_dict(state)
        if state.get(_AT_END):  # stored as the next epoch's start, which fits any rank count
            place = self._position.consumed
            loops.move(self._position, Place(place.epoch - 1, batches=place.batches, at_end=True))
