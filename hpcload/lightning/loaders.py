"""A `Loader` as Lightning's loops iterate it.

`Strategy.process_dataloader` wraps each `Loader` in an adapter. Lightning iterates that on the
thread of its loop, and `on_fetch` tells `Shares` which batch comes next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from hpcload.loader.batches.device import Device
from hpcload.loader.loader import Loader, pipeline_of
from hpcload.trainers.batches import Batches
from hpcload.trainers.steps import Step, Steps


class Adapter:
    """Yields batches of tensors, and tells `on_fetch` of each. Other attributes are the loader's.

    Lightning calls `iter` before it has restored its loops, so a pass is chosen at the first batch.
    """

    def __init__(self, loader: Loader, on_fetch: Callable[[Batches, Step], None]) -> None:
        self.batches: Batches = Batches(loader)
        self._on_fetch = on_fetch
        pipeline = pipeline_of(loader)
        self._host = Device("cpu") if pipeline.stacks and not pipeline.device else None

    def __getattr__(self, name: str) -> Any:
        if name == "batches" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.batches.loader, name)

    def __len__(self) -> int:
        return len(self.batches)

    def _steps(self) -> Steps:
        return self.batches.evaluate()

    def __iter__(self) -> Iterator[Any]:
        steps = self._steps()
        try:
            for step in steps:
                self._on_fetch(self.batches, step)
                yield self._host.send(step.batch) if self._host else step.batch
        finally:
            steps.close()


class TrainingAdapter(Adapter):
    """`begin_epoch` returns the steps of the epoch that Lightning is about to run."""

    steps: Steps

    def __init__(
        self,
        loader: Loader,
        on_fetch: Callable[[Batches, Step], None],
        begin_epoch: Callable[[TrainingAdapter, int], Steps],
    ) -> None:
        super().__init__(loader, on_fetch)
        self._begin_epoch = begin_epoch
        self.sampler = SimpleNamespace(set_epoch=self.set_epoch)  # where Lightning looks for it

    def set_epoch(self, epoch: int) -> None:
        """Called by Lightning as an epoch begins, before it reads its batch counters."""
        self.steps = self._begin_epoch(self, epoch)

    def _steps(self) -> Steps:
        return self.steps

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state. Lightning warns at a resume if a loader has none."""
        return self.batches.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Leave it to `Progress`, since Lightning offers a state only at some resumes."""
