"""What a loader counts."""

from dataclasses import dataclass, field


@dataclass
class WorkerStats:
    """One thread's work. `cpu` and `numa_node` say where it is pinned, if it is."""

    tasks: int = 0
    stolen: int = 0
    busy_seconds: float = 0.0
    cpu: int | None = None
    numa_node: int | None = None


@dataclass
class LoaderStats:
    """A loader's work on this rank.

    `batch_seconds` runs from starting on each batch to having it. `queue_lengths` gives the tasks
    in each worker's deque, then the batches not yet begun. `peak_buffer_bytes` is the most that
    finished batches held before delivery. `numa_nodes` groups the CPUs of the affinity mask.
    `passes` says how often the job has been through each source of a mixture.
    """

    batches: int = 0
    batch_seconds: float = 0.0
    wait_seconds: float = 0.0
    peak_buffer_bytes: int = 0
    queue_lengths: list[int] = field(default_factory=list)
    workers: list[WorkerStats] = field(default_factory=list)
    numa_nodes: dict[int, list[int]] = field(default_factory=dict)
    passes: dict[str, float] = field(default_factory=dict)

    @property
    def mean_batch_seconds(self) -> float:
        """The time that making one batch takes."""
        return self.batch_seconds / max(self.batches, 1)
