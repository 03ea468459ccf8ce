"""Read, write and seed the global generators in a microsecond or two each.

Python and NumPy take 20 and 120 microseconds to hand out a state and take it back, so the words of
their Mersenne Twisters are copied where they lie, once those have been found there.

`Swap` calls this around each training batch, and `watching` to detect draws. It is not thread-safe.
"""

import ctypes
import functools
import random
import struct
import sys
from typing import Any, Protocol

import numpy as np
from numpy.random import standard_normal  # by name, so that `hpcload verify` leaves it alone
from xxhash import xxh3_64_intdigest

_NUMPY: Any = np.random  # whose type stubs lack some of its public functions
_WORDS = 624
_BYTES = 4 * _WORDS  # the index of the next word takes four more
_SPENT = struct.pack("i", _WORDS)
_MOST_BLOCKS = 8192  # of words, through which a stream is searched: about 30 ms


class Stream(Protocol):
    """One global generator. `Swap` and `watching` call it. It is not thread-safe."""

    def get(self) -> Any:
        """Return the state."""

    def set(self, state: Any) -> None:
        """Undo `get`."""

    def digest(self, state: Any, salt: int) -> int:
        """Hash a state to 64 bits."""

    def seed(self, key: int) -> None:
        """Start the stream that 32 bits name."""

    def follows(self, key: int) -> bool:
        """Tell whether it is still on that stream, or else has been seeded or set since."""


def _memory(address: int) -> memoryview:
    return memoryview((ctypes.c_char * (_BYTES + 4)).from_address(address)).cast("B")


class _Twister:
    """A generator of our own, which makes the words that a seed stands for."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self._legacy = np.random.RandomState(self._bits)
        self._words = _memory(self._bits.ctypes.state_address)[:_BYTES]

    def words(self, key: int) -> memoryview:
        self._legacy.seed(key)
        return self._words

    def reaches(self, key: int, words: bytes) -> bool:
        self._legacy.seed(key)
        for _ in range(_MOST_BLOCKS):
            if self._words.tobytes() == words:
                return True
            self._bits.random_raw(_WORDS, output=False)
        return False


_TWISTER = _Twister()


class PythonStream:
    """The generator behind the functions of `random`."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]

    def get(self) -> Any:
        return self._generator.getstate()

    def set(self, state: Any) -> None:
        self._generator.setstate(state)

    def digest(self, state: Any, salt: int) -> int:
        return xxh3_64_intdigest(repr(state).encode(), salt)

    def seed(self, key: int) -> None:
        self.set((random.Random.VERSION, (*_TWISTER.words(key).cast("I"), _WORDS), None))

    def follows(self, key: int) -> bool:
        words = self._generator.getstate()[1][:_WORDS]
        return _TWISTER.reaches(key, struct.pack(f"{_WORDS}I", *words))


class _PythonInPlace(PythonStream):
    """CPython keeps the index and then the words right after the object's header."""

    def __init__(self) -> None:
        super().__init__()
        self._memory = _memory(id(self._generator) + object.__basicsize__)

    def is_in_place(self) -> bool:
        *words, index = self._generator.getstate()[1]
        return self._memory == struct.pack(f"i{_WORDS}I", index, *words)

    def get(self) -> Any:
        return self._memory.tobytes(), self._generator.gauss_next

    def set(self, state: Any) -> None:
        self._memory[:], self._generator.gauss_next = state

    def digest(self, state: Any, salt: int) -> int:
        return xxh3_64_intdigest(state[0], salt)

    def seed(self, key: int) -> None:
        self._memory[:] = _SPENT + _TWISTER.words(key)
        self._generator.gauss_next = None


