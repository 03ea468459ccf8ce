"""Training loops that are put together from parts, by a seed.

Each part appends to a trace in the state, so a part that a rerun repeats or loses shows.
"""

import dataclasses
import itertools
import random

import numpy as np

from hpcload import Gradients, Loader, Run, Sampler

PLACES = "first", "top", "before", "between", "after", "bottom", "last"
LOOKS = "whole", "few", "one"


@dataclasses.dataclass(frozen=True)
class Shape:
    outer: str
    second: str | None  # how a second loader is trained on
    sampler: bool
    break_every: int
    accumulate: int
    code: tuple[str, ...]  # the places at which the program changes its state
    saves: tuple[str, ...]
    evaluations: tuple[tuple[str, str, str], ...]  # where, of which loader, and how much
    preemptible: bool
    skips: bool
    urgent: bool  # whether saves wait for no better place, as on preemption

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)

        def some(options, chance):
            return tuple(each for each in options if rng.random() < chance)

        outer = rng.choice(["epochs", "epochs", "while", "while", "steps", "next", "kept"])
        passes = outer in ("epochs", "while")
        seconds = ["zip", "next", "alternate", "nested"] + ["turn", "turn", "phase"] * passes
        second = rng.choice(seconds) if rng.random() < 0.6 else None
        readers = ["saved", "unsaved"] + ["train"] * (outer in ("epochs", "steps"))
        return cls(
            outer=outer,
            second=second,
            sampler=outer != "steps" and rng.random() < 0.25,
            break_every=rng.choice([0, 0, 2, 3]) * passes,
            accumulate=rng.choice([0, 1, 1, 2]),
            code=some(PLACES, 0.7),
            saves=some(["top", "before", "after", "bottom"], 0.2),
            evaluations=tuple(
                (x, rng.choice(readers), rng.choice(LOOKS)) for x in some(PLACES, 0.2)
            ),
            preemptible=rng.random() < 0.3,
            skips=rng.random() < 0.15,
            urgent=rng.random() < 0.5,
        )


class Program:
    """One job. `on_place` is called wherever it might be killed."""

    def __init__(self, world, shape, on_place=lambda run: None):
        self.world = world
        self.shape = shape
        self.on_place = on_place
        self.train = self.make(range(14), shape.sampler)
        self.other = self.make(range(100, 110), shape.sampler)
        self.readers = {"train": self.train, "saved": self.make(range(200, 212))}
        self.readers["unsaved"] = self.make(range(300, 312), shuffle=False)
        self.w = np.ones(1)
        self.own = {"trace": "", "draws": "", "passes": 0, "added": 0}
        self.rng = np.random.default_rng(0)
        self.grads = Gradients(world, {"w": self.w})
        np.random.seed(0)

    def make(self, data, sampler=False, shuffle=True):
        world = self.world
        if sampler:
            return Sampler(len(data), world.rank, world.size, global_batch_size=4, seed=data[0])
        return Loader(world, data, global_batch_size=4, workers=0, shuffle=shuffle)

    def note(self, *event):
        self.own["trace"] += f"{event}\n"

    def whole(self, batch):
        return sorted(itertools.chain(*self.world.comm.allgather([int(k) for k in batch])))

    def place(self, name):
        shape = self.shape
        run = self.run
        now = name not in ("before", "between", "after") or run.global_step % 3 == 1
        if name in shape.code:
            self.note(name, int(self.rng.integers(1000)))
            # These depend on the rank count, so they are kept apart.
            self.own["draws"] += f"{name} {self.world.comm.allgather(np.random.randint(1000))}\n"
            self.w *= 0.5
        for where, reader, amount in shape.evaluations:
            # A look before every new pass of one batch could only be a second source of the step.
            feeds = (shape.outer, name, reader) == ("next", "top", "unsaved")
            if where == name and now and not feeds and (reader, name) != ("train", "first"):
                count = {"whole": None, "few": 2, "one": 1}[amount]
                batches = itertools.islice(self.readers[reader], count)
                self.note("evaluate", [self.whole(batch) for batch in batches])
        self.on_place(run)
        if name in shape.saves and now and not self.own["added"]:
            run.save()
            self.on_place(run)

    def step(self, *batches):
        self.place("before")
        rows = [self.whole(batch) for batch in batches]
        self.note("step", self.run.global_step, rows)
        if self.shape.accumulate:
            self.grads.add({"w": np.full(1, float(sum(rows[0])))}, weight=1)
            self.own["added"] += 1
            if self.own["added"] == self.shape.accumulate:
                self.update()
        self.place("between")
        self.run.log({"sum": sum(rows[0])})
        self.run.step()
        self.place("after")
        if self.shape.skips and not self.shape.sampler and self.run.global_step == 3:
            self.train.skip(2)

    def update(self):
        self.w += (2 * self.grads.reduce()["w"]).round()
        self.own["added"] = 0

    def body(self, batch):
        second = self.shape.second
        if second == "next":
            self.step(batch, next(iter(self.other)))
        elif second == "nested":
            for inner in self.other:
                self.step(batch, inner)
        else:
            self.step(batch)
        if second == "alternate" and self.run.global_step % 3 == 1:
            self.step(next(iter(self.other)))

    def must_break(self):
        every = self.shape.break_every
        return every and self.run.global_step % every == 0

    def one_pass(self):
        self.place("top")
        if self.shape.second == "zip":
            for pair in zip(self.train, self.other, strict=False):
                self.step(*pair)
                if self.must_break():
                    break
        else:
            for batch in self.train:
                self.body(batch)
                if self.must_break():
                    break
        if self.shape.second == "turn":
            for batch in self.other:
                self.step(batch)
        self.place("bottom")

    def loop(self):
        outer = self.shape.outer
        if outer == "epochs":
            for _ in self.train.epochs(2):
                self.one_pass()
        elif outer == "while":
            while self.own["passes"] < 2:
                self.one_pass()
                self.own["passes"] += 1
        elif outer == "steps" and self.shape.second == "zip":
            for pair in zip(self.train.steps(7), self.other.steps(7), strict=False):
                self.step(*pair)
        elif outer == "steps":
            for batch in self.train.steps(6):
                self.body(batch)
        else:
            kept = (batch for _ in itertools.count() for batch in self.train)
            while self.own["passes"] < 6:
                self.place("top")
                self.body(next(kept if outer == "kept" else iter(self.train)))
                self.own["passes"] += 1

    def job(self, folder, **options):
        """Return all that the run has come to."""
        state = {"train": self.train, "other": self.other, "saved": self.readers["saved"]}
        state.update(w=self.w, own=self.own, rng=self.rng)
        with Run(self.world, folder, state=state, progress=False, **options) as self.run:
            if self.shape.preemptible:
                self.run.preemptible([])
            self.place("first")
            self.loop()
            if self.shape.second == "phase":
                self.note("next phase")
                for _ in self.other.epochs(2):
                    for batch in self.other:
                        self.step(batch)
            if self.own["added"]:
                self.update()
            self.place("last")
        return self.own["trace"].splitlines(), self.w.tolist(), self.run.global_step
