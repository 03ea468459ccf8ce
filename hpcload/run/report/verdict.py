"""Say in plain words what holds a job back."""

import numpy as np

from hpcload.run.report.history import Job

_SLOWER = 1.2  # than the median of the other ranks
_MATTERS = 0.05  # of the job's time
_NAMED = 3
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


def _slow_ranks(job: Job) -> tuple[float, list[str]]:
    """Return the share of the job's time that the slowest rank costs, and what to say."""
    computing, data = job.spent("computing"), job.spent("data")
    busy, total = computing + data, job.seconds.sum(0).mean()
    # The lower median, so that of two ranks the slower is held against the faster.
    usual, usual_data = (np.quantile(each, 0.5, method="lower") for each in (busy, data))
    excess = busy - usual
    slow = [int(k) for k in np.argsort(-busy) if busy[k] > _SLOWER * usual > 0]
    slow = [rank for rank in slow if excess[rank] > _MATTERS * total]
    lines = [
        f"Rank {rank} on {job.hosts[rank]} is {excess[rank] / usual:.0%} slower than the rest, "
        f"in {'loading data' if data[rank] - usual_data > excess[rank] / 2 else 'computing'}."
        for rank in slow[:_NAMED]
    ]
    if rest := slow[_NAMED:]:
        hosts = list(dict.fromkeys(job.hosts[rank] for rank in rest))
        where = ", ".join(hosts) if len(hosts) <= _NAMED else f"{len(hosts):,} hosts"
        lines.append(f"Also slow: {len(rest):,} more on {where}.")
    return float(excess.max() / total), lines


def verdicts(job: Job | None) -> list[str]:
    """Return the findings, the weightiest first."""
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
    computing = np.median(job.spent("computing") / total)
    return lines or [f"Nothing holds this job back: ranks compute {computing:.0%} of the time."]
