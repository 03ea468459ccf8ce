"""The loaders and samplers of a Run's state, and the refusal of any that would not resume.

`Run` owns one `Loaders`, and calls `find` on entry. `Leaders` calls `check_fed` within `run.step`,
and `Saver` calls `check_unreplaced` whenever it checks the state.
"""

import threading
from collections.abc import Iterable, Iterator

from hpcload.checkpoint.fit import parts
from hpcload.checkpoint.state import State
from hpcload.comm.channel import shared_by_all
from hpcload.errors import CheckpointError
from hpcload.gate import reading
from hpcload.loader.loader import Loader
from hpcload.loader.position.position import Position
from hpcload.loader.sampler import Sampler
from hpcload.trees import walk


def _visible_loaders(state: State) -> dict[str, Loader | Sampler]:
    """Return the state's loaders and samplers by name, the top level first.

    One that only the `state_dict` of a user's object reaches is *hidden*, and is left out.
    """
    found = sorted(walk.leaves(state.declared(), parts), key=lambda pair: len(pair[0]))
    return {str(walk.name_of(path)): x for path, x in found if isinstance(x, Loader | Sampler)}


def _positions(read: Iterable[object]) -> list[Position]:
    return list(dict.fromkeys(each for each in read if isinstance(each, Position)))


class Loaders:
    """The positions of the state's loaders and samplers, by names that a rerun finds again."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._objects: dict[str, Loader | Sampler] = {}
        self._names: dict[Position, str] = {}
        self._thread = threading.get_ident()
        self.timed: list[object] = []  # the positions whose samples count towards the throughput

    def find(self) -> None:
        """Find and name the positions. The Run calls this on entry, before it restores the state.

        Collective, since it captures the state: `reading` lists each position whose state is read,
        which reveals hidden loaders too.
        """
        self._thread = threading.get_ident()
        self._objects = _visible_loaders(self._state)
        for name, each in self._objects.items():
            with reading() as read:
                each.state_dict()
            [position] = _positions(read)
            self._names.setdefault(position, name)
            if isinstance(each, Loader):
                self.timed.append(position)
        with reading() as read:
            self._state.capture()
        hidden = [each for each in _positions(read) if each not in self._names]
        for number, position in enumerate(hidden):
            self._names[position] = f"#{number}"  # within an object of the user's

    def __iter__(self) -> Iterator[Position]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, position: object) -> bool:
        return position in self._names

    def holder(self, position: Position) -> Loader | Sampler | None:
        """Return the loader or sampler that has a position, unless it is hidden in an object."""
        return self._objects.get(self._names[position])

    def name(self, position: Position) -> str:
        """Return the name of a position."""
        return self._names[position]

    def named(self, name: str) -> Position | None:
        """Return the position with that name, if the state has it."""
        return next((each for each, its in self._names.items() if its == name), None)

    @property
    def epoch(self) -> int | None:
        """The epoch of the first loader."""
        return next((each.delivered().epoch for each in self), None)

    @property
    def on_loop_thread(self) -> bool:
        """Whether the caller is the thread that entered the Run."""
        return threading.get_ident() == self._thread

    def check_unreplaced(self) -> None:
        """Raise if the program has put another loader in the place of one."""
        now = _visible_loaders(self._state)
        for name, each in self._objects.items():
            if now.get(name) is not each:
                raise CheckpointError(
                    f"The loader at state[{name!r}] has been replaced or removed, but a rerun "
                    "would restore into the first one. Put every stage's loader in the state, each "
                    "under its own name, before making the Run."
                )

    def check_fed(self, fed: list[Position], step: int) -> None:
        """Raise CheckpointError unless a restart could resume each of the positions in `fed`.

        Those are of the loaders whose batches this step has trained on.
        """
        for each in fed:
            if each not in self._names:
                self.check_unreplaced()
                problem = (
                    "a loader that is not in the Run's state, so a rerun would start it again. "
                    "Put it in the state before making the Run."
                )
            elif each.turn.stepped_again:
                problem = (
                    f"a second pass over {self._names[each]!r} within its own loop, which only "
                    "repeats the epoch and which a rerun would leave out. Train in one pass an "
                    "epoch, or count steps with loader.steps(n)."
                )
            elif each.latest is not None and each.latest.thread != self._thread:
                problem = (
                    f"{self._names[each]!r} through another thread, so no checkpoint can tell "
                    "which batches were trained on. Iterate it in the training loop: it prefetches "
                    "by itself."
                )
            else:
                continue
            raise shared_by_all(CheckpointError(f"Step {step:,} trains on {problem}"))
