"""Advice on the batch size, from readings of throughput and memory."""

import statistics
from collections import deque
from typing import Any

_READINGS = 100
_MEMORY_FULL = 0.9
_MEMORY_AMPLE = 0.6
_MIN_SPEED_UP = 1.02  # less is noise


class Advisor:
    """Suggests a larger batch while throughput grows and memory allows, and else a smaller one.

    A reading is (samples a second, the highest used fraction of any node's memory limit).
    """

    def __init__(self) -> None:
        self.readings: deque[tuple[float, float]] = deque(maxlen=_READINGS)
        self._fresh = 0  # readings since the last advice
        self._size: int | None = None
        self._at_size = 0  # readings since the size changed
        self._smaller: tuple[int, float] | None = None  # the last smaller size, and its throughput
        self._throughput = 0.0

    def read(self, throughput: float, memory: float) -> None:
        """Take a reading."""
        self.readings.append((throughput, memory))
        self._fresh += 1

    def advise(self, size: int, memory: float | None = None) -> int | None:
        """Return the size to use, given that the readings since the last advice were at `size`."""
        if size != self._size:
            self._smaller = None
            if self._size is not None and size > self._size and self._throughput:
                self._smaller = self._size, self._throughput
            self._size = size
            self._at_size = 0
            self._throughput = 0.0
        fresh = self._fresh
        self._fresh = 0
        self._at_size += fresh
        if not self._at_size:
            return None
        readings = list(self.readings)[-self._at_size :]
        self._throughput = statistics.median(throughput for throughput, _ in readings)
        if memory is None:
            memory = max(share for _, share in readings[-max(fresh, 1) :])
        if memory > _MEMORY_FULL:
            return max(size * 4 // 5, 1)
        stalled = self._smaller is not None and self._throughput < _MIN_SPEED_UP * self._smaller[1]
        if memory < _MEMORY_AMPLE and not stalled:
            return max(size * 6 // 5, size + 1)
        return size

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        place = self._fresh, self._size, self._at_size, self._smaller, self._throughput
        return {"readings": list(self.readings), "place": place}

    def restore(self, state: dict[str, Any]) -> None:
        """Undo `state`."""
        self.readings.extend(state["readings"])
        self._fresh, self._size, self._at_size, self._smaller, self._throughput = state["place"]
