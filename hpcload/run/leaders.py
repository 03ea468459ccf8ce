"""Find which loader a training loop iterates over: its *leader*.

Only a request to the leader is sure to come in a rerun too, so checkpoints are taken there.

`Loop` calls `on_step` within each `run.step` that has consumed a batch. Here `turns` holds the last
step that each loader has led.
"""

import itertools
from collections.abc import Mapping

from hpcload.loader.position.position import Position
from hpcload.run.loaders import Loaders

_MOST_STEPS_A_BATCH = 100  # after these without a request, the loop has left its loader
_MOST_WAITED = 100  # steps


class Leaders:
    """The first loader to feed a step leads for as long as it feeds each further one."""

    def __init__(self, loaders: Loaders) -> None:
        self.current: Position | None = None
        self.is_tentative = False  # of several new loaders, the first may only have been peeked at
        self._loaders = loaders
        self._turns: dict[Position, int] = {}  # the last step that each has led, the oldest first
        self._fed: dict[Position, list[Position]] = {}  # all that have fed that step

    def __contains__(self, position: Position) -> bool:
        return position in self._turns

    def turns(self) -> dict[str, int]:
        """Return what a checkpoint keeps."""
        return {self._loaders.name(each): step for each, step in self._turns.items()}

    def restore(self, turns: Mapping[str, int]) -> None:
        """Undo `turns`."""
        for name, step in turns.items():
            position = self._loaders.named(name)
            if position is not None:
                self._turns[position] = step

    def on_step(self, fed: list[Position], step: int) -> Position:
        """Return the leader of a step that `fed` have fed. Raise if one would not resume."""
        leader = self.current
        if len(fed) > 1 or fed[0] is not leader or leader.turn.stepped_again:
            self._loaders.check_fed(fed, step)
        if self.is_tentative or leader is None or leader not in fed:
            leader = self._choose(fed)
        self._turns[leader] = step
        self._fed[leader] = fed
        return leader

    def _choose(self, fed: list[Position]) -> Position:
        if self.is_tentative and self.current is not None and self.current is not fed[0]:
            del self._turns[self.current]
        known = [each for each in fed if each in self._turns]
        self.is_tentative = len(fed) > 1 and not known
        self.current = fed[0]
        if known:
            self.current = known[0]
        return self.current

    def expects_request(self, step: int) -> bool:
        """Tell whether the steps are made on a loader, so that a request to it will follow."""
        leader = self.current
        if leader is None:
            return False
        idle = step - self._turns[leader]
        return not idle or (idle < _MOST_STEPS_A_BATCH and (leader.in_pass or leader.loops > 0))

    def in_pass(self, step: int) -> bool:
        """Tell whether a pass that is trained on is under way."""
        return self.current is not None and self.current.in_pass and self.expects_request(step)

    def is_behind_another(self, position: Position, step: int) -> bool:
        """Tell whether a rerun would step on another leader first, which may soon be asked too."""
        earlier = itertools.takewhile(lambda each: each is not position, self._turns)
        return any(
            each.in_pass
            and position not in self._fed.get(each, ())
            and step - self._turns[each] < _MOST_WAITED
            for each in earlier
        )
