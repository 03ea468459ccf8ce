"""Tell the global generators which of a loader's batches are for training.

Nothing here looks at whether an iterator is still alive. Within a Run, the evidence is only what
a checkpoint keeps, so that a rerun decides as the job before it did.

A loader's iterator and a `Sampler` call this as a pass begins, at each delivery and at its end, if
`applies` is true. It passes that on to `hpcload.streams`.
"""

from threading import get_ident

from hpcload.loader.position.doubts import records_gradients
from hpcload.loader.position.passes import STEPPED, Pass
from hpcload.loader.position.position import Position
from hpcload.streams.rank_streams import STREAMS


def applies(position: Position) -> bool:
    """Tell whether the other functions here are to be called: a lone rank is left as it is."""
    feed = position.feed
    return feed.size > 1 and get_ident() == feed.updates.thread


def _steps_are_heard(position: Position) -> bool:
    """If not, as under plain DDP, nothing would end a rank's own numbers."""
    return position.feed.observer is not None or STREAMS.has_trainer()


def _is_beside_training(position: Position) -> bool:
    has_seen_steps = position.made_at != position.feed.clock
    return has_seen_steps or _steps_are_heard(position)


def _is_for_training(position: Position, walk: Pass) -> bool:
    feed = position.feed
    if feed.saved and not position.is_saved:
        return False
    if walk.state in STEPPED and position.role.trains:
        return position.role.leads or records_gradients()
    if not records_gradients():
        return False
    if not walk.moves and position.turn.used:  # a second pass
        return False
    if position.role.leads:
        return True
    if position.loops:
        return position.role.trains or _steps_are_heard(position)
    if feed.saved:
        return not any(each.role.trains or each.loops for each in feed.saved)
    if STREAMS.awaits_first_batch():
        return True
    # A program may make a loader for each epoch, and its validation loader before training.
    leader = feed.leader
    if position.made_at != feed.clock or (leader is not None and (leader.in_pass or leader.loops)):
        return False
    return _steps_are_heard(position)


def begin_pass(position: Position, walk: Pass) -> bool:
    """Call this before a pass is planned, and `go_on` after. Return whether it is for training."""
    is_for_training = _is_for_training(position, walk)
    if is_for_training:
        STREAMS.abandon()
    else:
        STREAMS.before_request(walk.token)
    return is_for_training


def own_numbers(position: Position, walk: Pass, offset: int, sparse: bool) -> None:
    """Give this rank its own numbers for the batch that ends at `offset`."""
    feed = position.feed
    # Two loaders of one seed and length may feed a step. A rerun may come back in between them.
    number = feed.saved.index(position) if feed.saved else STREAMS.batches_in_hand
    salt = hash((walk.seed, walk.end, number))
    STREAMS.begin_batch(walk.token, (walk.epoch, offset), salt, feed.rank, sparse)


def after_delivery(position: Position, walk: Pass, offset: int, sparse: bool) -> None:
    """Call this as a batch is handed over. With `sparse`, some rank may have no row of it."""
    if _is_for_training(position, walk):
        own_numbers(position, walk, offset, sparse)
        return
    if walk.delivered == 1 and _is_beside_training(position):
        STREAMS.begin_look(sparse)
    elif walk.delivered > 1:
        STREAMS.look_further()
    STREAMS.go_on()


def after_end(position: Position, walk: Pass) -> None:
    """Call this as a pass finds no batch left."""
    if walk.state in STEPPED:
        STREAMS.abandon()
        return
    STREAMS.go_on()
    if walk.delivered:
        STREAMS.end_look()


def leave_loop(position: Position) -> None:
    """Call this as an epoch of `epochs` ends, or a loop over `steps`."""
    if applies(position):
        STREAMS.abandon()
