"""Say in plain words what holds a job back."""

import numpy as np

from hpcload.run.report.history import Attempt

_SLOW_FACTOR = 1.2  # than the median of the other ranks
_MIN_COST = 0.05  # of the job's time
_MAX_NAMED = 3
# For each kind of time: the share above which it is a bottleneck, and the advice.
_CAUSES = {
    "data": (
        0.2,
        "Data loading is the bottleneck: ranks wait for batches {:.0%} of the time. Use more "
        "workers, or make the transforms Numba kernels.",
    ),
    "exchange": (
        0.3,
        "Exchanging takes {:.0%} of the time. Use larger batches, accumulation or compression.",
    ),
    "saving": (0.15, "Saving takes {:.0%} of the time. Save less often."),
}


def _slow_ranks(job: Attempt) -> tuple[float, list[str]]:
    """Return the share of the job's time that the slowest rank costs, and what to say."""
    computing = job.spent("computing")
    data = job.spent("data")
    busy = computing + data
    total = job.seconds.sum(0).mean()
    # The lower median, so that of two ranks the slower is held against the faster.
    usual = np.quantile(busy, 0.5, method="lower")
    usual_data = np.quantile(data, 0.5, method="lower")
    excess = busy - usual
    slow = [int(k) for k in np.argsort(-busy) if busy[k] > _SLOW_FACTOR * usual > 0]
    slow = [rank for rank in slow if excess[rank] > _MIN_COST * total]
    lines = []
    for rank in slow[:_MAX_NAMED]:
        cause = "computing"
        if data[rank] - usual_data > excess[rank] / 2:
            cause = "loading data"
        lines.append(
            f"Rank {rank} on {job.hosts[rank]} is {excess[rank] / usual:.0%} slower than the rest, "
            f"in {cause}."
        )
    rest = slow[_MAX_NAMED:]
    if rest:
        hosts = list(dict.fromkeys(job.hosts[rank] for rank in rest))
        where = f"{len(hosts):,} hosts"
        if len(hosts) <= _MAX_NAMED:
            where = ", ".join(hosts)
        lines.append(f"Also slow: {len(rest):,} more on {where}.")
    return float(excess.max() / total), lines


def verdicts(job: Attempt | None) -> list[str]:
    """Return the findings, the costliest first."""
    if job is None:
        return ["No step has been timed yet."]
    total = job.seconds.sum(0)
    share = {kind: float(np.median(job.spent(kind) / total)) for kind in (*_CAUSES, "waiting")}
    found = [_slow_ranks(job)]
    for kind, (most, text) in _CAUSES.items():
        if share[kind] > most:
            found.append((share[kind], [text.format(share[kind])]))
    lines = [line for _, said in sorted(found, reverse=True) for line in said]
    if not lines and share["waiting"] > 0.25:
        lines.append(
            f"Ranks wait for each other {share['waiting']:.0%} of the time, though none is slow "
            "throughout. Look for uneven batches, ranks that share cores, or a slow network."
        )
    if not lines:
        computing = np.median(job.spent("computing") / total)
        lines.append(f"Nothing holds this job back: ranks compute {computing:.0%} of the time.")
    return lines
