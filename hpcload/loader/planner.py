"""Plan a pass: take its order from the ordering, and have the ranks' shares assigned."""

from hpcload.loader.assignment.assigner import Assigner
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching, divide_up
from hpcload.loader.orders.ordering import Ordering
from hpcload.loader.position.passes import Pass, Place


class Planner:
    """For the thread that uses the loader. `length` is that of the data."""

    def __init__(self, ordering: Ordering, assigner: Assigner, length: int) -> None:
        self.ordering = ordering
        self._assigner = assigner
        self._length = length

    def steps_before(self, batching: Batching, epoch: int, position: int) -> int:
        """Return the steps up to a position, had all epochs been whole and of this batch size."""
        in_epoch = divide_up(position, self.ordering.stride(batching))
        return epoch * self.ordering.steps(batching) + in_epoch

    def epoch(self, walk: Pass, batching: Batching) -> Epoch:
        """Return the steps that a pass has left. Collective once an epoch with a user's sampler."""
        epoch = self._epoch(walk, batching)
        self.ordering.note_end(walk, epoch.end)
        return epoch

    def next_epoch(self, walk: Pass, batching: Batching) -> Epoch | None:
        """Return the epoch after that of a planned pass, or None if its order is not known yet.

        It changes nothing, and is not collective.
        """
        if not self.ordering.is_predictable:
            return None
        return self._epoch(Pass(walk.seed, Place(walk.epoch + 1), moves=False), batching)

    def _epoch(self, walk: Pass, batching: Batching) -> Epoch:
        order = self.ordering.order(walk)
        rows = self._length if self.ordering.repeats_samples else 0

        def name() -> str:
            return repr((walk.seed, walk.epoch, walk.within, self.ordering.signature(walk.epoch)))

        return self._assigner.epoch(order, batching, walk.position, rows, name)
