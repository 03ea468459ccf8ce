"""Save a position with the loop and the pass that are under way, and bring those back.

`state_dict` and `load_state_dict` of a `Loader` or a `Sampler` call `save` and `restore`. The Run's
`Replay` calls `come_back`, `repeat_turn` and `settle` while a rerun returns to its checkpoint.
"""

from hpcload.loader.position import loops
from hpcload.loader.position.passes import ENDED, PENDING, STEPPED, Pass, State
from hpcload.loader.position.position import Position
from hpcload.loader.position.stored import Marks, Saved


def save(position: Position, by_run: bool) -> Saved:
    """Return what to store. A Run gets the consumed place with marks, and others the delivered."""
    if not by_run:
        return Saved(position.seed, position.delivered())
    place = position.consumed
    walk = position.latest
    marks = Marks(
        trains=position.role.trains,
        leads=position.role.leads,
        looping=position.loops > 0,
        iteration=position.turn.epoch if in_epoch(position) else position.marks.iteration,
        used=position.turn.used,
        entry=position.ordinals.entry or position.marks.entry,
    )
    if walk is not None and walk.state in PENDING and _is_work(position, walk):
        place = position.place_after(walk)
    elif walk is not None and walk.state not in ENDED and not walk.cut:
        marks = _mark_pass(position, walk, marks)
    has_pass = marks.head is not None and marks.head.epoch == place.epoch
    if marks.iteration != place.epoch and not has_pass:
        place = place.onward()
    return Saved(position.seed, place, marks)


def in_epoch(position: Position) -> bool:
    """Tell whether the program is in an epoch of `epochs`, or has left the Run from within one."""
    feed = position.feed
    if position.turn.epoch is None or position.loops:
        return position.turn.epoch is not None
    has_just_left = feed.leaving and position.turn.left_in_round == feed.round
    return has_just_left and feed.leader is not None and feed.leader.in_pass


def _is_work(position: Position, walk: Pass) -> bool:
    is_over = position.feed.leaving and walk.state is State.LOOKING and walk.is_spent
    return walk.is_work or is_over


def _mark_pass(position: Position, walk: Pass, marks: Marks) -> Marks:
    place = position.consumed
    if walk.runs_ahead:  # what it has prefetched cannot be taken back, so a rerun begins anew
        if walk.state is State.LOOKING:
            place = position.start()
        if place.at_end:
            return marks
        return marks._replace(state=State.NEW, start=place, head=place)
    if position.feed.leaving:  # no step will follow what is pending
        if walk.state not in STEPPED:
            return marks
        return marks._replace(state=State.CONSUMED, start=place, head=place)
    head = walk.place()
    start = head if walk.state is State.NEW else walk.round_start
    waiting = position in position.feed.waiting
    return marks._replace(state=walk.state, start=start, head=head, waiting=waiting)


def restore(position: Position, saved: Saved) -> None:
    """Go to a saved position. Passes that have begun go on from there."""
    position.seed = saved.seed
    position.consumed = saved.place
    position.marks = saved.marks or Marks()
    position.role.trains |= position.marks.trains
    position.role.leads |= position.marks.leads
    come_back(position)


def come_back(position: Position) -> None:
    """Put the passes that have begun where the checkpoint has them."""
    marks = position.marks
    feed = position.feed
    position.generation += 1
    position.turn.used = marks.used
    position.turn.stepped_again = False
    position.latest = None
    feed.pass_over(position)
    if marks.state is None or marks.start is None or marks.head is None:
        return
    position.latest = walk = Pass(position.seed, marks.head, True, position.generation)
    walk.restored = walk.abandoned = True
    walk.state = marks.state
    walk.round_start = marks.start
    if marks.state in PENDING:
        walk.round = feed.round
        walk.delivered = marks.head.batches - position.consumed.batches
    if marks.waiting:
        feed.note_delivery(position)


def settle(position: Position) -> None:
    """Call this once a rerun is back. An epoch whose loop it has not entered again is over."""
    marks = position.marks
    if marks.iteration is not None and not position.loops:
        loops.end_epoch(position, marks.iteration)
    else:
        position.ordinals.resume(marks.entry, position.feed)
        position.marks = marks._replace(iteration=None)


def was_looping(position: Position) -> bool:
    """Tell whether one of the loader's loops was under way when the checkpoint was taken."""
    return position.marks.looping or position.marks.iteration is not None


def repeat_turn(position: Position, walk: Pass | None) -> bool:
    """Serve a rerun that passes this loader on its way to another. `walk` is None for `steps`.

    A pass that was under way starts with its last batches again, and one that had ended is empty.
    Passes that the earlier job only looked at are left alone. Return whether the batches that come
    again had been trained on.
    """
    marks = position.marks
    if walk is None:
        position.consumed = marks.start or position.consumed
    elif walk.ordinal == marks.entry and not walk.in_steps:
        walk.cut = marks.start is None
        walk.jump(marks.start or walk.place())
    else:
        return False
    return marks.state is State.CONSUMED
