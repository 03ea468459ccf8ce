"""What a window needs of the place where one rank sums its adds."""

from typing import Any, Protocol

from numpy.typing import NDArray


class Accumulator(Protocol):
    """One rank's sums of weight * gradient, laid out by a `Layout`. It never waits for a rank.

    Only its `Window` calls these methods, one at a time. That is on the program's thread, but for
    `put` during a backward pass, which may come on autograd's while the program's waits. A step is
    any number of adds, each a `begin` and then a `put` or `put_stable` for some of the arrays,
    followed by `seal`, the transport's exchange and `clear`.
    """

    results: list[Any]  # each array's mean, flat, from the exchange until the next `put`
    not_finite: int | None  # the first array in which NaN or infinity has been noticed

    def begin(self, weight: float, total: float) -> None:
        """Start an add of `weight`, which brings this rank's to `total`."""

    def put(self, k: int, values: Any, scale: float) -> None:
        """Add `scale` times array `k`, which may be read until `flush`, `begin` or `seal`."""

    def put_stable(self, k: int, values: Any) -> None:
        """Add array `k`, which may be read until `begin` or `clear`."""

    def flush(self) -> None:
        """Release the arrays that have been `put`."""

    def seal(self, total: float) -> NDArray[Any] | None:
        """Make the sums ready to be read, with zeros for arrays that were left out.

        Return any numbers that the step's sync point is to sum in place.
        """

    def clear(self) -> None:
        """Forget the adds, and leave `results` as they are."""
