"""Put a comparison's result into words, with the likely causes of a difference.

Only `Verification` calls this, and prints what it returns.
"""

import math
import textwrap

from hpcload.cli.verify.compare import Comparison, Gap, Kind, Noise
from hpcload.cli.verify.trace import Trace
from hpcload.probe.draws.draws import FREE

_WIDTH = 100
_LISTED = 3
_COMPARED: dict[Kind, str] = {"samples": "batches", "gradient": "gradients", "state": "state"}

_ACROSS_RANKS: dict[Kind, list[str]] = {
    "samples": [
        'An order that depends on the ranks, as with shuffle="local".',
        "A seed, a subset or a `sampler=` that is made from the rank or the rank count.",
    ],
    "field": [
        "Data that depends on the rank count, such as rows that each rank makes from its own seed.",
        "A transform or statistics that use the rank, or only one rank's rows.",
    ],
    "gradient": [
        "A mean over tokens, pixels or masked elements that is weighted by rows. Give their number "
        "as `weight=`.",
        "A loss that is a sum where a mean is expected, or a `weight=` that is not its number of "
        "terms.",
        "Partners that are taken from one rank's rows, as in a contrastive loss or mixup. Use "
        "hpcload.torch.all_gather.",
        "A statistic of one rank's rows, such as a mean, a standard deviation, a maximum or an "
        "expert's load.",
        "A value that is made from `world.size`, such as a learning rate.",
    ],
    "state": [
        "A value that is made from `world.size`, such as a learning rate.",
        "A sum, a count or a running statistic of one rank's rows.",
        "An average over ranks that does not weigh them by their rows.",
    ],
}
_AMONG_RANKS: dict[Kind, list[str]] = {
    "gradient": [
        "The ranks' own gradients differ, so nothing has averaged them. Use DistributedOptimizer, "
        "Gradients or DistributedDataParallel, unless the ranks are meant to train apart."
    ],
    "state": [
        "The ranks hold different values of it. Start them from the same weights, keep sums in a "
        "Metrics, and decide by values that all ranks share, such as those of metrics.reduce()."
    ],
}
_UNFED = (
    "No Loader or Sampler of hpcload feeds the steps, so the program itself must give one rank "
    "the same global batch."
)
_AFTER_RESUME = [
    "A counter outside the state, as from `range` or `enumerate`, which begins again. Use "
    "run.global_step, loader.epochs or loader.steps.",
    "State outside the Run: a local variable, a schedule, a moving average, a hidden state, or a "
    "part that an object's state_dict leaves out.",
    "Code before the loop that a rerun does again, or does otherwise for want of a seed.",
]
_BATCHES_AFTER_RESUME = [
    "A seed, a split or a batch size that is not the same in a rerun.",
    "A loop that chooses its batches by a counter outside the state, as with `range` or `islice`.",
]
_ON_OTHER_RANKS = "State that belongs to one rank's rows, or is made from the rank count."


def ranks(count: int) -> str:
    """Spell a number of ranks."""
    if count == 1:
        return "1 rank"
    return f"{count:,} ranks"


def paragraph(text: str, indent: str = "") -> str:
    """Wrap a text for the terminal."""
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_long_words=False)


def _percent(size: float) -> str:
    if size >= 0.1:
        return f"{size:.0%}"
    return f"{100 * size:.2g}%"


