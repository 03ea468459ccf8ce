"""Move a position past batches that are never read.

Only `Loader` calls `skip`, when the program asks it to skip batches.
"""

from collections.abc import Callable

from hpcload.errors import HpcloadError
from hpcload.loader.position.passes import PENDING, Pass, Place
from hpcload.loader.position.position import Position

PlanPass = Callable[[Pass], object]  # sets a pass's `end` and `stride`


def skip(position: Position, n: int, plan: PlanPass) -> None:
    """Pass over `n` batches. A pass that is under way goes on after them, or ends."""
    walk = position.latest
    pending = 0
    if walk is not None and walk.state in PENDING:
        pending = walk.batches - position.consumed.batches
    position.consumed = _after(position.seed, position.consumed, n, plan)
    position.generation += 1
    position.marks = position.marks._replace(state=None, start=None, head=None)
    if walk is not None and position.in_pass:
        place = _after(position.seed, position.consumed, pending, plan)
        walk.cut |= place.epoch != walk.epoch
        walk.jump(place._replace(batches=walk.batches))
        walk.generation = position.generation


def _after(seed: int, place: Place, n: int, plan: PlanPass) -> Place:
    while n:
        walk = Pass(seed, place.onward(), True)
        plan(walk)
        taken = min(n, walk.batches_left)
        if not taken and not walk.position:
            raise HpcloadError("The loader has no batch to skip: its epochs are empty.")
        walk.position = min(walk.position + taken * walk.stride, walk.end)
        place = walk.place()
        n -= taken
    return place
