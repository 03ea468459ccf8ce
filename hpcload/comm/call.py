"""The description of a collective call, by which ranks check that they make the same one."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

_OPEN = 1 << 62  # above any other signature, so the maximum shows that some rank has an open call


class Call:
    """The name of a collective, and the arguments that must be the same on every rank.

    Sync points compare only its `signature`, a hash. The rest is for the error if those differ.
    """

    __slots__ = ("details", "signature", "what")

    def __init__(self, what: str, details: Mapping[str, Any] | None = None) -> None:
        self.what = what
        self.details = {key: repr(value) for key, value in (details or {}).items()}
        text = repr((what, sorted(self.details.items())))
        self.signature = xxhash.xxh3_64_intdigest(text.encode()) >> 2

    def contrast(self, other: "Call") -> tuple[str, str]:
        """Describe this call and a different one, each by what sets it apart."""
        if self.what != other.what:
            return self.what, other.what
        keys = [
            key
            for key in self.details | other.details
            if self.details.get(key) != other.details.get(key)
        ]
        return self.describe(keys[:3]), other.describe(keys[:3])

    def describe(self, keys: list[str]) -> str:
        """Name the call, and the arguments `keys`."""
        parts = []
        for key in keys:
            if key in self.details:
                parts.append(f"{key} {self.details[key]}")
            else:
                parts.append(f"no {key}")
        return f"{self.what} with {', '.join(parts)}"


class OpenCall(Call, abc.ABC):
    """A collective that only some ranks need make. The rest answer it from any other collective.

    If all make it, it costs what any call does. If not, the open calls are pickled and shown to
    every rank, `arbitrate` runs, and then each rank tries its own call again.
    """

    def __init__(self, what: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(what, details)
        self.signature |= _OPEN

    @abc.abstractmethod
    def arbitrate(self, world: Any, calls: Sequence[Any]) -> None:
        """Choose among the ranks' open `calls`, which has None for a rank in another collective.

        The main thread of every rank calls this, on the lowest rank's open call, from within the
        collective that it is in. All must choose the same or raise the same error. A rank whose own
        call is not the chosen one must make that one now.
        """
