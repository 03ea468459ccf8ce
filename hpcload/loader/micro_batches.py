"""Hand the training loop a batch's micro-batches, one at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hpcload.kernels.keyed_random import keys
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches import collate
from hpcload.loader.batches.collated import Pieces
from hpcload.loader.batches.padding import VALID
from hpcload.loader.orders.order import InOrder
from hpcload.loader.pipeline import Pipeline
from hpcload.reproducibility import Reproducibility
from hpcload.streams.purposes import Purpose


class Given(NamedTuple):
    """A batch that the loop has been given."""

    batch: Any
    step: tuple[Epoch, int, int] | None  # as `Pipeline.latest`, or None if that is not known
    pieces: Pieces | None  # its micro-batches, if the user's function collated them


def micro_batches(
    pipeline: Pipeline, given: Given, user_collates: bool, reproducibility: Reproducibility
) -> Iterator[Any]:
    """Yield the micro-batches, and record which the loop is at, so that its loss gets its weight.

    In reproducible mode, the generators are seeded for each by its place in the epoch.
    """
    batch = given.batch
    epoch, position, number = given.step or (Epoch(InOrder(0), pipeline.batching, 0), 0, 0)
    if user_collates:
        real_rows = epoch.rows(position)
        cuts = epoch.micro_batches(position, real_rows)
        pieces = given.pieces.of(batch) if given.pieces else [batch] * len(cuts)
    else:
        length = collate.length(batch)
        real_rows = int(batch[VALID].sum()) if pipeline.pad else length
        cuts = epoch.micro_batches(position, real_rows)
        pieces = [_rows(batch, length, cut.start, cut.stop) for cut in cuts]
        if reproducibility.conditions:  # a kernel's rounding may depend on the alignment
            pieces = [collate.aligned(piece) for piece in pieces]
    reproducibility.last_pieces = len(cuts)

    feed = pipeline.position.feed
    delivery = None
    if epoch.grouped and given.step is pipeline.latest:
        delivery = pipeline.position.delivery
    for cut, piece in zip(cuts, pieces, strict=True):
        feed.updates.before_delivery()
        if delivery is not None:
            delivery.enter_micro_batch(cut.number, min(cut.stop, real_rows) - cut.start, feed.clock)
        if reproducibility.reseed is not None and given.step is not None:
            place = np.array([cut.place])
            key = keys(pipeline.position.seed, number, Purpose.MICRO_BATCH, place)[0]
            reproducibility.reseed(int(key))
        reproducibility.micro_batches += epoch.grouped
        yield piece
    feed.updates.before_delivery()
    if delivery is not None:
        delivery.leave_micro_batches()
        feed.updates.after_micro_batches()


def _rows(batch: Any, length: int, start: int, stop: int) -> Any:
    if start == 0 and stop >= length:
        return batch
    return collate.rows(batch, start, stop)
