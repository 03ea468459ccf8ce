"""How many steps a program takes on a batch, which tells whether another will follow.

A GAN, for one, takes two optimizer steps on a batch. `RankStreams` counts them here, to know
whether to go back to the rank's own random numbers after a step. Checkpoints store the fields.
"""

from dataclasses import dataclass

_MEMORY = 64  # batches: a generator or a penalty may have a step at only every so many


@dataclass
class Cadence:
    """Counts of updates and of `run.step`: on this batch, and the most on any recent one."""

    updates: int = 0
    run_steps: int = 0
    most_updates: int = 0
    most_run_steps: int = 0
    age: int = 0  # batches since one had the most
    is_known: bool = False  # or else the most are guessed, since no batch is complete

    def end_batch(self) -> None:
        """Learn from the batch, if it has had a step."""
        updates = self.updates
        run_steps = self.run_steps
        if not (updates or run_steps):
            return
        has_most = updates >= self.most_updates and run_steps >= self.most_run_steps
        if has_most or not self.is_known or self.age >= _MEMORY:
            self.most_updates = updates
            self.most_run_steps = run_steps
            self.age = 0
        else:
            self.most_updates = max(self.most_updates, updates)
            self.most_run_steps = max(self.most_run_steps, run_steps)
            self.age += 1
        self.is_known = True
        self.updates = 0
        self.run_steps = 0
