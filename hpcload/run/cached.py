"""Refuse steps that go on after a loader's pass has run out, as under `itertools.cycle`.

Such a loop trains on batches that it has kept. No checkpoint holds those.

`Loop.on_step` calls it within `run.step`, on every rank. It does not communicate.
"""

from hpcload.comm.channel import shared_by_all
from hpcload.errors import CheckpointError
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.position import Position
from hpcload.run.loaders import Loaders

_CONSUMED = State.CONSUMED  # an enum's members are slow to look up


class CachedBatches:
    """Follows the passes that have fed the last step with a batch."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._fed: list[Position] = []
        self._passes: dict[Position, tuple[Pass, int]] = {}  # each with its batches by then
        self._idle_steps = 0

    def on_step(self, fed: list[Position], step: int) -> bool:
        """Record which loaders fed a step. Return whether to call this at the next step too."""
        exhausted = None
        if fed != self._fed:
            exhausted = self._exhausted()
        if exhausted is not None:
            self._idle_steps += 1
            self._check(exhausted, fed, step)
        if fed:
            self._fed = fed
            self._idle_steps = 0
            for each in fed:
                pass_ = each.latest
                if pass_ is not None and pass_.state is _CONSUMED:  # and not yet at its end
                    self._passes[each] = (pass_, pass_.delivered)
        return exhausted is not None

    def _exhausted(self) -> Position | None:
        """Return a loader that has had no batch left since it fed a step."""
        for each in self._fed:
            pass_ = each.latest
            if pass_ is None or pass_.state is not State.TRAINED or each.loops:
                continue
            if self._passes.get(each) == (pass_, pass_.delivered) and each in self._loaders:
                return each
        return None

    def _is_in_same_pass(self, position: Position) -> bool:
        pass_, _ = self._passes.get(position, (None, 0))
        return position in self._fed and pass_ is position.latest

    def _check(self, exhausted: Position, fed: list[Position], step: int) -> None:
        is_zipped = bool(fed) and all(map(self._is_in_same_pass, fed))
        is_alone = not fed and self._idle_steps > 1  # one more step may flush what has accumulated
        if is_zipped or is_alone:
            name = self._loaders.name(exhausted)
            text = (
                f"Step {step:,} goes on though the pass over {name!r} has run "
                "out, as with itertools.cycle, which repeats batches that it has kept. A rerun "
                "would not have those. Use loader.steps(n), or begin a new pass when one ends."
            )
            raise shared_by_all(CheckpointError(text))
