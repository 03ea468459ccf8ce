"""Separate the ranks' reports ("news") from their other output. `comm.supervision` writes them."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

_LONGEST = 4096  # bytes of a line of news


def new_mark() -> str:
    """Return a random prefix for one job's news, which no other output will contain."""
    return f"\x1e{secrets.token_hex(8)}:"


class NewsFilter:
    """Removes the lines with `mark` from a stream. `feed` calls `hear` with each, on its thread."""

    def __init__(self, mark: str, hear: Callable[[dict[str, Any]], None]) -> None:
        self._mark = mark.encode()
        self._hear = hear
        # Slurm may put the rank's number before a line.
        self._line = re.compile(rb"(?:^ *\d+: )?%b(\d{1,4})(\{.*)\n" % self._mark, re.M)
        self.held = b""  # what may be the start of a line of news

    def feed(self, chunk: bytes) -> bytes:
        """Return the output that is now known not to be news."""
        text = self._line.sub(self._take, self.held + chunk)
        start = text.rfind(self._mark[:1], max(len(text) - _LONGEST, 0))
        tail = text[start:]
        if start < 0 or b"\n" in tail or not self._mark.startswith(tail[: len(self._mark)]):
            start = len(text)
        self.held = text[start:]
        return text[:start]

    def _take(self, line: re.Match[bytes]) -> bytes:
        news = _parse(line[2], int(line[1]))
        if news is not None:
            self._hear(news)
            return b""
        # The launcher has put another rank's output within it.
        if line[2].startswith(b'{"kind": "done"'):
            self._hear({"kind": "done"})
        return line[2] + b"\n"


def _parse(text: bytes, length: int) -> dict[str, Any] | None:
    if len(text) != length:
        return None
    try:
        return dict(json.loads(text))
    except ValueError:
        return None
