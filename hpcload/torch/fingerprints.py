"""Notice writes that move no version counter, as those through `.data` and `.numpy()` do."""

import xxhash

from hpcload.trees.arrays import Bytes

_SAMPLED = 32  # elements of a tensor


class Fingerprint:
    """Of a tensor's `memory`: a few elements, which cost nothing to read, or a hash of all."""

    def __init__(self, memory: Bytes, itemsize: int) -> None:
        self._memory = memory
        elements = memory.view(f"V{itemsize}")
        stride = len(elements) // _SAMPLED | 1  # odd, so as not to stay in one column
        self._sampled = elements[::stride]
        self._sample = b""
        self._hash: int | None = None

    def take(self, whole: bool) -> None:
        """Note the present values."""
        self._sample = self._sampled.tobytes()
        self._hash = None
        if whole:
            self._hash = self._hash_all()

    def _hash_all(self) -> int:
        return xxhash.xxh3_64_intdigest(self._memory.data)

    def has_changed(self, whole: bool) -> bool:
        """Tell whether the values differ from those noted. `whole` reads all that was noted."""
        if self._sampled.tobytes() != self._sample:
            return True
        return whole and self._hash is not None and self._hash_all() != self._hash
