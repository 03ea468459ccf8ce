"""Tell, in a few microseconds, whether anything has drawn from a random generator.

`store.datasets.seeding` uses it to find which generators a data set or a transform draws from.
`Swap` marks its own changes of state with `no_draw`, so that they are not taken for draws.
"""

import abc
import functools
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from hpcload.streams.libraries import Libraries

P = ParamSpec("P")
_LIBRARIES = Libraries()


class Mark(NamedTuple):
    """A generator's state, and how many looks had found it changed until then."""

    changes: int
    state: Any


class Watched(abc.ABC):
    """A generator whose changes are counted. Its states compare with `==`, and stay in memory."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self._last = Mark(0, None)

    @abc.abstractmethod
    def _read(self) -> Any: ...

    @abc.abstractmethod
    def _write(self, state: Any) -> None: ...

    @abc.abstractmethod
    def seed(self, seed: int) -> None:
        """Start the stream that a seed of 64 bits names."""

    def look(self) -> Mark:
        """Return the generator's mark. It has been drawn from if `changes` has grown."""
        state = self._read()
        if state != self._last.state:
            self._last = Mark(self._last.changes + 1, state)
        return self._last

    def restore(self, mark: Mark) -> None:
        """Go back to a mark. Others who watch still learn that it was drawn from."""
        if self.look().state != mark.state:
            self._write(mark.state)
            self.look()

    def excuse(self) -> None:
        """Take the present state for one that no draw has led to."""
        self._last = Mark(self._last.changes, self._read())


class _Python(Watched):
    def _read(self) -> Any:
        return self.generator.getstate()

    def _write(self, state: Any) -> None:
        self.generator.setstate(state)

    def seed(self, seed: int) -> None:
        self.generator.seed(seed)


class _Bits(Watched):
    """One of NumPy's bit generators. Its state holds arrays, whose bytes compare at once."""

    def _read(self) -> Any:
        return pickle.dumps(self.generator.state)

    def _write(self, state: Any) -> None:
        self.generator.state = pickle.loads(state)

    def seed(self, seed: int) -> None:
        self.generator.state = type(self.generator)(seed).state


class _Legacy(Watched):
    """A `RandomState`, which keeps every second normal number beside its bits."""

    def _read(self) -> Any:
        return pickle.dumps(self.generator.get_state(legacy=False))

    def _write(self, state: Any) -> None:
        self.generator.set_state(pickle.loads(state))

    def seed(self, seed: int) -> None:
        try:
            self.generator.seed(seed >> 32)
        except TypeError:  # it was given other bits than MT19937
            kind = getattr(np.random, self.generator.get_state(legacy=False)["bit_generator"])
            self.generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))


class _Global(Watched):
    """Python's or NumPy's global generator, whose state the stream at `place` reads faster."""

    def __init__(self, seeder: Watched, place: int) -> None:
        super().__init__(seeder)
        self._place = place

    def _read(self) -> Any:
        return pickle.dumps(_LIBRARIES.streams()[self._place].get())

    def _write(self, state: Any) -> None:
        _LIBRARIES.streams()[self._place].set(pickle.loads(state))

    def seed(self, seed: int) -> None:
        self.generator.seed(seed)


class _Torch(Watched):
    def _read(self) -> Any:
        return self.generator.get_state().numpy().tobytes()

    def _write(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed & 0xFFFFFFFF)  # the CPU's takes no more


def watched(generator: Any) -> Watched:
    """Begin to watch a generator of Python, NumPy or PyTorch."""
    if isinstance(generator, random.Random):
        return _Python(generator)
    if isinstance(generator, np.random.RandomState):
        return _Legacy(generator)
    if isinstance(generator, np.random.Generator):
        return _Bits(generator.bit_generator)
    if isinstance(generator, np.random.BitGenerator):
        return _Bits(generator)
    return _Torch(generator)


PYTHON = "Python's global generator"
NUMPY = "NumPy's global generator"
TORCH = "PyTorch's global generator"
_GLOBAL: dict[str, Watched] = {}  # empty until somebody watches


def watched_globals() -> dict[str, Watched]:
    """Return the global generators on the host. PyTorch's is among them once it is imported."""
    if not _GLOBAL:
        _GLOBAL[PYTHON] = _Global(_Python(random), 0)
        _GLOBAL[NUMPY] = _Global(_Legacy(np.random), 1)
    if TORCH not in _GLOBAL and hasattr(sys.modules.get("torch"), "default_generator"):
        _GLOBAL[TORCH] = _Torch(sys.modules["torch"].default_generator)
    return dict(_GLOBAL)


def no_draw(function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function that replaces the global states, so that it hides no draw and is none."""

    @functools.wraps(function)
    def replace(*arguments: P.args, **options: P.kwargs) -> None:
        for each in _GLOBAL.values():
            each.look()
        function(*arguments, **options)
        for each in _GLOBAL.values():
            each.excuse()

    return replace