def _listing(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def agreement(comparison: Comparison) -> str:
    """Say what has been found to agree, and how well."""
    compared = [word for kind, word in _COMPARED.items() if kind in comparison.kinds()]
    verb = "agrees" if compared == ["state"] else "agree"
    if all(gap.same_bits for gap in comparison.gaps):
        return f"{_listing(compared)} {verb}, bit for bit"
    return f"{_listing(compared)} {verb}"


def _describe(gap: Gap) -> str:
    if gap.kind == "samples":
        return f"the batch has other samples: {gap.detail}"
    subject = {"field": "the batch's field ", "gradient": "the gradient of ", "state": "state "}
    name = gap.name
    if not name.startswith("the "):
        name = subject[gap.kind] + name
    if not math.isfinite(gap.size) or (gap.detail and gap.kind == "state"):
        return f"{name} {gap.detail or 'differs'}"
    measure = " of its change in training" if gap.kind == "state" else ""
    return f"{name} differs by {_percent(gap.size)}{measure}"


def _causes(gap: Gap, leader: Trace, other: Trace) -> list[str]:
    if other.plan.resumes and other.plan.ranks != leader.plan.ranks:
        return [_ON_OTHER_RANKS]
    if other.plan.resumes:
        if gap.kind in ("samples", "field"):
            return _BATCHES_AFTER_RESUME
        return _AFTER_RESUME
    if gap.among_ranks and gap.kind in _AMONG_RANKS:
        return _AMONG_RANKS[gap.kind]
    is_fed = any(each.batches for each in leader.steps.values())
    if is_fed:
        return _ACROSS_RANKS[gap.kind]
    return [_UNFED, *_ACROSS_RANKS[gap.kind]]


def _with_causes(lines: list[str], causes: list[str]) -> str:
    listed = [paragraph(f"- {cause}", "  ") for cause in causes]
    return "\n".join([*lines, "", "Likely causes:", *listed])


def _contrast(leader: Trace, other: Trace) -> str:
    launch = f"on {ranks(other.plan.ranks)}"
    if other.plan.resumes:
        return f"after a resume {launch}, against the unbroken run"
    return f"{launch}, against {ranks(leader.plan.ranks)}"


def difference(gaps: list[Gap], leader: Trace, other: Trace) -> str:
    """Describe the first gaps that count."""
    lines = [f"First difference, at step {gaps[0].step.number:,} {_contrast(leader, other)}:"]
    lines += [f"  {_describe(gap)}" for gap in gaps[:_LISTED]]
    if len(gaps) > _LISTED:
        lines.append(f"  and {len(gaps) - _LISTED:,} more")
    return _with_causes(lines, _causes(gaps[0], leader, other))


def other_length(leader: Trace, other: Trace) -> str:
    """Describe a launch that has not ended at the leader's last step."""
    expected = max(leader.steps).number
    found = max(other.steps, default=None)
    if found is None:
        what = f"the program makes no more steps, and not those up to step {expected:,}"
    elif found.number > expected:
        what = f"the program goes on after step {expected:,}, which was the last"
    else:
        what = f"the program ends after step {found.number:,}, and not after step {expected:,}"
    causes = ["A number of steps that is made from the rank count or from a rank's own rows."]
    if other.plan.resumes:
        causes = _AFTER_RESUME
    return _with_causes([f"First difference, {_contrast(leader, other)}:", f"  {what}"], causes)


def failure(trace: Trace, title: str) -> str:
    """Tell why a launch is of no use."""
    after = f" after step {max(trace.steps).number:,}" if trace.steps else ""
    text = f"Not verified: on {title} the program {trace.failure}{after}."
    if trace.failure.startswith("starts"):
        text += " Give the command of one rank, with no mpiexec, srun or torchrun in it."
    elif trace.failure.startswith("made"):
        text += " If its set-up or a step takes longer, raise --timeout."
    elif trace.plan.ranks == 1 and not trace.plan.resumes:
        text += " That rank gets the whole global batch, whatever `batch_size=` says."
    if not trace.output:
        return paragraph(text)
    return f"{paragraph(text + ' Its last output:')}\n\n{textwrap.indent(trace.output, '  ')}"


def nothing_reported(trace: Trace) -> str:
    """Describe a program that has ended with no step."""
    seen = "The program ended" if trace.ranks else "The program never used hpcload, and ended"
    return paragraph(
        f"Nothing to compare. {seen} without a step that verify can see: that of a "
        "DistributedOptimizer, of Gradients, of a Run, or of a PyTorch optimizer in a program that "
        "uses hpcload's loaders or process group."
    )


def unrepeatable(name: str, size: float) -> str:
    """Describe a program whose launches have nothing in common."""
    what = "The batches have other samples"
    if name:
        what = f"The gradient of {name} differs by {_percent(min(size, 100))}"
    return paragraph(
        f"Nothing to compare. {what} even between two launches on 1 rank. Look for a seed that "
        "comes from the clock or the system, or for random numbers from another library than "
        "Python, NumPy, PyTorch and JAX."
    )


def of_draws(trace: Trace) -> list[str]:
    """Return the notes on what became of the program's random numbers."""
    if trace.plan.draws == "free":
        return ["Random draws were left to differ, since the program needs them to vary by row."]
    if FREE in trace.forms:
        return ["Some random draws were left to differ between rank counts."]
    if trace.forms:
        return ["Random draws, such as dropout's, were replaced by the same ones for every sample."]
    return []


def of_noise(noise: Noise, factor: float) -> list[str]:
    """Return the notes on what a control launch has shown to vary by itself."""
    notes = []
    sizes = [size for (kind, _), size in noise.items() if kind == "gradient"]
    if max(sizes, default=0) * factor > 0.02:
        notes.append(
            f"Rounding or random draws alone move gradients by up to {_percent(max(sizes))}, so a "
            f"fault of less than {factor} times that may have gone unseen."
        )
    names = [name for (kind, name), size in noise.items() if kind != "gradient" and size > 0.1]
    if names:
        notes.append(f"Not compared, since it differs in every launch: {', '.join(names[:5])}.")
    return notes


def of_overflow(step: int) -> str:
    """Return the note on an update that only one of two launches has skipped."""
    return f"One launch skipped the update of step {step:,}, so later steps were not compared."


def of_shares(trace: Trace) -> list[str]:
    """Return the note that no step could have shown a wrong weight, if that is so."""
    batches = [batch for each in trace.steps.values() for batch in each.batches.values()]
    if not batches or any(len(set(map(len, x.samples.values()))) > 1 for x in batches):
        return []
    return [
        "Every rank had the same number of rows, which hides a wrong weight by rows. Choose -n so "
        "that it does not divide the global batch, or --steps so as to reach a short last batch."
    ]
