"""The probe that loaders, gradients and runs report to. It knows no framework.

`PROBE` is None unless `hpcload verify` has started the program, so a report costs one comparison.

It appends what it is told to this process's file (`records.py`), on the thread of the training
loop. After the last planned step it blocks until the command kills the process.
"""

import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.mpi import MPI
from hpcload.probe import leftovers, records
from hpcload.probe.draws import libraries
from hpcload.probe.draws.draws import DRAWS
from hpcload.probe.plan import LaunchPlan, Step, read_plan
from hpcload.probe.sketches import Sketch, sketch, sketch_rows

NORM = "the norm before clipping"
_ADAPTERS = {"torch": "hpcload.torch.probing"}  # by the framework's module
_MOST_UPDATES = 32  # in one step: a Run may count only epochs, or nothing
_BELOW_16_BITS = 0x1FFF  # what is 0 in a float32 that was float16 or bfloat16
_TELLING = 8  # values: fewer may be round by chance


class _Batch(NamedTuple):
    samples: list[int]
    fields: dict[str, Sketch]


class Probe:
    """Records each step, and stops the process after the last. For the loop's thread alone.

    A report that ends a step may never return. Nothing here is collective.
    """

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan
        self._rank: int | None = None
        self._adapters: set[str] = set()
        self._trains = False  # whether a model exists, so that draws are no longer its weights
        self._phase = 0
        self._run_step: Callable[[], int] | None = None
        self._own_step = 1  # outside a Run
        self._made = 0  # steps that count towards the plan's
        self._updates = Counter[int]()  # in this step, by trainer
        self._batches = 0  # in this step
        self._delivered: dict[object, _Batch] = {}  # each loader's latest
        self._consumed: list[_Batch] = []  # and not yet recorded
        self._trained_on: set[object] = set()
        self._sizes = Counter[str]()
        self._redirected = list(plan.redirected)
        self._is_coarse = False

    def start(self) -> None:
        """Call this as hpcload is imported."""
        DRAWS.mode = self.plan.draws
        DRAWS.job = int(self.plan.resumes)
        DRAWS.control = self.plan.control
        DRAWS.clock = self._step
        DRAWS.on_form = lambda form: self._write("draw", form=form)
        libraries.install()
        leftovers.watch_temporary_files(lambda path: self._write("leftover", path=path))

    def _write(self, kind: str, **facts: Any) -> None:
        records.append(self.plan.folder, kind, **facts)

    def join(self) -> None:
        """Start recording, once the program uses hpcload. Repeated calls do no harm."""
        for framework, adapter in _ADAPTERS.items():
            if framework in sys.modules and framework not in self._adapters:
                self._adapters.add(framework)
                importlib.import_module(adapter).install(self)
        if self._rank is not None:
            return
        self._rank = MPI.COMM_WORLD.rank
        for path in leftovers.segments(os.getpid()):
            self._write("leftover", path=path)
        self._write("rank", rank=self._rank, size=MPI.COMM_WORLD.size)
        if MPI.COMM_WORLD.size != self.plan.ranks:
            self._end("ranks")

    def _step(self) -> Step:
        """Return the step that is under way."""
        if self._run_step is None:
            return Step(self._phase, self._own_step)
        return Step(self._phase, self._run_step() + 1)

    def _begin_aligning(self) -> None:
        DRAWS.begin_batch()
        if not DRAWS.is_open:
            libraries.begin_aligning()

    def _end(self, why: str) -> NoReturn:
        """Wait to be killed, so that no `finally` block, exit handler or later command runs."""
        self._write("end", why=why)
        while True:
            time.sleep(1)

    # Loaders

    def batch_size(self, samples: int, asked: int) -> int:
        """Return the global batch size for a loader over so many `samples`: the leader's."""
        self.join()
        place = f"{samples} {self._step()}"
        self._sizes[place] += 1
        key = f"{place} {self._sizes[place]}"
        self._write("size", key=key, size=asked)
        return self.plan.sizes.get(key, asked)

    def deliver(self, loader: object, samples: NDArray[Any], fields: Mapping[str, Any]) -> None:
        """Record that a loader gives this rank `samples`. `fields` have a row for each."""
        listed = samples.tolist()
        sketches = {name: sketch_rows(rows, listed) for name, rows in fields.items()}
        self._delivered[loader] = _Batch(listed, sketches)
        self.begin_batch()

    def begin_batch(self) -> None:
        """Align the draws that follow, if the program has a model by now."""
        self.join()
        # An adapter itself tells a model's first weights from other draws.
        if self._trains or self._adapters:
            self._begin_aligning()

    def consume(self, loader: object, samples: NDArray[Any]) -> None:
        """Record that a step follows these `samples`, which need not be the last delivered."""
        batch = self._delivered.pop(loader, None)
        if batch is None or batch.samples != samples.tolist():
            batch = _Batch(samples.tolist(), {})
        self._consumed.append(batch)
        self._trained_on.add(loader)

    def run_out(self, loader: object) -> None:
        """Called when a loop over a loader's `epochs` or `steps` has ended."""
        if self._made and loader in self._trained_on:
            self._end("loop")

    # Gradients

    def add_trainer(self) -> None:
        """Called when an optimizer, a `Gradients` or a Run is made."""
        self.join()
        self._trains = True

    def note_coarse(self) -> None:
        """Record that the program computes with fewer bits than float32 has."""
        if not self._is_coarse:
            self._is_coarse = True
            self._write("coarse")

    def note_precision(self, gradients: Iterable[NDArray[Any]]) -> None:
        """Tell from a rank's own gradients whether they have passed through 16 bits."""
        for each in gradients:
            if each.dtype != np.float32 or np.count_nonzero(each) < _TELLING:
                continue
            if not (np.ascontiguousarray(each).view(np.uint32) & _BELOW_16_BITS).any():
                self.note_coarse()

    def update(self, trainer: object, means: Mapping[Any, Any], norm: float | None = None) -> None:
        """Record the mean gradients that `trainer` is about to apply, as arrays or `Sharded`.

        In a follower they are overwritten with the leader's. All launches thus keep the same
        weights, and rounding cannot grow from step to step.
        """
        self.join()
        if self._run_step is None and id(trainer) in self._updates:
            self._own_step += 1
            self.forget_step()
        self._updates[id(trainer)] += 1
        count = self._updates.total()
        suffix = ""
        if count > 1:
            suffix = f" of update {count}"
        named = {f"{name!r}{suffix}": value for name, value in means.items()}
        sketches = {name: sketch(value) for name, value in named.items()}
        if norm is not None:
            sketches[NORM + suffix] = sketch(norm)
        step = self._step()
        self._record(step, gradients=sketches)
        if self.plan.gradients is not None:
            records.load_gradients(self.plan.gradients, step, named)
        elif self.plan.last is None:
            records.save_gradients(self.plan.folder, step, self._rank or 0, named)
        self._begin_aligning()
        if self._run_step is None and count == 1:
            self._count_step(step)
        elif count >= _MOST_UPDATES:
            self._end("steps")

    def exchange(self, method: str, arrays: Mapping[Any, Any]) -> None:
        """Record a round of training that is not meant to equal one process's, and its result."""
        self.join()
        self._write("method", method=method)
        self._consumed += self._delivered.values()
        self._delivered.clear()
        step = self._step()
        self._record(step, state={repr(name): sketch(value) for name, value in arrays.items()})
        if self._run_step is None:
            self._own_step += 1
            self.forget_step()
            self._count_step(step)

    # Runs

    def redirect(self, folder: Path) -> Path:
        """Return the scratch folder that stands for a run's, which is an absolute path."""
        self.join()
        if self.locate(folder) == folder:
            self._redirected.append(str(folder.resolve()))
            self._write("run", folder=str(folder.resolve()))
        return self.locate(folder)

    def locate(self, path: Path) -> Path:
        """Return where a path lies now, which is elsewhere if it is within a run's folder."""
        whole = path.resolve()
        for number, folder in enumerate(self._redirected):
            if whole.is_relative_to(folder):
                return Path(self.plan.runs, str(number), whole.relative_to(folder))
        return path

    def enter_run(self, steps_done: Callable[[], int], state: Mapping[str, Any]) -> None:
        """Called once a run has been restored. From now on the run counts the steps."""
        self.add_trainer()
        self._phase += 1
        self._run_step = steps_done
        self.forget_step()
        self._write("entry", state={name: sketch(value) for name, value in state.items()})
        self._begin_aligning()

    def step(self, state: Mapping[str, Any] | None) -> bool:
        """Record a step that the run has counted. Return whether it must now save and stop.

        `state` has the leaves that a checkpoint would, or is None while gradients accumulate.
        """
        step = Step(self._phase, self._step().number - 1)
        sketches = {name: sketch(value) for name, value in (state or {}).items()}
        self._record(step, state=sketches, draws=DRAWS.take_digest())
        self.forget_step()
        if state is not None:
            self._count_step(step)
        return step == self.plan.stop

    def forget_step(self) -> None:
        """Begin a new step, or the same one again, as after a repeat that a rerun takes back."""
        self._updates.clear()
        self._batches = 0
        if self._run_step is not None:
            self._consumed = []
        DRAWS.begin_batch()

    def leave_run(self, stopped: bool) -> None:
        """Called when the run has ended without an error, or has `stopped` as preempted."""
        if stopped:
            self._end("stop")
        if self._made:
            self._end("loop")
        self._phase += 1
        self._run_step = None
        self._own_step = 1
        self.forget_step()

    def _record(self, step: Step, **facts: Any) -> None:
        batches = dict(enumerate(self._consumed, self._batches))
        self._batches += len(batches)
        self._consumed = []
        self._write("step", step=step, batches=batches, aligned=DRAWS.is_open, **facts)

    def _count_step(self, step: Step) -> None:
        self._made += 1
        last = self.plan.last
        if last is None:
            is_done = self._made >= self.plan.steps
        else:
            is_done = step >= last
        if is_done:
            self._end("steps")


def _from_environment() -> Probe | None:
    plan = read_plan()
    if plan is None:
        return None
    return Probe(plan)


PROBE = _from_environment()
