"""The description of a collective call, by which ranks check that they make the same one."""

from collections.abc import Mapping
from typing import Any

import xxhash


class Call:
    """The name of a collective, and the arguments that must be the same on every rank."""

    __slots__ = ("details", "signature", "what")

    def __init__(self, what: str, details: Mapping[str, Any] | None = None) -> None:
        self.what = what
        self.details = {key: repr(value) for key, value in (details or {}).items()}
        text = repr((what, sorted(self.details.items())))
        self.signature = xxhash.xxh3_64_intdigest(text.encode()) >> 1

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
        parts = (f"{k} {self.details[k]}" if k in self.details else f"no {k}" for k in keys)
        return f"{self.what} with {', '.join(parts)}"
