"""Drive a `Checkpointer` as a Run does, but with every choice in the test's hands."""

import contextlib

import numpy as np

from hpcload.checkpoint.state import State
from hpcload.run.checkpointer import Checkpointer


class Job:
    """`state["at"]` says which save a state is from. `resumed` is what `open` returned."""

    def __init__(self, world, directory, state, keep, start_from):
        self.world = world
        self.state = {"at": {"mark": None}, **state}
        self.checkpointer = Checkpointer(world, directory, State(self.state), keep, start_from)

    @property
    def mark(self):
        return self.state["at"]["mark"]

    def start(self, step, mark=None, length=0, **options):
        self.state["at"]["mark"] = step if mark is None else mark
        facts = {"step": step, "monitor": {"length": length}}
        return self.checkpointer.save(step, facts, [], **options)

    def save(self, step, mark=None, **options):
        self.world.barrier()  # the others may still be looking at the folder
        path = self.start(step, mark, **options)
        self.checkpointer.wait()
        return path

    def confirm(self):
        self.world.barrier()
        self.checkpointer.confirm()
        self.checkpointer.wait()


@contextlib.contextmanager
def job(world, directory, state=None, *, keep=3, start_from=None, final=None):
    made = Job(world, directory, state or {}, keep, start_from)
    world.barrier()
    with contextlib.closing(made.checkpointer):
        made.resumed = made.checkpointer.open(final)
        yield made
    world.barrier()


def on_first(world, action):
    world.barrier()
    if world.rank == 0:
        action()
    world.barrier()


def steps_kept(directory):
    """Return the steps in the order of saving."""
    names = sorted(path.name for path in directory.glob("checkpoints/*[0-9]"))
    return [int(name.split("-")[-1]) for name in names]


def flip(path):
    data = bytearray(path.read_bytes())
    # A manifest's middle may be the last digit of a timing, which can change and parse the same.
    at = data.index(b', "best_loss"') - 1 if path.suffix == ".json" else len(data) // 2
    data[at] ^= 1
    path.write_bytes(data)


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).random(nbytes // 8)
