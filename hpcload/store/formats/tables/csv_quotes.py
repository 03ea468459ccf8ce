"""Which bytes of a CSV file lie in quoted cells, so that it can be cut and parsed in chunks."""

import numpy as np
from numpy.typing import NDArray

from hpcload.store.schema import Indices

_QUOTE = ord('"')
_SPACE = ord(" ")


def _runs(mask: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


class Quotes:
    """The quotes of whole lines. Only one at the start of a cell opens a quoted cell: not 5"."""

    def __init__(self, data: bytes, delimiter: str) -> None:
        self._starts = np.empty(0, np.int64)
        self._toggles = np.empty(0, bool)
        if b'"' not in data:
            return
        text = np.frombuffer(b"\n" + data, np.uint8)
        starts, stops = _runs(text == _QUOTE)
        starts = starts[(stops - starts) % 2 == 1]  # pairs of quotes change nothing
        before = text[starts - 1]
        # At the start of a cell a quote opens or closes. Elsewhere it closes, or is plain text.
        self._toggles = np.isin(before, list(f"{delimiter}\r\n".encode()))
        spaced = before == _SPACE
        if spaced.any():
            gaps = _runs(text == _SPACE)[0]
            gaps = gaps[gaps.searchsorted(starts[spaced]) - 1]
            self._toggles[spaced] = text[gaps - 1] == ord(delimiter)
        self._starts = starts - 1

    def within(self, places: Indices, begins_quoted: bool = False) -> NDArray[np.bool_]:
        """Return which of these byte positions lie in a quoted cell."""
        # Count the toggles since the last quote that can only close. Odd means within quotes.
        count = np.cumsum(self._toggles) + begins_quoted
        count -= np.maximum.accumulate(np.where(self._toggles, 0, count))
        states = np.append(begins_quoted, count % 2 == 1)
        return states[self._starts.searchsorted(places)]


def without_spaces(data: bytes, delimiter: str) -> bytes:
    """Return whole rows without the spaces that follow a delimiter, which pyarrow would keep."""
    if b" " not in data:
        return data
    text = np.frombuffer(data, np.uint8)
    spaces = text == _SPACE
    starts = np.flatnonzero((text[:-1] == ord(delimiter)) & spaces[1:]) + 1
    if len(starts):
        starts = starts[~Quotes(data, delimiter).within(starts)]
    if not len(starts):
        return data
    stops = _runs(spaces)[1]
    steps = np.zeros(len(text) + 1, np.int8)
    steps[starts] = 1
    steps[stops[stops.searchsorted(starts)]] = -1
    kept: NDArray[np.uint8] = text[np.cumsum(steps[:-1], dtype=np.int8) == 0]
    return kept.tobytes()
