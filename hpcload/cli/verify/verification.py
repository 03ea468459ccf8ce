"""Choose the launches of `hpcload verify`, and reach a verdict from their comparisons.

`command.py` calls `Verification.run` once. It launches the program on all ranks, then on one, and
then with a stop and a resume, on all ranks and on one. A control launch is made only if a
comparison with one rank shows a difference.
"""

import itertools
import shutil
from pathlib import Path
from typing import Any

from hpcload.cli.verify import wording
from hpcload.cli.verify.compare import COARSE, FINE, NOISE_FACTOR, SAME_SUMS, Comparison, Gap, Noise
from hpcload.cli.verify.launching import Program
from hpcload.cli.verify.trace import Trace
from hpcload.probe.draws.draws import FREE, ORDER
from hpcload.probe.plan import ASYNCHRONOUS, FEDERATED, DrawMode, LaunchPlan, Step
from hpcload.probe.probe import NORM

AGREE = 0
DIFFER = 1
UNVERIFIED = 2

_UNRELATED = 0.5  # the relative gap between gradients that have little in common


class Verdict(Exception):
    """Ends the verification early."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def _require(trace: Trace, title: str) -> Trace:
    if trace.failure:
        raise Verdict(UNVERIFIED, wording.failure(trace, title))
    return trace


def _is_spoilt(trace: Trace) -> bool:
    """Tell whether aligned draws may have broken a launch, as by a mask that leaves nothing."""
    return bool(trace.forms) and (trace.failure.startswith("failed") or trace.has_only_zeros())


class Verification:
    """The unbroken launch on all ranks is the leader, and every other is compared with it."""

    _leader: Trace
    _alone: Trace  # on one rank

    def __init__(self, program: Program, scratch: Path, ranks: int, steps: int) -> None:
        self._program = program
        self._scratch = scratch
        self._ranks = ranks
        self._steps = steps
        self._numbers = itertools.count()
        self._noise: Noise | None = None
        self._notes: list[str] = []

    def run(self) -> str:
        """Print each result, and return the closing words if all agree. Else raise `Verdict`."""
        self._lead()
        self._check_one_rank()
        self._check_resumes()
        leader = self._leader
        notes = wording.of_draws(leader) + wording.of_noise(self._noise or {}, NOISE_FACTOR)
        if not leader.method:
            notes += wording.of_shares(leader)
        lines = [
            wording.paragraph(f"- {note}", "  ") for note in dict.fromkeys(self._notes + notes)
        ]
        return "\n".join(["All agree.", *lines])

    # Launches

    def _new_plan(self, draws: DrawMode) -> LaunchPlan:
        folder = self._scratch / str(next(self._numbers))
        return LaunchPlan(
            str(folder), str(folder / "runs"), self._ranks, self._steps, draws, {}, []
        )

    def _follow(self, leader: Trace, **changes: Any) -> Trace:
        """Launch the program to repeat the steps of `leader`, with some `changes` to its plan."""
        last = max(leader.steps)
        if leader.end == "loop":  # the probe ends a loop in time, so this one may run too long
            last = Step(last.phase, last.number + 1)
        gradients = None if leader.method else leader.plan.folder
        plan = self._new_plan(leader.plan.draws)
        plan = plan._replace(gradients=gradients, last=last, **changes)
        if plan.ranks != leader.plan.ranks:
            plan = plan._replace(sizes=leader.sizes)
        return self._program.launch(plan)

    def _launch_pair(self, draws: DrawMode) -> tuple[Trace, Trace | None]:
        """Return a leader, and its follower on one rank unless that would be of no use."""
        leader = self._program.launch(self._new_plan(draws))
        if leader.failure or not leader.steps or (draws != "free" and _is_spoilt(leader)):
            return leader, None
        if leader.method == FEDERATED:  # each rank has its own data
            return leader, None
        return leader, self._follow(leader, ranks=1)

    def _lead(self) -> None:
        title = wording.ranks(self._ranks)
        print(f"Running {self._steps:,} steps on {title}.", flush=True)
        leader, alone = self._launch_pair("rows")
        if _is_spoilt(leader) or (alone is not None and _is_spoilt(alone)):
            leader, alone = self._launch_pair("free")
        self._leader = _require(leader, title)
        if not leader.steps:
            raise Verdict(UNVERIFIED, wording.nothing_reported(leader))
        if alone is not None:
            self._alone = _require(alone, "1 rank")
        if leader.end != "steps":
            self._notes.append(
                f"The program had no more steps after step {max(leader.steps).number}."
            )
        if not leader.end:
            self._notes.append("It ran to its end once, and wrote whatever it writes there.")

    # Comparisons

    def _compare(self, leader: Trace, other: Trace) -> Comparison:
        if leader.is_coarse or other.is_coarse:
            return Comparison(leader, other, COARSE)
        return Comparison(leader, other, FINE)

    def _measure_noise(self) -> Noise:
        """Launch one rank again, with other rounding and other unaligned draws."""
        if self._noise is None:
            control = self._follow(self._leader, ranks=1, control=True)
            self._noise = self._compare(self._alone, _require(control, "1 rank")).noise()
            self._require_repeats(self._noise)
        return self._noise

    def _require_repeats(self, noise: Noise) -> None:
        if noise.get(("samples", "")):
            raise Verdict(UNVERIFIED, wording.unrepeatable("", 0))
        gradients = {name: size for (kind, name), size in noise.items() if kind == "gradient"}
        gradients.pop(NORM, None)  # unrelated gradients may well be equally long
        unrelated = [name for name, size in gradients.items() if size > _UNRELATED]
        if 2 * len(unrelated) > len(gradients) and FREE not in self._leader.forms:
            raise Verdict(UNVERIFIED, wording.unrepeatable(unrelated[0], gradients[unrelated[0]]))

    def _differences(self, comparison: Comparison) -> list[Gap]:
        """Return those of a launch on one rank, which the noise does not explain."""
        if not comparison.differences({}):
            return []
        return comparison.differences(self._measure_noise())

    def _conclude(self, title: str, other: Trace, comparison: Comparison, gaps: list[Gap]) -> None:
        if gaps:
            raise Verdict(DIFFER, wording.difference(gaps, self._leader, other))
        if max(other.steps, default=None) != max(self._leader.steps) and not self._leader.method:
            raise Verdict(DIFFER, wording.other_length(self._leader, other))
        if comparison.overflow is not None:
            self._notes.append(wording.of_overflow(comparison.overflow.number))
        if comparison.gaps:
            print(f"{title}: {wording.agreement(comparison)}.", flush=True)

    def _check_one_rank(self) -> None:
        method = self._leader.method
        if method:
            self._notes.append(
                f"Gradients and state were not compared with 1 rank's: {method} is not meant to "
                "equal one process."
            )
        if method == FEDERATED:
            return
        comparison = self._compare(self._leader, self._alone)
        gaps = self._differences(comparison)
        if gaps and gaps[0].kind in ("gradient", "state") and self._agrees_when_flat():
            comparison = self._compare(self._leader, self._alone)
            gaps = []
        if not comparison.gaps:
            raise Verdict(UNVERIFIED, wording.nothing_reported(self._leader))
        self._conclude("1 rank", self._alone, comparison, gaps)

    def _agrees_when_flat(self) -> bool:
        """Rule out that draws fell on other samples, and if so go on with the flat ones."""
        forms = self._leader.forms
        is_doubtful = ORDER in forms or forms != self._alone.forms
        if self._leader.plan.draws != "rows" or not is_doubtful:
            return False
        noise = self._measure_noise()
        leader, alone = self._launch_pair("flat")
        if alone is None or alone.failure or self._compare(leader, alone).differences(noise):
            return False
        self._leader = leader
        self._alone = alone
        return True

    def _check_resumes(self) -> None:
        leader = self._leader
        saveable = leader.saveable()
        if leader.method == ASYNCHRONOUS:
            return
        if len(saveable) < 2:
            why = "fewer than two steps were counted by run.step()"
            if not leader.runs:
                why = (
                    "there is no Run. Only a Run can be told to stop and to save in a scratch "
                    "folder, so a trainer's own checkpoints are not checked"
                )
            self._notes.append(f"No resume was tried: {why}.")
            if leader.method:
                self._check_repeat()
            return
        title = wording.ranks(self._ranks)
        stop = saveable[len(saveable) // 2 - 1]
        stopped = _require(self._follow(leader, stop=stop), f"{title}, when told to stop,")
        if stopped.end != "stop":
            self._notes.append(
                "No resume was tried: the program did not stop in time when told to."
            )
            return
        self._check_same_ranks(stopped)
        if not leader.method:
            resumed = self._resume(stopped, 1)
            comparison = self._compare(leader, resumed)
            self._conclude("A resume on 1 rank", resumed, comparison, self._differences(comparison))

    def _resume(self, stopped: Trace, ranks: int) -> Trace:
        runs = self._scratch / f"resumed-on-{ranks}"
        shutil.copytree(stopped.plan.runs, runs, symlinks=True)
        changes = {"runs": str(runs), "redirected": stopped.runs, "resumes": True}
        resumed = self._follow(self._leader, ranks=ranks, **changes)
        _require(resumed, f"{wording.ranks(ranks)}, after a resume,")
        # On its way back into the loop, a rerun may repeat steps and take them back.
        resumed.steps = {k: each for k, each in resumed.steps.items() if k > max(stopped.steps)}
        return resumed

    def _check_same_ranks(self, stopped: Trace) -> None:
        leader = self._leader
        resumed = self._resume(stopped, self._ranks)
        # Up to its stop, that launch should have been the leader again.
        before = self._compare(leader, stopped)
        repeats = all(gap.same_bits for gap in before.gaps if gap.kind == "gradient")
        comparison = self._compare(leader, resumed)
        if repeats:
            comparison = Comparison(leader, resumed, SAME_SUMS)
        step = max(stopped.steps).number
        title = f"A stop at step {step:,}, and a resume on {wording.ranks(self._ranks)}"
        self._conclude(title, resumed, comparison, comparison.differences(before.noise()))
        # The first step after the stop has the draws of only a part of the loop's body.
        later = sorted(resumed.steps.keys() & leader.steps.keys())[1:]
        if any(resumed.steps[each].draws != leader.steps[each].draws for each in later):
            self._notes.append(
                "After a resume the program draws other random numbers than an unbroken run. To "
                "repeat them, put its own generators and keys in the Run's state."
            )

    def _check_repeat(self) -> None:
        title = f"A second launch on {wording.ranks(self._ranks)}"
        again = _require(self._follow(self._leader), wording.ranks(self._ranks))
        comparison = self._compare(self._leader, again)
        self._conclude(title, again, comparison, comparison.differences({}))
