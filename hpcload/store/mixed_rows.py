"""What a loader needs of a mixture, to resume it with other sources."""

import abc

from hpcload.store.rows import FINGERPRINT_ROWS, Blend, Rows
from hpcload.store.schema import Name

SOURCE = "source"
FINGERPRINT = "a mixture"
FIRST_DIGEST = 8  # characters of a source's fingerprint that every mixture computes
_HASHED_ROWS = 1024  # over all sources, though at least two of each


def hashed_rows(sources: int) -> int:
    """Return about how many rows of each source to hash. Stored loader states depend on it."""
    return min(max(_HASHED_ROWS // sources, 2), FINGERPRINT_ROWS)


class MixedRows(Rows):
    """The rows of several sources end to end, with the field "source". See `views.mixture`.

    A loader calls these methods on the training loop's thread, as it saves or loads its state.
    None is collective.
    """

    blend: Blend

    def fingerprint(self, hashed: int = FINGERPRINT_ROWS) -> str:
        """Return a constant: the sources may change, so states hold `source_fingerprints`."""
        return FINGERPRINT

    @abc.abstractmethod
    def source_fingerprints(self) -> list[str]:
        """Hash some rows of each source. Loader states store these, so they never change.

        Each is a chain of digests, of the first and last row and then of the rows halfway between
        those so far. The fewer the sources, the longer the chain, so of two fingerprints of the
        same data one begins with the other.
        """

    @abc.abstractmethod
    def code_sources(self, names: tuple[str, ...]) -> bool:
        """Make `names` the categories of the field "source", and tell whether any code has moved.

        A loader calls it on the loop's thread as it resumes, since a model may have learnt the
        codes. Batches that were made ahead must then be made again. Mixtures with the same names
        in the same order, as for validation, take the codes too, unless they have been resumed.
        """

    @abc.abstractmethod
    def renumbered_fields(self, number: int) -> list[Name]:
        """Return the fields in which the mixture's codes are not a source's own."""
