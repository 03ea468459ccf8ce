"""The evidence so far of whether a loader is trained on, or only evaluated.

Each `Position` owns a `Role`. The `Feed` reads it to choose the loaders that a step consumes.
"""


class Role:
    """Tells a loader that feeds the steps from one that is only looked at."""

    def __init__(self) -> None:
        self.trains = False  # a step has consumed one of its batches
        self.leads = False  # it has fed a step alone, or two steps as the first loader
        self.recurs = False  # it has begun a pass before each of the last two steps
        self._delivered_at: int | None = None  # the Run's step, unless it was passed over since

    def note_delivery(self, step: int) -> None:
        """Called at its first batch since the last step."""
        self._delivered_at = step

    def note_new_pass(self, step: int, rounds_ago: int) -> None:
        """Called when a pass begins, though no step has consumed from the one `rounds_ago`."""
        recent = self._delivered_at is not None and step <= self._delivered_at + 1
        self.recurs = recent and rounds_ago == 1

    def pass_over(self) -> None:
        """Called when the batches delivered so far were only looked at."""
        self._delivered_at = None
        self.recurs = False
