"""`Feed`: the iterable that a Trainer holds in place of a DataLoader.

`loaders.feed_for` makes a `Feed`, and Transformers' loops iterate it on the training thread. It is
unrelated to the `Feed` of `loader.position`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from hpcload.loader.loader import Loader
from hpcload.trainers.batches import Batches
from hpcload.trainers.steps import Step, Steps
from hpcload.transformers.inputs import Scoring


class Share(NamedTuple):
    """This rank's part of a global batch, as the model takes it."""

    inputs: dict[str, Any]
    step: Step
    items: int  # that its loss is a mean over, and 0 for a filler


class Feed:
    """Yields a loader's batches as a model's arguments."""

    def __init__(
        self,
        loader: Loader,
        dataset: Any,
        convert: Callable[[Any], dict[str, Any]],
        scoring: Scoring,
        owns_loader: bool = True,
    ) -> None:
        self.batches = Batches(loader)
        self.dataset = dataset  # by which the Trainer counts samples
        self.owns_loader = owns_loader
        self.latest: Share | None = None
        self.epoch: int | None = None  # in training
        self._convert = convert
        self._scoring = scoring

    def __len__(self) -> int:
        return len(self.batches)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass one for training: the rest of this epoch."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.epoch is None:
            return Shares(self, self.batches.evaluate())
        return Shares(self, self.batches.train(self.epoch))

    def share(self, step: Step) -> Share:
        """Convert a step's batch, which becomes the `latest`."""
        inputs = self._convert(step.batch)
        items = self._scoring.count_items(inputs, step.rows) if step.rows else 0
        self.latest = Share(inputs, step, items)
        return self.latest


class Shares:
    """One pass over a feed."""

    def __init__(self, feed: Feed, steps: Steps) -> None:
        self._feed = feed
        self._steps = steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return self._feed.share(next(self._steps)).inputs

    def take(self, count: int) -> list[Share]:
        """Return the next `count` shares, or those that are left."""
        return [self._feed.share(step) for _, step in zip(range(count), self._steps, strict=False)]