class NumpyStream:
    """The generator behind the functions of `np.random`, which a program may have given `bits`."""

    def __init__(self, bits: Any) -> None:
        self.bits = bits

    def get(self) -> Any:
        return np.random.get_state(legacy=False)

    def set(self, state: Any) -> None:
        if _NUMPY.get_bit_generator() is self.bits:
            np.random.set_state(state)

    def digest(self, state: Any, salt: int) -> int:
        values = [np.asarray(each).tolist() for each in state["state"].values()]
        return xxh3_64_intdigest(repr(values).encode(), salt)

    def seed(self, key: int) -> None:
        self.set(np.random.RandomState(type(self.bits)(key)).get_state(legacy=False))

    def follows(self, key: int) -> bool:
        return True  # there is no telling


@functools.lru_cache(1)
def _words_and_index(memory: bytes) -> tuple[list[int], int]:
    *words, index = memoryview(memory).cast("I").tolist()
    return words, index


class _NumpyInPlace(NumpyStream):
    """Copies MT19937's words directly. NumPy may also cache the second of a pair of normals."""

    def __init__(self, bits: Any) -> None:
        super().__init__(bits)
        self._memory = _memory(bits.ctypes.state_address)

    def is_in_place(self) -> bool:
        state = self.bits.state["state"]
        return bool(self._memory == state["key"].tobytes() + struct.pack("i", state["pos"]))

    def get(self) -> Any:
        memory = self._memory.tobytes()
        normal = standard_normal()
        was_cached = self._memory.tobytes() == memory  # any other draw moves the index
        state: tuple[bytes, float | None] = memory, None
        if was_cached:
            state = memory, normal
        self.set(state)
        return state

    def set(self, state: Any) -> None:
        memory, normal = state
        if _NUMPY.get_bit_generator() is not self.bits:
            return
        if normal is None:
            with self.bits.lock:
                self._memory[:] = memory
            _NUMPY.set_bit_generator(self.bits)  # which drops the cached normal
        else:
            _NUMPY.set_state(("MT19937", *_words_and_index(memory), 1, normal))

    def digest(self, state: Any, salt: int) -> int:
        return xxh3_64_intdigest(state[0], salt)

    def seed(self, key: int) -> None:
        np.random.seed(key)

    def follows(self, key: int) -> bool:
        return _TWISTER.reaches(key, self._memory[:_BYTES].tobytes())


class TorchStream:
    """One of PyTorch's default generators: the CPU's, or a GPU's."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self.get = generator.get_state
        self.set = generator.set_state
        self.seed = generator.manual_seed
        self._state_type = ctypes.c_char * generator.get_state().nbytes

    def digest(self, state: Any, salt: int) -> int:
        return xxh3_64_intdigest(self._state_type.from_address(state.data_ptr()), salt)

    def follows(self, key: int) -> bool:
        return bool(self._generator.initial_seed() == key)


def _python() -> PythonStream:
    if sys.implementation.name == "cpython" and random.Random.__basicsize__ > _BYTES:
        in_place = _PythonInPlace()
        if in_place.is_in_place():
            return in_place
    return PythonStream()


def _numpy(bits: Any) -> NumpyStream:
    if type(bits) is np.random.MT19937:
        in_place = _NumpyInPlace(bits)
        if in_place.is_in_place():
            return in_place
    return NumpyStream(bits)


class Libraries:
    """Finds the global generators, which grow in number as PyTorch and CUDA come into use."""

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._found_for: tuple[Any, ...] = ()

    def streams(self) -> list[Stream]:
        """Return those that there are now, always in the same order."""
        bits = _NUMPY.get_bit_generator()
        torch: Any = sys.modules.get("torch")
        has_cuda = torch is not None and torch.cuda.is_initialized()
        if (bits, torch, has_cuda) != self._found_for:
            self._found_for = bits, torch, has_cuda
            self._streams = [_python(), _numpy(bits)]
            if torch is not None:
                self._streams.append(TorchStream(torch.default_generator))
            if has_cuda:  # all of them, since a model may be on another GPU than the current one
                self._streams += map(TorchStream, torch.cuda.default_generators)
        return self._streams
